"""Starting and stopping, as an operator meets them."""

import os
import pty
import re
import socket
import stat
import subprocess
import sys

import psutil
import pytest

from tests.end_to_end.harness import ENDLESS, Client, events, text_of, until


def last_line(result):
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def curl_line_works(output):
    [line] = [line for line in output.splitlines() if " curl " in line]
    return '"finish_reason"' in subprocess.run(["sh", "-c", line], capture_output=True, text=True).stdout


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_without_a_terminal_the_credentials_go_to_a_private_file(site):
    assert site.operator.key not in site.log
    assert str(site.folder / "data/credentials.env") in site.log
    for name in ("credentials.env", "secret", "reins.sqlite3"):
        assert stat.S_IMODE((site.folder / "data" / name).stat().st_mode) == 0o600
    assert curl_line_works(site.log)


def test_on_a_terminal_the_credentials_are_shown_once_even_if_the_first_start_failed(own_site, tiny_model):
    del own_site.environment["DJANGO_SUPERUSER_PASSWORD"]
    failed = own_site.run("serve", "--port=0", f"--model={own_site.folder}")
    assert last_line(failed) == f"CommandError: Cannot load {own_site.folder}: it has no config.json"

    for shows_them in (True, False):
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "reins", "serve", "--port=0", f"--model={tiny_model}"]
        with subprocess.Popen(command, env=own_site.environment, stdout=theirs) as server:
            os.close(theirs)
            try:
                shown = ""
                while not re.search(r" curl .*\n", shown):
                    shown += os.read(ours, 4096).decode()
                assert curl_line_works(shown)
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
        (["createkey", "no spaces"], {}, "cannot be a user's name"),
        (["serve"], {"REINS_CORS_ORIGINS": "app.example"}, "REINS_CORS_ORIGINS"),
        (["serve"], {"REINS_KEEPALIVE_SECONDS": "soon"}, "REINS_KEEPALIVE_SECONDS"),
        (["serve"], {"REINS_DATA_DIR": "/dev/null/data"}, "REINS_DATA_DIR"),
    ],
    ids=str,
)
def test_a_bad_start_names_its_cause(own_site, arguments, variables, cause):
    assert cause in last_line(own_site.run(*arguments, **variables))


def test_stopping_tells_waiting_clients_and_background_work_goes_on_after_a_restart(own_site, tiny_model):
    client = own_site.serve(tiny_model).operator
    background = client.start_endless()
    with (
        client.stream("POST", "/v1/completions", json={"prompt": "Once", "stream": True} | ENDLESS) as response,
        client.websocket() as websocket,
    ):
        websocket.generate(prompt="Once", **ENDLESS)
        before = client.record(background)["choices"][0]["text"]
        own_site.process.terminate()
        *chunks, error, _ = events(response)
        assert websocket.expect("done")["abort_reason"] == "shutdown"
    assert "shutting down" in error["error"]["message"]
    assert own_site.process.wait() == 0

    client = own_site.serve(tiny_model).operator
    stopped = client.record(response.headers["X-Request-Id"])
    assert (stopped["abort_reason"], stopped["choices"][0]["text"]) == ("shutdown", text_of(chunks))
    resumed = until(lambda: (record := client.record(background))["attempts"] == 2 and record)
    until(lambda: client.record(background)["completion_tokens"] > resumed["completion_tokens"])
    assert client.record(background)["choices"][0]["text"].startswith(before)
    assert "Traceback" not in own_site.log


@pytest.mark.parametrize("victim", ["serve", "web", "engine"])
def test_when_one_process_is_killed_none_is_left_and_no_client_keeps_a_live_row(own_site, tiny_model, victim):
    client = own_site.serve(tiny_model).operator
    processes = {"serve": psutil.Process(own_site.process.pid)} | {c: own_site.child(c) for c in ("web", "engine")}
    with client.send_and_hold("/v1/completions", {"prompt": "Once", "request_id": "held"} | ENDLESS):
        request_id = client.generating("held")
        processes[victim].kill()
        until(lambda: all(map(is_gone, processes.values())))
    assert own_site.process.wait() != 0
    assert victim == "serve" or f"The {victim} process was killed by SIGKILL" in own_site.log
    assert own_site.run("abort", request_id).stdout == f"{request_id} had already ended: aborted\n"


def test_web_and_engine_run_apart_and_a_stream_outlasts_an_engines_restart(own_site, tiny_model):
    created = own_site.run("createkey", "olga", "--operator")
    assert re.fullmatch(r"[A-Za-z0-9_-]+\n", created.stdout)
    own_site.url = own_site.start("web", "--port=0", ready=r"Listening on (\S+)\n")[1][1]
    client = Client(own_site, created.stdout.strip())
    assert (client.get("/health").status_code, client.get("/health/live").status_code) == (503, 200)
    early = client.post("/v1/completions", json={"prompt": "Once"})
    assert (early.status_code, early.json()["error"]["code"], early.headers["Retry-After"]) == (
        503,
        "model_unavailable",
        "5",
    )

    engine, _ = own_site.start("engine", f"--model={tiny_model}", ready="Engine ready")
    until(lambda: client.get("/health").status_code == 200)
    with client.websocket() as websocket:
        request_id = websocket.generate(prompt="Once", model="tiny", **ENDLESS)
        websocket.expect("delta")
        engine.terminate()
        assert engine.wait() == 0
        paused = client.record(request_id)
        assert (paused["status"], client.get("/health").status_code) == ("queued", 503)
        waiting = client.background(max_tokens=1)

        own_site.start("engine", f"--model={tiny_model}", ready="Engine ready")
        assert client.ended(waiting)["status"] == "completed"
        until(lambda: client.record(request_id)["completion_tokens"] > paused["completion_tokens"])
        client.abort(request_id)
        websocket.expect("done")
    assert websocket.text(request_id) == client.record(request_id)["choices"][0]["text"]


def test_two_web_processes_and_two_models_share_a_data_folder(own_site, tiny_model):
    first = own_site.serve(tiny_model).operator
    own_site.start("engine", f"--model={tiny_model}", "--served-model-name=other", ready="Engine ready")
    own_site.url = own_site.start("web", "--port=0", ready=r"Listening on (\S+)\n")[1][1]
    second = Client(own_site, first.key)
    until(lambda: [model["id"] for model in second.get("/v1/models").json()["data"]] == ["other", "tiny"])
    assert "other, tiny" in first.post("/v1/completions", json={"prompt": "Once"}).json()["error"]["message"]

    with first.websocket() as websocket:
        request_id = websocket.generate(prompt="Once", model="other", **ENDLESS)
        websocket.expect("delta")
        until(lambda: [engine["sequences"] for engine in second.get("/api/engines/").json()["results"]] == [0, 1])
        [stopped] = second.abort(request_id)["aborted"]
        assert websocket.expect("done")["usage"]["completion_tokens"] == stopped["output_token_count"]
