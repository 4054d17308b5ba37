import json
import signal
import socket

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from benchmarks import fake
from benchmarks.services import until
from tests.harness import batches
from tests.harness.fixtures import SEQUENCES
from tests.harness.site import ENDLESS, FAKE_MODEL, HELLO, unique

pytestmark = pytest.mark.both_databases

SHORT = {"prompt": "Once", "max_tokens": 3, "temperature": 0}
LONG = {"prompt": "Once"} | ENDLESS


def codes(errors):
    return {line["error"]["code"] for line in errors.values()}


@pytest.mark.parametrize(
    ("endpoint", "body", "kind", "same"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 5, "logprobs": True}, ChatCompletion, "choices"),
        ("/v1/completions", SHORT | {"n": 2, "echo": True}, openai.types.Completion, "choices"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 5}, Response, "status"),
    ],
)
def test_the_sdk_runs_a_batch_whose_lines_are_records_with_the_replies_of_live_calls(ana, endpoint, body, kind, same):
    client, body = ana.openai(), body | {"temperature": 0}
    data = batches.jsonl([body] * 3, endpoint)
    file = client.files.create(file=("night.jsonl", data), purpose="batch")
    assert (file.bytes, file.filename, client.files.content(file.id).content) == (len(data), "night.jsonl", data)
    made = client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", metadata={"a": "b"})
    batch, output, errors = batches.results(ana, made.id)
    assert openai.types.Batch.model_validate(batch).metadata == {"a": "b"}
    assert (list(output), errors, batch["error_file_id"]) == (["line-0", "line-1", "line-2"], {}, None)
    live, records = ana.post(endpoint, json=body).json(), {row["id"]: row for row in ana.rows(batch=made.id)}
    for name, line in output.items():
        reply = line["response"]["body"]
        assert (line["error"], line["response"]["status_code"], reply[same]) == (None, 200, live[same])
        assert (records[kind.model_validate(reply).id]["custom_id"], records[reply["id"]]["batch"]) == (name, made.id)
    assert batch["usage"]["output_tokens"] == sum(row["completion_tokens"] for row in records.values()) > 0


def test_lists_are_paged_even_while_what_they_list_is_deleted(site):
    client = site.operator.new_key(unique()).openai()
    ids = [client.files.create(file=("a.jsonl", b"{}"), purpose="batch").id for _ in range(5)]
    assert [file.id for file in client.files.list(limit=2, order="asc")] == ids
    assert [client.files.delete(file.id).id for file in client.files.list(limit=2)] == ids[::-1]
    with pytest.raises(openai.NotFoundError):
        client.files.content(ids[0])
    files = f"SELECT id FROM requests_app_file WHERE public_id IN {tuple(ids)}"
    count = f"SELECT count(*) FROM requests_app_fileline WHERE file_id IN ({files})"
    until(lambda: site.query(count) == [(0,)])


def test_a_file_as_people_save_it_gives_the_same_results(ana):
    clean = batches.jsonl([SHORT | {"prompt": "é\u2028"}] * 3).replace(rb"\u2028", "\u2028".encode())
    saved = b"\xef\xbb\xbf\r\n" + clean.replace(b"\n", b"\r\n  \r\n").removesuffix(b"\r\n  \r\n")
    found = []
    for data in clean, saved, b"\xef\xbb\xbf" + clean + b"\n\n":
        batch, output, _ = batches.results(ana, batches.start(ana, data))
        assert ana.get(f"/v1/files/{batch['input_file_id']}/content").content == data
        found.append({name: line["response"]["body"]["choices"] for name, line in output.items()})
    assert found[0] == found[1] == found[2] and len(found[0]) == 3


