"""Reads from the database what subscriptions have not been given yet, a bounded amount at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from requests_app.core.errors import ApiError, texts_blanked
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import outputs
from requests_app.lifecycle.outputs import Piece, StoredChoice
from requests_app.models import Request

READ_BYTES = 2**17  # of stored output, in one read for all of its requests together

# A row with only these stands in for a Request here, because making a model instance costs several times as much.
_FIELDS = (
    *("pk", "public_id", "user_id", "status", "finished_at", "blanked_at", "abort_reason", "aborter_id", "error"),
    *("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens"),
    *("accepted_prediction_tokens", "rejected_prediction_tokens", "weights"),
)
_ABORT_REASONS: dict[str, str] = {
    Request.Reason.BUDGET: "while it waited for money",
    Request.Reason.REQUESTED: "by an operator",
    Request.Reason.DISCONNECT: "because its client was taken to have gone",
    Request.Reason.TIMEOUT: "because it reached its `timeout`",
    Request.Reason.SHUTDOWN: "because the server is shutting down",
}


@dataclass(frozen=True)
class FinalState:
    """How a request ended."""

    status: str
    finish_reasons: list[str | None]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    abort_reason: str | None
    error: dict[str, Any] | None  # why it failed, or was aborted without its owner asking
    reasoning_tokens: int
    finished_at: datetime | None
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


@dataclass(frozen=True)
class ChoiceSnapshot:
    first: int
    pieces: list[Piece]  # from `first` on
    finish_reason: str | None


@dataclass(frozen=True)
class Snapshot:
    choices: dict[int, ChoiceSnapshot]  # by index
    final: FinalState | None  # set if the request has ended, and nothing is left to read
    is_partial: bool = False  # more was stored than could be read at once
    size: int = 0  # of its pieces, in stored bytes
    weights: str | None = None


def read_snapshots(offsets: Mapping[str, Sequence[int] | None], most: int = READ_BYTES) -> dict[str, Snapshot]:
    """Returns what lies past each choice's offset, until about `most` bytes are read. With no offsets, none is read.

    Requests are read first, then choices, then chunks. So if a request is seen to have ended, its output is complete.
    """
    rows: Iterable[Any] = Request.objects.filter(public_id__in=offsets).values_list(*_FIELDS, named=True)
    requests = {request.public_id: request for request in rows}
    choices = outputs.stored_choices([request.pk for request in requests.values()]) if requests else {}
    snapshots = {}
    for public_id, starts in offsets.items():
        if request := requests.get(public_id):
            snapshots[public_id] = replace(_read(request, choices[request.pk], starts, most), weights=request.weights)
            most -= snapshots[public_id].size
    return snapshots


def _read(request: Request, choices: list[StoredChoice], starts: Sequence[int] | None, most: int) -> Snapshot:
    found, meter, is_blanked = {}, Meter(), request.blanked_at is not None
    for choice, start in zip(choices, () if is_blanked else starts or (), strict=False):
        pieces: list[Piece] = []
        while start + len(pieces) < choice.pieces and meter.total < most and not is_blanked:
            pieces += (more := outputs.read_some(choice, start + len(pieces), meter))
            is_blanked = not more  # That happened after the request was read.
        if is_blanked:
            break
        if start + len(pieces) < choice.pieces:
            found[choice.number] = ChoiceSnapshot(start, pieces, None)
            return Snapshot(found, None, is_partial=True, size=meter.total)
        reason = choice.finish_reason
        if not request.finished_at:
            reason = None if reason in ("abort", "error") else reason  # These are sent with the final state.
        elif choice.held and start <= choice.pieces:
            pieces.append(outputs.held_piece(choice))
        if pieces or reason:
            found[choice.number] = ChoiceSnapshot(start, pieces, reason)
    final = final_state(request, [choice.finish_reason for choice in choices]) if request.finished_at else None
    if final and is_blanked:  # No finish reason is sent, as the text is not whole.
        return Snapshot({}, replace(final, error=texts_blanked(request.public_id).to_json()))
    return Snapshot(found, final, size=meter.total)


def final_state(request: Request, finish_reasons: list[str | None]) -> FinalState:
    return FinalState(
        status=request.status,
        finish_reasons=finish_reasons,
        prompt_tokens=request.prompt_tokens,
        cached_tokens=request.cached_tokens,
        completion_tokens=request.completion_tokens,
        abort_reason=request.abort_reason,
        error=request.error or _abort_error(request),
        reasoning_tokens=request.reasoning_tokens or 0,
        finished_at=request.finished_at,
        accepted_prediction_tokens=request.accepted_prediction_tokens or 0,
        rejected_prediction_tokens=request.rejected_prediction_tokens or 0,
    )


def completed_state(finish_reasons: list[str | None], counts: Sequence[int], finished_at: str) -> FinalState:
    """The final state of a request that a notice lists as completed."""
    prompt, cached, completion, reasoning, *guesses = counts
    ended = datetime.fromisoformat(finished_at)
    return FinalState(
        Request.Status.COMPLETED.value,
        finish_reasons,
        prompt,
        cached,
        completion,
        None,
        None,
        reasoning,
        ended,
        *guesses,
    )


def _abort_error(request: Request) -> dict[str, Any] | None:
    """An abort is an error for the client, unless the request's owner asked for it."""
    if request.abort_reason is None or request.aborter_id == request.user_id:
        return None
    return ApiError("request_aborted", f"The request was aborted {_ABORT_REASONS[request.abort_reason]}.").to_json()
