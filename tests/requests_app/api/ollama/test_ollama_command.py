"""The real `ollama` command, which sends no key."""

import json
import os
import subprocess

import pytest

from benchmarks import fake
from benchmarks.services import TIMEOUT, program
from tests.harness.site import FAKE_MODEL

pytestmark = [pytest.mark.slow, pytest.mark.needs("ollama")]


@pytest.fixture
def run(site, keyless, tmp_path):
    def run(*arguments):
        variables = os.environ | {"HOME": str(tmp_path), "OLLAMA_HOST": str(keyless.base_url)}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT}
        return subprocess.run([program("ollama"), *arguments], env=variables, **options)

    return run


def test_it_lists_and_shows_the_model(run):
    assert f"{FAKE_MODEL}:latest" in run("list").stdout
    assert "Forever" in run("ps").stdout
    assert "131072" in run("show", FAKE_MODEL).stdout


def test_it_runs_a_prompt(run, site):
    assert run("run", FAKE_MODEL, fake.script("The sea is wide.")).stdout.strip() == "The sea is wide."
    assert site.operator.rows(user="lee")[0]["endpoint"] == "ollama_generate"
    assert isinstance(json.loads(run("run", "--format=json", "--nowordwrap", FAKE_MODEL, "Hi").stdout), dict)


def test_it_names_the_served_models_when_it_is_asked_for_another(run):
    result = run("run", "other", "Hi")
    assert result.returncode == 1 and FAKE_MODEL in result.stderr