@pytest.mark.parametrize(
    ("last", "code"),
    [
        (b'{"custom_id": "x", "body": {', "invalid_json_line"),
        (b'{"custom_id": "\xe9"}', "invalid_json_line"),
        (b'{"custom_id": "line-0", "body": {}}', "duplicate_custom_id"),
        (b'{"custom_id": 7}', "missing_custom_id"),
        (b"[]", "missing_custom_id"),
        (b"x" * (2**24 + 5), "line_too_large"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_broken_file_fails_its_batch_and_names_the_line(ana, last, code):
    data = batches.jsonl([SHORT] * 2) + b"\n" + last
    batch = batches.ended(ana, batches.start(ana, data))
    [fault] = batch["errors"]["data"]
    assert (batch["status"], fault["code"], fault["line"], "Line 4" in fault["message"]) == ("failed", code, 4, True)
    assert ana.rows(batch=batch["id"]) == []
    assert ana.get(f"/v1/files/{batch['input_file_id']}/content").content == data


def test_lines_that_were_written_for_azure_run_and_an_array_is_named_as_one(ana):
    line = {"custom_id": "a", "method": "post", "url": "/completions", "body": SHORT}
    batch, output, _ = batches.results(ana, batches.start(ana, json.dumps(line).encode(), "/completions"))
    assert (batch["endpoint"], list(output)) == ("/v1/completions", ["a"])
    for indent in None, 2:
        [fault] = batches.ended(ana, batches.start(ana, json.dumps([line], indent=indent).encode()))["errors"]["data"]
        assert "one JSON array" in fault["message"]


def test_a_quota_is_spent_on_whole_lines_and_the_others_wait_with_the_reason(site):
    client = site.operator.new_key("ana", tokens_per_day=20 * 40)
    batch_id = batches.start(client, [{"prompt": [5] * 20, "max_tokens": 20}] * 30)
    until(lambda: batches.state(client, batch_id)["request_counts"]["completed"] == 20)
    until(lambda: "has 0 left of its quota of 800 tokens" in (batches.state(client, batch_id)["waiting"] or ""))
    assert not any(row["started_at"] for row in client.rows(batch=batch_id, status="queued"))
    with site.admin() as browser:
        assert "Waiting. The key" in browser.get("/admin/requests_app/batch/").text
    site.operator.patch(f"/api/keys/{client.id}/", json={"tokens_per_day": 30 * 40})
    assert len(batches.results(client, batch_id)[1]) == 30


def test_a_batch_says_that_its_engine_is_paused(site, ana):
    site.operator.pause(engine=site.engine()["id"])
    batch_id = batches.start(ana, [SHORT])
    assert "`paused`" in until(lambda: batches.state(ana, batch_id)["waiting"])
    site.operator.resume(engine=site.engine()["id"])
    assert batches.ended(ana, batch_id)["status"] == "completed"


def test_a_bad_line_goes_to_the_error_file_and_the_others_run(ana):
    other_route = json.dumps({"custom_id": "route", "url": "/v1/embeddings", "body": SHORT}).encode()
    data = batches.jsonl([SHORT, SHORT | {"temperature": 9}, SHORT | {"model": "nope"}, None, SHORT]) + other_route
    batch, output, errors = batches.results(ana, batches.start(ana, data))
    found = {
        name: (e["response"]["status_code"], e["response"]["body"]["error"]["param"]) for name, e in errors.items()
    }
    assert found == {
        "line-1": (400, "temperature"),
        "line-2": (404, "model"),
        "line-3": (400, "body"),
        "route": (400, "url"),
    }
    assert (batch["status"], list(output)) == ("completed", ["line-0", "line-4"])
    assert {row["custom_id"] for row in ana.rows(batch=batch["id"], status="rejected")} == errors.keys()


@pytest.mark.parametrize("how", ["cancel", "selector", "abort all", "console", "revoke"])
def test_stopping_a_batch_keeps_what_is_finished_and_ends_every_other_line(site, how):
    client = site.operator.new_key("ana")
    batch_id = batches.start(client, [SHORT] * 2 + [LONG] * 300)
    until(lambda: batches.state(client, batch_id)["request_counts"]["completed"] == 2)
    if how == "cancel":
        assert client.openai().batches.cancel(batch_id).status in ("cancelling", "cancelled")
    elif how == "console":
        [(pk,)] = site.query(f"SELECT id FROM requests_app_batch WHERE public_id = '{batch_id}'")
        with site.admin() as browser:
            assert "2 of 302" in browser.get("/admin/requests_app/batch/").text
            assert "Cancelled" in browser.submit(f"/admin/requests_app/batch/{pk}/cancel/", note="why").text
    elif how == "revoke":
        site.operator.post(f"/api/keys/{client.id}/revoke/", json={"abort": True})
    else:
        selector = {"batch": batch_id} if how == "selector" else {"stop_all": True}
        assert site.operator.abort(**selector, dry_run=True)["cancelled_batches"] == [batch_id]
        assert site.operator.abort(**selector)["cancelled_batches"] == [batch_id]
    rows = site.operator.rows(batch=batch_id, page_size=1000)
    assert {row["status"] for row in rows} == {"completed", "aborted"}
    batch, output, errors = batches.results(site.ana, batch_id)
    assert (batch["status"], len(output), len(errors), codes(errors)) == ("cancelled", 2, 300, {"batch_cancelled"})
    assert len(site.operator.rows(batch=batch_id, page_size=1000)) == len(rows) < 302


def test_aborting_one_line_ends_only_that_line(site, ana):
    batch_id = batches.start(ana, [LONG, SHORT])
    [row] = until(lambda: [row for row in ana.rows(batch=batch_id, status="running") if row["custom_id"] == "line-0"])
    site.operator.abort(row["id"])
    batch, output, errors = batches.results(ana, batch_id)
    assert (batch["status"], list(output), codes(errors)) == ("completed", ["line-1"], {"request_aborted"})


def test_a_batch_expires_with_what_it_has(ana):
    batch, output, errors = batches.results(ana, batches.start(ana, [LONG] * 200, completion_window="1s"))
    assert (batch["status"], output, len(errors), codes(errors)) == ("expired", {}, 200, {"batch_expired"})


def test_live_calls_preempt_a_batch_and_it_takes_none_of_their_quota(site):
    client = site.operator.new_key("ana", max_live_requests=SEQUENCES)
    batch_id = batches.start(client, [LONG] * 50)
    until(lambda: sum(bool(row["completion_tokens"]) for row in client.rows(batch=batch_id)) == SEQUENCES)
    until(lambda: "live requests" in (batches.state(client, batch_id)["waiting"] or ""))
    live = [client.start_endless() for _ in range(SEQUENCES)]
    client.grows(live[-1], by=50)
    before = [row["completion_tokens"] for row in client.rows(batch=batch_id)]
    client.grows(live[-1], by=50)
    assert [row["completion_tokens"] for row in client.rows(batch=batch_id)] == before and len(before) == SEQUENCES
    client.abort(*live)
    client.grows(client.rows(batch=batch_id)[0]["id"])


@pytest.mark.parametrize("obstacle", ["pause", "requests_per_minute", "tokens_per_day"])
def test_a_batch_waits_at_a_pause_or_a_limit_and_then_finishes(site, obstacle):
    client = site.operator.new_key(
        "ana", **{"pause": {}, "requests_per_minute": {obstacle: 3}}.get(obstacle, {obstacle: 30})
    )
    if obstacle == "pause":
        site.operator.pause(key=client.id)
    batch_id = batches.start(client, [SHORT] * 200)
    until(lambda: batches.state(client, batch_id)["waiting"])
    if obstacle == "requests_per_minute":
        assert (len(client.rows(key=client.id)), client.post("/v1/completions", json=SHORT).status_code) == (3, 200)
    site.operator.resume(key=client.id)
    site.operator.patch(f"/api/keys/{client.id}/", json={"requests_per_minute": None, "tokens_per_day": None})
    batch, output, errors = batches.results(client, batch_id)
    assert (len(output), errors, batch["waiting"]) == (200, {}, None)


def test_a_revoked_key_admits_no_more_lines(site):
    client = site.operator.new_key("ana", requests_per_minute=1)
    batch_id = batches.start(client, [SHORT] * 3)
    until(lambda: batches.state(client, batch_id)["waiting"])
    site.operator.delete(f"/api/keys/{client.id}/")
    batch, output, _ = batches.results(site.ana, batch_id)
    assert (batch["status"], len(output), batch["errors"]["data"][0]["code"]) == ("cancelled", 1, "invalid_api_key")


def test_only_its_owner_and_operators_see_a_file_or_a_batch(site, ana):
    batch = batches.ended(ana, batches.start(ana, [SHORT]))
    files = [
        f"/v1/files/{batch[name]}{end}" for name in ("input_file_id", "output_file_id") for end in ("", "/content")
    ]
    for path in [f"/v1/batches/{batch['id']}", *files]:
        assert [each.get(path).status_code for each in (ana, site.operator, site.ben)] == [200, 200, 404]
    assert batch["id"] not in site.ben.get("/v1/batches").text + site.ben.get("/v1/files").text
    assert (
        site.ben.delete(files[0]).status_code == site.ben.post(f"/v1/batches/{batch['id']}/cancel").status_code == 404
    )
    for other in site.ben, site.operator:
        body = {"input_file_id": batch["input_file_id"], "endpoint": "/v1/completions"}
        assert other.post("/v1/batches", json=body).status_code == 404


def test_uploads_that_cannot_be_taken_are_refused_with_the_cause(site, ana):
    def refusal(reply):
        return reply.status_code, reply.json()["error"]["param"]

    assert refusal(ana.post("/v1/files", json={})) == (400, "file")
    assert refusal(ana.post("/v1/files", data={"purpose": "vision"}, files={"file": b"{}"})) == (400, "purpose")
    big = {"data": {"purpose": "batch"}, "files": {"file": bytes(2**20)}}
    assert ana.post("/v1/files", **big, headers={"Authorization": "Bearer wrong"}).status_code == 401
    with socket.create_connection((ana.base_url.host, ana.base_url.port)) as connection:
        head = (
            f"POST /v1/files HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {ana.key}\r\nContent-Length: {2**28}\r\n\r\n"
        )
        connection.sendall(head.encode())
        assert b" 413 " in connection.recv(100)
    form = ana.build_request("POST", "/v1/files", **big)
    chunked = ana.post("/v1/files", content=iter([form.read()]), headers={"Content-Type": form.headers["Content-Type"]})
    assert chunked.json()["bytes"] == 2**20


def test_a_queued_record_has_its_position(ana, fill_engine):
    fill_engine()
    ids = [ana.background(priority=5 - number // 2) for number in range(8)]
    until(lambda: ana.rows(status="queued"))
    expected = [each for each in (*ids[6:], *ids[4:6], *ids[2:4], *ids[:2]) if ana.record(each)["status"] == "queued"]
    assert [ana.record(each)["queue_position"] for each in expected] == list(range(1, len(expected) + 1))
    listed = {row["id"]: row["queue_position"] for row in ana.rows(status="queued")}
    assert sorted(listed, key=listed.get) == expected and len(expected) > 1
    ana.abort(expected[0])
    assert [ana.record(each)["queue_position"] for each in expected[:2]] == [None, 1]


def test_the_command_goes_on_after_an_interruption_and_makes_no_second_batch(site, tmp_path):
    client, file = site.operator.new_key(unique(), requests_per_minute=2), tmp_path / "night.jsonl"
    file.write_bytes(b"\xef\xbb\xbf\r\n" + batches.jsonl([SHORT] * 4 + [{"prompt": ""}]))
    command, variables = ["batch", str(file), "--url", site.url], {"REINS_API_KEY": client.key}
    process = site.spawn(*command, **variables)
    until(lambda: client.rows())
    process.kill()
    site.operator.patch(f"/api/keys/{client.id}/", json={"requests_per_minute": None})
    done = site.run(*command, **variables)
    assert (done.returncode, "4 of 5 lines completed" in done.stdout, "5/5 lines" in done.stderr) == (1, True, True), (
        done
    )
    counts = [len((tmp_path / f"night.{kind}.jsonl").read_text().splitlines()) for kind in ("output", "errors")]
    assert (counts, len(client.get("/v1/batches").json()["data"])) == ([4, 1], 1)
    file.write_bytes(batches.jsonl([SHORT]) + b"{")
    assert "has changed" in site.run(*command, **variables).stderr
    assert "Line 2 cannot be read" in site.run(*command, "--again", **variables).stderr


def test_every_line_ends_once_through_kills_and_a_restart_and_its_files_obey_retention(own_site):
    own_site.environment |= fake.variables() | {"REINS_KEEP_TEXTS_SECONDS": "1"}
    site = own_site.serve(FAKE_MODEL, "--max-sequences=8")
    body = {"prompt": "Once", "max_tokens": 30, "seed": 1}
    whole = site.operator.post("/v1/completions", json=body).json()["choices"]
    batch_id = batches.start(site.operator, [body] * 160)

    def reach(count):
        until(lambda: batches.state(site.operator, batch_id)["request_counts"]["completed"] >= count)

    reach(8)
    site.child("engine").kill()
    reach(40)
    site.operator.pause(all=True)
    for process in (children := [site.child("engine"), site.child("web")]):
        process.send_signal(signal.SIGSTOP)
    for process in [site.process, *children]:
        process.kill()
    site.serve(FAKE_MODEL).operator.resume(all=True)
    batch, output, errors = batches.results(site.operator, batch_id)
    assert (len(output), errors, len(site.operator.rows(batch=batch_id, page_size=1000))) == (160, {}, 160)
    assert all(line["response"]["body"]["choices"] == whole for line in output.values())
    until(lambda: site.query("SELECT count(*) FROM requests_app_fileline") == [(0,)])
    assert site.operator.get(f"/v1/files/{batch['output_file_id']}").status_code == 404
    batches.upload(site.operator, batches.jsonl([body]))
    assert site.run("prune", "--older-than=0").returncode == 0
    assert site.query("SELECT count(*) FROM requests_app_fileline") == [(0,)]
