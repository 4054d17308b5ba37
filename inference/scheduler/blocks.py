from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Sequence

from inference.interface.fairness import Owner

BLOCK_SIZE = 16
KEPT_PER_PASSED = 3  # passed blocks are evicted first, unless there are this many other idle ones for each


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    """Allocates the blocks of one kind of layer. It is also their prefix cache, which finds a full block by its hash.

    A cached block that no sequence uses is idle. It is *passed* if a window moved beyond it, at a position from which
    no later prompt is expected to go on. Those are kept apart, so that one long sequence cannot evict all the others.
    """

    def __init__(self, total: int, most_idle: int | None = None) -> None:
        """Once more than `most_idle` blocks are idle, one of them is evicted before a blank one is taken."""
        self.total = total
        self.references = [0] * total
        self.by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._most_idle = most_idle or total
        self._blank = list(reversed(range(total)))  # a stack, so that few memory pages are ever touched
        self._kept: OrderedDict[int, None] = OrderedDict()  # oldest first, like the next
        self._passed: OrderedDict[int, None] = OrderedDict()
        self._held: dict[Owner, Counter[int]] = defaultdict(Counter)  # each user's references to each block

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._kept) + len(self._passed)

    def held_by(self, owner: Owner) -> int:
        """A block that several of the user's sequences share counts once."""
        return len(self._held.get(owner, ()))

    def count_held(self, owner: Owner, blocks: Iterable[int]) -> int:
        return sum(map(self._held.get(owner, ()).__contains__, blocks))

    def take(self, owner: Owner, count: int) -> list[int]:
        """Gives the owner `count` blocks. That many must be free."""
        blocks = [self._take() for _ in range(count)]
        held = self._held[owner]
        for block in blocks:
            held[block] = 1
        return blocks

    def share(self, owner: Owner, blocks: list[int]) -> None:
        """Adds a reference to each of these cached blocks."""
        for block in blocks:
            if not self.references[block]:
                self._end_idling(block)
            self.references[block] += 1
        self._held[owner].update(blocks)

    def release(self, owner: Owner, blocks: Iterable[int], is_passed: bool = False) -> None:
        """Of those that become idle, the first is evicted first."""
        held, idle = self._held[owner], self._passed if is_passed else self._kept
        for block in blocks:
            if remaining := held.pop(block) - 1:
                held[block] = remaining
            self.references[block] -= 1
            if self.references[block] == 0:
                if block in self._hash_of:
                    idle[block] = None
                else:
                    self._blank.append(block)
        if not held:
            del self._held[owner]

    def cache(self, block: int, digest: bytes, replaces: bool) -> None:
        """With `replaces`, the block takes the place of an idle one with the same contents."""
        if replaces:
            self.evict(digest)
        if digest not in self.by_hash:
            self.by_hash[digest], self._hash_of[block] = block, digest

    def uncache(self, blocks: Sequence[int]) -> None:
        """Removes these blocks, which are in use, from the prefix cache."""
        for block in blocks:
            if block in self._hash_of:
                del self.by_hash[self._hash_of.pop(block)]

    def evict(self, digest: bytes) -> None:
        """Blanks the block with this hash, if there is one and it is idle."""
        if (block := self.by_hash.get(digest)) is not None and not self.references[block]:
            self._end_idling(block)
            del self.by_hash[self._hash_of.pop(block)]
            self._blank.append(block)

    def reset_prefix_cache(self) -> None:
        self._blank += [*self._kept, *self._passed]
        for each in self._kept, self._passed, self.by_hash, self._hash_of:
            each.clear()

    def _end_idling(self, block: int) -> None:
        del (self._kept if block in self._kept else self._passed)[block]

    def _take(self) -> int:
        kept, passed = self._kept, self._passed
        if self._blank and len(kept) + len(passed) <= self._most_idle:
            block = self._blank.pop()
        else:
            block, _ = (passed if KEPT_PER_PASSED * len(passed) > len(kept) else kept).popitem(last=False)
            del self.by_hash[self._hash_of.pop(block)]
        self.references[block] = 1
        return block
