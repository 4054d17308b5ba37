import os

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.models import save_tiny, smol_tokenizer

pytest_plugins = ["tests.harness.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("it is slow, so it runs only with --slow")
    if item.get_closest_marker("postgresql") and "DATABASE_URL" not in os.environ:
        pytest.skip("it runs in `make test-postgresql`")


@pytest.fixture(scope="session")
def tokenizer():
    return smol_tokenizer().backend_tokenizer


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=2**17)
