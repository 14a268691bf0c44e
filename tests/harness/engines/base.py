"""What a test can ask of any engine."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.common import unique_name
from harness.engines import images
from harness.engines.host import Host
from harness.engines.images import Image

Result = subprocess.CompletedProcess[str]

# A PID 1 that waits, and ends when it is asked to.
IDLE = ("sh", "-c", "trap 'exit 0' TERM; sleep 1000000 & wait")


@dataclass
class Container:
    env: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    image: Image = field(default_factory=images.standard)
    read_only: bool = False
    # More flags for the engine's own `run`.
    flags: Sequence[object] = ()
    name: str = field(default_factory=unique_name)


class Engine(ABC):
    """An engine that `gpuslice install` has set up. Its containers go through gpuslice."""

    def __init__(self, host: Host, folder: Path) -> None:
        self.host = host
        self.folder = folder
        self._loaded: set[str] = set()
        folder.mkdir(exist_ok=True)

    def load(self, image: Image) -> str:
        if image.name not in self._loaded:
            self.import_archive(image.write(self.folder))
            self._loaded.add(image.name)
        return image.reference

    @abstractmethod
    def import_archive(self, archive: Path) -> None: ...

    @abstractmethod
    def run(self, container: Container, *command: str, check: bool = True) -> Result:
        """Runs a container to its end, and removes it."""

    @abstractmethod
    def start(self, container: Container) -> None:
        """Starts a container that idles."""

    @abstractmethod
    def exec(self, container: Container, *command: str) -> Result: ...

    @abstractmethod
    def stop(self, container: Container) -> None: ...

    @abstractmethod
    def restart(self, container: Container) -> None: ...

    @abstractmethod
    def kill(self, container: Container) -> None: ...

    @abstractmethod
    def pause(self, container: Container) -> None: ...

    @abstractmethod
    def resume(self, container: Container) -> None: ...

    @abstractmethod
    def remove(self, container: Container) -> None:
        """Removes a container in any state."""


def repeat(flag: str, values: Mapping[str, str]) -> list[str]:
    return [f"{flag}={key}={value}" for key, value in values.items()]
