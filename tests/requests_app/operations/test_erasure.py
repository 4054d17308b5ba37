import json
import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest
from django.db import IntegrityError, transaction

from benchmarks import fake
from benchmarks.receiver import Receiver
from benchmarks.services import until
from requests_app.auth.callers import Actor
from requests_app.core import wiping
from requests_app.models import AuditEntry, ErasureUnderWay
from requests_app.operations import audit
from tests.harness import batches
from tests.harness.forms import send
from tests.harness.site import ENDLESS, FAKE_MODEL, unique

pytestmark = pytest.mark.both_databases


def traces(site, *words):
    """The tables and files that have any of these words."""
    found = {"log"} if any(word in site.log for word in words) else set()
    if "DATABASE_URL" not in site.environment:
        files = (path for path in (site.folder / "data").rglob("*") if path.is_file())
        return found | {path.name for path in files if any(word.encode() in path.read_bytes() for word in words)}
    for (table,) in site.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        either = " OR ".join(f"strpos(t::text, '{form}') > 0" for word in words for form in (word, word.encode().hex()))
        found |= {table for _ in site.query(f"SELECT 1 FROM {table} t WHERE {either} LIMIT 1")}
    return found


def erase(site, **body):
    reply = site.operator.post("/api/erase/", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def leave_traces(site, client, name, secret):
    """Puts a name and a text in every place that is tied to an end user. Returns a live request, and a batch."""
    body = {"prompt": secret, "max_tokens": 3, "user": name, "echo": True}
    client.post("/v1/completions", json=body, headers={"Idempotency-Key": name, "X-Session-Id": f"s-{secret}"})
    client.post("/v1/completions", json=body | {"temperature": secret})
    client.post("/v1/responses", json={"input": secret, "user": name, "max_output_tokens": 2})
    token = {"Authorization": f"Bearer {client.post('/api/tokens/', json={'end_user': name}).json()['token']}"}
    items = {"items": [{"role": "user", "content": secret}], "metadata": {"about": name}}
    assert client.post("/v1/conversations", json=items, headers=token).status_code == 200
    shared = client.post("/v1/conversations", json=items).json()["id"]
    client.post("/v1/responses", json={"input": secret, "user": name, "max_output_tokens": 1, "conversation": shared})
    client.post("/api/requests/", json=[{"prompt": "Someone else", "n": 0}, body])
    client.start_endless(**body | ENDLESS, request_id=f"label-{secret}")
    site.operator.abort(f"label-{secret}", note=f"It said {secret}")
    site.operator.abort(end_user=name, note=f"{name} asked")
    site.operator.get("/api/requests/export.csv", params={"end_user": name})
    site.operator.get("/api/requests/export.csv", params={"q": f"s-{secret}"})
    lines = batches.jsonl([body, {"prompt": "Someone else", "max_tokens": 1}]).replace(b"line-0", name.encode())
    batch = batches.ended(client, batches.start(client, lines))
    site.operator.pause(key=client.id)
    client.post(f"/v1/batches/{(cancelled := batches.start(client, lines))}/cancel")
    assert name in batches.results(client, cancelled)[2]
    site.operator.resume(key=client.id)
    batches.upload(client, json.dumps({"body": body}).encode())
    batches.start(client, lines + lines)  # Its errors quote the repeated custom_id.
    return client.start_endless(**body | ENDLESS), batch


def test_a_safety_identifier_names_the_end_user_when_there_is_no_user(site):
    name, secret, client = unique(), unique(), site.operator.new_key(unique())
    body = {"prompt": secret, "max_tokens": 1, "safety_identifier": name}
    sent = body, {"prompt": "Once", "max_tokens": 1, "user": "ida", "safety_identifier": "other"}
    ids = [client.post("/v1/completions", json=each).json()["id"] for each in sent]
    assert [client.record(each)["end_user"] for each in ids] == [name, "ida"]
    reply = client.post("/v1/responses", json={"input": secret, "max_output_tokens": 1, "safety_identifier": name})
    assert reply.json()["safety_identifier"] == name
    client.post("/api/requests/", json=[{"prompt": "Someone else", "n": 0}, body])
    batches.upload(client, batches.jsonl([body]))
    batches.upload(client, json.dumps({"body": body}).encode())
    assert erase(site, end_user=name)["requests"] == 3
    assert traces(site, name, secret) == set()


@pytest.mark.parametrize("kind", ["end_user", "user"])
def test_erasing_leaves_no_trace_and_keeps_the_counts_and_costs(site, kind):
    name, secret = unique(), unique()
    site.operator.post("/api/prices/", json={"model": FAKE_MODEL, "input": "1", "output": "2"})
    client = site.operator.new_key(name, name=f"for {name}") if kind == "user" else site.operator.new_key(unique())
    neighbour = site.ana.start_endless(user=f"x{secret[:9]}")
    live, batch = leave_traces(site, client, name, secret)
    if kind == "user":
        with Receiver() as receiver:
            client.post("/api/webhooks/", json={"url": f"{receiver.url}?{secret}", "events": ["batch.failed"]})
        site.operator.post("/api/teams/", json={"name": unique(), "admins": [name]})
        client.abort(client.start_endless(), note=secret)
        batches.ended(client, batches.start(client, [{"prompt": "Hi", "max_tokens": 1}], metadata={"for": name}))
        batches.upload(client, b"{}", f"{name}.jsonl")
    counted = erase(site, **{kind: name}, dry_run=True)
    assert (counted["live_requests"], bool(traces(site, name)), bool(traces(site, secret))) == (1, True, True)

    done = erase(site, **{kind: name}, note=f"{name} asked to be forgotten")
    site.operator.delete(f"/api/prices/{FAKE_MODEL}/")
    assert (done["requests"], done["overwritten"]) == (counted["requests"], "DATABASE_URL" not in site.environment)
    assert traces(site, name, secret) == set()
    rows = site.operator.rows(key=client.id)
    assert (site.operator.record(live)["status"], len(rows) >= done["requests"] > 5) == ("aborted", True)
    [total] = site.operator.usage(key=client.id, group_by="end_user")
    assert (total["requests"], total["completion_tokens"]) == (len(rows), sum(row["completion_tokens"] for row in rows))
    assert float(total["cost"]) == pytest.approx(sum(float(row["cost"] or 0) for row in rows)) != 0
    assert site.operator.audit()[1]["action"] == "erase" and site.ana.record(neighbour)["status"] == "running"
    if kind == "user":
        assert client.get("/v1/models").status_code == 401
    else:
        _, output, _ = batches.results(client, batch["id"])
        assert (output["erased-1"]["response"], output["line-1"]["response"]["status_code"]) == (None, 200)


@pytest.mark.parametrize("link", ["conversation", "previous_response_id"])
def test_later_responses_lose_their_copies_of_an_erased_turn_and_keep_their_own_texts(site, ana, link):
    name, secret, replies = unique(), unique(), []
    before = ana.post("/v1/conversations", json={}).json()["id"] if link == "conversation" else None
    for turn in {"input": "First"}, {"input": secret, "user": name}, {"input": "Third"}, {"input": "Fourth"}:
        replies.append(ana.post("/v1/responses", json=turn | {"max_output_tokens": 2, link: before}).json()["id"])
        before = before if link == "conversation" else replies[-1]
    records = [ana.record(each) for each in replies]
    listed = erase(site, end_user=name)["changes"]["later_responses"]["ids"]
    assert set(replies[2:]) <= set(listed) and (replies[0] in listed) == (link == "conversation")
    assert traces(site, name, secret) == set()
    assert [ana.record(each["id"]) == each for each in records] == [True, False, True, True]
    reply = ana.post("/v1/responses", json={"input": "Fifth", "max_output_tokens": 1, link: before})
    assert reply.status_code == (200 if link == "conversation" else 410)


def test_a_later_response_loses_its_copy_of_a_turn_that_has_been_pruned(own_site):
    site, name, secret = own_site.serve_fake(), unique(), unique()
    first = site.operator.post("/v1/responses", json={"input": secret, "user": name, "max_output_tokens": 1}).json()
    endless = {"input": "Go on", "previous_response_id": first["id"], "background": True, "ignore_eos": True}
    later = site.operator.post("/v1/responses", json=endless | {"seed": fake.RESTING_SEED}).json()["id"]
    assert site.run("prune", "--older-than=0", "--delete").returncode == 0
    assert [row["id"] for row in site.operator.rows()] == [later] and traces(site, secret)
    assert erase(site, end_user=name)["changes"]["later_responses"]["ids"] == [later]
    assert traces(site, name, secret) == set()


@pytest.mark.slow
def test_erasures_succeed_while_their_end_user_calls_and_batches_end(site, meanwhile):
    name, client, is_over = unique(), site.operator.new_key(unique()), threading.Event()
    body = {"prompt": "Hi", "max_tokens": 1, "user": name}

    def keep(calling):
        while not is_over.is_set():
            calling()

    callers = [meanwhile(keep, lambda: client.post("/v1/completions", json=body)) for _ in range(2)]
    callers += [meanwhile(keep, lambda: batches.ended(client, batches.start(client, [body] * 3))) for _ in range(3)]
    try:
        for _ in range(25):
            until(lambda: client.rows(end_user=name))
            erase(site, end_user=name)
    finally:
        is_over.set()
    for caller in callers:
        caller.result()
    client.post("/v1/completions", json=body)
    erase(site, end_user=name)
    [total], rows = client.usage(group_by="end_user"), client.get("/api/requests/export.jsonl").text.splitlines()
    assert (total["end_user"], total["requests"], traces(site, name)) == (None, len(rows), set())


def test_the_shell_and_the_admin_erase_requests_by_id_and_end_users(site, ana):
    name, secrets = unique(), [unique() for _ in range(2)]
    ids = [ana.post("/v1/completions", json={"prompt": each, "user": name}).json()["id"] for each in secrets]
    until(lambda: site.query(f"SELECT sum(requests) FROM requests_app_tally WHERE end_user = '{name}'") == [(2,)])
    assert "This would erase 1 request" in site.run("erase", ids[0], "--dry-run").stdout
    done = site.run("erase", ids[0], "cmpl-none")
    assert ("Erased 1 request" in done.stdout, "cmpl-none" in done.stderr, done.returncode) == (True, True, 1)
    assert (traces(site, secrets[0]), ana.usage(end_user=name)[0]["requests"]) == (set(), 1)
    with site.admin() as browser:
        form = {"path": "/admin/requests_app/erasureunderway/", "kind": "end_user", "name": name}
        page = (question := browser.submit(**form)).text
        assert "This would erase 1 request" in page and ids[1] in page and traces(site, secrets[1])
        assert "Erased 1 request" in send(browser, question).text
        assert "No such end user" in browser.submit(**form, counted="yes").text
    assert traces(site, name, *secrets) == set()


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"end_user": "nobody"},
        {"user": "ana", "sent_by": "ben"},
        {"user": "admin"},
        {"user": "nobody"},
        {"end_user": ""},
        {"req_ids": []},
        {"user": "ana", "end_user": "a"},
    ],
)
def test_an_erasure_that_names_nobody_or_oneself_is_refused(site, body):
    assert site.operator.post("/api/erase/", json=body).status_code == 400


