import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.control import ReplaceableWeights
from inference.interface.errors import SequenceError
from inference.interface.fairness import Capacity
from inference.interface.output import EngineFailure, Gaps, StepResult
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.sequence import NO_ADAPTER, Adapter, Sequence
from inference.text.checks import HeldOutputs
from inference.text.endings import Endings
from inference.text.logprobs import Spellings, write_logprobs
from inference.text.processor import ProcessorFactory

POLL_SECONDS = 0.001


class ScheduledBackend(ABC):
    """All of an EngineBackend that has a scheduler, except for running the model."""

    fault = None
    weights: ReplaceableWeights

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer, card: ModelCard) -> None:
        self.scheduler, self.tokenizer, self.card = scheduler, tokenizer, card
        self.cache_tokens_total = scheduler.cache.total_tokens
        self._factory = ProcessorFactory(tokenizer, card)
        self._unchecked = HeldOutputs()
        self._holds_output = False
        self._adapters: dict[str | None, Adapter] = {None: NO_ADAPTER}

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
        if request.adapter not in self._adapters:
            return EngineFailure(request.key, "blameless", "The engine did not have the request's adapter.")
        try:
            if request.media and not self.card.images:
                raise SequenceError("unsupported_feature", "The engine that took this request has no vision tower.")
            for processor in self._factory.create(request):
                self.scheduler.add(Sequence(processor, self._adapters[request.adapter]))
        except SequenceError as error:
            return error.as_failure(request.key)
        return None

    def abort(self, key: str) -> None:
        self.scheduler.abort(key)
        self._unchecked.drop(key)

    def drain(self) -> StepResult:
        """Starts nothing, and returns all of the output that has been computed and not yet returned."""
        result = self._checked(self._finish_step())
        result.extend(self._checked(self.scheduler.flush()))
        while len(self._unchecked):
            time.sleep(POLL_SECONDS)
            result.extend(self._checked(StepResult([], [])))
        return result

    def clear_cache(self) -> None:
        """Call it after `drain`. The sequences that were running compute their tokens again, and then go on."""
        self.scheduler.preempt_all()
        self.scheduler.cache.reset_prefix_cache()

    def _finish_step(self) -> StepResult:
        return StepResult([], [])

    @property
    def adapter_keys(self) -> set[str]:
        return {key for key in self._adapters if key}

    @abstractmethod
    def read_adapter(self, folder: Path) -> Any:
        """Reads and checks a peft adapter, or raises ModelError. Another thread may call it while steps run."""

    def add_adapter(self, key: str, read: Any) -> None:
        """Requests may then have `key` as their adapter. Those that have been added keep the one that they have."""
        self._adapters[key] = self._place_adapter(read)

    def remove_adapter(self, key: str) -> None:
        self._adapters.pop(key, None)

    @abstractmethod
    def _place_adapter(self, read: Any) -> Adapter: ...

    def step(self) -> StepResult:
        return self._checked(self._run_step())

    def hold_output(self) -> Spellings:
        """From now on, a step may keep all but a choice's first and last output for `flush`.

        The caller also takes over writing the outputs' `scores` as logprobs, with what this returns. Call it before
        any request is added.
        """
        self._holds_output = True
        self.scheduler.outputs.hold(Endings(self._factory.vocabulary, self.card))
        return Spellings(self._factory.vocabulary)

    def flush(self) -> tuple[StepResult, Gaps]:
        """The output that steps have held back, and the times between their tokens."""
        return self._checked(self.scheduler.flush()), self.scheduler.outputs.take_gaps()

    def _checked(self, result: StepResult) -> StepResult:
        result = self._unchecked.release(result)
        for failure in result.failures:
            self.abort(failure.key)
        if not self._holds_output:
            for output in result.outputs:
                write_logprobs(output, self._factory.vocabulary.latin1)
        return result

    @abstractmethod
    def _run_step(self) -> StepResult: ...

    def index_tokenizer(self) -> None:
        """Call it before serving. Otherwise the first schema does it, and stops every stream for about a second."""
        self._factory.warm_up()

    def _wait_for_grammars(self) -> None:
        """For a step that has nothing to do. Spinning would take a core from the grammars that it waits for."""
        time.sleep(POLL_SECONDS)
