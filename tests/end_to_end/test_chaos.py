"""A short chaos run, with each kind of fault once."""

import asyncio
from copy import deepcopy

import pytest

from benchmarks import fake
from benchmarks.chaos.audit import violations
from benchmarks.chaos.run import Run
from benchmarks.deployment import temporary_deployment

pytestmark = [pytest.mark.postgresql, pytest.mark.slow]


@pytest.fixture(scope="module")
def evidence():
    with temporary_deployment("postgresql", **fake.variables()) as deployment:
        return asyncio.run(Run(deployment, "fake", seed=1).go(requests=108, faults=9))


def test_the_promises_hold(evidence):
    assert violations(evidence) == []
    assert sum(record["status"] == "completed" for record in evidence.records.values()) > 20


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (lambda evidence, record: record.update(status="running"), "still live"),
        (lambda evidence, record: record["events"].append({"kind": "aborted"}), "did not end once"),
        (lambda evidence, record: record["choices"][0].update(text=""), "text that its record lacks"),
        (lambda evidence, record: record["choices"][0].update(text=record["choices"][0]["text"] * 2), "undisturbed"),
        (lambda evidence, record: record.update(completion_tokens=0), "was given the endings"),
        (lambda evidence, record: evidence.records.pop(record["id"]), "has no record"),
        (lambda evidence, record: evidence.engines[0].update(kv_tokens_used=16), "leaked"),
        (lambda evidence, record: evidence.batches[0]["lines"].pop(), "lost or repeated a line"),
        (lambda evidence, record: evidence.heard.pop(), "was lost"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_audit_catches_a_planted_fault(evidence, plant, words):
    evidence = deepcopy(evidence)
    served = [h for c in evidence.clients if not c.abort_counts for h in c.received if h.endings and h.texts[0]]
    plant(
        evidence,
        next(record for received in served if (record := evidence.records[received.id])["status"] == "completed"),
    )
    assert words in " ".join(violations(evidence))
