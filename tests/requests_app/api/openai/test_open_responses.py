"""Responses validate against the Open Responses specification, and take the kinds of tool that Codex sends."""

import json
from functools import cache
from importlib.resources import files

import jsonschema
import openai
import pytest
from openresponses import OpenResponses

from benchmarks import fake
from benchmarks.services import until
from tests.harness.schemas import CITY
from tests.harness.site import FAKE_MODEL, Client, post_events
from tests.harness.templates import qwen_call

pytestmark = pytest.mark.qwen_template
PATH = "/v1/responses"
VERSION = {"OpenResponses-Version": "latest"}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PLAIN = {"reasoning": {"effort": "none"}}
CALLING = {
    "input": fake.script(f"Sure.{qwen_call('weather', city='Paris')}"),
    "tools": [WEATHER, {"type": "web_search"}],
}


@cache
def validator(name):
    specification = json.loads((files("openresponses") / "openapi/2026-04-24.json").read_text())
    content = specification["paths"]["/responses"]["post"]["responses"]["200"]["content"]
    return jsonschema.Draft202012Validator(content[name]["schema"] | {"components": specification["components"]})


def check(client, body):
    response = client.post(PATH, json=body).json()
    events = [event for event in post_events(client, PATH, body) if event != "[DONE]"]
    for each in response, client.get(f"{PATH}/{response['id']}").json():
        validator("application/json").validate(each)
    for event in events:
        validator("text/event-stream").validate(event)
    return response, events


@pytest.mark.parametrize(
    "body",
    [
        {"input": fake.script("Hi."), "top_logprobs": 1, "text": {"verbosity": "low"}},
        {"input": "Hi", "max_output_tokens": 2, "background": True},
        {"input": "Hi", "max_output_tokens": 2, "text": {"format": {"type": "json_object"}}},
        CALLING,
        CALLING | {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "weather"}]}},
    ],
    ids=range(5),
)
def test_objects_and_events_validate(site, body):
    check(site.ana, body | PLAIN)


def test_a_response_has_the_values_that_were_used(site):
    sent = {"store": True, "top_p": 0.5, "prompt_cache_key": "k", "safety_identifier": "s", "presence_penalty": 1}
    response = site.ana.post(PATH, json=CALLING | PLAIN | sent).json()
    assert response.items() >= (sent | {"temperature": 1, "frequency_penalty": 0, "max_tool_calls": None}).items()
    assert response["completed_at"] >= response["created_at"]
    assert response["tools"] == [WEATHER | {"description": None, "strict": False}]
    assert site.ana.get(f"{PATH}/{response['id']}").json() == response
    assert site.ana.record(response["id"])["omitted_tools"] == ["web_search"]
    assert site.ana.post(PATH, json=CALLING | PLAIN | {"store": False}).json()["store"] is False


def test_where_the_specification_differs_from_openai_a_header_chooses_it(site, meanwhile):
    text = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    body = {"input": fake.script('Hm.</think>{"city": "Paris"}'), "text": text, "reasoning": {"effort": "minimal"}}
    strict = Client(site, site.ana.key)
    strict.headers.update(VERSION)
    assert "response.reasoning.delta" in {event["type"] for event in check(strict, body)[1]}
    usual = post_events(site.ana, PATH, body)
    assert "response.reasoning_text.delta" in {event["type"] for event in usual}
    assert usual[-1]["response"]["text"]["format"]["schema"] == CITY

    def stream(text):
        client = OpenResponses(base_url=f"{site.url}/v1", api_key=site.ana.key, default_headers=VERSION)
        with client, client.responses.create({"model": FAKE_MODEL, "input": text, "stream": True}) as events:
            return [event.type for event in events]

    assert stream(fake.script("Hm.</think>Hi."))[-1] == "response.completed"
    endless = meanwhile(stream, fake.script(None))
    until(lambda: site.operator.abort(stop_all=True)["aborted"])
    assert endless.result()[-2:] == ["error", "response.failed"]


def test_namespaces_custom_tools_and_tool_search_are_called_and_go_back_into_the_history(site):
    client = site.ana.openai()
    tools = [
        {"type": "namespace", "name": "sky", "description": "Weather.", "tools": [WEATHER]},
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    ]
    written = [
        qwen_call("sky__weather", city="Paris"),
        qwen_call("patch", input="+1\n"),
        qwen_call("tool_search", q="x"),
    ]
    question = {"role": "user", "content": fake.script("\n".join(written), qwen_call("found"))}
    with client.responses.stream(model=FAKE_MODEL, input=[question], tools=tools, **PLAIN) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        first = stream.get_final_response()
    function, custom, search = first.output
    assert (function.type, function.namespace, function.name) == ("function_call", "sky", "weather")
    assert (custom.type, custom.name, [custom.input]) == ("custom_tool_call", "patch", deltas) and deltas == ["+1\n"]
    assert (search.type, search.arguments) == ("tool_search_call", {"q": "x"})

    results = [
        {"type": "function_call_output", "call_id": function.call_id, "output": "Sunny"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": [{"type": "custom", "name": "found"}]},
    ]
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    ways = [
        {"previous_response_id": first.id, "input": results, "tools": tools},
        {"input": [added, question, *site.ana.get(f"{PATH}/{first.id}").json()["output"], *results]},
    ]
    replies = [client.responses.create(model=FAKE_MODEL, **way, **PLAIN) for way in ways]
    assert {(reply.output[0].type, reply.output[0].name) for reply in replies} == {("custom_tool_call", "found")}
    assert replies[0].usage.input_tokens == replies[1].usage.input_tokens


def test_a_custom_tools_regex_is_held(site):
    pin = {"type": "custom", "name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{4}"}}
    body = {"input": "Hi", "tools": [pin], "tool_choice": {"type": "custom", "name": "pin"}} | PLAIN
    [call] = site.ana.post(PATH, json=body).json()["output"]
    assert (len(call["input"]), call["input"].isdecimal()) == (4, True)


@pytest.mark.parametrize(
    "choice",
    ["required", {"type": "web_search"}, {"type": "allowed_tools", "mode": "required", "tools": [{"type": "mcp"}]}],
)
def test_a_hosted_tool_that_is_demanded_is_a_400(site, choice):
    with pytest.raises(openai.BadRequestError) as raised:
        site.ana.openai().responses.create(input="Hi", tools=[{"type": "web_search"}], tool_choice=choice)
    assert raised.value.param == "tool_choice"
