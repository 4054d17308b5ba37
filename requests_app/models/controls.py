"""What operators want of a model's engines. Each engine reads it, and notes in its own row how far it has come.

Pauses, weights and adapters are states, and not commands, so a restarted engine needs no other code to catch up. A
route writes the state, and waits until every engine's row has reached it.
"""

from datetime import timedelta
from typing import Self

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from requests_app.models.fields import AnyTextField
from requests_app.models.processes import ModelRevision

LOADING_TIME = timedelta(minutes=30)  # A load that has taken this long is given up.


class LoadQuerySet(models.QuerySet):
    def served(self) -> Self:
        return self.filter(state=Load.State.SERVED)

    def loading(self) -> Self:
        return self.filter(state=Load.State.LOADING)

    def ever_served(self) -> Self:
        return self.filter(state__in=[Load.State.SERVED, Load.State.RETIRED])

    def retire(self) -> int:
        return self.served().update(state=Load.State.RETIRED, ended_at=Now())

    def refuse(self, cause: str) -> int:
        return self.loading().update(state=Load.State.REFUSED, ended_at=Now(), error=cause)

    def refuse_overdue(self) -> int:
        overdue = self.filter(ended_at=None, created_at__lt=Now() - LOADING_TIME)
        return overdue.refuse(f"its engines did not load it within {LOADING_TIME.seconds} s")


class Load(models.Model):
    """Files that an operator has asked a model's engines to load. They are served only if every engine can."""

    class State(models.TextChoices):
        LOADING = "loading"  # the engines are reading them
        SERVED = "served"
        RETIRED = "retired"  # they have been unloaded or replaced
        REFUSED = "refused"

    name = AnyTextField()
    model = AnyTextField()
    path = AnyTextField()  # on the engines' machines
    fingerprint = models.CharField(max_length=64, null=True)  # of the files, once an engine has read them
    state = models.CharField(max_length=16, choices=State)
    error = AnyTextField(null=True)  # why they were refused
    created_at = models.DateTimeField(db_default=Now())
    ended_at = models.DateTimeField(null=True, db_index=True)

    objects = LoadQuerySet.as_manager()

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.name

    @property
    def key(self) -> str:
        """Its name in `Process.outcomes`."""
        return f"{self._meta.model_name} {self.pk}"


class Adapter(Load):
    """One set of LoRA weights under one name. Loading the name again makes another row.

    Its requests wait in the queue of its base model, and keep this row for as long as they live.
    """

    is_flag = models.BooleanField(default=False)  # whether it is what `--lora` has last given this name

    class Meta:
        default_permissions = ("change",)
        constraints = [
            models.UniqueConstraint(fields=["name", "state"], condition=Q(ended_at=None), name="adapter_is_unique")
        ]


class WeightVersion(Load):
    """New values for all of a model's weights. An empty `path` stands for the files that its engines start from."""

    revision = models.ForeignKey(ModelRevision, models.PROTECT, related_name="+")  # the model that they fit
    folder = models.CharField(max_length=32)  # the name of each machine's copy
    keeps_cache = models.BooleanField(default=False)

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["model", "state"], condition=Q(ended_at=None), name="version_is_unique")
        ]


class ModelControl(models.Model):
    """Every change to this row, or to its model's loads, locks it and counts up its `serial`."""

    model = AnyTextField(unique=True)
    serial = models.PositiveBigIntegerField(default=0)
    is_paused = models.BooleanField(default=False)
    sleep_level = models.PositiveSmallIntegerField(null=True)  # Null is awake. At 0, no memory is freed.
    # While this is set, a pause or a sleep waits for the requests up to this one to end. Later ones stay queued.
    last_to_finish = models.BigIntegerField(null=True)
    keeps_cache = models.BooleanField(default=False)  # as the pause in force has asked
    cache_resets = models.PositiveBigIntegerField(default=0)

    class Meta:
        verbose_name = "model"
        default_permissions = ()
        permissions = [("change_weights", "Can replace a model's weights")]

    def __str__(self) -> str:
        return self.model

    @property
    def is_stopping(self) -> bool:
        return self.is_paused or self.sleep_level is not None

    @property
    def is_halted(self) -> bool:
        return self.is_stopping and self.last_to_finish is None
