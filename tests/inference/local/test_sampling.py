from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from inference.interface.params import SamplingParams
from inference.kernels import draws
from inference.kernels.cpu import draws as cpu_draws
from inference.local.sampling import sample

CHANCES = [0.5, 0.25, 0.15, 0.07, 0.03]


def sequence(prompt=(), output=(), choice=0, **params):
    return SimpleNamespace(
        params=SamplingParams(**params),
        tokens=[*prompt, *output],
        output_counts=Counter(output),
        length=len(prompt) + len(output),
        prompt_length=len(prompt),
        processor=SimpleNamespace(ordinal=choice, grammar=None),
    )


def shares(count=4000, **params):
    logits = torch.tensor(CHANCES).log().repeat(count, 1)
    counts = Counter(sample(logits, [sequence(seed=seed, **params) for seed in range(count)]).tolist())
    return [counts[token] / count for token in range(len(CHANCES))]


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, [chance**2 for chance in CHANCES]),
        ({"temperature": 1e-40}, [1, 0, 0, 0, 0]),
        ({"top_k": 2}, [0.5, 0.25, 0, 0, 0]),
        ({"top_k": -1, "top_p": 1.0}, CHANCES),
        ({"top_p": 0.8}, [0.5, 0.25, 0.15, 0, 0]),
        ({"top_p": 0.0}, [1, 0, 0, 0, 0]),
        ({"min_p": 0.4}, [0.5, 0.25, 0, 0, 0]),
        ({"min_p": 1.0}, [1, 0, 0, 0, 0]),
        ({"logit_bias": {0: -100.0}}, [0, *CHANCES[1:]]),
    ],
)
def test_draws_follow_the_distribution_asked_for(params, weights):
    found = shares(**params)
    assert found == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
    assert [share > 0 for share in found] == [weight > 0 for weight in weights]


@pytest.mark.parametrize("spread", [0.5, 4.0])
@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 0.9, 0), (40, 0.7, 0), (3000, 0.95, 0), (6000, 1, 0.05)])
def test_the_tokens_kept_are_those_that_transformers_keeps(spread, top_k, top_p, min_p):
    scores = spread * torch.randn(3, 9000, generator=torch.Generator().manual_seed(0))
    expected = scores.clone()
    for warper in (TopKLogitsWarper(top_k or 9000), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        expected = warper(None, expected)
    kept = draws.kept_weights(scores, np.array([[1, top_k or 9000, top_p, min_p]] * 3, np.float32)) > 0
    assert (kept != expected.isfinite()).sum(dim=1).max() <= 1  # rounding may move the edge by one token


def test_the_cpu_kernel_draws_what_plain_torch_does():
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(400, 1003)) * rng.choice([0.5, 4], (400, 1))).astype(np.float32)
    choices = [0, 0.3, 1, 2], [1, 7, 300, 1003], [0, 0.5, 0.95, 1], [0, 0, 0.1]
    settings = np.stack([rng.choice(each, 400) for each in choices], axis=1).astype(np.float32)
    keys = rng.integers(2**63, size=400)
    found = cpu_draws.draw(logits, settings, keys)
    assert found.tolist() == draws.draw(torch.from_numpy(logits), settings, keys).tolist()
    assert (found != logits.argmax(axis=1)).sum() > 50


def test_equal_tokens_win_equally_often_across_a_vocabulary():
    rows, vocabulary = 40_000, 400
    keys = np.random.default_rng(0).integers(2**63, size=rows)
    settings = np.tile(np.array([1, vocabulary, 1, 0], np.float32), (rows, 1))
    counts = np.bincount(cpu_draws.draw(np.zeros((rows, vocabulary), np.float32), settings, keys), minlength=vocabulary)
    assert 0.8 < counts.var() / counts.mean() < 1.2  # Poisson's ratio is 1, and its deviation here is 0.07


def test_a_draw_depends_on_seed_choice_and_position_but_not_on_the_batch():
    def draw(*sequences):
        return sample(torch.zeros(len(sequences), 50_000), list(sequences)).tolist()

    variants = [sequence(seed=1), sequence(seed=2), sequence(seed=1, choice=1), sequence(seed=1, output=[0])]
    alone = [draw(variant)[0] for variant in variants]
    assert len(set(alone)) == 4
    assert draw(sequence(temperature=0), *variants[::-1])[1:] == alone[::-1]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"repetition_penalty": 2.0}, [2.0, 1.5, -4.0, 1.0]),
        ({"presence_penalty": 1.0}, [4.0, 2.0, -3.0, 1.0]),
        ({"frequency_penalty": 1.0}, [4.0, 1.0, -3.0, 1.0]),
        ({"frequency_penalty": 1.0, "logit_bias": {1: 0.5}}, [4.0, 1.5, -3.0, 1.0]),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(params, expected):
    logits = torch.tensor([[4.0, 3.0, -2.0, 1.0]] * 2)
    sample(logits, [sequence(temperature=0), sequence(prompt=[0], output=[1, 1, 2], temperature=0, **params)])
    assert logits.tolist() == [[4.0, 3.0, -2.0, 1.0], expected]
