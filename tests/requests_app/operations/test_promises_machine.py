"""Seeded histories of calls, batches, aborts, erasures, prices, teams and time. The promises hold after every step."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import cycle

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from requests_app.api.batches import lines, runner
from requests_app.auth.callers import Actor, Caller
from requests_app.core import database, money
from requests_app.core.errors import ApiError
from requests_app.lifecycle import batches, files, gate, settling, transitions
from requests_app.lifecycle.changes import Refusal
from requests_app.models import ApiKey, AuditEntry, Batch, Process, Request, Team
from requests_app.operations import aborting, key_changes, teams
from requests_app.operations import batches as batch_actions
from requests_app.operations.erasure import run
from requests_app.operations.erasure.subjects import Subject
from requests_app.operations.selectors import Selector
from requests_app.reporting import usage
from tests.harness import tables

# Other people's notes, labels and names of keys are full of the short name.
END_USERS = ["1", "visitor-ada", "visitor-bob", None]
STEPS = {"call": 8, "work": 9, "start_batch": 2, "run_batches": 5, "cancel": 1, "abort": 2, "settle": 2}
STEPS |= {"erase": 3, "change_price": 1, "change_team": 1, "wait": 2}
START = datetime(2100, 1, 5, 12, tzinfo=UTC)  # Where months end must not depend on the day of the run.
LENGTH = 4  # of every output that is not cut short


class Machine:
    def __init__(self, world, monkeypatch, seed):
        self.world, self.random, self.ahead = world, random.Random(seed), START - timezone.now()
        lock, now = gate.lock_shared, database.now
        monkeypatch.setattr(gate, "lock_shared", lambda: (lock(), database.now())[1])
        monkeypatch.setattr(database, "now", lambda: now() + self.ahead)
        monkeypatch.setattr(lines, "prepare", self.prepare_line)
        monkeypatch.setattr(run, "_wipe", lambda: True)  # test_erasure.py reads the database's files.
        monkeypatch.setattr(run, "BATCH_WAIT_SECONDS", 0)
        self.root = Caller(User.objects.create(username="root", is_staff=True, is_superuser=True))
        self.kinds = cycle(["end_user", "req_ids", "end_user", "user"])
        self.claims, self.members, self.joined = [], {}, 0
        self.gone = set()  # words that have been erased, and not sent again since
        self.about = defaultdict(set)  # for each audit entry, the people and requests that it names
        self.seen, self.spent = Counter(), Counter()
        self.change_price()
        for name in ("red", "blue"):
            teams.create(name, {"budget_per_month": Decimal(20)}, self.actor())
            self.join(name, tokens_per_day=40), self.join(name)
        self.rows = tables.dump()

    def actor(self, note="see ticket 1"):
        return self.root.as_actor(note)

    def names(self, *subjects):
        self.about[AuditEntry.objects.latest("pk").pk].update(subjects)

    def join(self, team, **limits):
        self.joined += 1
        name, team = f"member-{self.joined:03}", Team.objects.get(name=team)
        key, _ = key_changes.create(name, {"name": f"{name}'s worker-1", "team": team} | limits, self.actor())
        self.names(name)
        self.members[name] = key.pk

    def caller(self):
        key = ApiKey.objects.get(pk=self.random.choice(list(self.members.values())))
        return Caller(key.user, key)

    def body(self, caller):
        end_user = self.random.choice(END_USERS)
        self.gone -= {end_user, f"secret-of-{end_user}"}
        return {"prompt": f"secret-of-{end_user} secret-of-{caller.user}", "user": end_user}

    def prepare(self, body, **fields):
        return self.world.prepare(max_tokens=LENGTH, background=True, input=body, end_user=body["user"], **fields)

    def prepare_line(self, batch, caller, line, fetched):
        """Stands in for parsing and tokenizing, which need a model."""
        place = {"batch_id": batch.pk, "custom_id": line.custom_id}
        if "erased" in (sent := json.loads(line.data)):
            return Refusal(ApiError("texts_blanked", ""), None, place | {"public_id": self.world.prepare().public_id})
        return self.prepare(sent["body"], batch=batch.pk, custom_id=line.custom_id)

    def call(self):
        caller = self.caller()
        prepared = self.prepare(body := self.body(caller), label="job-1")
        try:
            transitions.admit([prepared], caller, None)
        except ApiError as error:
            transitions.reject(caller, error, body, public_id=prepared.public_id, end_user=body["user"])

    def work(self):
        self.claims += self.world.claim() + transitions.claim_lines(self.world.engine, 3, Request.objects.all())
        for _ in range(self.random.randint(1, LENGTH)):
            counts = dict(Request.objects.live().values_list("pk", "completion_tokens"))
            self.claims = [claim for claim in self.claims if claim.request.pk in counts]
            if flush := [self.next_token(claim, counts[claim.request.pk]) for claim in self.claims]:
                refused = transitions.append(self.world.engine, flush)
                self.claims = [each.claim for each in flush if each not in refused]

    def next_token(self, claim, at):
        end = {"complete": True, "finish_reason": "stop"} if at == LENGTH - 1 else {}
        return replace(self.world.progress(claim, [f"secret-of-{claim.request.end_user}"], at, **end), new_tokens=1)

    def start_batch(self):
        caller = self.caller()
        bodies = [self.body(caller) for _ in range(4)]
        file = files.create(user=caller.user, key=caller.key, filename="part-1", is_whole=True, lines=len(bodies))
        for position, body in enumerate(bodies):
            name, data = f"{body['user']}/{position}", json.dumps({"body": body}).encode()
            files.write(file.pk, [files.Line(position, name, body["user"], data)])
        batches.create(caller, file, timedelta(days=999), endpoint="/v1/completions", metadata={"page": "1"})

    def run_batches(self):
        Process.objects.update(beat_at=timezone.now())
        for pk, user in Batch.objects.filter(finished_at=None).order_by("pk").values_list("pk", "user"):
            batch = runner.BatchRun(pk, user, self.world.web, lambda user: 1)
            while not (batch.step() or batch.is_over):
                pass
        while files.remove_some():
            pass

    def cancel(self):
        if batch := Batch.objects.filter(finished_at=None).order_by("pk").last():
            batch_actions.cancel(batch, self.actor())
            self.names(batch.user.username)

    def abort(self):
        end_user = self.random.choice(END_USERS[:-1])
        self.gone -= {end_user, f"secret-of-{end_user}"}
        aborting.abort(Selector(end_user=end_user), self.root.abort_scope(), self.actor(f"secret-of-{end_user}"))
        self.names(end_user)

    def settle(self):
        settling.settle(self.random.choice([3, 1000]))

    def change_price(self):
        prices = {name: Decimal(self.random.choice([5, 10, 15]) * 10**5) / 2 for name in ("input", "output")}
        teams.set_price("m", prices, self.actor())

    def change_team(self):
        member = self.random.choice(list(self.members))
        team = ApiKey.objects.get(pk=self.members[member]).team
        if self.random.random() < 0.5:
            teams.change(team, {"budget_per_month": Decimal(self.random.choice([10, 20, 40]))}, self.actor())
            return
        newest, staying = AuditEntry.objects.latest("pk").pk, team.memberships.values_list("user__username", flat=True)
        everyone = set(staying)
        teams.change(team, {"members": list(everyone - {member})}, self.actor())
        for entry in AuditEntry.objects.filter(pk__gt=newest):
            self.about[entry.pk].update(everyone if entry.action == "team_change" else [member])
        del self.members[member]
        self.join(team.name)

    def wait(self):
        self.ahead += timedelta(days=self.random.choice([1, 31]))

    def erase(self):
        kind = next(self.kinds)
        choices = {"end_user": END_USERS[:-1], "user": list(self.members)}
        choices["req_ids"] = list(Request.objects.order_by("pk").values_list("public_id", flat=True)) or ["none"]
        name = self.random.choice(choices[kind])
        erasure = run.Erasure(Subject(**{kind: [name] if kind == "req_ids" else name}), Actor("shell", "cli", name))
        try:
            listed = {each for change in erasure.count()["changes"].values() for each in change["ids"]}
        except run.NoSuchEndUserError:
            listed = None
        assert tables.changed_since(self.rows) == {}
        if listed is not None:
            erasure.run()
            self.seen[f"erased {kind}"] += 1
            self.check_what_changed(name, listed)
        if kind == "user":
            self.run_batches()  # as a web process would, while the erasure waited
            self.join(ApiKey.objects.get(pk=self.members.pop(name)).team.name)
        if kind != "req_ids":
            self.gone |= {f"secret-of-{name}", name} - {"1"}

    def check_what_changed(self, subject, listed):
        """Every row that an erasure has changed is its subject's, and was in the dry run."""
        after = tables.dump()
        for (model, pk), row in tables.changed_since(self.rows, after).items():
            if model == "Tally" and not row["end_user"]:
                continue  # It has gained the subject's share.
            owners, public_id = self.owners(model, pk)
            assert subject in owners, (model, row)
            assert public_id is None or public_id in listed, (model, row)

    def owners(self, model, pk):
        """Whose a row was before the erasure, and the id under which a dry run would list it."""
        row = self.rows[model, pk]
        for parent in ("Request", "Choice"):
            if (key := row.get(f"{parent.lower()}_id")) is not None:
                return self.owners(parent, key)
        if model in ("AuditEntry", "Mention"):
            about = self.about[entry := row.get("entry_id", pk)]
            senders = {each["user_id"] for each in self.all("Request") if each["end_user"] in about}
            only_sender = {self.rows["User", user]["username"] for user in senders if len(senders) == 1}
            return about | only_sender, self.rows["AuditEntry", entry]["public_id"]
        if model == "FileLine":
            return self.owners_of_line(row), self.rows["File", row["file_id"]]["public_id"]
        owners = {self.rows["User", row.get("user_id", pk)]["username"], row.get("end_user"), row.get("public_id")}
        if model == "File":  # Its size changes with its lines.
            owners.update(*(self.owners_of_line(line) for line in self.all("FileLine") if line["file_id"] == pk))
        if model == "Tally":
            owners.update(each["public_id"] for each in self.all("Request") if each["end_user"] == row["end_user"])
        return owners, row.get("public_id")

    def owners_of_line(self, line):
        files_of = {
            each["id"]: [each[f"{kind}_file_id"] for kind in ("input", "output", "error")] for each in self.all("Batch")
        }
        own = (each for each in self.all("Request") if line["file_id"] in files_of.get(each["batch_id"], ()))
        user = self.rows["User", self.rows["File", line["file_id"]]["user_id"]]["username"]
        return {user, line["end_user"], *(each["public_id"] for each in own if each["custom_id"] == line["custom_id"])}

    def all(self, model):
        return [row for (name, _), row in self.rows.items() if name == model]

    def check(self, step):
        after, requests = tables.dump(), list(Request.objects.select_related("user", "key", "team"))
        if step != "erase":
            changed = tables.changed_since(self.rows, after).items()
            assert [key for key, row in changed if key[0] == "AuditEntry" or row.get("settled")] == []
        self.rows = after
        assert tables.holding(*self.gone, rows=after) == set(), self.gone
        self.check_totals(requests)
        self.check_limits(requests)
        self.seen.update(each.abort_reason or each.status for each in requests)
        self.seen.update("carried" for each in requests if each.carried_at)
        self.seen.update(f"batch {each['status']}" for each in self.all("Batch"))

    def check_totals(self, requests):
        for last in "end_user", "status":  # These are read from different tallies.
            sums = defaultdict(Counter)
            for each in requests:
                group = each.counted_on.isoformat(), each.team.name, each.user.username, getattr(each, last)
                prompt = each.prompt_tokens if each.started_at else 0
                sums[group].update(requests=1, prompt=prompt, output=each.completion_tokens, cost=each.cost or 0)
            expected = {
                (*group, each["requests"], each["prompt"], each["output"], money.as_text(each["cost"]))
                for group, each in sums.items()
            }
            assert {tuple(row.values()) for row in usage.report(["day", "team", "user", last], {}, None)} == expected

    def check_limits(self, requests):
        """A limit may be lowered below what has been spent. Then nothing more is."""
        spent, limits = Counter(), {}
        for each in (each for each in requests if each.started_at):
            month, day = (each.team, each.counted_on.replace(day=1)), (each.key, each.counted_on)
            spent.update({month: each.cost, day: each.prompt_tokens + each.completion_tokens})
            limits |= {month: each.team.budget_per_month * 10**12, day: each.key.tokens_per_day}
        for period in spent - self.spent:
            assert limits[period] is None or spent[period] <= limits[period], period
        self.spent = spent


def play(world, monkeypatch, seed, length):
    machine = Machine(world, monkeypatch, seed)
    for step in machine.random.choices(list(STEPS), list(STEPS.values()), k=length):
        getattr(machine, step)()
        machine.check(step)
    return machine.seen


def test_a_history_with_every_kind_of_event_keeps_every_promise(world, sent_notices, monkeypatch):
    seen = play(world, monkeypatch, seed=1, length=100)
    assert set(seen) >= {
        "completed",
        "rejected",
        "requested",
        "budget",
        "carried",
        "batch completed",
        "batch cancelled",
    }
    assert set(seen) >= {"erased end_user", "erased user", "erased req_ids"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 108))
def test_other_histories_keep_every_promise(world, sent_notices, monkeypatch, seed):
    assert play(world, monkeypatch, seed, length=150)["completed"]
