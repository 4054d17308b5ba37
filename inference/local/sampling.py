"""Picks one token for each row of logits. A row's result never depends on the other rows."""

from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.interface.errors import SequenceError
from inference.kernels import draws, penalties
from inference.kernels.cpu import draws as cpu_draws
from inference.kernels.cpu import penalties as cpu_penalties
from inference.kernels.cpu.keys import LONGEST_NAME, NAME_BYTES, keys_of
from inference.kernels.transfers import Download, upload
from inference.local.adjustments import Adjustments
from inference.local.token_counts import TokenCounts
from inference.scheduler.plan import Plan, Span
from inference.scheduler.sequence import Sequence
from inference.scheduler.state import PROMPT_LENGTH, SLOT, START_NUMBER, lengths
from inference.text.logprobs import NO_ID, as_logprobs
from inference.text.vocabulary import Vocabulary

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature can overflow
LEAST_LOGPROB = -9999.0  # JSON has no infinity
CPU_LOGPROB_ROWS = 8  # this many rows of logprobs stay in the processor's cache, and need no fresh pages
NOT_FINITE = (
    "The model computed logits that are NaN or infinite for this request. That is usually an overflow of float16."
    " Start the engine with `--dtype bfloat16` or `--dtype float32`. If that does not help, the weights are damaged."
)


# What the sampler keeps for each slot.
SETTINGS = np.dtype(
    [
        ("start_number", np.int64),  # of the sequence that they are for
        ("draw", np.float32, 4),  # as `draws.draw` takes them
        ("penalties", np.float64, 3),  # as `Penalties.factors`
        ("is_penalized", np.bool_),
        ("has_grammar", np.bool_),
        ("adjusted_until", np.int64),  # the length of the output from which it has no bias, ban or mask
        ("top_logprobs", np.int64),  # -1: no logprobs at all
        ("name_length", np.int64),
        ("name", np.uint8, NAME_BYTES),  # A draw's randomness depends only on the seed, the choice and the position.
    ],
    align=True,
)


class SamplingKernels(NamedTuple):
    draw: Callable[[Tensor, ndarray, ndarray], Tensor]
    penalize: Callable[[Tensor, penalties.Penalties, Tensor | None], None]


def _draw_on_cpu(logits: Tensor, settings: ndarray, keys: ndarray) -> Tensor:
    return torch.from_numpy(cpu_draws.draw(logits.numpy(), settings, keys))


PLAIN, ON_CPU = SamplingKernels(draws.draw, penalties.penalize), SamplingKernels(_draw_on_cpu, cpu_penalties.penalize)


class Scoring(NamedTuple):
    """The logprobs of some rows of logits, as flat tensors that one copy can bring to the host."""

    rows: ndarray
    top: int  # how many of the likeliest tokens each row has
    parts: list[Tensor]  # each row's own logprob, and then the logprobs and the ids of the likeliest

    @classmethod
    def of(cls, logprobs: Tensor, rows: ndarray, tokens: Tensor, top: int) -> "Scoring":
        """`logprobs` and `tokens` have an entry for each of `rows`. NO_TOKEN harmlessly reads the last column."""
        likeliest = logprobs.topk(min(top, logprobs.shape[1]), dim=1) if top else ()
        own = logprobs[_indexes(len(rows), tokens.device), tokens]
        return cls(rows, top, [own, *(each.flatten() for each in likeliest)])

    def scores(self, found: ndarray, count: int) -> ndarray:
        """Makes `count` rows, as in `EngineOutput.scores`, of the joined parts. An overflow gives NaN."""
        found, rows = np.maximum(found, LEAST_LOGPROB), self.rows
        scores = np.full((count, 1 + 2 * self.top), NO_ID, np.float32)
        scores[rows, 0] = found[: len(rows)]
        if self.top:
            values, ids = found[len(rows) :].reshape(2, len(rows), -1)
            scores[rows, 1 : 2 * ids.shape[1] : 2], scores[rows, 2 : 2 * ids.shape[1] + 1 : 2] = ids, values
        return scores


class SampledStep:
    """The tokens that a step samples, one for each of `sequences`. The device may still be computing them."""

    def __init__(
        self, sequences: list[Sequence], tokens: Tensor, logits: Tensor, scoring: Scoring | None, has_grammars: bool
    ) -> None:
        self.sequences, self.tokens, self._scoring = sequences, tokens, scoring
        self.logits = logits  # all of the step's. Those after the rows of `sequences` are as the model gave them
        self.has_grammars = has_grammars  # so the next step cannot be planned before the host has these tokens
        self._download = Download(torch.cat([tokens, *scoring.parts]) if scoring else tokens)  # float32 holds any id

    def wait(self) -> tuple[ndarray, ndarray | None]:
        """Returns the tokens, and their scores if any sequence wants logprobs.

        A sequence that could not be sampled gets an `error`, and its token means nothing.
        """
        found, count, scores = self._download.wait(), len(self.sequences), None
        tokens = found[:count].astype(np.int64)
        has_failed = tokens == draws.NO_TOKEN
        if self._scoring:
            scores = self._scoring.scores(found[count:], count)
            has_failed |= np.isnan(scores[:, 0])
        for row in has_failed.nonzero()[0].tolist():
            _fail_as_not_finite(self.sequences[row])
        return tokens, scores


