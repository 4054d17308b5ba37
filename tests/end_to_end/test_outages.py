"""PostgreSQL and Redis go away, and come back."""

import signal
from contextlib import contextmanager

import psutil
import pytest

from benchmarks.services import Redis
from tests.harness import databases
from tests.harness.site import ENDLESS, Site, text_of, unique, until

pytestmark = pytest.mark.postgresql
ONCE = {"prompt": "Once"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with databases.postgres() as postgres, Redis() as redis:
        addresses = {"DATABASE_URL": postgres.new_database(), "REDIS_URL": redis.url()}
        with Site(tmp_path_factory.mktemp("outages"), REINS_EXPIRY_SECONDS="5", **addresses) as site:
            site.postgres, site.redis = postgres, redis
            yield site.serve_fake()
            assert "Traceback" not in site.log
            assert "starting another" not in site.log


@contextmanager
def stopped(service):
    service.stop()
    try:
        yield
    finally:
        service.start()


@contextmanager
def frozen(service):
    server = psutil.Process(service.process.pid)
    server.send_signal(signal.SIGSTOP)
    processes = [server, *server.children(recursive=True)]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


@pytest.mark.parametrize("outage", [stopped, frozen])
def test_without_redis_everything_works_and_then_it_is_used_again(site, outage):
    client, before = site.operator, len(site.log)

    def both_processes_say(words):
        assert client.post("/v1/completions", json=ONCE).json()["usage"]["completion_tokens"] > 0
        return site.log[before:].count(words) >= 2

    with client.streaming(ONCE) as stream:
        with outage(site.redis):
            client.grows(stream.id)
            client.abort(stream.id)
            assert text_of(list(stream.events)) == client.record(stream.id)["choices"][0]["text"]
            until(lambda: both_processes_say("Redis cannot be used"))
            site.wait_until_idle()
        until(lambda: both_processes_say("Redis is back"))
        until(lambda: site.redis.subscribers("reins0:engines", "reins0:subscribers") == [1, 1])


@pytest.mark.parametrize("outage", [stopped, frozen])
def test_without_the_database_work_pauses_new_calls_get_503_and_nothing_is_lost(site, outage):
    client, label = site.operator, unique()
    background = client.start_endless()
    with client.streaming(ONCE) as stream:
        leaver = client.send_raw("/v1/completions", ONCE | ENDLESS | {"request_id": label})
        left = client.generating(label)
        with outage(site.postgres):
            leaver.close()
            until(lambda: client.answers("/health") == 503)
            refused = client.post("/v1/completions", json=ONCE)
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
            assert refused.json()["error"]["code"] == "database_unavailable"
            assert str(site.postgres.port) not in refused.text
            assert client.get("/health/live").status_code == 200
        until(lambda: client.answers("/health") == 200)
        assert client.ended(left)["abort_reason"] == "disconnect"
        for request_id in (stream.id, background):
            client.grows(request_id)
        client.abort(stream.id, background)
        assert text_of(list(stream.events)) == client.record(stream.id)["choices"][0]["text"]
    site.wait_until_idle()
