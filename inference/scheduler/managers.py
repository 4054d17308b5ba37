"""A cache manager for each kind of layer. It decides which blocks of its pool a sequence needs, and for how long.

A *hit* is the number of blocks at the start of a sequence that need not be computed.
"""

from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from inference.interface.fairness import Owner
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool, blocks_for
from inference.scheduler.sequence import Sequence

LEAST_AHEAD = 256  # in layers with a window, a prompt that has started always has blocks for a chunk of this size


class CacheManager(ABC):
    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    @abstractmethod
    def longest_hit(self, sequence: Sequence, most: int) -> int:
        """The longest hit, up to `most`, from which these layers could go on."""

    @abstractmethod
    def table(self, sequence: Sequence) -> "array[int]":
        """The sequence's block for each BLOCK_SIZE positions."""

    @abstractmethod
    def held(self, sequence: Sequence) -> "array[int]":
        """The part of its table that the sequence holds."""

    @abstractmethod
    def needed(self, computed: int, length: int) -> range:
        """The entries of its table that a running sequence must hold."""

    @abstractmethod
    def make_room(self, running: list[Sequence]) -> bool:
        """Gives each sequence what it needs for the coming step. Returns False if the pool runs out."""

    @abstractmethod
    def lasts_until(self, sequence: Sequence) -> int:
        """Up to this many tokens, `make_room` has nothing to do for a running sequence."""

    def room(self, waiting: list[int], yielding: Iterable[Owner]) -> float:
        """How long a sequence could start, after those of these lengths, and with the blocks of these users."""
        return (self.pool.free + sum(map(self.pool.held_by, yielding))) * BLOCK_SIZE - sum(waiting)

    def held_with(self, sequence: Sequence, hit: int) -> int:
        """How many blocks its user would hold if a waiting sequence started."""
        owner, needed = sequence.owner, self.needed(hit * BLOCK_SIZE, sequence.length)
        return self.pool.held_by(owner) + len(needed) - self.pool.count_held(owner, self._reused(sequence, hit))

    def fits(self, sequence: Sequence, hit: int, without: Iterable[Sequence] = ()) -> bool:
        """Whether there are blocks for a waiting sequence, or would be if these running ones were released."""
        reused, references = self._reused(sequence, hit), self.pool.references
        released = Counter(chain.from_iterable(map(self.held, without))) if without else {}
        freed = {block for block, count in released.items() if references[block] == count}
        needed = len(self.needed(hit * BLOCK_SIZE, sequence.length)) - sum(references[block] > 0 for block in reused)
        return needed <= self.pool.free + len(freed.difference(reused))

    def allocate(self, sequence: Sequence, hit: int) -> None:
        """The sequence must fit."""
        needed, reused = self.needed(hit * BLOCK_SIZE, sequence.length), self._reused(sequence, hit)
        self.pool.share(sequence.owner, reused)
        self.table(sequence).extend([0] * needed.start + reused)
        self.extend(sequence, needed.stop)

    def extend(self, sequence: Sequence, blocks: int) -> bool:
        """Makes the sequence's table at least this long, or changes nothing."""
        table = self.table(sequence)
        if blocks > len(table):
            if blocks - len(table) > self.pool.free:
                return False
            table.extend(self.pool.take(sequence.owner, blocks - len(table)))
        return True

    def release(self, sequence: Sequence) -> None:
        # The last block goes first, so that it is evicted first: the end of a prefix is useless without its start.
        self.pool.release(sequence.owner, reversed(self.held(sequence)))
        del self.table(sequence)[:]

    def _reused(self, sequence: Sequence, hit: int) -> list[int]:
        first = self.needed(hit * BLOCK_SIZE, sequence.length).start
        return [self.pool.by_hash[digest] for digest in sequence.block_hashes[first:hit]]


