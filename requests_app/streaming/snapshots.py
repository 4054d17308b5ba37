"""Reads from the database the output and the final states that subscriptions have not had from notices."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from requests_app.core.errors import ApiError, texts_blanked
from requests_app.lifecycle import outputs
from requests_app.lifecycle.pieces import Piece
from requests_app.models import Choice, Request

_ABORT_REASONS: dict[str, str] = {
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


@dataclass(frozen=True)
class ChoiceSnapshot:
    first: int
    pieces: list[Piece]  # from `first` on
    finish_reason: str | None


@dataclass(frozen=True)
class Snapshot:
    choices: list[ChoiceSnapshot]
    final: FinalState | None


def read(offsets: dict[str, list[int]]) -> dict[str, Snapshot]:
    """Returns what lies past each choice's offset, for the requests that have ended or have new pieces.

    Requests are read first, then choices, then chunks. So if a request is seen to have ended, its output is complete.
    """
    heads = Request.objects.filter(public_id__in=offsets).values_list("pk", "public_id", "finished_at", "pieces")
    changed = [pk for pk, public_id, finished_at, count in heads if finished_at or count != sum(offsets[public_id])]
    if not changed:
        return {}
    requests = Request.objects.in_bulk(changed)
    choices = list(Choice.objects.filter(request__in=changed).order_by("index"))
    starts = {choice.pk: offsets[requests[choice.request_id].public_id][choice.index] for choice in choices}
    stored = outputs.read(choices, starts)

    found: dict[int, list[ChoiceSnapshot]] = defaultdict(list)
    blanked = {pk for pk, request in requests.items() if request.blanked_at}
    for choice in choices:
        pieces, reason = stored[choice.pk], choice.finish_reason
        if starts[choice.pk] + len(pieces) < choice.pieces:  # it was blanked after its request was read
            blanked.add(choice.request_id)
        if requests[choice.request_id].is_live:
            reason = None if reason in ("abort", "error") else reason  # these are sent with the final state
        elif choice.held and starts[choice.pk] <= choice.pieces:
            pieces.append(outputs.held_piece(choice))
        found[choice.request_id].append(ChoiceSnapshot(starts[choice.pk], pieces, reason))
    snapshots = {}
    for pk, request in requests.items():
        final = None if request.is_live else final_state(request, [choice.finish_reason for choice in found[pk]])
        if final and pk in blanked:  # no finish reason is sent, as the text is not whole
            found[pk], final = [], replace(final, error=texts_blanked(request.public_id).to_json())
        snapshots[request.public_id] = Snapshot(found[pk], final)
    return snapshots


def final_state(request: Request, finish_reasons: list[str | None]) -> FinalState:
    return FinalState(
        status=request.status,
        finish_reasons=finish_reasons,
        prompt_tokens=request.prompt_tokens,
        cached_tokens=request.cached_tokens,
        completion_tokens=request.completion_tokens,
        abort_reason=request.abort_reason,
        error=request.error or _abort_error(request),
    )


def _abort_error(request: Request) -> dict[str, Any] | None:
    """An abort is an error for the client, unless the request's owner asked for it."""
    if request.abort_reason is None or request.aborter_id == request.user_id:
        return None
    return ApiError("request_aborted", f"The request was aborted {_ABORT_REASONS[request.abort_reason]}.").to_json()
