"""Borrowers on one card: starting them, what their slices count, and what to look at when they fail."""

import json
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from harness.common import BIN, REAL, TIMEOUT, WORKLOAD, GiB, MiB, descendants, unique_name
from harness.machine import Machine
from harness.workload import Reply, Session

# The simulated driver keeps a swapped-out byte in a real one, so there everything is smaller.
UNIT = GiB if REAL else 64 * MiB
SIM_OPTIONS: tuple[str, ...] = () if REAL else ("--small-contexts",)
# The longest wait in seconds for what takes one at most. A card's time is dear, and a simulated host may be loaded.
PROMPTLY = 15 if REAL else TIMEOUT


class Swaps(NamedTuple):
    outs: int
    ins: int

    def since(self, before: "Swaps") -> "Swaps":
        return Swaps(self.outs - before.outs, self.ins - before.ins)


def answer(tenant: Session, within: float = PROMPTLY) -> Reply:
    """The next answer, which must be a success."""
    try:
        reply = tenant.receive(within)
    except (TimeoutError, EOFError) as error:
        raise type(error)(f"{tenant.id}: {error}") from None
    assert reply.get("error") == 0, f"{tenant.id}: {reply.get('fault', reply)}"
    return reply


def ask(tenant: Session, *words: object, within: float = PROMPTLY) -> Reply:
    tenant.send(*words)
    return answer(tenant, within)


def ask_all(tenants: Sequence[Session], *words: object, within: float = PROMPTLY) -> list[Reply]:
    deadline = time.monotonic() + within
    for tenant in tenants:
        tenant.send(*words)
    return [answer(tenant, deadline - time.monotonic()) for tenant in tenants]


class Lender:
    """A machine's first card. Its tenants end together, since each may take seconds to give back its swap space."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.card = machine.first_in_cuda
        self._log = machine.folder / "log"
        self._tenants: list[Session] = []
        # Nobody reads the stderr of a daemon that a slice has started.
        machine.configure(log_file=self._log, log_level="info", swap={"max": "85%"})
        if not REAL:
            self._place(min_memory="32Mi")

    def _place(self, **keys: str) -> None:
        self.machine.configure(placement=self.machine.settings.get("placement", {}) | keys)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end(self._tenants)

    @staticmethod
    def end(tenants: Sequence[Session]) -> None:
        with ThreadPoolExecutor(len(tenants) + 1) as pool:
            list(pool.map(Session.kill, tenants))

    def shrink(self, room: int) -> None:
        """Leaves so much of the card to slices, beside what programs outside them hold at present."""
        (free,) = (card["memory_free_bytes"] for card in self._json("gpus") if card["uuid"] == self.card.uuid)
        assert free >= room, f"the card has {free // MiB} MiB free, and this needs {room // MiB}"
        self._place(headroom=f"{(free - room) // MiB}Mi")

    def bare(self, name: str, *command: object, env: Mapping[str, str] = {}) -> Session:
        self._tenants.append(
            tenant := self.machine.start(command or [WORKLOAD], {**self.machine.driver_env, **env}, name)
        )
        return tenant

    def guaranteed(
        self, name: str, memory: int, *command: object, env: Mapping[str, str] = {}, **request: object
    ) -> Session:
        request |= {"memory": f"{memory // MiB}Mi", "devices": self.card.uuid}
        self._tenants.append(
            tenant := self.machine.run(*command, env=env, name=f"{name}-{unique_name()[-4:]}", **request)
        )
        return tenant

    def borrower(
        self, name: str, memory: int, *command: object, env: Mapping[str, str] = {}, **request: object
    ) -> Session:
        return self.guaranteed(name, memory, *command, env=env, reserve=0, **request)

    def gpuslice(self, *words: str, within: float = PROMPTLY) -> str:
        done = subprocess.run(
            [BIN / "gpuslice", *words],
            env=self.machine.env,
            capture_output=True,
            text=True,
            timeout=within,
            check=False,
        )
        assert done.returncode == 0, f"gpuslice {' '.join(words)} ended with {done.returncode}:\n{done.stderr}"
        return done.stdout

    def _json(self, *words: str) -> Any:
        return json.loads(self.gpuslice(*words, "--json"))

    def slices(self, tenants: Sequence[Session]) -> list[dict[str, Any]]:
        """Their entries of `gpuslice ps`."""
        entries = {entry["id"]: entry for entry in self._json("ps")}
        return [entries[tenant.id] for tenant in tenants]

    def gpu(self, tenant: Session) -> dict[str, Any]:
        return dict(self.slices([tenant])[0]["gpus"][0])

    def swaps(self, tenants: Sequence[Session]) -> Swaps:
        """By the slices' own counters, summed over their processes."""
        counters = [entry["swap"] for entry in self.slices(tenants)]
        return Swaps(*(sum(each[key] for each in counters) for key in ("swap_outs", "swap_ins")))

    def card_used(self) -> int:
        return int(self.machine.nvml()[self.card.index]["used"])

    def on_card(self, tenant: Session) -> list[int]:
        """NVML's figure for each of the tenant's processes."""
        pids = {tenant.process.pid, *descendants(tenant.process.pid)}
        return [each["used"] for each in self.machine.nvml()[self.card.index]["processes"] if each["pid"] in pids]

    def evidence(self) -> dict[str, str]:
        """What there is to know about the machine, by title. It waits little for a part that is stuck."""

        def output(*words: str) -> str:
            try:
                return self.gpuslice(*words, within=4)
            except (AssertionError, subprocess.TimeoutExpired) as error:
                return str(error)

        with ThreadPoolExecutor() as pool:
            commands = ("ps --json", "gpus", "events", "ps")
            outputs = pool.map(lambda command: output(*command.split()), commands)
            found = {f"gpuslice {command}": text for command, text in zip(commands, outputs, strict=True)}
        living = [tenant for tenant in self._tenants if tenant.process.poll() is None]
        processes = {pid: tenant.id for tenant in living for pid in descendants(tenant.process.pid)}
        processes |= self.machine.daemons()
        threads = (f"{name} {pid}: {_threads(pid)}" for pid, name in processes.items())
        found["threads"] = "\n".join(line for line in threads if not re.search(": (runc|gpuslice-init) ", line))
        with suppress(OSError):
            kernel = self.machine.call(["dmesg"], check=False).stdout
            found["the driver's messages"] = "\n".join(re.findall(".*NVRM.*", kernel))
        found |= {f"stderr of {tenant.id}": tenant.stderr for tenant in self._tenants}
        for file in (self.machine.state / "daemon.error", self._log):
            with suppress(OSError):
                found[file.name] = file.read_text(errors="replace")
        return {title: text for title, text in found.items() if text.strip()}


def _threads(pid: int) -> str:
    """Each kind of thread once: its name, its state, and where in the kernel it sleeps."""
    kinds: dict[str, None] = {}
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):
            name, _, rest = (task / "stat").read_text().partition("(")[2].rpartition(") ")
            kinds[f"{name} {rest[0]} {(task / 'wchan').read_text()}"] = None
    return ", ".join(kinds)
