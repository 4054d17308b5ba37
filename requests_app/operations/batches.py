"""Cancelling a batch, and seeing and deleting files. An operator's action leaves an audit entry."""

from django.db import transaction
from django.db.models import QuerySet

from requests_app.auth.callers import Actor, Caller
from requests_app.core import database
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Batch, File, Request
from requests_app.operations import aborting, audit


@transaction.atomic(savepoint=False)
def cancel(batch: Batch, actor: Actor) -> aborting.Outcome:
    """When it returns, no line of the batch runs or will start. Its files follow within moments. Safe to repeat."""
    cause = AbortCause(Request.Reason.REQUESTED, actor, audit.new_id() if actor.is_operator else None)
    lines = Request.objects.filter(batch=batch).among_live()
    outcome = aborting.stop_with_batches(lines, Batch.objects.filter(pk=batch.pk), cause)
    if actor.is_operator:
        result = {"changed": bool(outcome.cancelled)} | audit.stopped_result(outcome.stopped)
        audit.record(actor, audit.Action.BATCH_CANCEL, {"batch": batch.public_id}, result, cause.audit_id)
    return outcome


def visible_files(caller: Caller) -> QuerySet[File]:
    """A team's admins see its batches, but only operators see other people's files."""
    caller.require_no_token()
    return File.objects.available() if caller.can("view_request") else File.objects.available().filter(caller.scope())


def may_delete_file(caller: Caller, file: File) -> bool:
    return file.user_id == caller.user.pk or caller.can("erase")


@transaction.atomic(savepoint=False)
def delete_file(file: File, actor: Actor) -> None:
    """The file is gone for its readers at once. A batch that is running it keeps its lines until it ends."""
    File.objects.filter(pk=file.pk).update(is_whole=False, expires_at=database.now())
    if actor.user != file.user:
        selector = {"file": file.public_id, "user": file.user.get_username()}
        audit.record(actor, audit.Action.FILE_DELETE, selector, {"bytes": file.bytes})
