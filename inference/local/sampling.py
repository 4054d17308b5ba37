"""Picks one token for each row of logits. A row's result never depends on the other rows."""

import hashlib
from collections import defaultdict

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.interface.errors import SequenceError
from inference.kernels import draws
from inference.kernels.cpu import draws as cpu_draws
from inference.kernels.transfers import upload
from inference.scheduler.scheduler import Span
from inference.scheduler.sequence import Sequence
from inference.text.vocabulary import Vocabulary

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature can overflow
LEAST_LOGPROB = -9999.0  # JSON has no infinity

Entries = dict[tuple[int, int], float]  # by row and token


def sample_with_logprobs(logits: Tensor, sequences: list[Sequence], plan: list[Span], vocabulary: Vocabulary) -> Tensor:
    """Samples for `sequences`, and gives the output processors any logprobs that their requests want.

    `logits` has a row for each of `sequences`, then one for each scored prompt position of the plan. Logprobs come from
    the model's own logits, before any penalty, bias, mask or temperature. Reading them waits for the device.
    """
    rows = [row for row, sequence in enumerate(sequences) if sequence.params.top_logprobs is not None]
    scored = [(span.sequence, span.sequence.tokens[at + 1]) for span in plan for at in span.scored]
    if not rows and not scored:
        return sample(logits[: len(sequences)], sequences)
    wanted = upload(np.array([*range(len(sequences), len(sequences) + len(scored)), *rows]), logits.device)
    logprobs = logits[wanted].log_softmax(dim=1).nan_to_num_(LEAST_LOGPROB, 0, LEAST_LOGPROB)
    tokens = sample(logits[: len(sequences)], sequences)
    sampled = tokens.tolist()
    _append_logprobs(logprobs, scored + [(sequences[row], sampled[row]) for row in rows], vocabulary)
    return tokens


def sample(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """logits: float32 [sequences, vocabulary], changed in place. The tokens stay on its device."""
    _penalize_repeats(logits, sequences)
    _add_biases(logits, sequences)
    _forbid(logits, sequences)
    settings = np.array([_settings(sequence, logits.shape[1]) for sequence in sequences], np.float32).reshape(-1, 4)
    keys = np.array([_key(sequence) for sequence in sequences], np.int64)
    if logits.is_cpu:
        return torch.from_numpy(cpu_draws.draw(logits.numpy(), settings, keys))
    return draws.draw(logits, settings, keys)


def _append_logprobs(logprobs: Tensor, scored: list[tuple[Sequence, int]], vocabulary: Vocabulary) -> None:
    """`scored` has a sequence and a token for each row."""
    chosen = torch.tensor([[token] for _, token in scored], device=logprobs.device)
    most = max(sequence.params.top_logprobs or 0 for sequence, _ in scored)
    best = logprobs.topk(min(most, logprobs.shape[1]), dim=1)
    found = logprobs.gather(1, chosen)[:, 0].tolist(), best.indices.tolist(), best.values.tolist()
    for (sequence, token), logprob, top_ids, top_logprobs in zip(scored, *found, strict=True):
        processor = sequence.processor
        if sequence.params.echoes and not processor.pieces and not processor.logprobs:
            processor.logprobs.append((vocabulary.latin1(sequence.tokens[0]), None, []))  # nothing predicts the first
        top = list(zip(map(vocabulary.latin1, top_ids), top_logprobs, strict=True))[: sequence.params.top_logprobs]
        processor.logprobs.append((vocabulary.latin1(token), logprob, top))


def _penalize_repeats(logits: Tensor, sequences: list[Sequence]) -> None:
    entries = {
        (row, token): sequence.params.repetition_penalty
        for row, sequence in enumerate(sequences)
        if sequence.params.repetition_penalty != 1
        for token in set(sequence.tokens)
    }
    if entries:
        where, penalty = _sparse(entries, logits)
        seen = logits[where]
        logits[where] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _add_biases(logits: Tensor, sequences: list[Sequence]) -> None:
    entries: Entries = defaultdict(float)
    for row, sequence in enumerate(sequences):
        params = sequence.params
        for token, bias in params.logit_bias.items():
            entries[row, token] += bias
        if params.frequency_penalty or params.presence_penalty:
            for token, count in sequence.output_counts.items():
                entries[row, token] -= params.presence_penalty + params.frequency_penalty * count
    if entries:
        where, biases = _sparse(entries, logits)
        logits[where] += biases


def _forbid(logits: Tensor, sequences: list[Sequence]) -> None:
    masks = {}
    for row, sequence in enumerate(sequences):
        if (allowed := _allowed(sequence, logits.shape[1])) is not None:
            masks[row] = ~allowed
    if masks:
        rows = upload(np.array(list(masks)), logits.device)
        logits[rows] = logits[rows].masked_fill_(upload(np.stack(list(masks.values())), logits.device), -torch.inf)


def _allowed(sequence: Sequence, vocabulary: int) -> ndarray | None:
    """The tokens that the grammar and `min_tokens` allow. None means all."""
    grammar = sequence.processor.grammar
    try:
        allowed = grammar.allowed() if grammar else None
    except SequenceError as error:
        sequence.error = error
        return None
    if sequence.length - sequence.prompt_length >= sequence.params.min_tokens:
        return allowed
    without_ends = np.ones(vocabulary, bool) if allowed is None else allowed.copy()
    without_ends[[token for token in sequence.processor.end_tokens if token < vocabulary]] = False
    return without_ends if without_ends.any() else allowed


def _settings(sequence: Sequence, vocabulary: int) -> tuple[float, float, float, float]:
    params = sequence.params
    temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0
    return temperature, params.top_k if 0 < params.top_k < vocabulary else vocabulary, params.top_p, params.min_p


def _key(sequence: Sequence) -> int:
    """A draw's randomness depends only on the seed, the choice and the position."""
    name = f"{sequence.params.seed}/{sequence.processor.ordinal}/{sequence.length - sequence.prompt_length}".encode()
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()) >> 1


def _sparse(entries: Entries, logits: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    index = upload(np.array(list(entries), np.int64), logits.device)
    return index.unbind(1), upload(np.array(list(entries.values()), np.float32), logits.device)
