from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.services import until
from tests.harness.fixtures import SEQUENCES
from tests.harness.site import ENDLESS, Client, unique

SHORT = {"prompt": "Hello", "max_tokens": 1}


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


def token(site, client, end_user, **more):
    return Client(site, client.post("/api/tokens/", json={"end_user": end_user} | more).json()["token"])


def test_a_key_is_made_listed_changed_and_revoked_over_rest(site):
    user = unique()
    client = site.operator.new_key(user, name="batch jobs", tokens_per_day=5, max_live_requests=3)
    path = f"/api/keys/{client.id}/"
    [listed] = site.operator.get("/api/keys/", params={"user": user}).json()["results"]
    assert (listed["name"], listed["last_used_at"], client.key in str(listed)) == ("batch jobs", None, False)

    changed = site.operator.patch(path, json={"tokens_per_day": None, "min_priority": 2}).json()
    assert [changed[name] for name in ("tokens_per_day", "min_priority", "max_live_requests")] == [None, 2, 3]
    running = client.start_endless()
    until(lambda: site.operator.get(path).json()["last_used_at"])

    assert site.operator.delete(path).json()["revoked_at"]
    assert refusal(client.get("/v1/models")) == (401, "invalid_api_key")
    site.operator.grows(running)
    [stopped] = site.operator.post(f"{path}revoke/", json={"abort": True}).json()["stopped"]
    assert stopped == {"id": running, "completion_tokens": site.operator.record(running)["completion_tokens"]}
    entries = site.operator.audit()[:4]
    assert [each["action"] for each in entries] == ["key_revoke", "key_revoke", "key_change", "key_create"]
    assert entries[2]["result"]["before"] == {"tokens_per_day": 5, "min_priority": 0}
    assert client.key not in str(entries)


def test_only_operators_handle_keys_and_none_makes_a_key_with_more_permissions_than_their_own(site):
    assert (
        site.ana.get("/api/keys/").status_code == site.ana.post("/api/keys/", json={"user": "ana"}).status_code == 403
    )
    for body, param in [
        ({}, "user"),
        ({"user": "no spaces"}, "user"),
        ({"user": "ana", "tokens_a_day": 5}, "tokens_a_day"),
        ({"user": "ana", "tokens_per_day": -1}, "tokens_per_day"),
        ({"user": "ana", "expires_at": "soon"}, "expires_at"),
        ({"user": "ana", "expires_at": "2001-01-01"}, "expires_at"),
    ]:
        reply = site.operator.post("/api/keys/", json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), body
    olga = site.new_user("olga", "--operator")
    assert [olga.post("/api/keys/", json={"user": name}).status_code for name in ("admin", "ana")] == [403, 201]


def test_revoking_or_expiry_closes_a_silent_socket_and_ends_the_keys_tokens(site):
    expiring, revoked = site.operator.new_key("ana"), site.operator.new_key("ana")
    brief, child = token(site, site.ana, "eve", expires_in=1), token(site, revoked, "eve")
    with brief.websocket() as first, expiring.websocket() as second, child.websocket() as third:
        running = third.generate(prompt="Once", **ENDLESS)
        until(lambda: site.operator.patch(f"/api/keys/{expiring.id}/", json={"expires_at": in_a_second()}).is_success)
        site.operator.delete(f"/api/keys/{revoked.id}/")
        for socket in first, second, third:
            socket.expect_refusal()
    assert {client.get("/v1/models").status_code for client in (brief, expiring, child)} == {401}
    assert site.ana.ended(running)["abort_reason"] == "disconnect"


def in_a_second():
    return (datetime.now(UTC) + timedelta(seconds=1)).isoformat()


@pytest.mark.both_databases
def test_quotas_hold_exactly_across_web_processes(site, meanwhile):
    other = site.another_web()
    for quota, code in ("max_live_requests", "too_many_requests"), ("requests_per_minute", "rate_limit_exceeded"):
        client = site.operator.new_key("ana", **{quota: 5})
        clients = [client, Client(site, client.key, other.base_url)] * 12
        calls = [meanwhile(each.post, "/api/requests/", json={"prompt": "Hi"} | ENDLESS) for each in clients]
        replies = [call.result() for call in calls]
        assert Counter(reply.status_code for reply in replies) == {202: 5, 429: 19}
        for reply in (reply for reply in replies if reply.status_code == 429):
            assert reply.json()["error"]["code"] == code
            assert 0 < int(reply.headers["Retry-After"]) <= 60
        client.abort(key=client.id)
        assert client.post("/v1/completions", json=SHORT).status_code == (200 if code == "too_many_requests" else 429)
    other.process.terminate()


