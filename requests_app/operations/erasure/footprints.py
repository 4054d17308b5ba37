"""All that is stored of a subject, found by references alone. A dry run lists it, and an erasure changes it.

A new column that can hold a name or a text belongs here, or in `core/trail_names.py` if it is a field of an audit
entry. `test_promises_machine.py` compares every table before and after each erasure.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Exists, OuterRef, Q, QuerySet

from requests_app.core import database, limits
from requests_app.lifecycle import files
from requests_app.models import (
    ApiKey,
    AuditEntry,
    Batch,
    Body,
    BrowserToken,
    Conversation,
    ConversationItem,
    File,
    FileLine,
    IdempotencyKey,
    Identity,
    Membership,
    Mention,
    Pause,
    Reference,
    Request,
    Tally,
    Webhook,
)
from requests_app.models.requests import RequestQuerySet
from requests_app.operations.erasure import trail

OVERLAP_BYTES = 16 * limits.NAME_LENGTH  # more than a field takes, with every character of its name escaped


@dataclass(frozen=True)
class Footprint:
    """The queries are lazy, so each step of an erasure finds what there is by then."""

    requests: RequestQuerySet
    lines: QuerySet[FileLine] = field(default_factory=FileLine.objects.none)  # each is replaced, in a file that stays
    files: QuerySet[File] = field(default_factory=File.objects.none)  # each is deleted
    conversations: QuerySet[Conversation] = field(default_factory=Conversation.objects.none)  # each is deleted
    turns_in: QuerySet[Conversation] = field(
        default_factory=Conversation.objects.none
    )  # each loses its added items and its metadata
    mentions: QuerySet[Mention] = field(default_factory=Mention.objects.none)
    references: QuerySet[Reference] = field(default_factory=Reference.objects.none)  # from their deleted records
    tallies: QuerySet[Tally] = field(default_factory=Tally.objects.none)
    tokens: QuerySet[BrowserToken] = field(default_factory=BrowserToken.objects.none)
    retries: QuerySet[IdempotencyKey] = field(default_factory=IdempotencyKey.objects.none)
    batches: QuerySet[Batch] = field(default_factory=Batch.objects.none)
    user: User | None = None

    def copies(self, pks: Collection[int]) -> list[int]:
        """The other responses that were given texts of these requests, `references` or `turns_in`, and still have them.

        Those refer to their output items, or are later turns of a conversation that has such texts, or continue any of
        these.
        """
        if self.user:  # Only its owner can continue a response.
            return []
        ids: dict[int, str] = {}
        for some in database.in_batches(list(pks)):
            admitted = Request.objects.filter(pk__in=some).exclude(status=Request.Status.REJECTED)
            responses = admitted.values_list("pk", "public_id", "endpoint")
            ids |= {pk: public_id for pk, public_id, endpoint in responses if endpoint == Request.Endpoint.RESPONSES}
        references = self._references_to(list(ids))
        for some in database.in_batches([each.request_id for each in references if each.request_id]):
            ids |= dict(Request.objects.filter(pk__in=some).values_list("pk", "public_id"))
        since = dict.fromkeys([*_ids(self.turns_in.all()), *_ids(self.conversations.all())], 0)
        for some in database.in_batches(sorted(ids)):
            for conversation, pk in (
                Request.objects.filter(pk__in=some).order_by("pk").values_list("conversation", "pk")
            ):
                since.setdefault(conversation, pk)
        for conversation in filter(None, since):
            turns = Request.objects.filter(conversation=conversation).values_list("pk", "public_id")
            ids |= {pk: public_id for pk, public_id in turns if pk > since[conversation]}
        # The earliest reference of each conversation comes last, and so is the one that stays.
        for conversation, at in {each.conversation: each.created_at for each in references if each.item}.items():
            later = Request.objects.filter(conversation=conversation, created_at__gte=at)
            ids |= dict(later.values_list("pk", "public_id"))
        newest = list(ids.values())
        while newest:
            children = (Request.objects.filter(continues__in=some) for some in database.in_batches(newest))
            found = {pk: name for rows in children for pk, name in rows.values_list("pk", "public_id") if pk not in ids}
            ids |= found
            newest = list(found.values())
        bodies = Body.objects.exclude(passage=None, conversation=None).values_list("pk", flat=True)
        others = database.in_batches(sorted(ids.keys() - pks))
        return sorted(pk for some in others for pk in bodies.filter(pk__in=some))

    def copied_items(self, pks: Collection[int]) -> dict[int, str]:
        """The ids, by primary key, of the added items that are copies of these requests' outputs."""
        found: dict[int, str] = {}
        for each in self._references_to(list(pks)):
            if each.item:
                copy = ConversationItem.objects.filter(conversation__public_id=each.conversation, public_id=each.item)
                found |= dict(copy.exclude(size=None).values_list("pk", "public_id"))
        return found

    def changes(self) -> dict[str, dict[str, Any]]:
        """For each kind of thing that an erasure would change, how many there are, and the ids of the first."""
        pks = list(self.requests.values_list("pk", flat=True))
        named = [each for each in trail.of_requests(pks) if each.path or (each.entry and each.entry.note)]
        entries = {each.entry_id for each in named} | set(self.mentions.values_list("entry", flat=True))
        if self.user:
            entries |= set(trail.written_by(self.user).values_list("pk", flat=True))
        found: dict[str, Iterable[Any]] = {
            "requests": _ids(self.requests),
            "later_responses": _public_ids(Request, self.copies(pks)),
            "files": _ids(self.files),
            "edited_files": _ids(File.objects.filter(pk__in=self.lines.values("file"))),
            "conversations": {*_ids(self.conversations.all()), *_ids(self.turns_in.all())},
            "conversation_items": self.copied_items(pks).values(),
            "batches": _ids(self.batches),
            "audit_entries": _public_ids(AuditEntry, list(filter(None, entries))),
            "usage_days": {day.isoformat() for day in self.tallies.values_list("day", flat=True)},
            "browser_tokens": map(str, _ids(self.tokens, "pk")),
            "idempotency_keys": _ids(self.retries, "key"),
        }
        if user := self.user:
            found |= {
                "accounts": [user.get_username()],
                "keys": _ids(ApiKey.objects.filter(user=user)),
                "webhooks": _ids(Webhook.objects.filter(user=user)),
                "memberships": _ids(Membership.objects.filter(user=user), "team__name"),
                "sign_on_links": _ids(Identity.objects.filter(user=user), "issuer"),
                "pauses": map(str, pauses_of(user)),
                "pause_notes": map(str, pause_notes_of(user)),
                "abort_notes": _ids(abort_notes_of(user)),
            }
        listed = {kind: sorted(ids) for kind, ids in found.items()}
        return {kind: {"count": len(ids), "ids": ids[: limits.ABORT_NAMES]} for kind, ids in listed.items() if ids}

    def _references_to(self, pks: list[int]) -> list[Reference]:
        """To these requests, and to the subject's deleted ones. The newest is first."""
        found = (each for some in database.in_batches(pks) for each in Reference.objects.filter(source__in=some))
        return sorted([*found, *self.references.all()], key=lambda each: each.created_at, reverse=True)


