"""Real `reins` processes, and clients for them over real sockets."""

import json
import os
import re
import socket
import sqlite3
import ssl
import uuid
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import psycopg
import pytest
from django.conf import settings
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from benchmarks import fake
from benchmarks.deployment import Deployment
from benchmarks.models import SMOL
from benchmarks.services import TIMEOUT, until
from inference.interface.options import DEFAULT_MODEL
from tests.harness import databases, warm_starts

FAKE_MODEL = "tests/fake-model"
PASSWORD = "a password for tests"
ENDLESS = {"max_tokens": -1, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Tell me about the sea."}]
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Otherwise each client would parse the world's root certificates.


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def events(response):
    """Yields each event of a stream as JSON data, and the final one as the string "[DONE]"."""
    for line in response.iter_lines():
        has_names = response.url.path.startswith(("/v1/responses", "/v1/messages"))
        if line not in ("", ": waiting") and not (has_names and line.startswith(("event: ", ": "))):
            assert line.startswith("data: "), line
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])


def post_events(client, path, body):
    with client.stream("POST", path, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        return list(events(response))


def text_of(chunks, index=0):
    choices = [c for chunk in chunks if chunk != "[DONE]" for c in chunk.get("choices", ()) if c["index"] == index]
    return "".join(choice["delta"].get("content", "") if "delta" in choice else choice["text"] for choice in choices)


def _toml(value):
    return json.dumps(value, separators=(", ", " = "))


def calls_in(chunks):
    choices = [choice for chunk in chunks if chunk != "[DONE]" for choice in chunk.get("choices", ())]
    return [call for choice in choices for call in choice["delta"].get("tool_calls", ())]


class Site(Deployment):
    """A Reins installation. It gets a new database of the kind that the tests run on, unless `variables` name one.

    Its processes are forks of a warm parent, and `serve` finds its database migrated, unless `cold` is set.
    """

    def __init__(self, folder, cold=False, **variables):
        defaults = {"DJANGO_SUPERUSER_PASSWORD": PASSWORD, "REINS_DRAIN_SECONDS": "0"}
        if "DATABASE_URL" in os.environ:
            defaults |= {"DATABASE_URL": settings.POSTGRES.new_database(), "REDIS_URL": os.environ["REDIS_URL"]}
        super().__init__(folder, **defaults | variables)
        self.url, self.cold = None, cold
        self._sessions = {}

    def _launch(self, arguments, environment, output, errors):
        if self.cold or not warm_starts.suit(environment):
            return super()._launch(arguments, environment, output, errors)
        if arguments[0] in ("serve", "migrate", "createkey"):
            databases.fill_if_empty(self.environment)
        return warm_starts.fork(arguments, environment, output, errors)

    def serve(self, model, *flags):
        """None is the default model."""
        return self._serve(*(("--model", model) if model else ()), *flags)

    def serve_config(self, *models):
        return self._serve(f"--config={self.write_config(*models)}")

    def write_config(self, *models):
        """Each model is the keys of one entry."""
        entries = ("".join(f"{name} = {_toml(value)}\n" for name, value in model.items()) for model in models)
        (path := self.folder / "models.toml").write_text("".join(f"[[models]]\n{entry}" for entry in entries))
        return path

    def _serve(self, *flags):
        flags = flags if self.cold else ("--web-processes=1", *flags)  # the default would depend on the machine
        self.process, found = self.start("serve", "--port", "0", *flags, ready=r"curl (http://[^/]+)")
        self.url = found[1]
        self.operator = Client(self, re.search("KEY=(.+)", (self.folder / "data/credentials.env").read_text())[1])
        return self

    def serve_fake(self, *flags):
        self.environment |= fake.variables()
        return self.serve(FAKE_MODEL, *flags)

    def child(self, command):
        """Returns the `web` or the `engine` process that `reins serve` has started."""
        return self.children(command)[0]

    def children(self, command):
        living = [each for each in psutil.Process(self.process.pid).children() if not is_gone(each)]
        return [each for each in living if command in " ".join(each.cmdline()).split()]  # a fork's is one string

    def new_user(self, name, *flags):
        return Client(self, self.new_key(name, *flags))

    def another_web(self, **variables):
        """Starts another web process, and returns an operator's client for it, with the process in `process`."""
        process, url = self.start_web(**variables)
        client = Client(self, self.operator.key, url)
        client.process = process
        return client

    def engines(self):
        return self.operator.get("/api/engines/").json()["results"]

    def states(self):
        return self.operator.get("/health").json()["models"]

    def query(self, statement):
        """Reads the database directly."""
        if url := self.environment.get("DATABASE_URL"):
            with psycopg.connect(url) as direct:
                return direct.execute(statement).fetchall()
        with closing(sqlite3.connect(self.folder / "data/reins.sqlite3")) as direct:
            return direct.execute(statement).fetchall()

    def engine(self):
        [engine] = self.engines()
        return engine

    def wait_until_idle(self):
        until(lambda: not self.operator.rows(status="queued") and not self.operator.rows(status="running"))
        until(lambda: {(e["state"], e["sequences"], e["kv_tokens_used"]) for e in self.engines()} == {("ready", 0, 0)})

    def can_write(self):
        """Returns False if some process holds SQLite's write lock."""
        if "DATABASE_URL" in self.environment:
            return True
        with closing(sqlite3.connect(self.folder / "data/reins.sqlite3", timeout=0.5)) as direct:
            try:
                return bool(direct.execute("BEGIN IMMEDIATE"))
            except sqlite3.OperationalError:
                return False

    @contextmanager
    def admin(self, name="admin", password=PASSWORD, **options):
        """Signs in to the admin, and yields an HTTP client that has the session."""
        login = name, password, str(options.get("base_url", self.url))
        options = {"base_url": self.url, "timeout": TIMEOUT, "follow_redirects": True, "trust_env": False} | options
        with Browser(**{"verify": NO_TLS} | options, cookies=self._sessions.get(login)) as browser:
            if login not in self._sessions:  # Checking a password takes half a second, so the session is reused.
                browser.get("/admin/login/")
                assert "Log out" in browser.submit("/admin/login/?next=/admin/", username=name, password=password).text
                self._sessions[login] = browser.cookies
            yield browser


class Browser(httpx.Client):
    def submit(self, path, **form):
        return self.post(path, data=form | {"csrfmiddlewaretoken": self.cookies["reins_csrftoken"]})


class Client(httpx.Client):
    def __init__(self, site, key, url=None, **options):
        headers = {"Authorization": f"Bearer {key}"}
        options.setdefault("verify", NO_TLS)
        super().__init__(base_url=url or site.url, headers=headers, timeout=TIMEOUT, trust_env=False, **options)
        self.site, self.key = site, key

    def openai(self):
        import openai  # not at the top, because it is slow to import and every test run loads this file

        return openai.OpenAI(base_url=f"{self.base_url}/v1", api_key=self.key)

    def ollama(self):
        import ollama

        return ollama.Client(str(self.base_url), headers=dict(self.headers), verify=NO_TLS, trust_env=False)

    def rows(self, **filters):
        return self.get("/api/requests/", params=filters).json()["results"]

    def usage(self, **query):
        return self.get("/api/usage/", params=query).json()["results"]

    def audit(self):
        return self.get("/api/audit/").json()["results"]

    def pause(self, **selector):
        return self.post("/api/pause/", json=selector).json()["results"]

    def resume(self, **selector):
        return self.post("/api/resume/", json=selector).json()["results"]

    def new_key(self, user, **terms):
        """Makes a key, and returns a client that uses it. The client's `id` is the key's id."""
        made = self.post("/api/keys/", json={"user": user} | terms).json()
        client = Client(self.site, made["key"])
        client.id = made["id"]
        return client

    def record(self, request_id):
        return self.get(f"/api/requests/{request_id}/").json()

    def background(self, **body):
        reply = self.post("/api/requests/", json={"prompt": "Once upon a time"} | body)
        assert reply.status_code == 202, reply.text
        return reply.json()["id"]

    def generating(self, label):
        """Waits until the request with this label has tokens, and returns its id."""
        return until(lambda: [row for row in self.rows(label=label) if row["completion_tokens"]])[0]["id"]

    def start_endless(self, **body):
        request_id = self.background(**ENDLESS | body)
        until(lambda: self.record(request_id)["completion_tokens"])
        return request_id

    def grows(self, request_id, attempts=1, by=1):
        """Waits until the request has been claimed `attempts` times, and has then produced `by` more tokens."""
        before = until(lambda: (record := self.record(request_id))["attempts"] >= attempts and record)
        until(lambda: self.record(request_id)["completion_tokens"] >= before["completion_tokens"] + by)

    @contextmanager
    def streaming(self, body, headers=None):
        """Opens a completion stream, which is endless unless the body gives its own `max_tokens`."""
        body = ENDLESS | body | {"stream": True}
        with self.stream("POST", "/v1/completions", json=body, headers=headers) as response:
            assert response.status_code == 200, response.read()
            yield SimpleNamespace(id=response.headers["X-Request-Id"], response=response, events=events(response))

    def answers(self, path):
        """Returns the status of a GET, or None if no answer comes within a second."""
        try:
            return self.get(path, timeout=1).status_code
        except httpx.TimeoutException:
            return None

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.base_url.host, self.base_url.port)) == 0

    def ended(self, request_id):
        return until(lambda: (record := self.record(request_id))["finished_at"] and record)

    def abort(self, *names, **body):
        reply = self.post("/v1/abort_requests", json=({"req_ids": names} if names else {}) | body)
        assert reply.status_code == 200, reply.text
        return reply.json()["result"]

    def send_raw(self, path, body, tls=None):
        """Sends a call on a bare socket, which the test can close at any moment."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.key}\r\n"
        connection = socket.create_connection((self.base_url.host, self.base_url.port))
        connection = tls.wrap_socket(connection, server_hostname="localhost") if tls else connection
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def websocket(self, **options):
        return open_socket(str(self.base_url), additional_headers={"Authorization": f"Bearer {self.key}"}, **options)


class Socket:
    def __init__(self, connection):
        self.connection = connection
        self.seen = []

    def send(self, type, **fields):
        self.connection.send(json.dumps({"type": type, **fields}))

    def expect(self, type, **fields):
        """Returns the first frame of this type with these fields, and waits for it if it has not come yet."""
        wanted = ({"type": type} | fields).items()
        while not (found := [frame for frame in self.seen if wanted <= frame.items()]):
            self.seen.append(json.loads(self.connection.recv(TIMEOUT)))
        return found[0]

    def expect_refusal(self):
        assert self.expect("error")["error"]["code"] == "invalid_api_key"
        with pytest.raises(ConnectionClosed) as closed:
            self.expect("never")
        assert closed.value.rcvd.code == 4401

    def generate(self, **body):
        ref = unique()
        self.send("generate", ref=ref, **body)
        return self.expect("accepted", ref=ref)["id"]

    def deltas(self, request_id, index=0):
        return [f for f in self.seen if (f["type"], f["id"], f.get("index")) == ("delta", request_id, index)]

    def text(self, request_id, index=0):
        return "".join(frame["text"] for frame in self.deltas(request_id, index))


@contextmanager
def open_socket(url, **options):
    with connect(f"{url.replace('http', 'ws', 1)}/ws/v1/generate", proxy=None, max_queue=None, **options) as connection:
        yield Socket(connection)


def unique():
    return uuid.uuid4().hex


def examples(language):
    """Returns the code blocks of docs/guides/serve.md, changed to use the tests' model."""
    page = (Path(__file__).parents[2] / "docs/guides/serve.md").read_text().replace(DEFAULT_MODEL, SMOL)
    found = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
    assert found
    return found
