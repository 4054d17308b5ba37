"""Starting and stopping, as an operator meets them."""

import os
import pty
import re
import socket
import stat
import subprocess
import sys

import pytest

from benchmarks import fake
from tests.harness.site import FAKE_MODEL, until


def last_line(result):
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def curl_line_works(site, output):
    """Runs the line in a shell that knows the database's address, if there is one, but not the data folder."""
    [line] = [line for line in output.splitlines() if " curl " in line]
    shell = os.environ | {name: value for name, value in site.environment.items() if name == "DATABASE_URL"}
    return '"finish_reason"' in subprocess.run(["sh", "-c", line], env=shell, capture_output=True, text=True).stdout


@pytest.mark.needs("curl")
@pytest.mark.both_databases
def test_without_a_terminal_the_credentials_go_to_a_private_file(site):
    assert site.operator.key not in site.log
    assert str(site.folder / "data/credentials.env") in site.log
    files = [path for path in (site.folder / "data").iterdir() if path.is_file() and path.suffix != ".lock"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert curl_line_works(site, site.log)


@pytest.mark.needs("curl")
@pytest.mark.slow
def test_on_a_terminal_the_credentials_are_shown_once_even_if_the_first_start_failed(own_site):
    own_site.cold = True
    del own_site.environment["DJANGO_SUPERUSER_PASSWORD"]
    failed = own_site.run("serve", "--port=0", f"--model={own_site.folder}")
    assert last_line(failed).startswith(f"CommandError: Cannot load {own_site.folder}: it has no config.json")

    own_site.environment |= fake.variables()
    for shows_them in (True, False):
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "reins", "serve", "--port=0", f"--model={FAKE_MODEL}"]
        with subprocess.Popen(command, env=own_site.environment, stdout=theirs) as server:
            os.close(theirs)
            try:
                shown = ""
                while not re.search(r" curl .*\n", shown):
                    shown += os.read(ours, 4096).decode()
                assert curl_line_works(own_site, shown)
                login = re.search(r"Login +(\S+) +(\S+)", shown)
                assert bool(login) == bool(re.search(r"Key +reins_", shown)) == shows_them
                if login:
                    own_site.url = re.search(r"(http://\S+)/admin/", shown)[1]
                    with own_site.admin(*login.groups()):
                        pass
            finally:
                server.terminate()
        os.close(ours)
        assert server.returncode == 0
    assert list(own_site.folder.glob("data/credentials*")) == []


def test_a_port_in_use_is_one_clear_line(own_site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = own_site.run("serve", f"--port={port}")
    assert result.stderr == f"{last_line(result)}\n"
    assert f"127.0.0.1:{port}: Address already in use" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["web"], {}, "Run `reins migrate`"),
        (["engine"], {}, "Run `reins migrate`"),
        (["runserver", "8000"], {}, "Run `reins serve`"),
        (["serve", "--max-sequences=0"], {}, "--max-sequences"),
        (["serve", "--port=70000"], {}, "--port"),
        (["serve", "--web-processes=0"], {}, "--web-processes: must be a number from 1 to 64"),
        (["createkey", "no spaces"], {}, "cannot be a user's name"),
        (["serve"], {"REINS_CORS_ORIGINS": "app.example"}, "REINS_CORS_ORIGINS"),
        (["serve"], {"REINS_KEEPALIVE_SECONDS": "soon"}, "REINS_KEEPALIVE_SECONDS"),
        (["serve"], {"REINS_DATA_DIR": "/dev/null/data"}, "REINS_DATA_DIR"),
        (["serve"], {"REINS_MAX_QUEUED": "0"}, "REINS_MAX_QUEUED must be a whole number"),
        (["serve"], {"DATABASE_URL": "mysql://reins:hunter2@db/reins"}, "DATABASE_URL must be like"),
        (["serve"], {"DATABASE_URL": "postgresql://reins:hunter2@db/reins?made=up"}, "DATABASE_URL must be like"),
        (["web"], {"DATABASE_URL": "postgresql://reins:hunter2@%2Fno-such-folder/reins"}, "Cannot use the database"),
        (["serve"], {"REDIS_URL": "hunter2@cache"}, "REDIS_URL must be like"),
    ],
    ids=str,
)
def test_a_bad_start_names_its_cause(own_site, arguments, variables, cause):
    result = own_site.run(*arguments, **variables)
    assert cause in last_line(result)
    assert "hunter2" not in result.stderr


@pytest.mark.slow
def test_serve_lets_its_clients_finish_when_it_is_stopped(own_site):
    own_site.environment["REINS_DRAIN_SECONDS"] = "1000"
    client = own_site.serve_fake("--max-sequences=1").operator
    blocker = client.start_endless()
    with client.streaming({"prompt": "Once", "max_tokens": 3}) as stream:
        own_site.process.terminate()
        until(lambda: not client.is_listening())
        own_site.run("abort", blocker)
        assert list(stream.events)[-2]["choices"][0]["finish_reason"] == "length"
    assert own_site.process.wait() == 0
