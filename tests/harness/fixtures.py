from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.models import SMOL
from tests.harness.site import Site

SEQUENCES = 8


def shared_site(folder, model, *flags):
    with Site(folder, REINS_KEEPALIVE_SECONDS="0.5", REINS_CORS_ORIGINS="https://app.example") as site:
        site.serve(model, "--dtype", "float32", "--max-sequences", str(SEQUENCES), *flags)
        site.ana, site.ben = site.operator.new_key("ana"), site.operator.new_key("ben")
        yield site


def checked(site):
    """After each test the server is idle again, and has logged no failure."""
    before = len(site.log)
    yield site
    site.operator.abort(stop_all=True)
    for pause in site.operator.get("/api/pause/").json()["results"]:
        site.operator.resume(**pause["selector"])
    site.wait_until_idle()
    assert "Traceback" not in site.log[before:]
    assert " ERROR " not in site.log[before:]


@pytest.fixture(scope="session")
def smol_site(tmp_path_factory):
    yield from shared_site(tmp_path_factory.mktemp("smol"), SMOL)


@pytest.fixture(scope="session")
def tiny_site(tmp_path_factory, tiny_model):
    yield from shared_site(tmp_path_factory.mktemp("tiny"), tiny_model, "--kv-cache-tokens", str(2**17))


@pytest.fixture
def site(smol_site):
    yield from checked(smol_site)


@pytest.fixture
def quick_site(tiny_site):
    """A server on a tiny random model, for tests that need hundreds of requests."""
    yield from checked(tiny_site)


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
    """Takes every place in the engine, so that later requests stay queued. Returns the id that holds them."""
    return lambda: site.ben.start_endless(n=SEQUENCES)


@pytest.fixture
def meanwhile():
    pool = ThreadPoolExecutor(16)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)
