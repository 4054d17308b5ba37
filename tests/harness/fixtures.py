"""Fixtures that give a test a running server. tests/conftest.py makes them available in every folder."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from benchmarks import fake
from benchmarks.models import SMOL
from tests.harness import templates
from tests.harness.site import FAKE_MODEL, Site

SEQUENCES = 8  # how many choices a shared server generates at once
SITES = {"real_model": "real_site", "qwen_template": "qwen_site"}  # by the marker that asks for each


@contextmanager
def shared_site(folder, model, *flags, **variables):
    variables |= {"REINS_WEBHOOK_NETWORKS": "127.0.0.1/32"}
    with Site(folder, REINS_KEEPALIVE_SECONDS="0.5", REINS_CORS_ORIGINS="https://app.example", **variables) as site:
        site.serve(model, f"--max-sequences={SEQUENCES}", *flags)
        site.ana, site.ben = site.operator.new_key("ana"), site.operator.new_key("ben")
        yield site


@pytest.fixture(scope="session")
def fake_site(tmp_path_factory):
    with shared_site(tmp_path_factory.mktemp("fake"), FAKE_MODEL, **fake.variables()) as site:
        yield site


@pytest.fixture(scope="session")
def qwen_site(tmp_path_factory):
    flag = f"--chat-template={templates.path_of('qwen3_6')}"
    with shared_site(tmp_path_factory.mktemp("qwen"), FAKE_MODEL, flag, **fake.variables()) as site:
        yield site


@pytest.fixture(scope="session")
def real_site(tmp_path_factory):
    with shared_site(tmp_path_factory.mktemp("real"), SMOL, "--dtype=float32") as site:
        yield site


@pytest.fixture
def site(request):
    """A server that tests share, with the clients `operator`, `ana` and `ben`.

    It runs the fake backend, unless a marker asks for another. After each test it is made idle again, the
    processes that the test added are stopped, and the test fails if the server logged an error.
    """
    marked = (name for marker, name in SITES.items() if request.node.get_closest_marker(marker))
    site = request.getfixturevalue(next(marked, "fake_site"))
    before = len(site.log)
    with site.briefly():
        yield site
        site.operator.abort(stop_all=True)
        for pause in site.operator.get("/api/pause/").json()["results"]:
            site.operator.resume(**pause["selector"])
        site.wait_until_idle()
    assert "Traceback" not in site.log[before:]
    assert " ERROR " not in site.log[before:]


@pytest.fixture(scope="module")
def keyless(fake_site):
    """A client that sends no key, to a second web process of the fake server, where it is the local user `lee`."""
    client = fake_site.another_web(REINS_LOCAL_USER="lee")
    del client.headers["Authorization"]
    yield client
    client.process.terminate()


@pytest.fixture
def own_site(tmp_path):
    """A data folder with nothing running on it yet."""
    with Site(tmp_path) as site:
        yield site


@pytest.fixture
def ana(site):
    return site.ana


@pytest.fixture
def fill_engine(site):
    """A function that fills the engine's batch, so that later requests stay queued. It returns the request's id.

    The request has the lowest priority number, since otherwise it would yield slots to other users.
    """
    return lambda: site.operator.new_key("ben", min_priority=-100).start_endless(n=SEQUENCES, priority=-100)


@pytest.fixture
def meanwhile():
    """A function that runs a call in another thread, and returns its future."""
    pool = ThreadPoolExecutor(16)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)
