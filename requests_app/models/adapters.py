from datetime import timedelta
from typing import Self

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from requests_app.models.fields import AnyTextField

LOADING_TIME = timedelta(minutes=10)  # A load that has taken this long is given up.


class AdapterQuerySet(models.QuerySet["Adapter"]):
    def served(self) -> Self:
        return self.filter(state=Adapter.State.SERVED)

    def loading(self) -> Self:
        return self.filter(state=Adapter.State.LOADING)

    def ever_served(self) -> Self:
        return self.filter(state__in=[Adapter.State.SERVED, Adapter.State.RETIRED])

    def retire(self) -> int:
        return self.served().update(state=Adapter.State.RETIRED, ended_at=Now())

    def refuse(self, cause: str) -> int:
        return self.loading().update(state=Adapter.State.REFUSED, ended_at=Now(), error=cause)


class Adapter(models.Model):
    """One set of LoRA weights under one name. Loading the name again makes another row.

    Its requests wait in the queue of its base model, and keep this row for as long as they live.
    """

    class State(models.TextChoices):
        LOADING = "loading"  # the engines of its base are reading it
        SERVED = "served"
        RETIRED = "retired"  # it has been unloaded or replaced, and admits no more requests
        REFUSED = "refused"

    name = AnyTextField()
    base = AnyTextField("base model")
    path = AnyTextField()  # a folder on the engines' machines, or a Hugging Face id
    fingerprint = models.CharField(max_length=64, null=True)  # of its files, once an engine has read them
    state = models.CharField(max_length=16, choices=State)
    error = AnyTextField(null=True)  # why it was refused
    is_flag = models.BooleanField(default=False)  # whether it is what `--lora` has last given this name
    created_at = models.DateTimeField(db_default=Now())
    ended_at = models.DateTimeField(null=True, db_index=True)

    objects = AdapterQuerySet.as_manager()

    class Meta:
        default_permissions = ("change",)
        constraints = [
            models.UniqueConstraint(fields=["name", "state"], condition=Q(ended_at=None), name="adapter_is_unique")
        ]

    def __str__(self) -> str:
        return self.name
