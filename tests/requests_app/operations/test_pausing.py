import pytest

from benchmarks.services import until
from tests.harness.site import ENDLESS

SHORT = {"prompt": "Hello", "max_tokens": 1}


def answers(*clients):
    return [client.post("/v1/completions", json=SHORT).status_code for client in clients]


def test_each_pause_refuses_its_own_callers_and_lets_admitted_work_go_on(site):
    second = site.operator.new_key("ana")
    clients, running = (site.ana, second, site.ben), site.ana.start_endless()
    for selector, expected in [
        ({"key": second.id}, [200, 503, 200]),
        ({"user": "ana"}, [503, 503, 200]),
        ({"all": True}, [503, 503, 503]),
    ]:
        assert [each["selector"] for each in site.operator.pause(**selector)] == [selector]
        assert answers(*clients) == expected
        site.ana.grows(running)
        assert site.operator.resume(**selector) == []
    assert answers(*clients) == [200] * 3


def test_a_pause_applies_to_every_route_and_resuming_everyone_leaves_a_users(site):
    site.operator.pause(user="ana")
    site.operator.resume(all=True)
    refused = site.ana.post("/api/requests/", json=[SHORT])
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "paused")
    assert 0 < int(refused.headers["Retry-After"]) <= 60
    with site.ana.websocket() as socket:
        socket.send("generate", **SHORT)
        assert socket.expect("error")["error"]["code"] == "paused"


@pytest.mark.both_databases
def test_no_call_slips_in_after_a_pause(site, meanwhile):
    def retry_until_paused():
        while site.ana.post("/api/requests/", json={"prompt": "Hi"} | ENDLESS).status_code == 202:
            pass

    for _ in range(5):
        floods = [meanwhile(retry_until_paused) for _ in range(4)]
        until(lambda: site.ana.rows(status="running"))
        site.operator.pause(user="ana")
        site.operator.abort(user="ana")
        for flood in floods:
            flood.result()
        assert site.operator.abort(user="ana")["aborted"] == []
        site.operator.resume(user="ana")


@pytest.mark.slow
def test_a_paused_engine_claims_nothing_more_even_after_a_restart(site):
    running, first = site.ana.start_endless(), site.engine()["id"]
    site.operator.pause(engine=first)
    waiting = site.ana.background(max_tokens=1)
    site.ana.grows(running, by=50)
    assert (site.engine()["state"], site.ana.get("/health").status_code) == ("paused", 503)

    site.child("engine").kill()
    [second] = until(lambda: [e["id"] for e in site.engines() if e["id"] != first and e["state"] == "paused"])
    assert [site.ana.record(each)["status"] for each in (running, waiting)] == ["queued", "queued"]
    assert site.run("resume", "--engine", second).stdout == "Paused now: nothing.\n"
    assert site.ana.ended(waiting)["status"] == "completed"


def test_a_bad_pause_is_named_and_pauses_nothing(site):
    for body, param in [
        ({}, "all"),
        ({"all": False}, "all"),
        ({"user": None}, "user"),
        ({"user": ""}, "user"),
        ({"user": "nobody"}, "user"),
        ({"engine": "engine-0"}, "engine"),
        ({"all": True, "user": "ana"}, "user"),
        ({"all": True, "usr": "ana"}, "usr"),
    ]:
        reply = site.operator.post("/api/pause/", json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), body
    assert site.ana.post("/api/pause/", json={"user": "ana"}).status_code == 403
    assert site.operator.get("/api/pause/").json() == {"results": []}
