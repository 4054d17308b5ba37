"""Ends or requeues the live requests that nobody is waiting for, or working on."""

import logging
from collections.abc import Collection
from datetime import timedelta
from functools import cache, partial
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.db.models.functions import Now

from requests_app.auth import throttle
from requests_app.auth.callers import Caller
from requests_app.core import database, limits
from requests_app.core.errors import ApiError
from requests_app.lifecycle import outbox, token_rates, transitions
from requests_app.lifecycle.changes import AbortCause, EndedRequest
from requests_app.models import (
    ApiKey,
    BrowserToken,
    Delivery,
    IdempotencyKey,
    ModelRevision,
    Process,
    Reading,
    RecentTokens,
    Request,
)
from requests_app.models.processes import RESTART_TIME, ProcessQuerySet
from requests_app.models.requests import MAY_FALL_BACK, RequestQuerySet
from requests_app.reporting import counts

DELIVERIES_KEPT = timedelta(days=14)
READINGS_KEPT = timedelta(hours=25)

log = logging.getLogger(__name__)


def abort_overdue() -> None:
    if not _first_overdue().run():
        return
    overdue = Request.objects.live().filter(deadline__lte=Now())
    if aborted := _abort(overdue, Request.Reason.TIMEOUT):
        log.info("Timed out: aborted %s", " ".join(request.public_id for request in aborted))


def release(processes: ProcessQuerySet, loss: str | None = None) -> None:
    """Marks processes as stopped. It requeues an engine's requests, and aborts those of a web process's clients.

    `loss` says what became of them, as in "was killed by SIGSEGV", unless they stopped in good order.
    """
    for process in processes.all():
        with transaction.atomic():
            # The update repeats the filter, so that a process that has beaten meanwhile is left alone.
            if not processes.filter(pk=process.pk).update(stopped_at=Now(), sequences=0, kv_tokens_used=0, loss=loss):
                continue
            if process.kind == Process.Kind.ENGINE:
                if loss and not process.stopped_at:
                    outbox.publish([outbox.WebhookEvent("engine.lost", {"id": process.public_id}, None)])
                    counts.add_lost_engine(process.model)
                running, outcome = Request.objects.running_on(process), "back in the queue"
                ids = transitions.separately(
                    partial(transitions.lose, loss=loss) if loss else transitions.requeue, running
                )
            else:
                aborted = _abort(Request.objects.held_by(process), Request.Reason.DISCONNECT)
                ids, outcome = [request.public_id for request in aborted], "aborted"
        if ids:
            log.warning("%s %s; %s: %s", process, loss or "has stopped", outcome, " ".join(ids))


def release_lost() -> None:
    if not _first_lost().run():
        return
    release(Process.objects.lost(), "stopped answering")
    # A process that is marked as stopped can wake up, take a request, and die before its next beat.
    live = Request.objects.live()
    for role in ("engine", "web"):
        holders = set(live.filter(**{f"{role}__isnull": False}).values_list(role, flat=True).distinct())
        release(Process.objects.filter(pk__in=holders, stopped_at__isnull=False), "stopped answering")


def fail_unservable(models: Collection[str] | None = None) -> None:
    """Fails the queued requests whose model has no engine to wait for. Those with no output move to new weights."""
    engines, unserved = Process.objects.engines(), [pk for (pk,) in _unserved_revisions().run()]
    for revision in ModelRevision.objects.filter(pk__in=unserved).only("name") if unserved else ():
        if models is not None and revision.name not in models:
            continue
        queued = Request.objects.queued().filter(revision=revision)
        living = set(engines.living().filter(model=revision.name).values_list("revision", flat=True))
        if living and living.isdisjoint({revision.pk, None}):  # None: it is loading, perhaps these very weights
            message = f"Other weights are now served as {revision.name}, so this request cannot go on. Send it again."
            _fail(queued.filter(pieces__gt=0), ApiError("model_unavailable", message, "model"))
        if engines.recent().filter(model=revision.name).exists():
            continue
        if engines.is_removed(revision.name):
            message = f"{revision.name} has been removed from this server, so this request cannot go on."
            _fail(queued, ApiError("model_not_found", message, "model"))
        elif queued.foreground().exists():
            _fail(queued.foreground(), no_engine(revision.name))


