"""Checks finished outputs against the parts of their schemas that no grammar could hold."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

from inference.interface.errors import SequenceError
from inference.interface.fairness import Owner
from inference.interface.output import Check, EngineFailure, EngineOutput, StepResult
from inference.text import sandbox
from inference.text.validation import find_mismatch

CHECK_SECONDS = 2


class Checker:
    """Each user has one thread, for as long as a check waits, so that nobody's checks queue behind another's."""

    def __init__(self) -> None:
        self._threads: WeakValueDictionary[Owner, ThreadPoolExecutor] = WeakValueDictionary()

    def start(self, checks: list[Check]) -> Future[str | None]:
        """Starts the checks.

        If one fails, the result completes the sentence "The output …". It is an OSError if no process could run the
        check.
        """
        thread = self._threads.setdefault(checks[0].owner, ThreadPoolExecutor(1, "check"))
        future = thread.submit(_first_mismatch, checks)
        future.add_done_callback(lambda _: thread)  # This keeps the thread in the dictionary meanwhile.
        return future


def _first_mismatch(checks: list[Check]) -> str | None:
    for *arguments, owner in checks:
        try:
            if mismatch := sandbox.run(find_mismatch, *arguments, seconds=CHECK_SECONDS, owner=owner).value:
                return f"does not match the schema: {mismatch}"
        except sandbox.SandboxError as error:
            return f"cannot be checked against its schema: that {error}"
    return None


class HeldOutputs:
    """Keeps a request's outputs back from the first that needs a check, so that no client sees a wrong call or end."""

    def __init__(self) -> None:
        self._checker = Checker()
        self._held: dict[str, deque[tuple[EngineOutput, Future[str | None] | None]]] = {}

    def __len__(self) -> int:
        """The number of choices whose last output is held."""
        return sum(output.finish_reason is not None for held in self._held.values() for output, _ in held)

    def drop(self, key: str) -> None:
        for _, check in self._held.pop(key, ()):
            if check:
                check.cancel()

    def release(self, new: StepResult) -> StepResult:
        """Takes a step's result, and returns all that may be stored now."""
        if not self._held and not any(output.checks for output in new.outputs):
            return new
        released = StepResult([], list(new.failures))
        for output in new.outputs:
            check = self._checker.start(output.checks) if output.checks else None
            self._held.setdefault(output.key, deque()).append((output, check))
        for key, held in list(self._held.items()):
            while held and ((check := held[0][1]) is None or check.done()):
                if check and (failure := _failure(key, check)):
                    released.failures.append(failure)
                    break
                released.outputs.append(held.popleft()[0])
            if not held:
                del self._held[key]
        for failure in released.failures:
            self.drop(failure.key)
        return released


def _failure(key: str, check: Future[str | None]) -> EngineFailure | None:
    if check.exception():
        return EngineFailure(key, "blameless", "No process was available to check the output against its schema.")
    mismatch = check.result()
    return SequenceError("schema_mismatch", f"The output {mismatch}").as_failure(key) if mismatch else None
