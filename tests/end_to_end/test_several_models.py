"""`reins serve --config`, on the fake backend."""

import psutil
import pytest

from benchmarks import fake
from benchmarks.services import until
from tests.harness.site import HELLO, Site, is_gone

pytestmark = pytest.mark.both_databases


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    with Site(folder, **fake.variables()) as site:
        site.missing = folder / "missing"
        yield site.serve_config(
            {"model": "main", "aliases": ["default", "gpt-4"]},
            {"model": "rare", "on_demand": True, "idle_unload": "1s"},
            {"model": str(site.missing), "served_model_name": "broken"},
        )


def chat(client, model, **body):
    return client.post("/v1/chat/completions", json={"model": model, "messages": HELLO, "max_tokens": 2} | body)


def engine_of(site, model):
    return until(lambda: [engine for engine in site.engines() if engine["model"] == model])[0]


def test_each_models_state_is_shown_and_a_failed_one_gives_its_cause_until_it_loads(site):
    client, states = site.operator, {"broken": "failed", "main": "ready", "rare": "unloaded"}
    until(lambda: site.states() == states)
    listed = {model.id: model for model in client.openai().models.list()}
    assert {name: model.state for name, model in listed.items()} == states | {"default": "ready", "gpt-4": "ready"}
    assert listed["gpt-4"].root == "main" and "no such folder" in listed["broken"].error
    metrics = client.get("/metrics").text
    assert all(f'reins_model_state{{model="{name}",state="{state}"}} 1' in metrics for name, state in states.items())

    refused = chat(client, "broken")
    assert (refused.status_code, refused.json()["error"]["message"]) == (503, listed["broken"].error)
    assert client.record(refused.headers["X-Request-Id"])["status"] == "rejected"
    ana = client.new_key("ana")
    told = chat(ana, "broken"), ana.get("/v1/models"), ana.get("/api/requests/")
    assert (told[0].status_code, "could not be loaded" in told[0].text) == (503, True)
    assert not any(str(site.missing) in reply.text or "no such folder" in reply.text for reply in told)
    for credentials in ana.headers["Authorization"], "Bearer wrong", "":
        assert ana.get("/health", headers={"Authorization": credentials}).json() == {"status": "ok"}
    site.missing.mkdir()
    until(lambda: chat(client, "broken").status_code == 200)


def test_an_alias_is_recorded_and_aborted_under_its_models_name(site):
    assert chat(site.operator, "gpt-4").json()["model"] == chat(site.operator, None).json()["model"] == "main"
    request_id = site.operator.start_endless(model="gpt-4")
    assert site.operator.abort(model="default")["aborted"][0]["request_id"] == f"{request_id}_0"


def test_a_model_loads_on_demand_and_its_process_ends_when_it_is_idle(site):
    until(lambda: site.states()["rare"] == "unloaded")
    request_id = site.operator.start_endless(model="rare")
    loaded = until(lambda: (engine := engine_of(site, "rare"))["state"] == "ready" and engine)
    process = psutil.Process(loaded["pid"])
    site.operator.abort(request_id)
    until(lambda: is_gone(process))
    assert site.states()["rare"] == "unloaded"
    assert chat(site.operator, "rare").status_code == 200
    assert engine_of(site, "rare")["id"] == loaded["id"]


def test_a_request_waits_in_the_queue_for_its_model_and_can_be_aborted_there(site):
    until(lambda: site.states()["rare"] == "unloaded")
    site.operator.pause(engine=(engine := engine_of(site, "rare")["id"]))
    request_id = site.operator.background(model="rare")
    assert (site.operator.record(request_id)["status"], site.states()["rare"]) == ("queued", "paused")
    site.operator.abort(request_id)
    site.operator.resume(engine=engine)
    assert (site.operator.record(request_id)["attempts"], site.states()["rare"]) == (0, "unloaded")


def test_a_killed_engine_continues_its_request_and_the_others_go_on(site):
    ids = {model: site.operator.start_endless(model=model) for model in ("main", "rare")}
    psutil.Process(engine_of(site, "rare")["pid"]).kill()
    site.operator.grows(ids["rare"], attempts=2)
    assert site.operator.record(ids["main"])["attempts"] == 1
    site.operator.abort(stop_all=True)


@pytest.mark.slow
def test_a_request_that_waits_for_a_load_gets_the_cause_of_its_failure(own_site, tmp_path):
    (folder := tmp_path / "model").mkdir()
    own_site.environment |= fake.variables()
    own_site.serve_config({"model": str(folder), "served_model_name": "m", "on_demand": True})
    folder.rmdir()
    reply = chat(own_site.operator, "m")
    assert reply.status_code == 503 and "no such folder" in reply.json()["error"]["message"]
    assert own_site.operator.record(reply.json()["id"])["status"] == "failed"
    children = psutil.Process(own_site.process.pid).children()
    own_site.process.terminate()
    assert own_site.process.wait(60) == 0 and all(map(is_gone, children))


def test_an_engines_flag_beside_a_config_file_is_refused(own_site):
    done = own_site.run("serve", "--config=models.toml", "--quantize=int8")
    assert done.returncode == 1 and "Set `quantize` in the file" in done.stderr
