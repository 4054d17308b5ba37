"""The promise of the CPU's kernels that a token's logits do not depend on its batch, its chunks or the threads."""

import torch

from inference.kernels.cpu import thread_pool
from inference.scheduler.plan import Plan, Span
from tests.inference.rigs import SIZES, two_steps


def assert_batching_changes_no_bit(model):
    first, second = two_steps((299, 1), (5, 270), (0, 1), (31, 2))
    alone = [model.run(Plan([Span(span.sequence, 0, span.end, True)])).clone() for span in second]
    model._pool = thread_pool.ThreadPool(5)
    model.allocate(SIZES)
    model.run(first)
    assert torch.equal(model.run(second), torch.cat(alone))
