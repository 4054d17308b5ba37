"""`reins reload` and SIGHUP, on the fake backend."""

import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import psutil
import pytest

from benchmarks import fake
from benchmarks.services import TIMEOUT, until
from tests.harness import batches
from tests.harness import scripted_upstream as script
from tests.harness.site import ENDLESS, HELLO, Site, events, is_gone, text_of, unique

pytestmark = pytest.mark.both_databases

MAIN = {"model": "main", "aliases": ["default"]}
GREEDY = {"prompt": "Once upon a time", "temperature": 0}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """No test changes the engine of `main`, so one request runs on it through all of their reloads."""
    with Site(tmp_path_factory.mktemp("reloading"), **fake.variables(), HOSTED_KEY=script.KEY) as site:
        site.serve_config(MAIN)
        witness = site.operator.start_endless(model="main", seed=fake.RESTING_SEED)
        yield site
        record = site.operator.record(witness)
        assert (record["status"], record["attempts"]) == ("running", 1)
        assert site.query("SELECT loss FROM requests_app_process WHERE loss IS NOT NULL") == []
        assert "Traceback" not in site.log


def attempt(site, *models):
    site.write_config(*models)
    return site.run("reload")


def reload(site, *models):
    done = attempt(site, *models)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def call(site, model):
    return site.operator.post("/v1/completions", json=GREEDY | {"model": model, "max_tokens": 4})


def listed(site):
    return {model["id"]: model["root"] for model in site.operator.get("/v1/models").json()["data"]}


def pids(site):
    return {engine["model"]: engine["pid"] for engine in site.engines()}


def chat_upstream(url, **more):
    return {"model": "hosted", "upstream": url, "upstream_api": "chat", "upstream_key_env": "HOSTED_KEY"} | more


def test_models_are_added_changed_and_removed_while_the_streams_of_those_that_stay_go_on(site):
    reload(site, MAIN, {"model": "tuned"}, {"model": "old", "aliases": ["previous"]})
    before, client = pids(site), site.operator
    with client.streaming(GREEDY | {"model": "main"}) as same, client.streaming(GREEDY | {"model": "tuned"}) as tuned:
        chunks = list(islice(tuned.events, 3))
        site.write_config(MAIN, {"model": "tuned", "max_model_len": 50_000}, {"model": "new"})
        done = site.run("reload", "--note=for the launch")
        client.grows(tuned.id, attempts=2, by=5)
        client.grows(same.id)
        client.abort(tuned.id)
        chunks += tuned.events
        assert client.record(same.id)["attempts"] == 1
    outcome = ["Added: new", "Changed, with a new engine: tuned", "Removed: old", "Left alone: main"]
    assert (done.returncode, done.stdout.splitlines()[-4:]) == (0, outcome)
    whole = GREEDY | ENDLESS | {"model": "tuned", "max_tokens": client.record(tuned.id)["completion_tokens"]}
    assert text_of(chunks) == client.post("/v1/completions", json=whole).json()["choices"][0]["text"]

    assert listed(site) == {"main": "main", "default": "main", "tuned": "tuned", "new": "new"}
    assert site.states() == dict.fromkeys(["main", "new", "tuned"], "ready")
    assert [call(site, name).status_code for name in ("new", "old", "previous")] == [200, 404, 404]
    assert client.get("/v1/models/tuned").json()["max_model_len"] == 50_000
    assert pids(site)["main"] == before["main"] and not psutil.pid_exists(before["old"])
    entry = next(each for each in client.audit() if each["note"] == "for the launch")
    assert entry["result"] == {"added": ["new"], "changed": ["tuned"], "removed": ["old"]}


@pytest.mark.slow
def test_every_request_of_a_removed_model_ends_or_goes_to_its_fallback(site):
    client, gone = site.operator, {"model": "gone", "max_sequences": 1}
    reload(site, MAIN, gone)
    with client.streaming(GREEDY | {"model": "gone"}) as stream:
        next(stream.events)
        queued = client.background(model="gone")
        batch = batches.start(client, [GREEDY | {"model": "gone"}] * 300)
        until(lambda: batches.state(client, batch)["status"] == "in_progress")
        reload(site, MAIN, gone | {"fallbacks": ["main"]})
        moved = client.background(model="gone", max_tokens=2)
        reload(site, MAIN)
        error = next(each["error"] for each in stream.events if "error" in each)
    assert error["code"] == "model_not_found" and "gone has been removed" in error["message"]
    assert client.record(queued)["error"] == client.record(stream.id)["error"] == error
    assert (client.ended(moved)["status"], client.record(moved)["model"]) == ("completed", "main")
    assert len(batches.results(client, batch)[2]) == 300
    reload(site, MAIN, gone)
    assert call(site, "gone").status_code == 200