def test_even_an_erasure_cannot_delete_an_entry_or_change_what_was_done(db):
    audit.record(Actor("olga", "api"), "pause", {}, {})
    ErasureUnderWay.objects.create()
    assert AuditEntry.objects.update(note="") == 1
    for change in AuditEntry.objects.all().delete, lambda: AuditEntry.objects.update(action="resume"):
        with pytest.raises(IntegrityError), transaction.atomic():
            change()


def test_wiping_clears_what_secure_delete_leaves_while_another_connection_writes(tmp_path):
    path, is_over = tmp_path / "database", threading.Event()

    def connect():
        connection = sqlite3.connect(path, timeout=60, isolation_level=None)
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA secure_delete=ON; PRAGMA synchronous=OFF")
        return closing(connection)

    def insert(connection, number, name):
        connection.execute("INSERT INTO people VALUES (?, ?)", [name, name * (number % 40)])
        connection.execute("UPDATE people SET text = text || zeroblob(60) WHERE rowid = ?", [number - number % 29])

    def keep_writing():
        with connect() as connection:
            while not is_over.wait(0.002):
                insert(connection, connection.execute("SELECT max(rowid) FROM people").fetchone()[0], "S3")

    with connect() as connection:
        connection.executescript("CREATE TABLE people (name, text); CREATE INDEX by_name ON people (name); BEGIN")
        for number in range(10_000):
            insert(connection, number, "SECRET" if number % 7 == 0 else f"{'RST'[number % 3]}{number % 11}")
        connection.executescript("DELETE FROM people WHERE name = 'SECRET'; PRAGMA wal_checkpoint(TRUNCATE)")
        kept = connection.execute("SELECT * FROM people WHERE rowid < 9900").fetchall()
        copies = subprocess.run(["grep", "-c", "SECRET", path], capture_output=True)  # opening it here would unlock it
        if copies.returncode:
            pytest.skip("this SQLite leaves no copies")
        (writing := threading.Thread(target=keep_writing)).start()
        try:
            assert wiping.wipe(path)
        finally:
            is_over.set()
            writing.join()
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("SELECT * FROM people WHERE rowid < 9900").fetchall() == kept
    assert [file.name for file in tmp_path.iterdir() if b"SECRET" in file.read_bytes()] == []


