"""Crashes and hangs under `reins serve`."""

import re
import resource
import sqlite3
import sys
from contextlib import ExitStack, closing

import psutil
import pytest

from benchmarks import fake
from benchmarks.deployment import sabotage
from tests.harness.site import ENDLESS, HELLO, Site, is_gone, text_of, unique, until

GREEDY = {"prompt": "Once", "temperature": 0}
SEEDED = {"prompt": "Once", "seed": 7, "n": 2, "top_k": 40, "repetition_penalty": 1.3, "presence_penalty": 1}


@pytest.fixture(scope="module", params=["fake backend", pytest.param("tiny model", marks=pytest.mark.slow)])
def supervised(request, tmp_path_factory):
    """A server whose engine dies on a prompt that starts with token 666, and hangs once on the prompt [777]."""
    folder = tmp_path_factory.mktemp("recovery")
    with Site(folder, REINS_EXPIRY_SECONDS="5", REINS_STALL_SECONDS="5", **sabotage("poison")) as site:
        if request.param == "fake backend":
            yield site.serve_fake()
        else:
            yield site.serve(request.getfixturevalue("tiny_model"), "--dtype=float32", "--kv-cache-tokens=131072")


@pytest.fixture
def site(supervised):
    yield supervised
    supervised.operator.abort(stop_all=True)
    supervised.wait_until_idle()


@pytest.mark.both_databases
def test_streams_whose_engine_is_killed_equal_undisturbed_ones(site):
    client = site.operator
    with client.streaming(GREEDY) as greedy, client.websocket() as websocket:
        seeded = websocket.generate(**SEEDED | ENDLESS)
        websocket.expect("delta", index=1)
        client.grows(greedy.id)
        site.child("engine").kill()
        for request_id in (greedy.id, seeded):
            client.grows(request_id, attempts=2, by=20)
        client.abort(greedy.id, seeded)
        websocket.expect("done")
        received = {greedy.id: [text_of(list(greedy.events))], seeded: [websocket.text(seeded, i) for i in range(2)]}

    for (request_id, texts), body in zip(received.items(), (GREEDY, SEEDED), strict=True):
        record = client.record(request_id)
        assert [choice["text"] for choice in record["choices"]] == texts
        assert [event["kind"] for event in record["events"]] == ["queued", "running", "queued", "running", "aborted"]
        longest = max(choice["completion_tokens"] for choice in record["choices"])
        undisturbed = client.post("/v1/completions", json=body | ENDLESS | {"max_tokens": longest}).json()["choices"]
        assert all(choice["text"].startswith(text) for choice, text in zip(undisturbed, texts, strict=True))
        assert f"Resuming {request_id}" in site.log
    assert "The engine process was killed by SIGKILL; starting another now" in site.log


@pytest.mark.slow
def test_a_request_that_keeps_killing_engines_fails_alone(site):
    client = site.operator
    survivors = [client.start_endless() for _ in range(2)]
    reply = client.post("/v1/completions", json={"prompt": [666]})
    assert (reply.status_code, reply.headers["X-Should-Retry"]) == (500, "false")
    assert "killed by SIGKILL" in reply.json()["error"]["message"]
    assert client.record(reply.headers["X-Request-Id"])["attempts"] == 4
    for survivor in survivors:
        client.grows(survivor)
    assert re.search(r"starting another in [\d.]+ s", site.log)


@pytest.mark.slow
def test_a_hung_model_loop_is_replaced_and_aborts_do_not_wait_for_it(site):
    client, hung = site.operator, site.child("engine")
    bystander = client.start_endless()
    with client.streaming({"prompt": [777], "max_tokens": 5}) as stream:
        until(lambda: client.record(stream.id)["completion_tokens"])
        assert len(client.abort(bystander)["aborted"]) == 1
        chunks = list(stream.events)
    record = client.record(stream.id)
    assert (record["status"], record["attempts"], record["choices"][0]["text"]) == ("completed", 2, text_of(chunks))
    assert "The model loop has hung" in site.log
    assert is_gone(hung)


@pytest.mark.slow
def test_frozen_children_are_killed_and_replaced_on_the_same_port(site):
    client, label = site.operator, unique()
    background = client.start_endless()
    frozen = [site.child("web"), site.child("engine")]
    with client.send_raw("/v1/chat/completions", {"messages": HELLO, "request_id": label} | ENDLESS):
        foreground = client.generating(label)
        for process in frozen:
            process.suspend()
        until(lambda: all(map(is_gone, frozen)))
        assert client.ended(foreground)["abort_reason"] == "disconnect"
    client.grows(background, attempts=2)
    assert "The web process went silent" in site.log


@pytest.mark.sqlite
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change the limits of another process")
def test_a_full_disk_gives_errors_and_damages_nothing(site):
    client, store = site.operator, site.folder / "data/reins.sqlite3"
    with client.streaming(GREEDY) as stream, ExitStack() as full:
        client.grows(stream.id)
        for child in psutil.Process(site.process.pid).children():
            _, hard = before = child.rlimit(resource.RLIMIT_FSIZE)
            child.rlimit(resource.RLIMIT_FSIZE, (1000, hard))  # A write now fails in the middle of a page.
            full.callback(child.rlimit, resource.RLIMIT_FSIZE, before)
        for route, body in (("/api/requests/", GREEDY), ("/v1/abort_requests", {"stop_all": True})):
            refused = client.post(route, json=body)
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "database_unavailable")
        until(lambda: client.get("/health").status_code == 503)
        assert client.record(stream.id)["status"] == "running"
        full.close()
        client.grows(stream.id)
        client.abort(stream.id)
        assert text_of(list(stream.events)) == client.record(stream.id)["choices"][0]["text"]
    with closing(sqlite3.connect(store)) as direct:
        assert direct.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.slow
def test_killing_serve_leaves_no_child_and_a_restart_takes_up_the_background_work(own_site):
    client = own_site.serve_fake("--max-sequences=1").operator
    running, queued = client.start_endless(), client.background(max_tokens=2)
    children = [own_site.child("web"), own_site.child("engine")]
    with client.streaming(GREEDY) as stream:
        children[1].suspend()
        own_site.process.kill()
        *_, error, _ = stream.events
    assert "shutting down" in error["error"]["message"]
    until(lambda: all(map(is_gone, children)))

    client = own_site.serve_fake().operator
    assert client.ended(queued)["status"] == "completed"
    client.grows(running, attempts=2)
    assert client.record(stream.id)["abort_reason"] == "shutdown"
    own_site.process.terminate()
    assert own_site.process.wait() == 0
    assert "Traceback" not in own_site.log


@pytest.mark.slow
def test_a_call_stops_waiting_for_engines_that_keep_failing_to_load(own_site, tmp_path):
    (folder := tmp_path / "model").mkdir()
    own_site.environment |= fake.variables()
    site = own_site.serve(str(folder), "--served-model-name=m")
    folder.rmdir()
    site.child("engine").kill()
    reply = site.operator.post("/v1/completions", json=GREEDY, timeout=300)
    assert reply.status_code == 503 and "no such folder" in reply.json()["error"]["message"]
