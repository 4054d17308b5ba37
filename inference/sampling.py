"""Picks one token for each row of logits. A row's result never depends on the other rows."""

import hashlib
import math

import torch
from torch import Tensor

from inference.params import SamplingParams
from inference.sequence import Sequence

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature can overflow
CANDIDATES = 256  # most nuclei fit in this many tokens, which spares sorting the vocabulary


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """logits: float32 [sequences, vocabulary], changed in place."""
    _penalize_repeats(logits, sequences)
    _add_biases(logits, sequences)
    rows = [row for row, sequence in enumerate(sequences) if sequence.params.temperature >= GREEDY_BELOW]
    if rows:
        drawing = [sequences[row] for row in rows]
        params = [sequence.params for sequence in drawing]
        scores = logits[rows].div_(_column([p.temperature for p in params], logits))
        scores.masked_fill_(scores < _cutoffs(scores, params), -math.inf)
        logits[rows] = scores.add_(_gumbel_noise(scores, drawing))
    if logits.is_cpu:
        return logits.numpy().argmax(axis=1).tolist()  # NumPy's argmax is vectorized, and torch's is not
    return logits.argmax(dim=1).tolist()


def _penalize_repeats(logits: Tensor, sequences: list[Sequence]) -> None:
    entries = [
        (row, token, sequence.params.repetition_penalty)
        for row, sequence in enumerate(sequences)
        if sequence.params.repetition_penalty != 1
        for token in set(sequence.tokens)
    ]
    if entries:
        where, penalty = _sparse(entries, logits)
        seen = logits[where]
        logits[where] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _add_biases(logits: Tensor, sequences: list[Sequence]) -> None:
    entries: list[tuple[int, int, float]] = []
    for row, sequence in enumerate(sequences):
        params = sequence.params
        entries.extend((row, token, bias) for token, bias in params.logit_bias.items())
        if params.frequency_penalty or params.presence_penalty:
            entries.extend(
                (row, token, -params.presence_penalty - params.frequency_penalty * count)
                for token, count in sequence.output_counts.items()
            )
    if entries:
        logits.index_put_(*_sparse(entries, logits), accumulate=True)


def _cutoffs(scores: Tensor, params: list[SamplingParams]) -> Tensor:
    """The lowest score that each row keeps: [rows, 1]."""
    vocabulary = scores.shape[1]
    min_p = _column([math.log(p.min_p) if p.min_p else -math.inf for p in params], scores)
    cutoffs = scores.amax(dim=1, keepdim=True) + min_p
    rows = [row for row, p in enumerate(params) if 0 < p.top_k < vocabulary or p.top_p < 1]
    for width in (min(CANDIDATES, vocabulary), min(16 * CANDIDATES, vocabulary), vocabulary):
        if not rows:
            break
        found, settled = _top_cutoffs(scores[rows], [params[row] for row in rows], width)
        cutoffs[rows] = torch.where(settled, torch.maximum(cutoffs[rows], found), cutoffs[rows])
        rows = [row for row, done in zip(rows, settled.flatten().tolist(), strict=True) if not done]
    return cutoffs


def _top_cutoffs(scores: Tensor, params: list[SamplingParams], width: int) -> tuple[Tensor, Tensor]:
    """Top-k, then top-p, among each row's best `width` scores. Also says for which rows those were enough."""
    vocabulary = scores.shape[1]
    top_k = _column([p.top_k if 0 < p.top_k < vocabulary else vocabulary for p in params], scores)
    top_p = _column([p.top_p if p.top_p < 1 else math.inf for p in params], scores)
    best = scores.topk(width, dim=1).values
    within_k = torch.arange(width, device=scores.device) < top_k
    total = torch.where(
        top_k <= width,
        best.masked_fill(~within_k, -math.inf).logsumexp(dim=1, keepdim=True),
        scores.logsumexp(dim=1, keepdim=True),
    )
    mass = (best - total).exp().cumsum(dim=1)
    kept = torch.minimum((mass < top_p).sum(dim=1, keepdim=True) + 1, top_k.long())
    settled = (top_k <= width) | ((top_k == vocabulary) & (kept <= width))
    return best.gather(1, kept.clamp(max=width) - 1), settled


def _gumbel_noise(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    """Noise that depends only on (seed, choice, position).

    The largest of scores + noise is a draw from softmax(scores). Unlike a walk along the cumulative distribution,
    it almost never changes with the rounding differences between one batch and another.
    """
    noise = torch.empty_like(scores)
    generator = torch.Generator(scores.device)
    for row, sequence in zip(noise, sequences, strict=True):
        name = f"{sequence.params.seed}/{sequence.choice}/{sequence.generated}".encode()
        generator.manual_seed(int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()))
        row.uniform_(generator=generator)
    return noise.clamp_(1e-20, 1 - 2**-24).log_().neg_().log_().neg_()


def _column(values: list[float], like: Tensor) -> Tensor:
    return like.new_tensor(values).unsqueeze(1)


def _sparse(entries: list[tuple[int, int, float]], logits: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    rows, tokens, values = zip(*entries, strict=True)
    index = torch.tensor([rows, tokens], device=logits.device)
    return (index[0], index[1]), logits.new_tensor(values)
