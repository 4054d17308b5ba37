"""Samples on from the logits of draft tokens, for as long as the drafts prove right.

Each round samples and accepts one token for each sequence, just as a step does. So penalties, grammars, stop strings
and logprobs never see a wrong draft, and nothing has to be rolled back.
"""

import logging
from itertools import accumulate, count, takewhile

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.interface.output import StepResult
from inference.kernels.transfers import upload
from inference.local.sampling import Sampler
from inference.scheduler.plan import Plan, Span
from inference.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


def verify_drafts(
    spans: list[Span], logits: Tensor, scheduler: Scheduler, sampler: Sampler, result: StepResult
) -> None:
    """Adds to the step's `result`, which has each span's first token. `logits` ends with the rows of the drafts."""
    lengths = [len(span.draft) for span in spans]
    going = list(zip(spans, accumulate(lengths, initial=len(logits) - sum(lengths)), strict=False))
    for depth in count():
        confirmed = [
            (span, row, next_span)
            for span, row in going
            if depth < len(span.draft) and (next_span := scheduler.confirm(span.sequence, span.draft[depth]))
        ]
        going, plan = [each[:2] for each in confirmed], Plan([each[2] for each in confirmed])
        if not plan or not (sampled := _sample(logits, [row + depth for _, row in going], plan, sampler)):
            break
        scheduler.record(plan)
        result.extend(scheduler.accept(plan.sampling, *sampled))
    result.extend(scheduler.read([span.sequence for span in spans]))
    _count_drafts(spans, scheduler, result)


def _sample(logits: Tensor, rows: list[int], plan: Plan, sampler: Sampler) -> tuple[ndarray, ndarray | None] | None:
    """Returns nothing if sampling fails. The next step then samples these tokens, and finds the request at fault."""
    try:
        if len(rows) == 1:
            return sampler.sample(logits[rows[0] : rows[0] + 1], plan).wait()
        return sampler.sample(torch.index_select(logits, 0, upload(np.array(rows), logits.device)), plan).wait()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a panic in a Rust library is not an Exception
        log.exception("Verifying drafts failed")
        sampler.forget()
        return None


def _count_drafts(spans: list[Span], scheduler: Scheduler, result: StepResult) -> None:
    last_outputs = {(output.key, output.index): output for output in result.outputs}
    for span in spans:
        sequence = span.sequence
        output = scheduler.outputs.held(sequence) or last_outputs.get((sequence.key, sequence.processor.choice.index))
        if output and sequence.known > span.end:
            pairs = zip(sequence.tokens[span.end :], span.draft, strict=False)
            accepted = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            output.accepted_drafts += accepted
            output.rejected_drafts += len(span.draft) - accepted
