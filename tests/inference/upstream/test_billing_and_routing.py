"""What the record charges for a chat upstream's calls, and which of two upstreams gets them, end to end."""

from decimal import Decimal

import psutil
import pytest

from benchmarks.services import until
from tests.harness.scripted_upstream import KEY, WAIT, ScriptedUpstream, deltas, end_chat, refusal
from tests.harness.site import HELLO, Site

FINE = [*deltas("Hi"), *end_chat()]
BILLED = [*deltas("Hi"), *end_chat(prompt_tokens=4000, completion_tokens=2500, cached_tokens=1000)]
COST = Decimal(3000 * 2 + 1000 * 1 + 2500 * 10) / 10**6
NUMBER = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    first, second = ScriptedUpstream(), ScriptedUpstream()
    with Site(tmp_path_factory.mktemp("billing"), THEIR_KEY=KEY) as site:
        entry = {"model": "m", "upstream": [first.url, second.url], "upstream_model": ["first", "second"]}
        site.serve_config(entry | {"upstream_api": "chat", "upstream_key_env": "THEIR_KEY", "upstream_order": "first"})
        site.operator.post("/api/prices/", json={"model": "m", "input": "2", "cached_input": "1", "output": "10"})
        site.first, site.second, site.ana = first, second, site.operator.new_key("ana")
        yield site
        assert "Traceback" not in site.log
    first.shutdown()
    second.shutdown()


def chat(site, script, other=None, client=None, **body):
    site.first.answer(lambda body: script)
    site.second.answer(lambda body: script if other is None else other)
    return (client or site.ana).post("/v1/chat/completions", json={"messages": HELLO} | body)


def charged(client, reply):
    record = client.record(reply.headers["X-Request-Id"])
    counts = [record[f"{name}_tokens"] for name in ("prompt", "cached", "completion")]
    return *counts, Decimal(record["cost"]), record["counts_estimated"]


def faults(site):
    return {each["weights"].removeprefix("upstream "): each["error"] for each in site.engines() if each["error"]}


def test_the_earliest_upstream_that_is_well_gets_every_call(site):
    for _ in range(8):
        assert chat(site, FINE).status_code == 200
        assert (len(site.first.bodies), site.second.bodies) == (1, [])


def test_a_shared_caches_discount_is_charged_and_only_operators_see_its_count(site):
    reply = chat(site, BILLED, n=2)
    assert reply.json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert charged(site.ana, reply) == (8000, 0, 5000, 2 * COST, False)
    assert charged(site.operator, reply) == (8000, 2000, 5000, 2 * COST, False)


@pytest.mark.parametrize("terms", [{}, {"budget_per_month": "0.001"}])
def test_a_request_that_fails_is_charged_what_was_billed_even_past_a_budget(site, terms):
    reply = chat(site, BILLED, client=site.operator.new_key("bo", **terms), response_format=NUMBER)
    assert reply.status_code in (422, 429) and charged(site.operator, reply) == (4000, 1000, 2500, COST, False)


def test_a_refused_body_costs_nothing_and_goes_to_no_other_upstream(site):
    reply = chat(site, refusal(400), FINE)
    assert (reply.status_code, charged(site.ana, reply), site.second.bodies) == (400, (0, 0, 0, 0, False), [])
    events = site.ana.record(reply.headers["X-Request-Id"])["events"]
    assert [event["kind"] for event in events] == ["queued", "running", "failed"]


def test_a_request_that_every_upstream_declines_fails_at_once_with_the_message(site):
    reply = chat(site, refusal(429, "Request too large: Limit 8, Requested 9."))
    assert (reply.status_code, reply.headers["X-Should-Retry"], "Requested 9" in reply.text) == (429, "false", True)
    assert (len(site.first.bodies), len(site.second.bodies), charged(site.ana, reply)[3]) == (1, 1, 0)


def test_a_waiting_request_shows_why_and_costs_nothing_if_it_is_aborted(site):
    for each in site.first, site.second:
        each.answer(lambda body: refusal(429, "Slow down.", Retry_After="80"))
    request_id = site.ana.post("/api/requests/", json={"messages": HELLO}).json()["id"]
    until(lambda: sum("cause" in event for event in site.ana.record(request_id)["events"]) == 2)
    cause = site.ana.record(request_id)["events"][-1]["cause"]
    assert cause.startswith("The upstream answered 429, so it is asked again in 8") and cause.endswith("Slow down.")
    record = site.ana.post(f"/api/requests/{request_id}/abort/").json()
    assert (Decimal(record["cost"]), record["started_at"]) == (0, None)
    until(lambda: chat(site, FINE).is_success and "first" not in faults(site))


@pytest.mark.parametrize(
    ("status", "fault"),
    [(401, "does not accept Reins's key"), pytest.param(404, "check its URL", marks=pytest.mark.slow)],
)
def test_the_second_upstream_serves_while_the_console_names_the_firsts_fault(site, status, fault):
    def is_named():
        reply = chat(site, status, FINE)
        assert site.ana.record(reply.json()["id"])["weights"] == "upstream second"
        return fault in faults(site).get("first", "")

    until(is_named)
    with site.admin() as browser:
        assert f"answered {status}" in browser.get("/admin/requests_app/engine/").text


@pytest.mark.slow
def test_an_upstream_whose_fault_has_ended_is_preferred_again(site):
    until(lambda: chat(site, 401, FINE).is_success and "first" in faults(site))
    until(lambda: chat(site, FINE).is_success and site.first.bodies and "first" not in faults(site))


def test_a_silent_call_whose_engine_dies_is_not_made_again(site):
    for each in site.first, site.second:
        each.answer(lambda body: [WAIT])
    request_id = site.ana.post("/api/requests/", json={"messages": HELLO}).json()["id"]
    until(lambda: site.first.bodies + site.second.bodies)
    weights = site.ana.record(request_id)["weights"]
    psutil.Process(next(each["pid"] for each in site.engines() if each["weights"] == weights)).kill()
    record = site.ana.ended(request_id)
    assert "may have been billed" in record["error"]["message"] and record["counts_estimated"]
    assert len(site.first.bodies + site.second.bodies) == 1
