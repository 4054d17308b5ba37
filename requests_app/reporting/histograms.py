"""Histograms of times. Each maps a bucket's bound to its count, and SUM to the total, so it can be stored and added."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0)
BUCKETS = (*map(str, BOUNDS), "+Inf")
SUM = "sum"


def observation(seconds: float) -> dict[str, float]:
    return {BUCKETS[bisect_left(BOUNDS, seconds)]: 1, SUM: max(0.0, seconds)}


def cumulative(histogram: Mapping[str, float]) -> list[tuple[str, float]]:
    return list(zip(BUCKETS, accumulate(histogram.get(bucket, 0) for bucket in BUCKETS), strict=True))
