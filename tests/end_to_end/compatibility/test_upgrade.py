"""Today's code opens a database that a release wrote, and was killed in the middle of writing to.

scenario.py says what is in it. The test runs on the kind of database that the whole run uses. It also runs on a
copy that `reins copy-database` has made of a release's SQLite file.
"""

from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.receiver import Receiver
from benchmarks.services import TIMEOUT, until
from tests.end_to_end.compatibility import snapshots
from tests.end_to_end.compatibility.scenario import COMPLETIONS, LENGTH, RESPONSES, SHORT
from tests.end_to_end.compatibility.team_scenario import SIGN_ON
from tests.harness import batches
from tests.harness.scripted_upstream import KEY, ScriptedUpstream, finish, text
from tests.harness.site import Client, Site, events

STARTS = [pytest.param((folder, False), id=folder.name) for folder in sorted(snapshots.RELEASES.glob("*/"))]
STARTS += [
    pytest.param((snapshots.RELEASES / "f79d5af", True), id="copied", marks=[pytest.mark.postgresql, pytest.mark.slow])
]


@pytest.fixture(scope="module", params=STARTS)
def upgraded(request, tmp_path_factory):
    """Replies that later tests would change are read here, before any engine has started."""
    site = Site(tmp_path_factory.mktemp("upgrade"), REINS_WEBHOOK_NETWORKS="127.0.0.1/32")
    with site, ScriptedUpstream() as upstream, Receiver() as receiver:
        release, is_copied = request.param
        target = site.environment.pop("DATABASE_URL") if is_copied else None
        facts = snapshots.restore(site, release, receiver)
        teams = facts.get("teams", {"keys": {}, "calls": []})
        migrated = site.run("migrate")
        assert migrated.returncode == 0, migrated.stderr
        if is_copied:
            copied = site.run("copy-database", target)
            assert copied.returncode == 0, copied.stderr
            site.environment["DATABASE_URL"] = target
        _, site.url = site.start_web()
        clients = {name: Client(site, key) for name, key in facts["keys"].items()}
        site.operator = clients["admin"]
        cookies = {"reins_session": facts["session"]}
        with httpx.Client(base_url=site.url, cookies=cookies, timeout=TIMEOUT, trust_env=False) as browser:
            listed_keys = browser.get("/api/keys/").json()  # first, since using a key changes its `last_used_at`
            metrics = site.operator.get("/metrics").text
            members = {name: Client(site, key) for name, key in teams["keys"].items()}
            team_replies = [snapshots.ask(members[each["by"]], *each["call"]) for each in teams["calls"]]
            # The calls are repeated last to first, because one of the first is refused, which adds a record.
            replies = [snapshots.ask(clients[each["by"]], *each["call"]) for each in facts["calls"][::-1]][::-1]

            upstream.play(text(" three") + finish(3))
            snapshots.start_local_engine(site)
            snapshots.start_upstream_engine(site, upstream, KEY)
            until(lambda: [engine["state"] for engine in site.engines()] == ["ready"] * 2)
            yield SimpleNamespace(
                site=site,
                upstream=upstream,
                is_copied=is_copied,
                facts=facts,
                clients=clients,
                browser=browser,
                listed_keys=listed_keys,
                replies=replies,
                metrics=metrics,
                teams=SimpleNamespace(facts=teams, replies=team_replies, receiver=receiver, **members),
            )
        upstream.shutdown()
        assert "Traceback" not in site.log


@pytest.fixture
def teams(upgraded):
    if "teams" not in upgraded.facts:
        pytest.skip("this release had no teams")
    return upgraded.teams


def comparable(new, old):
    """`new` without what may differ from `old`: fields added since, and the wording of errors that are not stored."""
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [comparable(*pair) for pair in zip(new, old, strict=True)]
    if isinstance(new, dict) and isinstance(old, dict):
        if old.get("code") in ("request_aborted", "texts_blanked") and new.get("message"):
            new = new | {"message": old["message"]}
        if (
            old.get("object") == "response"
        ):  # 4c5a5c0 gave null for these, and the API requires the value that was used.
            new = new | {name: None for name in ("temperature", "top_p") if old[name] is None}
        return {name: comparable(new[name], old[name]) for name in old if name in new}
    return new


