import hashlib
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.params import SamplingParams
from inference.kernels import draws
from inference.kernels.cpu import draws as cpu_draws
from inference.kernels.cpu.keys import NAME_BYTES, keys_of
from inference.local.sampling import ON_CPU, PLAIN, Sampler
from inference.scheduler.plan import Plan, Span
from inference.scheduler.sequence import Sequence
from inference.scheduler.state import LAST_TOKEN, NO_SLOT
from inference.scheduler.table import SequenceTable

CHANCES = [0.5, 0.25, 0.15, 0.07, 0.03]


def sequence(prompt=(0,), output=(), choice=0, ends=(), **params):
    request = EngineRequest(object(), [list(prompt)], SamplingParams(**params))
    processor = SimpleNamespace(
        request=request, prompt=list(prompt), choice=OpenChoice(choice, output), max_tokens=9999
    )
    vars(processor).update(seed=request.params.seed, ordinal=choice, grammar=None, end_tokens=ends)
    return Sequence(processor)


def sample(logits, sequences, drawn=None, sampler=None):
    if not sampler:
        table = SequenceTable()
        for each in sequences:
            table.add(each)
    step = (sampler or Sampler()).sample(logits, Plan([Span(each, 0, 1, True) for each in sequences]), drawn)
    return torch.tensor(step.wait()[0])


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


def test_a_key_is_the_digest_that_hashlib_gives():
    cases = [(seed, position) for seed in (0, -(2**63), 2**64 - 1, 77) for position in (0, 9, 10, 99, 100, 1234567)]
    names = [f"{seed}/{position % 128}/".encode() for seed, position in cases]
    padded = np.array([list(name.ljust(NAME_BYTES, b"\0")) for name in names], np.uint8)
    found = keys_of(padded, np.array(list(map(len, names))), np.array([position for _, position in cases]))
    digests = [
        hashlib.blake2b(b"%s%d" % (name, case[1]), digest_size=8) for name, case in zip(names, cases, strict=True)
    ]
    assert found.tolist() == [int.from_bytes(each.digest()) >> 1 for each in digests]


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


def adjusted(row, params, prompt, output, ends):
    """What the settings mean, one token at a time."""
    row = row.clone()
    for token in {*prompt, *output}:
        row[token] = (
            row[token] / params.repetition_penalty if row[token] > 0 else row[token] * params.repetition_penalty
        )
    for token, count in Counter(output).items():
        row[token] -= params.presence_penalty + params.frequency_penalty * count
    for token, bias in params.logit_bias.items():
        row[token] += bias
    if len(output) < params.min_tokens:
        row[list(ends)] = -torch.inf
    return row


@pytest.mark.parametrize("plans_ahead", [False, True])
@pytest.mark.parametrize("kernels", [ON_CPU, PLAIN], ids=["numba", "torch"])
def test_the_state_kept_between_steps_gives_the_logits_that_the_tokens_so_far_define(kernels, plans_ahead, monkeypatch):
    monkeypatch.setattr("inference.local.token_counts.SPARE_ENTRIES", 3)
    rng, sampler, drawn, noise = random.Random(0), Sampler(kernels), None, torch.Generator().manual_seed(0)
    table = SequenceTable()
    settings = {
        "repetition_penalty": [1, 0.7, 1.3],
        "frequency_penalty": [0, -0.1, 0.3],
        "presence_penalty": [0, 0.6],
        "logit_bias": [{}, {2: 1.5, 7: -0.3}],
        "min_tokens": [0, 9],
    }
    outputs = {
        sequence(
            rng.choices(range(20), k=6), ends=(2, 3), seed=seed, **{k: rng.choice(v) for k, v in settings.items()}
        ): []
        for seed in range(16)
    }
    for _ in range(40):
        running = rng.sample(list(outputs), 13)  # the rows move, and most of the other sequences are preempted
        for each in list(table.running):
            if each not in running and rng.random() < 0.7:
                table.remove(each)
        for each in running:
            if each.slot == NO_SLOT:
                table.add(each)
        logits = torch.randn(len(running), 20, generator=noise)
        expected = [
            adjusted(row, s.params, s.tokens[:6], outputs[s], (2, 3)) for row, s in zip(logits, running, strict=True)
        ]
        tokens = sample(logits, running, drawn, sampler)
        assert torch.equal(logits, torch.stack(expected))
        sampler.keep_only(running)
        for each, output in outputs.items():
            if each in running:
                each.pending_row = running.index(each)
                output.append(int(tokens[each.pending_row]))
            each.pending = int(plans_ahead and each in running)
            each.tokens[6:] = output[: len(output) - each.pending]
            each.known, each.state[LAST_TOKEN] = len(each.tokens), each.tokens[-1]
        drawn = tokens if plans_ahead else None


def test_min_tokens_gives_way_when_every_token_is_an_end_token():
    assert sample(torch.tensor([[1.0, 2.0]]), [sequence(temperature=0, min_tokens=5, ends=(0, 1))]).tolist() == [1]


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5, 2])
@pytest.mark.parametrize("penalty", [0.01, 100])
@pytest.mark.parametrize("bias", [-100.0, 100.0])
def test_extreme_settings_still_pick_the_token_that_they_favour(temperature, penalty, bias):
    logits = torch.tensor([[-65504, torch.finfo().min, -torch.inf, 65504, 0]])
    settings = {"repetition_penalty": penalty, "frequency_penalty": -2, "logit_bias": dict.fromkeys(range(5), bias)}
    extreme = sequence(range(5), [3] * 1000, temperature=temperature, top_p=0, min_p=1, **settings)
    assert (sample(logits, [extreme]).tolist(), extreme.error) == ([3], None)
    assert draws.draw(logits, np.array([[max(temperature, 1e-5), 5, 0, 1]], np.float32), np.array([1])).tolist() == [3]


@pytest.mark.parametrize("temperature", [0, 1])
def test_both_kernels_give_no_token_for_a_row_that_is_not_finite(temperature):
    inf, nan = np.inf, np.nan
    logits = np.array([[nan] * 3, [5, 1, nan], [1, inf, 2], [-inf] * 3, [-inf, -inf, 1]], np.float32)
    settings, keys = np.array([[temperature, 2, 0.9, 0]] * 5, np.float32), np.arange(5)
    expected = [draws.NO_TOKEN] * 4 + [2]
    assert cpu_draws.draw(logits, settings, keys).tolist() == expected
    assert draws.draw(torch.from_numpy(logits), settings, keys).tolist() == expected
