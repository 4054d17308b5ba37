from dataclasses import asdict, dataclass
from typing import Any

THINK_TAGS = ("<think>", "</think>")
REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")
FEATURES = ("prompt_logprobs", "min_tokens", "stop_token_ids", "return_token_ids", "thinking_before_schema")


@dataclass(frozen=True)
class ModelCard:
    """All that a process without the weights needs to know, besides the tokenizer, to admit a request."""

    max_length: int  # prompt and output together
    vocabulary_size: int
    end_tokens: list[int]
    defaults: dict[str, Any]  # SamplingParams fields that the model's generation_config sets
    chat_template: str | None
    special_tokens: dict[str, str]
    features: list[str]  # the endpoints and options that the model can serve
    response_template: dict[str, Any] | None = None  # how transformers reads the model's replies

    @property
    def think_tags(self) -> tuple[str, str]:
        for name in REASONING_FIELDS:
            field = (self.response_template or {}).get("fields", {}).get(name, {})
            if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                return field["open"].strip(), field["close"].strip()
        return THINK_TAGS

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
