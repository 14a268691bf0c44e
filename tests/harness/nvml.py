"""Makes the simulated NVML hang, fail or mismatch on cue, and counts its starts. Only the host's processes notice."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from harness.machine import Machine


class Nvml:
    def __init__(self, machine: Machine) -> None:
        self._folder = machine.folder / "nvml"
        self._folder.mkdir(exist_ok=True)
        (self._folder / "starts").write_bytes(b"")

    def starts(self) -> int:
        """How often NVML was started since this object was made."""
        return (self._folder / "starts").stat().st_size

    @contextmanager
    def cue(self, fault: Literal["hang", "fail", "mismatch"]) -> Iterator[None]:
        (self._folder / fault).touch()
        try:
            yield
        finally:
            (self._folder / fault).unlink()
