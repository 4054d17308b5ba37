"""Which of a model's engines takes a request, when they have different upstreams.

Each attempt is on one engine. So an engine that has N better ones claims only what has had N attempts.
"""

import time

from django.db.models import Q

from requests_app.models import Event, Process, Request
from requests_app.models.processes import ProcessQuerySet

TRIAL_SECONDS = 10  # only a call shows that a fault has ended, so an upstream with one is tried this often


class Routing:
    def __init__(self, engine: Process) -> None:
        self._engine = engine
        self.least_attempts = 0  # that a request must have had, before this engine claims it
        self._trial_at = 0.0

    def review(self, fault: str | None) -> None:
        """Call it with each heartbeat."""
        now, rank = time.monotonic(), self._engine.upstream_rank
        is_on_trial = not fault or now >= self._trial_at
        if is_on_trial:
            self._trial_at = now + TRIAL_SECONDS
        if is_on_trial and not rank:
            self.least_attempts = 0
        else:
            better = Q(upstream_rank__lt=rank) if is_on_trial else Q()
            self.least_attempts = self._others().filter(better, error=None).count()

    def has_alternative(self, request: Request) -> bool:
        """Whether another engine could answer a request that this one has declined."""
        declined = Event.objects.filter(request=request, kind=Request.Status.QUEUED, engine__isnull=False)
        return self._others().exclude(pk__in=declined.values("engine")).exists()

    def _others(self) -> ProcessQuerySet:
        """Those that serve the model, or are just starting to."""
        engine, states = self._engine, (Process.State.READY, Process.State.LOADING)
        others = Process.objects.engines().living().filter(model=engine.model).exclude(pk=engine.pk)
        able = others.filter(state__in=states, unable_since=None, pause=None)
        return able.filter(Q(revision=engine.revision_id) | Q(revision=None))
