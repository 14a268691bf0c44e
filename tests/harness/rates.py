"""Rates of work, from the times at which a tenant's batches ended. All times are nanoseconds of the monotonic clock."""

import time
from bisect import bisect_left
from collections.abc import Sequence

SECOND = 1_000_000_000
MILLISECOND = 1_000_000
# `PERIOD_NS` of the limiter's gate.
GATE_PERIOD = 123_607_000

# With fewer batches than this in a window, the parts of a batch at its two edges would matter.
_FEW = 40


def now() -> int:
    return time.monotonic_ns()


def sleep_until(moment: int) -> None:
    time.sleep(max(0, moment - now()) / SECOND)


def whole_periods(seconds: float) -> int:
    """A window of about this length that holds the same open time wherever it begins."""
    return max(1, round(seconds * SECOND / GATE_PERIOD)) * GATE_PERIOD


def rate(ends: Sequence[int], start: int, stop: int) -> float:
    """Batches a second between `start` and `stop`.

    Many batches are counted over the whole window, since under a cap they come in bursts. A few are timed from the end
    of the first to the end of the last.
    """
    inside = ends[bisect_left(ends, start) : bisect_left(ends, stop)]
    spread_out = len(inside) >= 2 and inside[-1] - inside[0] >= (stop - start) / 4
    if len(inside) < _FEW and spread_out:
        return (len(inside) - 1) * SECOND / (inside[-1] - inside[0])
    return len(inside) * SECOND / (stop - start)
