"""How much a step may compute, and what a span of tokens costs.

Cost is measured in *work*, a prediction of time whose unit is one token at the start of a context.
"""

import math
from dataclasses import dataclass
from typing import Any

STEP_SECONDS = 0.1  # the longest that a prompt's chunk should keep streams waiting
LEAST_CHUNK = 32  # a smaller chunk would be no quicker, since reading the weights takes most of its time
SHARES_PER_STEP = 12  # a twelfth of a full step takes about twice as long as reading the weights
LEAST_SHARE = 16
SPARE_DIVISOR = 6  # spare work fills a step with streams up to this part of a share
RECOVERY_STEPS = 256  # after running out of memory, steps double in size again this often

# At about this context, attention makes a token cost twice as much. Models that run on a GPU are wider.
CPU_DOUBLING_CONTEXT, GPU_DOUBLING_CONTEXT = 2048, 32768
READ_TOKENS = 2048  # reading the keys and values of this many tokens, which each span does once, is a unit of work
SCORING_WORK = 2  # for the logprobs of one position


@dataclass(slots=True)
class StepBudget:
    """What is left to spend, in a step or in one user's part of it."""

    tokens: int
    work: float
    scored: int  # prompt positions with logprobs

    def part(self, users: int, most_work: float) -> "StepBudget":
        """An even part for one of this many users. It is enough for a token, if one is left."""
        return StepBudget(-(-self.tokens // users), max(1, min(most_work, self.work / users)), -(-self.scored // users))

    def spend(self, tokens: int, work: float, scored: int) -> None:
        self.tokens, self.work, self.scored = self.tokens - tokens, self.work - work, self.scored - scored

    @property
    def is_spent(self) -> bool:
        return self.tokens <= 0 or self.work <= 0 or self.scored <= 0


@dataclass(frozen=True, slots=True)
class StepLimit:
    tokens: int
    work: float = math.inf
    work_beside_streams: float = math.inf  # for a step with both prompts and streams
    doubling_context: int = CPU_DOUBLING_CONTEXT
    spare_tokens: int = 0  # for a step that has only spare work, which always gets at least a share

    @property
    def share(self) -> int:
        """The work that each user may have in a step, however little another user wants."""
        return max(LEAST_SHARE, self.tokens // SHARES_PER_STEP)

    def for_spare_work(self, streams: int) -> "StepLimit":
        """What spare work may add to a step that has a token for each of this many other sequences.

        Alone it takes short steps, since a new request must wait for the step under way. Beside streams it only fills
        up a step whose time goes mostly to reading the weights.
        """
        tokens = (
            min(self.tokens, self.share // SPARE_DIVISOR if streams else max(self.spare_tokens, self.share)) - streams
        )
        return StepLimit(tokens, math.inf, math.inf, self.doubling_context)

    def token_work(self, context: Any, is_scored: bool = False) -> Any:
        return 1 + context / self.doubling_context + SCORING_WORK * is_scored

    def span_work(self, start: Any, end: Any, is_scored: bool = False) -> Any:
        """The work of computing the tokens from `start` to `end`, which may be numbers or arrays."""
        return (end - start) * self.token_work((start + end) // 2, is_scored) + end / READ_TOKENS


class StepSizer:
    """Sets each step's limit. On a CPU it bounds a step's time, since a newcomer waits for the step under way."""

    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._work_per_second = 0.0
        self._ceiling: int | None = None
        self._good_steps = 0

    def limit(self, step_tokens: int) -> StepLimit:
        tokens = min(step_tokens, self._ceiling or step_tokens)
        if not self._on_cpu:
            return StepLimit(tokens, doubling_context=GPU_DOUBLING_CONTEXT, spare_tokens=tokens // 4)
        return StepLimit(tokens, step_tokens, STEP_SECONDS * self._work_per_second, spare_tokens=tokens // 8)

    def record(self, prompt_tokens: int, work: float, seconds: float) -> None:
        """Notes a step that succeeded. Only one with enough prompt tokens shows how quickly those are computed."""
        if prompt_tokens >= LEAST_CHUNK // 2:
            self._work_per_second = (work / seconds + (self._work_per_second or work / seconds)) / 2
        self._good_steps += 1
        if self._ceiling and self._good_steps % RECOVERY_STEPS == 0:
            self._ceiling = None if self._ceiling > 2**20 else 2 * self._ceiling

    def back_off(self, tokens: int) -> bool:
        """Notes that a step of this many tokens ran out of memory. Returns whether a smaller one is possible."""
        self._ceiling, self._good_steps = tokens // 2, 0
        return self._ceiling > 0
