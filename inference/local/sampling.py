"""Picks one token for each row of logits. A row's result never depends on the other rows."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.interface.errors import SequenceError
from inference.kernels import draws, penalties, scores
from inference.kernels.cpu import draws as cpu_draws
from inference.kernels.cpu import penalties as cpu_penalties
from inference.kernels.cpu import scores as cpu_scores
from inference.kernels.cpu.keys import LONGEST_NAME, NAME_BYTES, keys_of
from inference.kernels.transfers import Download, upload
from inference.local.adjustments import Adjustments
from inference.local.token_counts import TokenCounts
from inference.scheduler.plan import Plan, Span
from inference.scheduler.sequence import Sequence
from inference.scheduler.state import PROMPT_LENGTH, SLOT, START_NUMBER, lengths
from inference.text.logprobs import NO_ID

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature can overflow
LEAST_LOGPROB = -9999.0  # JSON has no infinity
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
        ("scoring", np.float32, 4),  # as `scores.score` takes them
        ("scores_raw_logits", np.bool_),  # its logprobs are those from before any penalty, bias or mask
        ("name_length", np.int64),
        ("name", np.uint8, NAME_BYTES),  # A draw's randomness depends only on the seed, the choice and the position.
    ],
    align=True,
)


class SamplingKernels(NamedTuple):
    draw: Callable[[Tensor, ndarray, ndarray], Tensor]
    penalize: Callable[[Tensor, penalties.Penalties, Tensor | None], None]
    score: Callable[[Tensor, ndarray, Tensor, int], list[Tensor]] = scores.score


def _draw_on_cpu(logits: Tensor, settings: ndarray, keys: ndarray) -> Tensor:
    return torch.from_numpy(cpu_draws.draw(logits.numpy(), settings, keys))


PLAIN = SamplingKernels(draws.draw, penalties.penalize)
ON_CPU = SamplingKernels(_draw_on_cpu, cpu_penalties.penalize, cpu_scores.score)


class Scoring(NamedTuple):
    """The logprobs of some rows of logits, as flat tensors that one copy can bring to the host."""

    rows: ndarray
    top: int  # how many of the likeliest tokens each row has
    parts: list[Tensor]  # each row's own logprob, and then the logprobs and the ids of the likeliest

    def scores(self, found: ndarray, count: int) -> ndarray:
        """Makes `count` rows, as in `EngineOutput.scores`, of the joined parts. An overflow gives NaN."""
        found, rows = np.maximum(found, LEAST_LOGPROB), self.rows
        table = np.full((count, 1 + 2 * self.top), NO_ID, np.float32)
        table[rows, 0] = found[: len(rows)]
        if self.top:
            values, ids = found[len(rows) :].reshape(2, len(rows), -1)
            table[rows, 1 : 2 * ids.shape[1] : 2], table[rows, 2 : 2 * ids.shape[1] + 1 : 2] = ids, values
        return table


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
        found, count, scored = self._download.wait(), len(self.sequences), None
        tokens = found[:count].astype(np.int64)
        has_failed = tokens == draws.NO_TOKEN
        if self._scoring:
            scored = self._scoring.scores(found[count:], count)
            has_failed |= np.isnan(scored[:, 0])
        for row in has_failed.nonzero()[0].tolist():
            _fail_as_not_finite(self.sequences[row])
        return tokens, scored


class Sampler:
    def __init__(self, kernels: SamplingKernels = ON_CPU) -> None:
        self._kernels = kernels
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
        have them yet.
        """
        sequences, state = plan.sampling, plan.sampling_state()
        own = logits[: len(sequences)]
        settings = self._settings_of(sequences, state, own)
        positions = lengths(state) - state[:, PROMPT_LENGTH]
        is_adjusted = positions < settings["adjusted_until"]
        if len(restored := (settings["scores_raw_logits"] & (settings["is_penalized"] | is_adjusted)).nonzero()[0]):
            raw = own.index_select(0, raw_rows := upload(restored, own.device))

        if len(rows := settings["is_penalized"].nonzero()[0]):
            factors = settings["penalties"].take(rows, axis=0)
            if penalized := self._counts.for_step(own, rows, sequences, state.take(rows, axis=0), factors):
                self._kernels.penalize(own, penalized, drawn)
        if adjusted := is_adjusted.nonzero()[0].tolist():
            self._adjustments.apply(own, {row: sequences[row] for row in adjusted})
        draw, keys = settings["draw"].copy(), np.zeros(len(sequences), np.int64)
        if draw[:, 0].any():
            keys = keys_of(settings["name"].copy(), settings["name_length"].copy(), positions)
        tokens, scoring = self._kernels.draw(own, draw, keys), None

        if len(scored := (settings["top_logprobs"] >= 0).nonzero()[0]):
            if len(restored):
                own[raw_rows] = raw
            wanted = None if len(scored) == len(sequences) else upload(scored, own.device)
            how, top = settings["scoring"].take(scored, axis=0), int(settings["top_logprobs"].max())
            scoring = self._score(_rows(own, wanted), scored, how, _rows(tokens, wanted), top)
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

    def _score(self, logits: Tensor, rows: ndarray, settings: ndarray, tokens: Tensor, top: int) -> Scoring:
        """`logits`, `settings` and `tokens` have an entry for each of `rows`."""
        return Scoring(rows, top, self._kernels.score(logits, settings, tokens, min(top, logits.shape[1])))

    def _score_prompt(self, logits: Tensor, span: Span) -> None:
        """`logits` has a row for each of the span's scored positions. Nothing is drawn, so nothing is processed."""
        sequence, (count, vocabulary) = span.sequence, logits.shape
        tokens = upload(np.array(sequence.tokens[span.scored.start + 1 : span.scored.stop + 1]), logits.device)
        settings = np.full((count, 4), scores.unchanged(vocabulary), np.float32)
        scoring = self._score(logits, np.arange(count), settings, tokens, sequence.processor.prompt_top or 0)
        found, ranks = scoring.scores(Download(torch.cat(scoring.parts)).wait(), count), []
        if np.isnan(found[:, 0]).any():
            _fail_as_not_finite(sequence)
        if sequence.processor.ranks_prompt:
            ranks = (logits >= logits.gather(1, tokens[:, None])).count_nonzero(dim=1).tolist()
        sequence.processor.add_prompt_scores(found, ranks)