def test_the_snapshot_has_every_kind_of_ended_request(upgraded):
    replies = [each["reply"]["content"] for each in upgraded.facts["calls"] if each["call"][0] == "GET"]
    records = [reply for reply in replies if "attempts" in reply]
    assert {record["status"] for record in records} == {"completed", "aborted", "failed", "rejected"}
    assert {record["endpoint"] for record in records} == {"chat", "completions", "responses"}
    assert {record["transport"] for record in records} == {"http", "sse", "websocket"}
    assert {record["abort_reason"] for record in records} >= {"requested", "disconnect", "timeout"}
    fields = {field for record in records for choice in record["choices"] for field in choice}
    assert fields >= {"reasoning", "tool_calls", "cut_tool_call", "logprobs", "token_ids"}
    assert any(record["blanked_at"] for record in records) and any(record["counts_estimated"] for record in records)


def test_records_retried_calls_usage_pauses_and_the_audit_trail_give_the_same_replies(upgraded):
    for old, reply in zip(upgraded.facts["calls"], upgraded.replies, strict=True):
        if upgraded.is_copied and old["call"][1] == "/api/audit/":
            assert reply["content"]["results"].pop(0)["action"] == "database_copy"
        assert comparable(reply, old["reply"]) == old["reply"], old["call"]


def test_counters_go_on_from_where_they_were(upgraded):
    def counters(page):
        families = [family for family in text_string_to_metric_families(page) if family.type != "gauge"]
        return {(each.name, *sorted(each.labels.items())): each.value for family in families for each in family.samples}

    old, new = counters(upgraded.facts["metrics"]), counters(upgraded.metrics)
    assert sum(value for (name, *_), value in old.items() if name == "reins_requests_total") > 20
    for series, value in old.items():
        # The foreground request lost its client in the upgrade, so it may have been counted since.
        if series[0] == "reins_requests_total" and ("abort_reason", "disconnect") not in series:
            assert new.get(series, 0) == value, series  # A series of 0 is listed only while its model is served.
        else:
            assert new.get(series, 0) >= value, series


def test_the_old_session_is_still_signed_in_and_the_old_password_works(upgraded):
    request_id = upgraded.facts["foreground"]["id"]
    page = upgraded.browser.get("/admin/requests_app/request/", params={"q": request_id})
    assert (page.status_code, request_id in page.text, "Log out" in page.text) == (200, True, True)
    with upgraded.site.admin() as browser:
        assert browser.get("/api/audit/").status_code == 200


def test_keys_tokens_quotas_and_pauses_still_apply(upgraded):
    clients, listed = upgraded.clients, upgraded.facts["listed_keys"]
    assert comparable(upgraded.listed_keys, listed) == listed

    def outcome(name, path=COMPLETIONS, body=SHORT):
        reply = clients[name].post(path, json=body).json()
        return reply["error"]["code"] if reply.get("error") else "served"

    assert {name: outcome(name) for name in clients} == {
        **dict.fromkeys(["admin", "olga", "ana", "ben", "token", "limited"], "served"),
        "revoked": "invalid_api_key",
        "paused key": "paused",
        "paused user": "paused",
    }
    assert clients["token"].rows()[0]["end_user"] == "eve"
    assert [clients[name].get("/api/engines/").status_code for name in ("olga", "ana")] == [200, 403]
    assert outcome("limited", body=SHORT | {"priority": 2}) == "invalid_value"
    assert outcome("limited", "/api/requests/", [SHORT] * 2) == "too_many_requests"
    clients["olga"].resume(user="dee")
    assert outcome("paused user") == "served"


