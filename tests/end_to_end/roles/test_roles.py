"""Tries every row of the table as every role."""

import json
import re
from collections import defaultdict
from urllib.parse import urlsplit

import httpx
import pytest
from django.urls import get_resolver, resolve
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from benchmarks import fake
from benchmarks.receiver import Receiver
from benchmarks.services import TIMEOUT, until
from requests_app.core.limits import TOKEN_SECONDS
from tests.end_to_end.roles import table
from tests.harness import batches, logins
from tests.harness.fixtures import shared_site
from tests.harness.site import FAKE_MODEL, Client, unique

SECRET = "confidential"
PLACEHOLDER = re.compile(r"\{(\w+)\}")
PAGE_ROLES = table.LOGINS | {"nobody", "operator"}  # One key is enough to show that keys open no page.


class Things:
    """What the table's placeholders stand for. Each is made when it is first named."""

    def __init__(self, world):
        self._world, self._site, self._owner, self._made = world, world.site, world.clients["owner"], {}

    def __getitem__(self, name):
        if name not in self._made or name.startswith("price"):  # The one model has one price, which rows delete.
            self._made[name] = self._pk(name.removesuffix("_pk")) if name.endswith("_pk") else getattr(self, name)()
        return self._made[name]

    def fill(self, value):
        return json.loads(PLACEHOLDER.sub(lambda found: str(self[found[1]]), json.dumps(value)))

    def _pk(self, name):
        kind, column = {
            "empty_team": ("team", "name"),
            "price": ("price", "model"),
            "delivery": ("delivery", "event_id"),
            "engine": ("process", "public_id"),
            "pause": ("pause", "note"),
            "adapter": ("adapter", "name"),
        }.get(name, (name, "public_id"))
        return self._site.query(f"SELECT max(id) FROM requests_app_{kind} WHERE {column} = '{self[name]}'")[0][0]

    def _post(self, path, client=None, **body):
        reply = (client or self._owner).post(path, json=body, headers={"X-Session-Id": "errand"})
        assert reply.is_success, reply.text
        return reply.json()

    def _private(self, public_id):
        self._world.private.add(public_id)
        return public_id

    def model(self):
        return FAKE_MODEL

    def new_name(self):
        return unique()

    def receiver(self):
        return self._world.receiver.url

    def engine(self):
        return self._site.engine()["id"]

    def live(self):
        return self._world.live

    def request(self):
        return self._private(self._post("/v1/completions", prompt=SECRET, max_tokens=1)["id"])

    def response(self):
        made = self._post("/v1/responses", input=SECRET, max_output_tokens=1, background=True)["id"]
        return self._private(self._owner.ended(made)["id"])

    def boss_response(self):
        return self._post("/v1/responses", self._world.clients["boss"], input="Hi", max_output_tokens=1)["id"]

    def conversation(self):
        return self._private(self._post("/v1/conversations", items=[{"role": "user", "content": SECRET}])["id"])

    def item(self):
        return self._owner.get(f"/v1/conversations/{self['conversation']}/items").json()["first_id"]

    def file(self):
        return self._private(batches.upload(self._owner, batches.jsonl([{"prompt": SECRET, "max_tokens": 1}])))

    def batch(self):
        fields = {"input_file_id": self["file"], "endpoint": "/v1/completions", "metadata": {"about": SECRET}}
        return self._private(self._post("/v1/batches", **fields)["id"])

    def webhook(self):
        return self._private(self._post("/api/webhooks/", url=self["receiver"], events=["request.completed"])["id"])

    def delivery(self):
        path = f"/api/webhooks/{self['webhook']}/deliveries/"
        self.request()
        return self._private(until(lambda: self._owner.get(path).json()["results"])[0]["id"])

    def spare_key(self):
        return self._private(self._post("/api/keys/", self._site.operator, user="owner", team="red")["id"])

    def pause(self):
        self._site.operator.pause(key=self.spare_key(), note=(note := unique()))
        return note

    def adapter(self):
        self._site.operator.post("/v1/load_lora_adapter", json={"lora_name": (name := unique()), "lora_path": "/none"})
        return name

    def empty_team(self):
        return self._post("/api/teams/", self._site.operator, name=unique(), admins=["boss"])["id"]

    def price(self):
        return self._post("/api/prices/", self._site.operator, model=FAKE_MODEL, input="1", output="1")["model"]