def _rows(tensor: Tensor, wanted: Tensor | None) -> Tensor:
    return tensor if wanted is None else tensor.index_select(0, wanted)


def _fail_as_not_finite(sequence: Sequence) -> None:
    sequence.error = sequence.error or SequenceError("engine_error", NOT_FINITE)


def _settings(sequence: Sequence, vocabulary: int) -> tuple[object, ...]:
    """The sequence's entry of SETTINGS."""
    params, has_grammar = sequence.params, sequence.processor.grammar is not None
    temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0
    factors = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    if len(name := f"{sequence.processor.seed}/{sequence.processor.ordinal}/".encode()) > LONGEST_NAME:
        raise ValueError("the seed is too large")
    draw = temperature, params.top_k if 0 < params.top_k < vocabulary else vocabulary, params.top_p, params.min_p
    is_always_adjusted = has_grammar or params.logit_bias or params.allowed_token_ids
    is_processed = params.logprobs_mode == "processed"
    return (
        sequence.state[START_NUMBER],
        draw,
        factors,
        factors != (1, 0, 0),
        has_grammar,
        sequence.max_length if is_always_adjusted else min(params.min_tokens, sequence.max_length),
        -1 if params.top_logprobs is None else params.top_logprobs,
        draw if is_processed and temperature else scores.unchanged(vocabulary),
        params.top_logprobs is not None and not is_processed,
        len(name),
        np.frombuffer(name.ljust(NAME_BYTES, b"\0"), np.uint8),
    )
