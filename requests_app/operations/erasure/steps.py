"""The writes of an erasure. Each is one short transaction, and is safe to repeat.

Each takes the gate's lock first. So no batch is in the middle of a step, and two erasures take turns.
"""

from collections.abc import Sequence

from django.contrib.admin.models import LogEntry
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.db.models import F, Q, QuerySet

from requests_app.auth.callers import Actor
from requests_app.core import database
from requests_app.core.redaction import without_quotes
from requests_app.lifecycle import files, gate, images, passages
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import (
    ApiKey,
    Batch,
    Body,
    ConversationItem,
    Delivery,
    File,
    FileLine,
    Membership,
    Mention,
    Reference,
    Request,
    Tally,
    Webhook,
)
from requests_app.models.fields import compact_json
from requests_app.operations import aborting, accounts, audit, identities, mentions, retention
from requests_app.operations.erasure import footprints, trail
from requests_app.operations.erasure.footprints import Footprint
from requests_app.operations.erasure.trail import ERASED, pseudonym
from requests_app.reporting import usage

_ERASED_LINE = {"erased": True, "response": None, "error": {"code": "texts_blanked", "message": "It was erased."}}


def begin(footprint: Footprint, actor: Actor, selector: dict[str, str], counts: dict[str, int]) -> int:
    """Stops the person's credentials and work, and writes the audit entry. Returns how many requests it aborted."""
    gate.lock_exclusive()
    if user := footprint.user:
        if actor.caller:  # Whoever has the shell can make another superuser.
            accounts.require_another_superuser(user)
        User.objects.filter(pk=user.pk).update(is_active=False)
        ApiKey.objects.filter(user=user, revoked_at=None).update(revoked_at=database.now())
    footprint.tokens.delete()
    footprint.retries.delete()
    cause = AbortCause(Request.Reason.REQUESTED, actor, audit.new_id())
    outcome = aborting.stop_with_batches(footprint.requests.among_live(), footprint.batches, cause)
    audit.record(actor, audit.Action.ERASE, selector, counts | aborting.audit_result(outcome), cause.audit_id)
    return len(outcome.stopped)


def erase_requests(pks: Sequence[int], actor: Actor, kind: str) -> None:
    """`kind` is the subject's. What only these rows lead to is erased with them, or tied to their end user."""
    gate.lock_exclusive()
    rows = Request.objects.filter(pk__in=pks)
    locked = list(rows.select_for_update(no_key=True, of=("self",)).select_related("key", "team").order_by("pk"))
    # One may have been admitted while the erasure was starting.
    aborting.stop_with_batches(rows, Batch.objects.none(), AbortCause(Request.Reason.REQUESTED, actor))
    retention.blank(pks)
    trail.erase(trail.of_requests(pks))
    if kind == "end_user":
        mentions.keep_conversations(pks)
    elif kind == "req_ids":
        erase_lines(FileLine.objects.filter(pk__in=footprints.lines_of(rows)))
    usage.remove_end_users([request for request in locked if request.settled and request.end_user])
    rows.update(end_user=None, label=None, session=None, abort_note="")
    rows.exclude(batch=None).update(custom_id=ERASED)


def erase_copies(pks: Sequence[int], actor: Actor) -> None:
    """These responses keep their own input and output, and lose the earlier messages that they were given."""
    gate.lock_exclusive()
    rows = Request.objects.filter(pk__in=pks)
    list(rows.select_for_update(no_key=True).order_by("pk").values_list("pk"))
    aborting.stop_with_batches(rows, Batch.objects.none(), AbortCause(Request.Reason.REQUESTED, actor))
    passages.detach(pks)
    images.detach_inherited(pks)
    Body.objects.filter(request__in=pks).update(prompts=None, conversation=None)


def erase_items(pks: Sequence[int]) -> None:
    gate.lock_exclusive()
    ConversationItem.objects.filter(pk__in=pks).update(size=None, data=None)


def erase_lines(lines: QuerySet[FileLine]) -> int:
    """Puts a line that says so in the place of each. The other lines of their files stay as they are."""
    gate.lock_exclusive()
    found = list(lines.all().values_list("pk", "file", "position", "size"))
    files.lock(File.objects.filter(pk__in={file for _, file, _, _ in found}))
    for pk, file, position, size in found:
        name = f"erased-{position + 1}"
        data = f"{compact_json({'custom_id': name} | _ERASED_LINE)}\n".encode()
        if FileLine.objects.filter(pk=pk).update(data=data, size=len(data), custom_id=name, end_user=None):
            File.objects.filter(pk=file, bytes__gte=size).update(bytes=F("bytes") + len(data) - size)
    return len(found)


def erase_tallies(pks: Sequence[int]) -> None:
    gate.lock_exclusive()
    usage.remove_deleted_end_users(Tally.objects.filter(pk__in=pks))


def forget_turns(conversations: Sequence[int], end_user: str) -> None:
    Mention.objects.filter(conversation__in=conversations, end_user=end_user).delete()


def forget_references(references: QuerySet[Reference]) -> int:
    """Call it again until it returns 0."""
    gate.lock_exclusive()
    return Reference.objects.filter(pk__in=list(references.values_list("pk", flat=True)[:1000])).delete()[0]


def remove_files(footprint: Footprint) -> None:
    """The errors of a broken file's batches may quote its lines."""
    gate.lock_exclusive()
    for pk, errors in footprint.batches.filter(errors__isnull=False).values_list("pk", "errors"):
        redacted = [error | {"message": without_quotes(error["message"])} for error in errors or ()]
        Batch.objects.filter(pk=pk).update(errors=redacted)
    if footprint.user:
        footprint.batches.update(metadata=None, waiting=None)
    doomed = File.objects.filter(pk__in=files.lock(footprint.files))
    doomed.update(filename="", is_whole=False, expires_at=database.now())


def erase_abort_notes(user: User) -> int:
    gate.lock_exclusive()
    some = footprints.abort_notes_of(user).select_for_update(no_key=True).order_by(database.unindexed("pk"))
    return Request.objects.filter(pk__in=list(some.values_list("pk", flat=True)[:1000])).update(abort_note="")


def erase_account(user: User) -> None:
    """It comes last, so that an erasure that was interrupted can be run again under the same name."""
    gate.lock_exclusive()
    Delivery.objects.filter(webhook__in=Webhook.objects.filter(user=user)).delete()
    for model in (Webhook, Membership):
        model.objects.filter(user=user).delete()
    footprints.pauses_of(user).delete()
    footprints.pause_notes_of(user).update(note="")
    keys = ApiKey.objects.filter(user=user)
    keys.update(name=ERASED)
    # Django's admin keeps a log of its own, with the name that each object had.
    of_keys = Q(content_type__model="apikey", object_id__in=[str(pk) for pk in keys.values_list("pk", flat=True)])
    logged = LogEntry.objects.filter(Q(content_type__model="user", object_id=str(user.pk)) | of_keys)
    logged.update(object_repr=pseudonym(user.pk))
    identities.forget(user)
    user.groups.clear()
    user.user_permissions.clear()
    nothing = {"first_name": "", "last_name": "", "email": "", "last_login": None, "password": make_password(None)}
    User.objects.filter(pk=user.pk).update(username=pseudonym(user.pk), is_staff=False, is_superuser=False, **nothing)
