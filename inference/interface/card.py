from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

THINK_TAGS = ("<think>", "</think>")
REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")
# A feature's place in this list is stored, in `Limits.features`, so a new one goes at the end.
FEATURES = ("prompt_logprobs", "min_tokens", "stop_token_ids", "return_token_ids", "thinking_before_schema")
SPECULATION = "speculation"  # a feature that no request needs. With it, a prediction is worth passing on
# The reply format is stored among the features, because the first release cannot read a card with another field.
FORMAT_PREFIX = "response_format="


def thinking_tags_in(response_template: dict[str, Any] | None) -> tuple[str, str] | None:
    for name in REASONING_FIELDS:
        field = (response_template or {}).get("fields", {}).get(name, {})
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return field["open"].strip(), field["close"].strip()
    return None


class Limits(NamedTuple):
    """What an engine offers, or what a request needs of one."""

    context: int
    features: int  # a bit for each of FEATURES

    @classmethod
    def of(cls, context: int, features: Collection[str]) -> "Limits":
        return cls(context, sum(1 << place for place, name in enumerate(FEATURES) if name in features))

    def has_features(self, features: int) -> bool:
        return self.features & features == features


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
    def response_format(self) -> str | None:
        """The name of the format of the model's replies, if it is known."""
        return next(
            (each.removeprefix(FORMAT_PREFIX) for each in self.features if each.startswith(FORMAT_PREFIX)), None
        )

    @property
    def limits(self) -> Limits:
        return Limits.of(self.max_length, self.features)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
