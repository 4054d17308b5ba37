import json
from decimal import Decimal

import pytest

from benchmarks.receiver import Receiver
from benchmarks.services import until
from tests.harness import batches
from tests.harness.forms import send
from tests.harness.site import ENDLESS, FAKE_MODEL, post_events, text_of, unique

pytestmark = pytest.mark.both_databases

SHORT = {"prompt": "Once upon a time", "max_tokens": 2}
SHORT_NAME = FAKE_MODEL.partition("/")[2]


@pytest.fixture
def team(site):
    """A function that makes a team. It returns a client for its admin's personal key, with the team's `name`."""

    def team(**limits):
        name = unique()
        made = site.operator.post(
            "/api/teams/", json={"name": name, "admins": [f"boss-{name}"], "members": ["ana"]} | limits
        )
        assert made.status_code == 201, made.text
        boss = site.operator.new_key(f"boss-{name}")
        boss.name, boss.path = name, f"/api/teams/{name}/"
        return boss

    return team


@pytest.fixture
def priced(site):
    price = {"model": FAKE_MODEL, "input": "0.15", "output": "0.6", "cached_input": "0.075"}
    assert site.operator.post("/api/prices/", json=price).json() == price
    yield
    assert site.operator.delete(f"/api/prices/{FAKE_MODEL}/").status_code == 200


def refusal(reply):
    return reply.status_code, reply.json()["error"]["param"]


def test_a_teams_admin_sees_and_aborts_its_requests_and_no_others(site, team):
    boss, other = team(), team()
    inside, outside = boss.new_key("ana", team=boss.name), other.new_key("ana", team=other.name)
    own, *others = (client.start_endless() for client in (inside, outside, site.ana))
    assert [row["id"] for row in boss.rows()] == [row["id"] for row in inside.rows()] == [own]
    assert (boss.record(own)["team"], boss.record(own)["input"]) == (boss.name, None)
    assert [json.loads(line)["id"] for line in boss.get("/api/requests/export.jsonl").text.splitlines()] == [own]
    assert [(row["team"], row["requests"]) for row in boss.usage(group_by="team")] == [(boss.name, 1)]
    assert boss.abort(*others)["aborted"] == inside.abort(*others)["aborted"] == []
    assert boss.abort(user="ben", dry_run=True)["unknown"] == {"user": "ben"}
    assert [each["request_id"] for each in boss.abort(stop_all=True)["aborted"]] == [f"{own}_0"]
    assert site.operator.audit()[0]["actor"] == f"boss-{boss.name}"
    assert [site.ana.record(each)["status"] for each in (own, *others)] == ["aborted", "running", "running"]


def test_a_key_that_a_teams_admin_makes_for_an_operator_has_none_of_their_powers_or_texts(site, team):
    boss, private = team(), site.operator.background(max_tokens=1)
    assert refusal(boss.post("/api/keys/", json={"user": "admin", "team": boss.name})) == (403, "user")
    assert refusal(boss.patch(boss.path, json={"members": ["admin"]})) == (403, "members")
    assert refusal(boss.patch(boss.path, json={"admins": [f"boss-{boss.name}", "ben"]})) == (403, "admins")
    assert boss.patch(boss.path, json={"members": ["ana", unique()]}).status_code == 200
    site.operator.patch(boss.path, json={"members": ["admin"]})
    key, file = boss.new_key("admin", team=boss.name), batches.upload(site.operator, b"{}")
    paths = "/api/engines/", "/api/keys/", "/api/teams/", f"/api/requests/{private}/", f"/v1/files/{file}"
    assert ([key.get(path).status_code for path in paths], key.rows()) == ([403, 403, 403, 404, 404], [])
    assert refusal(site.operator.patch(f"/api/keys/{key.id}/", json={"team": team().name})) == (400, "team")
    assert boss.patch(boss.path, json={"members": []}).json()["members"] == [f"boss-{boss.name}"]
    assert key.get("/v1/models").status_code == 401


