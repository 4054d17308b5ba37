"""Samples the stacks of a deployment's processes with py-spy, which is installed separately."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.capacity.gauges import Gauges


@contextmanager
def profiling(gauges: Gauges, prefix: Path) -> Iterator[None]:
    """Writes a file of folded stacks for each process. A sample is taken only of the thread that has Python's lock."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    command = ["py-spy", "record", "--format=raw", "--rate=200", "--gil", "--threads", "--nonblocking"]
    spies = [
        subprocess.Popen([*command, f"--pid={process.pid}", f"--output={prefix}-{name}.txt"], stdout=subprocess.DEVNULL)
        for name, process in gauges.processes().items()
    ]
    try:
        yield
    finally:
        for spy in spies:
            spy.send_signal(signal.SIGINT)
            spy.wait()
