"""QEMU, and a shell in the guest over a serial line. The guest has no network."""

import json
import socket
import subprocess
from pathlib import Path
from typing import Any, Self

from harness.common import TIMEOUT
from harness.guest import disk

_KERNEL_OPTIONS = "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet"
# These only save the emulator work.
_SAVINGS = "mitigations=off cryptomgr.notests init_on_alloc=0 audit=0"
# The guest's clock counts its instructions, so it stands still while a loaded host does not run it. No timeout of
# systemd's, an engine's or gpuslice's can then pass because the host is slow.
_CLOCK = "shift=0"
# In the host's seconds. `serial-shell` ends a command after a minute of the guest's.
_LONGEST_SILENCE = 4 * TIMEOUT


class Guest:
    """It has booted by the time it is made."""

    def __init__(self, folder: Path) -> None:
        kernel, self._disk = disk.make(folder)
        self._console = folder / "console"
        self._unread = b""
        self._line, theirs = socket.socketpair()
        self._line.settimeout(_LONGEST_SILENCE)
        options = [
            *("-nodefaults", "-display", "none", "-nic", "none", "-m", "2G"),
            *("-machine", "q35", "-accel", "tcg", "-icount", _CLOCK),
            *("-kernel", str(kernel), "-append", f"{_KERNEL_OPTIONS} {_SAVINGS}"),
            *("-drive", f"id=disk,if=none,format=raw,cache=unsafe,file={self._disk}"),
            *("-device", "nvme,drive=disk,serial=disk", "-serial", f"file:{self._console}"),
            *("-chardev", f"socket,id=shell,fd={theirs.fileno()}", "-serial", "chardev:shell"),
        ]
        with theirs:
            # It ends with this process, even if that is killed.
            command = ["setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", *options]
            self._qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        try:
            self._await_boot()
        except BaseException:
            self.end()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        self._qemu.kill()
        self._qemu.wait()
        self._disk.unlink(missing_ok=True)
        self._line.close()

    def attempt(self, script: str) -> subprocess.CompletedProcess[str]:
        """Runs a script of bash's as root, up to its first failure. The output lacks its last newline."""
        self._line.sendall(script.encode() + b"\0")
        return subprocess.CompletedProcess(script, int(self._read()), self._read(), self._read())

    def sh(self, script: str) -> str:
        """The stdout of a script that must succeed."""
        result = self.attempt(script)
        assert result.returncode == 0, f"`{script}` ended with {result.returncode}:\n{result.stdout}\n{result.stderr}"
        return result.stdout

    def json(self, script: str) -> Any:
        return json.loads(self.sh(script))

    def unit(self, name: str = "gpuslice") -> dict[str, str]:
        """Some of what systemd knows of a unit."""
        shown = self.sh(f"systemctl show --property=LoadState,ActiveState,UnitFileState,MainPID,NRestarts {name}")
        return dict(line.split("=", 1) for line in shown.splitlines())

    def reboot(self) -> None:
        # The shell may be ended before it has answered.
        self._line.sendall(b"systemctl reboot\0")
        self._await_boot()

    def _await_boot(self) -> None:
        while not self._read().endswith("ready"):
            pass
        self.sh("systemctl is-system-running --wait || { systemctl --failed; journalctl -b -n 60; false; }")

    def _read(self) -> str:
        try:
            while b"\0" not in self._unread:
                if not (more := self._line.recv(1 << 16)):
                    raise ConnectionError("QEMU has ended")
                self._unread += more
        except OSError as error:
            # A late answer would be taken for the next command's.
            self.end()
            console = self._console.read_text(errors="replace")[-4000:]
            raise ConnectionError(f"the guest does not answer: {error}; its console:\n{console}") from None
        field, _, self._unread = self._unread.partition(b"\0")
        return field.decode(errors="replace")