@pytest.mark.slow
def test_other_weights_end_a_stream_with_an_error_and_take_the_requests_that_have_no_output(site):
    swapped = {"served_model_name": "swapped", "max_sequences": 1}
    reload(site, MAIN, swapped | {"model": "first"})
    with site.operator.streaming(GREEDY | {"model": "swapped"}) as stream:
        next(stream.events)
        queued = site.operator.background(model="swapped", max_tokens=2)
        reload(site, MAIN, swapped | {"model": "second"})
        assert "Other weights" in next(each["error"] for each in stream.events if "error" in each)["message"]
    assert site.operator.ended(queued)["status"] == "completed"


@pytest.mark.slow
def test_names_and_unloading_change_with_no_restart(site):
    reload(site, MAIN, {"model": "side"})
    before = pids(site)
    main, side = {"model": "main"}, {"model": "side", "aliases": ["default"], "fallbacks": ["main"]}
    assert reload(site, main, side)[1:] == ["Changed, with no restart: main, side"]
    assert (call(site, None).json()["model"], pids(site)) == ("side", before)

    reload(site, main, side | {"idle_unload": "1s", "aliases": ["default", "later"]})
    until(lambda: site.states()["side"] == "unloaded")
    assert listed(site)["later"] == "side"
    reload(site, main, side)
    until(lambda: site.states()["side"] == "ready")


@pytest.mark.slow
def test_an_on_demand_model_is_added_and_changed_without_being_loaded(site):
    for length in 100, 200:
        reload(site, MAIN, {"model": "rare", "on_demand": True, "max_model_len": length})
        assert site.states()["rare"] == "unloaded"
    assert call(site, "rare").status_code == 200
    assert site.operator.get("/v1/models/rare").json()["max_model_len"] == 200


@pytest.mark.slow
def test_a_model_that_fails_to_load_undoes_the_whole_reload_and_no_stream_is_lost(site):
    client, models = site.operator, (MAIN, {"model": "tuned"}, {"model": "old"})
    reload(site, *models)
    names, typo = listed(site), {"model": str(site.folder / "typo"), "served_model_name": "tuned"}
    with client.streaming(GREEDY | {"model": "tuned"}) as tuned, client.streaming(GREEDY | {"model": "old"}) as old:
        ids = [next(stream.events) and stream.id for stream in (tuned, old)]
        done = attempt(site, {"model": "main"}, typo, {"model": "new", "aliases": ["default"]})
        assert done.returncode == 1 and "was undone" in done.stderr and "typo: there is no such folder" in done.stderr
        assert (listed(site), client.audit()[0]["result"]) == (names, {"undone": True, "failed": "tuned"})
        for request_id in ids:
            client.grows(request_id, attempts=2)
    assert call(site, "new").status_code == 404
    assert reload(site, *models)[1:] == ["Left alone: main, tuned, old"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no models"),
        ('[[models]]\nmodel = "ma', "cannot be read: Unterminated string"),
        (
            '[[models]]\nmodel = "a"\nupstream = "http://a"\nupstream_key_env = "NEW_KEY"',
            "must be set when Reins starts",
        ),
    ],
)
def test_a_broken_file_changes_nothing(site, text, cause):
    before = listed(site), site.operator.audit()
    (site.folder / "models.toml").write_text(text)
    done = site.run("reload", NEW_KEY="only the command has this")
    assert (done.returncode, done.stdout) == (1, "") and "Nothing was changed" in done.stderr and cause in done.stderr
    assert (listed(site), site.operator.audit()) == before


def test_sighup_reloads_and_logs_the_outcome_and_does_the_children_no_harm(site):
    site.write_config(MAIN, {"model": (name := unique())})
    engine = psutil.Process(pids(site)["main"])
    for process in site.child("web"), engine, *engine.children(), site.process:
        process.send_signal(signal.SIGHUP)
    until(lambda: f"Added: {name}" in site.log)
    assert (call(site, name).status_code, site.operator.audit()[0]["actor"]) == (200, "SIGHUP")


