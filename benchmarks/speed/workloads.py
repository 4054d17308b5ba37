import random
import re
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer


@dataclass(frozen=True)
class Workload:
    """Each client sends its next call when its last has ended."""

    clients: int
    calls: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0  # at the start of every prompt, besides its own
    sampling: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})
    adapters: int = 0  # The calls take turns among this many LoRA adapters.
    logprobs: int | None = None  # as in a completion, where 0 asks for those of the chosen tokens alone

    def adapter_of(self, call: int) -> str | None:
        return f"adapter-{call % self.adapters}" if self.adapters else None

    def rate(self, prompt_tokens: int, output_tokens: int, seconds: float) -> float:
        return (prompt_tokens if self.output_tokens == 1 else output_tokens) / seconds


WARM_UP = Workload(2, 2, 32, 8)
KINDS_OF_CROWD = "adapters", "logprobs"  # These run only by name, and are compared with `crowd`.
WORKLOADS = {
    "solo": Workload(1, 4, 32, 128),
    "crowd": Workload(16, 32, 128, 128),
    "adapters": Workload(16, 32, 128, 128, adapters=8),
    "logprobs": Workload(16, 32, 128, 128, logprobs=0),
    "prefill": Workload(1, 4, 1024, 1),
    "prefix": Workload(8, 24, 32, 32, shared_tokens=1000),
    "sampled": Workload(16, 32, 128, 128, sampling={"temperature": 0.8, "top_p": 0.95}),
}


class Prompts:
    """Random common words, one token each. They are new every time, so no cache helps from one run to the next."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        texts = (tokenizer.decode([token]) for token in range(min(4000, tokenizer.get_vocab_size())))
        self._words = [text for text in texts if re.fullmatch(" [a-z]{4,}", text)]

    def text(self, tokens: int) -> str:
        return "".join(random.choices(self._words, k=tokens))

    def of(self, workload: Workload) -> list[str]:
        shared = self.text(workload.shared_tokens)
        return [shared + self.text(workload.prompt_tokens) for _ in range(workload.calls)]
