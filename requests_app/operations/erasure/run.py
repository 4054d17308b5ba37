"""Finds what there is of a person, and runs the steps that erase it. Streams go on meanwhile."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from django.contrib.auth.models import User
from django.db import connection
from django.db.models import Q

from requests_app.auth.callers import Actor
from requests_app.core import database, wiping
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.core.writer import writer
from requests_app.lifecycle import files
from requests_app.models import Batch, File, FileLine, Request, Tally
from requests_app.models.requests import RequestQuerySet
from requests_app.operations import conversations, retention
from requests_app.operations.erasure import steps
from requests_app.operations.erasure.mentions import Mentions

AT_ONCE = 50  # requests, lines or entries in one transaction
BATCH_WAIT_SECONDS = 30


@dataclass(frozen=True)
class Subject:
    """Whom or what to erase. Exactly one field is given."""

    end_user: str | None = None
    user: str | None = None
    req_ids: list[str] | None = None

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None]
        if not given:
            raise ApiError("missing_field", "Send one of `end_user`, `user` and `req_ids`.", "end_user")
        if len(given) > 1:
            raise invalid(given[1], f"cannot be sent with `{given[0]}`")
        if not getattr(self, given[0]):
            raise invalid(given[0], "is empty")

    @property
    def kind(self) -> str:
        return "user" if self.user else "end_user" if self.end_user else "req_ids"


class Erasure:
    def __init__(self, subject: Subject, actor: Actor) -> None:
        self._subject, self._user = subject, _find_user(subject.user, actor) if subject.user else None
        user, names = self._user, [subject.end_user or ""]
        if user:
            names = [user.get_username(), user.email, user.get_full_name()]
        self._mentions = Mentions(names, user)
        self._actor = replace(actor, note=self._mentions.without(actor.note))

    def count(self) -> dict[str, Any]:
        """What there is to erase now."""
        requests, user, end_user = self._requests(), self._user, self._subject.end_user
        found: dict[str, Any] = {
            "requests": requests.count(),
            "live_requests": requests.among_live().count(),
            "files": File.objects.available().filter(user=user).count() if user else 0,
            "file_lines": FileLine.objects.filter(end_user=end_user).count() if end_user else 0,
        }
        if ids := self._subject.req_ids:
            known = set(requests.values_list("public_id", flat=True))
            found["not_found"] = [name for name in dict.fromkeys(ids) if name not in known]
        return found

    def run(self) -> dict[str, Any]:
        """Do not call it on the writer's thread. If it is interrupted, run it again."""
        found, user, end_user = self.count(), self._user, self._subject.end_user
        entry = {"erased": self._subject.kind}, {name: found[name] for name in ("requests", "files", "file_lines")}
        found["live_requests"] = _write(steps.begin, self._requests(), user, end_user, self._actor, entry)
        self._erase_lines()  # before the requests, so that no batch admits more of them
        self._erase_requests()
        self._erase_lines()  # and again, for any result that was written meanwhile
        if user or end_user:
            tallies = Tally.objects.filter(
                by_end_user__in=[True], **({"user": user} if user else {"end_user": end_user})
            )
            _repeat(steps.erase_tallies, tallies)
            _repeat(conversations.erase, Q(user=user) if user else Q(end_user=end_user))
        if user:
            _write(steps.remove_belongings, user)
            _repeat(steps.rename_aborter, user)
        elif end_user and (unreadable := steps.unreadable_files_with(end_user)):
            found["files"] = _write(retention.expire_files, File.objects.filter(pk__in=unreadable))
        is_whole = self._remove_files() if user or found["files"] else True
        _write(self._mentions.remove_elsewhere)
        if user:
            _write(steps.rename, user)
        is_wiped = not database.is_postgresql() and wiping.wipe(connection.settings_dict["NAME"])
        return found | {"overwritten": is_wiped and is_whole}

    def _requests(self) -> RequestQuerySet:
        subject = self._subject
        if subject.req_ids:
            return Request.objects.filter(public_id__in=subject.req_ids)
        return Request.objects.filter(**({"user": self._user} if self._user else {"end_user": subject.end_user}))

    def _erase_lines(self) -> None:
        if end_user := self._subject.end_user:
            _repeat(lambda: steps.erase_lines(FileLine.objects.filter(end_user=end_user)[:AT_ONCE]))

    def _erase_requests(self) -> None:
        rows = list(self._requests().values_list("pk", "label", "session"))
        labels = {name for _, *names in rows for name in names if name}
        # The trail comes first, since the labels that it may have are known only until the requests are erased.
        for some in database.in_batches(self._mentions.entries(labels), AT_ONCE):
            _write(self._mentions.remove_from_entries, some, labels)
        for some in database.in_batches([pk for pk, _, _ in rows], AT_ONCE):
            _write(steps.erase_requests, some, self._actor)

    def _remove_files(self) -> bool:
        """A cancelled batch keeps its files until a web process has ended it. Returns False if none did in time."""
        unfinished = Batch.objects.filter(user=self._user, finished_at=None) if self._user else Batch.objects.none()
        deadline = time.monotonic() + BATCH_WAIT_SECONDS
        while (is_waiting := unfinished.exists()) and time.monotonic() < deadline:
            time.sleep(0.1)
        _repeat(files.remove_some)
        return not is_waiting


def describe(found: dict[str, Any]) -> str:
    """Sentences for what `count` or `run` has returned."""
    nouns = {"requests": "request", "files": "file", "file_lines": "line"}
    requests, whole, lines = (f"{found[name]} {noun}{'s' * (found[name] != 1)}" for name, noun in nouns.items())
    erased = f"{requests} ({found['live_requests']} live), {whole}, and {lines} in other files."
    if "overwritten" not in found:
        return f"This would erase {erased}"
    if found["overwritten"]:
        return f"Erased {erased} The bytes have left the database's files."
    if database.is_postgresql():
        return f"Erased {erased} PostgreSQL keeps deleted bytes on its disk until it reuses their space."
    return f"Erased {erased} The database was too busy for all of the bytes to be overwritten. Run an erasure again."


def _find_user(name: str, actor: Actor) -> User:
    if not name.isprintable() or (user := User.objects.filter(username=name).first()) is None:
        raise invalid("user", f"is {quoted(name)}, and there is no such user")
    if user == actor.user:
        raise invalid("user", "is you. Ask another operator, or use `reins erase`")
    if (
        actor.user
        and not actor.user.is_superuser
        and (user.is_superuser or not actor.user.has_perms(user.get_all_permissions()))
    ):
        raise ApiError("permission_denied", f"{user} has permissions that you lack, so you may not erase them.", "user")
    return user


def _write(write: Callable[..., Any], *args: Any) -> Any:
    started = time.monotonic()
    result = writer.submit(write, *args).result()
    time.sleep((time.monotonic() - started) / 4)  # so that other processes get the database's lock too
    return result


def _repeat(write: Callable[..., Any], *args: Any) -> None:
    while _write(write, *args):
        pass
