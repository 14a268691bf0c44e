"""Every route to memory and every framework, swapped while it works. The benchmark does the same 100 times."""

from dataclasses import asdict

import pytest

from harness import REAL, frameworks
from harness.borrowing import SIM_OPTIONS, Lender
from harness.busy_swaps import FRAMEWORKS, ROUTES, swap_while_busy

SWAPS = 10 if REAL else 3


def parameter(program):
    return pytest.param(
        program, id=program.name, marks=[pytest.mark.real(program.needs_card)] * bool(program.needs_card)
    )


@pytest.mark.parametrize("program", [parameter(program) for program in FRAMEWORKS + ROUTES])
def test_results_are_right_and_what_stays_on_the_card_is_shown(new_machine, record_property, program):
    if absent := frameworks.missing(*program.packages):
        pytest.skip(f"needs the Python packages {absent}")
    with Lender(new_machine(*SIM_OPTIONS)) as lender:
        try:
            outcome = swap_while_busy(lender, program, SWAPS)
        except Exception:
            record_property("evidence", lender.evidence())
            raise
    record_property("outcome", asdict(outcome) | {"program": program.name})

    assert outcome.faults(SWAPS) == []
