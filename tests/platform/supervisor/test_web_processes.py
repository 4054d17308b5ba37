"""`reins serve --web-processes`."""

import socket
from collections import Counter
from contextlib import ExitStack

import httpx
import psutil
import pytest
from django.db import connection

from benchmarks import fake
from inference.interface.options import EngineOptions
from reins.supervisor import web_count
from tests.harness import batches
from tests.harness.scripted_upstream import KEY, ScriptedUpstream
from tests.harness.site import ENDLESS, FAKE_MODEL, Client, Site, is_gone, until

WEBS = 3
AUTO, CPU, GPU = (EngineOptions(model="m", device=device) for device in ("auto", "cpu", "cuda:1"))
UPSTREAM = EngineOptions(model="m", upstream="http://127.0.0.1:1/v1")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("webs"), **fake.variables()) as site:
        yield site.serve(FAKE_MODEL, f"--web-processes={WEBS}")
        assert "Traceback" not in site.log


def holders(site):
    """The web process that has each client, by the client's port."""
    port = site.operator.base_url.port
    return {
        each.raddr.port: web
        for web in site.children("web")
        for each in web.net_connections()
        if each.raddr and each.laddr.port == port
    }


def holder_of(site, response):
    return holders(site)[response.extensions["network_stream"].get_extra_info("client_addr")[1]]


def connect(site, stack, count):
    """Opens connections all at once, and keeps them. Returns how many each web process has taken."""
    address = "127.0.0.1", site.operator.base_url.port
    ports = {stack.enter_context(socket.create_connection(address)).getsockname()[1] for _ in range(count)}
    found = until(lambda: (found := holders(site)).keys() >= ports and found)
    return Counter(found[port] for port in ports)


def is_even(site, count):
    with ExitStack() as stack:
        taken = connect(site, stack, count)
    return len(taken) == WEBS and max(taken.values()) - min(taken.values()) <= 4


def test_connections_that_stay_open_are_spread_evenly_and_the_welcome_comes_once(site):
    until(lambda: is_even(site, 30))  # a process that the machine has kept waiting is passed over
    assert site.log.count("Reins is serving") == 1


@pytest.mark.both_databases
def test_every_process_sees_the_others_requests_and_a_batch_runs_each_line_once(site):
    batch = batches.results(site.operator, batches.start(site.operator, [{"prompt": "a", "max_tokens": 2}] * 12))[0]
    assert batch["request_counts"] == {"total": 12, "completed": 12, "failed": 0}
    seen = {}
    with ExitStack() as stack, site.operator.streaming({"prompt": "Once"}) as stream:
        site.operator.grows(stream.id)
        while len(seen) < WEBS:
            client = stack.enter_context(Client(site, site.operator.key))
            metrics = client.get("/metrics")
            seen[holder_of(site, metrics)] = (
                client,
                [line for line in metrics.text.splitlines() if '"completed"' in line],
            )
        first, *others = [lines for _, lines in seen.values()]
        assert first and others == [first] * (WEBS - 1)
        del seen[holder_of(site, stream.response)]
        seen.popitem()[1][0].abort(stream.id)
        assert list(stream.events)[-2]["choices"][0]["finish_reason"] == "abort"


def test_a_frozen_process_keeps_no_client_waiting(site):
    frozen = site.children("web")[0]
    with ExitStack() as stack:
        frozen.suspend()
        stack.callback(frozen.resume)
        assert frozen not in connect(site, stack, 12)


@pytest.mark.both_databases
def test_a_killed_process_is_replaced_and_only_its_own_requests_are_aborted(site):
    with ExitStack() as stack:
        streams = {}
        while len(streams) < 2:
            stream = stack.enter_context(Client(site, site.operator.key).streaming({"prompt": "Once"}))
            streams[holder_of(site, stream.response)] = stream
        (victim, lost), (_, kept) = streams.items()
        site.operator = Client(site, site.operator.key)  # its connection may be to the victim
        victim.kill()
        with pytest.raises(httpx.TransportError):
            list(lost.events)
        assert site.operator.ended(lost.id)["abort_reason"] == "disconnect"
        site.operator.grows(kept.id, by=10)
    until(lambda: is_even(site, 30))


def test_all_processes_drain_and_none_is_left(own_site):
    own_site.environment["REINS_DRAIN_SECONDS"] = "1000"
    site = own_site.serve_fake("--web-processes=2")
    family = psutil.Process(site.process.pid).children(recursive=True)
    with ExitStack() as stack:
        streams, served = [], set()
        while len(served) < 2:
            streams.append(stack.enter_context(Client(site, site.operator.key).streaming({"prompt": "Once"} | ENDLESS)))
            served.add(holder_of(site, streams[-1].response))
        site.process.terminate()
        until(lambda: not site.operator.is_listening())
        site.run("abort", "--all")
        assert {list(each.events)[-2]["error"]["code"] for each in streams} == {"request_aborted"}
    assert site.process.wait() == 0
    until(lambda: all(map(is_gone, family)))


def test_with_only_upstreams_nothing_imports_torch(tmp_path):
    with ScriptedUpstream() as upstream, Site(tmp_path, REINS_UPSTREAM_KEY=KEY) as site:
        site.serve("m", f"--upstream={upstream.url}", "--upstream-api=chat")
        family = [supervisor := psutil.Process(site.process.pid), *supervisor.children(recursive=True)]
        assert not site.children("reins.supervisor.warm_parent")
        assert not [each for process in family for each in process.memory_maps() if "libtorch" in each.path]


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("cores", "has_driver", "engines", "expected"),
    [
        (16, True, [AUTO], 4),
        (128, True, [GPU], 4),
        (8, True, [AUTO], 2),
        (4, True, [AUTO], 1),
        (16, True, [GPU] * 4, 2),
        (16, False, [AUTO], 1),
        (16, True, [GPU, CPU], 1),
        (16, False, [UPSTREAM], 4),
        (2, False, [UPSTREAM] * 3, 1),
    ],
)
def test_the_default_follows_the_cores_that_the_engines_leave(
    monkeypatch, tmp_path, cores, has_driver, engines, expected
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    monkeypatch.setattr(web_count, "NVIDIA_FILES", [tmp_path if has_driver else tmp_path / "missing"])
    assert web_count.choose(None, engines) == expected


@pytest.mark.postgresql
@pytest.mark.django_db
def test_the_default_fits_into_postgresqls_connections_and_a_given_number_is_warned_of(monkeypatch, caplog):
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    with connection.cursor() as cursor:  # the test's transaction undoes it
        cursor.execute(
            f"ALTER DATABASE {connection.settings_dict['NAME']} CONNECTION LIMIT {3 * web_count.WEB_CONNECTIONS}"
        )
    assert (web_count.choose(None, [GPU]), web_count.choose(3, [GPU])) == (2, 3)
    assert "Raise its max_connections" in caplog.records[-1].getMessage()
