"""Decides when a LoRA adapter is served, which ones engines must hold, and what becomes of requests that none can serve."""

import logging
from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from inference.interface.errors import ModelError
from requests_app.core import database
from requests_app.lifecycle import housekeeping, transitions
from requests_app.models import Adapter, Process, Request
from requests_app.models.adapters import LOADING_TIME, AdapterQuerySet

LINGERING = timedelta(seconds=10)  # A call that found an adapter just before it was retired may be committed after.

log = logging.getLogger(__name__)


def lock() -> None:
    """Call it in a transaction, before changing which row a name stands for."""
    database.advisory_lock("reins adapters")


def wanted() -> AdapterQuerySet:
    """Those that the engines of their base models must hold."""
    lingers = Q(state=Adapter.State.RETIRED, ended_at__gt=Now() - LINGERING)
    return Adapter.objects.filter(Q(ended_at=None) | lingers | Q(pk__in=Request.objects.with_adapters().values("adapter")))


def refuse_overdue() -> None:
    overdue = Adapter.objects.filter(ended_at=None, created_at__lt=Now() - LOADING_TIME)
    overdue.refuse(f"its engines did not load it within {LOADING_TIME.seconds} s")


@transaction.atomic(savepoint=False)
def note_fingerprint(pk: int, fingerprint: str) -> bool:
    """Returns whether it is the adapter's. The first engine to read the files decides that."""
    Adapter.objects.filter(pk=pk, fingerprint=None).update(fingerprint=fingerprint)
    return Adapter.objects.filter(pk=pk, fingerprint=fingerprint).exists()


@transaction.atomic(savepoint=False)
def settle(adapter: Adapter) -> None:
    """Serves a loading adapter if every ready engine of its base has it, and refuses it if one has failed to load it."""
    lock()
    refuse_overdue()
    row, outcomes = Adapter.objects.filter(pk=adapter.pk), _outcomes(adapter, Process.State.READY)
    if cause := next(filter(None, outcomes), None):
        row.refuse(cause)
    elif outcomes and None not in outcomes and row.loading().exists():
        Adapter.objects.filter(name=adapter.name, ended_at=None).retire()
        row.update(state=Adapter.State.SERVED)


def fail_if_unservable(adapter: Adapter, cause: str) -> None:
    """For an adapter that loaded once, and that an engine cannot load now. Another may yet."""
    waiting = Request.objects.with_adapters().filter(adapter=adapter).queued()
    if waiting.exists() and all(_outcomes(adapter, Process.State.READY, Process.State.LOADING)):
        # A served adapter is tried again, so background requests keep waiting for it, as they do for a model.
        failed = waiting.foreground() if adapter.state == Adapter.State.SERVED else waiting
        transitions.separately(partial(transitions.fail, error=housekeeping.LoadError(adapter.name, cause)), failed)


def _outcomes(adapter: Adapter, *states: str) -> list[str | None]:
    """For each engine of its base, what `Process.adapters` has, or None if that engine has not tried it yet."""
    engines = Process.objects.engines().living().filter(model=adapter.base, state__in=states)
    return [(own or {}).get(str(adapter.pk)) for own in engines.values_list("adapters", flat=True)]


@transaction.atomic(savepoint=False)
def apply_flags(base: str, paths: Mapping[str, str], fingerprints: Mapping[str, str]) -> dict[str, int]:
    """Serves what `--lora` names, and returns the row of each name. Safe to repeat.

    Weights that the flag has given before are left as they are, so that a restart undoes nothing that an operator did.
    """
    lock()
    rows = {}
    for name, fingerprint in fingerprints.items():
        same = Adapter.objects.filter(name=name)
        if given := same.filter(is_flag=True, base=base, fingerprint=fingerprint).first():
            if given.state != Adapter.State.SERVED:
                log.warning("--lora %s is ignored, since an operator has unloaded or replaced that adapter", name)
            rows[name] = given.pk
            continue
        other = same.served().exclude(base=base).first()
        if other and Process.objects.engines().living().filter(model=other.base).exists():
            raise ModelError(f"Cannot load the adapter {name}: {other.base} has an adapter of that name")
        same.retire()
        same.update(is_flag=False)
        values = {"path": paths[name], "fingerprint": fingerprint, "state": Adapter.State.SERVED, "is_flag": True}
        rows[name] = Adapter.objects.create(name=name, base=base, **values).pk
    forget_flags(base)
    return rows


def forget_flags(base: str) -> None:
    """Unloads what came from a `--lora` that no living engine has any more."""
    flags = Process.objects.engines().living().filter(model=base).values_list("loras", flat=True)
    gone = Adapter.objects.filter(is_flag=True, base=base).exclude(name__in=[name for own in flags for name in own or ()])
    if gone.exists():
        with transaction.atomic():
            gone.retire()
            gone.update(is_flag=False)