@pytest.mark.slow
def test_an_adapter_is_added_and_follows_its_model_to_a_new_name_and_is_removed(site, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_text("support")
    loras = {"loras": {"support": str(tmp_path)}}
    reload(site, MAIN, {"model": "base"} | loras)
    first = call(site, "support").json()["choices"]
    assert first != call(site, "base").json()["choices"]
    reload(site, MAIN, {"model": "base", "served_model_name": "renamed"} | loras)
    assert call(site, "support").json()["choices"] == first
    assert site.operator.get("/v1/models/support").json()["parent"] == "renamed"
    reload(site, MAIN, {"model": "base", "served_model_name": "renamed"})
    assert call(site, "support").status_code == 404


@pytest.mark.slow
def test_a_second_upstream_restarts_no_other_and_a_cut_stream_is_never_sent_again(site):
    with script.ScriptedUpstream() as first, script.ScriptedUpstream() as second:
        reload(site, MAIN, chat_upstream(first.url))
        first.play([*script.deltas("Hi"), script.WAIT])
        body = {"model": "hosted", "messages": HELLO, "stream": True}
        with site.operator.stream("POST", "/v1/chat/completions", json=body) as response:
            stream = events(response)
            next(each for each in stream if text_of([each]))
            assert "Stopping hosted" not in reload(site, MAIN, chat_upstream([first.url, second.url]))
            assert site.operator.record(response.headers["X-Request-Id"])["status"] == "running"
            reload(site, MAIN, chat_upstream(second.url))
            assert next(each["error"] for each in stream if "error" in each)["code"] == "upstream_error"
        assert (len(first.bodies), second.bodies) == (1, [])
        reload(site, MAIN)


@contextmanager
def reload_under_way(site):
    """Yields a reload that waits for the model `huge` to load."""
    (folder := site.folder / "huge").mkdir()
    (folder / "downloading").touch()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(attempt, site, MAIN, {"model": str(folder)})
        until(lambda: "huge" in pids(site))
        yield first


@pytest.mark.slow
def test_a_reload_that_corrects_the_file_does_not_wait_for_the_mistake_to_load(site):
    with reload_under_way(site) as first:
        assert "Added: corrected" in reload(site, MAIN, {"model": "corrected"})
        assert first.result().returncode == 1 and "A later reload has changed huge" in first.result().stderr
    assert site.states() == {"main": "ready", "corrected": "ready"}


@pytest.mark.slow
def test_two_reloads_at_once_apply_a_change_once(site):
    site.write_config(MAIN, {"model": (name := unique())})
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(site.run, ["reload"] * 2))
    assert sorted((done.returncode, f"Added: {name}" in done.stdout) for done in both) == [(0, False), (0, True)]
    assert [engine["model"] for engine in site.engines()] == ["main", name]


@pytest.mark.slow
def test_a_stop_in_the_middle_of_a_reload_tells_the_command_and_leaves_no_process(own_site):
    own_site.environment |= fake.variables()
    own_site.serve_config(MAIN, {"model": "old"})
    with reload_under_way(own_site) as first:
        children = psutil.Process(own_site.process.pid).children(recursive=True)
        own_site.process.terminate()
        assert own_site.process.wait(TIMEOUT) == 0
        assert first.result().returncode == 1 and "stop" in first.result().stderr
    until(lambda: all(map(is_gone, children)))
    assert own_site.query("SELECT model FROM requests_app_process WHERE stopped_at IS NULL") == []


@pytest.mark.slow
def test_the_command_says_when_the_server_has_no_config_file_or_has_been_killed(own_site):
    own_site.serve_fake()
    done = own_site.run("reload")
    assert done.returncode == 1 and "started without --config" in done.stderr
    own_site.process.kill()
    own_site.process.wait()
    done = own_site.run("reload")
    assert done.returncode == 1 and "No `reins serve` is running" in done.stderr


@pytest.mark.slow
def test_a_reload_during_start_up_is_applied_and_a_closing_terminal_stops_every_process(own_site):
    paths = fake.variables()["PYTHONPATH"], os.environ.get("PYTHONPATH", "")
    own_site.environment |= fake.variables() | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    terminal, its_end = pty.openpty()
    log_in = (
        "import os, sys; os.setsid(); os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execv(sys.argv[1], sys.argv[1:])"
    )
    serve = [sys.executable, "-m", "reins", "serve", "--port=0", f"--config={own_site.write_config(MAIN)}"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], its_end)
    with subprocess.Popen([sys.executable, "-c", log_in, *serve], env=own_site.environment, **streams) as server:
        try:
            until(lambda: list(own_site.folder.glob("data/servers/[0-9]*")))
            assert "Added: early" in reload(own_site, MAIN, {"model": "early"})
            children = psutil.Process(server.pid).children(recursive=True)
        finally:
            os.close(its_end)
            os.close(terminal)
        until(lambda: server.poll() is not None and all(map(is_gone, children)))
    assert own_site.query("SELECT count(*) FROM requests_app_auditentry WHERE action = 'config_reload'") == [(1,)]
