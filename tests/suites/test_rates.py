"""The benchmark's rates are right for work that a gate lets through in bursts."""

import pytest

from harness.rates import GATE_PERIOD, MILLISECOND, SECOND, rate, whole_periods


def ends_under_a_perfect_gate(batch, cap, seconds):
    open_time = GATE_PERIOD * cap // 100
    worked = range(batch, seconds * SECOND * cap // 100, batch)
    return [time // open_time * GATE_PERIOD + time % open_time for time in worked]


@pytest.mark.parametrize("cap", [2, 10, 25, 50, 75])
def test_a_share_is_right_to_half_a_point_wherever_the_window_begins(cap):
    for batch in (4 * MILLISECOND, 10 * MILLISECOND, 40 * MILLISECOND):
        ends = ends_under_a_perfect_gate(batch, cap, seconds=12)
        window = max(whole_periods(3), 330 * batch // cap)
        for start in range(SECOND, 2 * SECOND, 37 * MILLISECOND):
            assert 100 * rate(ends, start, start + window) * batch / SECOND == pytest.approx(cap, abs=0.5)


def test_a_tenant_that_gets_nothing_done_has_a_rate_of_zero():
    assert rate([SECOND], 2 * SECOND, 5 * SECOND) == 0
