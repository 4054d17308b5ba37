import pytest
from websockets.exceptions import InvalidStatus

from tests.harness.site import ENDLESS, HELLO, open_socket, unique, until


def test_several_requests_share_a_socket_and_each_is_done_once(ana):
    with ana.websocket() as socket:
        endless = socket.generate(prompt="Once", **ENDLESS)
        chat = socket.generate(messages=HELLO, n=2, max_tokens=5, ignore_eos=True)
        done = socket.expect("done", id=chat)
        socket.send("abort", id=endless)
        aborted = socket.expect("done", id=endless)
        socket.send("abort", id=endless)
        socket.expect("done", id=socket.generate(prompt="Once", max_tokens=1))
    assert done["usage"].pop("prompt_tokens_details") == {"cached_tokens": ana.record(chat)["cached_tokens"]}
    assert done["usage"].pop("completion_tokens_details") == {
        "reasoning_tokens": 0,
        "accepted_prediction_tokens": 0,
        "rejected_prediction_tokens": 0,
    }
    assert done == {
        "type": "done",
        "id": chat,
        "model": ana.record(chat)["model"],
        "status": "completed",
        "finish_reasons": ["length", "length"],
        "usage": {"prompt_tokens": 36, "completion_tokens": 10, "total_tokens": 46},
        "abort_reason": None,
        "error": None,
    }
    assert (aborted["status"], aborted["abort_reason"], aborted["error"]) == ("aborted", "requested", None)
    assert [frame["type"] for frame in socket.seen if frame["type"] in ("done", "error")] == ["done"] * 3
    for record in map(ana.record, (endless, chat)):
        assert record["transport"] == "websocket"
        assert all(socket.text(record["id"], choice["index"]) == choice["text"] for choice in record["choices"])


def test_a_request_can_be_aborted_by_its_ref_before_it_is_accepted(ana):
    with ana.websocket() as socket:
        socket.send("generate", ref={"any": 1}, prompt="Once", **ENDLESS)
        socket.send("abort", ref={"any": 1})
        request_id = socket.expect("accepted", ref={"any": 1})["id"]
        assert socket.expect("done", id=request_id)["finish_reasons"] == ["abort"]
    assert ana.record(request_id)["abort_via"] == "websocket"


def test_someone_elses_abort_is_an_error_in_the_done_frame(site, ana):
    with ana.websocket() as socket:
        site.operator.abort(socket.generate(prompt="Once", **ENDLESS))
        assert socket.expect("done")["error"]["code"] == "request_aborted"


@pytest.mark.both_databases
def test_attaching_at_an_offset_gives_exactly_what_follows(ana):
    with ana.websocket() as first:
        request_id = first.generate(prompt="one, two, three,", temperature=0, background=True, **ENDLESS)
        first.expect("delta")
    with ana.websocket() as second:
        second.send("attach", id=request_id, offsets=[first.deltas(request_id)[-1]["offset"]])
        second.expect("delta")
        second.send("attach", id=request_id)
        assert second.expect("error")["error"]["code"] == "already_attached"
        ana.abort(request_id)
        second.expect("done")
    with ana.websocket() as third:
        third.send("attach", id=request_id)
        assert third.expect("done") == second.expect("done")
    whole = ana.record(request_id)["choices"][0]["text"]
    assert first.text(request_id) + second.text(request_id) == third.text(request_id) == whole


def test_a_background_request_runs_even_if_the_socket_closes_at_once(ana):
    label = unique()
    with ana.websocket() as socket:
        socket.send("generate", prompt="Once", max_tokens=2, background=True, request_id=label)
    assert len(until(lambda: ana.rows(label=label, status="completed"))) == 1


def test_a_bad_frame_gets_an_error_and_the_socket_stays_open(ana):
    ended = ana.ended(ana.background(max_tokens=1))["id"]
    bad = [
        ("generate", {"prompt": "a", "temperature": 9}, "temperature"),
        ("generate", {"prompt": "a", "background": "yes"}, "background"),
        ("generate", {}, "messages"),
        ("dance", {}, "type"),
        (["abort"], {}, "type"),
        ("abort", {}, "ref"),
        ("abort", {"all": True}, "all"),
        ("attach", {}, "id"),
        ("attach", {"id": ended, "offsets": [0, 0]}, "offsets"),
        ("attach", {"id": ended, "offsets": [99]}, "offsets"),
        ("attach", {"id": ended, "offsets": [-1]}, "offsets"),
    ]
    with ana.websocket() as socket:
        for number, (kind, fields, param) in enumerate(bad):
            socket.send(kind, ref=number, **fields)
            assert socket.expect("error", ref=number)["error"]["param"] == param
        for raw in ("{", "[]", b"{}"):
            socket.connection.send(raw)
        assert socket.expect("done", id=socket.generate(prompt="a", max_tokens=1))["status"] == "completed"
        assert len([frame for frame in socket.seen if frame["type"] == "error"]) == len(bad) + 3


def test_a_browser_sends_its_key_as_a_subprotocol(site, ana):
    with open_socket(site.url, subprotocols=["reins.v1", f"bearer.{ana.key}"], origin="https://any.example") as socket:
        assert socket.connection.subprotocol == "reins.v1"
        assert ana.record(socket.generate(prompt="a", max_tokens=1))["user"] == "ana"


@pytest.mark.parametrize("options", [{}, {"subprotocols": ["reins.v1", "bearer.wrong"]}], ids=["none", "wrong"])
def test_a_bad_key_gets_an_error_frame_and_close_code_4401(site, options):
    with open_socket(site.url, **options) as socket:
        socket.expect_refusal()


def test_a_staff_login_counts_only_from_the_servers_own_pages(site):
    with site.admin() as browser:
        cookie = {"Cookie": f"reins_session={browser.cookies['reins_session']}"}
    with open_socket(site.url, additional_headers=cookie, origin=site.url) as socket:
        record = site.operator.record(socket.generate(prompt="a", max_tokens=1))
        assert (record["user"], record["key"]) == ("admin", None)
    with open_socket(site.url, additional_headers=cookie, origin="https://app.example") as socket:
        socket.expect_refusal()


def test_an_unknown_path_is_refused(site):
    with pytest.raises(InvalidStatus), open_socket(f"{site.url}/other"):
        pass