def test_a_list_that_does_not_fit_a_quota_is_refused_whole(site):
    client = site.operator.new_key(unique(), max_live_requests=2)
    reply = client.post("/api/requests/", json=[SHORT] * 3)
    assert (refusal(reply), reply.headers["X-Should-Retry"]) == ((429, "too_many_requests"), "false")
    assert [row["status"] for row in client.rows()] == ["rejected"]


def test_aborted_tokens_count_towards_the_day_for_the_key_and_its_tokens(site):
    client = site.operator.new_key("ana", tokens_per_day=20)
    record = client.ended(client.background(**ENDLESS))
    assert (record["abort_reason"], record["prompt_tokens"] + record["completion_tokens"]) == ("budget", 20)
    for caller in client, token(site, client, "eve"):
        reply = caller.post("/v1/completions", json=SHORT)
        assert (refusal(reply), reply.headers["X-Should-Retry"]) == ((429, "insufficient_quota"), "false")


def test_a_priority_below_the_keys_bound_is_refused(site):
    client = site.operator.new_key("ana", min_priority=3)
    replies = [client.post("/v1/completions", json=SHORT | {"priority": each}) for each in (2, 3, None)]
    assert [reply.status_code for reply in replies] == [400, 200, 200]
    assert replies[0].json()["error"]["param"] == "priority"


def test_a_flood_does_not_starve_another_users_request(site):
    flood = site.ana.post("/api/requests/", json=[{"prompt": "Hi"} | ENDLESS] * 50).json()["results"]
    running = until(lambda: len(rows := site.ana.rows(status="running")) == SEQUENCES and rows)
    single = site.ben.background(max_tokens=1)
    site.ana.abort(*(row["id"] for row in running[:2]))
    assert site.ben.ended(single)["status"] == "completed"
    assert len(site.ana.rows(status="queued")) >= len(flood) - SEQUENCES - 2


def test_one_request_with_many_choices_does_not_starve_another_users_request(site):
    flood = site.ana.start_endless(prompt=["Hi"] * 32, n=128, max_tokens=200)
    assert site.ben.post("/v1/completions", json=SHORT).status_code == 200
    assert site.ana.record(flood)["status"] == "running"


def test_a_browser_token_keeps_to_its_end_user_and_has_no_operators_powers(site):
    names = unique(), unique()
    eve, mallory = (token(site, site.operator, name) for name in names)
    body = {"prompt": "A secret that fills more than one block of the cache. " * 4, "request_id": "mine"} | ENDLESS
    secret = eve.post("/api/requests/", json=body, headers={"Idempotency-Key": names[0]}).json()["id"]
    eve.grows(secret)
    copy = mallory.post("/api/requests/", json=body | {"user": names[0]}, headers={"Idempotency-Key": names[0]}).json()
    mallory.grows(copy["id"])
    assert [(row["id"], row["end_user"], row["cached_tokens"]) for row in mallory.rows()] == [(copy["id"], names[1], 0)]

    assert mallory.get(f"/api/requests/{secret}/").status_code == 404
    assert secret not in mallory.get("/api/requests/export.csv").text
    assert [row["end_user"] for row in mallory.usage(group_by="end_user")] == [names[1]]
    with mallory.websocket() as socket:
        socket.send("attach", id=secret)
        assert socket.expect("error")["error"]["code"] == "not_found"
    for selector in {"req_ids": [secret, "mine"]}, {"end_user": names[0]}, {"stop_all": True}:
        mallory.abort(**selector)
    assert eve.record(secret)["status"] == "running"
    refused = [mallory.get(path) for path in ("/api/engines/", "/api/keys/", "/api/audit/", "/metrics")]
    refused += [mallory.post("/api/tokens/", json={"end_user": "x"}), mallory.post("/api/pause/", json={"all": True})]
    assert {reply.status_code for reply in refused} == {403}
