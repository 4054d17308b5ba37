"""Decides which lines of batches a budget or a quota lets start, so that it is spent on whole lines.

A line starts when what is left covers its expected output, and that of the lines that are running. Once none is
running, a line may start with less, since it may well end before it has used what it was allowed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date

from requests_app.lifecycle.spending import Allowance, Amount, Ledger, output_of, uncharged_prompt
from requests_app.models import Batch, Request

FIRST_GUESS = 1024  # tokens for each choice with no `max_tokens`, until a line of its batch has completed
LEAST_OUTPUT = 32  # With less than this left, a line that may write more is not worth starting.

_READ = "batch", "endpoint", "choice_count", "completion_tokens", "output_limit", "output_price"


@dataclass
class Funding:
    """The verdict on each of some lines."""

    funded: list[Request] = field(default_factory=list)
    carried: list[Request] = field(default_factory=list)  # the funded lines that now count on a later day
    short: dict[Request, Allowance] = field(default_factory=dict)  # these wait for a renewal or a higher limit
    crowded: list[Allowance] = field(default_factory=list)  # running lines may need all that these have left


def fund(lines: Sequence[Request], today: date, lock: bool = True) -> Funding:
    """A line that has waited since an earlier day is paid for today, with all that it has used so far."""
    ledger, running, funding = Ledger(lines, lock), _RunningLines(), Funding()
    for line in lines:
        allowances, expected = ledger.allowances(line, today), 0
        if allowances:
            expected = running.expected_output(line)
        least, whole = output_of(line, min(expected, LEAST_OUTPUT)), output_of(line, expected)
        due = [(each, each.share_of(_due(line, each))) for each in allowances]
        if crowded := [each for each, share in due if running.crowds_out(each, share + each.share_of(whole))]:
            funding.crowded += crowded
        elif short := [each for each, share in due if share + each.share_of(least) > max(0, each.left)]:
            funding.short[line] = short[0]
        else:
            funding.funded.append(line)
            funding.carried += [line] if allowances and line.counted_on < today else []
            for each, share in due:
                each.left -= share
                running.reserve(each, whole)
    return funding


def _due(line: Request, allowance: Allowance) -> Amount:
    if line.started_at and line.counted_on < allowance.start:
        return Amount(line.prompt_tokens + line.completion_tokens, line.cost or 0)
    return uncharged_prompt(line)


class _RunningLines:
    """What the running lines of each key and team are expected to spend yet."""

    def __init__(self) -> None:
        self._reserved: dict[tuple[str, int, str], int] = {}
        self._usual: dict[int | None, int | None] = {}  # by batch: twice the mean output of its completed lines

    def crowds_out(self, allowance: Allowance, wanted: int) -> bool:
        reserved = self._reserved_of(allowance)
        return reserved > 0 and wanted > 0 and reserved + wanted > allowance.left

    def reserve(self, allowance: Allowance, amount: Amount) -> None:
        reserved = self._reserved_of(allowance) + allowance.share_of(amount)
        self._reserved[allowance.kind, allowance.pk, allowance.limit] = reserved

    def expected_output(self, line: Request) -> int:
        """The tokens that the line may yet write. One that has outrun its batch's others may double its length."""
        if line.batch_id not in self._usual:
            tokens, count = Batch.objects.values_list("completion_tokens", "completed").get(pk=line.batch_id or 0)
            self._usual[line.batch_id] = 2 * tokens // count + 1 if count else None
        usual = self._usual[line.batch_id] or line.output_limit or FIRST_GUESS * line.choice_count
        expected = max(usual, line.completion_tokens)
        return expected if line.output_limit is None else min(expected, line.output_limit - line.completion_tokens)

    def _reserved_of(self, allowance: Allowance) -> int:
        if (key := (allowance.kind, allowance.pk, allowance.limit)) not in self._reserved:
            own = Request.objects.filter(batch__isnull=False, **allowance.owner)
            lines = own.starting_from(Request.objects.live().filter(engine__isnull=False)).only(*_READ)
            self._reserved[key] = sum(allowance.share_of(output_of(line, self.expected_output(line))) for line in lines)
        return self._reserved[key]