def of_user(user: User) -> Footprint:
    return Footprint(
        Request.objects.filter(user=user),
        files=File.objects.filter(user=user).exclude(filename="", expires_at=None),  # Those are gone already.
        conversations=Conversation.objects.filter(user=user),
        mentions=Mention.objects.filter(Q(user=user) | Q(pk__in=_of_end_users_sent_only_by(user).values("pk"))),
        references=Reference.objects.filter(user=user),
        tallies=Tally.objects.filter(by_end_user__in=[True], user=user).exclude(end_user=""),
        tokens=BrowserToken.objects.filter(user=user),
        retries=IdempotencyKey.objects.filter(user=user),
        batches=Batch.objects.filter(user=user),
        user=user,
    )


def of_end_user(name: str, sender: User | None) -> Footprint:
    sent = Q(user=sender) if sender else Q()
    named = Q(end_user=name) & sent
    requests, mentions = Request.objects.filter(named), Mention.objects.filter(end_user=name)
    tallies = Tally.objects.filter(by_end_user__in=[True], end_user=name)
    has_turn = Q(public_id__in=requests.values("conversation")) | Q(pk__in=mentions.values("conversation"))
    broken = File.objects.filter(pk__in=_unreadable_files_with(name, sent))
    lines = FileLine.objects.filter(end_user=name)
    return Footprint(
        requests,
        lines=lines.filter(file__user=sender) if sender else lines,
        files=broken,
        conversations=Conversation.objects.filter(named),
        turns_in=Conversation.objects.filter(has_turn, sent),
        mentions=(_of_end_users_sent_only_by(sender) if sender else mentions).filter(
            end_user=name, entry__isnull=False
        ),
        references=Reference.objects.filter(named),
        tallies=tallies.filter(sent),
        tokens=BrowserToken.objects.filter(named),
        retries=IdempotencyKey.objects.filter(named),
        batches=Batch.objects.filter(input_file__in=broken),
    )


