"""A record as lines of training data: for each choice, the exact tokens that the model read and wrote."""

from collections.abc import Iterator
from typing import Any

from requests_app.api import replies
from requests_app.api.control.stored_records import Record
from requests_app.core import json_text
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import bodies, outputs
from requests_app.models import Request

_OF_RECORD = ("label", "session", "custom_id", "model", "status", "created_at")
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("seed", "logprobs_mode"),
)


def as_lines(record: Record, meter: Meter) -> Iterator[str]:
    """A line is exact or it is absent, so a choice has none unless all of its token ids are stored and may be read."""
    summary = record.summary
    if not (record.shows_texts and record.choices) or summary["endpoint"] in Request.VECTOR_ENDPOINTS:
        return
    stored_params, stored_prompts = bodies.stored_body(record.pk)
    meter.count(len(stored_params or "") + len(stored_prompts or ""))
    if not (stored_params and (prompts := bodies.prompt_texts(stored_prompts))):
        return
    params = json_text.loads(stored_params)
    shared, sampling = {name: summary[name] for name in _OF_RECORD}, {name: params.get(name) for name in _SAMPLING}
    for choice in record.choices:
        tokens, logprobs = outputs.read_tokens(choice, meter)
        if len(tokens) != choice.completion_tokens:
            continue
        text = "".join(text for text, _ in outputs.each_piece(choice, record.has_ended, meter, with_marks=False))
        prompt_index = choice.number // params["n"]
        shared["sampling"] = sampling | {"seed": params["seed"] + prompt_index * params.get("seed_step", 0)}
        own = {"id": summary["id"], "index": choice.number, **shared, "finish_reason": choice.finish_reason}
        yield replies.opening(own | {"text": text}, "prompt_token_ids")
        yield prompts[prompt_index]
        sampled: dict[str, Any] = {
            "token_ids": tokens,
            "logprobs": None if params["top_logprobs"] is None else logprobs,
        }
        sampled["weight_versions"] = record.weight_versions(choice)
        yield f",{json_text.dumps(sampled).removeprefix('{')}\n"
