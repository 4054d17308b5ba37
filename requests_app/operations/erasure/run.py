"""Runs the steps that erase a subject. Streams go on meanwhile."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from django.contrib.auth.models import User
from django.db import connection
from django.db.models import Q, QuerySet

from requests_app.auth.callers import Actor
from requests_app.core import database, wiping
from requests_app.core.errors import ApiError, quoted
from requests_app.core.writer import writer
from requests_app.lifecycle import files
from requests_app.operations import conversations
from requests_app.operations.erasure import footprints, steps, trail
from requests_app.operations.erasure.subjects import Subject

AT_ONCE = 50  # requests or lines in one transaction
BATCH_WAIT_SECONDS = 30
SHOWN_IDS = 20  # of each kind, in a description

_BUSY = "The database was too busy for all of the deleted bytes to be overwritten. Run the erasure again."


class Erasure:
    def __init__(self, subject: Subject, actor: Actor) -> None:
        self._subject, names = subject, [subject.end_user or ""]
        if user := subject.find_user(actor):
            self._footprint = footprints.of_user(user)
            names = [user.get_username(), user.email, user.first_name, user.last_name]
        elif subject.end_user:
            self._footprint = footprints.of_end_user(subject.end_user, subject.find_sender())
        else:
            self._footprint = footprints.of_requests(subject.req_ids or [])
        self._actor = replace(actor, note=_without(names, actor.note))

    @property
    def account(self) -> User | None:
        return self._footprint.user

    def count(self) -> dict[str, Any]:
        """What there is to erase now."""
        footprint = self._footprint
        found: dict[str, Any] = {
            "requests": footprint.requests.count(),
            "live_requests": footprint.requests.among_live().count(),
            "files": footprint.files.count(),
            "file_lines": footprint.lines.count(),
            "changes": footprint.changes(),
        }
        if ids := self._subject.req_ids:
            known = set(footprint.requests.values_list("public_id", flat=True))
            found["not_found"] = [name for name in dict.fromkeys(ids) if name not in known]
        elif end_user := self._subject.end_user:
            if not found["changes"]:
                sent = f" that {quoted(sender)} sent" if (sender := self._subject.sent_by) else ""
                message = f"No such end user: nothing{sent} is stored under the name {quoted(end_user)}."
                raise NoSuchEndUserError(message)
            senders = (
                rows.values_list("user__username", flat=True) for rows in (footprint.requests, footprint.tallies)
            )
            found["sent_by"] = sorted({name for names in senders for name in names.distinct()})
        return found

    def run(self) -> dict[str, Any]:
        """Do not call it on the writer's thread. If it is interrupted, run it again."""
        try:
            found = self.count()
        except NoSuchEndUserError as error:
            # This may repeat an erasure that had only the overwriting left to do.
            if database.is_postgresql() or _wipe():
                raise
            raise NoSuchEndUserError(f"{error.message} {_BUSY}") from None
        footprint, kind = self._footprint, self._subject.kind
        counts = {name: found[name] for name in ("requests", "files", "file_lines")}
        found["live_requests"] = _write(steps.begin, footprint, self._actor, {"erased": kind}, counts)
        _repeat(trail.erase_some, footprint.mentions)  # while the requests still say whose end users these are
        self._erase_lines()  # before the requests, so that no batch admits more of them
        pks = sorted(footprint.requests.values_list("pk", flat=True))
        self._erase_copies(pks)  # first, since after an interruption nothing would lead to them
        for some in database.in_batches(pks, AT_ONCE):
            _write(steps.erase_requests, some, self._actor, kind)
        self._erase_lines()  # and again, for any result that was written meanwhile
        self._erase_conversations(pks)
        _repeat(steps.forget_references, footprint.references)
        for some in _in_slices(footprint.tallies):  # last, since until then they show that the end user exists
            _write(steps.erase_tallies, some)
        is_whole = self._remove_files() if footprint.user or found["files"] else True
        if user := footprint.user:
            _repeat(trail.erase_actor, user)
            _repeat(steps.erase_abort_notes, user)
            _write(steps.erase_account, user)
        return found | {"overwritten": not database.is_postgresql() and _wipe() and is_whole}

    def _erase_lines(self) -> None:
        if self._subject.end_user:
            _repeat(steps.erase_lines, self._footprint.lines[:AT_ONCE])

    def _erase_copies(self, requests: list[int]) -> None:
        for some in database.in_batches(sorted(self._footprint.copied_items(requests)), AT_ONCE):
            _write(steps.erase_items, some)  # first, so that no new turn is given them
        for some in database.in_batches(self._footprint.copies(requests), AT_ONCE):
            _write(steps.erase_copies, some, self._actor)

    def _erase_conversations(self, requests: list[int]) -> None:
        shared = list(_in_slices(self._footprint.turns_in))
        for some in shared:
            _repeat(conversations.blank_texts, Q(pk__in=some), database.now())
        self._erase_copies(requests)  # those that were made meanwhile
        for some in _in_slices(self._footprint.conversations):
            _repeat(conversations.erase, Q(pk__in=some))
        for some in shared:
            _write(steps.forget_turns, some, self._subject.end_user)

    def _remove_files(self) -> bool:
        """A cancelled batch keeps its files until a web process has ended it. Returns False if none did in time."""
        _write(steps.remove_files, self._footprint)
        unfinished, deadline = self._footprint.batches.filter(finished_at=None), time.monotonic() + BATCH_WAIT_SECONDS
        while (is_waiting := unfinished.exists()) and time.monotonic() < deadline:
            time.sleep(0.1)
        _repeat(files.remove_some)
        return not is_waiting


