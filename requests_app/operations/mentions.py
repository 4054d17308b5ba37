"""Stores whom each audit entry is about, and keeps such ties when the records that they lead through go."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any

from django.contrib.auth.models import User

from requests_app.core import database
from requests_app.core.statements import Insert
from requests_app.core.trail_names import Name, names_in
from requests_app.models import ApiKey, AuditEntry, Batch, Conversation, Mention, Request

REQUEST_NAMES = ("public_id", "label", "session")

# For each kind of name that stands for an account: its table, its column, and the column of the account.
_OWNERS: dict[str, tuple[Any, str, str]] = {
    "account": (User, "username", "pk"),
    "key": (ApiKey, "public_id", "user"),
    "key_name": (ApiKey, "name", "user"),
    "batch": (Batch, "public_id", "user"),
}


def add(entry: AuditEntry) -> None:
    """Names are looked up now, so a later change of one, or its reuse by someone else, does not matter."""
    by_kind = defaultdict(list)
    for name in names_in(entry.selector, entry.result, bool(entry.note)):
        for kind in _kinds_of(name):
            by_kind[kind].append(name._replace(name=name.name.strip()) if name.kind == "search" else name)
    Insert(Mention).save(
        Mention(entry=entry, path=name.path and tuple(name.path), is_subject=name.is_subject, **whom)
        for kind, names in by_kind.items()
        for name, whom in _resolved(kind, names)
    )


def _kinds_of(name: Name) -> list[str]:
    if name.kind != "search":
        return [name.kind]
    is_end_user = Request.objects.filter(end_user=name.name.strip()).exists()
    return ["account", "key_name", "request", *["end_user"] * is_end_user]


def _resolved(kind: str, names: Sequence[Name]) -> Iterator[tuple[Name, dict[str, Any]]]:
    if kind not in _OWNERS:
        yield from ((name, {kind: name.name}) for name in names)
        return
    (model, column, owner), owners = _OWNERS[kind], defaultdict(set)
    for some in database.in_batches(list({each.name for each in names if each.name.isprintable()})):
        for value, user in model.objects.filter(**{f"{column}__in": some}).values_list(column, owner):
            owners[value].add(user)
    yield from ((name, {"user_id": user}) for name in names for user in owners[name.name])


def only_of(pks: Collection[int]) -> list[tuple[Mention, Request]]:
    """The mentions of these requests by a name that no other request has, each with a request that has it."""
    found, chosen = [], set(pks)
    for some in database.in_batches(list(pks), 500):
        requests = Request.objects.filter(pk__in=some).only("user", "end_user", *REQUEST_NAMES)
        holders = {name: each for each in requests for column in REQUEST_NAMES if (name := getattr(each, column))}
        found += [(each, holders[each.request]) for each in Mention.objects.filter(request__in=holders)]

    @cache
    def is_shared(name: str) -> bool:
        holders = (Request.objects.filter(**{column: name}).values_list("pk", flat=True) for column in REQUEST_NAMES)
        return any(pk not in chosen for rows in holders for pk in rows[: len(chosen) + 1])

    return [(mention, request) for mention, request in found if not is_shared(mention.request)]


def outlive(pks: Collection[int]) -> None:
    """Call it before these requests are deleted. What was tied to them is then tied to their senders."""
    keep_conversations(pks)
    for mention, request in only_of(pks):
        path = None if mention.request == request.public_id else mention.path
        tie = {"request": None, "path": path, "user": request.user_id, "end_user": request.end_user}
        Mention.objects.filter(pk=mention.pk).update(**tie)


def keep_conversations(pks: Collection[int]) -> None:
    """Ties the conversations that these requests are turns of to their end users."""
    turns = Request.objects.filter(pk__in=pks).values_list("conversation", "end_user")
    for public_id, end_user in {turn for turn in turns if all(turn)}:
        locked = Conversation.objects.filter(public_id=public_id).select_for_update(no_key=True)
        if (conversation := locked.only("pk").first()) and not (
            Mention.objects.filter(conversation=conversation, end_user=end_user).exists()
        ):
            Mention.objects.create(conversation=conversation, end_user=end_user)
