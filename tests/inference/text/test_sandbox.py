import ctypes
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from benchmarks.services import until
from inference.text import sandbox
from inference.text.sandbox import SandboxError


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("call", "seconds", "cause"),
    [
        ((re.match, "(a*)*b", "a" * 100), 0.05, "more than 0.05 s of processor time"),
        ((os.urandom, 2**32), 10, "256 MiB"),
        ((ctypes.string_at, 1), 10, "overflows the stack"),
        ((sys.exit, "gone"), 10, "fails with SystemExit: gone"),
    ],
)
def test_a_call_that_cannot_finish_names_its_cause_and_the_next_one_runs(call, seconds, cause):
    with pytest.raises(SandboxError, match=cause):
        sandbox.run(*call, seconds=seconds)
    assert sandbox.run(divmod, 7, 2, seconds=1).value == (3, 1)


def test_memory_is_measured_and_is_limited_where_the_system_would_grant_more():
    assert 39 < sandbox.run(eval, "len(b'x' * (40 << 20))", seconds=10).memory >> 20 < 60
    with pytest.raises(SandboxError, match="256 MiB"):
        sandbox.run(exec, "import time; held = b'x' * (270 << 20); time.sleep(60)", seconds=10)


def test_waiting_is_not_charged():
    assert sandbox.run(time.sleep, 0.2, seconds=0.1).seconds < 0.1


def test_a_server_that_was_killed_is_replaced():
    server = psutil.Process(sandbox.run(os.getppid, seconds=1).value)
    server.kill()
    until(lambda: has_ended(server))
    assert sandbox.run(os.getppid, seconds=1).value != server.pid


def test_one_owners_calls_leave_room_for_another(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with ThreadPoolExecutor(8) as threads:
        flood = [threads.submit(sandbox.run, Path.read_text, fifo, seconds=1, owner="flood")]
        with fifo.open("w"):  # it opens once the first call is running, and holds that call
            flood += [threads.submit(sandbox.run, abs, -1, seconds=1, owner="flood") for _ in range(7)]
            assert sandbox.run(abs, -2, seconds=1, owner="neighbour").value == 2
            assert not any(call.done() for call in flood)
    assert [call.result().value for call in flood] == ["", *[1] * 7]


def test_the_server_and_its_call_end_when_their_parent_is_killed():
    program = "import time; from inference.text import sandbox; sandbox.run(time.sleep, 600, seconds=1)"
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        until(lambda: len(psutil.Process(parent.pid).children(recursive=True)) == 2)
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    until(lambda: all(map(has_ended, children)))
