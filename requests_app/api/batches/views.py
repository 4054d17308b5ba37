"""/v1/batches."""

import re
from datetime import timedelta
from functools import partial
from typing import Annotated, Any, Literal

from django.db.models import QuerySet
from pydantic import AfterValidator, BeforeValidator
from rest_framework.response import Response

from requests_app.api.aborts import NoteBody
from requests_app.api.base import ApiView
from requests_app.api.batches import files, listing
from requests_app.api.batches.lines import route_of
from requests_app.api.batches.listing import timestamp
from requests_app.api.schemas import INTEGER, OBJECT, TEXT, literal, nullable, obj, operation
from requests_app.api.validation import Body, Length, ShortText, require_short
from requests_app.auth.callers import Caller
from requests_app.core import limits, threads
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.core.writer import write_urgent, writer
from requests_app.lifecycle import batches
from requests_app.models import Batch, File
from requests_app.operations.batches import cancel

METADATA_BYTES = 2**14
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_TIMES = ("in_progress", "finalizing", "cancelling", "completed", "failed", "expired", "cancelled")
_BATCH = obj(
    {f"{name}_at": nullable(INTEGER) for name in _TIMES}
    | dict.fromkeys(["output_file_id", "error_file_id", "model", "waiting", "team"], nullable(TEXT))
    | dict.fromkeys(["errors", "metadata", "usage"], nullable(OBJECT)),
    **dict.fromkeys(["id", "endpoint", "input_file_id", "completion_window", "status", "user"], TEXT),
    object=literal("batch"),
    created_at=INTEGER,
    expires_at=INTEGER,
    request_counts=obj(total=INTEGER, completed=INTEGER, failed=INTEGER),
)


def _window(text: str) -> timedelta:
    found = re.fullmatch("([1-9][0-9]{0,6})([smhd])", text)
    if not found or (window := timedelta(**{_UNITS[found[2]]: int(found[1])})) > limits.BATCH_WINDOW:
        raise ValueError(f"must be a time of up to {limits.BATCH_WINDOW.days}d, such as 24h, not {quoted(text)}")
    return window


class BatchBody(Body):
    input_file_id: ShortText
    endpoint: Annotated[
        Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"], BeforeValidator(route_of)
    ]
    completion_window: Annotated[str, Length(16), AfterValidator(lambda text: _window(text) and text)] = "24h"
    metadata: dict[str, Any] | None = None
    output_expires_after: dict[str, Any] | None = None

    def model_post_init(self, context: Any) -> None:
        require_short(self.metadata, METADATA_BYTES, "metadata")
        keep = self.output_expires_after and self.output_expires_after.get("seconds")
        if self.output_expires_after is not None and not (type(keep) is int and 0 < keep < 10**9):
            raise invalid("output_expires_after.seconds", f"must be a whole number from 1 up, not {quoted(keep)}")


def start(caller: Caller, body: BatchBody) -> Batch:
    """Call it on the writer."""
    file = files.find(File.objects.available().filter(caller.scope()), body.input_file_id, "input_file_id")
    if file.purpose != "batch":
        raise invalid("input_file_id", "names a batch's results. Upload a file of requests")
    fields = {name: getattr(body, name) for name in ("endpoint", "completion_window", "metadata")}
    keep = body.output_expires_after and body.output_expires_after["seconds"]
    return batches.create(caller, file, _window(body.completion_window), keep_output_seconds=keep, **fields)


class BatchesView(ApiView):
    @operation("list_batches", "List batches", listing.page_of(_BATCH), query=listing.QUERY)
    def get(self, request: Any) -> Response:
        return listing.page(_visible(self.caller), request.query_params, partial(_describe, self.caller), 20)

    @operation(
        "create_batch",
        "Start a batch",
        _BATCH,
        BatchBody,
        {"input_file_id": "FILE_ID", "endpoint": "/v1/chat/completions"},
    )
    def post(self, request: Any) -> Response:
        caller = self.caller
        caller.require_no_token()
        caller.require_generation()
        batch = writer.submit(start, caller, BatchBody.read(self.read_body())).result()
        request.scope["runtime"].batches.wake(batch)
        return Response(_describe(caller, batch))


class BatchView(ApiView):
    @operation("read_batch", "Describe a batch", _BATCH)
    def get(self, request: Any, public_id: str) -> Response:
        return Response(_describe(self.caller, _find(self.caller, public_id)))


class BatchCancelView(ApiView):
    post_threads = threads.aborts

    @operation("cancel_batch", "Cancel a batch, and keep what is finished", _BATCH, NoteBody)
    def post(self, request: Any, public_id: str) -> Response:
        note, caller = NoteBody.read(self.read_body(empty={})).note, self.caller
        batch = _find(caller, public_id)
        if not caller.batches("abort_request").filter(pk=batch.pk).exists():
            raise ApiError("permission_denied", "You may see this batch, but not cancel it.")
        write_urgent(cancel, batch, caller.as_actor(note))
        request.scope["runtime"].batches.wake(batch)
        return Response(_describe(caller, _find(caller, public_id)))


def _visible(caller: Caller) -> QuerySet[Batch]:
    caller.require_no_token()
    return caller.batches("view_request").select_related("user", "team", "input_file", "output_file", "error_file")


def _find(caller: Caller, public_id: str) -> Batch:
    visible = _visible(caller)
    if not public_id.isprintable() or (batch := visible.filter(public_id=public_id).first()) is None:
        raise ApiError("not_found", f"There is no batch {quoted(public_id)}.")
    return batch


def _describe(caller: Caller, batch: Batch) -> dict[str, Any]:
    is_cancelled = batch.status in (Batch.Status.CANCELLING, Batch.Status.CANCELLED)
    times = {
        "in_progress": batch.created_at if batch.total else None,
        "cancelling": batch.stopping_at if is_cancelled else None,
        "finalizing": batch.stopping_at or batch.finished_at if batch.total and not is_cancelled else None,
    } | ({batch.status: batch.finished_at} if batch.finished_at else {})
    return {
        "id": batch.public_id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "status": batch.status,
        "errors": batch.errors and {"object": "list", "data": batch.errors},
        "input_file_id": batch.input_file.public_id,
        "output_file_id": str(batch.output_file) if batch.finished_at and batch.completed else None,
        "error_file_id": str(batch.error_file) if batch.finished_at and batch.failed else None,
        "completion_window": batch.completion_window,
        "created_at": timestamp(batch.created_at),
        "expires_at": timestamp(batch.expires_at),
        **{f"{name}_at": timestamp(times.get(name)) for name in _TIMES},
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": {
            "input_tokens": batch.prompt_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.prompt_tokens + batch.completion_tokens,
        },
        "metadata": batch.metadata if caller.may_read(batch.user_id, batch.key_id) else None,
        "user": batch.user.get_username(),
        "team": batch.team and batch.team.name,
        "waiting": batch.waiting,
    }
