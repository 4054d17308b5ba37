"""Chooses which running sequence gives up its slot and its blocks. `running` is always in rank order."""

from collections import Counter

from inference.interface.fairness import SPARE, Owner, must_yield
from inference.scheduler.blocks import BlockPool
from inference.scheduler.managers import CacheManager
from inference.scheduler.sequence import Sequence

LEAST_SLICE = 256


def when_the_cache_is_full(running: list[Sequence], pool: BlockPool) -> Sequence:
    """The last sequence of the user with the most blocks, among those with the highest priority number."""
    return max(running, key=lambda each: (not _is_protected(each), each.priority, pool.held_by(each.owner), each.rank))


def for_a_slot(newcomer: Sequence, running: list[Sequence], slots: Counter[Owner]) -> Sequence | None:
    """The last sequence of the user with the most slots, if that user has more than a fair share."""
    wanted = slots[newcomer.owner] + 1
    if not must_yield(max(slots.values()), wanted):
        return None
    victims = (each for each in _yielding_to(newcomer, running) if must_yield(slots[each.owner], wanted))
    return max(victims, key=lambda each: (slots[each.owner], each.rank), default=None)


def for_blocks(newcomer: Sequence, running: list[Sequence], manager: CacheManager, wanted: int) -> list[Sequence]:
    """The sequences by which users hold more blocks than the newcomer's would, with the heaviest user's last first."""
    pool = manager.pool
    yielding = {each for each in _yielding_to(newcomer, running) if must_yield(pool.held_by(each.owner), wanted)}
    blocks: dict[Owner, set[int]] = {each.owner: set() for each in yielding}
    held = {}  # for each sequence, what its user would still hold just before it is preempted
    for each in sorted(running, key=yielding.__contains__):
        if each.owner in blocks:
            blocks[each.owner].update(manager.held(each))
            held[each] = len(blocks[each.owner])
    victims = (each for each in yielding if held[each] > wanted)
    return sorted(victims, key=lambda each: (held[each], each.rank), reverse=True)


def for_an_overdue(newcomer: Sequence, running: list[Sequence]) -> list[Sequence]:
    """Sequences that yield to one which needs more than its share of the cache, once it has waited for a time slice.

    Each user keeps one sequence that was running before the wait began. Those end some time, so nothing starves.
    """
    kept = {each.owner: each for each in reversed(running) if each.started_at <= newcomer.blocked_since}
    return [each for each in reversed(_yielding_to(newcomer, running)) if kept.get(each.owner) is not each]


def is_overdue(sequence: Sequence, step: int) -> bool:
    return step - sequence.blocked_since >= time_slice(sequence)


def time_slice(sequence: Sequence) -> int:
    """Users who do not fit in the cache together alternate after this many steps, which outlast a recomputation."""
    return max(LEAST_SLICE, sequence.length // 8)


def _yielding_to(newcomer: Sequence, running: list[Sequence]) -> list[Sequence]:
    others = (each for each in running if each.owner != newcomer.owner)
    return [each for each in others if each.priority >= newcomer.priority and not _is_protected(each)]


def _is_protected(sequence: Sequence) -> bool:
    return sequence.priority != SPARE and sequence.length < sequence.protected_length
