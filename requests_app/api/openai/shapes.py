"""OpenAI's JSON for usage, tool calls and logprobs. The websocket and the record use the same shapes."""

import hashlib
import json
import math
from typing import Any

from inference.interface.output import Logprob, Ranking
from requests_app.api import opaque
from requests_app.api.openai.tools import custom_input
from requests_app.lifecycle.outputs import OutputDelta
from requests_app.streaming.broker import FinalState


def usage(final: FinalState) -> dict[str, Any]:
    return {
        "prompt_tokens": final.prompt_tokens,
        "completion_tokens": final.completion_tokens,
        "total_tokens": final.prompt_tokens + final.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": final.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": final.reasoning_tokens,
            "accepted_prediction_tokens": final.accepted_prediction_tokens,
            "rejected_prediction_tokens": final.rejected_prediction_tokens,
        },
    }


def call_id(public_id: str, choice: int, call: dict[str, Any]) -> str:
    """A tool call's id. It is derived, and not stored, so every reading of a request gives the same id."""
    digest = hashlib.sha256(f"{public_id}/{choice}/{call['index']}".encode()).hexdigest()
    return f"call_{digest[:24]}{opaque.call_suffix(call)}"


def tool_calls(output: OutputDelta, public_id: str, choice: int) -> list[dict[str, Any]]:
    """The output's tool calls. Each has an `index`, as in a stream."""
    return [{"index": call["index"], "id": call_id(public_id, choice, call)} | _called(call) for call in output.calls]


def _called(call: dict[str, Any]) -> dict[str, Any]:
    extra = dict(call.get("extra", ()))
    function = extra.pop("function", {}) | {"name": call["name"], "arguments": call["arguments"]}
    if call.get("origin", {}).get("type") == "custom":
        return extra | {"type": "custom", "custom": {"name": call["name"], "input": custom_input(call["arguments"])}}
    return extra | {"type": "function", "function": function}


def parsed(arguments: str) -> dict[str, Any]:
    """A model can write a number such as 1e999, which no float holds. That is kept as its text."""
    return json.loads(arguments, parse_float=lambda text: float(text) if math.isfinite(float(text)) else text)


def logprobs(entries: list[Logprob]) -> list[dict[str, Any]]:
    """In the form of the chat route."""
    return [
        _token(token, logprob) | {"top_logprobs": [_token(*each) for each in top]} for token, logprob, top in entries
    ]


def prompt_logprobs(rankings: list[Ranking]) -> list[dict[str, Any] | None]:
    """In vLLM's form. Nothing predicts a prompt's first token, so that has null."""
    return [
        {str(token): {"logprob": p, "rank": rank, "decoded_token": token_text(text)} for token, text, p, rank in each}
        or None
        for each in rankings
    ]


def extras(output: OutputDelta, public_id: str, choice: int) -> dict[str, Any]:
    """Whatever the output has besides its text. Empty fields are left out."""
    fields: dict[str, Any] = {"reasoning": output.reasoning, "tool_calls": tool_calls(output, public_id, choice)}
    fields |= {"logprobs": logprobs(output.logprobs), "token_ids": output.token_ids, "refusal": output.refusal}
    fields["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
    if found := output.extras:
        parts = {
            "message": opaque.of_message(found),
            "choice": opaque.of_choice(found),
            "reply": opaque.of_reply(found),
        }
        fields["extra"] = {name: part for name, part in parts.items() if part}
    return {name: value for name, value in fields.items() if value}


def token_text(token: str) -> str:
    """`token` has the token's bytes as Latin-1. One that is only part of a character is written as OpenAI does."""
    data = token.encode("latin-1")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _token(token: str, logprob: float | None) -> dict[str, Any]:
    return {"token": token_text(token), "logprob": logprob, "bytes": list(token.encode("latin-1"))}
