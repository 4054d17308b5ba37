from django.conf import settings

from inference.interface.output import Output
from requests_app.lifecycle.changes import Claim, Progress, Run


class Job:
    """One attempt at a request, with the tokens that it has produced and that are not yet committed."""

    def __init__(self, claim: Claim, places: int) -> None:
        """`places` is how many more sequences the engine could run when it took the job."""
        self.claim = claim
        # An engine was lost under it. It is cleared once each choice that can run now has committed a token.
        self.isolated = claim.request.losses > 0
        self._proofs_needed = max(1, min(places, len(claim.choices)))
        self._estimates: dict[int, bool] = {}  # for each choice that has had a piece: whether its count is one
        self._choices = {choice.index: choice for choice in claim.choices}
        self._unfinished = len(claim.choices)
        self._pieces, self._tokens, self._new_tokens = claim.request.pieces, claim.request.completion_tokens, 0
        self._surpluses = {choice.index: choice.surplus for choice in claim.choices}
        self._counters: dict[int, int] = {}  # by prompt: the first choice to run, whose cached tokens are the prompt's
        self._cached: dict[int, int] = {}
        self._runs: dict[int, Run] = {}
        self._last_at: dict[int, float] = {}

    @property
    def public_id(self) -> str:
        return self.claim.request.public_id

    @property
    def cache_scope(self) -> str:
        """A cache hit tells what was sent before, so it is kept to one user, and to one end user of browser tokens."""
        request = self.claim.request
        whose = request.user_id, request.end_user if request.by_token else None
        salt = self.claim.params.cache_salt
        return "" if settings.REINS_SHARE_PREFIXES and not salt else ascii((whose, salt))

    def gap_before(self, index: int, output: Output) -> float | None:
        """The seconds since the choice's last token in this attempt."""
        before, self._last_at[index] = self._last_at.get(index), output.at
        return before and output.at - before

    def add(self, index: int, output: Output) -> None:
        if index not in self._runs:
            self._runs[index] = Run(self._choices[index], output.position)
        run = self._runs[index]
        run.ids.append(output.token)
        run.texts.append(output.text)
        run.marks.append(output.marks)
        run.held, run.held_part, run.finish_reason = output.held, output.held_part, output.finish_reason
        run.surplus = output.surplus
        self._pieces += 1
        self._new_tokens += 1 + output.surplus - self._surpluses[index]
        self._surpluses[index] = output.surplus
        self._estimates[index] = output.is_estimate
        self._unfinished -= output.finish_reason is not None
        if self._counters.setdefault(index // self.claim.params.n, index) == index:
            self._cached[index] = output.cached_tokens

    def take_progress(self) -> Progress | None:
        runs, self._runs = list(self._runs.values()), {}
        if not runs:
            return None
        request, new_tokens, self._new_tokens = self.claim.request, self._new_tokens, 0
        self._tokens += new_tokens
        return Progress(
            request,
            runs,
            self._pieces,
            cached_tokens=request.cached_tokens if request.pieces else sum(self._cached.values()),
            complete=not self._unfinished,
            clears_failures=self.isolated and len(self._estimates) >= self._proofs_needed,
            surplus=self._tokens - self._pieces,
            is_estimate=request.counts_estimated or any(self._estimates.values()),
            new_tokens=new_tokens,
        )
