"""Downloads by the real Hugging Face client, from a small hub on loopback."""

import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.gguf_files import save
from benchmarks.models import tiny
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


def test_of_the_files_in_folders_only_chat_templates_are_downloaded(tmp_path):
    files = FILES | dict.fromkeys(["additional_chat_templates/tool_use.jinja", "onnx/config.json"], b"{}")
    with Hub(tmp_path, {FIRST: files}) as hub:
        code = f"from inference.models.checkpoint import locate; print(*locate({MODEL!r}).glob('*/*'))"
        assert run(hub, code).split("/")[-3:] == [FIRST, "additional_chat_templates", "tool_use.jinja"]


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


GGUF_NAMES = ["m-Q4_K_M.gguf", "m.bf16.gguf", "m-f16.gguf", "mmproj-f16.gguf", "m-IQ4_0.gguf", "m-q4_0.gguf"]
GGUF_NAMES += ["m-Q6_K.gguf", "m-UD-Q6_K.gguf", *(f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2))]
LOCATE = f"""
from inference.weights.gguf.locating import locate
for wanted, revision in {{}}:
    try:
        files = locate("{MODEL}:" + wanted, revision)
        print(files.commit, files.label, *(path.read_bytes().rpartition(b"|")[2].decode() for path in files.paths))
    except Exception as error:
        print(error)
"""


def gguf_bytes(folder, *changes):
    return save(folder / "m.gguf", tiny("llama", vocab_size=64), "Q4_0", *changes).read_bytes()


@pytest.mark.slow
def test_a_gguf_file_is_chosen_by_its_type_and_then_needs_no_hub(hub, tmp_path):
    data = gguf_bytes(tmp_path)
    hub.commits[FIRST] = hub.commits[SECOND] = {name: data + f"|{name}".encode() for name in GGUF_NAMES}
    hub.refs["v2"] = SECOND
    choices = [("q4_k_m", "v2"), ("F16", None), ("Q4_0", None), ("Q8_0", None), ("m-Q6_K.gguf", None)]
    *found, several, missing = run(hub, LOCATE.format([*choices, ("Q6_K", None), ("K_M", None)])).splitlines()
    assert found == [
        f"{SECOND} Q4_K_M m-Q4_K_M.gguf",
        f"{FIRST} F16 m-f16.gguf",
        f"{FIRST} Q4_0 m-q4_0.gguf",
        f"{FIRST} Q8_0 {' '.join(GGUF_NAMES[-2:])}",
        f"{FIRST} m-Q6_K.gguf m-Q6_K.gguf",
    ]
    assert "several files for Q6_K" in several and "no GGUF file for 'K_M'" in missing
    assert len(set(hub.downloaded)) == 6
    hub.is_down = True
    assert run(hub, LOCATE.format([("Q4_K_M", SECOND), ("Q8_0", FIRST)])).splitlines() == [found[0], found[3]]
    assert run(hub, LOCATE.format([("F16", None)]), HF_HUB_OFFLINE="1") == found[1]


@pytest.mark.slow
def test_a_gguf_file_that_cannot_run_is_refused_before_it_is_downloaded(hub, tmp_path):
    hub.commits[FIRST] = {
        "m-IQ2_S.gguf": gguf_bytes(tmp_path, {}, {"output.weight": (np.zeros((4, 82), np.uint8), "IQ2_S")}),
        "m-Q4_0.gguf": gguf_bytes(tmp_path, {"general.architecture": "mamba"}),
        "m-Q4_1.gguf": gguf_bytes(tmp_path, {"tokenizer.ggml.pre": "new"}),
    }
    kind, architecture, tokenizer = run(hub, LOCATE.format([(k, None) for k in ("IQ2_S", "Q4_0", "Q4_1")])).splitlines()
    assert kind.startswith("its tensor output.weight has the type IQ2_S")
    assert architecture.startswith("its architecture is mamba") and tokenizer.startswith("its tokenizer splits text")
    assert not list((tmp_path / "hub").rglob("blobs/*"))
    hub.is_gated = True
    assert run(hub, LOCATE.format([("Q4_0", None)])).startswith("it is gated")
