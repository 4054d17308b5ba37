"""What answered a request, across restarts and beside other engines."""

import shutil
from pathlib import Path

import pytest

from benchmarks import fake, gguf_files
from benchmarks.models import save_tiny, tiny
from benchmarks.services import until
from tests.harness import batches
from tests.harness.hub import FIRST, MODEL, SECOND, Hub
from tests.harness.site import FAKE_MODEL, HELLO, post_events, text_of

LONG_PROMPT = {"prompt": [5] * 200, "max_tokens": 2}


def complete(client, body):
    reply = client.post("/v1/completions", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_a_record_its_engine_and_its_replies_name_the_same_weights(site, ana):
    reply = complete(ana, LONG_PROMPT)
    chunks = post_events(
        ana, "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    )
    assert {chunk["system_fingerprint"] for chunk in chunks[:-1]} == {reply["system_fingerprint"]}
    assert reply["system_fingerprint"].startswith("fp_")
    assert ana.record(reply["id"])["weights"] == site.engine()["weights"]
    assert site.engine()["weights"].startswith("fingerprint ")


@pytest.mark.slow
@pytest.mark.both_databases
def test_work_with_no_output_runs_on_the_new_weights_with_their_tokenizer_and_template(own_site, tmp_path, meanwhile):
    shutil.copytree(fake.tokenizer_folder(), other := tmp_path / "other")
    for name in "tokenizer.json", "tokenizer_config.json":  # The template gets longer, and two tokens change places.
        text = (other / name).read_text().replace("You are a helpful", "You are a very, very helpful")
        (other / name).write_text(
            text.replace('"sea":', '"\0":').replace('"the":', '"sea":').replace('"\0":', '"the":')
        )
    own_site.environment |= fake.variables()
    own_site.run("migrate")
    own_site.url = own_site.start_web()[1]
    client = own_site.operator = own_site.new_user("olga", "--operator")
    own_site.start_engine("old", "--served-model-name=m")
    until(lambda: [engine["state"] for engine in own_site.engines()] == ["ready"])
    short = {"max_tokens": 3, "temperature": 0}
    first = client.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 3}).json()
    bodies = {
        "/v1/completions": short | {"prompt": "the"},
        "/v1/chat/completions": short | {"messages": HELLO},
        "/v1/messages": short | {"messages": HELLO},
        "/v1/responses": {
            "input": "More",
            "previous_response_id": first["id"],
            "max_output_tokens": 3,
            "temperature": 0,
        },
    }
    client.pause(engine=(old := own_site.engine())["id"])
    calls = {path: meanwhile(client.post, path, json=body) for path, body in bodies.items()}
    stream = meanwhile(post_events, client, "/v1/completions", bodies["/v1/completions"])
    by_ids, batch = client.background(**LONG_PROMPT), batches.start(client, [bodies["/v1/completions"]] * 140)
    until(lambda: len(client.rows(status="queued", page_size=1000)) == 6 + 128)

    own_site.start_engine("new", "--served-model-name=m", FAKE_ENGINE=str(other))
    for path, call in calls.items():
        moved, fresh = call.result().json(), client.post(path, json=bodies[path]).json()
        assert moved.get("system_fingerprint") == fresh.get("system_fingerprint")
        moved, fresh = (client.record(reply["id"]) for reply in (moved, fresh))
        assert all(moved[name] == fresh[name] for name in ("choices", "prompt_tokens", "weights")), path
        assert moved["weights"] != old["weights"]
    reply = complete(client, bodies["/v1/completions"])
    assert {chunk["system_fingerprint"] for chunk in stream.result()[:-1] if text_of([chunk])} == {
        reply["system_fingerprint"]
    }
    assert [line["response"]["body"]["choices"] for line in batches.results(client, batch)[1].values()] == [
        reply["choices"]
    ] * 140
    assert "It has token ids" in client.ended(by_ids)["error"]["message"]


