from collections.abc import Hashable
from dataclasses import dataclass

NEWCOMERS = 8  # how many owners may have sequences waiting in a crowded engine


@dataclass(frozen=True, slots=True)
class Capacity:
    """What an engine could start in the step after the coming one."""

    sequences: int
    step_tokens: int
    cache_tokens: int
    idle: bool
    first_waiting: int | None  # the priority of the sequence that is next to start, if any has to wait
    crowding: frozenset[Hashable] = frozenset()  # the owners of waiting sequences, if one of them has several

    @property
    def candidates(self) -> int:
        """How far down the queue to look."""
        return max(1, self.sequences) + len(self.crowding)

    def admits(self, priority: int, tokens: int, owner: Hashable = None) -> bool:
        """Whether to take on a request whose first sequence has this many tokens."""
        if self.idle or (self.first_waiting is not None and priority < self.first_waiting):
            return True
        # Or one request with thousands of choices would hold every place that comes free.
        if priority == self.first_waiting and 0 < len(self.crowding) < NEWCOMERS and owner not in self.crowding:
            return True
        return self.sequences > 0 and self.step_tokens > 0 and tokens <= self.cache_tokens

    def after(self, priority: int, sequences: int, tokens: int, owner: Hashable = None) -> "Capacity":
        first = None if self.first_waiting is None else min(self.first_waiting, priority)
        left = self.sequences - sequences, self.step_tokens - tokens, self.cache_tokens - tokens
        return Capacity(*left, False, first, self.crowding and self.crowding | {owner})
