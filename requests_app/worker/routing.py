"""Where a request goes when its model has several upstreams, or fallbacks.

Each attempt is on one engine. So an engine that has N better ones claims only what has had N attempts.

A request that no upstream can have billed loses its `started_at` when it is requeued. So one that is claimed with that
set may have been billed, and is never sent to a chat upstream again.
"""

import time
from datetime import timedelta

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from inference.interface.output import EngineFailure
from requests_app.core.errors import ApiError
from requests_app.lifecycle import transitions
from requests_app.models import Event, Process, Request
from requests_app.models.processes import ProcessQuerySet
from requests_app.models.requests import MAY_FALL_BACK

TRIAL_SECONDS = 10  # only a call shows that a fault has ended, so an upstream with one is tried this often
PATIENCE = timedelta(seconds=1)  # of a request with fallbacks, in the queue of a model whose upstreams all have faults


class Routing:
    def __init__(self, engine: Process) -> None:
        self._engine = engine
        self.least_attempts = 0  # that a request must have had with this model, before this engine claims it
        self._trial_at = 0.0

    def review(self, fault: str | None) -> None:
        """Call it with each heartbeat."""
        now, rank = time.monotonic(), self._engine.upstream_rank
        well = self._others().filter(error=None) if fault or rank else Process.objects.none()
        if not fault or now >= self._trial_at:
            self._trial_at = now + TRIAL_SECONDS
            self.least_attempts = well.filter(upstream_rank__lt=rank).count() if rank else 0
        else:
            self.least_attempts = well.count()
        if fault and not well.exists():
            queued = Request.objects.queued().filter(MAY_FALL_BACK, revision=self._engine.revision_id, declined_at=None)
            waiting = queued.filter(created_at__lt=Now() - PATIENCE).values_list("pk", "fallbacks")
            if movable := [pk for pk, fallbacks in waiting if _has_more_than_its_own(fallbacks or [])]:
                transitions.separately(transitions.decline, Request.objects.with_pks(movable))

    def end_attempt(self, request: Request, failure: EngineFailure) -> float:
        """Fails or requeues a request that the engine has dropped. Returns for how long to leave it to the others."""
        attempt = Request.objects.running_on(self._engine).filter(pk=request.pk, attempts=request.attempts)
        may_fall_back = _may_fall_back(request, failure)
        is_declined = failure.kind == "declined" or (failure.kind == "blameless" and may_fall_back)
        if failure.kind == "suspect":
            transitions.lose(attempt, failure.message)
        elif is_declined and self._has_alternative(request):
            transitions.put_off(attempt, failure.message, failure.is_unbilled, self._engine)
        elif may_fall_back:
            with transaction.atomic():
                transitions.put_off(attempt, failure.message, is_unbilled=True)
                transitions.decline(Request.objects.filter(pk=request.pk))
            return failure.retry_after if failure.kind == "blameless" else 0  # it comes back if no fallback takes it
        elif failure.kind == "blameless":
            transitions.put_off(attempt, failure.message, failure.is_unbilled)
        else:
            fail = transitions.fail_unbilled if failure.is_unbilled else transitions.fail
            fail(attempt, ApiError(failure.code, failure.message))
            return 0
        return failure.retry_after

    def _has_alternative(self, request: Request) -> bool:
        declined = Event.objects.filter(request=request.pk, kind=Request.Status.QUEUED, engine__isnull=False)
        return self._others().exclude(pk__in=declined.values("engine")).exists()

    def _others(self) -> ProcessQuerySet:
        """The engines that serve the model, or are just starting to."""
        engine, states = self._engine, (Process.State.READY, Process.State.LOADING)
        others = Process.objects.engines().living().filter(model=engine.model).exclude(pk=engine.pk)
        able = others.filter(state__in=states, unable_since=None, pause=None)
        return able.filter(Q(revision=engine.revision_id) | Q(revision=None))


def _may_fall_back(request: Request, failure: EngineFailure) -> bool:
    if not (request.fallbacks and failure.is_unbilled):
        return False
    if failure.kind == "blameless":
        return _has_more_than_its_own(request.fallbacks)
    # Only the model that it asked for can find its body wrong. A fallback that refuses it may just lack a feature.
    return failure.code != "invalid_value" or request.model != request.fallbacks[-1]


def _has_more_than_its_own(fallbacks: list[str]) -> bool:
    """The last is the model that the request asked for. A mere wait is no reason to go back to that one."""
    return len(fallbacks) > 1
