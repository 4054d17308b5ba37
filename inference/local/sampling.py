"""Picks one token for each row of logits. A row's result never depends on the other rows."""

import hashlib
import math
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from inference.interface.errors import SequenceError
from inference.kernels import draws
from inference.kernels.cpu import draws as cpu_draws
from inference.kernels.transfers import Download, upload
from inference.local.adjustments import Adjustments
from inference.scheduler.plan import Span
from inference.scheduler.sequence import Sequence
from inference.text.vocabulary import Vocabulary

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature can overflow
LEAST_LOGPROB = -9999.0  # JSON has no infinity
CPU_LOGPROB_ROWS = 8  # this many rows of logprobs stay in the processor's cache, and need no fresh pages
NOT_FINITE = (
    "The model computed logits that are NaN or infinite for this request. That is usually an overflow of float16."
    " Start the engine with `--dtype bfloat16` or `--dtype float32`. If that does not help, the weights are damaged."
)


class SampledStep:
    """The tokens that a step samples, one for each of `sequences`. The device may still be computing them."""

    def __init__(self, sequences: list[Sequence], tokens: Tensor, logits: Tensor) -> None:
        self.sequences, self.tokens = sequences, tokens
        self.logits = logits  # all of the step's. Those after the rows of `sequences` are as the model gave them
        self._download = Download(tokens)

    def wait(self) -> list[int]:
        """Returns the tokens. A sequence that could not be sampled gets an `error`, and its token means nothing."""
        tokens = self._download.wait()
        for sequence, token in zip(self.sequences, tokens, strict=True):
            if token == draws.NO_TOKEN:
                _fail_as_not_finite(sequence)
        return tokens


class Sampler:
    def __init__(self, vocabulary: Vocabulary, draw_on_gpu: Callable[..., Tensor] = draws.draw) -> None:
        self._vocabulary, self._draw_on_gpu = vocabulary, draw_on_gpu
        self._adjustments = Adjustments()

    def keep_only(self, running: Collection[Sequence]) -> None:
        """Frees what it holds for other sequences."""
        self._adjustments.keep_only(running)

    def sample(self, logits: Tensor, plan: list[Span], drawn: Tensor | None = None) -> SampledStep:
        """Samples for the plan, and gives the output processors any logprobs that their requests want.

        `logits` is float32, and is changed in place. It has a row for each span that samples, then one for each scored
        prompt position, and any for guesses. `drawn` has the previous step's tokens, if this plan was made before they
        reached the host. Logprobs come from the model's own logits, before any penalty, bias, mask or temperature. Only
        they wait for the device.
        """
        sequences = [span.sequence for span in plan if span.samples]
        rows = [row for row, sequence in enumerate(sequences) if sequence.params.top_logprobs is not None]
        scored = [(span.sequence, span.sequence.tokens[at + 1]) for span in plan for at in span.scored]
        if not rows and not scored:
            return self._draw(logits, sequences, drawn)
        unchanged = logits.index_select(0, upload(np.array(rows, np.int64), logits.device))
        step = self._draw(logits, sequences, drawn)
        sampled = step.wait()
        for source, wanted in (
            (logits[len(sequences) :], scored),
            (unchanged, [(sequences[row], max(0, sampled[row])) for row in rows]),
        ):
            size = CPU_LOGPROB_ROWS if logits.is_cpu else len(logits)
            for start in range(0, len(wanted), size):
                some = wanted[start : start + size]
                self._append_logprobs(source[start : start + len(some)].log_softmax(dim=1), some)
        return step

    def _draw(self, all_logits: Tensor, sequences: list[Sequence], drawn: Tensor | None) -> SampledStep:
        logits = all_logits[: len(sequences)]
        self._adjustments.apply(logits, sequences, drawn)
        settings = np.array([_settings(sequence, logits.shape[1]) for sequence in sequences], np.float32).reshape(-1, 4)
        keys = np.array([_key(each) if each.params.temperature else 0 for each in sequences], np.int64)
        if logits.is_cpu:
            return SampledStep(sequences, torch.from_numpy(cpu_draws.draw(logits.numpy(), settings, keys)), all_logits)
        return SampledStep(sequences, self._draw_on_gpu(logits, settings, keys), all_logits)

    def _append_logprobs(self, logprobs: Tensor, scored: list[tuple[Sequence, int]]) -> None:
        """`scored` has a sequence and a token for each row."""
        latin1 = self._vocabulary.latin1
        chosen = logprobs.gather(1, torch.tensor([[token] for _, token in scored], device=logprobs.device))[:, 0]
        most = max(sequence.params.top_logprobs or 0 for sequence, _ in scored)
        values, ids = logprobs.topk(min(most, logprobs.shape[1]), dim=1)
        found = chosen.clamp(min=LEAST_LOGPROB).tolist(), ids.tolist(), values.clamp(min=LEAST_LOGPROB).tolist()
        for (sequence, token), logprob, top_ids, top_logprobs in zip(scored, *found, strict=True):
            processor = sequence.processor
            if math.isnan(logprob):  # one logit that is NaN or too large makes all of the row's logprobs NaN
                _fail_as_not_finite(sequence)
            if sequence.params.echoes and not processor.pieces and not processor.logprobs:
                processor.logprobs.append((latin1(sequence.tokens[0]), None, []))  # nothing predicts the first
            top = list(zip(map(latin1, top_ids), top_logprobs, strict=True))[: sequence.params.top_logprobs]
            processor.logprobs.append((latin1(token), logprob, top))


def _fail_as_not_finite(sequence: Sequence) -> None:
    sequence.error = sequence.error or SequenceError("engine_error", NOT_FINITE)


def _settings(sequence: Sequence, vocabulary: int) -> tuple[float, float, float, float]:
    params = sequence.params
    temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0
    return temperature, params.top_k if 0 < params.top_k < vocabulary else vocabulary, params.top_p, params.min_p


def _key(sequence: Sequence) -> int:
    """A draw's randomness depends only on the seed, the choice and the position."""
    name = f"{sequence.params.seed}/{sequence.processor.ordinal}/{sequence.length - sequence.prompt_length}".encode()
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()) >> 1
