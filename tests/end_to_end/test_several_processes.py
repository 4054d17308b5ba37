"""Web and engine processes with no supervisor. On PostgreSQL they share no folder."""

import signal

import pytest
from websockets.exceptions import ConnectionClosed

from benchmarks import fake
from tests.harness.site import ENDLESS, Client, Site, text_of, until

ONCE = {"prompt": "Once", "model": "tiny"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One web process, and two fake engines for the model `tiny`."""
    variables = fake.variables() | {"REINS_EXPIRY_SECONDS": "5", "REINS_DRAIN_SECONDS": "1"}
    with Site(tmp_path_factory.mktemp("several"), **variables) as site:
        key = site.new_key("olga", "--operator")
        _, site.url = site.start_web()
        site.operator = Client(site, key)
        site.before_any_engine = [
            site.operator.get("/health"),
            site.operator.post("/v1/completions", json={"prompt": "a"}),
        ]
        engines = [site.spawn("engine", "--model=tiny") for _ in range(2)]
        site.by_pid = {engine.pid: engine for engine in engines}
        until(lambda: [engine["state"] for engine in site.engines()] == ["ready"] * 2)
        yield site
        assert "Traceback" not in site.log


def busy_engine(site):
    [busy] = until(lambda: [engine for engine in site.engines() if engine["sequences"]])
    return site.by_pid[busy["pid"]]


def test_before_any_engine_calls_are_refused(site):
    health, call = site.before_any_engine
    assert (health.status_code, call.status_code, call.headers["Retry-After"]) == (503, 503, "5")
    assert call.json()["error"]["code"] == "model_unavailable"


def test_another_engine_takes_over_from_a_frozen_one_which_can_write_nothing_when_it_wakes(site):
    client = site.operator
    with client.streaming(ONCE) as stream:
        frozen = busy_engine(site)
        frozen.send_signal(signal.SIGSTOP)
        while not site.can_write():  # On SQLite, a process frozen inside a commit would block all the others.
            frozen.send_signal(signal.SIGCONT)
            client.grows(stream.id)
            frozen.send_signal(signal.SIGSTOP)
        client.grows(stream.id, attempts=2)
        frozen.send_signal(signal.SIGCONT)
        until(lambda: {e["pid"]: e["sequences"] for e in site.engines()}.get(frozen.pid) == 0)
        client.abort(stream.id)
        received = text_of(list(stream.events))
    record = client.record(stream.id)
    assert (record["attempts"], record["choices"][0]["text"]) == (2, received)
    site.wait_until_idle()


def test_a_killed_web_process_loses_its_foreground_requests_only(site):
    other = site.another_web()
    background = other.start_endless(model="tiny")
    with other.streaming(ONCE) as stream:
        other.process.kill()
        assert site.operator.ended(stream.id)["abort_reason"] == "disconnect"
    assert len(site.operator.abort(background)["aborted"]) == 1
    site.wait_until_idle()


@pytest.mark.slow
def test_a_login_works_on_every_web_process(site):
    site.run("createsuperuser", "--no-input", "--username=admin", "--email=")
    with site.admin() as browser:
        assert "Log out" in browser.get(f"{site.another_web().base_url}/admin/").text


def test_a_draining_web_process_takes_no_new_work_and_lets_its_clients_finish(site):
    other = site.another_web(REINS_DRAIN_SECONDS="1000")
    with other.streaming(ONCE) as stream, other.websocket() as websocket:
        other.process.terminate()
        until(lambda: not other.is_listening())
        websocket.send("generate", **ONCE)
        assert websocket.expect("error")["error"]["code"] == "shutting_down"
        site.operator.grows(stream.id)
        site.operator.abort(stream.id)
        assert not any("error" in event for event in stream.events)
        with pytest.raises(ConnectionClosed) as closed:
            websocket.expect("never")
    assert (closed.value.rcvd.code, other.process.wait()) == (1001, 0)


@pytest.mark.parametrize(("drain", "signals"), [("1", 1), ("1000", 2)], ids=["its time is up", "a second signal"])
@pytest.mark.slow
def test_a_web_process_aborts_what_is_left_after_its_drain(site, drain, signals):
    other = site.another_web(REINS_DRAIN_SECONDS=drain)
    with other.streaming(ONCE) as stream, other.websocket() as websocket:
        websocket.generate(**ONCE | ENDLESS)
        for _ in range(signals):
            other.process.terminate()
            until(lambda: not other.is_listening())
        *chunks, error, _ = stream.events
        assert websocket.expect("done")["abort_reason"] == "shutdown"
    record = site.operator.record(stream.id)
    assert (record["abort_reason"], record["choices"][0]["text"]) == ("shutdown", text_of(chunks))
    assert (error["error"]["code"], other.process.wait()) == ("request_aborted", 0)
    site.wait_until_idle()


@pytest.mark.slow
def test_engines_are_replaced_one_by_one_under_an_open_stream_beside_another_model(site):
    client, other = site.operator, site.another_web()
    with client.streaming(ONCE) as stream, client.websocket() as websocket:
        site.spawn("engine", "--model=tiny", "--served-model-name=second")
        for attempts in (2, 3):
            old = busy_engine(site)
            if attempts == 3:
                new = site.spawn("engine", "--model=tiny")
                site.by_pid[new.pid] = new
            old.terminate()
            assert old.wait() == 0
            client.grows(stream.id, attempts=attempts)

        until(lambda: [model["id"] for model in other.get("/v1/models").json()["data"]] == ["second", "tiny"])
        assert "second, tiny" in client.post("/v1/completions", json={"prompt": "a"}).json()["error"]["message"]
        request_id = websocket.generate(prompt="Once", model="second", **ENDLESS)
        until(lambda: {e["model"]: e["sequences"] for e in site.engines()} == {"second": 1, "tiny": 1})
        counts = {each["request_id"]: each["output_token_count"] for each in other.abort(stop_all=True)["aborted"]}
        assert websocket.expect("done")["usage"]["completion_tokens"] == counts[f"{request_id}_0"]
        assert text_of(list(stream.events)) == other.record(stream.id)["choices"][0]["text"]
    site.wait_until_idle()
