"""The biases and bans that change a row of logits before a token is drawn from it."""

from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.interface.errors import SequenceError
from inference.kernels import penalties
from inference.kernels.cpu import penalties as cpu_penalties
from inference.kernels.penalties import Bias
from inference.kernels.transfers import upload
from inference.local.token_counts import require_logits_for
from inference.scheduler.sequence import Sequence


class RequestBiases(NamedTuple):
    """A request's `logit_bias` on the device, which all of its choices share. None has no entries."""

    usual: Bias | None
    before_min_tokens: Bias | None  # it also bans the end tokens


class Adjustments:
    def __init__(self) -> None:
        self._biases: dict[str, RequestBiases] = {}  # by the request's key

    def keep_only(self, running: Collection[Sequence]) -> None:
        """Frees what other requests had. It is built again if they run again."""
        if self._biases:
            self._biases = {key: self._biases[key] for key in self._biases.keys() & map(attrgetter("key"), running)}

    def apply(self, logits: Tensor, sequences: dict[int, Sequence]) -> None:
        """Changes the rows in place. `sequences` are by row."""
        biases, masks = {}, {}
        for row, sequence in sequences.items():
            params, grammar = sequence.params, sequence.processor.grammar
            is_masked = grammar is not None and grammar.constrains
            is_short = sequence.length - sequence.prompt_length < params.min_tokens
            if params.logit_bias or is_short:
                shared = self._biases_of(sequence, logits)
                if bias := shared.before_min_tokens if is_short and not is_masked else shared.usual:
                    biases[row] = bias
            if is_masked and (allowed := _allowed(sequence, is_short)) is not None:
                masks[row] = ~allowed
        if logits.is_cpu:
            cpu_penalties.add_biases(logits.numpy(), biases)
        else:
            penalties.add_biases(logits, biases)
        if masks:
            rows, forbidden = (upload(np.array(list(each)), logits.device) for each in (masks, masks.values()))
            logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)

    def _biases_of(self, sequence: Sequence, logits: Tensor) -> RequestBiases:
        if sequence.key not in self._biases:
            self._biases[sequence.key] = _upload_biases(sequence, logits.shape[1], logits.device)
        return self._biases[sequence.key]


def _upload_biases(sequence: Sequence, vocabulary: int, device: torch.device) -> RequestBiases:
    def on_device(tokens: ndarray, values: ndarray) -> Bias | None:
        return Bias(upload(tokens, device), upload(values, device)) if len(tokens) else None

    tokens, values = map(np.asarray, sequence.params.bias_arrays)
    require_logits_for(tokens, vocabulary)
    usual = on_device(tokens, values)
    ends = np.array([token for token in sequence.processor.end_tokens if token < vocabulary], np.int32)
    if not sequence.params.min_tokens or len(ends) == vocabulary:
        return RequestBiases(usual, usual)
    others, bans = ~np.isin(tokens, ends), np.full(len(ends), -np.inf, np.float32)
    return RequestBiases(usual, on_device(np.append(tokens[others], ends), np.append(values[others], bans)))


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
