"""Pausing a model, giving it new weights and putting it to sleep, on a server with two engines."""

import json
import re
import shutil

import pytest

from benchmarks import fake
from tests.harness.fixtures import shared_site
from tests.harness.site import ENDLESS, FAKE_MODEL, post_events, text_of, unique, until

pytestmark = pytest.mark.both_databases
GREEDY = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 12}
ROLLOUT = ENDLESS | {"prompt": "Once", "return_token_ids": True, "logprobs": 0}


@pytest.fixture(scope="module")
def two_engines(tmp_path_factory):
    with shared_site(tmp_path_factory.mktemp("training"), FAKE_MODEL, **fake.variables()) as site:
        site.start_engine(FAKE_MODEL, "--max-sequences=8")
        yield site


@pytest.fixture
def site(two_engines):
    until(lambda: [engine["state"] for engine in two_engines.engines()] == ["ready"] * 2)
    yield two_engines
    two_engines.operator.abort(stop_all=True)
    post(two_engines, "/resume")
    post(two_engines, "/wake_up")
    assert "Traceback" not in two_engines.log


def post(site, path, **body):
    reply = site.operator.post(path, json=body or None)
    assert reply.status_code == 200, reply.text
    return reply.json()


def weights(folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_text(content)
    return str(folder)


def update(site, folder, version, **more):
    path = weights(folder, str(version))
    return post(site, "/update_weights_from_disk", model_path=path, weight_version=version, **more)


def greedy(site, **more):
    return site.ana.post("/v1/completions", json=GREEDY | more).json()


def tokens(site, ids):
    return [site.operator.record(each)["completion_tokens"] for each in ids]


def fill_both(site):
    ids = [site.ana.start_endless(**ROLLOUT | {"n": 8}) for _ in range(2)]
    until(lambda: all(engine["sequences"] for engine in site.engines()))
    return ids


def test_once_keep_returns_the_counts_are_final_and_new_calls_wait(site, tmp_path):
    ids = fill_both(site)
    assert post(site, "/pause?mode=keep") == {"status": "paused"}
    counts, late = tokens(site, ids), site.ben.background(max_tokens=3)
    assert site.operator.get("/is_paused").json() == {"is_paused": True} and site.operator.get("/health").is_success
    assert [engine["state"] for engine in site.engines()] == ["paused"] * 2

    update(site, tmp_path, version := unique())  # Both engines have gone round their loops since the pause.
    assert tokens(site, ids) == counts and site.ben.record(late)["status"] == "queued"
    before = [[each["completion_tokens"] for each in site.ana.record(one)["choices"]] for one in ids]
    post(site, "/resume")
    assert site.ben.ended(late)["choices"][0]["weight_versions"] == [{"version": version, "start": 0, "end": 3}]

    def new_starts(one):
        spans = [span for each in site.ana.record(one)["choices"] for span in each["weight_versions"]]
        return [span["start"] for span in spans if span["version"] == version]

    until(lambda: all(len(new_starts(one)) == 8 for one in ids))
    assert [new_starts(one) for one in ids] == before


def test_abort_gives_a_rollout_its_tokens_with_their_versions_in_a_reply_a_stream_and_the_export(
    site, tmp_path, meanwhile
):
    update(site, tmp_path, first := unique())
    labels = unique(), unique()
    whole = meanwhile(site.ana.post, "/v1/completions", json=ROLLOUT | {"request_id": labels[0]})
    stream = meanwhile(post_events, site.ana, "/v1/completions", ROLLOUT | {"request_id": labels[1]})
    ids = [site.ana.generating(label) for label in labels]
    update(site, tmp_path, second := unique())
    for each in ids:
        site.ana.grows(each, by=15)
    post(site, "/pause")
    choices = whole.result().json()["choices"][0], stream.result()[-2]["choices"][0]
    for label, choice in zip(labels, choices, strict=True):
        line = json.loads(site.ana.get("/api/rollouts/export.jsonl", params={"label": label}).text)
        old, new = choice["weight_versions"]
        assert (old["version"], new["version"], choice["finish_reason"]) == (first, second, "abort")
        assert (
            0
            == old["start"]
            < old["end"]
            == new["start"]
            < new["end"]
            == len(line["token_ids"])
            == len(line["logprobs"])
        )
        assert line["weight_versions"] == choice["weight_versions"]
    entry = site.operator.audit()[0]
    assert (entry["action"], {each["id"] for each in entry["result"]["stopped"]}) == ("model_pause", set(ids))


def test_wait_finishes_what_was_admitted_even_if_it_was_queued_and_nothing_later(site, meanwhile):
    blockers = fill_both(site)
    queued = site.ana.background(max_tokens=5, n=8)
    pausing = meanwhile(post, site, "/pause?mode=wait")
    until(lambda: site.operator.get("/is_paused").json()["is_paused"])
    late = site.ana.background(max_tokens=5)
    assert not pausing.done()
    site.ana.abort(*blockers)
    pausing.result()
    assert [site.ana.record(each)["status"] for each in (queued, late)] == ["completed", "queued"]


def test_an_abort_selects_only_the_rollouts_with_a_stale_token(site, tmp_path):
    update(site, tmp_path, stale := unique())
    old = site.ana.start_endless()
    update(site, tmp_path, fresh := unique())
    new = site.ana.start_endless()
    assert [row["id"] for row in site.ana.rows(weight_version=stale)] == [old]
    assert [each["request_id"] for each in site.operator.abort(weight_version=stale)["aborted"]] == [f"{old}_0"]
    assert site.operator.abort(weight_version="default")["aborted"] == []
    assert new in [row["id"] for row in site.ana.rows(weight_version=fresh, status="running")]


def test_a_restarted_engine_loads_the_version_although_the_trainer_has_overwritten_its_folder(site, tmp_path):
    before = greedy(site)["choices"][0]["text"]
    update(site, tmp_path, version := unique())
    expected = greedy(site, max_tokens=400, ignore_eos=True)["choices"][0]["text"]
    weights(tmp_path, "the next step, half written")
    post(site, "/pause?mode=keep")
    lost = site.child("engine")
    lost.kill()
    until(lambda: [each["state"] for each in site.engines() if each["pid"] != lost.pid] == ["paused"] * 2)
    ids = [site.ana.background(**GREEDY | {"max_tokens": 400, "ignore_eos": True, "n": 8}) for _ in range(2)]
    post(site, "/resume")
    texts = {choice["text"] for each in ids for choice in site.ana.ended(each)["choices"]}
    assert texts == {expected} and not expected.startswith(before)
    assert site.operator.get("/weight_info").json() == {"weight_version": version}
    until(lambda: len([each for each in (site.folder / "data/weights").iterdir() if each.is_dir()]) == 1)


def test_an_engine_without_the_versions_files_serves_nothing_until_the_next_update(site, tmp_path):
    update(site, tmp_path, unique())
    shutil.rmtree(site.folder / "data/weights")
    weights(tmp_path, "something else")
    site.child("engine").kill()
    [fault] = until(lambda: [engine["error"] for engine in site.engines() if engine["error"]])
    assert "no longer those of this version" in fault and greedy(site)["usage"]["completion_tokens"] == 12
    update(site, tmp_path, unique())
    until(lambda: [(each["state"], each["error"]) for each in site.engines()] == [("ready", None)] * 2)


def test_the_models_own_name_goes_back_to_its_own_weights(site, tmp_path):
    post(site, "/update_weights_from_disk", model_path=FAKE_MODEL, weight_version=0)
    own = greedy(site)["choices"]
    update(site, tmp_path, unique())
    assert greedy(site)["choices"] != own
    assert post(site, "/update_weights_from_disk", model_path=FAKE_MODEL)["weight_version"] == "default"
    assert greedy(site)["choices"] == own


def test_a_refused_update_changes_nothing(site, tmp_path):
    before = greedy(site)["choices"], site.operator.get("/weight_info").json()
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled/pytorch_model.bin").touch()
    paths = {
        "another base model": weights(tmp_path / "a", "misfit"),
        "no such folder": "/no/such",
        "pickle": tmp_path / "pickled",
    }
    for cause, path in paths.items():
        reply = site.operator.post("/update_weights_from_disk", json={"model_path": str(path)})
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert (greedy(site)["choices"], site.operator.get("/weight_info").json()) == before


@pytest.mark.parametrize(
    ("pause", "is_kept"), [("mode=keep", False), ("mode=keep&clear_cache=false", True), ("", False)]
)
def test_a_cached_prefix_crosses_versions_only_if_the_caller_asks(site, tmp_path, pause, is_kept):
    site.operator.pause(engine=(other := site.engines()[1]["id"]))
    prompt = f"{unique()} " * 8
    greedy(site, prompt=prompt)
    if pause:
        post(site, f"/pause?{pause}")
    else:
        with site.admin() as browser:
            [link] = re.findall(
                r'href="([^"]*/modelcontrol/\d+/pause[^"?]*)', browser.get("/admin/requests_app/modelcontrol/").text
            )
            browser.get(link)
            browser.submit(link, mode="keep").raise_for_status()
        assert f"The model {FAKE_MODEL} is still paused" in site.run("resume").stdout
    update(site, tmp_path, unique())
    post(site, "/resume")
    assert (greedy(site, prompt=prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == is_kept
    post(site, "/reset_prefix_cache")
    assert greedy(site, prompt=prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    site.operator.resume(engine=other)


def test_a_stream_that_sleeps_loses_nothing_and_weights_can_come_meanwhile(site, tmp_path):
    with site.ana.streaming(GREEDY | ENDLESS) as stream:
        site.ana.grows(stream.id)
        post(site, "/sleep?level=2&mode=keep")
        assert site.operator.get("/is_sleeping").json() == {"is_sleeping": True}
        assert [(each["state"]) for each in site.engines()] == ["sleeping"] * 2
        [count] = tokens(site, [stream.id])
        update(site, tmp_path, version := unique())
        post(site, "/wake_up?tags=weights&tags=kv_cache")
        site.ana.grows(stream.id)
        site.ana.abort(stream.id)
        [choice] = site.ana.record(stream.id)["choices"]
        assert text_of(list(stream.events)) == choice["text"]
    assert [choice["weight_versions"][-1][name] for name in ("version", "start")] == [version, count]


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("/pause?mode=later", "mode"),
        ("/pause?clear_cache=maybe", "clear_cache"),
        ("/sleep?level=9", "level"),
        ("/pause?mood=keep", "mood"),
    ],
)
def test_a_mistake_is_named_and_aborts_nothing(site, path, named):
    running, reply = site.ana.start_endless(), site.operator.post(path)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, named)
    site.ana.grows(running)


@pytest.mark.slow
def test_a_step_number_is_a_version_which_is_still_named_while_no_engine_runs(own_site, tmp_path):
    own_site.environment |= fake.variables()
    site = own_site.serve(FAKE_MODEL)
    update(site, tmp_path, 100)
    running = site.operator.start_endless()
    assert [each["request_id"] for each in site.operator.abort(weight_version=100)["aborted"]] == [f"{running}_0"]
    lost, seen = site.child("engine"), set()
    lost.kill()

    def is_back():
        seen.add(site.operator.get("/weight_info").json()["weight_version"])
        return any(each["state"] == "ready" and each["pid"] != lost.pid for each in site.engines())

    until(is_back)
    assert seen == {"100"}
