"""The writes of an erasure. Each is one short transaction, and is safe to repeat."""

import json
from collections import defaultdict
from collections.abc import Sequence

from django.contrib.admin.models import LogEntry
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.db.models import F, Q, QuerySet

from requests_app.auth.callers import Actor
from requests_app.core import database
from requests_app.lifecycle import files, gate
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import (
    ApiKey,
    Batch,
    BrowserToken,
    Delivery,
    File,
    FileLine,
    IdempotencyKey,
    Membership,
    Pause,
    Request,
    Tally,
    Webhook,
)
from requests_app.models.fields import compact_json
from requests_app.models.requests import RequestQuerySet
from requests_app.operations import aborting, audit, identities, retention
from requests_app.operations.erasure.mentions import ERASED, pseudonym
from requests_app.reporting import usage

_ERASED_LINE = {"erased": True, "response": None, "error": {"code": "texts_blanked", "message": "It was erased."}}


def begin(
    requests: RequestQuerySet, user: User | None, end_user: str | None, actor: Actor, entry: tuple[dict, dict]
) -> int:
    """Stops the person's credentials and work, and writes the audit entry. Returns how many requests it aborted."""
    gate.lock_exclusive()
    batches = Batch.objects.filter(user=user) if user else Batch.objects.none()
    if user:
        User.objects.filter(pk=user.pk).update(is_active=False)
        ApiKey.objects.filter(user=user, revoked_at=None).update(revoked_at=database.now())
    if user or end_user:
        for model in (BrowserToken, IdempotencyKey):
            model.objects.filter(Q(user=user) if user else Q(end_user=end_user)).delete()
    cause = AbortCause(Request.Reason.REQUESTED, actor, audit.new_id())
    outcome = aborting.stop_with_batches(requests.among_live(), batches, cause)
    audit.record(actor, audit.Action.ERASE, entry[0], entry[1] | aborting.audit_result(outcome), cause.audit_id)
    return len(outcome.stopped)


def erase_requests(pks: Sequence[int], actor: Actor) -> None:
    gate.lock_exclusive()  # so that no batch is writing a result that it built from these texts
    rows = Request.objects.filter(pk__in=pks)
    locked = list(rows.select_for_update(no_key=True, of=("self",)).select_related("key", "team").order_by("pk"))
    # One may have been admitted while the erasure was starting.
    aborting.stop_with_batches(rows, Batch.objects.none(), AbortCause(Request.Reason.REQUESTED, actor))
    retention.blank(pks)
    usage.remove_end_users([request for request in locked if request.settled and request.end_user])
    rows.update(end_user=None, label=None, session=None, abort_note="")
    lines = defaultdict(list)
    for request in locked:
        if request.batch_id:
            lines[request.batch_id].append(request.custom_id)
    for batch in Batch.objects.filter(pk__in=lines):
        own_files = [batch.input_file_id, batch.output_file_id, batch.error_file_id]
        erase_lines(FileLine.objects.filter(file__in=own_files, custom_id__in=lines[batch.pk]))
    rows.exclude(batch=None).update(custom_id=ERASED)


def erase_lines(lines: QuerySet[FileLine]) -> int:
    """Puts a line that says so in the place of each. The other lines of their files stay as they are."""
    gate.lock_exclusive()  # so that no batch is admitting one of them
    found = list(lines.values_list("pk", "file", "position", "size"))
    for pk, file, position, size in found:
        name = f"erased-{position + 1}"
        data = f"{compact_json({'custom_id': name} | _ERASED_LINE)}\n".encode()
        FileLine.objects.filter(pk=pk).update(data=data, size=len(data), custom_id=name, end_user=None)
        File.objects.filter(pk=file, bytes__gte=size).update(bytes=F("bytes") + len(data) - size)
    return len(found)


def unreadable_files_with(name: str) -> list[int]:
    """The files that have the name in a part that could not be read as lines, and so cannot be edited."""
    forms = {json.dumps(name, ensure_ascii=escaped).encode(errors="ignore") for escaped in (True, False)}
    found = []
    for file in File.objects.filter(faults__isnull=False).values_list("pk", flat=True):
        start, before = 0, b""
        while (lines := files.read_some(file, start)) and file not in found:
            data = before + b"".join(line.data for line in lines if line.custom_id is None)
            found += [file] * any(form in data for form in forms)
            start, before = lines[-1].position + 1, data[-max(map(len, forms)) :]
    return found


def erase_tallies(tallies: QuerySet[Tally]) -> int:
    """For the end users of requests that have been deleted, whose totals are all that is left."""
    return usage.merge_end_users(list(tallies.exclude(end_user="").select_for_update().order_by("pk")[:500]))


def remove_belongings(user: User) -> None:
    Delivery.objects.filter(webhook__in=Webhook.objects.filter(user=user)).delete()
    for model in (Webhook, Membership, Pause):
        model.objects.filter(user=user).delete()
    ApiKey.objects.filter(user=user).update(name=ERASED)
    Batch.objects.filter(user=user).update(metadata=None, errors=None, waiting=None)
    File.objects.filter(user=user).update(filename="", faults=None, is_whole=False, expires_at=database.now())


def rename_aborter(user: User) -> int:
    aborted = Request.objects.filter(aborter=user).exclude(aborted_by=pseudonym(user))
    pks = list(aborted.values_list("pk", flat=True)[:1000])
    return Request.objects.filter(pk__in=pks).update(aborted_by=pseudonym(user), abort_note="")


def rename(user: User) -> None:
    """It comes last, so that an erasure that was interrupted can be run again under the same name."""
    Pause.objects.filter(actor=user.get_username()).update(actor=pseudonym(user))
    LogEntry.objects.filter(content_type__model="user", object_id=str(user.pk)).update(object_repr=pseudonym(user))
    identities.forget(user)
    user.groups.clear()
    user.user_permissions.clear()
    nothing = {"first_name": "", "last_name": "", "email": "", "last_login": None, "password": make_password(None)}
    User.objects.filter(pk=user.pk).update(username=pseudonym(user), is_staff=False, is_superuser=False, **nothing)
