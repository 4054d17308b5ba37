"""The less usual things that chat clients send, through the `openai` client, to a model that thinks."""

import json

import openai
import pytest

from benchmarks import fake
from tests.harness.schemas import CITY, WEATHER, schema_format, strict, tool
from tests.harness.site import FAKE_MODEL, HELLO, calls_in, post_events
from tests.harness.templates import qwen_call

pytestmark = pytest.mark.qwen_template
CHAT = "/v1/chat/completions"
CLOCK = tool("clock", strict())
NO_THINKING = {"reasoning_effort": "none"}
UNIQUE = strict(all={"type": "array", "items": {"type": "integer"}, "uniqueItems": True})


def saying(*replies):
    return [{"role": "user", "content": fake.script(*replies)}]


def create(site, messages, **more):
    return site.ana.openai().chat.completions.create(model=FAKE_MODEL, messages=messages, **more)


def prompt_of(site, **body):
    tokens = site.ana.post("/tokenize", json=body).json()["tokens"]
    return site.ana.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def as_strict(given):
    return given | {"function": given["function"] | {"strict": True}}


@pytest.mark.both_databases
def test_thinking_is_counted_in_the_reply_the_stream_and_the_record(site, tokenizer):
    messages, thought = saying("Let me see.\n</think>\n\nHi."), len(tokenizer.encode("Let me see.\n</think>").ids)
    reply = create(site, messages)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("Let me see.", "Hi.")
    *_, last = create(site, messages, stream=True, stream_options={"include_usage": True})
    counts = [each.usage.completion_tokens_details.reasoning_tokens for each in (reply, last)]
    assert [*counts, site.ana.record(reply.id)["reasoning_tokens"]] == [thought] * 3
    plain = create(site, saying("Hi."), **NO_THINKING)
    assert (plain.choices[0].message.content, plain.usage.completion_tokens_details.reasoning_tokens) == ("Hi.", 0)


@pytest.mark.parametrize(("flag", "mark"), [({"continue_final_message": True}, {}), ({}, {"prefix": True})])
def test_the_last_turn_goes_on_and_is_not_repeated(site, flag, mark):
    messages = [*saying(" four"), {"role": "assistant", "content": "one, two, three,"} | mark]
    assert create(site, messages, extra_body=flag).choices[0].message.content == " four"
    assert prompt_of(site, messages=messages, **flag).endswith("</think>\n\none, two, three,")


def test_a_thinking_part_is_reasoning_and_the_text_is_content(site):
    parts = [{"type": "thinking", "thinking": "A small sum."}, {"type": "text", "text": "4"}]
    messages = [*HELLO, {"role": "assistant", "content": parts}]
    prompt = prompt_of(site, messages=messages, add_generation_prompt=False)
    assert prompt.endswith("<think>\nA small sum.\n</think>\n\n4<|im_end|>\n")


def test_llama_cpps_way_to_tokenize_works(site, tokenizer):
    assert site.ana.post("/tokenize", json={"content": "Hi there"}).json()["tokens"] == tokenizer.encode("Hi there").ids


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_can_be_called(site, mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [as_strict(WEATHER)]}}
    asked = {"tools": [CLOCK, as_strict(WEATHER)], "tool_choice": choice, "parallel_tool_calls": False}
    [call] = create(site, saying(qwen_call("clock")), **asked, **NO_THINKING).choices[0].message.tool_calls
    assert call.function.name == "weather"


def test_a_strict_tool_is_held_to_its_schema_under_auto_and_another_is_not(site):
    messages = saying(f"Hm.</think>I will look.\n{qwen_call('weather', city='Atlantis')}")
    for offered, cities in (WEATHER, ["Atlantis"]), (as_strict(WEATHER), CITY["$defs"]["City"]["enum"]):
        message = create(site, messages, tools=[offered], parallel_tool_calls=False).choices[0].message
        assert message.content == "I will look."
        assert json.loads(message.tool_calls[0].function.arguments)["city"] in cities


def test_legacy_functions_are_called_and_their_history_is_in_the_prompt(site):
    asked = {"functions": [CLOCK["function"]], **NO_THINKING}
    [choice] = create(site, HELLO, **asked, function_call={"name": "clock"}).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == {"name": "clock", "arguments": "{}"}
    chunks = [chunk.choices[0] for chunk in create(site, saying(qwen_call("clock")), **asked, stream=True)]
    assert [each.delta.function_call.name for each in chunks if each.delta.function_call] == ["clock"]
    assert chunks[-1].finish_reason == "function_call"
    history = [*HELLO, choice.message.to_dict(), {"role": "function", "name": "clock", "content": "Noon"}]
    assert f"{qwen_call('clock')}<|im_end|>\n<|im_start|>user\n<tool_response>\nNoon" in prompt_of(
        site, messages=history
    )


def test_a_custom_tool_gets_plain_text(site):
    tools = [{"type": "custom", "custom": {"name": "run"}}]
    message = create(site, saying(qwen_call("run", input="1\n 2")), tools=tools, **NO_THINKING).choices[0].message
    assert message.tool_calls[0].custom.to_dict() == {"name": "run", "input": "1\n 2"}
    assert qwen_call("run", input="1\n 2") in prompt_of(site, messages=[*HELLO, message.to_dict()])


@pytest.mark.both_databases
def test_an_answer_that_breaks_what_no_grammar_holds_fails_and_is_never_a_200(site):
    asked = schema_format(UNIQUE) | NO_THINKING
    assert create(site, saying('{"all": [1, 2]}'), **asked).choices[0].message.content == '{"all": [1, 2]}'
    with pytest.raises(openai.UnprocessableEntityError, match="at /all") as raised:
        create(site, saying('{"all": [1, 1]}'), **asked)
    record = site.ana.record(raised.value.request_id)
    assert (raised.value.code, record["status"], record["attempts"]) == ("schema_mismatch", "failed", 1)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_breaks_its_schema_is_never_sent(site, choice):
    def written(numbers):
        as_json = json.dumps([{"name": "pick", "arguments": {"all": numbers}}])
        return qwen_call("pick", all=numbers) if choice == "auto" else as_json

    asked = {"tools": [as_strict(tool("pick", UNIQUE))], "tool_choice": choice, **NO_THINKING}
    assert len(calls_in(post_events(site.ana, CHAT, asked | {"messages": saying(written([1, 2]))}))) == 1
    *chunks, error, _ = post_events(site.ana, CHAT, asked | {"messages": saying(written([1, 1]))})
    assert (calls_in(chunks), error["error"]["code"]) == ([], "schema_mismatch")
