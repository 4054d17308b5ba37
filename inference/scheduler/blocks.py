import hashlib
from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import chain

from inference.interface.fairness import Owner
from inference.scheduler.sequence import Sequence

BLOCK_SIZE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    """Allocates the KV cache's blocks. It is also the prefix cache, from which a later prompt reuses full blocks."""

    def __init__(self, total: int, most_idle: int | None = None) -> None:
        """Once more than `most_idle` cached blocks are unused, the oldest is evicted before a blank one is taken."""
        self.total = total
        self._most_idle = most_idle or total
        self._references = [0] * total
        self._blank = list(reversed(range(total)))  # a stack, so that few memory pages are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._held: dict[Owner, Counter[int]] = defaultdict(Counter)  # each user's references to each block

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def held_by(self, owner: Owner) -> int:
        """A block that several of the user's sequences share counts once."""
        return len(self._held.get(owner, ()))

    def held_with(self, sequence: Sequence) -> int:
        """How many blocks its user would hold if a waiting sequence started."""
        held = self._held.get(sequence.owner, ())
        return len(held) + blocks_for(sequence.length) - sum(block in held for block in self._cached_prefix(sequence))

    def fits(self, sequence: Sequence, without: Iterable[Sequence] = ()) -> bool:
        """Whether there are blocks for a waiting sequence, or would be if these running ones were released."""
        prefix = self._cached_prefix(sequence)
        released = Counter(chain.from_iterable(each.blocks for each in without))
        freed = {block for block, count in released.items() if self._references[block] == count}
        return self._needed(sequence, prefix) <= self.free + len(freed.difference(prefix))

    def allocate(self, sequence: Sequence) -> bool:
        """Gives a sequence its longest cached prefix and blocks for the rest of its tokens, or changes nothing."""
        prefix = self._cached_prefix(sequence)
        if self._needed(sequence, prefix) > self.free:
            return False
        for block in prefix:
            self._idle.pop(block, None)
            self._references[block] += 1
        self._held[sequence.owner].update(prefix)
        sequence.blocks = prefix
        sequence.computed = len(prefix) * BLOCK_SIZE
        return self.grow(sequence)

    def grow(self, sequence: Sequence, guessed: int = 0) -> bool:
        """Gives a sequence blocks for all of its tokens and this many more, or changes nothing."""
        needed = blocks_for(sequence.length + guessed) - len(sequence.blocks)
        if needed > 0:
            if needed > self.free:
                return False
            sequence.blocks.extend(self._take() for _ in range(needed))
            self._held[sequence.owner].update(sequence.blocks[-needed:])
        return True

    def cache(self, sequence: Sequence, start: int, end: int) -> None:
        """Adds to the prefix cache the blocks that computing tokens `start` to `end` fills."""
        # A block whose last token is still on the device cannot be hashed yet, so it is added a step later.
        for index in range(max(0, start - 1) // BLOCK_SIZE, min(end, len(sequence.tokens)) // BLOCK_SIZE):
            digest = _block_hash(sequence, index)
            if digest not in self._by_hash:
                self._by_hash[digest] = sequence.blocks[index]
                self._hash_of[sequence.blocks[index]] = digest

    def uncache(self, sequence: Sequence, start: int) -> None:
        """Removes from the prefix cache the sequence's blocks from token `start` on."""
        for block in sequence.blocks[start // BLOCK_SIZE :]:
            if block in self._hash_of:
                del self._by_hash[self._hash_of.pop(block)]

    def release(self, sequence: Sequence) -> None:
        held = self._held[sequence.owner]
        # The last block goes first, so that it is evicted first: the end of a prefix is useless without its start.
        for block in reversed(sequence.blocks):
            if remaining := held.pop(block) - 1:
                held[block] = remaining
            self._references[block] -= 1
            if self._references[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
        if not held:
            del self._held[sequence.owner]
        sequence.blocks = []
        sequence.computed = 0

    def reset_prefix_cache(self) -> None:
        self._blank.extend(self._idle)
        self._idle.clear()
        self._by_hash.clear()
        self._hash_of.clear()

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        prefix = []
        # The prefix must end before the first token whose logits are needed, which is usually the last token.
        for index in range(next(iter(sequence.unscored), sequence.length - 1) // BLOCK_SIZE):
            block = self._by_hash.get(_block_hash(sequence, index))
            if block is None:
                break
            prefix.append(block)
        return prefix

    def _needed(self, sequence: Sequence, prefix: list[int]) -> int:
        return blocks_for(sequence.length) - sum(self._references[block] > 0 for block in prefix)

    def _take(self) -> int:
        if self._blank and len(self._idle) <= self._most_idle:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
        self._references[block] = 1
        return block


def _block_hash(sequence: Sequence, index: int) -> bytes:
    """Identifies a full block by the sequence's cache scope and by every token up to the block's end."""
    hashes = sequence.block_hashes
    while len(hashes) <= index:
        before = hashes[-1] if hashes else hashlib.sha256(sequence.cache_scope.encode()).digest()
        start = len(hashes) * BLOCK_SIZE
        tokens = array("i", sequence.tokens[start : start + BLOCK_SIZE])
        hashes.append(hashlib.sha256(before + tokens.tobytes()).digest())
    return hashes[index]
