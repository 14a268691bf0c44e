"""Where things are, units, and waiting."""

import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30
OUT_OF_MEMORY = 2
# What CUDA makes of a refused managed allocation: see docs/reference/memory.md.
UNKNOWN = 999

_DRIVER = os.environ.get("GPUSLICE_TEST_DRIVER", "simulated")
if _DRIVER not in ("simulated", "real"):
    raise ValueError(f"GPUSLICE_TEST_DRIVER is {_DRIVER!r}; write simulated or real")
REAL = _DRIVER == "real"

BIN = Path(os.environ.get("GPUSLICE_TEST_BIN") or Path(__file__).parents[2] / "target/release").resolve()
WORKLOAD = BIN / "gpuslice-workload"

# How far a charge may be from the card's own figure, which holds a few MiB for each context that no request asks for.
SLACK = 16 * MiB

# The longest wait for anything, in seconds. Only a failing test waits that long.
TIMEOUT = float(os.environ.get("GPUSLICE_TEST_TIMEOUT", "120"))


def eventually(condition: Callable[[], T], what: str, timeout: float = TIMEOUT) -> T:
    """Waits until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s until {what}")
        time.sleep(pause)
        pause = min(pause * 2, 0.2)
    return value


def unique_name() -> str:
    """A container's ID names its cgroup, which all the machines on a host have in common."""
    return f"test-{uuid.uuid4().hex[:12]}"


def descendants(pid: int) -> list[int]:
    """The host PIDs below `pid`, parents before their children."""
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = int(stat.read_text().rpartition(")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(stat.parent.name))
    found = [pid]
    for member in found:
        found += children.get(member, [])
    return found[1:]


def namespace_pids(host_pid: int) -> list[int]:
    """A process's PID in each namespace from ours inwards, by the kernel's word. Empty once it has gone."""
    try:
        lines = Path(f"/proc/{host_pid}/status").read_text().splitlines()
    except OSError:
        return []
    return [int(pid) for line in lines if line.startswith("NSpid:") for pid in line.split()[1:]]
