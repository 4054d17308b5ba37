import json
import re

import jsonschema
import pytest

from benchmarks.services import until
from requests_app.admission import schemas
from requests_app.core.errors import ApiError
from tests.harness.costly_schemas import chain, optional, product_of_choices
from tests.harness.schemas import CITY, WEATHER, digits, schema_format, strict, tool
from tests.harness.site import HELLO, calls_in, events, post_events, text_of

CHAT = "/v1/chat/completions"


def test_forced_calls_keep_to_their_schemas_and_the_stream_the_socket_and_the_record_agree(site):
    body = {"messages": HELLO, "tools": [WEATHER, tool("count", digits(2))], "tool_choice": "required", "seed": 2}
    [choice] = site.ana.post(CHAT, json=body).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    for call in (each["function"] for each in choice["message"]["tool_calls"]):
        jsonschema.validate(json.loads(call["arguments"]), {"weather": CITY, "count": digits(2)}[call["name"]])

    chunks = post_events(site.ana, CHAT, body)
    streamed, request_id = calls_in(chunks), chunks[0]["id"]
    assert [call["function"] for call in streamed] == [call["function"] for call in choice["message"]["tool_calls"]]
    assert site.ana.record(request_id)["choices"][0]["tool_calls"] == streamed
    with site.ana.websocket() as socket:
        socket.send("attach", id=request_id)
        assert socket.expect("delta")["tool_calls"] == streamed


def test_a_named_or_single_call_comes_once_and_parallel_calls_have_their_own_ids(site, tokenizer):
    again = {str(tokenizer.token_to_id(name)): 100 for name in (",", "},")}
    body = {"messages": HELLO, "tools": [tool("other", {}), WEATHER], "logit_bias": again, "max_tokens": 150}
    named = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    assert [call["function"]["name"] for call in calls_in(post_events(site.ana, CHAT, body | named))] == ["weather"]
    required = body | {"tool_choice": "required", "tools": [WEATHER]}
    assert len(calls_in(post_events(site.ana, CHAT, required | {"parallel_tool_calls": False}))) == 1
    several = calls_in(post_events(site.ana, CHAT, required))
    assert len({call["id"] for call in several}) == len(several) > 1


def test_an_abort_in_the_middle_of_a_call_sends_none_and_the_record_has_what_there_was(site):
    body = {"messages": HELLO, "tools": [tool("count", digits(30_000))], "tool_choice": "required", "stream": True}
    with site.ana.stream("POST", CHAT, json=body) as response:
        request_id = response.headers["X-Request-Id"]
        site.ana.grows(request_id, by=60)
        [stopped] = site.ana.abort(request_id)["aborted"]
        chunks = list(events(response))
    [choice] = site.ana.record(request_id)["choices"]
    assert (calls_in(chunks), text_of(chunks), chunks[-2]["choices"][0]["finish_reason"]) == ([], "", "abort")
    assert re.fullmatch(r'\[\{"name": "count", "arguments": \{"digits": \[[0-9, ]+', choice["cut_tool_call"])
    assert (choice["completion_tokens"], "tool_calls" in choice) == (stopped["output_token_count"], False)


def test_an_abort_in_the_middle_of_json_gives_the_client_the_records_text(site):
    with site.ana.streaming({"prompt": "Hi"} | schema_format(digits(30_000))) as stream:
        site.ana.grows(stream.id, by=30)
        site.ana.abort(stream.id)
        text = text_of(stream.events)
    assert re.fullmatch(r'\{"digits": \[[0-9, ]+', text) and site.ana.record(stream.id)["choices"][0]["text"] == text


