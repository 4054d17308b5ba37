"""What docs/operating/deploying.md tells operators to do, taken from the page itself."""

import re
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.services import free_port, program
from requests_app.core import database
from tests.harness.site import Client, events, unique, until

PAGE = (Path(__file__).parents[2] / "docs/operating/deploying.md").read_text()
PRODUCTION = {"REINS_HTTPS": "1", "REINS_ALLOWED_HOSTS": "localhost"}


@pytest.fixture(scope="module")
def proxied(fake_site, tmp_path_factory):
    """An operator's client that goes through nginx. Of the two web processes that nginx knows, one is down."""
    folder, port, web = tmp_path_factory.mktemp("nginx"), free_port(), fake_site.another_web(**PRODUCTION)
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=localhost"
    subprocess.run([*certify.split(), "-addext", "subjectAltName=DNS:localhost"], cwd=folder, check=True)
    documented = re.search(r"(?s)```nginx\n(.*?)```", PAGE)[1]
    local = {
        ":8001": f":{web.base_url.port}",
        "127.0.0.1:8002": f"unix:{folder}/down",
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/reins": str(folder),
    }
    documented = re.sub("|".join(map(re.escape, local)), lambda found: local[found[0]], documented)
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "conf").write_text(
        f"daemon off; pid pid; events {{}} http {{ access_log off; {temporary} {documented} }}"
    )
    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "conf", "-e", "stderr"]) as nginx:
        try:
            trust = ssl.create_default_context(cafile=folder / "certificate.pem")
            client = Client(fake_site, web.key, f"https://localhost:{port}", verify=trust)
            client.trust, client.behind = trust, web
            until(client.is_listening)
            yield client
        finally:
            nginx.terminate()
            web.process.terminate()


@pytest.mark.needs("nginx", "openssl")
@pytest.mark.slow
def test_nginx_passes_events_on_at_once_and_hides_no_disconnect(proxied, site):
    proxied.start_endless(n=8)  # This fills the engine, so an event that nginx buffered would never arrive.
    labels = [unique() for _ in range(3)]
    bodies = [{"messages": [{"role": "user", "content": "Hi"}], "request_id": label} for label in labels]
    with proxied.stream("POST", "/v1/chat/completions", json=bodies[0] | {"stream": True}) as response:
        assert next(events(response))["choices"][0]["delta"]["role"] == "assistant"
    with proxied.websocket(ssl=proxied.trust) as websocket:
        websocket.generate(**bodies[1])
    with proxied.send_raw("/v1/chat/completions", bodies[2], tls=proxied.trust):
        until(lambda: proxied.rows(label=labels[2]))
    assert [proxied.ended(proxied.rows(label=label)[0]["id"])["abort_reason"] for label in labels] == ["disconnect"] * 3


@pytest.mark.needs("nginx", "openssl")
@pytest.mark.slow
def test_behind_nginx_only_tls_and_the_allowed_hosts_are_served(proxied, site):
    with site.admin(
        base_url=proxied.base_url, verify=proxied.trust, headers={"Origin": str(proxied.base_url)}
    ) as browser:
        assert all(cookie.secure for cookie in browser.cookies.jar)
    assert "max-age" in proxied.get("/v1/models").headers["Strict-Transport-Security"]
    assert proxied.get("/v1/models", headers={"Host": "other.example"}).status_code == 400
    assert proxied.post("/v1/completions", content=b" " * 2**25).json()["error"]["code"] == "body_too_large"
    assert proxied.behind.get("/v1/models", headers={"Host": "localhost"}).status_code == 301
    assert proxied.behind.get("/health").status_code == 200


def test_check_deploy_passes(own_site):
    checked = own_site.run("check", "--deploy", "--fail-level=WARNING", **PRODUCTION)
    assert checked.returncode == 0, checked.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="systemd and abstract sockets are Linux's")
@pytest.mark.slow
def test_systemd_is_told_that_a_process_is_ready_and_that_it_is_alive(site):
    name = f"reins-{unique()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        web = site.another_web(NOTIFY_SOCKET=f"@{name}")
        assert [systemd.recv(100) for _ in range(2)] == [b"READY=1\nWATCHDOG=1"] * 2
    web.process.terminate()


@pytest.mark.both_databases
@pytest.mark.needs("pg_dump" if database.is_postgresql() else "sqlite3")
@pytest.mark.slow
def test_a_backup_taken_under_load_restores_whole(site, own_site):
    ana = site.ana
    ended, live = ana.ended(ana.background(max_tokens=20)), ana.start_endless()
    row = re.search(rf"\| {'PostgreSQL' if database.is_postgresql() else 'SQLite'} \| `(.+)` \| `(.+)` \|", PAGE)
    with ana.streaming({"prompt": "Once"}) as stream:
        for command, where in zip(row.groups(), (site, own_site), strict=True):
            subprocess.run(command, shell=True, check=True, cwd=own_site.folder, env=where.environment)

    restored = Client(own_site, ana.key, own_site.start_web(REINS_EXPIRY_SECONDS="3")[1])
    assert restored.record(ended["id"]) == ended
    assert restored.ended(stream.id)["abort_reason"] == "disconnect"
    waiting = until(lambda: (record := restored.record(live))["status"] == "queued" and record)
    assert waiting["completion_tokens"] > 0
    assert ana.record(live)["choices"][0]["text"].startswith(waiting["choices"][0]["text"])


def test_the_log_has_each_requests_id_and_no_prompt_or_key(site):
    ana, secret = site.ana, unique()
    bodies = [{"prompt": secret}, {"prompt": secret, "stream": True}, {"prompt": secret, "n": secret}]
    ids = [ana.post("/v1/completions", json=body).headers["X-Request-Id"] for body in bodies]
    ids += [ana.background(prompt=secret)]
    with ana.websocket() as websocket:
        ids += [websocket.generate(prompt=secret)]
        websocket.expect("done")
    ana.get(f"/v1/models/{ana.key}", params={"prompt": secret})
    until(lambda: all(each in site.log for each in [*ids, "404 GET /v1/models/reins_"]))
    assert secret not in site.log
    assert ana.key not in site.log
