from django.conf import settings

from inference.sequence import Output
from requests_app.changes import Claim, Progress, Run


class Job:
    """One attempt at a request, with the tokens that it has produced and that are not yet committed."""

    def __init__(self, claim: Claim, places: int) -> None:
        """`places` is how many more sequences the engine could run when it took the job."""
        self.claim = claim
        # An engine was lost under it. It is cleared once each choice that can run now has committed a token.
        self.on_trial = claim.request.losses > 0
        self._proofs_needed = max(1, min(places, len(claim.choices)))
        self._proven: set[int] = set()
        self._choices = {choice.index: choice for choice in claim.choices}
        self._unfinished = len(claim.choices)
        self._tokens = claim.request.completion_tokens
        self._cached: dict[int, int] = {}  # by prompt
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
        return "" if settings.REINS_SHARE_PREFIXES else ascii(whose)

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
        run.held, run.finish_reason = output.held, output.finish_reason
        self._tokens += 1
        self._proven.add(index)
        self._unfinished -= output.finish_reason is not None
        self._cached.setdefault(index // self.claim.params.n, output.cached_tokens)

    def take_progress(self) -> Progress | None:
        runs, self._runs = list(self._runs.values()), {}
        if not runs:
            return None
        request = self.claim.request
        cached = request.cached_tokens if request.completion_tokens else sum(self._cached.values())
        acquits = self.on_trial and len(self._proven) >= self._proofs_needed
        return Progress(request, runs, self._tokens, cached, complete=not self._unfinished, acquits=acquits)
