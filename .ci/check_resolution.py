"""Checks that the pinned versions resolve against PyPI, on each system and each Python that Reins supports.

Usage: .venv/bin/python .ci/check_resolution.py

It reads only metadata, so it downloads no CUDA library. It accepts only wheels, because users may have no compiler.
uv ignores pip's configuration, so a CPU build of torch on this machine cannot hide a conflict with PyPI's build.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.specifiers import SpecifierSet

CHECKOUT = Path(__file__).resolve().parents[1]

# These are the oldest systems that docs/guides/serve.md names. llguidance needs glibc 2.31, and autobahn macOS 15.
PLATFORMS = ["x86_64-manylinux_2_31", "aarch64-manylinux_2_31", "aarch64-apple-darwin"]
OLDEST_MACOS = "15.0"


def main() -> None:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    pythons = list(SpecifierSet(project["requires-python"]).filter(f"3.{minor}" for minor in range(100)))
    results = [resolves(python, platform) for python in pythons for platform in PLATFORMS]
    sys.exit(0 if results and all(results) else 1)


def resolves(python: str, platform: str) -> bool:
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--all-extras"]
    command += ["--constraints=constraints.txt", "--only-binary=:all:", "--no-python-downloads"]
    command += [f"--python-version={python}", f"--python-platform={platform}"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS}
    result = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    if result.returncode:
        print(f"Python {python} on {platform} does not resolve:\n{result.stderr}", flush=True)
        return False
    versions = re.findall(r"^(?:torch|triton)==\S+", result.stdout, re.MULTILINE)
    print(f"Python {python} on {platform} resolves, with {' and '.join(versions)}.", flush=True)
    return True


if __name__ == "__main__":
    main()
