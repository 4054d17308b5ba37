import time
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from inference.params import SamplingParams
from inference.text.stream import TextStream


@dataclass(frozen=True, slots=True)
class Output:
    """One generated token."""

    key: Hashable
    position: int  # how many tokens the sequence generated before this one
    token: int
    text: str  # what the token released
    held: str  # what is kept back, because it may be the start of a stop string
    finish_reason: str | None
    cached_tokens: int
    at: float = field(default_factory=time.monotonic, compare=False)


class Sequence:
    """One choice of one request. `computed` is its only phase: the tokens whose keys and values are in the cache."""

    def __init__(
        self,
        key: Hashable,
        prompt: list[int],
        params: SamplingParams,
        text: TextStream,
        *,
        max_length: int,
        end_tokens: Iterable[int] = (),
        choice: int = 0,
        priority: int = 0,
        owner: Hashable = None,
        cache_scope: str = "",
    ) -> None:
        self.key = key
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.params = params
        self.text = text
        self.max_length = min(max_length, len(prompt) + (params.max_tokens or max_length))
        self.end_tokens = frozenset(() if params.ignore_eos else end_tokens)
        self.choice = choice
        self.priority = priority
        self.owner = owner  # owners take turns within a priority
        self.cache_scope = cache_scope  # prefixes are shared only among sequences with the same scope

        self.output_counts: Counter[int] = Counter()
        self.finish_reason: str | None = None
        self.turn = self.arrival = 0
        self.computed = 0
        self.pending = 0  # tokens that steps have drawn for it, and that are still on the device
        self.pending_row = 0  # the newest one's row in its step's logits
        self.cached_tokens: int | None = None  # prompt tokens found in the cache when it first ran
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def length(self) -> int:
        """The tokens to compute, pending ones included. Nothing follows the last that fits, so that is left out."""
        return min(len(self.tokens) + self.pending, self.max_length - 1)

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def rank(self) -> tuple[int, int, int]:
        """The lower runs first, and is preempted last."""
        return self.priority, self.turn, self.arrival

    def append(self, token: int) -> Output:
        """Add a token, either newly sampled or replayed from the record."""
        position = self.generated
        self.tokens.append(token)
        self.output_counts[token] += 1
        at_end = token in self.end_tokens
        released = "" if at_end else self.text.push(token)
        if at_end or self.text.stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        if self.finish_reason:
            released += self.text.release()
        return Output(self.key, position, token, released, self.text.held, self.finish_reason, self.cached_tokens or 0)