def test_only_a_key_of_the_first_release_may_still_jump_the_queue(upgraded):
    old, new = upgraded.clients["ana"], upgraded.site.operator.new_key("ana")
    statuses = [each.post(COMPLETIONS, json=SHORT | {"priority": -1}).status_code for each in (old, new)]
    assert statuses == [400 if "teams" in upgraded.facts else 200, 400]


def test_the_audit_trail_is_still_append_only(upgraded):
    deletion = upgraded.site.run("shell", "--command", "AuditEntry.objects.all().delete()")
    assert deletion.returncode != 0 and "The audit trail is append-only." in deletion.stderr


def outputs(record):
    return [
        {
            "calls": [call["function"] for call in choice.get("tool_calls", ())],
            "scored": [entry["token"] for entry in choice.get("logprobs", ())],
            **{name: choice.get(name) for name in ("text", "token_ids", "completion_tokens", "finish_reason")},
        }
        for choice in record["choices"]
    ]


def test_queued_and_running_requests_finish_from_their_stored_tokens(upgraded):
    assert {each["before"]["status"] for each in upgraded.facts["live"]} == {"queued", "running"}
    for each in upgraded.facts["live"]:
        before, undisturbed = each["before"], each["undisturbed"]
        after = upgraded.clients["ben"].ended(before["id"])
        assert (before["status"] == "running") == (0 < before["completion_tokens"] < after["completion_tokens"])
        assert (after["status"], after["attempts"]) == ("completed", before["attempts"] + 1)
        assert after["completion_tokens"] == undisturbed["completion_tokens"]
        for old, new in zip(before["choices"], after["choices"], strict=True):
            assert new["text"].startswith(old["text"])
        if before["input"]["temperature"] == 0:  # which tokens a seed draws may change between releases
            assert outputs(after) == outputs(undisturbed)


def test_a_request_on_an_upstream_goes_on_from_its_stored_text_and_count(upgraded):
    client = upgraded.clients["ben"]
    record = client.ended(upgraded.facts["remote"]["id"])
    assert (record["choices"][0]["text"], record["completion_tokens"]) == ("One two three", 7)
    [sent] = upgraded.upstream.bodies
    prompt = client.post("/detokenize", json={"model": "remote", "tokens": sent["prompt"]}).json()["prompt"]
    assert (prompt.endswith("assistant\nOne two"), sent["max_tokens"]) == (True, 46)


def test_the_foreground_request_is_aborted_with_its_tokens(upgraded):
    before = upgraded.facts["foreground"]
    after = upgraded.clients["ben"].ended(before["id"])
    assert (after["abort_reason"], after["completion_tokens"]) == ("disconnect", before["completion_tokens"])
    assert after["choices"][0]["text"].startswith(before["choices"][0]["text"])


def test_clients_resume_their_streams_from_old_offsets_and_sequence_numbers(upgraded):
    client, delta, seen = upgraded.clients["ben"], upgraded.facts["delta"], upgraded.facts["response_events"]
    with client.websocket() as socket:
        socket.send("attach", id=delta["id"], offsets=[delta["offset"]])
        socket.expect("done")
    assert delta["text"] + socket.text(delta["id"]) == client.record(delta["id"])["choices"][0]["text"]

    response_id = upgraded.facts["response"]["id"]
    query = {"stream": "true", "starting_after": seen[-1]["sequence_number"]}
    seen = seen + list(events(client.get(f"{RESPONSES}/{response_id}", params=query)))
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    record = client.record(response_id)
    deltas = [event["delta"] for event in seen if event["type"] == "response.output_text.delta"]
    assert ("".join(deltas), record["completion_tokens"]) == (record["choices"][0]["text"], LENGTH)


def test_a_new_response_builds_on_an_old_chain(upgraded):
    follow_up = upgraded.facts["follow_up"]
    old, new = follow_up["reply"], upgraded.clients["ana"].post(RESPONSES, json=follow_up["body"]).json()
    assert new["usage"]["input_tokens"] == old["usage"]["input_tokens"]
    assert new["output"][0]["content"][0]["text"] == old["output"][0]["content"][0]["text"]