def test_a_key_that_a_teams_admin_makes_sees_only_its_own_work(site, team):
    boss, secret = team(), unique()
    own, retry = site.operator.new_key("ana", team=boss.name), {"Idempotency-Key": unique()}
    body = {"input": f"{secret} " * 8, "max_output_tokens": 1}
    response = own.post("/v1/responses", json=body, headers=retry).json()["id"]
    conversation, batch = own.post("/v1/conversations", json={}).json()["id"], batches.start(own, [SHORT])
    made, batch = boss.new_key("ana", team=boss.name), batches.ended(own, batch)
    paths = f"/api/requests/{response}/", f"/v1/responses/{response}", f"/v1/conversations/{conversation}"
    paths += f"/v1/batches/{batch['id']}", f"/v1/files/{batch['input_file_id']}/content"
    assert [made.get(path).status_code for path in paths] == [404] * 5
    assert (made.rows(), made.usage()[0]["requests"]) == ([], 0)
    right, wrong = (made.post("/v1/responses", json=guess, headers=retry) for guess in (body, body | {"input": "No"}))
    assert (right.status_code, right.json()) == (422, wrong.json())
    assert made.post("/v1/responses", json=body | {"previous_response_id": response}).status_code == 404

    with Receiver() as receiver:
        hook = made.post("/api/webhooks/", json={"url": receiver.url, "events": ["response.*"]}).json()["id"]
        assert own.post("/v1/responses", json=body).json()["usage"]["input_tokens_details"]["cached_tokens"]
        same = made.post("/v1/responses", json=body).json()
        assert same["usage"]["input_tokens_details"]["cached_tokens"] == 0
        until(lambda: receiver.heard() == {("response.incomplete", same["id"])})
        assert len(made.get(f"/api/webhooks/{hook}/deliveries/").json()["results"]) == 1
        made.delete(f"/api/webhooks/{hook}/")
    assert made.record(same["id"])["input"] == own.record(same["id"])["input"] == body
    assert boss.get(f"/api/keys/{made.id}/").json()["made_by"] == ["admin", f"boss-{boss.name}"]


def test_a_key_in_another_admins_name_reads_none_of_their_texts_and_manages_only_while_its_maker_does(site, team):
    boss, other = team(), unique()
    site.operator.patch(boss.path, json={"admins": [f"boss-{boss.name}", other]})
    theirs = site.operator.new_key(other, team=boss.name).background(max_tokens=1)
    made = boss.new_key(other, team=boss.name)
    assert (made.record(theirs)["input"], made.get(boss.path).status_code) == (None, 200)
    site.operator.patch(boss.path, json={"admins": [other], "members": []})
    assert (made.rows(), made.get(boss.path).status_code) == ([], 403)


def test_a_webhook_goes_silent_when_the_key_that_made_it_is_revoked(site):
    old, new = (site.operator.new_key(name) for name in [unique()] * 2)
    with Receiver() as receiver:
        hook = old.post("/api/webhooks/", json={"url": receiver.url, "events": ["request.*"]}).json()["id"]
        site.operator.delete(f"/api/keys/{old.id}/")
        new.background(max_tokens=1)
        path = f"/api/webhooks/{hook}/deliveries/"
        until(lambda: [each for each in new.get(path).json()["results"] if "revoked" in (each["outcome"] or "")])
        assert receiver.heard() == set()
    new.delete(f"/api/webhooks/{hook}/")


def test_a_key_that_is_moved_into_a_team_keeps_its_own_work_and_no_other(site, team):
    boss, name, retry = team(), unique(), {"Idempotency-Key": "once"}
    moved, other = site.operator.new_key(name), site.operator.new_key(name)
    first, private = moved.post("/v1/completions", json=SHORT, headers=retry).json()["id"], other.background()
    conversation = moved.post("/v1/conversations", json={}).json()["id"]
    site.operator.pause(key=moved.id)
    batch = batches.start(moved, [SHORT])
    until(lambda: moved.get(f"/v1/batches/{batch}").json()["waiting"])  # so that no admission is under way
    site.operator.patch(f"/api/keys/{moved.id}/", json={"team": boss.name})
    site.operator.resume(key=moved.id)
    assert batches.results(moved, batch)[1]["line-0"]["response"]["status_code"] == 200
    assert moved.get(f"/v1/conversations/{conversation}").status_code == 200
    assert moved.post("/v1/completions", json=SHORT, headers=retry).json()["id"] == first
    assert (len(moved.rows()), moved.usage()[0]["requests"], len(boss.rows())) == (2, 2, 1)
    assert moved.get(f"/api/requests/{private}/").status_code == 404


