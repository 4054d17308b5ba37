import time
from abc import ABC, abstractmethod

from tokenizers import Tokenizer

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.fairness import Capacity
from inference.interface.output import EngineFailure, StepResult
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.sequence import Sequence
from inference.text.checks import HeldOutputs
from inference.text.processor import ProcessorFactory

POLL_SECONDS = 0.001


class ScheduledBackend(ABC):
    """All of an EngineBackend that has a scheduler, except for running the model."""

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer, card: ModelCard) -> None:
        self.scheduler, self.tokenizer, self.card = scheduler, tokenizer, card
        self.cache_tokens_total = scheduler.cache.total_tokens
        self._factory = ProcessorFactory(tokenizer, card)
        self._unchecked = HeldOutputs()

    @property
    def cache_tokens_used(self) -> int:
        return self.scheduler.cache.used_tokens

    def __len__(self) -> int:
        return len(self.scheduler) + len(self._unchecked)

    def capacity(self) -> Capacity:
        return self.scheduler.capacity()

    def interrupt(self) -> None:  # noqa: B027
        """A step computes, and does not wait."""

    def check_health(self) -> bool:
        return True  # if the device breaks, `step` raises

    def add(self, request: EngineRequest) -> EngineFailure | None:
        try:
            for processor in self._factory.create(request):
                self.scheduler.add(Sequence(processor))
        except SequenceError as error:
            return error.as_failure(request.key)
        return None

    def abort(self, key: str) -> None:
        self.scheduler.abort(key)
        self._unchecked.drop(key)

    def step(self) -> StepResult:
        result = self._unchecked.release(self._run_step())
        for failure in result.failures:
            self.abort(failure.key)
        return result

    @abstractmethod
    def _run_step(self) -> StepResult: ...

    def index_tokenizer(self) -> None:
        """Call it before serving. Otherwise the first schema does it, and stops every stream for about a second."""
        self._factory.warm_up()

    def _wait_for_grammars(self) -> None:
        """For a step that has nothing to do. Spinning would take a core from the grammars that it waits for."""
        time.sleep(POLL_SECONDS)
