"""REINS_LOCAL_USER: a program on this machine needs no key, and nothing else can pass for one."""

import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from django.contrib.auth.models import User

from benchmarks.services import free_port, program
from requests_app.auth import local
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from tests.harness.site import ENDLESS, FAKE_MODEL, HELLO, open_socket, unique, until

CHAT = {"messages": HELLO, "max_tokens": 2}
OLD_FIREFOX = "Mozilla/5.0 (X11; Linux x86_64; rv:60.0) Gecko/20100101 Firefox/60.0"
NOT_LOCAL = [
    {"Origin": "https://app.example"},  # which CORS allows
    {"Origin": "null"},
    {"Origin": "http://localhost:3000"},
    {"Referer": "https://other.example/"},
    {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "cors"},
    {"Sec-Fetch-Mode": "no-cors"},
    {"Cookie": "reins_session=expired"},
    {"User-Agent": OLD_FIREFOX, "Content-Type": "text/plain"},
    {"X-Forwarded-For": "127.0.0.1"},
    {"X-Forwarded-Proto": "http"},
    {"X-Real-IP": ""},
    {"Forwarded": "for=127.0.0.1"},
    {"Via": "1.1 proxy"},
    {"Authorization": "Bearer wrong"},
    {"Authorization": "Basic eDp5"},
    {"X-Api-Key": "wrong"},
]


def scope(peer="127.0.0.1", host="localhost:8000"):
    return {
        "client": None if peer is None else (peer, 5000),
        "server": ("127.0.0.1", 8000),
        "headers": [(b"host", host.encode())],
    }


def test_only_loopback_with_its_own_name_and_port_is_local(settings):
    assert not local.is_local(scope())
    settings.REINS_LOCAL_USER = "lee"
    assert all(local.is_local(scope("::1", host)) for host in ("LocalHost:8000", "127.0.0.1:8000", "[::1]:8000"))
    for peer in ("10.0.0.7", "127.0.0.6", "::ffff:10.0.0.7", "", None):  # The last two are a Unix socket's.
        assert not local.is_local(scope(peer))
        assert local.explain(scope(peer, "other.example")) == ""
    for host in ("other.example:8000", "localhost.other.example:8000", "0.0.0.0:8000", "localhost", "localhost:80", ""):
        assert not local.is_local(scope(host=host))
        assert "its Host" in local.explain(scope(host=host))


@pytest.mark.parametrize(("name", "value"), [("REINS_HTTPS", True), ("REINS_TRUSTED_PROXIES", ["127.0.0.0/8"])])
def test_nothing_is_local_where_a_proxy_is_declared(settings, name, value):
    settings.REINS_LOCAL_USER = "lee"
    setattr(settings, name, value)
    assert not local.is_local(scope())
    assert name in local.explain(scope())


def test_a_disabled_local_user_is_refused(db, settings):
    settings.REINS_LOCAL_USER = "lee"
    user = User.objects.create(username="lee")
    assert Caller.local().user == user
    User.objects.update(is_active=False)
    with pytest.raises(ApiError, match="disabled"):
        Caller.local()


def test_a_call_with_no_key_is_the_local_users_who_has_only_their_own_rights(site, keyless):
    reply = keyless.post("/v1/chat/completions", json=CHAT, headers={"Sec-Fetch-Mode": "cors"})  # as Node sends it
    record = site.operator.record(reply.json()["id"])
    assert (record["user"], record["key"], record["status"]) == ("lee", None, "completed")
    assert keyless.get(f"/api/requests/{site.ana.background(max_tokens=1)}/").status_code == 404
    assert keyless.post("/api/pause/", json={"all": True}).status_code == 403
    assert keyless.post("/api/tokens/", json={"end_user": "x"}).status_code == 403
    assert "/admin/login/" in keyless.get("/admin/").headers["Location"]
    assert httpx.get(f"{site.url}/v1/models", trust_env=False).status_code == 401  # a process without the setting

    request = keyless.start_endless()
    keyless.abort(request)
    assert keyless.record(request)["abort_via"] == "api"
    site.operator.pause(user="lee")
    assert keyless.post("/v1/chat/completions", json=CHAT).json()["error"]["code"] == "paused"


def test_a_key_still_counts_as_its_own_user(site, keyless):
    reply = keyless.post("/v1/chat/completions", json=CHAT, headers={"Authorization": f"Bearer {site.ana.key}"})
    assert site.operator.record(reply.json()["id"])["user"] == "ana"


