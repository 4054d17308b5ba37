from dataclasses import asdict, dataclass
from typing import Any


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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
