import itertools
from collections import defaultdict
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.utils import timezone

from inference.interface.fairness import Capacity
from inference.interface.output import EngineOutput
from inference.interface.params import SamplingParams
from requests_app.auth.callers import Caller
from requests_app.core import notices
from requests_app.core.writer import writer
from requests_app.lifecycle import bodies, counting, outputs, transitions
from requests_app.lifecycle.changes import Lease, PreparedRequest, Progress
from requests_app.lifecycle.queue import Eligible
from requests_app.models import ModelRevision, Process
from requests_app.reporting import events


def events_of(request):
    return events.read([request.pk])[request.pk]


def with_texts(request):
    return [(choice, delta.text) for choice, delta in outputs.read_choices(request)]


def work_of(claim):
    """The EngineRequest that a worker reads for the claim."""
    reading = bodies.read(claim)
    while True:
        try:
            next(reading)
        except StopIteration as end:
            return end.value


class World:
    """A user, a model and its processes, with short ways to move requests through their lifecycle."""

    def __init__(self):
        self._numbers = itertools.count()
        self.caller = Caller(User.objects.create(username="ana"))
        self.revision = self.add_revision("weights")
        self.web = self.add_process("web")
        self.engine = self.add_process("engine", model="m", revision=self.revision)

    def add_revision(self, fingerprint):
        return ModelRevision.objects.create(name="m", fingerprint=fingerprint, published_at=timezone.now())

    def add_process(self, kind, **fields):
        fields = {"context": 2**31, "features": 0} | fields if "revision" in fields else fields
        return Process.objects.create(
            public_id=f"{kind}-{next(self._numbers)}", kind=kind, state="ready", pid=1, **fields
        )

    def prepare(self, n=1, max_tokens=None, **fields):
        defaults = {
            "public_id": f"cmpl-{next(self._numbers)}",
            "endpoint": "completions",
            "transport": "http",
            "background": False,
            "label": None,
            "end_user": None,
            "model": "m",
            "revision_id": self.revision.pk,
            "priority": 0,
            "timeout": None,
            "input": {},
            "params": SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=True),
            "prompts": [[5, 6, 7]],
        }
        return PreparedRequest(**defaults | fields)

    def admit(self, **fields):
        lease = None if fields.get("background") else Lease(self.web, "token")
        return transitions.admit([self.prepare(**fields)], self.caller, lease)[0]

    def claim(self, engine=None, sequences=99):
        return transitions.claim(Eligible(engine or self.engine), Capacity(sequences, 999, 999, idle=False)).claims

    def start(self, **fields):
        self.admit(**fields)
        return self.claim()[0]

    def progress(self, claim, texts, first=0, index=0, total=None, complete=False, clears_failures=False, **fields):
        """One token for each of `texts`. `total` is the request's count with them, if it has other choices."""
        end = first + len(texts)
        tokens, marks = list(range(first, end)), fields.pop("marks", [None] * len(texts))
        output = EngineOutput(claim.key, index, first, tokens, list(texts), marks, end, **fields)
        return Progress(claim, [output], total or end, total or end, 0, complete, clears_failures)

    def append(self, claim, texts, **details):
        return transitions.append(self.engine, [self.progress(claim, texts, **details)])


@pytest.fixture
def world(transactional_db):
    counting.last_counts.clear()
    yield World()
    # pytest-django blocks the database between tests. A write that met the block as it committed would leave the
    # writer's connection outside autocommit, and its commit hooks would never run again.
    for urgent in (True, False):
        writer.submit(lambda: None, urgent=urgent).result()
    if connection.vendor == "sqlite":
        empty_the_trail()


def empty_the_trail():
    """Django empties SQLite's tables with DELETE, which the trail's trigger refuses. Later tests need that trigger."""
    with connection.constraint_checks_disabled(), connection.cursor() as cursor:
        [(trigger,)] = cursor.execute("SELECT sql FROM sqlite_master WHERE name = 'audit_refuses_delete'").fetchall()
        for statement in "DROP TRIGGER audit_refuses_delete", "DELETE FROM requests_app_auditentry", trigger:
            cursor.execute(statement)


@pytest.fixture
def sent_notices(monkeypatch):
    """The notices sent, which nobody receives."""
    sent = SimpleNamespace(engines=[], subscribers=[], watches=[], by_group=defaultdict(list))

    def send(group, notice):
        sent.by_group[group].append(notice)
        if notice["type"] == "watch":
            sent.watches.append(notice)
        else:
            (sent.engines if group == notices.ENGINES else sent.subscribers).append(notice)

    monkeypatch.setattr(notices, "send", send)
    return sent