@pytest.mark.slow
def test_a_smaller_engine_comes_and_goes_and_cuts_nothing_short(own_site):
    client = own_site.serve_fake().operator
    small = own_site.start_engine(FAKE_MODEL, "--max-model-len=64")
    until(lambda: [engine["state"] for engine in own_site.engines()] == ["ready", "ready"])
    ids = [client.background(prompt=[5] * length, max_tokens=80, ignore_eos=True) for length in [5, 200] * 10]
    assert {client.ended(each)["completion_tokens"] for each in ids} == {80}
    small.terminate()
    small.wait()
    assert complete(client, LONG_PROMPT)["usage"]["prompt_tokens"] == 200


@pytest.fixture
def hub(tmp_path):
    folders = [Path(save_tiny(tmp_path / str(seed), seed=seed, max_position_embeddings=2**17)) for seed in (1, 2)]
    first, second = ({path.name: path.read_bytes() for path in folder.iterdir()} for folder in folders)
    with Hub(tmp_path, {FIRST: first, SECOND: second}) as hub:
        yield hub


@pytest.mark.slow
def test_a_restart_keeps_its_commit_until_the_operator_pulls(own_site, hub):
    own_site.environment |= hub.variables
    client = own_site.serve(MODEL).operator
    before, request_id = complete(client, LONG_PROMPT), client.start_endless()
    hub.refs["main"] = SECOND
    for attempt, hub.is_down in (2, False), (3, True):
        own_site.child("engine").kill()
        client.grows(request_id, attempts=attempt)
    assert own_site.engine()["weights"] == client.record(request_id)["weights"] == f"commit {FIRST}"
    client.abort(request_id)
    assert "Cannot pull" in own_site.run("pull", f"--model={MODEL}").stderr

    hub.is_down = False
    assert f"from commit {FIRST} to {SECOND}" in own_site.run("pull", f"--model={MODEL}").stdout
    own_site.child("engine").kill()
    until(lambda: [engine["weights"] for engine in own_site.engines()] == [f"commit {SECOND}"])
    assert complete(client, LONG_PROMPT)["system_fingerprint"] != before["system_fingerprint"]
    assert client.record(before["id"])["weights"] == f"commit {FIRST}"


@pytest.mark.slow
def test_an_unreadable_quantization_is_refused_before_its_weights_are_downloaded(own_site, hub):
    hub.commits[SECOND]["hf_quant_config.json"] = b"{}"
    ran = own_site.run("serve", "--port=0", f"--model={MODEL}", f"--revision={SECOND}", **hub.variables)
    assert (ran.returncode, "see hf_quant_config.json" in ran.stderr) == (1, True)
    assert "config.json" in hub.downloaded
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.slow
def test_a_gguf_file_from_the_hub_is_pinned_served_and_named(own_site, hub, tmp_path):
    for seed, commit in enumerate((FIRST, SECOND)):
        path = gguf_files.save(tmp_path / "m.gguf", tiny("llama", seed, vocab_size=len(gguf_files.TOKENS)), "Q4_0")
        hub.commits[commit] = {"m-Q4_0.gguf": path.read_bytes(), "m-Q8_0.gguf": path.read_bytes()[:-100]}
    own_site.environment |= hub.variables
    own_site.run("migrate")
    assert "is truncated" in own_site.run("pull", f"--model={MODEL}:Q8_0").stderr
    assert f"is at commit {FIRST}" in own_site.run("pull", f"--model={MODEL}:Q4_0").stdout
    hub.refs["main"], hub.is_down = SECOND, True
    client = own_site.serve(f"{MODEL}:Q4_0").operator
    reply = client.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": "the"}], "max_tokens": 2}
    )
    assert reply.json()["usage"]["prompt_tokens"] == 1 + len("[user]") + 2 + len("[assistant]")
    assert client.record(reply.json()["id"])["weights"] == f"commit {FIRST}, Q4_0"
