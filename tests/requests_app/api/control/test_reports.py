import csv
import io
import json

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.services import until
from tests.harness.site import Client, unique


def scrape(client, name, **labels):
    samples = [
        each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
    ]
    return sum(each.value for each in samples if each.name == f"reins_{name}" and labels.items() <= each.labels.items())


@pytest.mark.both_databases
def test_usage_equals_the_records_and_a_user_sees_only_their_own(site):
    name = unique()
    client = site.operator.new_key(name)
    client.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 3, "ignore_eos": True, "user": "eve"})
    client.post("/v1/completions", json={"prompt": ""})
    client.abort(client.start_endless())
    expected = [
        {"status": row["status"], "end_user": row["end_user"], "requests": 1, "cost": "0"}
        | {name: row[name] for name in ("prompt_tokens", "completion_tokens")}
        for row in sorted(client.rows(), key=lambda row: row["status"])
    ]
    assert client.usage(group_by="status,end_user") == expected
    assert site.operator.usage(group_by="status,end_user", user=name) == expected
    assert client.usage(user="ana") == [{"requests": 0, "prompt_tokens": 0, "completion_tokens": 0, "cost": "0"}]
    with site.admin() as browser:
        assert name in browser.get("/admin/requests_app/tally/").text


@pytest.mark.parametrize(
    ("path", "param"),
    [
        ("/api/usage/?group_by=week", "group_by"),
        ("/api/usage/?group_by=day,day", "group_by"),
        ("/api/usage/?day=2026-02-30", "day"),
        ("/api/usage/?month=9999-12", "month"),
        ("/api/usage/?created_after=yesterday", "created_after"),
        ("/api/usage/?users=ana", "users"),
        ("/api/requests/?user=", "user"),
        ("/api/requests/?created_before=%20", "created_before"),
        ("/api/requests/?user=ana&user=ben", "user"),
        ("/api/requests/?status=queued,done", "status"),
        ("/api/requests/export.csv?status=done", "status"),
        ("/api/requests/export.jsonl?texts=1", "texts"),
        ("/api/audit/?action=delete", "action"),
    ],
)
def test_a_bad_filter_is_named(fake_site, path, param):
    reply = fake_site.operator.get(path)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.slow
def test_pages_and_exports_hold_each_row_once_when_thousands_share_a_time(site):
    client = site.operator.new_key(unique())
    site.operator.pause(engine=site.engine()["id"])
    client.post("/api/requests/", json=[{"prompt": [1]}] * 2100)
    pages = [client.get("/api/requests/?page_size=1000").json()]
    while pages[-1]["next"]:
        pages.append(client.get(pages[-1]["next"]).json())
    listed = [row for page in pages for row in page["results"]]
    assert len({row["id"] for row in listed}) == len(listed) == 2100
    assert client.get(pages[-1]["previous"]).json()["results"] == pages[-2]["results"]
    assert list(map(json.loads, client.get("/api/requests/export.jsonl").iter_lines())) == listed
    client.abort(stop_all=True)


def test_a_csv_cell_is_never_a_formula_and_an_operators_export_is_audited(site):
    name, labels = unique(), ["=1+1", " @SUM(A1)", "-2", "\t=1", "a;=1+1", 'plain, "é"\n\0\ud83d']
    client = site.operator.new_key(name)
    for label in labels:
        client.post("/v1/completions", content=json.dumps({"prompt": label, "request_id": label, "max_tokens": 1}))
    reply = site.operator.get("/api/requests/export.csv", params={"user": name, "texts": "true"})
    rows = list(csv.DictReader(io.StringIO(reply.text, newline="")))[::-1]
    assert [row["label"] for row in rows] == [
        *("'=1+1", "' @SUM(A1)", "'-2", "'\t'=1", "a;'=1+1", 'plain, "é"\n\\u0000\\ud83d')
    ]
    assert json.loads(rows[0]["input"])["prompt"] == "=1+1"
    exact = client.get("/api/requests/export.jsonl?texts=true").iter_lines()
    assert [json.loads(line)["input"]["prompt"] for line in exact] == labels[::-1]
    entry = site.operator.audit()[0]
    assert (entry["action"], entry["selector"]) == ("export", {"user": name, "texts": "true"})


