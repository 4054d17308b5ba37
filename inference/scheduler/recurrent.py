"""The cache manager for recurrent layers, which keep one state for a whole sequence, and nothing for each token.

A running sequence has a slot of its own, which every step overwrites. So a later sequence can go on only from a *saved*
state: a copy that a step made at the start of a block, and that is found by the hash of the block before it.
"""

from bisect import bisect_left

from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.plan import Plan, Save
from inference.scheduler.sequence import Sequence
from inference.scheduler.state import COMPUTED

INTERVAL = 64  # blocks between the states that are saved in case a later prompt forks somewhere


class StateManager:
    """The pool's blocks are slots. It must have one for each sequence that can run, and the others hold saved states.

    Saved states are idle, so they never keep a sequence from starting. A sequence saves:
    - its newest, in place of the one before. That serves it after a preemption, and the next turn after its output;
    - one at each of its *stops*: near its prompt's end, and where it forks from another sequence;
    - one every `interval` blocks. Those count as passed, so they are evicted first.
    """

    def __init__(self, pool: BlockPool, interval: int = INTERVAL) -> None:
        self.pool, self._interval = pool, interval
        self._stops: dict[Sequence, set[int]] = {}  # of the sequences that have yet to compute their tokens
        self._newest: dict[Sequence, int] = {}  # the block at which each has last saved, unless that was a stop
        self._replaceable: set[bytes] = set()  # those of `_newest` that no other sequence has wanted
        self._restores: list[tuple[int, int]] = []

    @property
    def has_prompts(self) -> bool:
        return bool(self._stops)

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        saved = self.pool.by_hash
        return next((hit for hit in range(most, 0, -1) if sequence.block_hash(hit - 1) in saved), 0)

    def await_prefix(self, sequence: Sequence, hit: int, most: int) -> bool:
        """Whether a running sequence is about to compute a longer prefix of this waiting one, of up to `most` blocks.

        If so, it gets a stop there. A sequence waits only for its own user's, and never for a less urgent one.
        """
        for other, stops in self._stops.items():
            if other.owner == sequence.owner and other.priority <= sequence.priority:
                first = max(hit + 1, -(-other.computed // BLOCK_SIZE))
                candidates = range(first, min(most, (other.known - 2) // BLOCK_SIZE) + 1)
                if shared := _count_shared(sequence, other, candidates):
                    stops.add(candidates[shared - 1])
                    return True
        return False

    def allocate(self, sequence: Sequence, hit: int) -> None:
        """Gives a sequence its slot. The next step first copies the saved state into it."""
        saved = self._keep(sequence, hit) if hit else None
        [sequence.state_slot] = self.pool.take(sequence.owner, 1)  # if this evicts that state, it stays where it is
        if saved is not None and saved != sequence.state_slot:
            self._restores.append((saved, sequence.state_slot))
        self._stops[sequence] = {_last_turn(sequence), sequence.fork}

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.owner, [sequence.state_slot])
        self._stops.pop(sequence, None)
        # The next turn goes on from one of these. The first may have grown old during a long output.
        for block in _last_turn(sequence), self._newest.pop(sequence, 0):
            if 0 < block <= len(sequence.block_hashes):
                self._keep(sequence, block)

    def prepare(self, plan: Plan) -> None:
        """Adds its restores and saves to a finished plan. So no sequence starts from a state of the same step."""
        plan.restores, self._restores = self._restores, []
        sequences, state, _ = plan.decodes
        rows = (state[:, COMPUTED] % BLOCK_SIZE == 0).nonzero()[0].tolist()
        spans = [(span.sequence, span.start, span.end) for span in plan.spans]
        spans += ((sequences[row], sequences[row].computed, sequences[row].computed + 1) for row in rows)
        passed = set()
        for sequence, start, end in spans:
            stops, blocks = self._stops.get(sequence, ()), range(max(1, -(-start // BLOCK_SIZE)), -(-end // BLOCK_SIZE))
            for block in blocks:
                is_wanted = block in stops or block == blocks[-1]
                if block in stops and self._keep(sequence, block) is not None:
                    continue
                if (is_wanted or block % self._interval == 0) and (save := self._save(sequence, block)):
                    plan.saves.append(save)
                    if not is_wanted:
                        passed.add(save.slot)
                    elif block not in stops:
                        self._newest[sequence] = block
                        self._replaceable.add(sequence.block_hash(block - 1))
        # They were held until now, so that no two saves of the step got the same slot.
        for sequence, _, slot in plan.saves:
            self.pool.release(sequence.owner, [slot], slot in passed)
        for sequence in [each for each in self._stops if each.uncomputed <= 1]:
            del self._stops[sequence]

    def undo(self, plan: Plan) -> None:
        """Drops the states that a step which broke off was to save."""
        for save in plan.saves:
            self.pool.evict(save.sequence.block_hash(save.position // BLOCK_SIZE - 1))

    def _save(self, sequence: Sequence, block: int) -> Save | None:
        """Takes a slot for the state before this block, unless that state is saved already or no slot is left."""
        if (digest := sequence.block_hash(block - 1)) in self.pool.by_hash:
            return None
        self._retire_newest(sequence)
        if not self.pool.free:
            return None
        [slot] = self.pool.take(sequence.owner, 1)
        self.pool.cache(slot, digest, replaces=False)
        return Save(sequence, block * BLOCK_SIZE, slot)

    def _retire_newest(self, sequence: Sequence) -> None:
        if (block := self._newest.pop(sequence, 0)) and (digest := sequence.block_hash(block - 1)) in self._replaceable:
            self._keep(sequence, block, is_passed=True)
            if block % self._interval:
                self.pool.evict(digest)

    def _keep(self, sequence: Sequence, block: int, is_passed: bool = False) -> int | None:
        """Makes the state before this block the last of its kind to be evicted. Returns its slot, if it is saved."""
        self._replaceable.discard(digest := sequence.block_hash(block - 1))
        if (slot := self.pool.by_hash.get(digest)) is not None:
            self.pool.share(sequence.owner, [slot])
            self.pool.release(sequence.owner, [slot], is_passed)
        return slot


def _last_turn(sequence: Sequence) -> int:
    """A block shortly before the prompt's end. In the next turn, many templates drop the tokens that open the reply."""
    return sequence.prompt_length // BLOCK_SIZE - 1


def _count_shared(one: Sequence, other: Sequence, prefixes: range) -> int:
    """How many of these lengths, in blocks, are those of a common prefix."""
    return bisect_left(prefixes, True, key=lambda blocks: one.block_hash(blocks - 1) != other.block_hash(blocks - 1))
