"""Removes a name from what others wrote: the audit trail, notes, file names and the metadata of batches."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any

from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.db.models import Q, TextField
from django.db.models.functions import Cast

from requests_app.core import database
from requests_app.models import (
    ApiKey,
    AuditEntry,
    Batch,
    Conversation,
    ErasureUnderWay,
    File,
    IdempotencyKey,
    Pause,
    Request,
)

ERASED = "[erased]"
# The fields of an entry that hold what users call things. All others hold Reins's own words and ids, which must stay.
_FREE_FIELDS = frozenset(["end_user", "label", "session", "req_ids", "q", "custom_id", "name", "subject", "email"])
_ACCOUNT_FIELDS = frozenset(["user", "username", "members", "admins", "first_name", "last_name"])


class Mentions:
    """Whole words only, so that erasing `ana` leaves `banana` alone."""

    def __init__(self, names: Collection[str], account: User | None = None) -> None:
        self._names, self._account = [name for name in names if name.strip()], account
        any_name = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(rf"(?<![^\W_])(?:{any_name})(?![^\W_])", re.IGNORECASE)

    def without(self, text: str) -> str:
        return self._pattern.sub(ERASED, text)

    def entries(self, labels: Collection[str]) -> list[int]:
        """The entries of the trail that may have one of the names, or that select by one of these labels."""
        found = Q(user=self._account) if self._account else Q(pk__in=[])
        found |= self._in_text("note") | self._in_json("selector_text") | self._in_json("result_text")
        texts = {f"{name}_text": Cast(name, TextField()) for name in ("selector", "result")}
        entries = AuditEntry.objects.alias(**texts)
        pks = set(entries.filter(found).values_list("pk", flat=True))
        if labels:
            naming = entries.filter(_contains_any("selector_text", [f'"{name}"' for name in _FREE_FIELDS]))
            selectors = naming.values_list("pk", "selector").iterator()
            pks.update(pk for pk, selector in selectors if self._in_fields(selector, labels) != selector)
        return sorted(pks)

    def remove_from_entries(self, pks: Collection[int], labels: Collection[str]) -> None:
        """`labels` are the erased requests' labels and sessions. The note of an entry about the person goes whole."""
        with _changing_the_trail():
            for entry in AuditEntry.objects.filter(pk__in=pks):
                selector, result = (self._in_fields(each, labels) for each in (entry.selector, entry.result))
                is_theirs = self._account is not None and entry.user_id == self._account.pk
                note = ERASED if entry.note and (is_theirs or selector != entry.selector) else self.without(entry.note)
                actor = pseudonym(self._account) if self._account and is_theirs else entry.actor
                AuditEntry.objects.filter(pk=entry.pk).update(selector=selector, result=result, note=note, actor=actor)
                stopped = [each["id"] for each in entry.result.get("stopped", ())] if note != entry.note else []
                for some in database.in_batches(stopped):  # each has a copy of the note
                    Request.objects.filter(public_id__in=some).exclude(abort_note="").update(abort_note=note)

    def remove_elsewhere(self) -> None:
        for pk, key in IdempotencyKey.objects.filter(self._in_text("key")).values_list("pk", "key"):
            if self.without(key) != key:
                IdempotencyKey.objects.filter(pk=pk).delete()
        for model, field in ((Pause, "note"), (File, "filename"), (ApiKey, "name"), (LogEntry, "object_repr")):
            rows: Any = model._default_manager
            most = model._meta.get_field(field).max_length  # type: ignore[union-attr]
            for pk, text in rows.filter(self._in_text(field)).values_list("pk", field):
                rows.filter(pk=pk).update(**{field: self.without(text)[:most]})
        for table, field in ((Batch, "metadata"), (Batch, "errors"), (File, "faults"), (Conversation, "metadata")):
            rows = table._default_manager
            for pk, value in (
                rows.alias(text=Cast(field, TextField())).filter(self._in_json("text")).values_list("pk", field)
            ):
                rows.filter(pk=pk).update(**{field: self._everywhere(value, keeps_keys=field != "metadata")})

    def _in_text(self, column: str) -> Q:
        # A column stores NUL and half surrogate pairs in its own way, so the search stops before them.
        return _contains_any(column, [re.split("[\0\ud800-\udfff]", name)[0] for name in self._names])

    def _in_json(self, column: str) -> Q:
        return _contains_any(column, [json.dumps(name)[1:-1] for name in self._names])

    def _in_fields(self, value: Any, labels: Collection[str], field: str = "") -> Any:
        if isinstance(value, dict):
            inherits = field in _FREE_FIELDS | _ACCOUNT_FIELDS
            return {name: self._in_fields(each, labels, field if inherits else name) for name, each in value.items()}
        if isinstance(value, list):
            return [self._in_fields(each, labels, field) for each in value]
        if isinstance(value, str) and field in _FREE_FIELDS:
            return ERASED if value in labels else self.without(value)
        is_account = self._account and field in _ACCOUNT_FIELDS and value in self._names
        return pseudonym(self._account) if self._account and is_account else value

    def _everywhere(self, value: Any, keeps_keys: bool) -> Any:
        if isinstance(value, dict):
            return {k if keeps_keys else self.without(k): self._everywhere(v, keeps_keys) for k, v in value.items()}
        if isinstance(value, list):
            return [self._everywhere(each, keeps_keys) for each in value]
        return self.without(value) if isinstance(value, str) else value


def pseudonym(user: User) -> str:
    """No account can be created with this name, since a name may not have a `#`."""
    return f"erased#{user.pk}"


def _contains_any(column: str, texts: list[str]) -> Q:
    return reduce(or_, (Q(**{f"{column}__icontains": text}) for text in texts), Q(pk__in=[]))


@contextmanager
def _changing_the_trail() -> Iterator[None]:
    """Call it in a transaction. The trail's trigger refuses any change while there is no such row."""
    permit = ErasureUnderWay.objects.create()
    yield
    permit.delete()
