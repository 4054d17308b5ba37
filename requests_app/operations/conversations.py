"""Every change to a conversation. Its turns are records, so they are blanked and erased as records are."""

import secrets
from collections.abc import Mapping
from datetime import datetime

from django.db import transaction
from django.db.models import Count, Q, QuerySet, Sum

from requests_app.auth.callers import Caller
from requests_app.core import database, limits
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.models import Conversation, ConversationItem, Reference

MOST_ENTRIES = 10_000  # of added items in one conversation, and of its turns
BATCH = 500  # rows in one transaction of retention or erasure
BATCH_BYTES = 2**23  # and about how much text


def no_such_conversation(public_id: str, param: str | None = None) -> ApiError:
    return ApiError("not_found", f"There is no conversation {quoted(public_id)}.", param)


@transaction.atomic(savepoint=False)
def create(
    caller: Caller, metadata: dict[str, str], items: Mapping[str, str], sources: Mapping[str, int] | None = None
) -> Conversation:
    """By each item's id, `items` has its JSON, and `sources` the response that it was copied from, if any."""
    now = database.now()
    conversation = Conversation.objects.create(
        public_id=f"conv_{secrets.token_hex(12)}",
        user=caller.user,
        key=caller.key,
        team_id=caller.team_id,
        end_user=caller.token.end_user if caller.token else None,
        created_at=now,
        metadata=metadata or None,
        metadata_at=now if metadata else None,
    )
    add_items(conversation, items, sources)
    return conversation


@transaction.atomic(savepoint=False)
def set_metadata(conversation: Conversation, metadata: dict[str, str]) -> None:
    _lock(conversation)
    conversation.metadata, conversation.metadata_at = (metadata, database.now()) if metadata else (None, None)
    conversation.save(update_fields=["metadata", "metadata_at"])


@transaction.atomic(savepoint=False)
def add_items(conversation: Conversation, items: Mapping[str, str], sources: Mapping[str, int] | None = None) -> None:
    """Adds all of the items, or none."""
    _lock(conversation)
    kept = conversation.items.filter(size__isnull=False).aggregate(count=Count("pk"), size=Sum("size", default=0))
    if kept["count"] + len(items) > MOST_ENTRIES or kept["size"] + sum(map(len, items.values())) > limits.BODY_BYTES:
        most = f"{MOST_ENTRIES} added items or {limits.BODY_BYTES} bytes of them"
        raise invalid("items", f"would take the conversation past {most}. Delete some, or start another conversation")
    now = database.now()
    ConversationItem.objects.bulk_create(
        ConversationItem(conversation=conversation, public_id=public_id, created_at=now, size=len(text), data=text)
        for public_id, text in items.items()
    )
    Reference.objects.bulk_create(
        Reference(source_id=source, conversation=conversation.public_id, item=item, created_at=now)
        for item, source in (sources or {}).items()
    )


@transaction.atomic(savepoint=False)
def remove_item(conversation: Conversation, item_id: str, turn: str | None) -> None:
    """An added item loses its text. An item of a turn is only hidden, because its text is part of a record."""
    _lock(conversation)
    if not conversation.items.filter(public_id=item_id).update(size=None, data=None):
        conversation.items.create(public_id=item_id, turn=turn, created_at=database.now())


@transaction.atomic(savepoint=False)
def delete(conversation: Conversation) -> None:
    _lock(conversation)
    Conversation.objects.filter(pk=conversation.pk).delete()


def has_texts(which: Q, cutoff: datetime) -> bool:
    """Whether `blank_texts` has anything to do. It only reads."""
    return _old_items(which, cutoff).exists() or _old_metadata(which, cutoff).exists()


@transaction.atomic(savepoint=False)
def blank_texts(which: Q, cutoff: datetime) -> int:
    """Blanks some of the items and metadata that these conversations were given by `cutoff`.

    Returns how many it blanked. Call it again until that is 0.
    """
    if items := _first_slice(_old_items(which, cutoff)):
        return ConversationItem.objects.filter(pk__in=items).update(size=None, data=None)
    some = list(_old_metadata(which, cutoff).values_list("pk", flat=True)[:BATCH])
    return _old_metadata(Q(pk__in=some), cutoff).update(metadata=None, metadata_at=None)


@transaction.atomic(savepoint=False)
def erase(which: Q) -> int:
    """Deletes some of these conversations, their items first. `which` is such as `Q(user=…)` or `Q(end_user=…)`.

    Returns how many rows it deleted. Call it again until that is 0.
    """
    conversations = Conversation.objects.filter(which)
    if items := _first_slice(ConversationItem.objects.filter(conversation__in=conversations)):
        return ConversationItem.objects.filter(pk__in=items).delete()[0]
    some = list(conversations.select_for_update(of=("self",)).order_by("pk").values_list("pk", flat=True)[:BATCH])
    return Conversation.objects.filter(pk__in=some).only("pk").delete()[0]


def _old_items(which: Q, cutoff: datetime) -> QuerySet[ConversationItem]:
    old = ConversationItem.objects.filter(size__isnull=False, created_at__lte=cutoff)
    return old.filter(conversation__in=Conversation.objects.filter(which)) if which else old


def _old_metadata(which: Q, cutoff: datetime) -> QuerySet[Conversation]:
    return Conversation.objects.filter(which, metadata_at__isnull=False, metadata_at__lte=cutoff)


def _first_slice(items: QuerySet[ConversationItem]) -> list[int]:
    taken, room = [], BATCH_BYTES
    for pk, size in items.values_list("pk", "size")[:BATCH]:
        taken.append(pk)
        if (room := room - (size or 0)) <= 0:
            break
    return taken


def _lock(conversation: Conversation) -> None:
    if not Conversation.objects.filter(pk=conversation.pk).select_for_update().values_list("pk"):
        raise no_such_conversation(conversation.public_id)
