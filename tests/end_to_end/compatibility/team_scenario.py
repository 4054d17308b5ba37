"""The part of the scenario for releases that have teams: prices, batches, conversations, webhooks and sign-on links.

`fay` is the team's admin, and `gus` its member. Nothing here contacts the identity provider.
"""

from benchmarks.services import until
from tests.end_to_end.compatibility.snapshots import ask
from tests.harness import batches

SIGN_ON = {"REINS_OIDC_ISSUER": "https://id.example", "REINS_OIDC_CLIENT_ID": "reins", "REINS_OIDC_CLIENT_SECRET": "s"}
PRICES = [
    {"model": "local", "input": "0.15", "output": "0.6"},
    {"model": "remote", "input": "2", "output": "8", "cached_input": "0.5"},
]
LINE = {"model": "local", "prompt": "Hi", "temperature": 0, "frequency_penalty": 0.3, "ignore_eos": True}
TURN = {"model": "local", "temperature": 0, "max_output_tokens": 6, "ignore_eos": True}
RUNNING_LINES = [LINE | {"max_tokens": tokens} for tokens in (2, 1200, 1200)]
WAITING_LINES = [LINE | {"max_tokens": 20}] * 3


class TeamScenario:
    def __init__(self, site, receiver):
        self.site, self.admin, self.receiver = site, site.operator, receiver
        self.facts, self.paths = {}, ["/api/prices/"]

    def prepare(self):
        """Everything that has ended by the time the processes are killed."""
        for price in PRICES:
            self.admin.post("/api/prices/", json=price).raise_for_status()
        team = {"name": "red", "admins": ["fay"], "members": ["gus"], "budget_per_month": "50", "models": ["local"]}
        self.admin.post("/api/teams/", json=team).raise_for_status()
        self.fay, self.gus = self.admin.new_key("fay"), self.admin.new_key("gus", team="red", budget_per_month="5")
        self.poor = self.admin.new_key("gus", team="red", tokens_per_day=30)
        linked = self.site.run("link", "gus", "--subject=gus-at-work", **SIGN_ON)
        assert linked.returncode == 0, linked.stderr
        webhook = {"url": self.receiver.url, "events": ["batch.*"]}
        self.facts["webhook"] = self.gus.post("/api/webhooks/", json=webhook).json()
        self._make_conversation()
        self._make_batches()

    def _make_conversation(self):
        gus, first = self.gus, {"items": [{"role": "developer", "content": "Be brief."}], "metadata": {"a": "b"}}
        conversation = gus.post("/v1/conversations", json=first).json()["id"]
        path, turn = f"/v1/conversations/{conversation}", TURN | {"conversation": conversation}
        replies = [gus.post("/v1/responses", json=turn | {"input": text}).json() for text in ("One", "Two", "Three")]
        gus.post(f"{path}/items", json={"items": [{"role": "user", "content": "Added"}]}).raise_for_status()
        gus.delete(f"{path}/items/{replies[0]['output'][0]['id']}").raise_for_status()
        follow_ups = [turn | {"input": "Four"}, TURN | {"previous_response_id": replies[2]["id"], "input": "Four"}]
        self.facts["follow_ups"] = []
        for body in follow_ups:
            reply = gus.post("/v1/responses", json=body).json()
            gus.delete(f"/v1/responses/{reply['id']}").raise_for_status()  # which takes it out of the conversation
            self.facts["follow_ups"].append({"body": body, "reply": reply})
        self.paths += [path, f"{path}/items", *(f"/api/requests/{reply['id']}/" for reply in replies)]

    def _make_batches(self):
        ended, *_ = batches.results(self.gus, batches.start(self.gus, [RUNNING_LINES[0], LINE | {"n": 0}]))
        until(lambda: self.receiver.heard())
        files = [f"/v1/files/{ended[f'{kind}_file_id']}" for kind in ("input", "output", "error")]
        self.paths += [f"/v1/batches/{ended['id']}", *files]
        self.facts["files"] = {path: self.gus.get(f"{path}/content").text for path in files}
        self.facts["undisturbed"] = batches.results(self.gus, batches.start(self.gus, RUNNING_LINES))[1]
        self.facts["waiting"] = batches.start(self.poor, WAITING_LINES)
        until(lambda: sum(row["attempts"] for row in self.poor.rows(batch=self.facts["waiting"], status="queued")) > 1)

    def start_batch(self):
        """Leaves one line with its result, and two running."""
        batch = self.facts["running"] = batches.start(self.gus, RUNNING_LINES)
        until(lambda: batches.state(self.gus, batch)["request_counts"]["completed"])

    def record(self):
        """Call it once the engines have been killed."""
        assert len(self.gus.rows(batch=self.facts["running"], status="running")) == 2
        calls = [["gus", "GET", path] for path in self.paths] + [["fay", "GET", "/api/usage/?group_by=team,user,key"]]
        clients = {"fay": self.fay, "gus": self.gus, "poor": self.poor}
        return self.facts | {
            "calls": [{"by": by, "call": call, "reply": ask(clients[by], *call)} for by, *call in calls],
            "keys": {name: client.key for name, client in clients.items()},
            "poor_key": self.poor.id,
            "team": self.fay.get("/api/teams/red/").json(),
        }
