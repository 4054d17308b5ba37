"""Pauses and the audit trail."""

from django.conf import settings
from django.db import models

from requests_app.models.fields import AnyTextField, JsonTextField
from requests_app.models.keys import ApiKey
from requests_app.models.processes import Process
from requests_app.models.requests import Request


class Pause(models.Model):
    """Refuses new calls, or keeps an engine from claiming requests, for as long as this row exists."""

    class Scope(models.TextChoices):
        ALL = "all", "Everyone"
        USER = "user"
        KEY = "key"
        ENGINE = "engine"

    scope = models.CharField(max_length=16, choices=Scope)
    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+")
    key = models.OneToOneField(ApiKey, models.CASCADE, null=True, related_name="+")
    engine = models.OneToOneField(Process, models.CASCADE, null=True, related_name="pause")
    created_at = models.DateTimeField()
    author = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, related_name="+")
    actor = AnyTextField()  # the system account that ran a command, if there is no author
    note = AnyTextField(default="")

    class Meta:
        default_permissions = ("view",)
        permissions = [("pause", "Can pause and resume")]
        constraints = [models.UniqueConstraint(fields=["scope"], condition=models.Q(scope="all"), name="pause_of_all")]

    def __str__(self) -> str:
        return f"{self.scope} {self.name}" if self.name else "everyone"

    @classmethod
    def in_force(cls) -> models.QuerySet["Pause"]:
        return cls.objects.select_related("user", "key", "engine", "author").order_by("pk")

    @property
    def name(self) -> str | None:
        """The name of the paused user, or the public id of the paused key or engine."""
        named = self.key or self.engine
        return self.user.get_username() if self.user else named.public_id if named else None

    @property
    def by(self) -> str:
        return self.author.get_username() if self.author else self.actor

    @property
    def selector(self) -> dict[str, str | bool]:
        return {self.scope: self.name or True}


class AuditEntry(models.Model):
    """One action of an operator.

    Triggers refuse to delete a row, or to change one except in an erasure. A migration that rebuilds the table must
    create them again.
    """

    class Action(models.TextChoices):
        ABORT = "abort"
        PAUSE = "pause"
        RESUME = "resume"
        KEY_CREATE = "key_create", "Key created"
        KEY_CHANGE = "key_change", "Key changed"
        KEY_REVOKE = "key_revoke", "Key revoked"
        ACCOUNT_CHANGE = "account_change", "User or group changed"
        EXPORT = "export"
        PRUNE_START = "prune_start", "Prune started"
        PRUNE = "prune", "Prune ended"
        BATCH_CANCEL = "batch_cancel", "Batch cancelled"
        FILE_DELETE = "file_delete", "File deleted"
        WEBHOOK_CREATE = "webhook_create", "Webhook created"
        WEBHOOK_DELETE = "webhook_delete", "Webhook deleted"
        WEBHOOK_RESEND = "webhook_resend", "Event sent again"
        TEAM_CREATE = "team_create", "Team created"
        TEAM_CHANGE = "team_change", "Team changed"
        TEAM_DELETE = "team_delete", "Team deleted"
        PRICE_CHANGE = "price_change", "Price changed"
        ERASE = "erase", "Erasure"
        SIGN_IN = "sign_in", "Single sign-on"
        MODEL_PAUSE = "model_pause", "Model paused"
        MODEL_RESUME = "model_resume", "Model resumed"
        MODEL_SLEEP = "model_sleep", "Model put to sleep"
        MODEL_WAKE = "model_wake", "Model woken"
        CACHE_RESET = "cache_reset", "Prefix cache cleared"
        WEIGHTS_UPDATE = "weights_update", "Weights updated"
        ADAPTER_LOAD = "adapter_load", "Adapter loaded"
        ADAPTER_UNLOAD = "adapter_unload", "Adapter unloaded"
        DATABASE_COPY = "database_copy", "Database copied"
        CONFIG_RELOAD = "config_reload", "Config reloaded"

    public_id = models.CharField("id", max_length=40, unique=True)
    created_at = models.DateTimeField()
    action = models.CharField(max_length=32, choices=Action)
    actor = AnyTextField()  # the user's name at the time, or the system account that ran a command
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, related_name="+")
    key = models.ForeignKey(ApiKey, models.PROTECT, null=True, related_name="+", db_index=False)
    via = models.CharField("door", max_length=16, choices=Request.Via)
    selector = JsonTextField()
    note = AnyTextField(default="")
    result = JsonTextField()

    class Meta:
        verbose_name_plural = "audit entries"
        default_permissions = ("view",)
        indexes = [models.Index(fields=["created_at", "id"], name="audit_created")]

    def __str__(self) -> str:
        return self.public_id


class ErasureUnderWay(models.Model):
    """While a transaction has a row here, it may remove names and notes from the trail. None is ever committed."""

    class Meta:
        verbose_name = verbose_name_plural = "erasure"  # its admin page is the one that erases a person
        default_permissions = ()


# The label is changed here, where `makemigrations` does not see it, so that an upgrade needs no migration for a word.
AuditEntry._meta.get_field("via").verbose_name = "via"
