"""An engine's two processes: each notices when the other ends."""

import signal

import psutil
import pytest

from benchmarks import fake
from benchmarks.deployment import sabotage
from inference.interface.options import EngineOptions
from requests_app.worker import model_process
from tests.harness.site import Site, is_gone, text_of, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Its engine hangs once on the prompt [777]."""
    with Site(tmp_path_factory.mktemp("model-process"), REINS_DRAIN_SECONDS="60", **sabotage("poison")) as site:
        yield site.serve_fake()


def processes(site):
    site.operator.post("/v1/completions", json={"prompt": "Once", "max_tokens": 1}).raise_for_status()
    engine = site.child("engine")
    return engine, psutil.Process(engine.pid).children()[0]


def test_when_the_model_process_is_killed_its_streams_go_on_and_its_signal_is_blamed(site):
    client, (engine, model) = site.operator, processes(site)
    body = {"prompt": "Once", "seed": 3, "max_tokens": 200, "ignore_eos": True}
    with client.streaming(body) as stream:
        client.grows(stream.id)
        model.kill()
        text = text_of(list(stream.events))
    assert text == client.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert client.record(stream.id)["attempts"] == 2 and is_gone(engine)
    assert "The model process was killed by SIGKILL" in site.log
    assert "The engine process was killed by SIGKILL" in site.log


def test_a_model_process_that_hangs_ends_with_its_engine(site):
    client, (engine, model) = site.operator, processes(site)
    request_id = client.background(prompt=[777], max_tokens=3)
    until(lambda: client.record(request_id)["completion_tokens"])
    engine.kill()
    until(lambda: is_gone(model))
    assert client.ended(request_id)["status"] == "completed"


def test_a_signal_to_both_processes_drains_the_engine(site):
    client, both = site.operator, processes(site)
    with client.streaming({"prompt": "Once", "max_tokens": 100}) as stream:
        client.grows(stream.id)
        for process in both:
            process.send_signal(signal.SIGTERM)
        list(stream.events)
    assert [client.record(stream.id)[field] for field in ("status", "attempts")] == ["completed", 1]
    until(lambda: all(map(is_gone, both)))


def test_an_engine_that_is_stopped_while_its_model_loads_exits_cleanly(own_site):
    own_site.run("migrate")
    flags = "--model=any", "--response-format=hermes"  # for which the fake imports transformers, which takes seconds
    engine, _ = own_site.start("engine", *flags, ready="Loading any", **fake.variables())
    [model] = psutil.Process(engine.pid).children()
    engine.terminate()
    assert (engine.wait(), is_gone(model), "ERROR" in own_site.log) == (0, True, False)


def test_a_spawned_model_process_loads_and_ends_when_its_lifeline_closes(monkeypatch):
    """That is how it works on macOS, where nothing else would end it."""
    monkeypatch.setattr(model_process, "START_METHOD", "spawn")
    for name, value in (fake.variables() | {"DJANGO_SETTINGS_MODULE": "reins.settings"}).items():
        monkeypatch.setenv(name, value)
    model = model_process.ModelProcess(EngineOptions("any"), locks=None)
    try:
        assert model.load({}).details.startswith("fake")
        until(lambda: "take_commands" in model.stack())
        model._lifeline.close()
        until(lambda: not model._process.is_alive())
    finally:
        model.end()
