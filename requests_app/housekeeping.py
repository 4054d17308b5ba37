"""Ends or requeues the live requests that nobody is waiting for, or working on."""

import logging

from django.db import transaction
from django.db.models.functions import Now
from django.utils import timezone

from requests_app import lifecycle
from requests_app.changes import Cause
from requests_app.errors import ApiError
from requests_app.models import ModelRevision, Process, Request
from requests_app.models.processes import RESTART_TIME, ProcessQuerySet

log = logging.getLogger(__name__)


def abort_overdue() -> None:
    overdue = Request.objects.live().filter(deadline__lte=timezone.now())
    if overdue.exists():
        lifecycle.abort(overdue, Cause(Request.Reason.TIMEOUT))


def release(processes: ProcessQuerySet) -> None:
    """The processes are gone: an engine's requests go back to the queue, and a web process's have no clients."""
    for process in processes.all():
        with transaction.atomic():
            Process.objects.filter(pk=process.pk).update(stopped_at=Now(), sequences=0, kv_tokens_used=0)
            if process.kind == Process.Kind.ENGINE:
                count, fate = lifecycle.requeue(Request.objects.running_on(process)), "back in the queue"
            else:
                held = Request.objects.filter(web=process)
                count, fate = len(lifecycle.abort(held, Cause(Request.Reason.DISCONNECT))), "aborted"
        if count:
            log.info("%s has stopped; %d of its requests are %s", process, count, fate)


def fail_unservable() -> None:
    """Fail the queued requests whose model has no engine to wait for."""
    engines = Process.objects.engines()
    waited_for = Request.objects.queued().values("revision").distinct()
    for revision in ModelRevision.objects.filter(pk__in=waited_for).only("name"):
        queued = Request.objects.queued().filter(revision=revision)
        living = set(engines.living().filter(model=revision.name).values_list("revision", flat=True))
        if living and living.isdisjoint({revision.pk, None}):  # None: it is loading, perhaps these very weights
            message = f"Other weights are now served as {revision.name}, so this request cannot go on. Send it again."
            lifecycle.fail(queued, ApiError("model_unavailable", message, "model"))
        elif not engines.recent().filter(model=revision.name).exists() and queued.foreground().exists():
            lifecycle.fail(queued.foreground(), no_engine(revision.name))


def no_engine(model: str) -> ApiError:
    return ApiError("model_unavailable", f"No engine has served {model} for {RESTART_TIME.seconds} s.", "model")