@pytest.mark.parametrize(
    "more",
    [
        {"budget_per_month": "5.01"},
        {"tokens_per_day": 101},
        {"models": [FAKE_MODEL]},
        {"min_priority": -1},
        {"keep_texts_seconds": 61},
    ],
    ids=str,
)
def test_a_teams_admin_cannot_give_more_than_the_team_has(team, more):
    boss, [name] = team(budget_per_month="5", tokens_per_day=100, models=[], keep_texts_seconds=60), more
    assert refusal(boss.post("/api/keys/", json={"user": "ana", "team": boss.name} | more)) == (400, name)
    key = boss.new_key("ana", team=boss.name, budget_per_month="5.00")
    assert refusal(boss.patch(f"/api/keys/{key.id}/", json=more)) == (400, name)
    assert refusal(boss.patch(boss.path, json=more)) == (403, name)
    assert refusal(boss.post("/api/keys/", json={"user": "ana"})) == (403, "team")


def test_a_teams_quotas_and_models_hold_for_all_of_its_keys(site, team):
    boss = team(max_live_requests=1)
    first, second = (boss.new_key("ana", team=boss.name) for _ in range(2))
    first.start_endless()
    assert f"The team {boss.name} may have 1 live request" in second.post("/v1/completions", json=SHORT).text
    site.operator.patch(boss.path, json={"max_live_requests": None, "models": []})
    for client in second, site.operator.new_key("ana", models=[]):
        assert client.get("/v1/models").json()["data"] == []
        assert (
            refusal(client.post("/v1/completions", json=SHORT))
            == refusal(client.post("/tokenize", json=SHORT))
            == (403, "model")
        )
    assert site.operator.new_key("ana", models=[FAKE_MODEL]).post("/v1/completions", json=SHORT).status_code == 200


def test_streams_stop_at_the_budget_with_their_text_and_the_costs_add_up(site, team, priced, meanwhile):
    boss, budget = team(budget_per_month="0.0002"), Decimal("0.0002")
    clients = [boss.new_key("ana", team=boss.name) for _ in range(3)]
    with Receiver() as receiver:
        hook = boss.post("/api/webhooks/", json={"url": receiver.url, "events": ["budget.exhausted"]}).json()
        site.operator.pause(engine=site.engine()["id"])
        streams = [meanwhile(post_events, client, "/v1/completions", SHORT | ENDLESS) for client in clients]
        until(lambda: len(boss.rows()) == 3)
        site.operator.resume(engine=site.engine()["id"])
        for chunks in (stream.result() for stream in streams):
            record = site.ana.record(chunks[0]["id"])
            assert (record["abort_reason"], chunks[-2]["error"]["code"]) == ("budget", "insufficient_quota")
            assert text_of(chunks) == record["choices"][0]["text"]
            tokens = record["prompt_tokens"] * Decimal("0.15") + record["completion_tokens"] * Decimal("0.6")
            assert Decimal(record["cost"]) == tokens / 10**6
        reply = clients[0].post("/v1/completions", json=SHORT)
        assert (reply.status_code, f"The team {boss.name} has" in reply.text, "renews on" in reply.text) == (
            429,
            True,
            True,
        )
        until(lambda: receiver.heard() == {("budget.exhausted", boss.name)})
        assert len(boss.get(f"/api/webhooks/{hook['id']}/deliveries/").json()["results"]) == 1
        boss.delete(f"/api/webhooks/{hook['id']}/")
    total = sum(Decimal(row["cost"] or 0) for row in boss.rows())
    assert budget - Decimal("0.0000006") < total <= budget
    for group in "team", "user", "key", "model", "end_user":
        assert sum(Decimal(row["cost"]) for row in boss.usage(group_by=group)) == total
    assert Decimal(boss.get(boss.path).json()["spent_this_month"]) == total


@pytest.mark.parametrize("wrong", [0.5, "-1", "1e3", "NaN", "0.0000001", "1,5", "1000001", True])
def test_a_price_that_is_not_an_exact_decimal_is_refused(site, wrong):
    assert refusal(site.operator.post("/api/prices/", json={"model": "m", "input": wrong, "output": "1"})) == (
        400,
        "input",
    )


def test_a_key_or_a_team_can_keep_its_texts_for_less_time(site, team):
    boss = team(keep_texts_seconds=0)
    kept = site.ana.ended(site.ana.background(max_tokens=1))["id"]
    for client in boss.new_key("ana", team=boss.name), site.operator.new_key("ana", keep_texts_seconds=0):
        batch, output, _ = batches.results(client, batches.start(client, [SHORT]))
        assert output["line-0"]["response"]["body"]["choices"][0]["text"]
        until(lambda c=client, b=batch: all(row["blanked_at"] for row in c.rows(batch=b["id"])))
        until(lambda c=client, b=batch: c.get(f"/v1/files/{b['output_file_id']}").status_code == 404)
    assert site.ana.record(kept)["input"]