class NoSuchEndUserError(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__("invalid_value", message, "end_user")


def describe(found: dict[str, Any]) -> str:
    """Sentences for what `count` or `run` has returned."""
    nouns = {"requests": "request", "files": "file", "file_lines": "line"}
    requests, whole, lines = (f"{found[name]} {noun}{'s' * (found[name] != 1)}" for name, noun in nouns.items())
    erased = f"{requests} ({found['live_requests']} live), {whole}, and {lines} in other files."
    if "overwritten" not in found:
        senders = found.get("sent_by")
        return f"This would erase {erased}" + (f" The end user was sent by {', '.join(senders)}." if senders else "")
    if found["overwritten"]:
        return f"Erased {erased} The bytes have left the database's files."
    if database.is_postgresql():
        return f"Erased {erased} PostgreSQL keeps deleted bytes on its disk until it reuses their space."
    return f"Erased {erased} {_BUSY}"


def list_changes(found: dict[str, Any]) -> list[str]:
    """A line for each kind of thing that would change."""
    return [
        f"{kind.replace('_', ' ').capitalize()} ({each['count']:,}): {', '.join(each['ids'][:SHOWN_IDS])}"
        + (", and more" if each["count"] > SHOWN_IDS else "")
        for kind, each in found["changes"].items()
    ]


def _without(names: list[str], note: str) -> str:
    """The erasure's own note is not stored yet, and would otherwise put the name back into the trail."""
    any_name = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True) if name.strip()) or "(?!)"
    return re.sub(rf"(?<![^\W_])(?:{any_name})(?![^\W_])", trail.ERASED, note, flags=re.IGNORECASE)


def _in_slices(rows: QuerySet[Any]) -> Iterator[Sequence[int]]:
    return database.in_batches(sorted(rows.values_list("pk", flat=True)), AT_ONCE)


def _wipe() -> bool:
    return wiping.wipe(connection.settings_dict["NAME"])


def _write(write: Callable[..., Any], *args: Any) -> Any:
    started = time.monotonic()
    result = writer.submit(write, *args).result()
    time.sleep((time.monotonic() - started) / 4)  # so that other processes get the database's lock too
    return result


def _repeat(write: Callable[..., Any], *args: Any) -> None:
    while _write(write, *args):
        pass