class World:
    def __init__(self, site, receiver):
        self.site, self.receiver, operator = site, receiver, site.operator
        operator.post("/api/teams/", json={"name": "red", "admins": ["boss"]}).raise_for_status()
        operator.post("/api/teams/", json={"name": "blue", "admins": ["rival"]}).raise_for_status()
        groups = dict.fromkeys(["owner", "boss", "rival"]) | {
            "clerk": "",
            "auditor": "Auditors",
            "operator": "Operators",
        }
        signed_in = logins.sessions(site, groups)
        self.clients = {f"{name} login": logins.browser(site, session) for name, session in signed_in.items()}
        for name in table.KEYS:
            self.clients[name] = operator.new_key(name, team="red" if name in ("owner", "teammate") else None)
        lasting = {"end_user": "visitor", "expires_in": TOKEN_SECONDS}  # Every test of this file uses it.
        token = self.clients["owner"].post("/api/tokens/", json=lasting).json()["token"]
        self.clients["token"] = Client(site, token)
        self.clients["nobody"] = httpx.Client(base_url=site.url, timeout=TIMEOUT, trust_env=False)
        self.live = self.clients["owner"].start_endless(prompt=SECRET, seed=fake.RESTING_SEED)
        self.private, self._sent = {self.live}, defaultdict(str)
        self.lasting = Things(self)
        for name in "request", "response", "conversation", "batch", "delivery", "spare_key":
            assert self.lasting[name] in self.private

    def attempt(self, row, roles, send):
        """Returns the roles that got through, and checks that no reply has what its role may not see."""
        shared, through = self.lasting if row.method == "GET" else Things(self), set()
        for role in sorted(roles, key=lambda role: (role in row.allowed, role)):
            things = Things(self) if role in row.allowed and row.method != "GET" else shared
            path, body = things.fill([row.path, row.body])
            is_allowed, text = send(self.clients[role], path, body)
            through |= {role} if is_allowed else set()
            assert role in table.READ_TEXTS or SECRET not in text, role
            self._sent[role] += f"{path} {body}"  # A reply, or the record of a refusal, may repeat what a role sent.
            leaked = {each for each in self.private if each in text and each not in self._sent[role]}
            assert role in table.SEE_IDS or not leaked, role
        return through


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with shared_site(tmp_path_factory.mktemp("roles"), FAKE_MODEL, **fake.variables()) as site, Receiver() as receiver:
        yield (world := World(site, receiver))
        assert site.operator.record(world.live)["status"] == "running"
        assert "Traceback" not in site.log


def judge(reply):
    assert reply.status_code < 500, reply.text
    is_sent_to_log_in = "/admin/login/" in reply.headers.get("Location", "")
    return reply.status_code not in (401, 403, 404) and not is_sent_to_log_in, reply.text


def named(row):
    return f"{row.method} {row.path}"


@pytest.mark.parametrize("row", table.API, ids=named)
def test_who_may_call_a_route(world, row):
    def send(client, path, body):
        return judge(client.request(row.method, path, json=body))

    assert world.attempt(row, table.ANYONE, send) == row.allowed


@pytest.mark.parametrize("row", table.PAGES, ids=named)
def test_who_may_use_a_page(world, row):
    def send(client, path, form):
        return judge(client.request(row.method, path, data=form))

    assert world.attempt(row, PAGE_ROLES, send) == row.allowed & (
        PAGE_ROLES if "nobody" in row.allowed else table.LOGINS
    )


@pytest.mark.parametrize("row", table.WEBSOCKETS, ids=named)
def test_who_may_use_a_websocket(world, row):
    def send(client, path, frame):
        headers = {name: client.headers[name] for name in ("Authorization", "Cookie") if name in client.headers}
        address, seen = f"ws{world.site.url.removeprefix('http')}{path}", [{}]
        try:
            with connect(address, additional_headers=headers, origin=world.site.url, proxy=None) as socket:
                if frame:
                    socket.send(json.dumps(frame))
                while not {row.method, "error"} & {seen[-1].get("type"), *seen[-1]}:
                    seen.append(json.loads(socket.recv(TIMEOUT)))
        except (ConnectionClosed, InvalidStatus):
            return False, ""
        return row.method in (seen[-1].get("type"), *seen[-1]), json.dumps(seen)

    assert world.attempt(row, table.ANYONE, send) == row.allowed


def routes(patterns, prefix=""):
    for each in patterns:
        route = prefix + str(each.pattern).removeprefix("^" if prefix else "")
        yield from routes(each.url_patterns, route) if hasattr(each, "url_patterns") else [(route, each.callback)]


def missing_from(rows):
    """Each route of the server that no row tries, with the method for a route of the API."""
    tried = {(resolve(urlsplit(PLACEHOLDER.sub("1", row.path)).path).route, row.method) for row in rows}
    missing = set()
    for route, view in routes(get_resolver().url_patterns):
        if api := getattr(view, "cls", None):
            methods = [name for name in ("GET", "POST", "PUT", "PATCH", "DELETE") if hasattr(api, name.lower())]
            missing |= {(route, method) for method in methods} - tried
        elif route not in {each for each, _ in tried}:
            missing.add((route, None))
    return missing


def test_the_table_has_every_route():
    from reins.server.asgi import WEBSOCKETS

    assert missing_from(table.API + table.PAGES) == set()
    paths = [urlsplit(row.path).path[1:] for row in table.WEBSOCKETS]
    assert [pattern for pattern in WEBSOCKETS if not any(re.match(pattern, path) for path in paths)] == []


def test_a_route_that_is_left_out_of_the_table_is_noticed():
    rows = [row for row in table.API + table.PAGES if row.method != "PATCH" and "abort-all" not in row.path]
    assert {method for _, method in missing_from(rows)} == {"PATCH", None}
