"""Conversations. A turn is not stored here: it is the record of a response whose `conversation` has the id."""

from django.db import models
from django.db.models import Index, Q

from requests_app.models.fields import AnyTextField, JsonTextField
from requests_app.models.keys import Owned


class Conversation(Owned):
    public_id = models.CharField("id", max_length=64, unique=True)
    end_user = AnyTextField(null=True)  # of the browser token that made it
    metadata = JsonTextField(null=True)
    metadata_at = models.DateTimeField(null=True)  # when the metadata was set. Null while there is none

    class Meta:
        default_permissions = ()
        indexes = [
            Index(fields=["end_user"], condition=Q(end_user__isnull=False), name="conversation_end_user"),
            Index(fields=["metadata_at"], condition=Q(metadata_at__isnull=False), name="conversation_to_blank"),
        ]

    def __str__(self) -> str:
        return self.public_id


class ConversationItem(models.Model):
    """An item that a client added itself, or the note that an item of a turn was removed.

    A removed or blanked item keeps its row, with no size and no data, so that a client can still list what follows it.
    """

    conversation = models.ForeignKey(Conversation, models.CASCADE, related_name="items", db_index=False)
    public_id = models.CharField("id", max_length=64)
    turn = models.CharField(max_length=64, null=True)  # the id of the response that a removed item belongs to
    created_at = models.DateTimeField()
    size = models.PositiveIntegerField(null=True)  # of `data`
    data = AnyTextField(null=True)  # the item as JSON

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["conversation", "public_id"], name="item_is_unique")]
        indexes = [Index(fields=["created_at"], condition=Q(size__isnull=False), name="item_to_blank")]


class Passage(models.Model):
    """Messages that follow those of its parent. Responses that continue one another share their earlier passages.

    A passage never changes, and is deleted with the last body or passage that has it.
    """

    parent = models.ForeignKey("self", models.DO_NOTHING, null=True, related_name="+")
    messages = JsonTextField()
    length = models.PositiveIntegerField()  # how many messages it has, with those of its ancestors
    history = models.CharField(max_length=64, null=True)  # the `History.digest` of the items before its turn's input

    class Meta:
        default_permissions = ()