@pytest.mark.parametrize("backend", ["fake backend", pytest.param("tiny model", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_json_and_a_call_that_a_killed_engine_interrupts_go_on_as_they_would_have(request, meanwhile, backend):
    if backend == "fake backend":
        site, schema = request.getfixturevalue("site"), digits(250)
    else:  # Its steps are quicker, so the output must be longer to be interrupted.
        site, schema = request.getfixturevalue("own_site"), digits(700)
        site.serve(request.getfixturevalue("tiny_model"), "--dtype=float32", "--kv-cache-tokens=131072")
    bodies = [schema_format(schema), {"tools": [tool("count", schema)], "tool_choice": "required"}]
    bodies = [{"messages": HELLO, "seed": 1, "parallel_tool_calls": False, "logprobs": True} | body for body in bodies]
    streams = [meanwhile(post_events, site.operator, CHAT, body) for body in bodies]
    until(lambda: sum(row["completion_tokens"] > 20 for row in site.operator.rows(status="running")) == 2)
    site.child("engine").kill()

    answer, call = (stream.result() for stream in streams)
    for text in text_of(answer), calls_in(call)[0]["function"]["arguments"]:
        jsonschema.validate(json.loads(text), schema)
    for chunks, undisturbed in zip(
        (answer, call), [site.operator.background(prompt=None, **b) for b in bodies], strict=True
    ):
        record = site.operator.record(chunks[0]["id"])
        [choice], [expected] = record["choices"], site.operator.ended(undisturbed)["choices"]
        assert (record["attempts"], len(choice["logprobs"])) == (2, record["completion_tokens"])
        assert [entry["token"] for entry in choice["logprobs"]] == [entry["token"] for entry in expected["logprobs"]]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (schema_format({"type": "text"}), "response_format", "cannot be compiled"),
        (schema_format({"type": "array", "uniqueItems": 3}), "response_format", "not a valid JSON schema"),
        (schema_format({"$ref": "other.json"}), "response_format", "only to its own parts"),
        (schema_format(nested(40)), "response_format", "32 levels"),
        (schema_format(chain(4000)), "response_format", "overflows the stack"),
        (schema_format({"$ref": "#"}), "response_format", "nothing can follow"),
        (schema_format({"type": "integer", "divisibleBy": 2}), "response_format", "divisibleBy"),
        (schema_format({"prefixItems": [{}], "additionalItems": False}), "response_format", "mixes `prefixItems`"),
        (schema_format({"enum": [{"id": 2**53 + 1}]}), "response_format", "2^53"),
        ({"response_format": {"type": "json_object", "schema": {"not": {}}}}, "response_format", "cannot be compiled"),
        ({"response_format": {"type": "json_object", "schema": "{}"}}, "response_format", "is an object"),
        ({"response_format": {"type": "json_object", "json_schema": CITY}}, "response_format", "`schema`"),
        ({"response_format": {"type": "text", "schema": CITY}}, "response_format", "needs the `type`"),
        ({"tools": [{"name": "f", "input_schema": CITY}]}, "tools[0]", "`input_schema`"),
        ({"tools": [tool("f", optional(2001))], "tool_choice": "required"}, "tools", "2000 properties"),
        ({"tools": [tool("f", chain(4000))], "tool_choice": "required"}, "tools", "overflows the stack"),
        ({"tools": [tool("f", {"description": "x" * 2**20})]}, "tools", "1048576 bytes"),
        (schema_format(strict(**{f"p{n}": {} for n in range(2001)})), "response_format", "2000 properties"),
        (schema_format({"description": "x" * 300_000}), "response_format", "262144 bytes"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "`schema`"),
        ({"tools": [tool(f"f{n}", {}) for n in range(129)]}, "tools", "128 tools"),
        ({"tools": [tool("f", nested(40))]}, "tools", "32 levels"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1]", "repeats"),
        ({"tools": [{"type": "funtion"}]}, "tools[0]", "only functions"),
        ({"tools": [tool("f", {"type": "text"})], "tool_choice": "required"}, "tools", "cannot be compiled"),
        ({"tools": [{"type": "function", "name": "f", "strict": True, "parameters": chain(4000)}]}, "tools", "stack"),
        ({"tools": [WEATHER], "functions": [{"name": "f"}]}, "functions", "with `tools`"),
        ({"continue_final_message": True} | schema_format(CITY), "messages", "cannot have a schema"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt", "cannot be true"),
        ({"tool_choice": "required"}, "tool_choice", "no `tools`"),
        ({"tools": [WEATHER], "tool_choice": tool("other", {})}, "tool_choice", "not among"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "only 4"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids", "vocabulary"),
        ({"echo": True}, "echo", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(fake_site, fields, param, cause):
    reply = fake_site.ana.post(CHAT, json={"messages": HELLO, "stream": True} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], cause in error["message"]) == (400, param, True), error


@pytest.mark.parametrize("schema", [chain(249), optional(2000)], ids=["references", "optional properties"])
def test_a_schema_at_the_limits_is_served(site, schema):
    reply = site.ana.post(CHAT, json={"messages": HELLO, "max_tokens": 12} | schema_format(schema))
    assert reply.status_code == 200, reply.text


@pytest.mark.slow
def test_a_list_of_schemas_that_explode_is_refused_at_the_first_and_queues_nothing(site):
    bodies = [{"prompt": "Hi", "label": "explodes"} | schema_format(product_of_choices(6, n)) for n in range(24)]
    error = site.ana.post("/api/requests/", json=bodies).json()["error"]
    assert (error["param"], "too complex" in error["message"]) == ("[0].response_format", True), error
    assert {row["status"] for row in site.ana.rows(label="explodes")} <= {"rejected"}


def test_a_schema_beside_json_object_is_enforced(site):
    wanted = {"type": "json_object", "schema": CITY}
    chat = site.ana.post(CHAT, json={"messages": HELLO, "response_format": wanted}).json()
    response = site.ana.post("/v1/responses", json={"input": "Hi", "text": {"format": wanted}}).json()
    for text in chat["choices"][0]["message"]["content"], response["output"][0]["content"][0]["text"]:
        jsonschema.validate(json.loads(text), CITY)


def test_an_agents_hundred_tools_can_be_required():
    """Together they have more properties and references than one schema may, and zod's records are among them."""
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}}
    arguments = optional(20)
    arguments["properties"] |= {"city": {"$ref": "#/$defs/City"}, "flags": record}
    tools = [tool(f"f{n}", arguments | {"$defs": CITY["$defs"]}) for n in range(100)]
    schema = schemas.checked(schemas.for_tool_calls(tools, None, None), "tools")
    schemas.CompileLimit(1).check(schema, "tools")


def test_a_calls_schemas_share_one_budget_and_one_that_is_repeated_costs_nothing(monkeypatch):
    monkeypatch.setattr(schemas, "ORDINARY_SECONDS", 0)
    schemas.CompileLimit(1).check({"const": "seen"}, "tools")
    monkeypatch.setattr(schemas, "CALL_SECONDS", 0)
    budget = schemas.CompileLimit(1)
    budget.check({"const": "seen"}, "tools")
    with pytest.raises(ApiError, match="Split the call"):
        budget.check({"const": "new"}, "tools")


@pytest.mark.real_model
def test_echo_scores_the_prompt_as_harnesses_expect(site):
    text = "A flamingo 🦩 stood there"
    tokens = site.ana.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert site.ana.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    assert site.ana.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    body = {"prompt": [text, tokens], "echo": True, "logprobs": 2, "temperature": 0}
    for more in 0, 1:
        reply = site.ana.post("/v1/completions", json=body | {"max_tokens": more}).json()
        first, second = reply["choices"]
        scores = first["logprobs"]
        assert (first["text"].startswith(text), first["text"] == text) == (True, not more)
        assert (first["text"], reply["usage"]["completion_tokens"]) == (second["text"], 2 * more)
        assert {len(column) for column in scores.values()} == {len(tokens) + more}
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert text[scores["text_offset"][len(tokens) - 1] :] == scores["tokens"][len(tokens) - 1] == " there"
    assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())


def test_usage_counts_cached_tokens_and_tokenize_counts_a_chat_as_admission_does(site):
    body = {"messages": HELLO, "tools": [WEATHER], "max_tokens": 1, "cache_salt": "first"}
    usages = [site.ana.post(CHAT, json=body | more).json()["usage"] for more in ({}, {}, {"cache_salt": "second"})]
    count = site.ana.post("/tokenize", json=body).json()["count"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, (count - 1) // 16 * 16, 0]
    assert usages[0]["prompt_tokens"] == count
