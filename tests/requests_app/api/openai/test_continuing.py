"""What a response that continues others may send, and what is stored of it."""

import pytest

from benchmarks.services import until
from tests.harness.site import unique

pytestmark = pytest.mark.both_databases

CALL = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "c", "output": "Sunny"}


def respond(client, text, **more):
    body = {"input": text, "max_output_tokens": 2, "temperature": 0} | more
    return client.post("/v1/responses", json=body).json()


def new_conversation(client, *items):
    return client.post("/v1/conversations", json={"items": items}).json()["id"]


def items_of(client, conversation):
    return client.get(f"/v1/conversations/{conversation}/items", params={"order": "asc", "limit": 100}).json()["data"]


def copies(site, text):
    return site.query(f"SELECT count(*) FROM requests_app_passage WHERE messages LIKE '%{text}%'")[0][0]


def stored_size(site, response):
    """Of its body and its own passage, once it is settled."""
    sizes = (
        "length(input) + length(params) + coalesce(length(prompts), 0) + length(body.conversation) + length(messages)"
    )
    query = f"""SELECT {sizes} FROM requests_app_body body JOIN requests_app_passage own ON own.id = passage_id
        JOIN requests_app_request request ON request.id = request_id WHERE public_id = '{response["id"]}' AND settled"""
    return until(lambda: site.query(query))[0][0]


def test_an_item_that_the_conversation_has_is_refused_by_its_id(ana):
    conversation = new_conversation(ana, {"role": "user", "content": "Added"})
    first, path = respond(ana, "Hi", conversation=conversation), f"/v1/conversations/{conversation}/items"
    added, *others = items_of(ana, conversation)
    for item in added, *others, {"type": "item_reference", "id": others[-1]["id"]}:
        error = respond(ana, [{"role": "user", "content": "New"}, item], conversation=conversation)["error"]
        assert (error["param"], item["id"] in error["message"]) == ("input[1]", True)
        assert ana.post(path, json={"items": [item]}).json()["error"]["param"] == "items[0]"
    assert respond(ana, first["output"], previous_response_id=first["id"])["error"]["param"] == "input[0]"
    assert len(items_of(ana, conversation)) == 3
    ana.delete(f"{path}/{added['id']}")
    assert respond(ana, [added], conversation=conversation)["error"] is None


def test_a_tools_output_must_answer_a_call(ana):
    for items in [OUTPUT], [OUTPUT, CALL], [CALL, OUTPUT | {"call_id": "other"}]:
        error = respond(ana, items)["error"]
        assert (error["code"], error["param"].endswith("].call_id")) == ("invalid_value", True)
    assert respond(ana, [OUTPUT], conversation=new_conversation(ana, CALL))["error"] is None
    assert respond(ana, [OUTPUT], previous_response_id=respond(ana, [CALL])["id"])["error"] is None


@pytest.mark.parametrize("route", ["compact", "input_tokens"])
def test_a_route_of_openais_that_reins_lacks_says_so(ana, route):
    reply = ana.post(f"/v1/responses/{route}", json={"input": "Hi"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unsupported_feature")


@pytest.mark.parametrize("by", ["conversation", "previous_response_id"])
def test_a_turn_stores_only_what_is_new_and_its_text_goes_with_the_last_response_that_has_it(site, ana, by):
    secret, link = unique(), {"conversation": new_conversation(ana)} if by == "conversation" else {}
    turns = []
    for number in range(12):
        turns.append(respond(ana, f"{secret if number == 0 else 'Go on'} {'and on ' * 50}", **link))
        link = link if by == "conversation" else {by: turns[-1]["id"]}
    assert stored_size(site, turns[-1]) < 1.1 * stored_size(site, turns[2])
    expected = respond(ana, "Last", previous_response_id=turns[-1]["id"])
    for turn in turns[:-1]:
        ana.delete(f"/v1/responses/{turn['id']}")
    again = respond(ana, "Last", previous_response_id=turns[-1]["id"])
    assert (again["usage"]["input_tokens"], copies(site, secret)) == (expected["usage"]["input_tokens"], 1)
    for turn in turns[-1], expected, again:
        ana.delete(f"/v1/responses/{turn['id']}")
    assert copies(site, secret) == 0


def test_a_turn_gets_what_the_list_of_items_has_whatever_was_added_or_removed(site, ana):
    secret, conversation = unique(), new_conversation(ana)
    path, turns = f"/v1/conversations/{conversation}/items", []

    def turn(*items):
        """The fake model's greedy output depends on every token of the prompt."""
        sent = [*items, {"role": "user", "content": "Next"}]
        whole = respond(ana, [*items_of(ana, conversation), *sent])
        turns.append(respond(ana, sent, conversation=conversation))
        assert turns[-1]["usage"]["input_tokens"] == whole["usage"]["input_tokens"]
        assert turns[-1]["output"][0]["content"] == whole["output"][0]["content"]

    turn(), turn({"role": "user", "content": secret}), turn(CALL, OUTPUT)
    ana.post(path, json={"items": [{"role": "assistant", "content": "Added"}]})
    turn()
    ana.delete(f"{path}/{turns[-1]['output'][0]['id']}")
    turn(), turn()
    ana.delete(f"/v1/responses/{turns[1]['id']}")
    turn()
    for each in turns[2:-1]:
        ana.delete(f"/v1/responses/{each['id']}")
    assert copies(site, secret) == 0
    outside = respond(ana, "Elsewhere")
    turn({"type": "item_reference", "id": outside["output"][0]["id"]}), turn()
    ana.delete(f"/v1/responses/{outside['id']}")
    turn()
