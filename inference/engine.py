from collections.abc import Hashable, Iterable
from typing import Any

import torch
from tokenizers import Tokenizer

from inference.blocks import BLOCK_SIZE
from inference.card import ModelCard
from inference.errors import PromptTooLongError, StepError
from inference.params import SamplingParams
from inference.runner import Runner
from inference.sampling import sample
from inference.scheduler import Scheduler
from inference.sequence import Output, Sequence
from inference.text.stream import TextStream


class Engine:
    """Generates for many sequences at once, a step at a time. One thread drives it."""

    def __init__(self, runner: Runner, scheduler: Scheduler, tokenizer: Tokenizer, card: ModelCard) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.tokenizer = tokenizer
        self.card = card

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
        plan = self.scheduler.plan()
        if not plan:
            return []
        sampling = [span.sequence for span in plan if span.samples]
        try:
            tokens = sample(self.runner.run(plan), sampling)
        except Exception as error:
            # The plan's blocks were offered for reuse, and may now be half written.
            for span in plan:
                self.drop(span.sequence)
            self.scheduler.pool.forget_prefixes()
            raise StepError(f"{type(error).__name__}: {error}") from error
        outputs = [sequence.append(token) for sequence, token in zip(sampling, tokens, strict=True)]
        self.scheduler.record(plan)
        return outputs
