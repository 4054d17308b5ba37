from dataclasses import asdict, dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class SamplingParams:
    """How one request picks its tokens, with every default already resolved."""

    max_tokens: int | None = None  # None: as many as fit
    temperature: float = 1.0
    top_k: int = 0  # 0 or less: off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    seed: int = 0
    n: int = 1

    @property
    def penalizes(self) -> bool:
        """Then a token cannot be drawn until the one before it is known."""
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "SamplingParams":
        bias = {int(token): value for token, value in data["logit_bias"].items()}
        return replace(cls(**data), logit_bias=bias)