def test_prices_usage_conversations_and_ended_batches_give_the_same_replies(teams):
    for old, reply in zip(teams.facts["calls"], teams.replies, strict=True):
        assert comparable(reply, old["reply"]) == old["reply"], old["call"]
    assert {path: teams.gus.get(f"{path}/content").text for path in teams.facts["files"]} == teams.facts["files"]


def test_a_team_keeps_its_people_and_limits_and_only_an_unset_cached_price_follows_the_input(upgraded, teams):
    old = {name: value for name, value in teams.facts["team"].items() if name != "spent_this_month"}
    assert comparable(teams.fay.get("/api/teams/red/").json(), old) == old
    assert teams.gus.post(COMPLETIONS, json=SHORT | {"model": "remote"}).status_code == 403
    cached = upgraded.site.query("SELECT model, cached_input FROM requests_app_price ORDER BY model")
    assert cached == [("local", None), ("remote", 500_000)]


def test_a_running_batch_ends_as_an_undisturbed_one_does_and_its_webhook_hears_with_the_old_secret(teams):
    def choices(lines):
        return {name: line["response"]["body"]["choices"] for name, line in lines.items()}

    batch, output, errors = batches.results(teams.gus, teams.facts["running"])
    assert (choices(output), errors) == (choices(teams.facts["undisturbed"]), {})
    until(lambda: ("batch.completed", batch["id"]) in teams.receiver.heard())
    _, headers, body = teams.receiver.calls[0]
    assert teams.gus.openai().webhooks.unwrap(body, headers, secret=teams.facts["webhook"]["secret"]).data.id


def test_a_batch_that_waited_at_its_quota_goes_on_when_that_is_lifted(upgraded, teams):
    upgraded.site.operator.patch(f"/api/keys/{teams.facts['poor_key']}/", json={"tokens_per_day": None})
    batch, output, _ = batches.results(teams.poor, teams.facts["waiting"])
    assert (len(output), batch["usage"]["output_tokens"]) == (3, 60)


def test_an_old_conversation_and_a_chain_from_one_of_its_turns_go_on(teams):
    for each in teams.facts["follow_ups"]:
        old, new = each["reply"], teams.gus.post(RESPONSES, json=each["body"]).json()
        assert new["usage"]["input_tokens"] == old["usage"]["input_tokens"]
        assert new["output"][0]["content"][0]["text"] == old["output"][0]["content"][0]["text"]


def test_a_sign_on_link_is_kept(upgraded, teams):
    removed = upgraded.site.run("link", "gus", "--remove", **SIGN_ON)
    assert removed.stdout == "gus-at-work at https://id.example no longer signs in as gus.\n"


def test_an_old_account_is_erased_from_the_old_trail_and_no_other_entry_changes(upgraded):
    def trail():
        entries = upgraded.site.operator.get("/api/audit/?page_size=1000").json()["results"]
        return {entry["id"]: str(entry) for entry in entries}

    before = trail()
    listed = upgraded.site.operator.post("/api/erase/", json={"user": "dee"}).json()["changes"]["audit_entries"]["ids"]
    after, naming = trail(), sorted(name for name in before if "'dee'" in before[name])
    assert sorted(name for name in before if after[name] != before[name]) == naming == listed
    assert len(naming) > 1 and not any("'dee'" in entry for entry in after.values())


@pytest.mark.slow
def test_no_process_starts_on_the_schema_of_a_later_release(own_site):
    own_site.run("migrate")
    recorder = "from django.db import connection; from django.db.migrations.recorder import MigrationRecorder"
    own_site.run("shell", "-c", f"{recorder}; MigrationRecorder(connection).record_applied('requests_app', '9999_x')")
    runs = [own_site.run(*command) for command in (["web", "--port=0"], ["engine"], ["serve", "--port=0"])]
    assert all(run.returncode and "a later release of Reins, to 9999_x" in run.stderr for run in runs), runs
