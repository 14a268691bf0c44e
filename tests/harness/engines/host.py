"""Private mount, network and PID namespaces, in which daemons can neither see nor change the machine's own."""

import contextlib
import json
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from harness.common import BIN, TIMEOUT, descendants, eventually, unique_name
from harness.machine import Machine

# Engines write to these whatever their flags say, so each gets a layer that ends with the namespace.
_SET_UP = """
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/dev
mount -t tmpfs -o mode=755 tmpfs /run/dev
mkdir -m 1777 /run/dev/shm /run/dev/pts
cd /dev
for node in null zero full random urandom tty ptmx kmsg fd stdin stdout stderr nvidia*; do
    [ ! -e $node ] || cp -a $node /run/dev
done
cd /
mount --bind /dev/pts /run/dev/pts
mount --no-mtab --move /run/dev /dev
for folder in /etc /opt /var/lib "$@"; do
    mkdir -p /run/layers$folder/upper /run/layers$folder/work
    mount -t overlay overlay -o lowerdir=$folder,upperdir=/run/layers$folder/upper,workdir=/run/layers$folder/work $folder
done
mount --make-rshared /
ip link set lo up
echo ready
# As PID 1 this reaps orphans, and when its input closes every process in the namespace ends with it.
exec env --ignore-signal=CHLD cat
"""


class Host:
    """A machine's engines run here. So do its `gpuslice` commands, which must see the same mounts and PIDs."""

    def __init__(self, machine: Machine, private: Sequence[str] = ()) -> None:
        """What is written to the folders in `private` ends with the namespaces."""
        self.machine = machine
        self.folder = machine.folder
        self.cgroup = f"/{unique_name()}"
        self._daemons: list[subprocess.Popen[bytes]] = []
        unshare = ["unshare", "--mount", "--net", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-ec", _SET_UP, "sh", *private], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout and self._holder.stdout.readline() == b"ready\n", "no private namespaces"
        self.pid = descendants(self._holder.pid)[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A paused container would outlast SIGKILL.
        for state in Path(f"/sys/fs/cgroup/freezer{self.cgroup}").rglob("freezer.state"):
            with contextlib.suppress(OSError):
                state.write_text("THAWED")
        self._holder.communicate(timeout=TIMEOUT)
        for daemon in self._daemons:
            daemon.wait(TIMEOUT)
        for top in [*Path("/sys/fs/cgroup").glob(f"*{self.cgroup}"), Path(f"/sys/fs/cgroup{self.cgroup}")]:
            for group in [*sorted(top.glob("**/"), reverse=True), top]:
                with contextlib.suppress(OSError):
                    group.rmdir()

    def enter(self, command: Sequence[object], env: Mapping[str, str] = {}) -> list[str]:
        """`command` as it is run inside. It does not get `GPUSLICE_CONFIG`, as no real daemon would."""
        variables = [f"{name}={value}" for name, value in {"HOME": self.folder, **env}.items()]
        nsenter = ["nsenter", f"--target={self.pid}", "--mount", "--net", "--pid", "--uts"]
        return [*nsenter, "env", "--unset=GPUSLICE_CONFIG", *variables, *map(str, command)]

    def call(
        self, command: Sequence[object], env: Mapping[str, str] = {}, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        return self.machine.call(self.enter(command, env), check=check)

    def path(self, path: str | Path) -> Path:
        """Where the test's own process finds a file of the inside."""
        return Path(f"/proc/{self.pid}/root{path}")

    def daemon(
        self, command: Sequence[object], log: Path, ready: Callable[[], object], env: Mapping[str, str] = {}
    ) -> int:
        """Starts a daemon, waits until it is ready, and returns its PID."""
        with log.open("ab") as output:
            process = subprocess.Popen(
                self.enter(command, env), env=self.machine.env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self._daemons.append(process)

        def is_up() -> object:
            assert process.poll() is None, f"{command[0]} ended:\n{log.read_text()[-3000:]}"
            return ready()

        eventually(is_up, f"{command[0]} is ready (see {log})")
        return descendants(process.pid)[0]

    def gpuslice(self, *args: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.call([BIN / "gpuslice", *args], {"GPUSLICE_CONFIG": str(self.machine.config)}, check)

    def json(self, *args: object) -> Any:
        return json.loads(self.gpuslice(*args, "--json").stdout)

    def reserved(self) -> int:
        return sum(gpu["memory_reserved_bytes"] for gpu in self.json("gpus"))
