"""Reads from the database what subscriptions have not been given yet, a bounded amount at a time."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NamedTuple

from requests_app.core import statements
from requests_app.core.errors import ApiError, texts_blanked
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import outputs
from requests_app.lifecycle.outputs import Piece, StoredChoice
from requests_app.models import Choice, Request
from requests_app.models.fields import unescaped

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


@dataclass(slots=True)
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


class Head(NamedTuple):
    """How far a request has come."""

    public_id: str
    user: int
    web: int | None  # the process that has its lease
    pieces: int
    has_ended: bool
    weights: str | None
    final: FinalState | None  # set if it has ended, and has one choice, whose pieces are all there is to send


_HEADS = statements.Select(
    [
        *("public_id", "user_id", "web_id", "request.pieces", "finished_at", "weights"),
        "CASE WHEN choice_count = 1 AND blanked_at IS NULL AND held = '' THEN finish_reason END",
        *(
            "status",
            "abort_reason",
            "aborter_id",
            "error",
            "prompt_tokens",
            "cached_tokens",
            "request.completion_tokens",
        ),
        *(f"coalesce({kind}_tokens, 0)" for kind in ("reasoning", "accepted_prediction", "rejected_prediction")),
    ],
    f"""FROM {Request._meta.db_table} AS request
    LEFT JOIN {Choice._meta.db_table} AS choice ON request_id = request.id AND "index" = 0
    WHERE {statements.among("public_id", "text")}""",
)
_time_of = lru_cache(maxsize=16)(statements.time_of)  # Requests that are aborted together end at the same time.


def read_heads(ids: Sequence[str]) -> list[Head]:
    """It takes one statement, so an abort of thousands of streams needs no read for each."""
    heads = []
    for public_id, user, web, pieces, ended, weights, finish_reason, *rest in _HEADS.run(statements.listed(ids)):
        final = None
        if ended and finish_reason:
            status, reason, aborter, error, prompt, cached, completion, reasoning, *drafts = rest
            error = json.loads(error) if error else None if aborter == user else _abort_error(reason)
            at = _time_of(ended)
            final = FinalState(
                status, [finish_reason], prompt, cached, completion, reason, error, reasoning, at, *drafts
            )
        heads.append(Head(public_id, user, web, pieces, bool(ended), weights and unescaped(weights), final))
    return heads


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
        error=request.error or (None if request.aborter_id == request.user_id else _abort_error(request.abort_reason)),
        reasoning_tokens=request.reasoning_tokens or 0,
        finished_at=request.finished_at,
        accepted_prediction_tokens=request.accepted_prediction_tokens or 0,
        rejected_prediction_tokens=request.rejected_prediction_tokens or 0,
    )


def completed_state(finish_reasons: list[str | None], counts: Sequence[int], finished_at: str) -> FinalState:
    """The final state of a request that a notice lists as completed."""
    prompt, cached, completion, reasoning, *drafts = counts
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
        *drafts,
    )


@cache
def _abort_error(reason: str | None) -> dict[str, Any] | None:
    """An abort is an error for the client, unless the request's owner asked for it."""
    return (
        ApiError("request_aborted", f"The request was aborted {_ABORT_REASONS[reason]}.").to_json() if reason else None
    )
