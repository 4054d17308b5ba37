"""Reads the ended requests of a script, with the fields of the classes in `reins/library/results.py`."""

import base64
import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from inference.interface.output import Logprob
from inference.text.prompts import PromptEncoder
from requests_app.core import database, statements
from requests_app.core.errors import texts_blanked
from requests_app.lifecycle import outputs, vectors
from requests_app.lifecycle.outputs import OutputDelta, StoredChoice
from requests_app.models import Body, Request
from requests_app.streaming.snapshots import final_state

Json = dict[str, Any]
Decode = Callable[[int], str]

_REQUESTS = statements.SelectObjects(
    Request,
    "request",
    [
        *("id", "public_id", "user_id", "endpoint", "status", "finished_at", "blanked_at", "error"),
        *("abort_reason", "aborter_id", "prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens"),
        *("accepted_prediction_tokens", "rejected_prediction_tokens"),
    ],
    f"""FROM {Request._meta.db_table} AS request JOIN {Body._meta.db_table} AS body ON request_id = request.id
    WHERE {statements.among("request.id")} AND blanked_at IS NULL""",
    extra={
        "params": "body.params",
        "prompts": "body.prompts",
        "input": "CASE WHEN endpoint = 'completions' THEN body.input END",
    },
)


class Ended(NamedTuple):
    result: Json | None
    error: str | None = None
    is_aborted: bool = False
    tokens: int = 0  # that it generated, or embedded
    has_vectors: bool = False


def read(pks: Sequence[int], encoder: PromptEncoder) -> list[Ended]:
    decode = cache(lambda token: encoder.decode([token]))
    with database.read_snapshot():
        requests = {request.id: request for request in _REQUESTS.run(statements.listed(pks))}
        wholes = outputs.read_ended([pk for pk, request in requests.items() if not request.has_vectors])
        return [_read(requests.get(pk), wholes.get(pk, []), encoder, decode) for pk in pks]


def _read(
    request: Request | None,
    choices: list[tuple[StoredChoice, OutputDelta]],
    encoder: PromptEncoder,
    decode: Decode,
) -> Ended:
    if request is None:
        return Ended(None, texts_blanked("the request").message)
    prompt = json.loads(vars(request)["prompts"])[0]
    head = {"request_id": request.public_id, "prompt_token_ids": prompt, "num_cached_tokens": request.cached_tokens}
    error = final_state(request, []).error
    if request.has_vectors:
        if error:
            return Ended(None, error["message"], has_vectors=True)
        [vector] = vectors.read(request, 1)
        return Ended(head | {"outputs": base64.b64encode(vector.data).decode()}, tokens=len(prompt), has_vectors=True)
    params = json.loads(vars(request)["params"])
    text = json.loads(sent)["prompt"] if (sent := vars(request)["input"]) else encoder.decode(prompt)
    rankings = choices[0][1].prompt_logprobs if choices else []
    ranked = [[[token, logprob, rank, decode(token)] for token, _, logprob, rank in each] for each in rankings]
    result = head | {
        "prompt": text if isinstance(text, str) else None,
        "prompt_logprobs": ranked or None,
        "outputs": [_output(choice, output, params, encoder, decode) for choice, output in choices],
    }
    failure = error["message"] if error and request.status == Request.Status.FAILED else None
    return Ended(result, failure, request.status == Request.Status.ABORTED, request.completion_tokens)


def _output(choice: StoredChoice, output: OutputDelta, params: Json, encoder: PromptEncoder, decode: Decode) -> Json:
    has_logprobs = params["top_logprobs"] is not None
    return {
        "index": choice.number,
        "text": output.text,
        "token_ids": output.token_ids,
        "logprobs": [_position(each, decode) for each in output.logprobs] if has_logprobs else None,
        "finish_reason": choice.finish_reason,
        "stop_reason": _stop_reason(output.token_ids, params, encoder) if choice.finish_reason == "stop" else None,
    }


def _position(entry: Logprob, decode: Decode) -> list[list[Any]]:
    """The id, logprob, rank and text of the chosen token, and then of the likeliest others."""
    chosen, own, likeliest = entry
    ranked: dict[str, tuple[float | None, int | None]] = {chosen: (own, None)}
    ranked |= {token: (logprob, rank) for rank, (token, logprob) in enumerate(likeliest, 1)}
    return [[token := int(name.removeprefix("token_id:")), *ranked[name], decode(token)] for name in ranked]


def _stop_reason(tokens: list[int], params: Json, encoder: PromptEncoder) -> int | str | None:
    if not tokens or (tokens[-1] in encoder.card.end_tokens and not params["ignore_eos"]):
        return None
    if tokens[-1] in params["stop_token_ids"]:
        return tokens[-1]
    text = encoder.decode(tokens) if params["stop"] else ""
    return min(
        (stop for stop in params["stop"] if stop in text), key=lambda stop: text.find(stop) + len(stop), default=None
    )