@pytest.mark.slow
def test_an_export_that_cannot_finish_breaks_its_connection(own_site):
    key = own_site.new_key("ana")
    client = Client(own_site, key, own_site.start_web()[1])
    client.post("/v1/completions", json={})
    damage = "connection.cursor().execute('UPDATE requests_app_request SET error = 1 || status')"
    assert own_site.run("shell", "-c", f"from django.db import connection; {damage}").returncode == 0
    with pytest.raises((httpx.ReadError, httpx.RemoteProtocolError)):
        client.get("/api/requests/export.csv")


@pytest.mark.both_databases
def test_metrics_follow_the_record(site):
    watched = [
        ("requests_total", {"status": "completed"}),
        ("requests_total", {"status": "aborted", "abort_reason": "requested"}),
        ("queue_wait_seconds_count", {}),
        ("time_to_first_token_seconds_bucket", {"le": "+Inf"}),
        ("completion_tokens_total", {}),
    ]
    before = [scrape(site.operator, name, **labels) for name, labels in watched]
    gaps = scrape(site.operator, "time_between_tokens_seconds_count")
    site.ana.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 5, "ignore_eos": True})
    live = site.ana.start_endless()
    assert scrape(site.operator, "live_requests", status="running") == 1
    until(lambda: scrape(site.operator, "kv_tokens_used"))
    [stopped] = site.ana.abort(live)["aborted"]
    after = [scrape(site.operator, name, **labels) for name, labels in watched]
    assert [b - a for a, b in zip(before, after, strict=True)] == [1, 1, 2, 2, 5 + stopped["output_token_count"]]
    until(lambda: scrape(site.operator, "time_between_tokens_seconds_count") >= gaps + 4)
    assert site.ana.get("/metrics").status_code == 403


@pytest.mark.both_databases
@pytest.mark.slow
def test_a_prune_blanks_or_deletes_ended_requests_and_every_total_survives(site):
    ended, live = site.ana.ended(site.ana.background(max_tokens=2)), site.ana.start_endless()

    def totals():
        by_status = site.operator.usage(group_by="status,day,user,key,end_user,model")
        return [row for row in by_status if row["status"] != "running"], scrape(site.operator, "requests_total")

    before = totals()
    assert site.run("prune", "--older-than", "30").returncode == 2
    assert site.run("prune", "--older-than", "0", "--delete", "--dry-run").stdout.startswith("Would delete ")
    assert site.ana.record(ended["id"]) == ended

    assert site.run("prune", "--older-than", "0").returncode == 0
    blanked = site.ana.record(ended["id"])
    assert (blanked["input"], blanked["choices"][0]["text"], totals()) == (None, None, before)
    assert blanked["completion_tokens"] == ended["completion_tokens"]

    deleted = site.run("prune", "--older-than", "0", "--delete", "--note", "policy").stdout
    assert ([row["id"] for row in site.operator.rows()], totals()) == ([live], before)
    assert site.ana.record(live)["choices"][0]["text"]
    entry = site.operator.audit()[0]
    assert (entry["action"], entry["note"], deleted) == (
        "prune",
        "policy",
        f"Deleted {entry['result']['deleted']} requests.\n",
    )


@pytest.mark.slow
def test_a_setting_blanks_texts_soon_after_the_end_and_following_is_then_a_410(site):
    web, secret = site.another_web(REINS_KEEP_TEXTS_SECONDS="1"), unique()
    call = {"json": {"prompt": secret, "max_tokens": 3, "stop": secret}, "headers": {"Idempotency-Key": unique()}}
    request_id = site.ana.post("/v1/completions", **call).json()["id"]
    until(lambda: site.ana.record(request_id)["blanked_at"])
    web.process.terminate()
    web.process.wait()

    again = site.ana.post("/v1/completions", **call)
    assert (again.status_code, again.json()["error"]["code"]) == (410, "texts_blanked")
    with site.ana.websocket() as socket:
        socket.send("attach", id=request_id)
        assert socket.expect("error")["error"]["code"] == "texts_blanked"
    assert secret not in json.dumps(site.ana.record(request_id))