class FullManager(CacheManager):
    """For layers that attend to every earlier token. A sequence gets blocks for its whole prompt when it starts."""

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        cached = self.pool.by_hash
        return next((index for index in range(most) if sequence.block_hash(index) not in cached), most)

    def table(self, sequence: Sequence) -> "array[int]":
        return sequence.blocks

    held = table

    def needed(self, computed: int, length: int) -> range:
        return range(blocks_for(length))

    def make_room(self, running: list[Sequence]) -> bool:
        return all(self.extend(each, blocks_for(each.length)) for each in running)

    def lasts_until(self, sequence: Sequence) -> int:
        return len(sequence.blocks) * BLOCK_SIZE


class WindowManager(CacheManager):
    """For layers that see only the last `window` tokens. A sequence holds blocks for those and for its next chunk.

    A hit needs the whole window before it. So the windows that are kept longest in the prefix cache are those at a
    sequence's end, at its prompt's end, and where it forked from an earlier one.
    """

    def __init__(self, pool: BlockPool, window: int, ahead: int = LEAST_AHEAD) -> None:
        super().__init__(pool)
        self._behind = max(1, window - 1)  # a block is cached in the step after its last token, so it must last so long
        self._ahead = ahead

    @staticmethod
    def most_tokens(window: int, ahead: int = LEAST_AHEAD) -> int:
        """The size of a pool in which a sequence of any length can run."""
        return (blocks_for(window + ahead) + 1) * BLOCK_SIZE

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        hit = most
        for index in reversed(range(most)):
            if index < self._first(hit * BLOCK_SIZE):
                break
            if sequence.block_hash(index) not in self.pool.by_hash:
                hit = index
        return hit

    def table(self, sequence: Sequence) -> "array[int]":
        return sequence.window_blocks

    def held(self, sequence: Sequence) -> "array[int]":
        return sequence.window_blocks[sequence.window_start :]

    def needed(self, computed: int, length: int) -> range:
        # A prompt gets a whole window at once, so that it does not start only to be preempted.
        return range(self._first(computed), blocks_for(min(length, max(computed, self._behind) + self._ahead)))

    def make_room(self, running: list[Sequence]) -> bool:
        reach = self._behind + BLOCK_SIZE
        for sequence in [each for each in running if each.computed >= each.window_start * BLOCK_SIZE + reach]:
            self._slide(sequence)
        growing = [each for each in running if each.known + each.pending > len(each.window_blocks) * BLOCK_SIZE]
        return all(self.extend(each, self.needed(each.computed, each.length).stop) for each in growing)

    def lasts_until(self, sequence: Sequence) -> int:
        return min(
            len(sequence.window_blocks) * BLOCK_SIZE, (sequence.window_start + 1) * BLOCK_SIZE + self._behind - 1
        )

    def room(self, waiting: list[int], yielding: Iterable[Owner]) -> float:
        most = self.most_tokens(self._behind, self._ahead)
        left = super().room([min(length, most) for length in waiting], yielding)
        return left if left < most else float("inf")

    def reach(self, sequence: Sequence, end: int) -> int:
        """Gives a sequence blocks up to position `end`, as far as any are free. Returns how far they reach."""
        table = sequence.window_blocks
        self.extend(sequence, min(blocks_for(end), len(table) + self.pool.free))
        return min(end, len(table) * BLOCK_SIZE)

    def allocate(self, sequence: Sequence, hit: int) -> None:
        sequence.window_start = self._first(hit * BLOCK_SIZE)
        super().allocate(sequence, hit)

    def _first(self, computed: int) -> int:
        """The first block that the next token attends to."""
        return max(0, computed - self._behind) // BLOCK_SIZE

    def _slide(self, sequence: Sequence) -> None:
        """A step that is still running may read these blocks, but the device ends it before it starts the next."""
        first = self._first(sequence.computed)
        # The next turn of a chat may lack the last few tokens of this prompt, which open the reply.
        last_turn = range(self._first(sequence.prompt_length - 2 * BLOCK_SIZE), sequence.prompt_length // BLOCK_SIZE)
        fork = range(self._first(sequence.fork * BLOCK_SIZE), sequence.fork)
        for index in range(sequence.window_start, first):
            is_passed = index not in last_turn and index not in fork
            self.pool.release(sequence.owner, [sequence.window_blocks[index]], is_passed)
        sequence.window_start = first
