"""Shares of the first card's time, by the simulated kernel's account.

A share is one mean, taken after the gates have settled. A tenant's work is queued ahead, so a loaded host cannot starve
it, and a gate that closes late pays the time back. One that opens late does not, so the margin below is the wider.
The benchmark takes the close figures, on a real card.
"""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from harness.machine import Machine
from harness.rates import SECOND, whole_periods
from harness.workload import Session

# In points of the card's time.
ABOVE = 3
BELOW = 6
SETTLE_SECONDS = 3
WINDOW_SECONDS = whole_periods(4) / SECOND


def start(machine: Machine, **request: object) -> Session:
    return machine.run(env={}, name="", memory="3Gi", **request).with_context()


def card(machine: Machine) -> Any:
    return machine.account()["cards"][0]


def closed(machine: Machine) -> int:
    return sum(process["closed_contexts"] for process in card(machine)["processes"])


def card_busy(machine: Machine, seconds: float = WINDOW_SECONDS) -> float:
    """How busy the card is in the next seconds, in percent. This includes processes that end meanwhile."""
    before = card(machine)
    time.sleep(seconds)
    after = card(machine)
    return float(100 * (after["busy_ns"] - before["busy_ns"]) / (after["monotonic_ns"] - before["monotonic_ns"]))


def shares(machine: Machine, tenants: Sequence[Session], seconds: float = WINDOW_SECONDS) -> list[float]:
    """What each tenant, with all its processes, gets of the card in the next seconds, in percent."""
    namespaces = [os.stat(f"/proc/{tenant.host_pid()}/ns/pid").st_ino for tenant in tenants]

    def busy_ns(account: Any, namespace: int) -> int:
        return sum(process["busy_ns"] for process in account["processes"] if process["pid_namespace"] == namespace)

    before = card(machine)
    time.sleep(seconds)
    after = card(machine)
    window = after["monotonic_ns"] - before["monotonic_ns"]
    return [round(100 * (busy_ns(after, each) - busy_ns(before, each)) / window, 1) for each in namespaces]


def assert_shares(
    machine: Machine, expected: Mapping[Session, int], below: int = BELOW, settle: float = SETTLE_SECONDS
) -> None:
    time.sleep(settle)
    seen, wanted = shares(machine, list(expected)), list(expected.values())
    is_right = all(share - below <= got <= share + ABOVE for got, share in zip(seen, wanted, strict=True))
    assert is_right, f"the shares were {seen}, not {wanted}"
