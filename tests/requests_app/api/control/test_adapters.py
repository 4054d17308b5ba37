"""LoRA adapters as models of their own: loading them, calling them, and what a restart leaves of them."""

import shutil
from functools import partial

import pytest

from benchmarks import fake
from tests.harness import batches
from tests.harness.fixtures import shared_site
from tests.harness.site import FAKE_MODEL, unique, until

pytestmark = pytest.mark.both_databases
GREEDY = {"prompt": "Once upon a time " * 9, "temperature": 0, "max_tokens": 12}


def adapter(folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_text(content)
    return str(folder)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    flag = f"--lora=support={adapter(tmp_path_factory.mktemp('support'), 'support')}"
    with shared_site(tmp_path_factory.mktemp("adapters"), FAKE_MODEL, flag, **fake.variables()) as site:
        yield site
        assert "Traceback" not in site.log


def load(site, name, path, **more):
    return site.operator.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path} | more)


def call(client, model, **more):
    return client.post("/v1/completions", json=GREEDY | {"model": model} | more)


def text(client, model, **more):
    return call(client, model, **more).json()["choices"][0]["text"]


def test_an_adapter_has_its_own_output_price_rights_record_and_cache(site):
    site.operator.post("/api/prices/", json={"model": "support", "input": "0", "output": "1000000"}).raise_for_status()
    client = site.operator.new_key("cy", models=["support", FAKE_MODEL])
    base, own = (call(client, model).json() for model in (FAKE_MODEL, "support"))
    assert own["choices"] != base["choices"] and own["system_fingerprint"] != base["system_fingerprint"]
    assert (own["model"], own["usage"]["prompt_tokens_details"]["cached_tokens"]) == ("support", 0)
    assert [(row["model"], row["cost"] and float(row["cost"])) for row in client.rows()] == [
        ("support", 12),
        (FAKE_MODEL, None),
    ]

    only_base = site.operator.new_key("cy", models=[FAKE_MODEL])
    assert call(only_base, "support").status_code == 403
    assert [each["id"] for each in only_base.get("/v1/models").json()["data"]] == [FAKE_MODEL]
    assert client.get("/v1/models/support").json()["parent"] == FAKE_MODEL


def test_an_ollama_client_lists_an_adapter_and_calls_it_by_its_tagged_name(site):
    client, options = site.ana.ollama(), {"temperature": 0, "num_predict": 12}
    assert "support:latest" in [each.model for each in client.list().models]
    reply = client.generate("support:latest", GREEDY["prompt"], raw=True, options=options)
    assert (reply.model, reply.response) == ("support:latest", text(site.ana, "support"))


def test_an_abort_by_model_tells_it_from_its_base_and_a_pause_of_the_base_holds_both(site):
    base, own = site.ana.start_endless(), site.ana.start_endless(model="support")
    assert [each["request_id"] for each in site.operator.abort(model=FAKE_MODEL)["aborted"]] == [f"{base}_0"]
    site.operator.post("/pause").raise_for_status()
    assert site.ana.record(own)["status"] == "aborted"
    site.operator.post("/resume").raise_for_status()


def test_a_request_keeps_its_weights_through_a_replacement_an_unload_and_a_crash(site, tmp_path):
    load(site, name := unique(), adapter(tmp_path, "first")).raise_for_status()
    long = {"max_tokens": 600, "ignore_eos": True}
    expected, running = text(site.ana, name, **long), site.ana.background(**GREEDY | long, model=name)
    site.ana.grows(running)
    site.operator.post("/pause?mode=keep").raise_for_status()
    assert "load_inplace" in load(site, name, adapter(tmp_path, "second")).json()["error"]["message"]
    load(site, name, str(tmp_path), load_inplace=True).raise_for_status()
    replaced = site.ana.background(**GREEDY, model=name)
    assert site.operator.post("/v1/unload_lora_adapter", json={"lora_name": name}).json()["finishing"] == 2
    assert call(site.ana, name).status_code == 404

    adapter(tmp_path, "third")
    site.child("engine").kill()
    site.operator.post("/resume").raise_for_status()
    record = site.ana.ended(running)
    assert (record["choices"][0]["text"], record["attempts"]) == (expected, 2)
    assert not expected.startswith(site.ana.ended(replaced)["choices"][0]["text"])
    assert [each["action"] for each in site.operator.audit()[:3]] == ["model_resume", "adapter_unload", "adapter_load"]


def test_a_load_lasts_through_a_restart_and_a_batch_can_call_it(site, tmp_path):
    load(site, name := unique(), adapter(tmp_path, name)).raise_for_status()
    before = text(site.ana, name)
    site.child("engine").kill()
    assert text(site.ana, name) == before
    _, output, _ = batches.results(site.ana, batches.start(site.ana, [GREEDY | {"model": name}]))
    assert output["line-0"]["response"]["body"]["choices"][0]["text"] == before


def test_a_refusal_names_its_cause_and_serves_nothing(site, tmp_path):
    for name, path, cause in [
        ("a", adapter(tmp_path / "a", "misfit"), "another base model"),
        ("b", "/no/such", "no such folder"),
        ("c", str(tmp_path), "no adapter_config.json"),
        (FAKE_MODEL, adapter(tmp_path / "d", "good"), "name of a model"),
        (FAKE_MODEL.rpartition("/")[2], str(tmp_path / "d"), "name of a model"),
    ]:
        reply = load(site, name, path)
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert {"a", "b", "c"}.isdisjoint(each["id"] for each in site.ana.get("/v1/models").json()["data"])


@pytest.mark.slow
def test_a_flag_that_cannot_be_loaded_stops_the_start(own_site, tmp_path):
    own_site.run("migrate")
    ended = own_site.run(
        "engine", f"--model={FAKE_MODEL}", f"--lora=x={adapter(tmp_path / 'x', 'misfit')}", **fake.variables()
    )
    assert ended.returncode and "Cannot load the adapter x: it was trained on another base model" in ended.stderr


@pytest.mark.slow
def test_a_crash_keeps_the_weights_of_a_flag_whatever_has_become_of_its_folder(own_site, tmp_path):
    own_site.environment |= fake.variables()
    site = own_site.serve(FAKE_MODEL, f"--lora=x={adapter(tmp_path / 'x', 'first')}")
    before = text(site.operator, "x")
    for change in partial(adapter, content="second"), shutil.rmtree:
        change(tmp_path / "x")
        site.child("engine").kill()
        assert text(site.operator, "x") == before


@pytest.mark.slow
def test_an_adapter_of_a_config_file_wakes_a_model_that_loads_on_demand(own_site, tmp_path):
    adapter(own_site.folder / "legal", "legal")
    (config := own_site.folder / "models.toml").write_text(
        f'[[models]]\nmodel = "{FAKE_MODEL}"\non_demand = true\nloras = {{legal = "legal"}}\n'
    )
    own_site.environment |= fake.variables()
    site = own_site.serve(None, f"--config={config}")
    until(lambda: site.states() == {FAKE_MODEL: "unloaded"})
    assert text(site.operator, "legal") != text(site.operator, FAKE_MODEL)
