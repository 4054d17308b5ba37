"""Checks a count of requests against a limit, mostly without counting.

Each request that is admitted adds at most one to such a count. So the last count, plus the ids that have been given out
since, is an upper bound, and the rows need counting again only when that bound is past the limit.
"""

from collections.abc import Callable, Hashable

last_counts: dict[Hashable, tuple[int, int]] = {}  # the newest request's id at the time, and the count


def count_if_over(name: Hashable, most: int, newest_id: int, count: Callable[[], int]) -> int | None:
    """Returns the count if it is more than `most`."""
    if name in last_counts:
        counted_id, counted = last_counts[name]
        if newest_id >= counted_id and counted + newest_id - counted_id <= most:
            return None
    last_counts[name] = newest_id, (counted := count())
    return counted if counted > most else None
