"""What a caller sends either reaches a chat upstream or is refused."""

import pytest

from requests_app.admission import thinking
from tests.harness import batches
from tests.harness.scripted_upstream import deltas, end_chat, refusal
from tests.harness.site import HELLO

MARK = {"cache_control": {"type": "ephemeral"}}
UNKNOWN = {"provider": {"zdr": True}, "store": False, "service_tier": "flex", "safety_identifier": "visitor"}
UNKNOWN |= {"brand_new": [1, {"a": None}], "empty": {}, "extra_body": {"google": {"cached_content": "x"}}} | MARK
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BODIES = {CHAT: {"messages": HELLO}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HELLO, "max_tokens": 9}}
PARAMETERS = {"type": "object", "properties": {}}


def text(words, **more):
    return {"type": "text", "text": words} | more


def test_unknown_fields_of_a_body_are_passed_on_whichever_way_it_comes(ana, upstream):
    for path, body in BODIES.items():
        assert ana.post(path, json=body | UNKNOWN).status_code == 200
    body = BODIES[CHAT] | UNKNOWN
    with ana.websocket() as socket:
        socket.expect("done", id=socket.generate(**body))
    with ana.openai().responses.connect() as socket:
        socket.send({"type": "response.create", "input": "Hi"} | UNKNOWN)
        next(event for event in socket if event.type == "response.completed")
    ana.ended(ana.post("/api/requests/", json=body | {"background": True}).json()["id"])
    batches.results(ana, batches.start(ana, [body], CHAT))
    assert len(upstream.bodies) == 7
    for sent in upstream.bodies:
        assert sent.keys() - UNKNOWN.keys() <= {
            "model",
            "messages",
            "max_tokens",
            "stream",
            "stream_options",
            "cache_salt",
        }
        assert {name: sent[name] for name in UNKNOWN} == UNKNOWN


def test_fields_that_the_chat_route_spells_otherwise_are_translated(ana, upstream):
    prediction = {"type": "content", "content": "Hello"}
    ana.post(CHAT, json=BODIES[CHAT] | {"prediction": prediction, "metadata": {"a": "b"}})
    ana.post(RESPONSES, json=BODIES[RESPONSES] | {"text": {"verbosity": "low"}, "metadata": {"a": "b"}})
    ana.post(MESSAGES, json=BODIES[MESSAGES] | {"service_tier": "standard_only", "output_config": {"new": 1}})
    chat, response, message = upstream.bodies
    assert (chat["prediction"], chat["metadata"], response["verbosity"]) == (prediction, {"a": "b"}, "low")
    assert (message["service_tier"], message["output_config"], "metadata" in response) == ("default", {"new": 1}, False)


def test_a_chats_messages_parts_and_tools_arrive_as_they_were_sent(ana, upstream):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}", "new": 1}, "newer": 2}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "new": 3}} | MARK
    sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    messages = [
        {"role": "system", "content": [text("One."), text("Two.", **MARK)]},
        {"role": "user", "content": [text("Not"), text("marked")], "name": "ana", "new": True},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_details": [{"type": "new"}]},
        {"role": "tool", "tool_call_id": "a", "content": [text("Done.", **MARK)]},
        {"role": "user", "content": [picture, sound, text("Well?", new=4)]},
    ]
    function = {"name": "f", "description": "", "parameters": PARAMETERS, "new": 5}
    tools = [{"type": "function", "function": function} | MARK]
    ana.openai().chat.completions.create(model="large", messages=messages, tools=tools)
    assert (upstream.bodies[0]["messages"], upstream.bodies[0]["tools"]) == (messages, tools)