@pytest.mark.parametrize("place", ["input", "turn", "added", "first", "deleted"])
def test_the_copies_that_an_item_reference_made_go_with_their_source(site, ana, place):
    def respond(**body):
        reply = ana.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1} | body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    name, secret = unique(), unique()
    answer = {"format": {"type": "json_schema", "name": "a", "schema": {"const": secret}}}
    [output] = respond(user=name, text=answer, max_output_tokens=99)["output"]
    given = [{"type": "item_reference", "id": output["id"]}, {"role": "user", "content": "Kept"}]
    conversation = ana.post("/v1/conversations", json={"items": given * (place == "first")}).json()["id"]
    route, copies = f"/v1/conversations/{conversation}", []
    if place != "first":
        respond(conversation=conversation)  # It comes before the reference, and so has no copy.
    if place in ("input", "turn"):
        copies.append(respond(input=given, conversation=conversation if place == "turn" else None)["id"])
    elif place != "first":
        ana.post(f"{route}/items", json={"items": given})
    if place != "input":
        copies.append(respond(conversation=conversation)["id"])
    copies.append(respond(previous_response_id=copies[-1])["id"])
    if place == "deleted":
        ana.delete(route)
    added = [item["id"] for item in ana.get(f"{route}/items").json().get("data", ()) if secret in str(item)]

    listed = erase(site, end_user=name, dry_run=True)["changes"]
    assert (listed["later_responses"]["ids"], secret in str(output)) == (sorted(copies), True)
    assert listed.get("conversation_items", {}).get("ids") == (added if place in ("added", "first") else None)
    erase(site, end_user=name)
    assert traces(site, name, secret) == set()
    assert ("Kept" in ana.get(f"{route}/items").text) == (place in ("turn", "added", "first"))


def test_a_refused_turn_ties_only_its_callers_own_conversation_to_its_end_user(site, ana):
    name, secret, other = unique(), unique(), site.operator.new_key(unique())
    token = {"Authorization": f"Bearer {ana.post('/api/tokens/', json={'end_user': name}).json()['token']}"}
    own, kept = (
        ana.post("/v1/conversations", json={"items": [{"role": "user", "content": text}], "metadata": {"a": text}})
        for text in (secret, "Kept")
    )
    for client, made, headers in (ana, own, {}), (other, kept, {}), (ana, kept, token):
        body = {"input": "Hi", "user": name, "temperature": -1, "conversation": made.json()["id"]}
        assert client.post("/v1/responses", json=body, headers=headers).status_code == 400
    assert erase(site, end_user=name)["changes"]["conversations"]["ids"] == [own.json()["id"]]
    assert traces(site, name, secret) == set()
    route = f"/v1/conversations/{kept.json()['id']}"
    assert "Kept" in ana.get(route).text and "Kept" in ana.get(f"{route}/items").text
