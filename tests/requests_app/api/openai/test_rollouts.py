"""The fields and routes that trainers call, and the export of what they were given."""

import json

import pytest

from benchmarks.services import until
from tests.harness.site import ENDLESS, HELLO, post_events, text_of, unique

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
EXPORT = "/api/rollouts/export.jsonl"
END = 2
ENDS_AT_THREE = {"min_tokens": 2, "logit_bias": {str(END): 100}, "max_tokens": 9}


def post(client, path, body):
    reply = client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def exported(client, **filters):
    reply = client.get(EXPORT, params=filters)
    assert reply.status_code == 200, reply.text
    return [json.loads(line) for line in reply.text.splitlines()]


def choices_in(chunks, index=0):
    return [each for chunk in chunks[:-1] for each in chunk["choices"] if each["index"] == index]


def joined(choices, name):
    return [item for each in choices for item in each[name]]


def test_each_choice_of_a_completion_has_its_prompt_and_a_logprob_for_every_token(ana, tokenizer):
    prompts = [tokenizer.encode("Once upon").ids, [7, 8, 9]]
    body = ENDS_AT_THREE | {"n": 2, "seed": 1, "logprobs": 2, "return_token_ids": True}
    body |= {"prompt": ["Once upon", prompts[1]], "return_tokens_as_token_ids": True}
    whole = ana.openai().completions.create(model="", prompt="", extra_body=body).model_dump()
    chunks = post_events(ana, COMPLETIONS, body)
    for index, choice in enumerate(whole["choices"]):
        assert choice["prompt_token_ids"] == prompts[index // 2] and choice["token_ids"][2:] == [END]
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        assert all(name.startswith("token_id:") for top in choice["logprobs"]["top_logprobs"] for name in top)
        first, *later = deltas = choices_in(chunks, index)
        assert first["prompt_token_ids"] == prompts[index // 2] and not any("prompt_token_ids" in c for c in later)
        assert joined(deltas, "token_ids") == choice["token_ids"]
        assert joined([each["logprobs"] for each in deltas], "tokens") == choice["logprobs"]["tokens"]


def test_a_chat_has_its_prompts_ids_once_even_if_it_is_not_stored(ana):
    body = ENDS_AT_THREE | {"messages": HELLO, "n": 2, "logprobs": True, "return_token_ids": True, "store": False}
    prompt = post(ana, "/tokenize", {"messages": HELLO})["tokens"]
    whole, (first, *later) = post(ana, CHAT, body), post_events(ana, CHAT, body)
    assert whole["prompt_token_ids"] == first["prompt_token_ids"] == prompt
    assert not any("prompt_token_ids" in chunk for chunk in later)
    assert [each["logprobs"]["content"][2]["token"] for each in whole["choices"]] == ["<|im_end|>"] * 2
    plain = post(ana, CHAT, body | {"return_token_ids": False})
    assert "prompt_token_ids" not in plain and len(plain["choices"][0]["logprobs"]["content"]) == 2


def test_the_route_for_token_ids_gives_what_a_completion_does_and_is_a_record(site, ana):
    label, sampling = unique(), ENDS_AT_THREE | {"n": 2, "seed": 1, "logprobs": 2, "output_kind": 2}
    body = {"request_id": label, "token_ids": [7, 8, 9], "features": None, "sampling_params": sampling}
    reply, chunks = post(ana, GENERATE, body), post_events(ana, GENERATE, body)
    same = post(ana, COMPLETIONS, sampling | {"prompt": [7, 8, 9], "return_token_ids": True})
    assert reply["request_id"] == chunks[0]["request_id"] == label and reply["usage"]["completion_tokens"] == 6
    for index, choice in enumerate(reply["choices"]):
        deltas, content = choices_in(chunks, index), choice["logprobs"]["content"]
        assert choice["token_ids"] == joined(deltas, "token_ids") == same["choices"][index]["token_ids"]
        assert content == joined([each["logprobs"] for each in deltas], "content")
        assert [(each["token_id"], each["token"]) for each in content] == [
            (token, f"token_id:{token}") for token in choice["token_ids"]
        ]
        assert [[top["rank"] for top in each["top_logprobs"]] for each in content] == [[1, 2]] * 3
    record = ana.record(reply["id"])
    assert (record["endpoint"], record["label"], record["input"]) == ("tokens", label, body)
    unlimited = post(ana, GENERATE, {"token_ids": [7], "return_token_ids": True})
    assert unlimited["prompt_token_ids"] == [7] and unlimited["choices"][0]["finish_reason"] == "stop"


def test_prompt_logprobs_are_where_vllm_puts_them_however_long_the_prompt_is(ana):
    prompts, fields = [[7, 8, 9], list(range(100, 700))], {"max_tokens": 1, "n": 2, "prompt_logprobs": 20}
    reply = post(ana, COMPLETIONS, fields | {"prompt": prompts})
    for index, choice in enumerate(reply["choices"]):
        first, *later = choice["prompt_logprobs"]
        assert first is None and [int(next(iter(each))) for each in later] == prompts[index // 2][1:]
        assert [each["rank"] for each in later[-1].values()] == list(range(1, 21)) and choice["logprobs"] is None
    recorded = [each.get("prompt_logprobs") for each in ana.record(reply["id"])["choices"]]
    assert recorded == [reply["choices"][0]["prompt_logprobs"], None, reply["choices"][2]["prompt_logprobs"], None]
    tokens = post(ana, GENERATE, {"token_ids": prompts[0], "sampling_params": fields})
    assert tokens["prompt_logprobs"] == recorded[0]
    chat = post(ana, CHAT, fields | {"messages": HELLO, "prompt_logprobs": 0})
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert list(chat["prompt_logprobs"][-1].values()) == [{"logprob": -1, "rank": 1, "decoded_token": "\n"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [COMPLETIONS, GENERATE])
def test_a_rollout_that_an_operator_aborts_is_a_success_with_all_that_it_had(site, ana, meanwhile, path, stream):
    label, sampling = unique(), ENDLESS | {"logprobs": 0, "stop": ["e nonsense"]}
    body = {"token_ids": [7, 8], "sampling_params": sampling} if path == GENERATE else sampling | {"prompt": [7, 8]}
    body |= {"request_id": label, "return_token_ids": path != GENERATE}
    call = meanwhile(post_events if stream else post, ana, path, body)
    [stopped] = site.operator.abort(ana.generating(label))["aborted"]
    deltas = choices_in(call.result()) if stream else call.result()["choices"]
    last = call.result()[-2] if stream else call.result()
    assert (deltas[-1]["finish_reason"], last["abort_reason"]) == ("abort", "requested") and "error" not in last
    assert len(joined(deltas, "token_ids")) == stopped["output_token_count"] == last["usage"]["completion_tokens"]
    scored = joined([each["logprobs"] for each in deltas], "content" if path == GENERATE else "token_logprobs")
    [line] = exported(ana, label=label)
    assert line["token_ids"] == joined(deltas, "token_ids") and len(line["logprobs"]) == len(scored)
    assert (line["finish_reason"], len(scored)) == ("abort", stopped["output_token_count"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_rollout_that_is_aborted_in_the_queue_still_has_its_prompt(site, ana, fill_engine, meanwhile, stream):
    fill_engine()
    body = {"prompt": [7, 8], "request_id": (label := unique()), "logprobs": 0, "return_token_ids": True}
    call = meanwhile(
        post_events if stream else post, ana, COMPLETIONS, body | {"prompt_logprobs": None if stream else 1}
    )
    site.operator.abort(until(lambda: ana.rows(label=label))[0]["id"])
    [choice] = choices_in(call.result()) if stream else call.result()["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"], choice["finish_reason"]) == ([7, 8], [], "abort")
    assert choice["logprobs"]["token_logprobs"] == [] and choice.get("prompt_logprobs") is None


def test_the_export_has_a_line_for_each_choice_that_its_caller_may_read(site, ana):
    label = unique()
    body = ENDS_AT_THREE | {"request_id": label, "seed": 5, "temperature": 0.5}
    echoed = post(ana, COMPLETIONS, body | {"prompt": [[7] * 300, [8, 9]], "n": 2, "echo": True, "logprobs": 20})
    post(ana, CHAT, body | {"messages": HELLO, "logprobs": True})
    post(site.ben, COMPLETIONS, body | {"prompt": "Unscored"})
    unstored = post(ana, COMPLETIONS, body | {"prompt": "Secret", "store": False})
    until(lambda: ana.record(unstored["id"])["blanked_at"])
    assert ana.post(COMPLETIONS, json=body | {"prompt": [-1]}).status_code == 400

    chat, *completions = own = exported(ana, label=label)
    assert [(each["index"], each["prompt_token_ids"]) for each in completions] == list(
        enumerate([[7] * 300] * 2 + [[8, 9]] * 2)
    )
    assert [each["text"] for each in completions] == [each["text"] for each in echoed["choices"]]
    assert all(each["token_ids"][2:] == [END] and each["logprobs"] == [-1, -1, -1] for each in own)
    assert chat["sampling"].items() >= {"seed": 5, "temperature": 0.5, "logprobs_mode": "raw"}.items()
    bens, *others = exported(site.operator, label=label)
    assert others == own and bens["logprobs"] is None and len(bens["token_ids"]) == 3
    entry = site.operator.audit()[0]
    assert entry["result"] == {"format": "jsonl", "report": "rollouts", "texts": "all"}
    assert exported(ana, label=label, status="aborted") == [] and ana.get(f"{EXPORT}?lable=x").status_code == 400


def test_an_output_can_be_held_to_json_or_a_choice_and_keep_its_stop_string(ana):
    def answer(**fields):
        return post(ana, CHAT, {"messages": HELLO, "seed": 1} | fields)["choices"][0]["message"]["content"]

    as_vllm_dumps_it = {"json": None, "regex": None, "disable_additional_properties": False, "_backend": None}
    assert answer(structured_outputs=as_vllm_dumps_it | {"choice": ["left", "right"]}) in ("left", "right")
    assert answer(structured_outputs={"json": '{"const": [1, 2]}'}) == "[1, 2]"
    before = answer(stop="e")
    assert answer(stop="e", include_stop_str_in_output=True) == f"{before}e"
    kept = {"messages": HELLO, "seed": 1, "stop": "e", "include_stop_str_in_output": True}
    assert text_of(post_events(ana, CHAT, kept)) == f"{before}e"


def test_what_cannot_be_honoured_is_refused_by_name(ana):
    tool, chat, ids = {"type": "function", "function": {"name": "f"}}, {"messages": HELLO}, {"token_ids": [7]}
    refused = [
        (CHAT, chat | {"allowed_token_ids": []}, "allowed_token_ids"),
        (CHAT, chat | {"allowed_token_ids": [10**20]}, "allowed_token_ids"),
        (CHAT, chat | {"prompt_logprobs": 21}, "prompt_logprobs"),
        (CHAT, chat | {"prompt_logprobs": 0, "stream": True}, "prompt_logprobs"),
        (CHAT, chat | {"structured_outputs": {}}, "structured_outputs"),
        (CHAT, chat | {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        (CHAT, chat | {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs"),
        (CHAT, chat | {"structured_outputs": {"regex": "(a"}}, "structured_outputs"),
        (CHAT, chat | {"structured_outputs": {"regex": "\ud800"}}, "structured_outputs"),
        (CHAT, chat | {"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs"),
        (CHAT, chat | {"structured_outputs": {"grammar": "%llguidance {}\nstart: /a/"}}, "structured_outputs.grammar"),
        (CHAT, chat | {"structured_outputs": {"choice": "ab"}}, "structured_outputs.choice"),
        (CHAT, chat | {"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        (CHAT, chat | {"structured_outputs": {"regex": "a"}, "tools": [tool]}, "structured_outputs"),
        (
            CHAT,
            chat | {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
            "structured_outputs",
        ),
        ("/v1/responses", {"input": "Hi", "allowed_token_ids": [7]}, "allowed_token_ids"),
        (COMPLETIONS, {"prompt": [7] * 500, "n": 128, "prompt_logprobs": 20}, "prompt_logprobs"),
        (GENERATE, {}, "token_ids"),
        (GENERATE, {"token_ids": []}, "token_ids"),
        (GENERATE, {"token_ids": [10**6]}, "token_ids"),
        (GENERATE, ids | {"temperature": 0}, "temperature"),
        (GENERATE, ids | {"features": {"mm_hashes": {}}}, "features"),
        (GENERATE, ids | {"sampling_params": {"top_p": 2}}, "sampling_params.top_p"),
        (GENERATE, ids | {"sampling_params": {"logprobs": -1}}, "sampling_params.logprobs"),
        (GENERATE, ids | {"sampling_params": {"bad_words": ["a"]}}, "sampling_params.bad_words"),
    ]
    for path, body, param in refused:
        reply = ana.post(path, content=json.dumps(body))
        assert reply.status_code == 400, (body, reply.text)
        assert reply.json()["error"]["param"] == param and f"`{param}`" in reply.json()["error"]["message"], reply.text
