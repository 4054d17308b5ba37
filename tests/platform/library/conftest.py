import signal
import subprocess
import sys
from textwrap import dedent

import pytest

from reins import LLM
from tests.harness.site import FAKE_MODEL, Site


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`reins serve`, with the same model and the same data folder as the scripts."""
    with Site(tmp_path_factory.mktemp("library")) as site:
        yield site.serve_fake()
        assert "Traceback" not in site.log


@pytest.fixture(scope="module")
def llm(server):
    with LLM(FAKE_MODEL, settings=server.environment, max_model_len=4096, max_num_seqs=8) as llm:
        yield llm


@pytest.fixture
def start_script(server, tmp_path):
    """Runs a program as a terminal would, in a process group of its own."""
    started = []

    def start(program, **variables):
        (path := tmp_path / f"script{len(started)}.py").write_text(dedent(program))
        options = {"stdout": subprocess.PIPE, "text": True, "process_group": 0}
        started.append(subprocess.Popen([sys.executable, path], env=server.environment | variables, **options))
        return started[-1]

    yield start
    for script in started:
        script.kill()
        script.communicate()


@pytest.fixture(autouse=True)
def hears_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored, and their children inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
