from django.conf import settings
from django.db import models
from django.db.models import Index, Q

from requests_app.models.conversations import Conversation
from requests_app.models.fields import AnyTextField, JsonTextField
from requests_app.models.operations import AuditEntry


class Mention(models.Model):
    """Says whom an audit entry or a conversation is about, so that an erasure can find it without searching texts."""

    entry = models.ForeignKey(AuditEntry, models.CASCADE, null=True, related_name="mentions")
    path = JsonTextField(null=True)  # the keys that lead from the entry to a name or a text of theirs
    is_subject = models.BooleanField(default=True)  # whether the entry's note is about them
    conversation = models.ForeignKey(Conversation, models.CASCADE, null=True, related_name="+")

    # There is no constraint, so that an account that has been deleted can still be erased from the trail.
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.DO_NOTHING, null=True, related_name="+", db_constraint=False
    )
    end_user = AnyTextField(null=True)
    request = AnyTextField(null=True)  # a request's id, label or session

    class Meta:
        default_permissions = ()
        indexes = [
            Index(fields=[name], condition=Q(**{f"{name}__isnull": False}), name=f"mention_{name}")
            for name in ("end_user", "request")
        ]
