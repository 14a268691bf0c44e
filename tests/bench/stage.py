"""Where cases run: one card, and tenants on it with no limiter, in a slice, or under the peer."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Literal, NamedTuple, Self, TypeVar

from bench.results import Row
from harness import REAL, WORKLOAD, Machine, Session, frameworks
from harness.common import unique_name
from harness.rates import SECOND, now, sleep_until, whole_periods

T = TypeVar("T")
Side = Literal["bare", "gpuslice", "peer"]


class Load(NamedTuple):
    busy: float
    mhz: float


class Skipped(Exception):
    """The case cannot run on this host."""


@dataclass(frozen=True)
class Case:
    name: str
    measure: Callable[["Stage"], Iterator[Row]]
    timeout: int = 60
    needs_torch: bool = False
    sim_options: tuple[str, ...] = ()

    def is_under(self, name: str) -> bool:
        return f"{self.name}/".startswith(f"{name.rstrip('/')}/")


class Stage:
    # The present case's own. All that runs on it ends with the case.
    machine: Machine

    def __init__(self, peer: Path | None, seconds: float, out: Path) -> None:
        self.out = out
        self._began = now()
        self._peer = peer and peer.resolve()
        self.window = whole_periods(seconds)
        self.sides: list[Side] = ["bare", "gpuslice", "peer"] if peer else ["bare", "gpuslice"]
        self._cleanup = ExitStack()
        self._torch: dict[Side, Session] = {}
        # It outlasts the cases. Its open NVML keeps the driver from shutting the card down between tenants.
        self._lasting = self._cleanup.enter_context(self.new_machine())
        self._card = self._lasting.first_in_cuda
        self._observer = self._lasting.outside()
        self.alone: dict[str, tuple[float, Load]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @staticmethod
    @contextmanager
    def new_machine(*sim_options: str) -> Iterator[Machine]:
        with (
            tempfile.TemporaryDirectory(prefix="gpuslice-bench-") as folder,
            Machine(Path(folder), *sim_options) as machine,
        ):
            yield machine

    @contextmanager
    def for_one_case(self, case: Case) -> Iterator[None]:
        self._began = now()
        with self.new_machine(*case.sim_options) as self.machine:
            if not REAL:
                self._card, self._observer = self.machine.first_in_cuda, self.machine.outside()
            yield

    def say(self, text: str, *figures: float) -> None:
        """Progress, with the seconds since the case began."""
        listed = ":" * bool(figures) + "".join(f" {figure:.{0 if figure >= 100 else 2}f}" for figure in figures)
        print(f"  {(now() - self._began) / SECOND:5.1f} s  {text}{listed}", flush=True)

    def describe(self) -> str:
        cores = f"{os.cpu_count()} cores"
        if not REAL:
            return f"the simulated driver, which says nothing about a card; {cores}"
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id", self._card.uuid]
        try:
            card = self._lasting.call(query).stdout.strip().replace(", ", ", driver ")
        except (OSError, AssertionError):
            card = self._card.uuid
        return f"{card}, {cores}"

    def tenant(self, side: Side, *command: object, **request: object) -> Session:
        """The same program and environment on each side. Only a slice's is in a container."""
        return self._start(self.machine, side, command or [WORKLOAD], {"memory": "4Gi"} | request)

    def _start(self, machine: Machine, side: Side, command: Sequence[object], request: dict[str, object]) -> Session:
        if side == "gpuslice":
            return machine.run(*command, env={}, name="", devices=self._card.uuid, **request)
        env = dict(machine.driver_env)
        if side == "peer":
            env |= {
                "LD_PRELOAD": str(self._peer),
                # Where it looks for its own hooks.
                "CUDA_REDIRECT": str(self._peer),
                # Processes that share this file are one tenant.
                "CUDA_DEVICE_MEMORY_SHARED_CACHE": str(machine.folder / f"{unique_name()}.cache"),
                "CUDA_DEVICE_MEMORY_LIMIT": str(request["memory"]).replace("Gi", "g"),
                "CUDA_DEVICE_SM_LIMIT": str(request.get("compute", 0)),
                "GPU_CORE_UTILIZATION_POLICY": "force",
            }
        return machine.start(command, env)

    def on_peer(self, measure: Callable[[], T]) -> T | None:
        """The peer's figure, if there is a peer. Its failure does not cost the case its other figures."""
        if not self._peer:
            return None
        try:
            return measure()
        except Exception as error:  # noqa: BLE001
            print(f"  the peer failed: {error}", flush=True)
            return None

    def start_torch(self) -> None:
        if self._torch or not REAL or frameworks.missing("torch"):
            return
        for side in self.sides:
            request: dict[str, object] = {"memory": "20Gi", "compute": 25} if side == "peer" else {"memory": "20Gi"}
            self._torch[side] = self._start(self._lasting, side, frameworks.tenant("torch"), request)
            self._torch[side].send("load")

    def torch(self, side: Side, job: str, package: str) -> Session:
        """A PyTorch tenant that lasts from case to case, ready for `job`. The peer's has a cap of 25."""
        if not REAL:
            raise Skipped("PyTorch needs a real GPU")
        if missing := frameworks.missing("torch", package):
            raise Skipped(f"needs the Python packages {missing}")
        self.start_torch()
        tenant = self._torch[side]
        tenant.send("prepare", job)
        while "prepared" not in (reply := tenant.receive(timeout=60)):
            assert "fault" not in reply, reply["fault"]
        return tenant

    def drop_torch(self) -> None:
        while self._torch:
            self._torch.popitem()[1].kill()

    def set_cap(self, tenant: Session, cap: int) -> None:
        """100 lifts the cap."""
        machine = self._lasting if tenant in self._torch.values() else self.machine
        machine.gpuslice("update", tenant.id, "--compute", cap)

    def card_used(self) -> int:
        """The card's own figure, in bytes."""
        return int(self._observer.do("nvml")["cards"][self._card.index]["used"])

    def load(self, start: int, stop: int) -> Load:
        """Waits until `stop`, and gives the means of NVML's figures from `start` on."""
        sleep_until(start)
        samples: list[dict[str, int]] = []
        while not samples or now() < stop:
            samples.append(self._observer.do("nvml-busy", self._card.index))
            time.sleep(min(0.07, max(0, stop - now()) / SECOND))
        return Load(*(float(mean(sample[key] for sample in samples)) for key in ("percent", "mhz")))
