"""Who a user is at an identity provider, and the passwords that were recently guessed wrong."""

from typing import Self

from django.conf import settings
from django.db import models

from requests_app.models.fields import JsonTextField


class IdentityQuerySet(models.QuerySet["Identity"]):
    def refused(self) -> Self:
        """Those whose last sign-in was refused. Their users' sessions, passwords, keys and webhooks do not work."""
        return self.filter(refused_at__isnull=False)


class Identity(models.Model):
    """Only the issuer and the subject identify a person. A name or an address may be chosen freely, or reused."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="identities")
    issuer = models.TextField()
    subject = models.CharField(max_length=255)
    groups = JsonTextField(null=True)  # the primary keys of the groups that the last sign-in gave
    expires_at = models.DateTimeField("groups count until", null=True)  # when the last sign-in ends
    refused_at = models.DateTimeField(null=True)  # set while the last sign-in is one that was refused
    created_at = models.DateTimeField(auto_now_add=True)

    objects = IdentityQuerySet.as_manager()

    class Meta:
        verbose_name = "sign-on identity"
        verbose_name_plural = "sign-on identities"
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["issuer", "subject"], name="identity_is_unique")]

    def __str__(self) -> str:
        return f"Identity {self.pk}"


class SignInFailure(models.Model):
    """A password that was wrong, or is being checked. It has only keyed hashes, as a typed name may be a password."""

    at = models.DateTimeField(db_index=True)
    name = models.CharField(max_length=64, db_index=True)
    source = models.CharField(max_length=64, db_index=True)  # a known browser, or else the client's address
    is_known_browser = models.BooleanField()
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+")  # who has the name

    class Meta:
        default_permissions = ()
