from collections import Counter
from collections.abc import Hashable, Iterable

from inference.interface.errors import SequenceError
from inference.interface.output import Logprob, Marks, Output
from inference.interface.params import SamplingParams
from inference.text.grammar import Constraint
from inference.text.parsers import Parser
from inference.text.processor import TextStream


class Sequence:
    """One choice of one request. `computed` is its only phase: the tokens whose keys and values are in the cache."""

    def __init__(
        self,
        key: Hashable,
        prompt: list[int],
        params: SamplingParams,
        text: TextStream,
        *,
        max_length: int,
        end_tokens: Iterable[int] = (),
        parser: Parser | None = None,
        constraint: Constraint | None = None,
        echo: str = "",
        choice: int = 0,
        priority: int = 0,
        owner: Hashable = None,
        cache_scope: str = "",
    ) -> None:
        self.key = key
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.params = params
        self.text = text
        self.parser = parser
        self.constraint = constraint
        self.echo = echo
        room = max_length if params.max_tokens is None else max(1, params.max_tokens)
        self.max_length = min(max_length, len(prompt) + room)
        ignores_ends = params.ignore_eos and params.schema is None
        self.end_tokens = frozenset([*(() if ignores_ends else end_tokens), *params.stop_token_ids])
        self.choice = choice
        self.priority = priority
        self.owner = owner  # owners take turns within a priority
        self.cache_scope = cache_scope  # prefixes are shared only among sequences with the same scope

        self.output_counts: Counter[int] = Counter()
        self.pieces = 0
        self.surplus = 0  # its generated tokens, less its pieces
        self.scores: list[Logprob] = []  # for the next piece
        self.finish_reason: str | None = None
        self.failure: SequenceError | None = None
        self.turn = self.arrival = 0
        self.computed = 0
        self.pending = 0  # tokens that steps have drawn for it, and that are still on the device
        self.pending_row = 0  # the newest one's row in its step's logits
        self.cached_tokens: int | None = None  # prompt tokens found in the cache when it first ran
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def length(self) -> int:
        """The tokens to compute, pending ones included. Nothing follows the last that fits, so that is left out."""
        return min(len(self.tokens) + self.pending, self.max_length - 1)

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def unscored(self) -> range:
        """The prompt's positions whose logits are still needed, to score the token after each."""
        if self.pieces or not self.params.echoes or self.params.top_logprobs is None:
            return range(0)
        return range(max(0, len(self.scores) - 1), self.prompt_length - 1)

    @property
    def rank(self) -> tuple[int, int, int]:
        """The lower runs first, and is preempted last."""
        return self.priority, self.turn, self.arrival

    def append(self, token: int) -> Output:
        """Add a token, either newly sampled or replayed from the record."""
        if self.params.max_tokens == 0:
            del self.scores[self.prompt_length :]
            return self.append_text("", 0, "length")
        self.tokens.append(token)
        self.output_counts[token] += 1
        reason = "length" if len(self.tokens) >= self.max_length else None
        if token in self.end_tokens:
            if not self.params.echoes:  # harnesses that score a prompt count on the entry
                self.scores.clear()
            return self._piece(token, "", "stop")
        if self.constraint and self.constraint.take(token):
            reason = "stop"
        return self._piece(token, self.text.push(token), reason)

    def append_text(self, text: str, tokens: int, finish_reason: str | None = None) -> Output:
        """Add the text of this many tokens, whose ids are not known."""
        self.surplus += tokens - 1
        return self._piece(text, self.text.push_text(text), finish_reason)

    def _piece(self, token: int | str, released: str, reason: str | None) -> Output:
        reason = "stop" if self.text.stopped else reason
        if reason:
            released += self.text.release()
        marks: Marks = {}
        held, held_part = self.text.held, "content"
        if self.parser:
            released, marks, reason = self.parser.read(released, reason)
            held, held_part = "" if reason else self.parser.held + held, self.parser.part
        if self.scores:
            marks["logprobs"], self.scores = self.scores, []
        if self.params.return_token_ids and isinstance(token, int):
            marks["token_ids"] = [token]
        if not self.pieces:
            released = self.echo + released
        self.pieces, self.finish_reason = self.pieces + 1, reason
        cached = self.cached_tokens or 0
        return Output(
            self.key, self.pieces - 1, token, released, held, reason, cached, marks or None, held_part, self.surplus
        )
