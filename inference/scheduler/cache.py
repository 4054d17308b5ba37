"""The KV cache as the scheduler sees it: the managers of a model's kinds of layers, which must all agree."""

from collections.abc import Collection, Iterable

from inference.interface.fairness import Owner
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool, blocks_for
from inference.scheduler.managers import CacheManager, FullManager, WindowManager
from inference.scheduler.recurrent import StateManager
from inference.scheduler.sequence import Sequence


class KVCache:
    """`pool` is for the layers without a window. If a model has none, its blocks take no memory, and only count tokens.

    `rope_switch` is the length above which a sequence has other angles, and so other keys, at all of its positions.
    """

    def __init__(
        self,
        pool: BlockPool,
        windows: WindowManager | None = None,
        rope_switch: int | None = None,
        states: StateManager | None = None,
    ) -> None:
        self.managers: list[CacheManager] = [FullManager(pool), *filter(None, [windows])]
        self.rope_switch, self._windows = rope_switch, windows
        self.states = states  # it is not among `managers`, since it never runs out
        self.total_tokens = pool.total * BLOCK_SIZE

    @property
    def used_tokens(self) -> int:
        """The part of `total_tokens` that corresponds to the fullest pool."""
        pools = [manager.pool for manager in self.managers]
        return max(self.total_tokens * (pool.total - pool.free) // pool.total for pool in pools)

    def room(self, waiting: list[int], yielding: Collection[Owner]) -> int:
        """How long a sequence could start, after those of these lengths, and with the blocks of these users."""
        return int(min(manager.room(waiting, yielding) for manager in self.managers))

    def is_used_by(self, owner: Owner) -> bool:
        return any(manager.pool.held_by(owner) for manager in self.managers)

    def lacking(self, sequence: Sequence) -> dict[CacheManager, int]:
        """The managers that lack blocks for a waiting sequence, each with how many its user would hold there."""
        hit, _ = self._find_hit(sequence)
        return {each: each.held_with(sequence, hit) for each in self.managers if not each.fits(sequence, hit)}

    def fits(self, sequence: Sequence, without: Collection[Sequence] = ()) -> bool:
        """Whether there are blocks for a waiting sequence, or would be if these running ones were released."""
        if all(manager.pool.free >= blocks_for(sequence.length) for manager in self.managers):
            return True
        hit, _ = self._find_hit(sequence)
        return all(manager.fits(sequence, hit, without) for manager in self.managers)

    def await_prefix(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence had better start a little later, from a state that another is about to save."""
        if not (self.states and self.states.has_prompts):
            return False
        return self.states.await_prefix(sequence, self._find_hit(sequence)[0], _longest_allowed(sequence))

    def allocate(self, sequence: Sequence) -> bool:
        """Gives a sequence its longest cached prefix and the blocks that it needs to go on, or changes nothing."""
        hit, fork = self._find_hit(sequence)
        if not all(manager.fits(sequence, hit) for manager in self.managers):
            return False
        for manager in self.managers:
            manager.allocate(sequence, hit)
        sequence.computed, sequence.fork = hit * BLOCK_SIZE, fork
        if self.states:
            self.states.allocate(sequence, hit)
        return True

    def outgrown(self, running: Iterable[Sequence]) -> list[Sequence]:
        """The sequences that have crossed the RoPE switch, and so must be computed again."""
        switch = self.rope_switch
        return [each for each in running if not each.rope_offset and each.length > switch] if switch else []

    def make_room(self, running: list[Sequence]) -> CacheManager | None:
        """Gives each sequence a slot for its newest token. Returns the manager that has run out, if one has."""
        for manager in self.managers:
            if not manager.make_room(running):
                return manager
        return None

    def lasts_until(self, sequence: Sequence) -> int:
        """Up to this many tokens, a running sequence neither needs room nor is outgrown."""
        return min(self.longest(sequence), *[manager.lasts_until(sequence) for manager in self.managers])

    def reach(self, sequence: Sequence, end: int) -> int:
        """Makes room for a chunk that ends at `end`, or for as much of it as possible. Returns where it may end."""
        return self._windows.reach(sequence, end) if self._windows else end

    def grow(self, sequence: Sequence, drafted: int) -> bool:
        """Gives a sequence slots for this many tokens after its own, if that is possible."""
        end = sequence.length + drafted
        return all(manager.extend(sequence, blocks_for(end)) for manager in self.managers)

    def longest(self, sequence: Sequence) -> int:
        """How many tokens of a running sequence can be computed with the keys that it has."""
        longest = sequence.max_length - 1
        return min(longest, self.rope_switch) if self.rope_switch and not sequence.rope_offset else longest

    def cache(self, sequence: Sequence, start: int, end: int) -> None:
        """Adds to the prefix cache the blocks that computing tokens `start` to `end` fills."""
        # A block whose last token is still on the device cannot be hashed yet, so it is added a step later.
        if start and (start - 1) // BLOCK_SIZE == end // BLOCK_SIZE:
            return
        for index in range(max(0, start - 1) // BLOCK_SIZE, min(end, sequence.known) // BLOCK_SIZE):
            # Before its fork, it repeats blocks for lack of a window. The old copies would be evicted first.
            for manager in self.managers:
                manager.pool.cache(manager.table(sequence)[index], sequence.block_hash(index), index < sequence.fork)

    def uncache(self, sequence: Sequence, start: int) -> None:
        """Removes from the prefix cache the sequence's blocks from token `start` on."""
        for manager in self.managers:
            manager.pool.uncache(manager.table(sequence)[start // BLOCK_SIZE :])

    def release(self, sequence: Sequence) -> None:
        for manager in self.managers:
            manager.release(sequence)
        if self.states:
            self.states.release(sequence)
        sequence.computed = 0

    def reset_prefix_cache(self) -> None:
        for manager in filter(None, [*self.managers, self.states]):
            manager.pool.reset_prefix_cache()

    def _find_hit(self, sequence: Sequence) -> tuple[int, int]:
        """How many blocks of a waiting sequence every kind of layer has, and how many it shares with earlier ones."""
        switch = self.rope_switch
        if switch and sequence.rope_offset != (offset := switch if sequence.length > switch else 0):
            sequence.rope_offset, sequence.block_hashes = offset, []
        full, *others = self.managers
        hit = fork = full.longest_hit(sequence, _longest_allowed(sequence))
        # The full layers can go on from any shorter hit, but the other kinds only from some.
        kinds: list[CacheManager | StateManager] = [*others, self.states] if self.states else [*others]
        while (shorter := min((each.longest_hit(sequence, hit) for each in kinds), default=hit)) < hit:
            hit = shorter
        return hit, fork


def _longest_allowed(sequence: Sequence) -> int:
    """A hit must end before the first token whose logits are needed, which is usually the last token."""
    return next(iter(sequence.unscored), sequence.length - 1) // BLOCK_SIZE
