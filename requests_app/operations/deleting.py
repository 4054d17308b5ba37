"""Deletes a response for its owner. Its texts go, and its record and counts stay."""

from django.db import transaction

from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from requests_app.core.writer import write_urgent, writer
from requests_app.models import PendingLine, Request
from requests_app.operations import aborting, retention
from requests_app.operations.selectors import Selector


def delete_response(request: Request, caller: Caller) -> None:
    """Aborts the response first if it is live. It is safe to repeat."""
    # A line is pending from its request's admission, so none becomes pending after this check.
    if PendingLine.objects.filter(request=request).exists():
        message = f"{request.public_id} is a line of a batch that has not stored its result yet."
        raise ApiError("invalid_value", f"{message} Delete it once the batch has ended, or cancel the batch first.")
    if request.is_live:
        actor = caller.as_actor("The response was deleted.")
        aborting.abort(Selector([request.public_id]), caller.abort_scope(), actor, write_urgent)
    writer.submit(_blank, request.pk).result()


@transaction.atomic(savepoint=False)
def _blank(pk: int) -> None:
    ended = Request.objects.filter(pk=pk, blanked_at=None, finished_at__isnull=False)
    retention.blank(list(ended.select_for_update(no_key=True).values_list("pk", flat=True)))