def test_no_page_or_proxy_passes_as_local(site, keyless):
    rebound = {"Host": f"other.example:{keyless.base_url.port}"}
    for headers in [*NOT_LOCAL, rebound]:
        assert keyless.post("/v1/chat/completions", json=CHAT, headers=headers).status_code == 401, headers
        assert keyless.get("/api/requests/", headers=headers).status_code == 401, headers
    assert "browsers add" in keyless.get("/v1/models", headers=NOT_LOCAL[0]).json()["error"]["message"]


def test_a_websocket_is_local_by_the_same_rule(site, keyless):
    with open_socket(url := str(keyless.base_url)) as websocket:
        assert keyless.record(websocket.generate(prompt="Once", **ENDLESS))["user"] == "lee"
    for headers in ({"Origin": url}, {"Origin": "https://other.example"}, {"X-Forwarded-For": "10.0.0.7"}):
        with open_socket(url, additional_headers=headers) as websocket:
            websocket.expect_refusal()


def test_the_local_user_can_upload_and_run_a_batch(site, keyless):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT | {"model": FAKE_MODEL}}
    content = json.dumps(line) + " " * 2**20  # The server must know a large upload's owner before it reads it.
    file = keyless.post("/v1/files", data={"purpose": "batch"}, files={"file": ("a.jsonl", content)}).json()
    body = {"input_file_id": file["id"], "endpoint": line["url"], "completion_window": "24h"}
    path = f"/v1/batches/{keyless.post('/v1/batches', json=body).json()['id']}"
    until(lambda: keyless.get(path).json()["request_counts"]["completed"] == 1)


def test_a_webhook_that_leads_back_to_reins_is_not_local(site, keyless):
    hook = {"url": f"{keyless.base_url}/api/requests/", "events": ["request.completed"]}
    client = site.operator.new_key(unique())
    path = f"/api/webhooks/{client.post('/api/webhooks/', json=hook).json()['id']}/"
    client.background(max_tokens=1)
    [delivery] = until(
        lambda: [each for each in client.get(f"{path}deliveries/").json()["results"] if each["attempts"]]
    )
    client.delete(path)
    assert "401" in delivery["outcome"]


@contextmanager
def nginx(folder, servers):
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "conf").write_text(f"daemon off; pid pid; events {{}} http {{ access_log off; {temporary} {servers} }}")
    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "conf", "-e", "stderr"]) as process:
        try:
            until((folder / "pid").exists)
            yield
        finally:
            process.terminate()


@pytest.mark.needs("nginx")
def test_a_client_of_nginx_is_not_local_even_if_it_names_loopback_as_its_host(site, keyless, tmp_path):
    behind = f"127.0.0.1:{keyless.base_url.port}"
    page = (Path(__file__).parents[3] / "docs/operating/deploying.md").read_text()
    locations = [
        re.search(r"(?s)location / \{(.*?)\}", page)[1].replace("$reins_connection", "upgrade"),
        "proxy_pass http://reins; proxy_http_version 1.0; proxy_set_header Host $http_host;",
        "proxy_pass http://reins; proxy_http_version 1.1; proxy_set_header Host $host;",
    ]
    ports = [free_port() for _ in locations]
    servers = "".join(
        f"server {{ listen 127.0.0.1:{port}; listen unix:{port}.sock; location / {{ {location} }} }}"
        for port, location in zip(ports, locations, strict=True)
    )
    with nginx(tmp_path, f"upstream reins {{ server {behind}; }} {servers}".replace("unix:", f"unix:{tmp_path}/")):
        for port in ports:
            for socket in (None, f"{tmp_path}/{port}.sock"):
                with httpx.Client(transport=httpx.HTTPTransport(uds=socket), headers={"Host": behind}) as client:
                    assert client.get(url := f"http://127.0.0.1:{port}/v1/models").status_code == 401
                    assert client.get(url, headers={"X-Api-Key": site.ana.key}).status_code == 200
        with open_socket(f"http://127.0.0.1:{ports[0]}") as websocket:
            websocket.expect_refusal()


def test_a_name_that_no_user_can_have_stops_the_start(site):
    stopped = site.run("web", "--port=0", REINS_LOCAL_USER="two words")
    assert stopped.returncode and "REINS_LOCAL_USER" in stopped.stderr and "Traceback" not in stopped.stderr
