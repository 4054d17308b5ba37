"""Runs Python with the CPU kernels compiled for another processor."""

import os
import subprocess
import sys

COMPILE_SCRIPT = "tests.inference.kernels.compile_for_cpu"


def run_for_processor(name, features, folder, *arguments, **variables):
    variables |= {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(folder)}
    done = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
