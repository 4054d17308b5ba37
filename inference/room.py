from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Room:
    """What an engine could start in the step after the coming one."""

    sequences: int
    step_tokens: int
    cache_tokens: int
    idle: bool
    first_waiting: int | None  # the priority of the sequence that is next to start, if any has to wait

    def admits(self, priority: int, tokens: int) -> bool:
        """Whether to take on a request whose first sequence has this many tokens."""
        if self.idle or (self.first_waiting is not None and priority < self.first_waiting):
            return True
        return self.sequences > 0 and self.step_tokens > 0 and tokens <= self.cache_tokens

    def after(self, priority: int, sequences: int, tokens: int) -> "Room":
        first = None if self.first_waiting is None else min(self.first_waiting, priority)
        return Room(self.sequences - sequences, self.step_tokens - tokens, self.cache_tokens - tokens, False, first)
