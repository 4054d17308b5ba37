"""Chooses which running sequence gives up its place and its blocks. `running` is always in rank order."""

from collections import Counter
from collections.abc import Iterator

from inference.interface.fairness import must_yield
from inference.scheduler.blocks import BlockPool
from inference.scheduler.sequence import Sequence

LEAST_SLICE = 256


def when_the_cache_is_full(running: list[Sequence], pool: BlockPool) -> Sequence:
    """The last sequence of the user with the most blocks, among those with the highest priority number."""
    return max(running, key=lambda each: (not _is_protected(each), each.priority, pool.held_by(each.owner), each.rank))


def for_a_place(newcomer: Sequence, running: list[Sequence]) -> Sequence | None:
    """The last sequence of the user with the most places, if that user has more than a fair share."""
    places = Counter(each.owner for each in running)
    wanted = places[newcomer.owner] + 1
    victims = (each for each in _yielding_to(newcomer, running) if must_yield(places[each.owner], wanted))
    return max(victims, key=lambda each: (places[each.owner], each.rank), default=None)


def for_blocks(newcomer: Sequence, running: list[Sequence], pool: BlockPool) -> Iterator[Sequence]:
    """Sequences of users who hold more blocks than the newcomer's user would, or none if those are too few.

    The caller preempts each one before it asks for the next.
    """
    needed = pool.needed_by(newcomer)
    wanted = pool.held_by(newcomer.owner) + needed
    victims = [each for each in _yielding_to(newcomer, running) if must_yield(pool.held_by(each.owner), wanted)]
    surplus = sum(pool.held_by(owner) - wanted for owner in {each.owner for each in victims})
    if pool.free + surplus < needed or pool.free + pool.freed_by(victims) < needed:
        return
    while victims := [each for each in victims if each.blocks and pool.held_by(each.owner) > wanted]:
        yield max(victims, key=lambda each: (pool.held_by(each.owner), each.rank))


def for_an_overdue(newcomer: Sequence, running: list[Sequence], pool: BlockPool) -> Iterator[Sequence]:
    """Sequences that yield to one which needs more than its share of the cache, once it has waited for a time slice.

    Each user keeps one sequence that was running before the wait began. Those end some time, so nothing starves.
    """
    kept = {each.owner: each for each in reversed(running) if each.started_at <= newcomer.blocked_since}
    victims = [each for each in reversed(_yielding_to(newcomer, running)) if kept.get(each.owner) is not each]
    if pool.free + pool.freed_by(victims) >= pool.needed_by(newcomer):
        yield from victims


def is_overdue(sequence: Sequence, step: int) -> bool:
    return step - sequence.blocked_since >= time_slice(sequence)


def time_slice(sequence: Sequence) -> int:
    """Users who do not fit in the cache together alternate after this many steps, which outlast a recomputation."""
    return max(LEAST_SLICE, sequence.length // 8)


def _yielding_to(newcomer: Sequence, running: list[Sequence]) -> list[Sequence]:
    others = (each for each in running if each.owner != newcomer.owner)
    return [each for each in others if each.priority >= newcomer.priority and not _is_protected(each)]


def _is_protected(sequence: Sequence) -> bool:
    return sequence.length < sequence.protected_length
