"""What web processes share, besides the record."""

from django.conf import settings
from django.db import models

from requests_app.models.fields import AnyTextField, JsonTextField


class IdempotencyKey(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+", db_index=False)
    end_user = AnyTextField(default="")  # of a browser token, whose keys are its own
    key = AnyTextField()
    fingerprint = models.CharField(max_length=64)  # of the route and the body
    requests = JsonTextField()  # a primary key for each of the call's bodies
    used_at = models.DateTimeField(db_index=True)  # when it last started a request

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["user", "end_user", "key"], name="idempotency_key_is_unique")]


class Secret(models.Model):
    """A value that web processes with no shared disk must agree on."""

    name = models.CharField(max_length=32, primary_key=True)
    value = models.TextField()

    class Meta:
        default_permissions = ()
