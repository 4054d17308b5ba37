"""Decides which LoRA adapters engines must hold, and what becomes of requests for one that no engine can load."""

import logging
from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from inference.interface.errors import ModelError
from requests_app.core import database
from requests_app.lifecycle import controls, housekeeping, transitions
from requests_app.models import Adapter, Process, Request
from requests_app.models.controls import LoadQuerySet
from requests_app.reporting.models import model_states, short_model

LINGERING = timedelta(seconds=10)  # A call that found an adapter just before it was retired may be committed after.

log = logging.getLogger(__name__)


def lock() -> None:
    """Call it in a transaction, before a name is given out. The models share their adapters' names."""
    database.advisory_lock("reins adapters")


def is_a_models_name(name: str) -> bool:
    running = {model: own for model, own in model_states().items() if own.state not in ("stopping", "stopped")}
    return any(name in (model, short_model(model), *(own.aliases or ())) for model, own in running.items())


def given_before(model: str, name: str, path: str) -> Adapter | None:
    """What the same `--lora` flag gave an earlier engine."""
    return Adapter.objects.filter(is_flag=True, model=model, name=name, path=path).first()


def wanted(model: str) -> LoadQuerySet:
    lingers = Q(state=Adapter.State.RETIRED, ended_at__gt=Now() - LINGERING)
    in_use = Q(pk__in=Request.objects.with_adapters().values("adapter"))
    return Adapter.objects.filter(Q(ended_at=None) | lingers | in_use, model=model)


def fail_if_unservable(adapter: Adapter, cause: str) -> None:
    """For an adapter that loaded once, and that an engine cannot load now. Another may yet."""
    waiting = Request.objects.with_adapters().filter(adapter=adapter).queued()
    if waiting.exists() and all(controls.outcomes_of(adapter)):
        # A served adapter is tried again, so background requests keep waiting for it, as they do for a model.
        failed = waiting.foreground() if adapter.state == Adapter.State.SERVED else waiting
        transitions.separately(partial(transitions.fail, error=housekeeping.LoadError(adapter.name, cause)), failed)


@transaction.atomic(savepoint=False)
def apply_flags(engine: Process, paths: Mapping[str, str], fingerprints: Mapping[str, str]) -> None:
    """Serves what the engine's `--lora` flags name, and unloads what no engine's flags name any more. Safe to repeat.

    Weights that a flag has given before are left as they are, so that a restart undoes nothing that an operator did.
    """
    model, flagged = engine.model, Adapter.objects.filter(model=engine.model, is_flag=True)
    Process.objects.filter(pk=engine.pk).update(loras=list(paths) or None)
    if not (paths or flagged.exists()):
        return
    lock()
    with controls.changing(model):
        for name, fingerprint in fingerprints.items():
            _apply_flag(model, name, paths[name], fingerprint)
        named = _flagged_names(model)
        flagged.exclude(name__in=named).retire()
        flagged.exclude(name__in=named).update(is_flag=False)


def _flagged_names(model: str) -> list[str]:
    return [name for own in controls.engines_of(model).values_list("loras", flat=True) for name in own or ()]


def _keeps_its_name(adapter: Adapter) -> bool:
    """One from a flag gives its name up once no engine has that flag, so that it can move to another model."""
    if adapter.is_flag:
        return adapter.name in _flagged_names(adapter.model)
    return controls.engines_of(adapter.model).exists()


def _apply_flag(model: str, name: str, path: str, fingerprint: str) -> None:
    same = Adapter.objects.filter(name=name)
    if given := same.filter(is_flag=True, model=model, fingerprint=fingerprint).first():
        if given.state != Adapter.State.SERVED:
            log.warning(
                "--lora %s is ignored, since an operator has unloaded or replaced that adapter. To have it back, load "
                "it with /v1/load_lora_adapter, or in the console",
                name,
            )
        return
    if is_a_models_name(name):
        raise ModelError(f"Cannot load the adapter {name}: that is the name of a model")
    if (other := same.served().exclude(model=model).first()) and _keeps_its_name(other):
        raise ModelError(f"Cannot load the adapter {name}: {other.model} has an adapter of that name")
    same.retire()
    same.update(is_flag=False)
    Adapter.objects.create(
        name=name, model=model, path=path, fingerprint=fingerprint, state=Adapter.State.SERVED, is_flag=True
    )
