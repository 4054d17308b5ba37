"""What each kind of server is sent, so that a request's settings mean there what they mean to the local engine."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from inference.interface.card import FEATURES, PENALTIES
from inference.interface.params import SamplingParams
from inference.text import validation
from inference.text.processor import OutputProcessor

LLAMA_CPP, SGLANG, VLLM, REINS = "llamacpp", "sglang", "vllm", "reins"

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature can overflow
MOST_BIAS = 100

_NEVER_PASSED_ON = ["thinking_before_schema", "ranked_prompt_logprobs"]
_LACKING = {
    LLAMA_CPP: ["presence_penalty", "frequency_with_repetition_penalty"],
    SGLANG: ["repetition_penalty_above_2", "allowed_token_ids", "return_tokens_as_token_ids", "constraints"],
}
_CHARACTER_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r" \t\n\r"}


@dataclass(frozen=True)
class UpstreamModel:
    """What the upstream says that it serves."""

    name: str
    kind: str  # which server it is, by the model's `owned_by`
    max_length: int | None
    slots: int | None
    extra_body: dict[str, Any] = field(default_factory=dict)  # the operator's, for every call

    @property
    def takes_salt(self) -> bool:
        return self.kind in (VLLM, SGLANG, REINS)

    def features(self, of_model: list[str]) -> list[str]:
        others = [feature for feature in FEATURES if feature not in PENALTIES]
        lacking = _NEVER_PASSED_ON if self.kind in (VLLM, SGLANG, REINS) else others
        return [feature for feature in of_model if feature not in lacking + _LACKING.get(self.kind, [])]

    def can_continue(self, params: SamplingParams) -> bool:
        """Whether a second call, with the output so far in its prompt, would sample as the first would have."""
        forgets_frequency = params.frequency_penalty and self.kind not in (LLAMA_CPP, SGLANG, REINS)
        forgets_repetition = params.repetition_penalty != 1 and self.kind == SGLANG  # it counts only the output
        return not (params.is_constrained or params.presence_penalty or forgets_frequency or forgets_repetition)

    def body(
        self, processor: OutputProcessor, output: list[int], max_tokens: int, markers: list[str]
    ) -> dict[str, Any]:
        """The call that continues `output`. `markers` are the special tokens that its text must keep.

        It gives every setting, since each server has its own defaults, but no stop strings, which Reins matches itself.
        """
        params, scope = processor.params, processor.request.cache_scope
        done = processor.token_count if output else 0
        # SGLang mixes the position into its randomness. The others start a call's afresh, and would repeat it.
        seed = hashlib.sha256(f"{processor.seed}/{processor.ordinal}/{0 if self.kind == SGLANG else done}".encode())
        sent = {
            "model": self.name,
            "prompt": processor.prompt + output,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "return_token_ids": True,
            "seed": int.from_bytes(seed.digest()[:4]) >> 1,
            "temperature": params.temperature if params.temperature >= GREEDY_BELOW else 0,
            "top_k": params.top_k if 0 < params.top_k < 2**30 else -1,
            "top_p": max(params.top_p, 1e-6),
            "min_p": params.min_p,
            "repetition_penalty": params.repetition_penalty,
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            "ignore_eos": params.ignore_eos and not params.is_constrained,
            "logit_bias": self._biases(params, processor.prompt, output) or None,
            "stop_token_ids": params.stop_token_ids or None,
            "allowed_token_ids": params.allowed_token_ids or None,
            "structured_outputs": dict([params.constraint]) if params.constraint else None,
            "return_tokens_as_token_ids": (params.return_tokens_as_token_ids and params.top_logprobs is not None)
            or None,
            "min_tokens": min(max_tokens, max(0, params.min_tokens - done)) or None,
            "cache_salt": hashlib.sha256(scope.encode()).hexdigest() if scope else None,
            "logprobs": None if params.top_logprobs is None else max(1, params.top_logprobs),
            "echo": (params.echoes and params.top_logprobs is not None and not processor.pieces) or None,
        }
        if self.kind == LLAMA_CPP:
            sent |= _for_llama_cpp(params, len(processor.prompt) + len(output) + max_tokens, markers)
        elif params.schema is not None:
            schema = {"name": "output", "schema": params.schema}
            sent["response_format"] = {"type": "json_schema", "json_schema": schema}
        return {name: value for name, value in sent.items() if value is not None} | self.extra_body

    def _biases(self, params: SamplingParams, prompt: list[int], output: list[int]) -> dict[int, float]:
        """The frequency penalty must count the choice's output and nothing else. Biases make up the difference.

        llama.cpp counts the prompt too. The others count only the call's own output. vLLM is sent no biases for that,
        because in some configurations it refuses them.
        """
        biases, penalty = dict(params.logit_bias), params.frequency_penalty
        if penalty and self.kind == LLAMA_CPP:
            for token, count in Counter(prompt).items():
                biases[token] = biases.get(token, 0) + penalty * count
        elif penalty and self.kind in (SGLANG, REINS):
            for token, count in Counter(output).items():
                biases[token] = max(-MOST_BIAS, min(MOST_BIAS, biases.get(token, 0) - penalty * count))
        return biases


def _for_llama_cpp(params: SamplingParams, length: int, markers: list[str]) -> dict[str, Any]:
    """Its own order of samplers has the temperature last, and its flags can turn on others, or a grammar."""
    sent = {
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
        "mirostat": 0,
        "dynatemp_range": 0,
        "repeat_penalty": params.repetition_penalty,
        "repeat_last_n": length,
        "timings_per_token": True,
        "preserved_tokens": markers or None,
    }
    if params.schema is None:
        return sent | {"grammar": ""}
    return sent | {"json_schema": validation.rewritten(params.schema, _with_plain_pattern)}


def _with_plain_pattern(schema: validation.Schema) -> validation.Schema:
    r"""Spells out classes such as `\d`. Given one, llama.cpp drops the whole grammar, and reports no error."""
    if not isinstance(pattern := schema.get("pattern"), str):
        return schema
    parts, opener = [], ""  # the "[" or "[^" of the set that the part is in
    for part in re.findall(r"\\.|\[\^?|.", pattern, re.DOTALL):
        if part[0] == "\\" and (members := _CHARACTER_CLASSES.get(part[1:].lower())):
            if part[1].islower():
                members = " " if part == r"\s" and opener != "[^" else members  # JSON's strings have no raw newline
                part = members if opener else f"[{members}]"
            elif not opener:
                part = rf'[^{members}"\\\x00-\x1f]'
        elif part == "]":
            opener = ""
        elif part[0] == "[":
            opener = opener or part
        parts.append(part)
    return schema | {"pattern": "".join(parts)}
