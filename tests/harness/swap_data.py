"""Tenants with data that a swap must keep, on a card that has room for few of them."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from harness.borrowing import PROMPTLY, SIM_OPTIONS, UNIT, Lender
from harness.busy_swaps import STRIPES
from harness.common import REAL, MiB, eventually
from harness.machine import Machine
from harness.workload import Session, Workload

# With its context, a borrower of this much data fits its limit. One such fits the room beside what four others cannot
# move, and two do not.
DATA = 3 * UNIT
LIMIT = 4 * UNIT
ROOM_FOR_ONE = 5 * UNIT
# The most that a swapped-out process leaves on the card. A small simulated context would pass for gone under the real
# card's bound.
RESIDUE = 64 * MiB if REAL else 8 * MiB

_SEEDS = itertools.count()


class Data:
    """A block with a pattern of its own. On a card every byte is checked; the simulated driver checks every page."""

    def __init__(self, holder: Workload, size: int, route: str = "alloc", block: int | None = None) -> None:
        self.holder, self.size = holder, size
        self.block = holder.take(size, route) if block is None else block
        self.change()

    def change(self) -> Self:
        self._seed = next(_SEEDS)
        self.holder.do("paint", self.block, self.size, STRIPES, self._seed)
        return self

    def ask(self, holder: Workload | None = None, block: int | None = None) -> None:
        """Starts a check, here or through another mapping of the block."""
        (holder or self.holder).send("check", block or self.block, self.size, STRIPES, self._seed)

    def answer(self, holder: Workload | None = None) -> bool:
        reply = (holder or self.holder).receive()
        assert reply.get("error") == 0, reply
        return bool(reply["wrong"] == 0)

    def is_whole(self, holder: Workload | None = None, block: int | None = None) -> bool:
        self.ask(holder, block)
        return self.answer(holder)


@contextmanager
def lending(new_machine: Callable[..., Machine], *options: str) -> Iterator[Lender]:
    """The simulated card must have seen no fault. What there is to know goes to stdout, which a failing test shows."""
    with Lender(new_machine(*SIM_OPTIONS, *options)) as lender:
        try:
            yield lender
        except BaseException:
            print(*(f"--- {title}\n{text}" for title, text in lender.evidence().items()), sep="\n")
            raise
    assert REAL or lender.machine.account()["faults"] == 0


def with_data(lender: Lender, name: str, size: int = DATA, **request: object) -> tuple[Session, Data]:
    tenant = lender.borrower(name, size + UNIT, env={}, **request).with_context()
    return tenant, Data(tenant, size)


def await_state(lender: Lender, tenant: Session, state: str) -> None:
    eventually(lambda: lender.gpu(tenant)["state"] == state, f"{tenant.id} is {state}", PROMPTLY)


def log(lender: Lender) -> str:
    """What the limiters and the daemon have said."""
    return Path(lender.machine.settings["log_file"]).read_text()


def peak(lender: Lender) -> int:
    """The most that the simulated card has ever held. A real one keeps no such figure."""
    return 0 if REAL else int(lender.machine.account()["cards"][lender.card.index]["memory_peak_bytes"])


def workload_pid(tenant: Session) -> int:
    return tenant.host_pid(tenant.do("status")["pid"])


def slice_file(pid: int, name: str) -> Path:
    """The ledger or the swap file, as a process of the slice has it."""
    return Path(f"/proc/{pid}/root/dev/gpuslice", name)


def allocated(descriptor: int) -> int:
    """The host's memory behind an open file."""
    return os.fstat(descriptor).st_blocks * 512


def await_space(pid: int, size: int) -> None:
    """Until the host has allocated so much swap space for the process's slice."""
    with slice_file(pid, "swap").open("rb") as file:
        eventually(lambda: allocated(file.fileno()) >= size, "it has its swap space")
