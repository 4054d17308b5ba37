import logging
import time
from dataclasses import dataclass

import torch
from tokenizers import Tokenizer
from torch import Tensor

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.fairness import Capacity
from inference.interface.output import EngineFailure, StepResult
from inference.interface.params import SamplingParams
from inference.kernels.transfers import Download
from inference.local.sampling import sample_with_logprobs
from inference.models.runner import ModelRunner
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.scheduler import Scheduler, Span, StepBudget
from inference.scheduler.sequence import Sequence
from inference.text.processor import ProcessorFactory

log = logging.getLogger(__name__)


class StepError(Exception):
    """Running the model or sampling from it failed."""


@dataclass(frozen=True)
class PendingStep:
    """A step that the device has been given, and the tokens that it samples."""

    sequences: list[Sequence]
    tokens: Tensor
    download: Download


class Engine:
    """The EngineBackend that runs a model in this process."""

    def __init__(self, model: ModelRunner, scheduler: Scheduler, tokenizer: Tokenizer, card: ModelCard) -> None:
        self.model, self.scheduler, self.tokenizer, self.card = model, scheduler, tokenizer, card
        self.cache_tokens_total = scheduler.pool.total * BLOCK_SIZE
        self.overlap = model.device.type == "cuda"  # plan a step while the last one runs. A CPU has no core for that
        self._budget = StepBudget(timed=not self.overlap)
        self._pending: PendingStep | None = None
        self._factory = ProcessorFactory(tokenizer, card)

    @property
    def cache_tokens_used(self) -> int:
        return (self.scheduler.pool.total - self.scheduler.pool.free) * BLOCK_SIZE

    def __len__(self) -> int:
        return len(self.scheduler)

    def capacity(self) -> Capacity:
        return self.scheduler.capacity()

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

    def step(self) -> StepResult:
        """If the step fails, every request is dropped as a suspect, since any of them may be the cause."""
        try:
            return self._step()
        except StepError as error:
            keys = list(self.scheduler.requests)
            log.exception("A step failed while running %s", " ".join(keys))
            failures = [EngineFailure(key, "suspect", f"failed in a step, with {error}") for key in keys]
        for key in keys:
            self.abort(key)
        self.scheduler.pool.reset_prefix_cache()  # it has the failed step's blocks, which may be half written
        self.warm_up()  # if this fails too, the device is broken, and the error ends the process
        return StepResult([], failures)

    def warm_up(self) -> None:
        """Runs a prompt and one more token on an idle engine, which compiles kernels and shows that they work."""
        prompt = [0] * min(4, self.card.max_length - 1)
        self.add(EngineRequest("warm-up", [prompt], SamplingParams(max_tokens=2, top_p=0.5, ignore_eos=True)))
        while len(self.scheduler):
            self._step()

    @torch.inference_mode()
    def _step(self) -> StepResult:
        """With `overlap`, it starts one step, and returns the tokens of the one before while that runs."""
        due, self._pending = [self._pending] if self._pending else [], None
        plan = self.scheduler.plan(self._budget.limit(self.scheduler))
        try:
            if plan and (started := self._launch(plan, due[0].tokens if due else None)):
                if self.overlap and not any(sequence.params.needs_last_token for sequence in started.sequences):
                    self._pending = started
                else:
                    due.append(started)
            tokens = [token for step in due for token in step.download.wait()]
        except Exception as error:
            self._pending = None
            raise StepError(f"{type(error).__name__}: {error}") from error
        return self.scheduler.accept([sequence for step in due for sequence in step.sequences], tokens)

    def _launch(self, plan: list[Span], pending_tokens: Tensor | None) -> PendingStep | None:
        sequences, started_at = [span.sequence for span in plan if span.samples], time.perf_counter()
        try:
            logits = self.model.run(plan, pending_tokens)
            tokens = sample_with_logprobs(logits, sequences, plan, self._factory.vocabulary)
        except (torch.OutOfMemoryError, MemoryError):
            if not self._budget.back_off(plan):
                raise
            log.warning("Memory ran out in a step, so its %d sequences start again in smaller ones", len(plan))
            self.scheduler.undo(plan)
            return None
        self.scheduler.record(plan)
        self._budget.record(plan, time.perf_counter() - started_at)
        return PendingStep(sequences, tokens, Download(tokens))
