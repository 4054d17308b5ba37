from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from inference.interface.images import ImageCard

THINK_TAGS = ("<think>", "</think>")
REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")
PENALTIES = ("presence_penalty", "frequency_with_repetition_penalty", "repetition_penalty_above_2")
IMAGES = "images"
# A feature's position in this list is stored, in `Limits.features`, so a new one goes at the end.
_STORED = (
    *("prompt_logprobs", "min_tokens", "stop_token_ids", "return_token_ids", "thinking_before_schema", *PENALTIES),
    *("ranked_prompt_logprobs", "special_tokens", "allowed_token_ids", "return_tokens_as_token_ids", "constraints"),
    IMAGES,
)
FEATURES = tuple(name for name in _STORED if name != IMAGES)  # those that every engine which generates here has
SPECULATION = "speculation"  # a feature that no request needs. With it, a prediction is worth passing on
# What a request asks of a model. A card has the last two among its features, if the model can do them.
GENERATE, EMBED, RERANK = TASKS = ("generate", "embed", "rerank")
FORWARDS = "forwards"  # the feature of an upstream that takes texts, so that Reins has no tokenizer for it
UNKNOWN_LENGTH = 2**31 - 1  # the `max_length` of such an upstream, unless it is known


def thinking_tags_in(response_template: dict[str, Any] | None) -> tuple[str, str] | None:
    for name in REASONING_FIELDS:
        field = (response_template or {}).get("fields", {}).get(name, {})
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return field["open"].strip(), field["close"].strip()
    return None


class Limits(NamedTuple):
    """What an engine offers, or what a request needs of one."""

    context: int
    features: int  # a bit for each feature

    @classmethod
    def of(cls, context: int, features: Collection[str]) -> "Limits":
        return cls(context, sum(1 << position for position, name in enumerate(_STORED) if name in features))

    def has_features(self, features: int) -> bool:
        return self.features & features == features


@dataclass(frozen=True)
class PoolingCard:
    """How a model that embeds or reranks takes its texts."""

    dimensions: int
    prompts: dict[str, str]  # texts to put before an input, by name
    default_prompt: str | None  # one of those names
    pools_prompt: bool  # whether the prompt's tokens count in the pooling
    truncates_left: bool


@dataclass(frozen=True)
class ModelCard:
    """All that a process without the weights needs to know, besides the tokenizer, to admit a request."""

    max_length: int  # prompt and output together
    vocabulary_size: int
    end_tokens: list[int]
    defaults: dict[str, Any]  # SamplingParams fields that the model's generation_config or the engine's flags set
    chat_template: str | None
    special_tokens: dict[str, str]
    features: list[str]  # the endpoints and options that the model can serve
    response_template: dict[str, Any] | None = None  # how transformers reads the model's replies
    response_format: str | None = None  # the name of the format of its replies, if that is known
    pooling: PoolingCard | None = None
    adds_bos: bool = False  # a chat's prompt starts with the BOS token, even if its template does not write it
    images: ImageCard | None = None  # None if the engine has no vision tower
    # These are only shown, and are empty where they are not known.
    architecture: str = ""  # the `model_type` of its configuration
    parameters: int = 0
    weight_bytes: int = 0  # as the weights are stored

    def with_images(self, images: ImageCard) -> "ModelCard":
        return replace(self, images=images, features=[*self.features, IMAGES])

    @property
    def tasks(self) -> list[str]:
        return [GENERATE] * (self.pooling is None) + [task for task in (EMBED, RERANK) if task in self.features]

    @property
    def forwards(self) -> bool:
        return FORWARDS in self.features

    @property
    def limits(self) -> Limits:
        return Limits.of(self.max_length, self.features)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
