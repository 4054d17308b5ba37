"""Pausing and resuming. Once `pause` has returned, nothing that the pause covers is admitted or claimed."""

import os
from collections.abc import Mapping
from typing import Any

import psutil
from django.contrib.auth.models import User
from django.db import transaction

from requests_app.auth.callers import Actor
from requests_app.core import database, notices
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import gate
from requests_app.models import ApiKey, Pause, Process
from requests_app.operations import audit

Selector = Mapping[str, Any]  # {"all": True}, or one of `user`, `key` and `engine`, with a name


@transaction.atomic(savepoint=False)
def pause(selector: Selector, actor: Actor) -> bool:
    """Returns False if the pause was already in force."""
    target = _target(selector)
    gate.lock_exclusive()
    details = {"created_at": database.now(), "actor": actor.name, "note": actor.note}
    _, changed = Pause.objects.get_or_create(details, **target)
    audit.record(actor, audit.Action.PAUSE, selector, {"changed": changed})
    return changed


@transaction.atomic(savepoint=False)
def resume(selector: Selector, actor: Actor) -> bool:
    """Lifts exactly one pause, so resuming `all` leaves a user's pause in force. Returns False if there was none."""
    changed = Pause.objects.filter(**_target(selector)).delete()[0] > 0
    audit.record(actor, audit.Action.RESUME, selector, {"changed": changed})
    notices.send_on_commit(notices.ENGINES, {"type": "queued"})
    return changed


@transaction.atomic(savepoint=False)
def inherit(engine: Process, device: str) -> None:
    """Moves the pause of a dead engine with the same host, model and device to this one: a restart changes the id."""
    alike = Pause.objects.filter(engine__host=engine.host, engine__model=engine.model, engine__device__in=[device, ""])
    pauses = list(alike.select_related("engine").select_for_update(of=("self",)).order_by("pk"))
    for each in [] if any(each.engine_id == engine.pk for each in pauses) else pauses:
        if each.engine and (each.engine.pid == os.getpid() or not _is_running(each.engine)):
            Pause.objects.filter(pk=each.pk).update(engine=engine)
            return


def _is_running(engine: Process) -> bool:
    return psutil.pid_exists(engine.pid) and Process.objects.living().filter(pk=engine.pk).exists()


def _target(selector: Selector) -> dict[str, Any]:
    if not selector:
        raise ApiError("missing_field", "Send one of `all: true`, `user`, `key` and `engine`.", "all")
    (scope, name), *others = selector.items()
    if others:
        raise invalid(others[0][0], f"cannot be sent with `{scope}`")
    if scope == Pause.Scope.ALL:
        if name is not True:
            raise invalid("all", "must be true")
        return {"scope": scope}
    candidates: Any = {
        "user": User.objects.filter(username=name),
        "key": ApiKey.objects.filter(public_id=name),
        "engine": Process.objects.engines().filter(public_id=name),
    }[scope]
    if (found := candidates.first()) is None:
        raise invalid(scope, f"is {quoted(name)}, and there is no such {scope}")
    return {"scope": scope, scope: found}
