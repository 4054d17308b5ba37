from typing import Self

from django.conf import settings
from django.contrib.auth import get_user_model
from django.db import models
from django.utils import timezone

from requests_app.models.fields import AnyTextField, JsonTextField
from requests_app.models.sign_ins import Identity
from requests_app.models.teams import Limited, Team


class ApiKeyQuerySet(models.QuerySet["ApiKey"]):
    def working(self) -> Self:
        is_suspended = models.Exists(Identity.objects.refused().filter(user=models.OuterRef("user")))
        working = self.filter(~is_suspended, revoked_at=None, user__is_active=True)
        return working.exclude(expires_at__lte=timezone.now())


class ApiKey(Limited):
    """A user's key for the API. A team's key acts only within that team, and has none of its user's permissions."""

    public_id = models.CharField("id", max_length=32, unique=True, editable=False)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="api_keys")
    team = models.ForeignKey(Team, models.PROTECT, null=True, blank=True, related_name="keys")
    name = models.CharField(max_length=100, help_text="What the key is for.")
    digest = models.CharField(max_length=64, unique=True, editable=False)  # SHA-256 of the secret
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True, help_text="In UTC, as 2030-01-31 or 2030-01-31 18:00.")
    last_used_at = models.DateTimeField(null=True, editable=False)
    revoked_at = models.DateTimeField(null=True, editable=False)
    # The primary keys of the other users who may know its secret: whoever made it, and the makers of the key that they
    # used for that. It never has a right that one of them lacks.
    makers = JsonTextField(null=True, editable=False)

    objects = ApiKeyQuerySet.as_manager()

    class Meta:
        verbose_name = "API key"
        default_permissions = ("view", "add", "change")
        permissions = [("revoke_apikey", "Can revoke API key")]

    def __str__(self) -> str:
        return f"{self.name} ({self.public_id})"

    @property
    def made_by(self) -> list[str]:
        makers = get_user_model().objects.filter(pk__in=self.makers or ())
        return sorted(makers.values_list("username", flat=True))


class BrowserToken(models.Model):
    """A short-lived credential for one end user. It is issued with a key or a staff login, and acts in its place."""

    digest = models.CharField(max_length=64, unique=True)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+", db_index=False)
    key = models.ForeignKey(ApiKey, models.CASCADE, null=True, related_name="+", db_index=False)
    end_user = AnyTextField()
    expires_at = models.DateTimeField(db_index=True)

    class Meta:
        default_permissions = ()


class Secret(models.Model):
    """A value that all web processes must share, kept here because they may have no disk in common."""

    name = models.CharField(max_length=32, primary_key=True)
    value = models.TextField()

    class Meta:
        default_permissions = ()


class Owned(models.Model):
    """Something that a caller has made. `Caller.scope` filters on these fields."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    key = models.ForeignKey(ApiKey, models.PROTECT, null=True, related_name="+", db_index=False)
    team = models.ForeignKey(Team, models.PROTECT, null=True, related_name="+")
    created_at = models.DateTimeField(db_index=True)

    class Meta:
        abstract = True