def fail_for_failed_engine(engine: Process, cause: str) -> None:
    """Tells the clients that wait for a model why it cannot be loaded, unless another engine may serve them."""
    waiting = Request.objects.of_base(engine.model).foreground().starting_from(Request.objects.queued())
    others = Process.objects.engines().living().filter(model=engine.model).exclude(state=Process.State.FAILED)
    if waiting.exists() and not others.exclude(pk=engine.pk).exists():
        error = LoadError(engine.model, cause)
        for user, key in set(waiting.values_list("user", "key")):
            caller = Caller(User.objects.get(pk=user), ApiKey.objects.filter(pk=key).first())
            _fail(waiting.filter(user=user, key=key, by_token=False), error.as_seen_by(caller))
        _fail(waiting, error)


def fail_for_failed_restarts(engine: Process, cause: str) -> None:
    """Engines that keep failing to load would pass for one that is restarting, and its clients would wait for ever."""
    if not Process.objects.engines().recent().filter(model=engine.model, revision__isnull=False).exists():
        fail_for_failed_engine(engine, cause)


def forget_what_has_expired(most: int = 500) -> bool:
    """Returns whether there may be more."""
    now, has_more = database.now(), False
    expired: list[QuerySet[Any]] = [
        IdempotencyKey.objects.filter(used_at__lte=now - limits.IDEMPOTENCY_KEY_LIFETIME),
        BrowserToken.objects.filter(expires_at__lte=now),
        Delivery.objects.filter(created_at__lte=now - DELIVERIES_KEPT, due_at=None),
        throttle.expired(now),
        RecentTokens.objects.filter(second__lt=now.timestamp() - 2 * token_rates.SECONDS),
        Reading.objects.filter(minute__lt=(now - READINGS_KEPT).timestamp() // 60),
    ]
    for rows in expired:
        if pks := list(rows.values_list("pk", flat=True)[:most]):
            rows.filter(pk__in=pks).delete()
            has_more |= len(pks) == most
    return has_more


class LoadError(ApiError):
    """A model has failed to load. The cause may name paths on the server, so only operators are told it."""

    def __init__(self, model: str, cause: str) -> None:
        super().__init__("model_unavailable", f"{model} could not be loaded. An operator can see why.", "model")
        self._cause = cause

    def as_seen_by(self, caller: Caller) -> ApiError:
        return ApiError(self.code, self._cause, self.param) if caller.can("view_engine") else self


def no_engine(model: str) -> ApiError:
    unable = Process.objects.engines().living().filter(model=model, unable_since__isnull=False, error__isnull=False)
    cause = unable.values_list("error", flat=True).first()
    message = f"No engine has served {model} for {RESTART_TIME.seconds} s."
    return ApiError("model_unavailable", f"{message} {cause}" if cause else message, "model")


# Every process runs these all the time, and they nearly always find nothing.


@cache
def _first_overdue() -> database.CompiledQuery:
    return database.CompiledQuery(Request.objects.live().filter(deadline__lte=Now()).values_list("pk")[:1])


@cache
def _first_lost() -> database.CompiledQuery:
    """A process that has gone silent, or a stopped one that still has a request."""
    stopped = Process.objects.filter(stopped_at__isnull=False)
    found = [Process.objects.lost().values_list("pk")]
    for role in ("engine", "web"):
        held = Request.objects.live().filter(**{f"{role}__isnull": False})
        found.append(held.filter(Exists(stopped.filter(pk=OuterRef(role)))).values_list(role))  # type: ignore[arg-type]
    return database.CompiledQuery(found[0].union(*found[1:], all=True)[:1])


@cache
def _unserved_revisions() -> database.CompiledQuery:
    """The revisions for which a request waits, and which no engine is serving."""
    served = Exists(Process.objects.engines().living().filter(revision=OuterRef("pk"), unable_since=None))
    waited_for = Exists(Request.objects.queued().filter(revision=OuterRef("pk")))
    return database.CompiledQuery(ModelRevision.objects.filter(~served, waited_for).values_list("pk"))


def _abort(requests: RequestQuerySet, reason: Request.Reason) -> list[EndedRequest]:
    return transitions.separately(partial(transitions.abort, cause=AbortCause(reason)), requests)


def _fail(requests: RequestQuerySet, error: ApiError) -> None:
    """A request that has a fallback left goes to that."""
    transitions.separately(transitions.decline, requests.filter(MAY_FALL_BACK, declined_at=None))
    transitions.separately(partial(transitions.fail, error=error), requests.exclude(MAY_FALL_BACK))
