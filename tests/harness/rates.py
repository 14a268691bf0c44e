"""Rates of work, from the times at which a tenant's batches ended. All times are nanoseconds of the monotonic clock."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from statistics import linear_regression

SECOND = 1_000_000_000
MILLISECOND = 1_000_000
# `PERIOD_NS` of the limiter's gate.
GATE_PERIOD = 123_607_000

# With fewer batches than this in a window, the parts of a batch at its two edges would matter.
_FEW = 200


def now() -> int:
    return time.monotonic_ns()


def sleep_until(moment: int) -> None:
    time.sleep(max(0, moment - now()) / SECOND)


def whole_periods(seconds: float) -> int:
    """A window of about this length that holds the same open time wherever it begins."""
    return max(1, round(seconds * SECOND / GATE_PERIOD)) * GATE_PERIOD


def rate(ends: Sequence[int], start: int, stop: int) -> float:
    """Batches a second between `start` and `stop`.

    Many batches are counted over the whole window, since under a cap they come in bursts. Through a few, a line is
    fitted: the first and the last alone could each be late by most of a period.
    """
    inside = ends[bisect_left(ends, start) : bisect_left(ends, stop)]
    spread_out = len(inside) >= 2 and inside[-1] - inside[0] >= (stop - start) / 4
    if len(inside) < _FEW and spread_out:
        return linear_regression([(end - start) / SECOND for end in inside], range(len(inside))).slope
    return len(inside) * SECOND / (stop - start)
