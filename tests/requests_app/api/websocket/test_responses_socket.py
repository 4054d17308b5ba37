import json
from contextlib import contextmanager

import pytest
from websockets.sync.client import connect

from benchmarks.services import until
from tests.harness.site import FAKE_MODEL, Client, Socket, events, unique

CREATE = "response.create"
ENDLESS = {"input": "Hello", "ignore_eos": True}
SHORT = ENDLESS | {"max_output_tokens": 4}


@contextmanager
def opened(client, **headers):
    url, headers = (
        f"ws://{client.base_url.netloc.decode()}/v1/responses",
        {"Authorization": f"Bearer {client.key}"} | headers,
    )
    with connect(url, additional_headers=headers, proxy=None, max_queue=None, max_size=None) as connection:
        yield Socket(connection)


def replayed(client, public_id):
    with client.stream("GET", f"/v1/responses/{public_id}?stream=true") as response:
        return list(events(response))


@pytest.mark.both_databases
def test_the_openai_client_gets_a_streams_events_and_continues_from_a_warm_up(ana):
    def respond(**body):
        socket.response.create(model=FAKE_MODEL, **body)
        seen = [socket.recv()]
        while seen[-1].type not in ("response.completed", "response.incomplete", "error"):
            seen.append(socket.recv())
        return seen

    session, client = unique(), ana.openai()
    long, question = {"role": "user", "content": f"{session} and more. " * 10}, {"role": "user", "content": "Well?"}
    with client.responses.connect({}, {"Session-Id": session}, {"proxy": None}) as socket:
        warm = respond(input=[long], generate=False)[-1].response
        seen = respond(input=[question], previous_response_id=warm.id, max_output_tokens=4)
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    assert client.responses.retrieve(warm.id).to_dict() == warm.to_dict()
    answer = seen[-1].response
    assert [event.to_dict() for event in seen] == replayed(ana, answer.id)
    whole = client.responses.create(input=[long, question], max_output_tokens=1)
    assert answer.usage.input_tokens == whole.usage.input_tokens
    assert answer.usage.input_tokens_details.cached_tokens > warm.usage.input_tokens / 2
    rows = [(row["id"], row["transport"]) for row in ana.rows(session=session)]
    assert rows == [(answer.id, "websocket"), (warm.id, "websocket")]


def test_a_lane_runs_its_responses_in_order_while_another_lane_goes_on(ana):
    with opened(ana) as socket:
        socket.send(CREATE, stream_id="a", **ENDLESS)
        socket.send(CREATE, stream_id="a", top_p=2, **SHORT)
        socket.send(CREATE, stream_id="a", **SHORT)
        socket.send(CREATE, stream_id="b", **SHORT)
        socket.expect("response.incomplete", stream_id="b")
        ana.abort(socket.expect("response.created", stream_id="a")["response"]["id"])
        socket.expect("response.incomplete", stream_id="a")
        before, socket.seen = socket.seen, []
        socket.expect("response.incomplete", stream_id="a")
    marks = ("response.created", "response.incomplete", "error")
    in_a = [frame["type"] for frame in before + socket.seen if frame["stream_id"] == "a" and frame["type"] in marks]
    assert in_a == [*marks, *marks[:2]]


def test_closing_aborts_foreground_responses_and_spares_background_ones(ana):
    session = unique()
    with opened(ana, **{"X-Session-Id": session}) as socket:
        socket.send(CREATE, request_id="running", **ENDLESS)
        socket.send(CREATE, request_id="waiting", **ENDLESS)
        socket.send(CREATE, request_id="background", background=True, **ENDLESS)
        running = socket.expect("response.created")["response"]["id"]
    assert ana.ended(running)["abort_reason"] == "disconnect"
    ana.grows(until(lambda: ana.rows(session=session, label="background"))[0]["id"], by=20)
    assert [row["label"] for row in ana.rows(session=session)] == ["background", "running"]


def test_frames_that_wait_are_bounded_and_do_not_hide_a_disconnect(ana):
    with opened(ana) as socket:
        socket.send(CREATE, **ENDLESS)
        running = socket.expect("response.created")["response"]["id"]
        for _ in range(3):
            socket.send(CREATE, input="x" * 12 * 2**20)
        assert socket.expect("error", status=429)["error"]["code"] == "too_many_requests"
    assert ana.ended(running)["abort_reason"] == "disconnect"


def test_a_bad_frame_is_named_and_the_socket_stays_open(site, ana):
    with opened(ana) as socket:
        for frame, code, param in [
            ([], "invalid_value", None),
            ({"type": "response.steer"}, "invalid_value", "type"),
            ({"type": CREATE, "stream_id": 1}, "invalid_value", "stream_id"),
            ({"type": CREATE}, "missing_field", "input"),
            ({"type": CREATE, "previous_response_id": "resp_1"}, "previous_response_not_found", "previous_response_id"),
        ]:
            socket.seen.clear()
            socket.connection.send(json.dumps(frame))
            error = socket.expect("error", status=400)["error"]
            assert (error["code"], error["param"]) == (code, param)
        socket.send(CREATE, **ENDLESS)
        site.operator.abort(socket.expect("response.created")["response"]["id"])
        assert socket.expect("error", status=410)["error"]["code"] == "request_aborted"
    assert [row["status"] for row in ana.rows()[:3]] == ["aborted", "rejected", "rejected"]


def test_a_bad_or_revoked_key_closes_the_socket(site):
    with opened(Client(site, "wrong")) as socket:
        socket.expect_refusal()
    with opened(client := site.operator.new_key("ana")) as socket:
        socket.send(CREATE, **SHORT)
        socket.expect("response.incomplete")
        site.operator.post(f"/api/keys/{client.id}/revoke/")
        socket.expect_refusal()


def test_the_last_frame_has_logprobs_that_were_too_many_to_keep_in_memory(ana):
    with opened(ana) as socket:
        socket.send(CREATE, **ENDLESS, max_output_tokens=300, top_logprobs=20)
        response = socket.expect("response.incomplete")["response"]
    sent = [each for frame in socket.seen if "delta" in frame for each in frame["logprobs"]]
    assert response["output"][0]["content"][0]["logprobs"] == sent
    assert len(sent) > 250
