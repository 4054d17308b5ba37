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
    """A request's biases and bans on the device, which all of its choices share. None has no entries."""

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
            if params.logit_bias or params.allowed_token_ids or is_short:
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
    def with_bans() -> Bias | None:
        is_kept, banned = ~is_banned[tokens], is_banned.nonzero()[0].astype(np.int32)
        parts = (
            np.append(tokens[is_kept], banned),
            np.append(values[is_kept], np.full(len(banned), -np.inf, np.float32)),
        )
        return Bias(*(upload(part, device) for part in parts)) if len(parts[0]) else None

    tokens, values = map(np.asarray, sequence.params.bias_arrays)
    require_logits_for(tokens, vocabulary)
    is_banned = ~_listed(sequence, vocabulary) if sequence.params.allowed_token_ids else np.zeros(vocabulary, bool)
    usual = with_bans()
    is_banned[[token for token in sequence.processor.end_tokens if token < vocabulary]] = True
    return RequestBiases(usual, with_bans() if sequence.params.min_tokens and not is_banned.all() else usual)


def _listed(sequence: Sequence, vocabulary: int) -> ndarray:
    """For each token, whether it is among the `allowed_token_ids`."""
    tokens, is_listed = np.asarray(sequence.params.allowed_array), np.zeros(vocabulary, bool)
    require_logits_for(tokens, vocabulary)
    is_listed[tokens] = True
    return is_listed


def _allowed(sequence: Sequence, is_short: bool) -> ndarray | None:
    """The tokens that the grammar allows. `min_tokens` bans the end tokens, unless the grammar leaves no others."""
    assert sequence.processor.grammar
    try:
        allowed = sequence.processor.grammar.allowed()
    except SequenceError as error:
        sequence.error = error
        return None
    if sequence.params.allowed_token_ids and not (allowed := allowed & _listed(sequence, len(allowed))).any():
        sequence.error = SequenceError("invalid_value", "The schema needs a token that `allowed_token_ids` leaves out.")
        return None
    if not is_short:
        return allowed
    without_ends = allowed.copy()
    without_ends[[token for token in sequence.processor.end_tokens if token < len(allowed)]] = False
    return without_ends if without_ends.any() else allowed
