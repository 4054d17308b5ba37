"""Webhooks, and the outbox of events that are on their way to them."""

from django.db import models
from django.db.models import Q

from requests_app.models.fields import AnyTextField, JsonTextField
from requests_app.models.keys import Owned


class Webhook(Owned):
    class Scope(models.TextChoices):
        OWN = "own", "Its owner's work"
        TEAM = "team", "Its team's work"
        ALL = "all", "Everyone's work"

    public_id = models.CharField("id", max_length=40, unique=True)
    url = AnyTextField("URL")
    events = JsonTextField()  # a list of types, each written out or as `batch.*`
    scope = models.CharField(max_length=8, choices=Scope, db_index=True)
    key_only = models.BooleanField(default=False)  # its key sees only its own work, so that is all that it hears of
    secret = models.CharField(max_length=64)  # signing needs the secret itself, so it cannot be hashed

    class Meta:
        default_permissions = ("view", "change")

    def __str__(self) -> str:
        return self.public_id


class Delivery(models.Model):
    """One event for one webhook. It is committed with the change that it reports."""

    class Status(models.TextChoices):
        PENDING = "pending"
        DELIVERED = "delivered"
        FAILED = "failed"

    # There is no constraint, so that a request's last commit cannot fail because a webhook is being deleted.
    webhook = models.ForeignKey(
        Webhook, models.DO_NOTHING, related_name="deliveries", db_index=False, db_constraint=False
    )
    event_id = models.CharField(max_length=40)
    type = models.CharField(max_length=32)
    data = JsonTextField()
    created_at = models.DateTimeField(db_index=True)
    status = models.CharField(max_length=16, choices=Status)
    due_at = models.DateTimeField(null=True)  # set while it is pending. A sender moves it ahead while it tries
    attempts = models.PositiveIntegerField(default=0)
    attempted_at = models.DateTimeField(null=True)
    outcome = AnyTextField(null=True)  # of the last attempt

    class Meta:
        verbose_name_plural = "deliveries"
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["webhook", "event_id"], name="delivery_is_unique")]
        indexes = [
            models.Index(fields=["webhook", "due_at"], condition=Q(due_at__isnull=False), name="delivery_due"),
            models.Index(fields=["webhook", "created_at", "id"], name="delivery_listed"),
        ]

    def __str__(self) -> str:
        return self.event_id