class Sampler:
    def __init__(self, vocabulary: Vocabulary, kernels: SamplingKernels = ON_CPU) -> None:
        self._vocabulary, self._kernels = vocabulary, kernels
        self._settings = np.zeros(0, SETTINGS)
        self._counts, self._adjustments = TokenCounts(), Adjustments()

    def keep_only(self, running: Collection[Sequence]) -> None:
        """Frees what it holds for other sequences."""
        self._adjustments.keep_only(running)

    def forget(self) -> None:
        """Drops all that a step which broke off may have left half done."""
        self._counts.forget()
        self._adjustments.keep_only([])

    def sample(self, logits: Tensor, plan: Plan, drawn: Tensor | None = None) -> SampledStep:
        """Samples for the plan. It waits for the device only if the plan has logprobs of a prompt.

        `logits` is float32, and is changed in place. It has a row for each sequence that samples, then one for each
        scored prompt position, and any for drafts. `drawn` has the previous step's tokens, if the host does not
        have them yet. Logprobs come from the model's own logits, before any penalty, bias, mask or temperature.
        """
        sequences, state = plan.sampling, plan.sampling_state()
        own = logits[: len(sequences)]
        settings = self._settings_of(sequences, state, own)
        scored = (settings["top_logprobs"] >= 0).nonzero()[0]
        if len(scored):
            wanted = None if len(scored) == len(sequences) else upload(scored, own.device)
            logprobs = _rows(own, wanted).log_softmax(dim=1)

        if len(rows := settings["is_penalized"].nonzero()[0]):
            factors = settings["penalties"].take(rows, axis=0)
            if penalized := self._counts.for_step(own, rows, sequences, state.take(rows, axis=0), factors):
                self._kernels.penalize(own, penalized, drawn)
        positions = lengths(state) - state[:, PROMPT_LENGTH]
        if adjusted := (positions < settings["adjusted_until"]).nonzero()[0].tolist():
            self._adjustments.apply(own, {row: sequences[row] for row in adjusted})
        draw, keys = settings["draw"].copy(), np.zeros(len(sequences), np.int64)
        if draw[:, 0].any():
            keys = keys_of(settings["name"].copy(), settings["name_length"].copy(), positions)
        tokens, scoring = self._kernels.draw(own, draw, keys), None

        if len(scored):
            scoring = Scoring.of(logprobs, scored, _rows(tokens, wanted), int(settings["top_logprobs"].max()))
        first = len(sequences)
        for span in plan.spans:
            if span.scored:
                self._score_prompt(logits[first : (first := first + len(span.scored))], span)
        return SampledStep(sequences, tokens, logits, scoring, bool(settings["has_grammar"].any()))

    def _settings_of(self, sequences: list[Sequence], state: ndarray, logits: Tensor) -> ndarray:
        slots = state[:, SLOT]
        if (missing := slots.max(initial=0) + 1 - len(self._settings)) > 0:
            self._settings = np.append(self._settings, np.zeros(max(missing, len(self._settings)), SETTINGS))
        for row in (self._settings["start_number"][slots] != state[:, START_NUMBER]).nonzero()[0].tolist():
            self._settings[slots[row]] = _settings(sequences[row], logits.shape[1])
        return self._settings.take(slots)

    def _score_prompt(self, logits: Tensor, span: Span) -> None:
        """`logits` has a row for each of the span's scored positions."""
        sequence, size = span.sequence, CPU_LOGPROB_ROWS if logits.is_cpu else len(logits)
        following = sequence.tokens[span.scored.start + 1 : span.scored.stop + 1]
        for start in range(0, len(following), size):
            tokens, logprobs = following[start : start + size], logits[start : start + size].log_softmax(dim=1)
            rows, top = np.arange(len(tokens)), sequence.params.top_logprobs or 0
            scoring = Scoring.of(logprobs, rows, upload(np.array(tokens), logits.device), top)
            scores = scoring.scores(Download(torch.cat(scoring.parts)).wait(), len(tokens))
            if np.isnan(scores[:, 0]).any():
                _fail_as_not_finite(sequence)
            sequence.processor.add_prompt_logprobs(as_logprobs(tokens, scores, self._vocabulary.latin1))


@cache
def _indexes(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)


def _rows(tensor: Tensor, wanted: Tensor | None) -> Tensor:
    return tensor if wanted is None else tensor.index_select(0, wanted)


def _fail_as_not_finite(sequence: Sequence) -> None:
    sequence.error = sequence.error or SequenceError("engine_error", NOT_FINITE)


def _settings(sequence: Sequence, vocabulary: int) -> tuple[object, ...]:
    """The sequence's entry of SETTINGS."""
    params, has_grammar = sequence.params, sequence.processor.grammar is not None
    temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0
    factors = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    if len(name := f"{params.seed}/{sequence.processor.ordinal}/".encode()) > LONGEST_NAME:
        raise ValueError("the seed is too large")
    return (
        sequence.state[START_NUMBER],
        (temperature, params.top_k if 0 < params.top_k < vocabulary else vocabulary, params.top_p, params.min_p),
        factors,
        factors != (1, 0, 0),
        has_grammar,
        sequence.max_length if has_grammar or params.logit_bias else min(params.min_tokens, sequence.max_length),
        -1 if params.top_logprobs is None else params.top_logprobs,
        len(name),
        np.frombuffer(name.ljust(NAME_BYTES, b"\0"), np.uint8),
    )