def test_the_admin_saves_only_what_was_edited_of_a_team(site):
    name = unique()
    with site.admin() as browser:
        made = browser.submit("/admin/requests_app/team/add/", name=name, admins="ben\r\n\r\n", budget_per_month="2.50")
        assert f"Created the team {name}" in made.text
        [(pk,)] = site.query(f"SELECT id FROM requests_app_team WHERE name = '{name}'")
        site.operator.patch(f"/api/teams/{name}/", json={"budget_per_month": "9"})
        stale = {"members": "ben", "admins": "ben", "budget_per_month": "2.5"}
        stale |= {f"initial-{field}": value for field, value in stale.items()}
        browser.submit(f"/admin/requests_app/team/{pk}/change/", **stale, tokens_per_day="7")
        team = site.operator.get(f"/api/teams/{name}/").json()
        assert (team["budget_per_month"], team["tokens_per_day"], team["admins"]) == ("9", 7, ["ben"])
        assert "Deleted the team" in send(browser, browser.get(f"/admin/requests_app/team/{pk}/delete/")).text
    assert [entry["action"] for entry in site.operator.audit()[:4]] == [
        "team_delete",
        *["team_change"] * 2,
        "team_create",
    ]


def test_a_cached_price_that_was_never_set_follows_the_input(site):
    def listed():
        return [(each["model"], each["cached_input"]) for each in site.ana.get("/api/prices/").json()["results"]]

    with site.admin() as browser:
        added = browser.submit("/admin/requests_app/price/add/", model=SHORT_NAME, input="10", output="1.5")
        assert ("Set the price" in added.text, listed()) == (True, [(FAKE_MODEL, "10")])
        [(pk,)] = site.query("SELECT id FROM requests_app_price")
        send(browser, browser.get(f"/admin/requests_app/price/{pk}/change/"), input="100")
    assert (listed(), site.operator.audit()[0]["action"]) == ([(FAKE_MODEL, "100")], "price_change")
    site.ana.post("/v1/completions", json={"prompt": [7] * 99, "max_tokens": 1})
    record = site.ana.ended(site.ana.background(prompt=[7] * 100, max_tokens=1))
    assert (record["cached_tokens"] > 0, Decimal(record["cost"])) == (True, Decimal("10001.5") / 10**6)
    assert site.operator.delete(f"/api/prices/{SHORT_NAME}/").status_code == 200


def test_a_budget_refuses_a_model_with_no_price_until_it_is_said_to_be_free(site, team):
    boss = team(budget_per_month="5")
    clients = boss.new_key("ana", team=boss.name), site.operator.new_key("ana", budget_per_month="5")
    for client in clients:
        reply = client.post("/v1/completions", json=SHORT)
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "model_not_priced")
    _, _, errors = batches.results(clients[0], batches.start(clients[0], [SHORT]))
    assert errors["line-0"]["error"]["code"] == "model_not_priced"
    site.operator.post("/api/prices/", json={"model": FAKE_MODEL, "input": "0", "output": "0"})
    assert [client.post("/v1/completions", json=SHORT).status_code for client in clients] == [200, 200]
    site.operator.delete(f"/api/prices/{FAKE_MODEL}/")


def test_a_name_that_is_no_model_is_refused_and_a_short_name_means_its_model(site, team):
    operator, boss, wrong = site.operator, team(), {"models": ["fake-modle"]}
    key = operator.new_key("ana", models=[SHORT_NAME])
    assert refusal(operator.post("/api/prices/", json={"model": "x", "input": "1", "output": "1"})) == (400, "model")
    for reply in (
        operator.post("/api/keys/", json={"user": "ana"} | wrong),
        operator.patch(f"/api/keys/{key.id}/", json=wrong),
        operator.post("/api/teams/", json={"name": unique()} | wrong),
        operator.patch(boss.path, json=wrong),
    ):
        assert refusal(reply) == (400, "models")
    assert operator.patch(boss.path, json={"models": [SHORT_NAME]}).json()["models"] == [FAKE_MODEL]
    request_id = key.start_endless()
    assert [row["id"] for row in operator.rows(key=key.id, model=SHORT_NAME)] == [request_id]
    assert operator.usage(key=key.id, model=SHORT_NAME)[0]["requests"] == 1
    assert [each["request_id"] for each in operator.abort(model=SHORT_NAME)["aborted"]] == [f"{request_id}_0"]
