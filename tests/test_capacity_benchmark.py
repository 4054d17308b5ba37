import json
import subprocess
import sys

import pytest

from benchmarks.capacity.costs import CROWD


@pytest.mark.slow
def test_the_stand_in_fits_the_engine_and_the_probes_count_its_work():
    command = ["-m", "benchmarks.capacity", "--setup", "sqlite", "--scale", "0.1", "--workload", "chats", "steps"]
    output = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, check=True).stdout
    chats, steps = map(json.loads, output.splitlines())
    assert chats["statements"] > 6 / CROWD, "admitting and completing a batch take a transaction each"
    assert chats["cpu_ms"]["reins"] > chats["cpu_ms"]["web"] > 0
    assert steps["greedy_ms"] > 0 and steps["sampled_ms"] > 0
