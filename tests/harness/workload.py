"""Talking to a workload: a command goes in as a line of words, and a line of JSON comes back."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

from harness.common import TIMEOUT, descendants, namespace_pids

Reply = dict[str, Any]


class Workload(ABC):
    """One process that takes commands. `tests/workload/src/main.rs` lists them."""

    @abstractmethod
    def send(self, *words: object) -> None:
        """Starts a command and does not wait for it."""

    @abstractmethod
    def receive(self, timeout: float = TIMEOUT) -> Reply:
        """The answer to the oldest command that is still open."""

    def attempt(self, *words: object) -> Reply:
        """Runs a command that the driver may refuse: the code is under `error`."""
        self.send(*words)
        reply = self.receive()
        assert "fault" not in reply, f"{words}: {reply['fault']}"
        return reply

    def do(self, *words: object) -> Reply:
        """Runs a command that must succeed."""
        reply = self.attempt(*words)
        assert reply["error"] == 0, f"{words}: {reply}"
        return reply

    def with_context(self, ordinal: int = 0) -> Self:
        self.do("context", ordinal)
        return self

    def take(self, size: int, route: str = "alloc") -> int:
        """Allocates, and returns the block's number."""
        return int(self.do("take", route, size)["block"])

    def can_take(self, size: int, route: str = "alloc") -> bool:
        """Allocates if there is room. Any refusal but out-of-memory fails the test."""
        reply = self.attempt("take", route, size)
        assert reply["error"] in (0, 2), reply
        return bool(reply["error"] == 0)

    def busy(self) -> Self:
        """Queues more 40 ms kernels than any test waits for."""
        self.do("launch", 40_000_000, 5000)
        return self

    def spawn(self, *wrapper: object) -> "Child":
        """Another workload in the same container, behind a wrapper such as `env -i` if one is given."""
        return Child(self, self.do("spawn", *wrapper))

    def fork(self) -> "Child":
        return Child(self, self.do("fork"))


class Child(Workload):
    """A workload's child, reached through its parent."""

    def __init__(self, parent: Workload, started: Reply) -> None:
        self._parent = parent
        self._number = started["child"]
        self.pid: int = started["pid"]

    def send(self, *words: object) -> None:
        self._parent.do("send", self._number, *words)

    def receive(self, timeout: float = TIMEOUT) -> Reply:
        self._parent.send("receive", self._number)
        relayed = self._parent.receive(timeout)
        reply: Reply = relayed.get("reply", relayed)
        return reply

    def signal(self, number: int) -> None:
        self._parent.do("signal", self._number, int(number))

    def end(self) -> Reply:
        """Lets it exit, and waits until it has."""
        return self._parent.do("wait", self._number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.end()


class Session(Workload):
    """A command started from the host, with a workload at the far end of its stdin and stdout."""

    def __init__(self, command: Sequence[object], env: Mapping[str, str], name: str = "") -> None:
        self.id = name
        self._stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lasts as long as the session)
        self._unread = b""
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            bufsize=0,
        )

    @property
    def stderr(self) -> str:
        descriptor = self._stderr.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def send(self, *words: object) -> None:
        assert self.process.stdin
        # If it has ended, `receive` says how.
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{' '.join(map(str, words))}\n".encode())

    def receive(self, timeout: float = TIMEOUT) -> Reply:
        assert self.process.stdout
        deadline = time.monotonic() + timeout
        poll = select.poll()
        poll.register(self.process.stdout, select.POLLIN)
        while b"\n" not in self._unread:
            if not poll.poll(max(0, deadline - time.monotonic()) * 1000):
                raise TimeoutError(f"no answer in {timeout:.0f} s; its stderr:\n{self.stderr[-3000:]}")
            if not (more := self.process.stdout.read(1 << 16)):
                raise EOFError(f"it ended with status {self.process.wait(TIMEOUT)}; its stderr:\n{self.stderr[-3000:]}")
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            reply: Reply = json.loads(line)
        except ValueError:
            raise ValueError(f"it printed {line!r}, which is not an answer") from None
        return reply

    def has_answered(self, within: float = 0) -> bool:
        assert self.process.stdout
        return b"\n" in self._unread or bool(select.select([self.process.stdout], [], [], within)[0])

    def host_pid(self, container_pid: int = 1) -> int:
        """Found in the kernel's own tables, with no help from gpuslice."""
        (pid,) = (pid for pid in descendants(self.process.pid) if namespace_pids(pid)[1:] == [container_pid])
        return pid

    def end(self, timeout: float = TIMEOUT) -> int:
        """Lets it exit, and returns its status."""
        assert self.process.stdin
        self.process.stdin.close()
        return self.process.wait(timeout)

    def kill(self) -> None:
        """Ends it in any state. The container goes first, so that the runtime lives to clean up after it."""
        if self.process.poll() is None:
            below = descendants(self.process.pid)
            if inside := [pid for pid in below if len(namespace_pids(pid)) > 1]:
                _kill(inside)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.end(timeout=20 if inside else 2)
            if self.process.poll() is None:
                _kill([*descendants(self.process.pid), self.process.pid])
                self.process.wait(TIMEOUT)
        for pipe in (self.process.stdin, self.process.stdout):
            assert pipe
            pipe.close()


def _kill(pids: Sequence[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
