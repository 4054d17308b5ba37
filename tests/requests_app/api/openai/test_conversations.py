import json

import openai
import pytest
from openai.types.conversations import ConversationItemList

from benchmarks.services import until
from tests.harness.site import Client

SHORT = {"max_output_tokens": 4, "extra_body": {"ignore_eos": True, "seed": 1}}
ENDLESS = {"extra_body": {"ignore_eos": True}}


def said(text, role="user"):
    return {"role": role, "content": text}


def listed(client, conversation, **query):
    return list(client.conversations.items.list(conversation.id, **{"order": "asc"} | query))


def texts(client, conversation):
    return [item.content[0].text for item in listed(client, conversation)]


def refusal(call, *args, **fields):
    with pytest.raises(openai.APIStatusError) as refused:
        call(*args, **fields)
    return refused.value.status_code, refused.value.param


@pytest.fixture
def client(ana):
    return ana.openai()


@pytest.mark.both_databases
def test_a_conversation_and_its_items_are_created_read_changed_and_deleted(ana, client):
    odd = "<b>\0\ud83d\uffff"
    made = ana.post(
        "/v1/conversations", content=b'{"items": [{"role": "user", "content": "<b>\\u0000\\ud83d\\uffff"}]}'
    )
    conversation = client.conversations.update(made.json()["id"], metadata={"topic": "sea"})
    assert client.conversations.retrieve(conversation.id).metadata == {"topic": "sea"}
    added = client.conversations.items.create(
        conversation.id,
        items=[
            said("Hello", "assistant"),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
        ],
    )
    first, *others = listed(client, conversation)
    assert (first.content[0].text, others) == (odd, added.data)
    ConversationItemList.model_validate(ana.get(f"/v1/conversations/{conversation.id}/items?limit=4").json())
    assert client.conversations.items.retrieve(added.last_id, conversation_id=conversation.id).output == "Sunny"

    assert client.conversations.items.delete(first.id, conversation_id=conversation.id) == conversation
    assert refusal(client.conversations.items.retrieve, first.id, conversation_id=conversation.id) == (404, None)
    assert listed(client, conversation) == others
    assert client.conversations.update(conversation.id, metadata=None).metadata == {}
    assert client.conversations.delete(conversation.id).deleted
    assert refusal(client.conversations.retrieve, conversation.id) == (404, None)
    assert refusal(client.responses.create, conversation=conversation.id, input="Hi") == (404, "conversation")


@pytest.mark.both_databases
def test_a_response_gets_the_prompt_that_the_same_items_would_make(ana, client):
    conversation = client.conversations.create(items=[said("Be brief.", "developer")])
    first = client.responses.create(conversation=conversation.id, input="One", instructions="Not kept.", **SHORT)
    client.conversations.items.create(conversation.id, items=[said("Two")])
    outside = client.responses.create(input="Elsewhere", **SHORT)
    reference = {"type": "item_reference", "id": outside.output[0].id}
    second = client.responses.create(conversation={"id": conversation.id}, input=[reference, said("Three")], **SHORT)
    *before, last = items = listed(client, conversation)
    one, two = first.output_text, second.output_text
    assert texts(client, conversation) == ["Be brief.", "One", one, "Two", outside.output_text, "Three", two]
    assert (len({item.id for item in items}), last.id, last.status) == (7, second.output[0].id, "incomplete")

    whole = client.responses.create(input=[item.to_dict() for item in before], **SHORT)
    assert (whole.output_text, whole.usage.input_tokens, whole.conversation) == (two, second.usage.input_tokens, None)
    assert second.conversation.id == client.responses.retrieve(second.id).conversation.id == conversation.id
    assert [row["id"] for row in ana.rows(conversation=conversation.id)] == [second.id, first.id]

    client.conversations.items.delete(items[5].id, conversation_id=conversation.id)
    client.responses.delete(first.id)
    client.responses.delete(outside.id)
    assert texts(client, conversation) == ["Be brief.", "Two", two]
    left = client.responses.create(input=[item.to_dict() for item in listed(client, conversation)], **SHORT)
    assert client.responses.create(conversation=conversation.id, **SHORT).usage.input_tokens == left.usage.input_tokens


def test_pages_give_each_item_once_even_while_they_are_being_deleted(client):
    conversation = client.conversations.create(items=[said("a"), said("b")])
    client.responses.create(conversation=conversation.id, input=[said("c"), said("d"), said("e")], **SHORT)
    client.conversations.items.create(conversation.id, items=[said("f")])
    assert len(items := listed(client, conversation)) == 7
    for limit in 1, 3, 7:
        assert listed(client, conversation, limit=limit) == items
        assert list(client.conversations.items.list(conversation.id, limit=limit)) == items[::-1]
    assert not client.conversations.items.list(conversation.id, limit=7).has_more

    deleted = []
    for item in client.conversations.items.list(conversation.id, limit=2):
        client.conversations.items.delete(item.id, conversation_id=conversation.id)
        deleted.append(item)
    assert (deleted, listed(client, conversation)) == (items[::-1], [])


