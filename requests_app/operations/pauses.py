"""Pausing and resuming. Once `pause` has returned, nothing that the pause covers is admitted or claimed."""

import os
from collections.abc import Mapping
from typing import Any

import psutil
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q

from requests_app.auth.callers import Actor
from requests_app.core import database, notices
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import gate
from requests_app.models import ApiKey, Pause, Process
from requests_app.operations import audit

Selector = Mapping[str, Any]  # {"all": True}, or one of `user`, `key` and `engine`, with a name


@transaction.atomic(savepoint=False)
def pause(selector: Selector, actor: Actor) -> bool:
    """Returns False if the pause was already in force. A new note then replaces the old one."""
    target = _target(selector)
    if (engine := target.get("engine")) and not Process.objects.living().filter(pk=engine.pk).exists():
        raise invalid("engine", f"is {quoted(engine.public_id)}, which is not running, so it cannot be paused")
    gate.lock_exclusive()
    details = {"author": actor.user, "actor": "" if actor.user else actor.name, "note": actor.note}
    found, changed = Pause.objects.get_or_create(details | {"created_at": database.now()}, **target)
    result = {"changed": changed}
    if actor.note and actor.note != found.note:
        Pause.objects.filter(pk=found.pk).update(**details)
        result["note_changed"] = True
    audit.record(actor, audit.Action.PAUSE, selector, result)
    return changed


@transaction.atomic(savepoint=False)
def resume(selector: Selector, actor: Actor) -> bool:
    """Lifts exactly one pause, so resuming `all` leaves a user's pause in force. Returns False if there was none."""
    changed = Pause.objects.filter(**_target(selector)).delete()[0] > 0
    audit.record(actor, audit.Action.RESUME, selector, {"changed": changed})
    notices.send_on_commit(notices.ENGINES, {"type": "queued"})
    return changed


def still_affecting(selector: Selector) -> list[Pause]:
    """The pauses in force that refuse some or all of the calls that the selector covers."""
    target, refusing = _target(selector), Pause.in_force().exclude(scope=Pause.Scope.ENGINE)
    if user := target.get("user"):
        refusing = refusing.filter(Q(scope=Pause.Scope.ALL) | Q(user=user) | Q(key__user=user))
    elif key := target.get("key"):
        refusing = refusing.filter(Q(scope=Pause.Scope.ALL) | Q(user=key.user_id) | Q(key=key))
    elif "engine" in target:
        refusing = refusing.filter(scope=Pause.Scope.ALL)
    return list(refusing)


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
