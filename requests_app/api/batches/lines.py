"""Turns a line of a batch into a request, and the request, once it has ended, into a line of the results."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from requests_app.admission import calls, refusals
from requests_app.admission.fetching import Fetched, Unfetched
from requests_app.admission.requests import RequestContext
from requests_app.api import replies
from requests_app.api.batches.uploads import parse
from requests_app.api.control.stored_records import stored_input
from requests_app.api.decoding import one_call
from requests_app.api.openai.choices import ChatProtocol, ChoicesProtocol, CompletionProtocol, OpenAIProtocol
from requests_app.api.openai.responses import builder, stored_logprobs
from requests_app.api.openai.responses.views import ResponsesProtocol
from requests_app.api.pooling.views import EmbeddingProtocol
from requests_app.auth.callers import Caller
from requests_app.core import database, json_text, limits
from requests_app.core.errors import CODES, ApiError, as_api_error, invalid, quoted, texts_blanked
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import quotas
from requests_app.lifecycle.batches import Result
from requests_app.lifecycle.changes import PreparedRequest, Refusal
from requests_app.lifecycle.files import Line
from requests_app.models import Adapter, Batch, ModelRevision, Process, Request
from requests_app.models.fields import compact_json
from requests_app.streaming.snapshots import final_state

PROTOCOLS: dict[str, type[OpenAIProtocol]] = {
    "/v1/chat/completions": ChatProtocol,
    "/v1/completions": CompletionProtocol,
    "/v1/responses": ResponsesProtocol,
    "/v1/embeddings": EmbeddingProtocol,
}
_STOPPED: dict[str, tuple[str, str]] = {
    Batch.Status.CANCELLING: ("batch_cancelled", "The batch was cancelled before this line had ended."),
    Batch.Status.EXPIRING: ("batch_expired", "The batch's `completion_window` was over before this line had ended."),
}


def route_of(url: Any) -> Any:
    """Files and clients that were written for Azure leave out the `/v1`."""
    return f"/v1{url}" if isinstance(url, str) and f"/v1{url}" in PROTOCOLS else url


def must_wait(error: ApiError, batch: Batch) -> bool:
    """Whether the same line may be admitted later, as after a pause, a rate limit or a model's restart."""
    if error.code == "model_not_found":  # the alias by which the batch called its model has gone
        name = batch.model or ""
        base = Adapter.objects.served().filter(name=name).values_list("model", flat=True).first() or name
        return ModelRevision.objects.filter(name=base).exists() and not Process.objects.is_removed(base)
    return error.status in (429, 503) and not (error.code == "rate_limit_exceeded" and error.is_final)


def prepare(
    batch: Batch, caller: Caller, line: Line, fetched: Fetched | ApiError | None
) -> PreparedRequest | Refusal | Unfetched:
    """`fetched` is what came of fetching the line's URLs, once that has been tried."""
    protocol = PROTOCOLS[batch.endpoint]()
    blank = RequestContext(caller, batch=batch.pk, custom_id=line.custom_id)
    context = protocol.identify(blank, None)
    try:
        with one_call():
            sent = parse(line.data)
            context = protocol.identify(blank, sent.get("body"))
            call = calls.Call(context := replace(context, background=True, transport=Request.Transport.HTTP))
            _check_envelope(sent, batch)
            call.add(protocol.parse(context))
        if error := fetched if isinstance(fetched, ApiError) else calls.prepare_all(call, fetched).error:
            raise error
        for prepared in call.prepared:
            quotas.require_room_for_line(caller, prepared.model_columns["prompt_tokens"])
    except Exception as error:
        if database.is_outage(error):
            raise
        return refusals.describe(context, as_api_error(error))
    return Unfetched(call.wanted) if call.wanted else call.prepared[0]


def result(batch: Batch, request: Request, position: int) -> Result:
    """The line for an ended request. One that did not complete has its error, and its record has any text so far."""
    head = {"id": f"{_line_id(batch)}{position}", "custom_id": request.custom_id}
    line = partial(Line, position, request.custom_id, request.end_user)
    if request.status != Request.Status.COMPLETED:
        error = final_state(request, []).error or ApiError("request_aborted", "Its owner aborted it.").to_json()
    else:
        try:
            return Result(request, line(_success(batch, request, head)), is_success=True)
        except Exception as failure:
            if database.is_outage(failure):
                raise
            error = as_api_error(failure).to_json()
    response = {"status_code": CODES[error["code"]][0], "request_id": request.public_id, "body": {"error": error}}
    code, message = error["code"], error["message"]
    if request.abort_reason and request.finished_at and batch.stopping_at and request.finished_at >= batch.stopping_at:
        code, message = _STOPPED[batch.status]
    text = compact_json(head | {"response": response, "error": {"code": code, "message": message}})
    return Result(request, line(f"{text}\n".encode()), is_success=False)


def never_started(batch: Batch, names: Iterable[tuple[int, str | None, str | None]]) -> list[Line]:
    """The results for lines of a stopped batch, each given as its position, custom_id and end user."""
    code, message = _STOPPED[batch.status]
    end = compact_json({"response": None, "error": {"code": code, "message": message}}).removeprefix("{")
    start = f'{{"id":"{_line_id(batch)}'
    return [
        Line(position, name, end_user, f'{start}{position}","custom_id":{json.dumps(name)},{end}\n'.encode())
        for position, name, end_user in names
    ]


def _check_envelope(sent: dict[str, Any], batch: Batch) -> None:
    if sent.get("erased") is True:
        raise ApiError("texts_blanked", "This line was erased before it could run.")
    if str(sent.get("method", "POST")).upper() != "POST":
        raise invalid("method", f"must be POST, not {quoted(sent['method'])}")
    if route_of(sent.get("url", batch.endpoint)) != batch.endpoint:
        raise invalid("url", f"must be the batch's endpoint, {batch.endpoint}, not {quoted(sent['url'])}")
    if not isinstance(sent.get("body"), dict):
        raise invalid("body", f"must be an object, not {quoted(sent.get('body'))}")


def _success(batch: Batch, request: Request, head: dict[str, Any]) -> bytes:
    if request.blanked_at:
        raise texts_blanked(request.public_id)
    data = bytearray(replies.opening(head | {"error": None}, "response").encode())
    data += replies.opening({"status_code": 200, "request_id": request.public_id}, "body").encode()
    for part in _reply(PROTOCOLS[batch.endpoint](), request, Meter()):
        data += part.encode()
        if len(data) > limits.RESULT_BYTES:
            message = f"The result has more than the {limits.RESULT_BYTES} bytes that a line may have. Read its record."
            raise ApiError("body_too_large", message)
    return bytes(data + b"}}\n")


def _reply(protocol: OpenAIProtocol, request: Request, meter: Meter) -> Iterator[str]:
    if isinstance(protocol, ChoicesProtocol | EmbeddingProtocol):
        body = json_text.loads("".join(stored_input(request.pk, request.public_id, meter)))
        return protocol.stored_reply(request, body, meter)
    response = builder.build_stored(request, builder.stored_fields(request, meter), meter)
    return stored_logprobs.fill(json_text.pieces(response), meter)


def _line_id(batch: Batch) -> str:
    """The start of each result's id. Its position follows."""
    return f"batch_req_{batch.public_id.removeprefix('batch_')}_"