def test_anthropics_cache_marks_go_where_a_chat_upstream_looks_for_them(claude, upstream):
    paper = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}} | MARK
    claude.create(
        model="large",
        max_tokens=9,
        system=[text("One."), text("Two.", **MARK)],
        tools=[{"name": "f", "input_schema": PARAMETERS} | MARK],
        messages=[
            {"role": "user", "content": [text("A"), text("B")]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}} | MARK]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "C"} | MARK, paper]},
        ],
    )
    [body] = upstream.bodies
    system, user, assistant, result, shown = body["messages"]
    assert (system["content"], user["content"]) == ([text("One."), text("Two.", **MARK)], [text("A"), text("B")])
    assert (result["content"], shown["content"][0]["file"]["file_data"][:20]) == (
        [text("C", **MARK)],
        "data:application/pdf",
    )
    assert all(MARK.items() <= each.items() for each in (*body["tools"], *assistant["tool_calls"], *shown["content"]))


def test_the_fields_of_a_responses_items_stay_with_them_in_later_turns(ana, upstream):
    client, part = ana.openai(), {"type": "input_text", "text": "Hi"} | MARK
    tools = [{"type": "function", "name": "f", "parameters": PARAMETERS} | MARK]
    first = client.responses.create(model="large", input=[{"role": "user", "content": [part], "new": 1}], tools=tools)
    client.responses.create(model="large", input="More", previous_response_id=first.id)
    sent = {"role": "user", "content": [text("Hi", **MARK)], "new": 1}
    assert [body["messages"][0] for body in upstream.bodies] == [sent, sent]
    assert upstream.bodies[0]["tools"][0]["cache_control"] == MARK["cache_control"]


@pytest.mark.parametrize("path", BODIES)
def test_nothing_that_reins_controls_can_be_overridden(ana, upstream, path):
    fields = {"models": ["dearer"], "route": "fallback", "Model": "dearer", "fallbacks": ["x"], "api_key": "mine"}
    fields |= {"maxTokens": 9999, "max_new_tokens": 9999, "n_predict": 9999, "options": {"num_predict": 9999}}
    fields |= {"extra_body": {"model": "dearer"}, "best_of": 8, "N": 8, "generationConfig": {"candidateCount": 8}}
    fields |= {"extra_key": "salt", "Cache_Salt": "x", "usage": {"include": False}, "Messages": HELLO}
    fields |= {thinking.FIELD: {}, "image_data": [f"{upstream.url}/a.png"]}
    for name, value in fields.items():
        reply = ana.post(path, json=BODIES[path] | {name: value})
        assert (reply.status_code, reply.json()["error"]["param"].partition(".")[0]) == (400, name)
    assert upstream.bodies == []
    ana.post(path, json=BODIES[path] | {"stream": True, "stream_options": {"include_usage": False}})
    assert all(body["stream_options"] == {"include_usage": True} for body in upstream.bodies)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ({"reasoning": {"summary": "auto"}}, None),
        ({"reasoning_effort": "low"}, {"enabled": True, "effort": "low"}),
        ({"reasoning": {"effort": "none"}}, {"enabled": False}),
        ({"reasoning": {"max_tokens": 50}}, {"enabled": True, "budget": 50}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"enabled": True, "budget": 1024}),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, {"enabled": True, "effort": "max"}),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, {"enabled": False}),
        ({"think": "high"}, {"enabled": True, "effort": "high"}),
        ({"enable_thinking": True}, {"enabled": True}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enabled": False}),
    ],
)
def test_every_way_to_ask_for_thinking_is_read(body, wanted):
    assert thinking.wanted_in(body) == wanted


def test_an_upstream_hears_that_thinking_is_on_or_off(ana, upstream):
    for kind in ("enabled", "disabled"):
        ana.post(MESSAGES, json=BODIES[MESSAGES] | {"thinking": {"type": kind}})
    ana.post(MESSAGES, json=BODIES[MESSAGES])
    ana.post(CHAT, json=BODIES[CHAT] | {"thinking": {"type": "disabled"}})
    on, off, silent, own_way = upstream.bodies
    assert (on != silent, off != silent, on != off, own_way["thinking"]) == (True, True, True, {"type": "disabled"})


