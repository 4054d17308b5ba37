"""Pausing a model, putting it to sleep, and replacing its weights.

These only store what is wanted. `worker/controller.py` has the engines' part, and `lifecycle/controls.py` the rest.
"""

import secrets
from typing import Literal

from django.db import transaction
from django.db.models import Max

from inference.interface.control import OWN_VERSION
from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError
from requests_app.lifecycle import controls, gate
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Batch, ModelControl, Request, WeightVersion
from requests_app.operations import aborting, audit

Mode = Literal["abort", "wait", "keep"]  # what becomes of the live requests


@transaction.atomic(savepoint=False)
def pause(model: str, mode: Mode, keeps_cache: bool, actor: Actor) -> ModelControl:
    gate.lock_exclusive()
    with controls.changing(model) as control:
        control.keeps_cache = keeps_cache
        _stop(control, mode, actor, audit.Action.MODEL_PAUSE, clear_cache=not keeps_cache)
        control.is_paused = True
    return control


@transaction.atomic(savepoint=False)
def sleep(model: str, mode: Mode, level: int, actor: Actor) -> ModelControl:
    gate.lock_exclusive()
    with controls.changing(model) as control:
        control.keeps_cache = level == 0 and (control.keeps_cache or not control.is_paused)
        _stop(control, mode, actor, audit.Action.MODEL_SLEEP, level=level)
        control.sleep_level = level
    return control


def resume(model: str, actor: Actor) -> ModelControl:
    with controls.changing(model) as control:
        audit.record(actor, audit.Action.MODEL_RESUME, {"model": model}, {"changed": control.is_paused})
        control.is_paused = False
        _go_on(control)
    return control


def wake(model: str, actor: Actor) -> ModelControl:
    with controls.changing(model) as control:
        audit.record(actor, audit.Action.MODEL_WAKE, {"model": model}, {"changed": control.sleep_level is not None})
        control.sleep_level = None
        _go_on(control)
    return control


def reset_cache(model: str, actor: Actor) -> ModelControl:
    with controls.changing(model) as control:
        audit.record(actor, audit.Action.CACHE_RESET, {"model": model}, {})
        control.cache_resets += 1
    return control


def update_weights(
    model: str, revision: int, path: str, name: str, keeps_cache: bool | None, actor: Actor
) -> WeightVersion:
    """The row is loading. An empty `name` becomes a number, and `keeps_cache` by default follows the pause in force."""
    with controls.changing(model) as control:
        own = WeightVersion.objects.filter(model=model)
        own.refuse_overdue()
        if other := own.filter(ended_at=None).loading().first():
            raise ApiError("conflict", f"{model} is still loading the version {other.name}. Wait for that.")
        is_own = path == model and not path.startswith(("/", ".", "~"))
        version = WeightVersion.objects.create(
            name=name or (OWN_VERSION if is_own else str(own.ever_served().count() + 1)),
            model=model,
            revision_id=revision,
            path="" if is_own else path,
            folder=secrets.token_hex(16),
            state=WeightVersion.State.LOADING,
            keeps_cache=control.is_paused and control.keeps_cache if keeps_cache is None else keeps_cache,
        )
        audit.record(actor, audit.Action.WEIGHTS_UPDATE, {"model": model}, {"version": version.name, "path": path})
    return version


def _stop(control: ModelControl, mode: Mode, actor: Actor, action: str, **details: int) -> None:
    """Once a model has halted, it starts nothing again for a later `wait`."""
    cause, result = AbortCause(Request.Reason.REQUESTED, actor, audit.new_id()), {}
    if mode == "abort":  # The lines of batches that have not started are no work in flight, and so they stay.
        live = Request.objects.of_base(control.model).exclude(batch__isnull=False, engine=None).among_live()
        result = aborting.audit_result(aborting.stop_with_batches(live, Batch.objects.none(), cause))
    if mode == "wait" and not control.is_halted:
        control.last_to_finish = control.last_to_finish or Request.objects.aggregate(last=Max("pk"))["last"] or 0
    else:
        control.last_to_finish = None
        control.cache_resets += not control.keeps_cache
    audit.record(actor, action, {"model": control.model}, {"mode": mode, **details, **result}, cause.audit_id)


def _go_on(control: ModelControl) -> None:
    if not control.is_stopping:
        control.last_to_finish, control.keeps_cache = None, False
