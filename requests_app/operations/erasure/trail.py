"""Removes names and notes from the audit trail, at the places that its mentions give.

An account's former names go too. A label or a session goes with the last request that has it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Case, QuerySet, Value, When

from requests_app.core.trail_names import ACCOUNT_FIELDS
from requests_app.lifecycle import gate
from requests_app.models import AuditEntry, ErasureUnderWay, Mention
from requests_app.operations import mentions

ERASED = "[erased]"
AT_ONCE = 50  # entries in one transaction


def pseudonym(user: int) -> str:
    """No account can be created with this name, since a name may not have a `#`."""
    return f"erased#{user}"


def of_requests(pks: Collection[int]) -> list[Mention]:
    """An id is no name, and stays. So a mention by id matters only for its entry's note."""
    found = mentions.only_of(pks)
    for mention, request in found:
        mention.path = None if mention.request == request.public_id else mention.path
    return [mention for mention, _ in found]


def erase_some(chosen: QuerySet[Mention]) -> int:
    """Call it again until it returns 0."""
    gate.lock_exclusive()  # Two erasures that change one entry must take turns.
    entries = list(chosen.values_list("entry", flat=True)[:AT_ONCE])
    return erase(chosen.filter(entry__in=entries))


def erase(chosen: Iterable[Mention]) -> int:
    """The caller must have locked the gate. Returns how many entries it changed."""
    by_entry = defaultdict(list)
    for mention in chosen:
        by_entry[mention.entry_id].append(mention)
    for pk, own in by_entry.items():
        row = AuditEntry.objects.filter(pk=pk or 0)
        entry: dict[str, Any] = dict(row.values("selector", "result", "note").get())
        for mention in own:
            if mention.path:
                _replace(entry, mention)
            if mention.is_subject and entry["note"]:
                entry["note"] = ERASED
        with _changing_the_trail():
            row.update(**entry)
        Mention.objects.filter(pk__in=[mention.pk for mention in own]).delete()
    return len(by_entry)


def written_by(user: User) -> QuerySet[AuditEntry]:
    """The entries that still have this actor's name."""
    return AuditEntry.objects.filter(user=user).exclude(actor=pseudonym(user.pk))


def erase_actor(user: User) -> int:
    """Call it again until it returns 0."""
    gate.lock_exclusive()
    some = AuditEntry.objects.filter(pk__in=list(written_by(user).values_list("pk", flat=True)[:AT_ONCE]))
    with _changing_the_trail():
        return some.update(actor=pseudonym(user.pk), note=Case(When(note="", then=Value("")), default=Value(ERASED)))


def _replace(entry: dict[str, Any], mention: Mention) -> None:
    *steps, last = mention.path
    holder: Any = entry
    for step in steps:
        holder = holder[step]
    is_account = not ACCOUNT_FIELDS.isdisjoint(mention.path)
    holder[last] = pseudonym(mention.user_id) if is_account and mention.user_id else ERASED


@contextmanager
def _changing_the_trail() -> Iterator[None]:
    """Call it in a transaction. The trail's trigger refuses any change while there is no such row."""
    permit = ErasureUnderWay.objects.create()
    yield
    permit.delete()
