"""What each kind of upstream is sent."""

from collections import Counter

import pytest

from tests.harness.scripted_upstream import finish, refusal, tokens


def test_llama_cpp_is_told_the_order_of_samplers_and_not_to_penalize_the_prompt(rig_for):
    rig = rig_for("llamacpp")
    rig.upstream.play(finish(1))
    rig.run(prompt=[5, 6, 5], frequency_penalty=0.5, logit_bias={6: -3, 7: 1}, max_tokens=10, temperature=1e-30)
    [body] = rig.upstream.bodies
    assert body["samplers"] == ["penalties", "temperature", "top_k", "top_p", "min_p"]
    assert (body["logit_bias"], body["repeat_last_n"]) == ({"5": 1, "6": -2.5, "7": 1}, 13)
    assert (body["temperature"], body["mirostat"], body["dynatemp_range"], body["grammar"]) == (0, 0, 0, "")


def test_llama_cpp_gets_patterns_with_their_classes_spelled_out(rig_for):
    rig = rig_for("llamacpp")
    rig.upstream.play(finish(1, "length"))
    rig.run(schema={"properties": {"pattern": {"pattern": r"^\d[\w.]\\d[^\s]\s\[\d$"}}, "const": {"pattern": r"\d"}})
    assert rig.upstream.bodies[0]["json_schema"] == {
        "properties": {"pattern": {"pattern": r"^[0-9][0-9A-Za-z_.]\\d[^ \t\n\r][ ]\[[0-9]$"}},
        "const": {"pattern": r"\d"},
    }


def sglang(limit, names_figures=True):
    """Samples as SGLang does: by the seed and the position, with penalties that count only the call's own output."""

    def script(body):
        prompt, most = body["prompt"], body["max_tokens"]
        if len(prompt) + most > limit:
            total = len(prompt) + most + 1000 - limit
            figures = f"maximum context length of 1000 tokens. You requested a total of {total} tokens"
            return refusal(400, figures if names_figures else "The pool has too few tokens.")
        output, counts = [], Counter()
        for position in range(len(prompt), len(prompt) + most):
            scores = {
                token: hash((body["seed"], position, token)) % 64 / 8
                + body.get("logit_bias", {}).get(str(token), 0)
                - body["frequency_penalty"] * counts[token]
                - body["presence_penalty"] * bool(counts[token])
                for token in range(100, 120)
            }
            output.append(max(scores, key=scores.get))
            counts[output[-1]] += 1
        return tokens(output) + finish(most, "length")

    return script


@pytest.mark.parametrize(("limit", "names_figures"), [(990, True), (300, False)])
@pytest.mark.parametrize("params", [{}, {"frequency_penalty": 0.5}, {"presence_penalty": 2}])
def test_sglang_gives_what_one_call_would_have_up_to_its_real_limit(rig_for, limit, names_figures, params):
    rig = rig_for("sglang")
    rig.upstream.answer(sglang(limit, names_figures))
    output = rig.run(**params)
    whole = sglang(1000)(rig.upstream.bodies[0] | {"max_tokens": output.token_count})[:-2]
    assert tokens(token for token in output.tokens if token != "") == whole
    is_one_guessed_call = "presence_penalty" in params and not names_figures
    assert (output.token_count, output.finish_reason) == (249 if is_one_guessed_call else limit - 1, "length")


def test_sglang_is_asked_for_a_whole_schema_at_once_and_a_prompt_past_its_limit_fails(rig_for, tokenizer):
    rig, refuses = rig_for("sglang"), sglang(900)
    answer = tokens([*tokenizer.encode("{}").ids, 2])
    rig.upstream.answer(lambda body: refuses(body) if len(body["prompt"]) + body["max_tokens"] > 900 else answer)
    assert rig.run(schema={"type": "object"}).finish_reason == "stop"
    assert [body["max_tokens"] for body in rig.upstream.bodies] == [999, 899]
    assert "maximum context length" in rig.run(prompt=[5] * 950).message
