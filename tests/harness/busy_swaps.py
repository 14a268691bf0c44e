"""Programs that are suspended and resumed over and over while they work, and check their own results."""

import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from harness import frameworks
from harness.borrowing import PROMPTLY, UNIT, Lender, answer, ask
from harness.common import REAL, SLACK, MiB
from harness.workload import Session

# Well above what a swapped-out context leaves on the card.
BLOCK = UNIT // 8
# The simulated driver has one byte for a block's contents.
STRIPES = 128 if REAL else 1
LIMIT = 4 * UNIT
# What swapping itself keeps on the card for a process, in no ledger.
OVERHEAD = 16 * MiB
IMPORT_SECONDS = 3 * PROMPTLY


@dataclass(frozen=True)
class Program:
    name: str
    title: str
    # Returns a borrower whose rounds have begun.
    start: Callable[[Lender, str], Session]
    processes: int = 1
    # It has a block that cannot leave the card.
    stays: bool = False
    # Why the simulated driver cannot run it.
    needs_card: str = ""
    packages: tuple[str, ...] = ()


@dataclass
class Outcome:
    program: Program
    # Out and in again, of each of its processes.
    swaps: int = 0
    rounds: int = 0
    wrong: int = 0
    # While it is suspended: what `ps` shows, and the most that NVML has for one of its processes.
    swapped: int = 0
    fixed: int = 0
    on_card: int = 0
    out_ms: list[float] = field(default_factory=list)
    in_ms: list[float] = field(default_factory=list)

    def faults(self, wanted: int) -> list[str]:
        checks = {
            f"it was swapped {self.swaps} times of {wanted}": self.swaps >= wanted,
            f"it did only {self.rounds} rounds": self.rounds >= self.swaps,
            f"{self.wrong} results were wrong": self.wrong == 0,
            "nothing is shown as swapped out": self.swapped > 0,
            "more stays on the card than is shown": self.on_card <= self.fixed + OVERHEAD + SLACK,
            "its block is not shown as staying": self.fixed >= BLOCK or not self.program.stays,
        }
        return [fault for fault, holds in checks.items() if not holds]


def _on_route(route: str, size: int, lender: Lender, name: str) -> Session:
    tenant = lender.borrower(name, LIMIT)
    ask(tenant, "context", 0)
    # These two have no contents to check, so a plain block lies in the second context, or beside the stack.
    if route == "context":
        ask(tenant, "new-context")
    elif route == "stack":
        ask(tenant, "take", route, size)
    taken = ask(tenant, "take", "alloc" if route in ("context", "stack") else route, size)
    if route == "exported":
        taken = ask(tenant, "import", taken["descriptor"], size)
    ask(tenant, "start-rounds", taken["block"], size, STRIPES)
    return tenant


def _on_framework(framework: str, kind: str, env: Mapping[str, str], lender: Lender, name: str) -> Session:
    """The right result is that of the same program with no slice."""
    command = frameworks.tenant(framework)
    bare, tenant = lender.bare(f"{name}-bare", *command, env=env), lender.borrower(name, LIMIT, *command, env=env)
    for each in (bare, tenant):
        each.send("prepare-rounds", kind)
    expected, first = (answer(each, IMPORT_SECONDS)["checksum"] for each in (bare, tenant))
    assert first == expected, f"{name} differs from a run with no slice before any swap"
    if kind == "training":
        assert ask(tenant, "allocator")["allocator"] == name
    bare.kill()
    ask(tenant, "start-rounds", expected)
    return tenant


def _route(route: str) -> Program:
    return Program(
        route,
        f"the route `{route}`",
        partial(_on_route, route, BLOCK),
        stays=route in ("managed", "exported"),
    )


def _framework(
    name: str, title: str, framework: str, kind: str, env: Mapping[str, str] = {}, processes: int = 1
) -> Program:
    packages = (framework, "torchvision") if kind == "training" else (framework,)
    start = partial(_on_framework, framework, kind, env)
    return Program(name, title, start, processes, processes > 1, "frameworks need all of CUDA", packages)


ROUTES = [
    *map(_route, ("alloc", "pitch", "default-pool", "pool", "vmm", "vmm-released", "array", "mipmap")),
    *map(_route, ("graph", "module", "stack", "context", "managed", "exported")),
    Program("odd", "a block of an odd size", partial(_on_route, "alloc", 2 * MiB + STRIPES)),
    Program("small", "a block that shares its page", partial(_on_route, "alloc", 4096)),
]
FRAMEWORKS = [
    *(
        _framework(name, f"PyTorch's {name} allocator", "torch", "training", {"PYTORCH_CUDA_ALLOC_CONF": setting})
        for name, setting in frameworks.ALLOCATORS.items()
    ),
    _framework("cuda-graph", "a CUDA graph in PyTorch", "torch", "graph"),
    _framework("ipc", "two PyTorch processes with IPC", "torch", "ipc", processes=2),
    # Its usual pool, three quarters of the limit, would take most of the bus from the others.
    _framework("jax", "JAX", "jax", "mixing", {"XLA_CLIENT_MEM_FRACTION": "0.15"}),
    _framework("cupy", "CuPy", "cupy", "mixing"),
]

# The machine has one observer of NVML.
_OBSERVER = threading.Lock()


def swap_while_busy(lender: Lender, program: Program, wanted: int, until: float = float("inf")) -> Outcome:
    """Stops early at `until`, of the monotonic clock. Several can run at once, each in its thread."""
    tenant, outcome, pauses = program.start(lender, program.name), Outcome(program), random.Random(0)
    ask(tenant, "await-round")

    def swap(meanwhile: Callable[[], None] = lambda: None) -> None:
        # So that it is caught at any point of a round.
        time.sleep(pauses.uniform(0, 0.02))
        began = time.monotonic()
        lender.gpuslice("suspend", tenant.id)
        outcome.out_ms.append((time.monotonic() - began) * 1e3)
        meanwhile()
        began = time.monotonic()
        lender.gpuslice("resume", tenant.id)
        ask(tenant, "await-round")
        outcome.in_ms.append((time.monotonic() - began) * 1e3)

    def look() -> None:
        shown = lender.gpu(tenant)
        outcome.swapped, outcome.fixed = shown["memory_swapped_bytes"], shown["memory_fixed_bytes"]
        with _OBSERVER:
            outcome.on_card = max(lender.on_card(tenant))

    swap(look)
    # A round that ends just as it is resumed hides one swap, so the counters say how many are left.
    for _ in range(3):
        counted = min(lender.swaps([tenant])) // program.processes
        for _ in range(wanted - counted):
            if time.monotonic() < until:
                swap()
    result = ask(tenant, "stop-rounds")
    outcome.rounds, outcome.wrong = result["rounds"], result["wrong"]
    outcome.swaps = min(lender.swaps([tenant])) // program.processes
    return outcome