def test_a_turn_joins_when_it_ends_unless_its_client_would_send_it_again(ana, client):
    conversation = client.conversations.create()
    slow = client.responses.create(conversation=conversation.id, input="Slow", background=True, **ENDLESS)
    with client.responses.create(conversation=conversation.id, input="Left", stream=True, **ENDLESS) as stream:
        left = next(stream).response.id
    assert ana.ended(left)["abort_reason"] == "disconnect"
    assert refusal(client.responses.create, conversation=conversation.id, input="Bad", top_p=2) == (400, "top_p")
    ana.grows(slow.id)
    assert listed(client, conversation) == []

    once = {"conversation": conversation.id, "input": "Quick", "extra_headers": {"Idempotency-Key": conversation.id}}
    quick, _ = (client.responses.create(**once, **SHORT) for _ in range(2))
    cancelled = client.responses.cancel(slow.id)
    assert texts(client, conversation) == ["Quick", quick.output_text, "Slow", cancelled.output_text]


def test_a_line_of_a_batch_can_be_a_turn(client):
    conversation = client.conversations.create()
    body = {"conversation": conversation.id, "input": "Hi", "max_output_tokens": 4, "ignore_eos": True}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body})
    file = client.files.create(file=("lines.jsonl", line.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h")
    output = until(lambda: client.batches.retrieve(batch.id).output_file_id)
    response = json.loads(client.files.content(output).text)["response"]["body"]
    assert response["conversation"] == {"id": conversation.id}
    assert texts(client, conversation) == ["Hi", response["output"][0]["content"][0]["text"]]


@pytest.mark.slow
def test_a_background_turn_joins_once_after_its_web_process_and_its_engine_are_killed(own_site):
    site = own_site.serve_fake()
    other, client = site.another_web(), site.operator.openai()
    conversation = client.conversations.create()
    started = other.openai().responses.create(conversation=conversation.id, input="Hi", background=True, **ENDLESS)
    site.operator.grows(started.id)
    other.process.kill()
    site.child("engine").kill()
    site.operator.grows(started.id, attempts=2)
    cancelled = client.responses.cancel(started.id)
    assert texts(client, conversation) == ["Hi", cancelled.output_text]


def test_only_its_owner_or_its_end_user_reaches_a_conversation(site, ana, client):
    eve, fay = (Client(site, ana.post("/api/tokens/", json={"end_user": name}).json()["token"]) for name in "ef")
    conversation = eve.openai().conversations.create(items=[said("Mine")])
    turn = eve.openai().responses.create(conversation=conversation.id, input="Hi", **SHORT)
    assert len(listed(client, conversation)) == 3
    path, item = f"/v1/conversations/{conversation.id}", turn.output[0].id
    for stranger in fay, site.ben, site.operator:
        replies = [
            *(stranger.request(method, url) for method in ("GET", "DELETE") for url in (path, f"{path}/items/{item}")),
            stranger.get(f"{path}/items"),
            stranger.post(path, json={"metadata": {}}),
            stranger.post(f"{path}/items", json={"items": [said("Yours")]}),
            stranger.post("/v1/responses", json={"conversation": conversation.id, "input": "Hi"}),
            stranger.get(f"/v1/conversations/{stranger.openai().conversations.create().id}/items/{item}"),
        ]
        assert {reply.status_code for reply in replies} == {404}
    assert texts(eve.openai(), conversation) == ["Mine", "Hi", turn.output_text]


@pytest.mark.both_databases
def test_bad_input_is_named_and_adds_nothing(ana, client):
    conversation = client.conversations.create()
    path = f"/v1/conversations/{conversation.id}"
    for route, body, param in [
        ("/v1/conversations", {"metadata": {"a": 1}}, "metadata"),
        ("/v1/conversations", {"metadata": {str(n): "" for n in range(17)}}, "metadata"),
        (path, {"metadata": {"a" * 65: ""}}, "metadata"),
        (path, {"items": []}, "items"),
        (f"{path}/items", {}, "items"),
        (f"{path}/items", {"items": [said("Hi")] * 21}, "items"),
        (f"{path}/items", {"items": [said("Hi"), "Hi"]}, "items[1]"),
        (f"{path}/items", {"items": [said("Hi", "king")]}, "items[0].role"),
        (f"{path}/items", {"items": [{"type": "computer_call"}]}, "items[0]"),
    ]:
        reply = ana.post(route, json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), body
    for name, value, status in [("limit", 0, 400), ("limit", 101, 400), ("order", "up", 400), ("after", "\0", 404)]:
        reply = ana.get(f"{path}/items", params={name: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (status, name)
    assert ana.get("/v1/conversations/%00").status_code == 404
    assert ana.post("/v1/responses", json={"conversation": "\0", "input": "Hi"}).status_code == 404
    assert listed(client, conversation) == []


def test_an_added_output_must_answer_a_call_and_an_id_is_sent_once(client):
    call = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c1", "output": "seen"}
    conversation, add = client.conversations.create(items=[call]), client.conversations.items.create
    with pytest.raises(openai.BadRequestError, match="no tool call before it"):
        add(conversation.id, items=[output | {"call_id": "c2"}])
    with pytest.raises(openai.BadRequestError, match="has the same id"):
        add(conversation.id, items=[said("twice") | {"id": "msg_1"}] * 2)
    add(conversation.id, items=[output])
    assert len(client.conversations.items.list(conversation.id).data) == 2


def test_large_items_end_a_page_early_and_fill_a_conversation(client):
    large, conversation = said("x" * 5 * 2**20), client.conversations.create()
    client.conversations.items.create(conversation.id, items=[large] * 3)
    assert refusal(client.conversations.items.create, conversation.id, items=[large]) == (400, "items")
    page = client.conversations.items.list(conversation.id)
    assert (len(page.data) < 3, page.has_more) == (True, True)
    client.conversations.delete(conversation.id)
