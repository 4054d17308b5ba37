import itertools

import openai
import pytest

from benchmarks.services import until
from tests.harness.schemas import CITY
from tests.harness.site import Client, events, post_events

PATH = "/v1/responses"
ENDLESS = {"input": "Hello", "ignore_eos": True}
SHORT = {"max_output_tokens": 4, "ignore_eos": True}


def resumed(client, public_id, after=None):
    query = {"stream": "true"} | ({} if after is None else {"starting_after": after})
    with client.stream("GET", f"{PATH}/{public_id}", params=query) as response:
        yield from events(response)


def text_of(response):
    return "".join(part["text"] for item in response["output"] if item["type"] == "message" for part in item["content"])


@pytest.mark.slow
def test_a_background_stream_outlives_its_client_and_its_processes_and_resumes_with_the_same_events(site):
    other = site.another_web()
    with Client(site, site.ana.key, other.base_url).stream(
        "POST", PATH, json=ENDLESS | {"background": True, "stream": True}
    ) as response:
        seen = list(itertools.islice(events(response), 30))
        other.process.kill()
    public_id = seen[0]["response"]["id"]
    site.ana.grows(public_id, by=50)
    stream = resumed(site.ana, public_id, after=seen[-1]["sequence_number"])
    seen += itertools.islice(stream, 100)
    cancelled = site.ana.post(f"{PATH}/{public_id}/cancel").json()
    seen += stream

    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    assert (seen[-1]["type"], seen[-1]["response"]) == ("response.incomplete", cancelled)
    assert (cancelled["status"], cancelled["incomplete_details"]) == ("cancelled", {"reason": "abort"})
    deltas = "".join(event["delta"] for event in seen if event["type"] == "response.output_text.delta")
    assert deltas == text_of(cancelled) == site.ana.record(public_id)["choices"][0]["text"]
    assert list(resumed(site.ana, public_id)) == seen
    assert site.ana.get(f"{PATH}/{public_id}").json() == cancelled


def test_a_foreground_response_is_aborted_by_leaving_and_an_operators_abort_is_an_error(site, meanwhile):
    with site.ana.stream("POST", PATH, json=ENDLESS | {"stream": True}) as response:
        left = response.headers["X-Request-Id"]
    assert site.ana.ended(left)["abort_reason"] == "disconnect"

    plain, stream = meanwhile(site.ana.post, PATH, json=ENDLESS), meanwhile(post_events, site.ana, PATH, ENDLESS)
    until(lambda: sum(row["completion_tokens"] > 0 for row in site.ana.rows(status="running")) == 2)
    site.operator.abort(stop_all=True)
    reply, (*_, incomplete, error) = plain.result(), stream.result()
    assert (reply.status_code, reply.json()["error"]["code"], reply.json()["status"]) == (
        410,
        "request_aborted",
        "cancelled",
    )
    assert (incomplete["type"], error["type"]) == ("response.incomplete", "error")
    assert error["code"] == error["error"]["code"] == "request_aborted"


@pytest.mark.both_databases
def test_a_previous_response_references_and_whole_items_make_the_same_prompt(site):
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    question = {"role": "user", "content": "Is it warm?"}
    forced = {"tools": tools, "tool_choice": {"type": "function", "name": "weather"}, "instructions": "Not inherited."}
    first = site.ana.post(PATH, json={"input": question["content"]} | forced).json()
    [call] = first["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny"}
    second = site.ana.post(PATH, json=SHORT | {"previous_response_id": first["id"], "input": [result]}).json()
    assert (second["status"], second["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})

    [answer], more = second["output"], {"role": "user", "content": [{"type": "input_text", "text": "Thanks"}]}
    reference = [{"type": "item_reference", "id": item["id"]} for item in (call, answer)]
    ways = [
        {"previous_response_id": second["id"], "input": [more]},
        {"input": [question, call, result, answer, more]},
        {"input": [question, reference[0], result, reference[1], more]},
    ]
    replies = [site.ana.post(PATH, json=way | SHORT | {"seed": 1}).json() for way in ways]
    assert len({(text_of(reply), reply["usage"]["input_tokens"]) for reply in replies}) == 1

    for stranger in site.ben, site.operator:
        assert [stranger.post(PATH, json=way | SHORT).status_code for way in ways] == [404, 200, 404]
    assert {
        site.ben.get(f"{PATH}/{first['id']}").status_code,
        site.ben.post(f"{PATH}/{first['id']}/cancel").status_code,
    } == {404}


def test_tools_that_items_brought_stay_available_after_a_previous_response(site):
    brought = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "weather"}]}
    question = {"role": "user", "content": "Is it warm?"}
    body = SHORT | {"input": [brought, brought, question], "tool_choice": "none"}
    first = site.ana.post(PATH, json=body).json()
    second = site.ana.post(PATH, json=body | {"input": "Well?", "previous_response_id": first["id"]}).json()
    forced = {"input": "Ask.", "tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 1}
    assert site.ana.post(PATH, json=forced).status_code == 400
    third = site.ana.post(PATH, json=forced | {"previous_response_id": second["id"]}).json()
    whole = [brought, question, *first["output"], {"role": "user", "content": "Well?"}, *second["output"]]
    again = site.ana.post(PATH, json=forced | {"input": [*whole, {"role": "user", "content": "Ask."}]}).json()
    assert third["usage"]["input_tokens"] == again["usage"]["input_tokens"]


@pytest.mark.both_databases
def test_deleting_a_response_blanks_its_texts_and_keeps_its_counts(site):
    owner = site.operator.new_key("dora")
    client = owner.openai()
    ended = client.responses.create(input="A secret", max_output_tokens=4, extra_body={"ignore_eos": True})
    live = owner.post(PATH, json=ENDLESS | {"background": True}).json()["id"]
    owner.grows(live)
    assert [who.delete(f"{PATH}/{live}").status_code for who in (site.ben, site.operator)] == [404, 403]
    assert owner.record(live)["status"] == "running"

    for public_id in ended.id, live, live:
        client.responses.delete(public_id)
        with pytest.raises(openai.APIStatusError) as refusal:
            client.responses.retrieve(public_id)
        assert (refusal.value.status_code, refusal.value.code) == (410, "texts_blanked")
    first, second = owner.record(ended.id), owner.record(live)
    assert (first["status"], first["completion_tokens"], first["input"]) == ("completed", 4, None)
    assert (second["status"], second["aborted_by"], second["choices"][0]["text"]) == ("aborted", "dora", None)
    ours = f"public_id IN ('{ended.id}', '{live}')"
    until(lambda: not site.query(f"SELECT 1 FROM requests_app_request WHERE {ours} AND NOT settled"))
    assert sum(row["completion_tokens"] for row in owner.usage()) == 4 + second["completion_tokens"] > 4


def test_bad_input_is_named(site):
    live = site.ana.post(PATH, json=ENDLESS | {"background": True}).json()
    assert live["status"] == "queued"
    for fields, param in [
        ({"input": None}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].call_id"),
        ({"input": [{"type": "computer_call"}]}, "input[0]"),
        ({"previous_response_id": live["id"]}, "previous_response_id"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "text"}}}}, "text.format"),
        ({"conversation": 1}, "conversation"),
        ({"conversation": "conv_1", "previous_response_id": "resp_1"}, "conversation"),
        ({"n": 2}, "n"),
    ]:
        reply = site.ana.post(PATH, json={"input": "Hi"} | fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), fields
    assert (
        site.ana.get(f"{PATH}/{live['id']}?stream=true&starting_after=x").json()["error"]["param"] == "starting_after"
    )
