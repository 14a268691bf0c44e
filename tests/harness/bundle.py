"""Hand-made OCI bundles, run through `gpuslice-runtime` and runc as an engine would run them."""

import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.common import BIN, WORKLOAD
from harness.workload import Session

if TYPE_CHECKING:
    from harness.machine import Machine

# The driver's libraries link against these parts of glibc, which any image with glibc has.
_GLIBC_PARTS = ("libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1")


class Bundle:
    """The rootfs holds glibc, `/bin/workload` and no driver files. Change `spec` and `rootfs` before it is run."""

    def __init__(self, machine: "Machine", name: str, request: Mapping[str, object]) -> None:
        self._machine = machine
        self.id = name
        self.path = machine.folder / "bundles" / name
        self.rootfs = self.path / "rootfs"
        self.log = self.path / "log.json"
        self.runc_root = machine.folder / "runc"
        self.runtime: Path | str = BIN / "gpuslice-runtime"
        self.spec = _spec({f"gpuslice.dev/{key}": str(value) for key, value in request.items()})

        for folder in ("bin", "etc", "tmp"):
            (self.rootfs / folder).mkdir(parents=True)
        (self.rootfs / "tmp").chmod(0o1777)
        self.add_program(WORKLOAD, "workload")
        for library in glibc():
            self.add_file(library)
        machine.cleanup.callback(self.call, "delete", "--force", name, check=False)

    def add_file(self, source: Path, destination: Path | str = "") -> None:
        target = self.rootfs / Path(destination or source).relative_to("/")
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)

    def add_program(self, program: Path | str, name: str = "") -> None:
        """Copies one of the host's programs into `/bin`, with the libraries that it needs."""
        found = shutil.which(program)
        assert found, f"the host has no {program}"
        self.add_file(Path(found), f"/bin/{name or Path(program).name}")
        for library in _libraries(Path(found)):
            self.add_file(library)

    def write(self, *args: object) -> None:
        """Writes `config.json`, with `args` as the container's command if any are given."""
        if args:
            self.spec["process"]["args"] = [str(arg) for arg in args]
        (self.path / "config.json").write_text(json.dumps(self.spec))

    def command(self, *args: object) -> list[object]:
        return [self.runtime, "--root", self.runc_root, "--log", self.log, "--log-format", "json", *args]

    def call(self, *args: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs one verb of the runtime to its end."""
        return self._machine.call(self.command(*args), check=check)

    def run(self, *args: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs the container to its end."""
        self.write(*args)
        return self.call("run", "--bundle", self.path, self.id, check=check)

    def launch(self, *args: object) -> Session:
        """Starts the container, and does not wait until it is up."""
        self.write(*args)
        return self._machine.start(self.command("run", "--bundle", self.path, self.id), name=self.id)

    def start(self) -> Session:
        """Starts the container, with the workload as its PID 1, and waits until it is up."""
        session = self.launch()
        session.do("status")
        return session

    def exec(self, *options: object) -> Session:
        """Starts another workload in the running container, with options of `runc exec`."""
        return self._machine.start(self.command("exec", *options, self.id, "/bin/workload"), name=self.id)


def glibc() -> list[Path]:
    """The host's libraries that the workload and the driver's libraries need."""
    libc = next(library for library in _libraries(WORKLOAD) if library.name == "libc.so.6")
    return [*_libraries(WORKLOAD), *map(libc.with_name, _GLIBC_PARTS)]


@cache
def _libraries(program: Path) -> list[Path]:
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=False).stdout
    return [Path(path) for path in re.findall(r"(/\S+) \(0x", listing)]


def _spec(annotations: dict[str, str]) -> dict[str, Any]:
    capabilities = ["CAP_KILL", "CAP_SETGID", "CAP_SETUID"]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "annotations": annotations,
        "process": {
            "args": ["/bin/workload"],
            "cwd": "/",
            "env": ["PATH=/usr/local/bin:/usr/bin:/bin"],
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755"]},
            {"destination": "/dev/shm", "type": "tmpfs", "source": "shm", "options": ["nosuid", "nodev", "mode=1777"]},
            {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["nosuid", "nodev", "ro"]},
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts", "network")],
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
        },
    }
