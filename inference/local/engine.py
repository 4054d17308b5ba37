import logging
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from inference.interface.card import ModelCard
from inference.interface.errors import StepError
from inference.interface.fairness import Capacity
from inference.interface.output import Output
from inference.interface.params import SamplingParams
from inference.kernels.transfers import Download
from inference.local.sampling import sample
from inference.local.scoring import Scoring
from inference.models.runner import ModelRunner
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.budget import StepBudget
from inference.scheduler.factory import SequenceFactory
from inference.scheduler.scheduler import Scheduler, Span
from inference.scheduler.sequence import Sequence

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PendingStep:
    """A step that has been started, and the tokens that it draws."""

    sequences: list[Sequence]
    tokens: Tensor
    download: Download


class Engine:
    """Generates for many sequences at once, a step at a time. One thread drives it."""

    is_able = True

    def __init__(self, model: ModelRunner, scheduler: Scheduler, tokenizer: Tokenizer, card: ModelCard) -> None:
        self.model = model
        self.scheduler = scheduler
        self.tokenizer = tokenizer
        self.card = card
        self.overlap = model.device.type == "cuda"  # a CPU has no core to spare for planning ahead
        self._budget = StepBudget(timed=not self.overlap)
        self._flight: PendingStep | None = None
        self._factory = SequenceFactory(tokenizer, card)
        self._is_suspect = False  # a step has failed

    @property
    def cache_tokens_total(self) -> int:
        return self.scheduler.pool.total * BLOCK_SIZE

    @property
    def cache_tokens_used(self) -> int:
        return self.cache_tokens_total - self.scheduler.pool.free * BLOCK_SIZE

    def __len__(self) -> int:
        return len(self.scheduler)

    def room(self) -> Capacity:
        return self.scheduler.room()

    def add(
        self,
        key: Hashable,
        prompt: list[int],
        params: SamplingParams,
        past: Iterable[int | str] = (),
        surplus: int = 0,
        **more: Any,
    ) -> Sequence:
        sequence = self._factory.sequence(key, prompt, params, past, **more)
        self.scheduler.add(sequence)
        return sequence

    def take_failed(self) -> list[Sequence]:
        failed, self.scheduler.failed = self.scheduler.failed, []
        return failed

    def tend(self) -> None:
        if self._is_suspect:
            self._is_suspect = False
            self.warm_up()  # if that fails too, the device is broken, and the process ends

    def drop(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def warm_up(self) -> None:
        """Run a chunk and a single token on an idle engine: it compiles, and shows that the device works."""
        prompt = [0] * min(4, self.card.max_length - 1)
        self.add("warm-up", prompt, SamplingParams(max_tokens=2, top_p=0.5, ignore_eos=True))
        while len(self.scheduler):
            self.step()

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """With `overlap`, it starts one step, and returns the tokens of the one before while that runs."""
        landing, self._flight = [self._flight] if self._flight else [], None
        plan = self.scheduler.plan(self._budget.limit(self.scheduler))
        try:
            if plan and (flight := self._launch(plan, landing[0].tokens if landing else None)):
                if self.overlap and not any(sequence.params.needs_last_token for sequence in flight.sequences):
                    self._flight = flight
                else:
                    landing.append(flight)
            drawn = [flight.download.wait() for flight in landing]
        except Exception as error:
            # The plan's blocks were offered for reuse, and may now be half written.
            self._flight, self._is_suspect = None, True
            for sequence in [span.sequence for span in plan] + [s for flight in landing for s in flight.sequences]:
                self.drop(sequence)
            self.scheduler.pool.forget_prefixes()
            raise StepError(f"{type(error).__name__}: {error}") from error
        sequences = [sequence for flight in landing for sequence in flight.sequences]
        return self.scheduler.accept(sequences, list(chain.from_iterable(drawn)))

    def _launch(self, plan: list[Span], drawn: Tensor | None) -> PendingStep | None:
        sequences, started = [span.sequence for span in plan if span.samples], time.perf_counter()
        try:
            logits = self.model.run(plan, drawn)
            scoring = Scoring(plan, logits)
            tokens = sample(logits[: len(sequences)], sequences)
            scoring.hand_out(tokens, self._factory.vocabulary)
        except (torch.OutOfMemoryError, MemoryError):
            if not self._budget.back_off(plan):
                raise
            log.warning("Memory ran out in a step, so its %d sequences start again in smaller ones", len(plan))
            self.scheduler.undo(plan)
            return None
        self.scheduler.record(plan)
        self._budget.ran(plan, time.perf_counter() - started)
        return PendingStep(sequences, tokens, Download(tokens))