def of_requests(ids: list[str]) -> Footprint:
    """A script's request that went on with one of these has a copy of its output, and so is erased with it."""
    newest, ids = ids, list(ids)
    while newest := [each for some in database.in_batches(newest) for each in _resumptions(some)]:
        ids += newest
    requests = Request.objects.filter(public_id__in=ids)
    return Footprint(requests, lines=FileLine.objects.filter(pk__in=lines_of(requests)))


def _resumptions(ids: Collection[str]) -> Iterable[str]:
    return _ids(Request.objects.filter(continues__in=ids, transport=Request.Transport.LIBRARY))


def lines_of(requests: RequestQuerySet) -> list[int]:
    """Their lines in the input and the results of their batches."""
    names = defaultdict(list)
    found: list[int] = []
    for batch, custom_id in requests.values_list("batch", "custom_id"):
        if batch and custom_id != trail.ERASED:
            names[batch].append(custom_id)
    for pk, *own in Batch.objects.filter(pk__in=names).values_list("pk", "input_file", "output_file", "error_file"):
        found += FileLine.objects.filter(file__in=own, custom_id__in=names[pk]).values_list("pk", flat=True)
    return found


def pauses_of(user: User) -> QuerySet[Pause]:
    return Pause.objects.filter(Q(user=user) | Q(key__user=user))


def pause_notes_of(user: User) -> QuerySet[Pause]:
    return Pause.objects.filter(author=user).exclude(note="")


def abort_notes_of(user: User) -> RequestQuerySet:
    """The records of others that have a note of theirs."""
    return Request.objects.filter(aborter=user).exclude(abort_note="").exclude(user=user)


def _of_end_users_sent_only_by(user: User) -> QuerySet[Mention]:
    """The trail keeps an end user's name for as long as another account has someone by it."""
    tables: list[QuerySet[Any]] = [Request.objects.all(), Tally.objects.filter(by_end_user__in=[True])]
    requests, tallies = (rows.filter(end_user=OuterRef("end_user")) for rows in tables)
    # An account may have most of all rows, so only the index of end users may be used.
    requests, tallies = (rows.alias(sender=database.unindexed("user")) for rows in (requests, tallies))
    mentions = Mention.objects.filter(end_user__isnull=False, entry__isnull=False)
    own = mentions.filter(Exists(requests.filter(sender=user.pk)) | Exists(tallies.filter(sender=user.pk)))
    return own.filter(~Exists(requests.exclude(sender=user.pk)), ~Exists(tallies.exclude(sender=user.pk)))


def _ids(rows: QuerySet[Any], column: str = "public_id") -> Iterable[Any]:
    return rows.values_list(column, flat=True)


def _public_ids(model: Any, pks: list[int]) -> Iterator[str]:
    for some in database.in_batches(pks):
        yield from _ids(model.objects.filter(pk__in=some))


def _unreadable_files_with(name: str, sent: Q) -> list[int]:
    """The files that name this very end user in a part that could not be read as lines, and so cannot be edited."""
    forms = (re.escape(json.dumps(name, ensure_ascii=escaped).encode(errors="ignore")) for escaped in (True, False))
    user_field, found = re.compile(rb'"(?:user|safety_identifier)"\s*:\s*(?:%b)' % b"|".join(forms)), []
    for file in File.objects.filter(sent, faults__isnull=False).values_list("pk", flat=True):
        start, before = 0, b""
        while file not in found and (lines := files.read_some(file, start)):
            # Without its zero bytes, UTF-16 reads as ASCII.
            data = before + b"".join(line.data for line in lines if line.custom_id is None).replace(b"\0", b"")
            found += [file] * bool(user_field.search(data))
            start, before = lines[-1].position + 1, data[-OVERLAP_BYTES:]
    return found
