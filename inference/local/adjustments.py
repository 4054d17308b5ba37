"""The penalties, biases and bans that change a row of logits before a token is drawn from it.

What they need is kept in arrays from step to step, so a step does no work in Python for a token of a sequence's past.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.interface.errors import SequenceError
from inference.kernels import penalties
from inference.kernels.cpu import penalties as cpu_penalties
from inference.kernels.penalties import Bias, Penalty
from inference.kernels.transfers import upload
from inference.scheduler.sequence import Sequence

SPARE_ENTRIES = 256  # TokenCounts grows by this many at a time


class TokenCounts:
    """The distinct tokens of a sequence, and how often its output has each. Only its own tokens determine them."""

    def __init__(self, sequence: Sequence, vocabulary: int) -> None:
        start = 0 if sequence.params.repetition_penalty != 1 else sequence.prompt_length  # the others ignore the prompt
        tokens = np.array(sequence.tokens[start:], np.int32)
        self._tokens, places = np.unique(tokens, return_inverse=True)
        output = places[sequence.prompt_length - start :]
        self._counts = np.bincount(output, minlength=len(self._tokens)).astype(np.int32)
        _require_logits_for(self._tokens, vocabulary)
        self._distinct, self._counted = len(self._tokens), len(sequence.tokens)

    def catch_up(self, sequence: Sequence) -> tuple[ndarray, ndarray]:
        """Counts the tokens that are new since the last call. Returns the distinct tokens, and their counts."""
        for token in sequence.tokens[self._counted :]:
            if self._distinct == len(self._tokens):
                self._tokens, self._counts = (np.pad(each, (0, SPARE_ENTRIES)) for each in (self._tokens, self._counts))
            self._distinct = cpu_penalties.count(self._tokens, self._counts, self._distinct, token)
        self._counted = len(sequence.tokens)
        return self._tokens[: self._distinct], self._counts[: self._distinct]


class RequestBiases(NamedTuple):
    """A request's `logit_bias` on the device, which all of its choices share. None has no entries."""

    usual: Bias | None
    before_min_tokens: Bias | None  # it also bans the end tokens


class Adjustments:
    def __init__(self) -> None:
        self._counts: dict[Sequence, TokenCounts] = {}
        self._biases: dict[str, RequestBiases] = {}  # by the request's key

    def keep_only(self, running: Collection[Sequence]) -> None:
        """Frees what other sequences and requests had. It is built again if they run again."""
        if self._counts:
            self._counts = {sequence: self._counts[sequence] for sequence in running if sequence in self._counts}
        if self._biases:
            self._biases = {each.key: self._biases[each.key] for each in running if each.key in self._biases}

    def apply(self, logits: Tensor, sequences: list[Sequence], drawn: Tensor | None) -> None:
        """Changes each sequence's row in place. `drawn` has the previous step's tokens, if they are still pending."""
        penalized, biases, masks = [], {}, {}
        for row, sequence in enumerate(sequences):
            params, grammar = sequence.params, sequence.processor.grammar
            is_masked = grammar is not None and grammar.constrains
            if params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty:
                penalized.append(self._penalty(row, sequence, logits.shape[1]))
            is_short = sequence.length - sequence.prompt_length < params.min_tokens
            if params.logit_bias or is_short:
                shared = self._biases_of(sequence, logits)
                if bias := shared.before_min_tokens if is_short and not is_masked else shared.usual:
                    biases[row] = bias
            if is_masked and (allowed := _allowed(sequence, is_short)) is not None:
                masks[row] = ~allowed
        if logits.is_cpu and drawn is None:
            cpu_penalties.penalize(logits.numpy(), penalized)
            cpu_penalties.add_biases(logits.numpy(), biases)
        else:
            penalties.penalize(logits, penalized, drawn)
            penalties.add_biases(logits, biases)
        if masks:
            rows, forbidden = (upload(np.array(list(each)), logits.device) for each in (masks, masks.values()))
            logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)

    def _penalty(self, row: int, sequence: Sequence, vocabulary: int) -> Penalty:
        if sequence not in self._counts:
            self._counts[sequence] = TokenCounts(sequence, vocabulary)
        params = sequence.params
        factors = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        pending_row = sequence.pending_row if sequence.pending else None
        return Penalty(row, *self._counts[sequence].catch_up(sequence), *factors, pending_row)

    def _biases_of(self, sequence: Sequence, logits: Tensor) -> RequestBiases:
        if sequence.key not in self._biases:
            self._biases[sequence.key] = _upload_biases(sequence, logits.shape[1], logits.device)
        return self._biases[sequence.key]


def _upload_biases(sequence: Sequence, vocabulary: int, device: torch.device) -> RequestBiases:
    def on_device(tokens: ndarray, values: ndarray) -> Bias | None:
        return Bias(upload(tokens, device), upload(values, device)) if len(tokens) else None

    tokens, values = map(np.asarray, sequence.params.bias_arrays)
    _require_logits_for(tokens, vocabulary)
    usual = on_device(tokens, values)
    ends = np.array([token for token in sequence.processor.end_tokens if token < vocabulary], np.int32)
    if not sequence.params.min_tokens or len(ends) == vocabulary:
        return RequestBiases(usual, usual)
    others, bans = ~np.isin(tokens, ends), np.full(len(ends), -np.inf, np.float32)
    return RequestBiases(usual, on_device(np.append(tokens[others], ends), np.append(values[others], bans)))


def _require_logits_for(tokens: ndarray, vocabulary: int) -> None:
    if len(tokens) and (tokens.min() < 0 or tokens.max() >= vocabulary):
        raise ValueError("a token is outside the vocabulary")  # kernels check no index


def _allowed(sequence: Sequence, is_short: bool) -> ndarray | None:
    """The tokens that the grammar allows. `min_tokens` bans the end tokens, unless the grammar leaves no others."""
    assert sequence.processor.grammar
    try:
        allowed = sequence.processor.grammar.allowed()
    except SequenceError as error:
        sequence.error = error
        return None
    if not is_short:
        return allowed
    without_ends = allowed.copy()
    without_ends[[token for token in sequence.processor.end_tokens if token < len(allowed)]] = False
    return without_ends if without_ends.any() else allowed
