"""Moves a model's control on, as its engines report. Any of them may do that, so none waits for one that has died."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction

from requests_app.core import notices
from requests_app.models import Adapter, ModelControl, Process, Request, WeightVersion
from requests_app.models.controls import Load
from requests_app.models.processes import ProcessQuerySet
from requests_app.models.requests import RequestQuerySet


@contextmanager
def changing(model: str) -> Iterator[ModelControl]:
    """Locks the model's control. It is then saved with its next serial, and its engines are told."""
    with transaction.atomic():
        control = _locked(model)
        control.serial += 1
        yield control
        control.save()
        notices.send_on_commit(notices.ENGINES, {"type": "control", "model": model})


def engines_of(model: str) -> ProcessQuerySet:
    return Process.objects.engines().living().filter(model=model)


def lagging(control: ModelControl) -> ProcessQuerySet:
    """The engines that have not reached this state yet."""
    return engines_of(control.model).exclude(control_serial__gte=control.serial)


def outcomes_of(load: Load) -> list[str | None]:
    """For each engine that has its model in memory: why the load failed, an empty text, or None if it is not done."""
    return [own.get(load.key) for own in engines_of(load.model).values_list("outcomes", flat=True) if own is not None]


def note_fingerprint(load: Load, fingerprint: str) -> bool:
    """Returns whether it is the load's. The first engine to read the files decides that."""
    row = type(load).objects.filter(pk=load.pk)
    with transaction.atomic():
        row.filter(fingerprint=None).update(fingerprint=fingerprint)
        return row.filter(fingerprint=fingerprint).exists()


@transaction.atomic(savepoint=False)
def settle(model: str) -> None:
    """Ends a pause's wait once its requests have ended, and serves or refuses the loads that every engine has tried."""
    control = _locked(model)
    if control.last_to_finish is not None and not _unfinished(control).exists():
        with changing(model) as control:
            control.last_to_finish = None
            control.cache_resets += not control.keeps_cache
    for kind in Adapter, WeightVersion:
        loading = kind.objects.filter(model=model, ended_at=None).loading()
        if loading.refuse_overdue():
            touch(model)
        for load in loading:
            _settle_load(load)


def touch(model: str) -> None:
    """Has the model's engines read its loads again."""
    with changing(model):
        pass


def _settle_load(load: Load) -> None:
    rows, outcomes = type(load).objects, outcomes_of(load)
    if cause := next(filter(None, outcomes), None):
        with changing(load.model):
            rows.filter(pk=load.pk).refuse(cause)
    elif outcomes and None not in outcomes:
        with changing(load.model) as control:
            if isinstance(load, WeightVersion):
                rows.filter(model=load.model, ended_at=None).retire()
                control.cache_resets += not load.keeps_cache
            else:
                rows.filter(name=load.name, ended_at=None).retire()
            rows.filter(pk=load.pk).update(state=Load.State.SERVED)


def _unfinished(control: ModelControl) -> RequestQuerySet:
    """The lines of batches that have not started are not waited for, since a batch could take days."""
    admitted = Request.objects.of_base(control.model).filter(pk__lte=control.last_to_finish or 0)
    return admitted.exclude(batch__isnull=False, engine=None).among_live()


def _locked(model: str) -> ModelControl:
    return ModelControl.objects.select_for_update().get_or_create(model=model)[0]
