"""How soon `gpuslice update` takes effect: from the start of the command until the change is seen."""

import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from bench.interleave import milliseconds
from bench.results import Row
from bench.stage import Case, Skipped, Stage
from harness import REAL, GiB, Session
from harness.rates import MILLISECOND

ROUNDS = 15
MOST_MS = 100
# No multiple of the gate's period, so that the changes fall all over it.
PAUSE_SECONDS = 0.3


def delay(stage: Stage, tenant: Session, flag: str, value: object, is_seen: Callable[[], bool]) -> float:
    def update_until_seen() -> None:
        stage.machine.gpuslice("update", tenant.id, flag, value)
        while not is_seen():
            time.sleep(0.001)

    time.sleep(PAUSE_SECONDS)
    return milliseconds(update_until_seen)


def row(what: str, delays: list[float]) -> Row:
    middle, target = median(delays), f"at most {MOST_MS} ms"
    return Row(what, "ms", middle, target=target, met=middle <= MOST_MS, more={"slowest": max(delays)})


def memory(stage: Stage) -> Iterator[Row]:
    tenant = stage.tenant("gpuslice", memory="2Gi").with_context()
    raised, lowered = [], []
    for _ in range(ROUNDS):
        raised.append(delay(stage, tenant, "--memory", "4Gi", lambda: tenant.can_take(2 * GiB)))
        tenant.do("free-all")
        lowered.append(delay(stage, tenant, "--memory", "2Gi", lambda: not tenant.can_take(2 * GiB)))
    yield row("a higher memory limit, until a block is granted", raised)
    yield row("a lower memory limit, until a block is refused", lowered)


def account_of(stage: Stage, tenant: Session) -> Callable[[str], Any]:
    """Reads one field of the simulated kernel's account of the tenant's process."""
    if REAL:
        raise Skipped("only the simulated kernel shows the state of a channel")
    pid = stage.machine.slice(tenant.id)["processes"][0]["host_pid"]

    def read(field: str) -> Any:
        processes = (process for card in stage.machine.account()["cards"] for process in card["processes"])
        return next(process[field] for process in processes if process["host_pid"] == pid)

    return read


def cap(stage: Stage) -> Iterator[Row]:
    tenant = stage.tenant("gpuslice").with_context()
    account = account_of(stage, tenant)
    tenant.do("launch", 40 * MILLISECOND, 5000)

    def first_cap() -> float:
        before = account("times_closed")
        return delay(stage, tenant, "--compute", 2, lambda: account("times_closed") > before)

    closed, opened = [], []
    for _ in range(ROUNDS):
        closed.append(first_cap())
        opened.append(delay(stage, tenant, "--compute", 100, lambda: not account("closed_contexts")))
    yield row("a cap of 2 on a busy tenant that had none, until its gate closes", closed)
    yield row("that cap lifted, until its gate opens", opened)


def turn(stage: Stage) -> Iterator[Row]:
    tenant, _neighbour = (stage.tenant("gpuslice").with_context() for _ in range(2))
    account = account_of(stage, tenant)

    def change(key: str, value: object) -> float:
        before = account("time_slice_us")
        return delay(stage, tenant, f"--{key}", value, lambda: account("time_slice_us") != before)

    for key, values in {"weight": (400, 100), "priority": ("high", "normal")}.items():
        delays = [change(key, value) for _ in range(ROUNDS) for value in values]
        yield row(f"another {key}, until the slice's turn changes", delays)


CASES = [Case("updates/memory", memory), Case("updates/cap", cap), Case("updates/turn", turn)]
