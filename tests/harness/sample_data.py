"""Gives every page of the console something to show, with the longest names that Reins takes."""

from benchmarks.receiver import Receiver
from benchmarks.services import until
from tests.harness import batches
from tests.harness.people import TEAM
from tests.harness.site import ENDLESS, FAKE_MODEL, HELLO, unique


def long(length):
    return (unique() + "w" * length)[:length]


def furnish(site):
    """Most of it belongs to TEAM, so that its admin sees it. Returns a function that removes what would linger."""
    operator, session = site.operator, unique()
    operator.post("/api/prices/", json={"model": FAKE_MODEL, "input": "0.15", "output": "0.6"})
    team, person = long(64), long(150)
    operator.post("/api/teams/", json={"name": team, "members": [person], "budget_per_month": "5"})
    operator.new_key("una", name="laptop")
    longest = operator.new_key(person, team=team, name=long(100), tokens_per_day=10**8, expires_at="2999-01-01")
    batches.ended(longest, batches.start(longest, [{"prompt": "Hi", "max_tokens": 1}, {"prompt": ""}]))
    key = operator.new_key("milo", team=TEAM, name=long(100), tokens_per_day=10**8, models=[FAKE_MODEL])
    with Receiver() as receiver:
        hook = key.post("/api/webhooks/", json={"url": receiver.url, "events": ["batch.completed"]}).json()["id"]
        batches.ended(key, batches.start(key, [{"prompt": "Hi", "max_tokens": 1}]))
        until(receiver.heard)
    key.headers["X-Session-Id"] = session
    key.post("/v1/completions", json={"prompt": ""})
    key.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 9, "request_id": "trip", "user": "eve"})
    operator.abort(key.background(**ENDLESS), note=long(300))
    operator.pause(engine=site.engine()["id"], note=long(300))  # What follows stays queued, and so costs nothing.
    waiting = batches.start(key, [{"prompt": "Hi"} | ENDLESS])
    until(lambda: key.rows(batch=waiting))
    key.background(**ENDLESS, user=long(255), request_id=long(255))

    def clear():
        key.delete(f"/api/webhooks/{hook}/")
        operator.delete(f"/api/prices/{FAKE_MODEL}/")

    return clear
