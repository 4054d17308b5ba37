"""What a release is asked to do, so that its database holds some of everything.

`admin` is the operator. `ana` owns the requests that have ended, and `ben` those that are live when the processes are
killed. It uses only the public API and commands, so it can run on any release.
"""

import itertools

from benchmarks.services import until
from tests.end_to_end.compatibility.snapshots import ask, start_local_engine, start_upstream_engine
from tests.end_to_end.compatibility.team_scenario import TeamScenario
from tests.harness.schemas import CITY, WEATHER, digits, schema_format, tool
from tests.harness.scripted_upstream import KEY, WAIT, finish, text
from tests.harness.site import ENDLESS, HELLO, Client, events

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
LOCAL = {"model": "local"}
SHORT = LOCAL | {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
REMOTE = {"model": "remote", "messages": HELLO}
LENGTH = 300  # long enough that the engine can be killed in the middle
GREEDY = LOCAL | {"temperature": 0, "frequency_penalty": 0.3, "max_tokens": LENGTH, "ignore_eos": True}
INTERRUPTED = [
    GREEDY | {"prompt": ["Once", "Twice"], "n": 2, "stop": ["a\0\0", "e\0\0"], "logit_bias": {"70": 1}},
    GREEDY | {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "return_token_ids": True},
    GREEDY | {"messages": HELLO, "max_tokens": -1} | schema_format(digits(100)),
    GREEDY
    | {"messages": HELLO, "max_tokens": -1, "tools": [tool("count", digits(100))], "tool_choice": "required"}
    | {"parallel_tool_calls": False},
    GREEDY | {"prompt": "Once", "temperature": 1, "top_k": 40, "seed": 7},
]
QUEUED = GREEDY | {"prompt": "Later", "max_tokens": 20}


class Scenario:
    def __init__(self, site, upstream, receiver):
        self.site, self.upstream, self.receiver = site, upstream, receiver
        self.teams = None  # unless the release has teams
        self.facts = {"calls": []}
        self.repeatable = []

    def run(self):
        """Returns the facts that the upgrade test needs. All processes have been killed by then."""
        self.start()
        self.make_pruned_requests()
        self.make_ended_requests()
        self.make_responses()
        self.make_upstream_requests()
        self.change_keys_and_pause()
        if self.admin.get("/api/teams/").is_success:
            self.teams = TeamScenario(self.site, self.receiver)
            self.teams.prepare()
        with self.interrupt_requests():
            if self.teams:
                self.facts["teams"] = self.teams.record()
            self.record_replies()
            self.web.kill()
            self.web.wait()
        return self.facts

    def command(self, *arguments):
        done = self.site.run(*arguments, SUDO_USER="olga")
        assert done.returncode == 0, done.stderr

    def start(self):
        site = self.site
        self.command("migrate")
        self.command("createsuperuser", "--no-input", "--username=admin", "--email=")
        self.web, site.url = site.start_web()
        self.admin = site.operator = Client(site, site.new_key("admin"))
        self.engines = [start_local_engine(site), start_upstream_engine(site, self.upstream, KEY)]
        until(lambda: [engine["state"] for engine in site.engines()] == ["ready"] * 2)
        self.ana, self.ben = self.admin.new_key("ana", name="laptop"), self.admin.new_key("ben")
        token = self.ana.post("/api/tokens/", json={"end_user": "eve"}).json()["token"]
        self.clients = {"admin": self.admin, "ana": self.ana, "ben": self.ben, "token": Client(site, token)}
        self.clients["olga"] = site.new_user("olga", "--operator")

    def post(self, path, body, status=200, by="ana"):
        """Sends an idempotency key with the call, so that today's code can be asked for the same reply."""
        call = [by, "POST", path, body, {"Idempotency-Key": f"call-{len(self.repeatable)}"}]
        reply = ask(self.clients[by], *call[1:])
        assert reply["status"] == status, reply
        self.repeatable.append(call)
        return reply["content"]

    def make_pruned_requests(self):
        self.ana.post(COMPLETIONS, json=SHORT | {"user": "deleted"})
        self.command("prune", "--older-than=0", "--delete", "--note=policy")
        self.post(COMPLETIONS, SHORT | {"user": "blanked"})
        self.command("prune", "--older-than=0")

    def make_ended_requests(self):
        chat, odd = LOCAL | {"messages": HELLO, "max_tokens": 8}, "a\0b\ud83d é"
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        call = chat | {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
        self.post(COMPLETIONS, SHORT | {"prompt": [odd, [5, 6]], "n": 2, "request_id": odd, "user": odd})
        self.post(COMPLETIONS, SHORT | {"echo": True, "logprobs": 2, "return_token_ids": True})
        self.post(COMPLETIONS, SHORT | stream | {"logprobs": 1})
        self.post(COMPLETIONS, SHORT, by="token")
        for more in {}, stream:
            self.post(CHAT, chat | more | {"logprobs": True, "top_logprobs": 2})
            self.post(CHAT, call | more)
        for record in self.post("/api/requests/", [SHORT, chat], status=202)["results"]:
            self.ana.ended(record["id"])
        with self.ana.websocket() as socket:
            socket.expect("done", id=socket.generate(**chat, n=2))

        assert self.ana.post(COMPLETIONS, json=SHORT | {"n": 0}).status_code == 400
        assert self.ana.post(COMPLETIONS, json=SHORT | ENDLESS | {"timeout": 0.1}).status_code == 410
        with self.ana.streaming(LOCAL | {"prompt": "Hi"}) as left:
            pass
        self.ana.ended(left.id)
        self.ana.abort(self.ana.start_endless(**LOCAL))
        self.admin.abort(self.ana.start_endless(**LOCAL), note="runaway")
        self.command("abort", self.ana.start_endless(**LOCAL), "--note=from the shell")
        cut_call = call | {"prompt": None, "tools": [tool("count", digits(3000))], "max_tokens": -1}
        self.ana.grows(request_id := self.ana.background(**cut_call), by=60)
        self.ana.abort(request_id)

    def make_responses(self):
        tools = [{"type": "function", "name": "weather", "parameters": CITY}]
        short = LOCAL | {"max_output_tokens": 6, "ignore_eos": True, "temperature": 0}
        forced = {"tools": tools, "tool_choice": {"type": "function", "name": "weather"}, "metadata": {"a": "b"}}
        first = self.post(RESPONSES, LOCAL | forced | {"input": "Is it warm?", "instructions": "Be brief."})
        result = {"type": "function_call_output", "call_id": first["output"][0]["call_id"], "output": "Sunny"}
        second = self.post(RESPONSES, short | {"previous_response_id": first["id"], "input": [result]})
        self.post(RESPONSES, short | {"input": "Hi", "stream": True, "top_logprobs": 1})
        follow_up = short | {"previous_response_id": second["id"], "input": "Thanks"}
        self.facts["follow_up"] = {"body": follow_up, "reply": self.post(RESPONSES, follow_up)}

    def make_upstream_requests(self):
        call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
        script = text("<think>", "\nHm.\n</th", "ink>\n\nI will look.\n", call[:40], call[40:]) + finish(11)
        self.upstream.play(script, script, 400, [*text("One", " two sto", counted=False), WAIT])
        self.post(CHAT, REMOTE | {"tools": [WEATHER]})
        self.post(RESPONSES, {"model": "remote", "input": "Hi", "tools": [{"type": "function"} | WEATHER["function"]]})
        assert self.ana.post(CHAT, json=REMOTE).status_code == 502
        held_back = self.ana.background(model="remote", stop="stop")
        until(lambda: self.ana.record(held_back)["completion_tokens"] == 2)
        self.ana.abort(held_back)

    def change_keys_and_pause(self):
        limited = self.admin.new_key("cam", max_live_requests=9, requests_per_minute=500, tokens_per_day=10**9)
        changes = {"max_live_requests": 1, "min_priority": 3, "expires_at": "2999-01-01", "note": "too eager"}
        self.admin.patch(f"/api/keys/{limited.id}/", json=changes).raise_for_status()
        revoked, paused = self.admin.new_key("cam"), self.admin.new_key("cam")
        self.admin.delete(f"/api/keys/{revoked.id}/").raise_for_status()
        self.admin.pause(key=paused.id, note="leaked")
        self.clients |= {"limited": limited, "revoked": revoked, "paused key": paused}
        self.clients["paused user"] = self.admin.new_key("dee")
        self.command("pause", "--user=dee", "--note=unpaid")
        self.admin.get("/api/requests/export.csv").raise_for_status()

    def interrupt_requests(self):
        """Kills the engines under running requests. Returns the open connection of the one in the foreground."""
        ben = self.ben
        bodies = [{"prompt": None} | body for body in [*INTERRUPTED, QUEUED]]
        undisturbed = [ben.ended(request_id) for request_id in [ben.background(**body) for body in bodies]]

        self.upstream.play([*text("One", " two"), WAIT])
        remote = ben.background(prompt=None, max_tokens=50, **REMOTE)
        until(lambda: ben.record(remote)["completion_tokens"] == 4)

        if self.teams:
            self.teams.start_batch()
        # The engine is paused while the requests are admitted, so that they all start together.
        engine = next(engine["id"] for engine in self.site.engines() if engine["model"] == "local")
        self.admin.pause(engine=engine)
        ids = [ben.background(**body) for body in bodies[:-1]]
        response = LOCAL | {"input": "Hi", "background": True, "max_output_tokens": LENGTH, "ignore_eos": True}
        response_id = ben.post(RESPONSES, json=response).json()["id"]
        connection = ben.send_raw(COMPLETIONS, SHORT | ENDLESS | {"request_id": "foreground"})
        [foreground] = until(lambda: ben.rows(label="foreground"))
        self.admin.resume(engine=engine)
        until(lambda: sum(row["completion_tokens"] > 40 for row in ben.rows(status="running")) == len(ids) + 2)
        for process in self.engines:
            process.kill()
            process.wait()
        ids.append(ben.background(**bodies[-1]))

        self.facts["live"] = [
            {"before": ben.record(request_id), "undisturbed": whole}
            for request_id, whole in zip(ids, undisturbed, strict=True)
        ]
        others = {"remote": remote, "response": response_id, "foreground": foreground["id"]}
        self.facts |= {name: ben.record(request_id) for name, request_id in others.items()}
        assert (len(ben.rows(status="running")), len(ben.rows(status="queued"))) == (len(INTERRUPTED) + 3, 1)
        with ben.websocket() as socket:
            socket.send("attach", id=ids[1])
            self.facts["delta"] = socket.expect("delta")
        with ben.stream("GET", f"{RESPONSES}/{response_id}?stream=true") as reply:
            self.facts["response_events"] = list(itertools.islice(events(reply), 10))
        return connection

    def record_replies(self):
        """Only replies that stay the same when the live requests go on, which is why most are about `ana`."""
        calls = [*self.repeatable, ["token", "GET", "/api/requests/"], ["olga", "GET", "/api/requests/?user=ana"]]
        for row in self.ana.rows():
            calls.append(["ana", "GET", f"/api/requests/{row['id']}/"])
            if row["status"] != "rejected" and not row["blanked_at"]:
                calls.append(["ana", "ATTACH", None, {"id": row["id"]}])
            if row["endpoint"] == "responses":
                calls += [["ana", "GET", f"{RESPONSES}/{row['id']}{query}"] for query in ("", "?stream=true")]
        second_page = ask(self.ana, "GET", "/api/requests/?page_size=5")["content"]["next"]
        exports = [f"/api/requests/export.{kind}?texts=true" for kind in ("csv", "jsonl")]
        usage = "/api/usage/?group_by=day,user,key,end_user,model"
        calls += [["ana", "GET", path] for path in (second_page, *exports, f"{usage},status")]
        calls += [["admin", "GET", path] for path in (usage, "/api/usage/", "/api/audit/", "/api/pause/")]
        for by, *call in calls:
            self.facts["calls"].append({"by": by, "call": call, "reply": ask(self.clients[by], *call)})

        self.facts["metrics"] = self.admin.get("/metrics").text
        self.facts["keys"] = {name: client.key for name, client in self.clients.items()}
        with self.site.admin() as browser:
            self.facts["session"] = browser.cookies["reins_session"]
            self.facts["listed_keys"] = browser.get("/api/keys/").json()
