import hashlib
import math
from array import array
from functools import cached_property

from inference.interface.errors import SequenceError
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.speculation import Guesser
from inference.text.processor import OutputProcessor


class Sequence:
    """The scheduling state of one choice. Its `processor` turns its tokens into output.

    It has no prefill or decode phase: `computed` counts the tokens whose keys and values are in the cache, and each
    step computes some of the rest.
    """

    def __init__(self, processor: OutputProcessor) -> None:
        request = processor.request
        self.processor = processor
        self.key, self.params, self.owner = request.key, request.params, request.owner
        self.cache_scope, self.priority = request.cache_scope, request.priority
        self.prompt_length = len(processor.prompt)
        self.max_length = self.prompt_length + processor.max_tokens
        self.rank = (0, 0, 0)  # the waiting queue sets it. Of one user's sequences, the lowest is preempted last
        self.error: SequenceError | None = None  # set during a step, which then fails the request
        self.is_ready = False  # its next token can be sampled. Until then, its last token is not computed
        self.computed = 0
        self.pending = 0  # how many tokens have been sampled for it, and are still on the device
        self.pending_row = 0  # the newest one's row in its step's logits
        self.blocks = array("q")
        self.window_blocks = array("q")  # for layers with a window. If it is empty, they use `blocks`
        self.window_start = 0  # the entries of `window_blocks` before this one have been released
        self.fork = 0  # how many blocks it had in common with an earlier sequence when it started
        self.rope_offset = 0  # what is added to its positions to find their angles
        self.block_hashes: list[bytes] = []
        self.started_at = self.ran_at = 0  # the steps in which it last got a place, and last sampled
        self.preempted_at = -math.inf
        self.blocked_since = math.inf  # the step from which it has lacked blocks while its user had nothing running
        self.protected_length = 0  # it yields to no newcomer before it has this many tokens

    @cached_property
    def tokens(self) -> list[int]:
        return self.processor.prompt + [piece for piece in self.processor.choice.pieces if isinstance(piece, int)]

    @cached_property
    def guesser(self) -> Guesser:
        return Guesser(self.params.prediction)

    @property
    def length(self) -> int:
        """The tokens to compute, pending ones included. The last that fits is left out, since nothing follows it."""
        return min(len(self.tokens) + self.pending, self.max_length - 1)

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def unscored(self) -> range:
        """The prompt positions whose logits are still needed, for the logprob of the token after each."""
        if not self.params.echoes or self.params.top_logprobs is None or self.processor.pieces:
            return range(0)
        return range(max(0, len(self.processor.logprobs) - 1), self.prompt_length - 1)

    def block_hash(self, index: int) -> bytes:
        """Identifies a full block by the cache scope, the angles, and every token up to the block's end."""
        hashes = self.block_hashes
        while len(hashes) <= index:
            before = (
                hashes[-1] if hashes else hashlib.sha256(f"{self.rope_offset} {self.cache_scope}".encode()).digest()
            )
            start = len(hashes) * BLOCK_SIZE
            tokens = array("i", self.tokens[start : start + BLOCK_SIZE])
            hashes.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return hashes[index]

    def forget_logprobs(self, scored: range) -> None:
        """Drops any that a step which broke off has left, for these prompt positions or for the next token."""
        is_echoing = self.params.echoes and not self.processor.pieces
        del self.processor.logprobs[scored.start + 1 if scored else self.prompt_length if is_echoing else 0 :]
