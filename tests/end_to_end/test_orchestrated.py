"""What an orchestrator needs of separate processes: an engine's probes and names, and a safe migration."""

import socket

import httpx
import pytest

from benchmarks import fake
from benchmarks.services import TIMEOUT, free_port
from tests.harness.site import NO_TLS, Client, Site, until

pytestmark = pytest.mark.both_databases


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("orchestrated"), **fake.variables()) as site:
        key = site.new_key("olga", "--operator")
        _, site.url = site.start_web()
        site.operator = Client(site, key)
        site.start_engine("spare")
        until(lambda: site.engine()["state"] == "ready")
        yield site
        assert "Traceback" not in site.log


def probe(port, path):
    try:
        reply = httpx.get(f"http://127.0.0.1:{port}{path}", verify=NO_TLS, trust_env=False, timeout=TIMEOUT)
    except httpx.ConnectError:
        return None
    return reply.status_code, reply.json()["state"]


def answerer(client, model):
    reply = client.post("/v1/completions", json={"model": model, "prompt": "Once", "max_tokens": 1}).json()
    return reply.get("model") or reply["error"]["code"]


@pytest.mark.slow
def test_an_engine_has_its_alias_once_it_is_ready_and_its_fallback_answers_while_it_drains(site):
    client, port = site.operator, free_port()
    flags = "--model=main", "--alias=default", "--alias=big", "--fallback=spare", f"--health-port={port}"
    engine = site.spawn("engine", *flags, REINS_DRAIN_SECONDS="1000")
    until(lambda: probe(port, "/health") == (200, "ready"))
    assert [answerer(client, name) for name in ("big", None)] == ["main", "main"]
    assert probe(port, "/other")[0] == 404

    endless = client.start_endless(model="big")
    engine.terminate()
    until(lambda: site.states()["main"] == "stopping")
    assert [probe(port, "/health"), probe(port, "/health/live")] == [(503, "stopping"), (200, "stopping")]
    assert answerer(client, "big") == "spare"
    assert answerer(client.new_key("ana", models=["spare"]), "big") == "permission_denied"
    client.abort(endless)
    assert engine.wait(TIMEOUT) == 0
    assert answerer(client, "big") == "spare"


def test_the_fallback_answers_for_an_engine_that_cannot_load(site):
    failed = site.run("engine", f"--model={site.folder}/missing", "--served-model-name=broken", "--fallback=spare")
    assert failed.returncode
    assert answerer(site.operator, "broken") == "spare"


def test_a_bad_name_or_a_taken_port_is_one_clear_line(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flag, cause in [
            (f"--health-port={taken.getsockname()[1]}", "Address already in use"),
            ("--health-port=70000", "port must be 0-65535"),
            ("--alias= ", "--alias: must have 1 to 255 printable characters"),
            ("--fallback=own", "--fallback cannot be own"),
        ]:
            result = site.run("engine", "--model=own", flag)
            assert cause in result.stderr.splitlines()[-1]
            assert "Traceback" not in result.stderr


def test_upgrade_migrates_only_once_every_process_has_stopped(own_site):
    site = own_site
    (site.folder / "later.py").write_text("from reins.settings import *\nINSTALLED_APPS += ['django.contrib.sites']")
    later = {"DJANGO_SETTINGS_MODULE": "later", "PYTHONPATH": str(site.folder)}
    migrated = "SELECT name FROM django_migrations WHERE app = 'sites'"
    site.new_key("ana")
    web, _ = site.start_web()
    assert site.run("upgrade").returncode == 0  # there is nothing to migrate

    refused = site.run("upgrade", **later)
    assert (refused.returncode, "these still use it: web-" in refused.stderr) == (1, True)
    waiting, _ = site.start("upgrade", "--wait=10m", ready="Waiting for these to stop: web-", **later)
    assert not site.query(migrated)
    web.terminate()
    assert waiting.wait(TIMEOUT) == 0
    assert site.query(migrated)
