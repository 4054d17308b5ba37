"""One attempt at a request, as the worker keeps it."""

from collections.abc import Iterator

from inference.interface.output import EngineOutput
from inference.interface.params import SamplingParams
from requests_app.lifecycle.changes import Claim, Progress

LARGE_BYTES = 2**18  # serializing this much output takes about 10 ms
LOGPROB_BYTES = 30  # about as many as one token's logprob takes as JSON


class Job:
    """A request that this engine runs, with the output that has not been flushed yet."""

    def __init__(self, claim: Claim, free_sequences: int) -> None:
        request, choices = claim.request, claim.choices
        self.claim = claim
        self.params: SamplingParams | None = None  # None until its body has been read
        # Long work that the worker does in slices: reading the body, or serializing output. No flush passes it.
        self.task: Iterator[None] | None = None
        self.may_be_large = False  # Only an echo and logprobs make an output large.
        self.task_seconds = 0.0
        self.has_lost_output = False  # later output would leave a gap, so none is flushed
        # A request that may have crashed an engine is isolated: nothing more is claimed, so that another crash can be
        # blamed on it. That ends once each of its choices that can run now has committed a token.
        self.isolated = request.losses > 0
        self._choices_to_clear = max(1, min(free_sequences, len(choices)))
        self._unfinished = len(choices)
        self._pieces, self._tokens = request.pieces, request.completion_tokens
        self._reasoning_tokens = request.reasoning_tokens or 0
        self._accepted, self._rejected = (
            request.accepted_prediction_tokens or 0,
            request.rejected_prediction_tokens or 0,
        )
        self._billed: dict[int, int] = {}  # the prompt tokens of each choice that an upstream has counted
        self._hides_cached = False
        self._was_estimate = request.counts_estimated and request.pieces > 0  # until then, only its prompt's count is
        self._token_counts = {choice.number: choice.completion_tokens for choice in choices}
        self._is_estimate: dict[int, bool] = {}  # for each choice that has had output in this attempt
        self._cached: dict[int, int] = {}  # the cached tokens of those, or of each prompt's first choice to run
        self._first_choices: dict[int, int] = {}  # those choices, by prompt
        self._started: set[int] = set()  # the choices that have had output in this attempt
        self._unflushed: dict[int, EngineOutput] = {}

    def start(self, params: SamplingParams) -> None:
        has_logprobs = params.top_logprobs is not None or params.prompt_logprobs is not None
        self.params, self.may_be_large = params, has_logprobs or bool(params.echoes)

    def add(self, output: EngineOutput) -> None:
        self._started.add(output.index)
        if (earlier := self._unflushed.setdefault(output.index, output)) is not output:
            earlier.extend(output)

    def take_progress(self) -> Progress | None:
        """Takes the output of choice after choice, until there is no more or it has become large."""
        outputs, size = [], 0
        if self.may_be_large:
            for index in list(self._unflushed):
                outputs.append(self._unflushed.pop(index))
                if (size := size + self._size(outputs[-1])) > LARGE_BYTES:
                    break
        else:
            outputs, self._unflushed = list(self._unflushed.values()), {}
        if not outputs:
            return None
        request, tokens_before, n = self.claim.request, self._tokens, self.params.n if self.params else 1
        for output in outputs:
            self._pieces += len(output.tokens)
            self._reasoning_tokens += output.reasoning_tokens
            self._hides_cached |= output.hides_cached
            self._accepted += output.accepted_drafts
            self._rejected += output.rejected_drafts
            self._tokens += output.token_count - self._token_counts[output.index]
            self._token_counts[output.index] = output.token_count
            self._is_estimate[output.index] = output.is_estimate
            self._unfinished -= output.finish_reason is not None
            if output.prompt_tokens is not None:
                self._billed[output.index], self._cached[output.index] = output.prompt_tokens, output.cached_tokens
            elif self._first_choices.setdefault(output.index // n, output.index) == output.index:
                self._cached[output.index] = output.cached_tokens
        cached = request.all_cached_tokens if request.pieces else sum(self._cached.values())
        uncounted = request.choice_count - len(self._billed) if self._billed else 0  # each keeps its estimate
        billed = sum(self._billed.values()) + request.prompt_tokens * uncounted // request.choice_count
        return Progress(
            self.claim,
            outputs,
            self._pieces,
            self._tokens,
            cached_tokens=0 if self._hides_cached else cached,
            hidden_cached_tokens=cached if self._hides_cached else 0,
            complete=not self._unfinished,
            clears_failures=self.isolated and len(self._started) >= self._choices_to_clear,
            is_estimate=self._was_estimate or uncounted > 0 or any(self._is_estimate.values()),
            reasoning_tokens=self._reasoning_tokens,
            drafts=(self._accepted, self._rejected),
            prompt_tokens=billed or None,
            new_tokens=self._tokens - tokens_before,
            is_large=size > LARGE_BYTES,
        )

    @property
    def has_unflushed(self) -> bool:
        return bool(self._unflushed)

    def _size(self, output: EngineOutput) -> int:
        """About how many bytes its echo and logprobs take."""
        logprobs = sum(len(marks.get("logprobs", ())) for marks in output.marks if marks)
        alternatives = (self.params and self.params.top_logprobs) or 0
        ranked = sum(map(len, (output.marks[0] or {}).get("prompt_logprobs", ()))) if output.marks else 0
        return sum(map(len, output.texts)) + (logprobs * (1 + alternatives) + ranked) * LOGPROB_BYTES
