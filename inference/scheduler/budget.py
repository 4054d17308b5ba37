from inference.scheduler.scheduler import Scheduler, Span

STEP_SECONDS = 0.1  # the longest that a prompt's chunk should keep streams waiting
LEAST_CHUNK = 32  # a smaller one would be bound by reading the weights, and so no quicker
DOUBLING_CONTEXT = 4096  # about where attention makes a token cost twice as much, in a small model
RECOVERY_STEPS = 256


class StepBudget:
    """Holds steps below the scheduler's budget: for the streams' sake, and after memory has run out."""

    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self._work_per_second = 0.0
        self._ceiling: int | None = None
        self._good_steps = 0

    def limit(self, scheduler: Scheduler) -> int:
        """The most tokens for the next step."""
        limit = min(scheduler.step_tokens, self._ceiling or scheduler.step_tokens)
        streams = sum(sequence.uncomputed == 1 for sequence in scheduler.running)
        if self._timed and 0 < streams < len(scheduler):
            longest = max(sequence.length for sequence in (*scheduler.running, *scheduler.waiting))
            affordable = int(STEP_SECONDS * self._work_per_second / _work(1, longest))
            return min(limit, max(affordable, streams + LEAST_CHUNK))
        return limit

    def ran(self, plan: list[Span], seconds: float) -> None:
        if sum(span.tokens for span in plan) - len(plan) >= LEAST_CHUNK // 2:
            rate = sum(_work(span.tokens, span.end) for span in plan) / seconds
            self._work_per_second = (rate + (self._work_per_second or rate)) / 2
        self._good_steps += 1
        if self._ceiling and self._good_steps % RECOVERY_STEPS == 0:
            self._ceiling = None if self._ceiling > 2**20 else 2 * self._ceiling

    def back_off(self, plan: list[Span]) -> bool:
        """Memory ran out in this step. Returns whether a smaller one is possible."""
        self._ceiling, self._good_steps = sum(span.tokens for span in plan) // 2, 0
        return self._ceiling > 0


def _work(tokens: int, context: int) -> float:
    return tokens * (1 + context / DOUBLING_CONTEXT)
