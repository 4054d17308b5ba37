import hashlib
import itertools
import math
from array import array
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy import ndarray

from inference.interface.errors import SequenceError
from inference.scheduler import state as columns
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.media import Media
from inference.scheduler.speculation import Drafter
from inference.scheduler.state import KNOWN, LAST_TOKEN, LONGEST, PENDING, RECENT
from inference.text.processor import OutputProcessor


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter as a runner holds it. It lasts for as long as a sequence has it, even once it has been removed."""

    address: int  # by which the runner's kernels find it
    weights: Any
    number: int = field(default_factory=itertools.count().__next__)  # for the prefix cache. It is never reused


NO_ADAPTER = Adapter(0, None)


class _Column:
    """An attribute that is kept in the sequence's state."""

    def __init__(self, column: int) -> None:
        self._column = column

    def __get__(self, sequence: "Sequence", kind: type | None = None) -> int:
        return sequence.state[self._column]

    def __set__(self, sequence: "Sequence", value: int) -> None:
        sequence.state[self._column] = value


class Sequence:
    """The scheduling state of one choice. Its `processor` turns its tokens into output.

    It has no prefill or decode phase: `computed` counts the tokens whose keys and values are in the cache, and each
    step computes some of the rest.
    """

    known, pending, pending_row = _Column(KNOWN), _Column(PENDING), _Column(columns.PENDING_ROW)
    computed, is_ready, ran_at = _Column(columns.COMPUTED), _Column(columns.IS_READY), _Column(columns.RAN_AT)
    rope_offset = _Column(columns.ROPE_OFFSET)

    # While it runs, these are its rows of the table's recent tokens and of their scores.
    recent: memoryview
    recent_scores: memoryview

    def __init__(self, processor: OutputProcessor, adapter: Adapter = NO_ADAPTER) -> None:
        request = processor.request
        self.processor, self.adapter = processor, adapter
        self.key, self.params, self.owner = request.key, request.params, request.owner
        self.cache_scope, self.priority = f"{adapter.number} {request.cache_scope}", request.priority
        self.prompt_length = len(processor.prompt)
        self.max_length = self.prompt_length + processor.max_tokens
        self.slot = columns.NO_SLOT
        self.state = state = memoryview(array("q", bytes(8 * columns.COLUMNS)))  # while it runs, a row of the table
        state[columns.PROMPT_LENGTH], state[LONGEST] = self.prompt_length, self.max_length - 1
        state[KNOWN] = self.prompt_length + list(map(type, processor.choice.pieces)).count(int)
        self.media = Media(request.media) if request.media else None
        if self.media:
            state[columns.ROPE_OFFSET] = self.media.rope_offset
        self._tokens: list[int] = []  # Thousands of choices can be waiting, so the prompt is copied on first use.
        self.unread: list[int] = []  # collected tokens that the processor has yet to get
        self.unread_scores = b""  # theirs, as in `EngineOutput.scores`
        self.score_width = 0 if self.params.top_logprobs is None else 1 + 2 * self.params.top_logprobs
        self.rank = (0, 0, 0)  # the waiting queue sets it. Of one user's sequences, the lowest is preempted last
        self.error: SequenceError | None = None  # set during a step, which then fails the request
        self.blocks = array("q")
        self.window_blocks = array("q")  # for layers with a window. If it is empty, they use `blocks`
        self.window_start = 0  # the entries of `window_blocks` before this one have been released
        self.state_slot = 0  # where recurrent layers keep its state while it runs
        self.fork = 0  # how many blocks it had in common with an earlier sequence when it started
        self.block_hashes: list[bytes] = []
        self.started_at = 0  # the step in which it last got a slot
        self.preempted_at = -math.inf
        self.blocked_since = math.inf  # the step from which it has lacked blocks while its user had nothing running
        self.protected_length = 0  # it yields to no newcomer before it has this many tokens

    @property
    def tokens(self) -> list[int]:
        """All that the host knows of them."""
        if not self._tokens:
            stored = [piece for piece in self.processor.choice.pieces if isinstance(piece, int)]
            self._tokens = self.processor.prompt + stored
        self.collect()
        return self._tokens

    def collect(self) -> None:
        """Takes its recent tokens out of the table."""
        if count := self.state[RECENT]:
            self.state[RECENT], tokens = 0, self.recent[:count].tolist()
            self._tokens += tokens
            self.unread += tokens
            if self.score_width:
                self.unread_scores += self.recent_scores[:count].tobytes()

    def accept_without_slot(self, token: int, scores: ndarray | None) -> None:
        """For a token that was sampled just before the sequence was preempted."""
        self.tokens.append(token)
        self.unread.append(token)
        self.known, self.pending, self.state[LAST_TOKEN] = self.known + 1, self.pending - 1, token
        if scores is not None:
            self.unread_scores += scores[: self.score_width].tobytes()

    @property
    def generated(self) -> int:
        """The tokens of its output that the host knows."""
        return self.state[KNOWN] - self.prompt_length

    @cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.params.prediction)

    @property
    def length(self) -> int:
        """The tokens to compute, pending ones included. The last that fits is left out, since nothing follows it."""
        state = self.state
        return min(state[KNOWN] + state[PENDING], state[LONGEST])

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def unscored(self) -> range:
        """The prompt positions whose logits are still needed, for the logprob of the token after each."""
        if self.processor.prompt_top is None or self.processor.pieces:
            return range(0)
        return range(self.processor.scored, self.prompt_length - 1)

    def block_hash(self, index: int) -> bytes:
        """Identifies a full block by the cache scope, the angles, and every token and image up to its end."""
        hashes = self.block_hashes
        if index < len(hashes):
            return hashes[index]
        tokens, images = self.tokens, self.media.block_keys if self.media else {}
        angles = max(0, self.rope_offset)  # A negative offset is due to images, and changes no token before them.
        while len(hashes) <= index:
            before = hashes[-1] if hashes else hashlib.sha256(f"{angles} {self.cache_scope}".encode()).digest()
            before, start = before + images.get(len(hashes), b""), len(hashes) * BLOCK_SIZE
            hashes.append(hashlib.sha256(before + array("i", tokens[start : start + BLOCK_SIZE]).tobytes()).digest())
        return hashes[index]

    def forget_logprobs(self, scored: range) -> None:
        """Drops any that a step which broke off has left for these prompt positions."""
        if scored:
            self.processor.forget_prompt_scores(scored.start)