def test_tokens_are_estimated_with_no_call_to_the_upstream(claude, upstream):
    short, long = (
        claude.count_tokens(model="large", messages=[{"role": "user", "content": "word" * count}])
        for count in (1, 1001)
    )
    assert (long.input_tokens - short.input_tokens, long.counts_estimated, upstream.bodies) == (1000, True, [])


def test_embeddings_and_reranks_carry_fields_and_a_client_of_tei_gets_its_own_form(ana, upstream):
    ranked = {"results": [{"index": 1, "relevance_score": 0.5}, {"index": 0, "relevance_score": 0.25}]}
    upstream.answer(lambda body: (200, ranked if "query" in body else {"data": [{"embedding": [1.0]}]}))
    more = {"provider": {"zdr": True}}
    ana.post("/v1/embeddings", json={"input": "a", "input_type": "passage"} | more)
    reply = ana.post(
        "/rerank", json={"query": "q", "texts": ["a", "b"], "return_text": True, "raw_scores": False} | more
    )
    assert reply.json() == [{"index": 1, "score": 0.5, "text": "b"}, {"index": 0, "score": 0.25, "text": "a"}]
    embed, rerank = upstream.bodies
    assert (embed["provider"], embed["input_type"]) == (rerank["provider"], "passage") == ({"zdr": True}, "passage")
    assert rerank["documents"] == ["a", "b"]
    assert ana.post("/v1/embeddings", json={"input": "a", "models": ["dearer"]}).status_code == 400


def test_a_refused_hint_is_left_out_on_the_record_for_an_agent_and_is_a_400_on_the_chat_route(ana, upstream):
    refused, fine = refusal(400, "Unknown parameter: 'client_metadata'."), [*deltas("Hi"), *end_chat()]
    upstream.answer(lambda body: refused if "client_metadata" in body else fine)
    replies = {path: ana.post(path, json=body | {"client_metadata": {"a": "b"}}) for path, body in BODIES.items()}
    assert (replies[CHAT].status_code, "client_metadata" in replies[CHAT].text) == (400, True)
    for path in RESPONSES, MESSAGES:
        assert ana.record(replies[path].json()["id"])["omitted_fields"] == ["client_metadata"]


def test_a_namespaces_fields_go_with_its_tools_and_a_tool_choices_are_refused(ana, upstream):
    tool = {"type": "function", "name": "f", "parameters": PARAMETERS}
    body = BODIES[RESPONSES] | {"tools": [{"type": "namespace", "name": "n", "tools": [tool], "new": 1}]}
    assert ana.post(RESPONSES, json=body).status_code == 200 and upstream.bodies[0]["tools"][0]["new"] == 1
    choices = {CHAT: {"type": "function", "function": {"name": "f", "new": 1}}, MESSAGES: {"type": "auto", "new": 1}}
    for path, choice in choices.items():
        refused = ana.post(path, json=BODIES[path] | {"tool_choice": choice})
        assert (refused.status_code, "'new'" in refused.text) == (400, True)


def test_an_ollama_call_becomes_a_plain_chat_for_the_upstream(ana, upstream):
    image, call = b"\xff\xd8\xff\xe0 a photo", {"function": {"name": "look", "arguments": {"at": "sea"}}}
    messages = [
        {"role": "user", "content": "What is it?", "images": [image]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_name": "look", "content": "Waves."},
    ]
    reply = ana.ollama().chat("large", messages, options={"top_p": 0.5, "num_ctx": 4096}, keep_alive="5m")
    assert (reply.message.content, reply.prompt_eval_count, reply.eval_count) == ("Hello", 11, 7)
    [body] = upstream.bodies
    question, asked, result = body["messages"]
    assert body["top_p"] == 0.5 and not body.keys() & {"options", "keep_alive", "num_ctx"}
    assert question["content"][0]["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert asked["tool_calls"][0]["id"] == result["tool_call_id"]
