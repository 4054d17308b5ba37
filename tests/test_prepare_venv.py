"""Which build of torch `make` installs. pip and nvidia-smi are replaced by shell scripts."""

import importlib.util
import sys

import pytest

from scripts import prepare_venv

VERSION = prepare_venv.pinned("torch")
CONFIGURED, CPU_INDEX = f"torch=={VERSION}+cpu", f"--index-url={prepare_venv.CPU_INDEX} torch=={VERSION}+cpu"
PYPI = f"torch==={VERSION}"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Returns the arguments of each call to pip, which succeeds only for those in `available`."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "platform", "linux")

    def program(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def run(build, available, has_gpu=False):
        program("nvidia-smi", f"exit {0 if has_gpu else 9}")
        program("python", f'shift 4; echo "$*" >> {tmp_path}/calls; [ "$*" = "{available}" ]')
        prepare_venv.install_torch(tmp_path, build)
        return (tmp_path / "calls").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("build", "has_gpu", "calls"),
    [
        ("auto", False, [CONFIGURED]),
        ("auto", False, [CONFIGURED, CPU_INDEX]),
        ("auto", True, [PYPI]),
        ("cpu", True, [CONFIGURED]),
        ("cuda", False, [PYPI]),
    ],
)
def test_the_build_follows_the_gpu_unless_it_is_chosen(install, build, has_gpu, calls):
    assert install(build, available=calls[-1], has_gpu=has_gpu) == calls


def test_without_a_cpu_wheel_it_stops_and_does_not_download_cuda(install, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)PIP_FIND_LINKS.*TORCH=cuda"):
        install("auto", available=PYPI)
    assert PYPI not in (tmp_path / "calls").read_text()


def test_macos_takes_its_only_build(install, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert install("cpu", available=PYPI) == [PYPI]


@pytest.mark.parametrize(("installed", "calls"), [(VERSION, []), (f"{VERSION}+cu126", []), ("2.1.0+cpu", [CONFIGURED])])
def test_an_installed_build_is_kept_if_it_has_the_pinned_version(install, tmp_path, installed, calls):
    (tmp_path / f"lib/python3/site-packages/torch-{installed}.dist-info").mkdir(parents=True)
    assert install("auto", available=CONFIGURED) == calls


@pytest.mark.parametrize(
    ("module", "name", "value", "cure"),
    [
        (sys, "version_info", (3, 10, 13), "is 3.10. .* PYTHON="),
        (sys, "version_info", (3, 99, 0), "is 3.99. .* PYTHON="),
        (sys, "platform", "win32", "WSL"),
        (importlib.util, "find_spec", lambda name: None, r"apt-get install python3\.\d+-venv"),
    ],
)
def test_a_python_that_cannot_run_reins_is_refused_with_the_cure(monkeypatch, module, name, value, cure):
    with pytest.raises(SystemExit, match=cure), monkeypatch.context() as patch:
        patch.setattr(module, name, value)
        prepare_venv.check_python()
