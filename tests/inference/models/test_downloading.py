"""Downloads by the real Hugging Face client, from a small hub on loopback."""

import os
import subprocess
import sys

import pytest

from tests.harness.hub import FIRST, MODEL, SECOND, Hub

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"the same weights"}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path, {FIRST: FILES, SECOND: FILES}) as hub:
        yield hub


def run(hub, code, **variables):
    """What the code prints or raises. It has a process of its own, since the client reads its settings at import."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    ran = subprocess.run([sys.executable, "-c", code], env=ours | hub.variables | variables, capture_output=True)
    return (ran.stderr.rpartition(b"ModelError: ")[2] if ran.returncode else ran.stdout).decode().strip()


def download(hub, revision=None, model=MODEL, **variables):
    code = f"from inference.models import hub; print(hub.download({model!r}, {revision!r}, ['*.json']).name)"
    return run(hub, code, **variables)


def test_a_mirror_gives_the_commit_that_it_holds_which_then_loads_offline(hub):
    hub.reported = "c" * 40
    code = f"from inference.models.checkpoint import locate; print(*sorted(locate({MODEL!r}).iterdir()))"
    for variables in {}, {"HF_HUB_OFFLINE": "1"}:
        found = [path.split("/")[-2:] for path in run(hub, code, **variables).split()]
        assert found == [[FIRST, "config.json"], [FIRST, "model.safetensors"]]


def test_a_tag_is_resolved_and_its_commit_then_needs_no_hub(hub):
    hub.refs["v2"] = SECOND
    assert download(hub, "v2") == SECOND
    hub.is_down = True
    assert download(hub, SECOND) == SECOND


@pytest.mark.parametrize("revision", ["v9", "f" * 40])
def test_an_unknown_revision_is_named(hub, revision):
    assert f"no branch, tag or commit {revision!r}" in download(hub, revision)


def test_a_model_that_the_mirror_lacks_is_refused_with_its_answer(hub):
    refusal = download(hub, model="a/other")
    assert "could not be downloaded" in refusal
    assert "404" in refusal


@pytest.mark.parametrize(("token", "cause"), [("", "no valid token was sent"), ("hf_x", "the account has no access")])
def test_a_gated_model_is_not_reported_as_missing(hub, token, cause):
    hub.is_gated = True
    expected = f"it is gated, and {cause}. Accept its licence at {hub.variables['HF_ENDPOINT']}/{MODEL},"
    assert download(hub, HF_TOKEN=token).startswith(expected)
