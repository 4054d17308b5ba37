"""Makes a virtual environment that has the pinned pip and the right build of torch, ready for `pip install`.

On Linux, PyPI's torch brings gigabytes of CUDA libraries. Once a CPU build is installed, pip keeps it and skips those.
"""

# This file uses only the standard library and the syntax of Python 3.6, so that an old Python can explain the problem.

import argparse
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the virtual environment, which is created if it is new")
    parser.add_argument(
        "--torch",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="auto keeps an installed build of the pinned version, and otherwise takes cuda if there is an NVIDIA GPU",
    )
    options = parser.parse_args()
    if not (options.folder / "bin/pip").exists():
        check_python()
        subprocess.run([sys.executable, "-m", "venv", str(options.folder)], check=True)
    # The pip that comes with Python 3.11 is much slower at resolving the dependencies.
    if not pip_install(options.folder, "--quiet", f"pip=={pinned('pip')}"):
        sys.exit("Cannot install from the package index. Check the network and `pip config list`.")
    install_torch(options.folder, options.torch)


def check_python() -> None:
    if sys.platform == "win32":
        sys.exit("Reins does not run on Windows itself. Install WSL with `wsl --install`, and run Reins inside it.")
    supported = re.search(r'requires-python = ">=3\.(\d+),<3\.(\d+)"', (CHECKOUT / "pyproject.toml").read_text("utf-8"))
    oldest, newest = int(supported.group(1)), int(supported.group(2)) - 1
    version = "{}.{}".format(*sys.version_info)
    if not (3, oldest) <= sys.version_info[:2] <= (3, newest):
        sys.exit(
            f"Reins needs Python 3.{oldest} to 3.{newest}, and {sys.executable} is {version}. "
            f"Install one of those and name it, as in `make serve PYTHON=python3.{newest}`."
        )
    if not importlib.util.find_spec("ensurepip"):
        sys.exit(
            f"{sys.executable} cannot make a virtual environment, because it has no ensurepip module. "
            f"On Debian and Ubuntu, run `sudo apt-get install python{version}-venv`."
        )


def install_torch(folder: Path, build: str) -> None:
    version = pinned("torch")
    if build == "auto":
        if any(folder.glob(f"lib/*/site-packages/torch-{version}[+.]*dist-info")):
            return
        build = "cuda" if has_nvidia_gpu() else "cpu"
    if build == "cuda" or sys.platform != "linux":  # macOS has only one build
        print("Installing torch from PyPI.", flush=True)
        if not pip_install(folder, f"torch==={version}"):  # `==` would accept an installed CPU build
            sys.exit(f"Cannot install torch {version}. docs/guides/serve.md lists the systems that it is built for.")
        return
    print("Installing the CPU build of torch. For an NVIDIA GPU, run make with TORCH=cuda.", flush=True)
    wheel = f"torch=={version}+cpu"
    # pip's own configuration comes first, because a machine behind a mirror often cannot reach PyTorch's index.
    if not (pip_install(folder, wheel, show_errors=False) or pip_install(folder, f"--index-url={CPU_INDEX}", wheel)):
        sys.exit(
            f"Cannot install {wheel}, either from pip's configured sources or from {CPU_INDEX}.\n"
            "Set PIP_EXTRA_INDEX_URL to a mirror of that index, or PIP_FIND_LINKS to a folder that has the wheel.\n"
            "Or run make with TORCH=cuda to take PyPI's build, which also runs on a CPU but is several gigabytes."
        )


def has_nvidia_gpu() -> bool:
    """Asks the driver's own tool. Some machine images have the tool but no GPU, and then it fails."""
    tool = shutil.which("nvidia-smi") or shutil.which("/usr/lib/wsl/lib/nvidia-smi")
    return bool(tool) and subprocess.run([tool, "--list-gpus"], stdout=subprocess.DEVNULL).returncode == 0


def pinned(package: str) -> str:
    return re.search(rf"^{package}==(\S+)", (CHECKOUT / "constraints.txt").read_text("utf-8"), re.MULTILINE).group(1)


def pip_install(folder: Path, *arguments: str, show_errors: bool = True) -> bool:
    command = [str(folder / "bin/python"), "-m", "pip", "install", "--no-deps", *arguments]
    return subprocess.run(command, stderr=None if show_errors else subprocess.DEVNULL).returncode == 0


if __name__ == "__main__":
    main()
