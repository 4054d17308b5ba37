"""Options, markers and fixtures for every test. pyproject.toml describes the markers."""

import os
import shutil

import pytest
from hypothesis import HealthCheck, settings
from tokenizers import Tokenizer

from benchmarks import fake
from benchmarks.deployment import Deployment
from benchmarks.models import save_tiny
from benchmarks.services import find_program
from tests.harness import databases

pytest_plugins = ["tests.harness.fixtures"]
LOG_TAIL = 3000  # characters

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--require-programs", action="store_true", help="fail a test whose program is not installed")


@pytest.hookimpl(trylast=True)
def pytest_configure():
    """Django has loaded the tests' settings by now, and a `reins` command that a test starts must use its own."""
    os.environ.pop("DJANGO_SETTINGS_MODULE", None)


@pytest.hookimpl(tryfirst=True)  # `-m` and pytest-xdist read the markers that this adds
def pytest_collection_modifyitems(items):
    for item in items:
        if {"db", "transactional_db"} & set(item.fixturenames) or item.get_closest_marker("django_db"):
            item.add_marker("both_databases")
        # One worker runs a whole group, so the real model is loaded once, and so is each file's own server.
        group = next(
            (name for name in ("real_model", "qwen_template") if item.get_closest_marker(name)), item.path.stem
        )
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    on_postgresql = "DATABASE_URL" in os.environ
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("it is slow, so it runs only with --slow")
    if item.get_closest_marker("postgresql") and not on_postgresql:
        pytest.skip("it runs in `make test-postgresql`")
    if item.get_closest_marker("sqlite") and on_postgresql:
        pytest.skip("it runs on SQLite, in `make test`")
    if missing := [name for mark in item.iter_markers("needs") for name in mark.args if not find_program(name)]:
        stop = pytest.fail if item.config.getoption("require_programs") else pytest.skip
        stop(f"it needs {' and '.join(missing)}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failure shows how the logs of the test's servers end."""
    report = yield
    for name, value in getattr(item, "funcargs", {}).items() if report.failed else ():
        if isinstance(value, Deployment):
            report.sections.append((f"The log of {name}", value.log[-LOG_TAIL:]))
    return report


@pytest.fixture(scope="session")
def django_db_modify_db_settings(django_db_modify_db_settings):
    """The ORM's tests start from a migrated database. On PostgreSQL, the settings see to that."""
    from django.conf import settings

    if "DATABASE_URL" not in os.environ:
        shutil.copy(databases.migrated_sqlite(), settings.DATABASES["default"]["TEST"]["NAME"])


@pytest.fixture(scope="session")
def tokenizer():
    """SmolLM2's tokenizer, which the fake backend and the tiny models use too."""
    return Tokenizer.from_file(str(fake.tokenizer_folder() / "tokenizer.json"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small Llama with random weights."""
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=2**17)
