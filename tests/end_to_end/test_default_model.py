"""The default model decides by itself to call a tool, and answers from its result, through each official SDK."""

import json

import anthropic
import openai
import pytest

from inference.interface.options import DEFAULT_MODEL
from tests.harness.site import Site

pytestmark = pytest.mark.slow

QUESTION = {"role": "user", "content": "What is the temperature in Oslo now?"}
TOOL = {"name": "get_temperature", "description": "Gives the temperature in a city."}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SETTINGS = {"model": DEFAULT_MODEL, "temperature": 0}
MOST_TOKENS = 40


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("default"), cold=True) as site:
        yield site.serve(None, "--dtype=float32")


@pytest.fixture
def client(site):
    with openai.OpenAI(base_url=f"{site.url}/v1", api_key=site.operator.key, max_retries=0) as client:
        yield client


def run_tool(name, arguments):
    assert (name, arguments) == ("get_temperature", {"city": "Oslo"})
    return '{"celsius": 17}'


def test_a_tool_loop_over_chat(client):
    tools = [{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}]
    settings = SETTINGS | {"tools": tools, "max_tokens": MOST_TOKENS}
    [first] = client.chat.completions.create(messages=[QUESTION], **settings).choices
    [call] = first.message.tool_calls
    result = run_tool(call.function.name, json.loads(call.function.arguments))
    messages = [QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    [second] = client.chat.completions.create(messages=messages, **settings).choices
    assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop") and "17" in second.message.content


def test_a_tool_loop_over_responses(client):
    tools = [{"type": "function", "parameters": PARAMETERS, "strict": False} | TOOL]
    settings = SETTINGS | {"tools": tools, "max_output_tokens": MOST_TOKENS}
    first = client.responses.create(input=[QUESTION], **settings)
    [call] = first.output
    result = run_tool(call.name, json.loads(call.arguments))
    answer = {"type": "function_call_output", "call_id": call.call_id, "output": result}
    second = client.responses.create(previous_response_id=first.id, input=[answer], **settings)
    assert second.status == "completed" and "17" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_a_streamed_tool_loop_over_messages(site):
    def reply(*messages):
        tools, greedy = [TOOL | {"input_schema": PARAMETERS}], {"temperature": 0}
        settings = {"model": DEFAULT_MODEL, "tools": tools, "max_tokens": MOST_TOKENS, "extra_body": greedy}
        with client.messages.stream(messages=list(messages), **settings) as stream:
            return stream.get_final_message()

    with anthropic.Anthropic(base_url=site.url, api_key=site.operator.key, max_retries=0) as client:
        first = reply(QUESTION)
        [call] = first.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": run_tool(call.name, call.input)}
        second = reply(QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]})
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn") and "17" in second.content[0].text


def test_a_tool_loop_over_ollamas_api(site):
    client, tools = site.operator.ollama(), [{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}]
    settings = {"model": DEFAULT_MODEL, "tools": tools, "options": {"temperature": 0, "num_predict": MOST_TOKENS}}
    first = client.chat(messages=[QUESTION], **settings).message
    [call] = first.tool_calls
    result = {
        "role": "tool",
        "tool_name": TOOL["name"],
        "content": run_tool(call.function.name, call.function.arguments),
    }
    assert "17" in client.chat(messages=[QUESTION, first, result], **settings).message.content


def test_a_suffix_makes_the_model_fill_in_the_middle(site, client):
    before, after = "def area(", "):\n    return width * height\n"
    [choice] = client.completions.create(prompt=before, suffix=after, max_tokens=MOST_TOKENS, **SETTINGS).choices
    exec(before + choice.text + after, defined := {})
    assert (choice.finish_reason, defined["area"](width=2, height=3)) == ("stop", 6)
    editor = site.operator.ollama()
    assert editor.generate(DEFAULT_MODEL, before, after, options={"temperature": 0}).response == choice.text
    shown = editor.show(DEFAULT_MODEL)
    assert "insert" in shown.capabilities and shown.details.parameter_size.startswith("35")
    for wrong in {"echo": True}, {"prompt": [5, 6]}:
        with pytest.raises(openai.BadRequestError, match="suffix"):
            client.completions.create(**SETTINGS | {"prompt": before, "suffix": after} | wrong)
