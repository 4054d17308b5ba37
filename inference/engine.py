import logging
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from inference.blocks import BLOCK_SIZE
from inference.card import ModelCard
from inference.errors import PromptTooLongError, StepError
from inference.model import Model
from inference.pace import Pace
from inference.params import SamplingParams
from inference.sampling import sample
from inference.scheduler import Scheduler, Span
from inference.sequence import Output, Sequence
from inference.text.stream import TextStream
from inference.transfers import Download

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flight:
    """A step that has been started, and the tokens that it draws."""

    sequences: list[Sequence]
    tokens: Tensor
    download: Download


class Engine:
    """Generates for many sequences at once, a step at a time. One thread drives it."""

    def __init__(self, model: Model, scheduler: Scheduler, tokenizer: Tokenizer, card: ModelCard) -> None:
        self.model = model
        self.scheduler = scheduler
        self.tokenizer = tokenizer
        self.card = card
        self.overlap = model.device.type == "cuda"  # a CPU has no core to spare for planning ahead
        self._pace = Pace(timed=not self.overlap)
        self._flight: Flight | None = None

    @property
    def cache_tokens_total(self) -> int:
        return self.scheduler.pool.total * BLOCK_SIZE

    @property
    def cache_tokens_used(self) -> int:
        return self.cache_tokens_total - self.scheduler.pool.free * BLOCK_SIZE

    def add(
        self, key: Hashable, prompt: list[int], params: SamplingParams, generated: Iterable[int] = (), **placing: Any
    ) -> Sequence:
        """Start a sequence, or continue one after `generated`. `placing` is Sequence's choice, priority and scope."""
        text = TextStream(self.tokenizer, prompt, params.stop)
        sequence = Sequence(
            key, prompt, params, text, max_length=self.card.max_length, end_tokens=self.card.end_tokens, **placing
        )
        for token in generated:
            sequence.append(token)
        if len(sequence.tokens) >= self.card.max_length:
            raise PromptTooLongError(
                f"The request holds {len(sequence.tokens)} tokens, and the engine's context is {self.card.max_length}."
            )
        self.scheduler.add(sequence)
        return sequence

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
        plan = self.scheduler.plan(self._pace.limit(self.scheduler))
        try:
            if plan and (flight := self._launch(plan, landing[0].tokens if landing else None)):
                if self.overlap and not any(sequence.params.penalizes for sequence in flight.sequences):
                    self._flight = flight
                else:
                    landing.append(flight)
            drawn = [flight.download.wait() for flight in landing]
        except Exception as error:
            # The plan's blocks were offered for reuse, and may now be half written.
            self._flight = None
            for sequence in [span.sequence for span in plan] + [s for flight in landing for s in flight.sequences]:
                self.drop(sequence)
            self.scheduler.pool.forget_prefixes()
            raise StepError(f"{type(error).__name__}: {error}") from error
        sequences = [sequence for flight in landing for sequence in flight.sequences]
        return self.scheduler.accept(sequences, list(chain.from_iterable(drawn)))

    def _launch(self, plan: list[Span], drawn: Tensor | None) -> Flight | None:
        sequences, started = [span.sequence for span in plan if span.samples], time.perf_counter()
        try:
            tokens = sample(self.model.run(plan, drawn), sequences)
        except (torch.OutOfMemoryError, MemoryError):
            if not self._pace.back_off(plan):
                raise
            log.warning("Memory ran out in a step, so its %d sequences start again in smaller ones", len(plan))
            self.scheduler.undo(plan)
            return None
        self.scheduler.record(plan)
        self._pace.ran(plan, time.perf_counter() - started)
        return Flight(sequences, tokens, Download(tokens))
