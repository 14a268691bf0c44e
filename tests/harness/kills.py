"""Kills a program before each system call by which it writes, with strace's fault injection."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

# `?` lets strace pass over a call that this machine lacks.
_CALLS = [
    f"?{call}"
    for group in (
        ("open", "openat", "write", "pwrite64", "ftruncate", "fchmod", "fchown", "mkdir", "mkdirat", "symlinkat"),
        ("rename", "renameat", "renameat2", "unlink", "unlinkat", "rmdir", "mount", "umount2", "move_mount", "execve"),
    )
    for call in group
]
_LINE = re.compile(r"(\d+) +(\w+)\((.*)")


@dataclass(frozen=True)
class Step:
    """The `number`th use of `call` by a thread."""

    call: str
    number: int
    seen: str


class Killer:
    """Run the program once behind `watch()`, and then, from the same state, behind `kill_at(step)` for each step."""

    def __init__(self, folder: Path, *options: object) -> None:
        if not (strace := shutil.which("strace")):
            pytest.skip("needs strace")
        self._trace = folder / "strace.out"
        # With -D the program stays the caller's child, and so gets its signals and gives its status.
        self._strace = [strace, "-D", "-qq", "-o", str(self._trace), *map(str, options)]

    def watch(self) -> list[str]:
        return [*self._strace, "-e", f"trace={','.join(_CALLS)}"]

    def kill_at(self, step: Step) -> list[str]:
        return [*self.watch(), "-e", f"inject={step.call}:signal=KILL:when={step.number}"]

    def has_killed(self) -> bool:
        return "killed by SIGKILL" in self._trace.read_text()

    def steps(self, expected: Sequence[str]) -> list[Step]:
        """The calls that changed something, up to the next program. Each of `expected` must be in one of them."""
        steps = list(self._steps())
        for text in expected:
            assert any(text in step.seen for step in steps), f"no step has {text}: {steps}"
        return steps

    def _steps(self) -> Iterator[Step]:
        counts: Counter[tuple[str, str]] = Counter()
        for line in self._trace.read_text().splitlines():
            # Only with -f does a line start with its thread.
            if not (match := _LINE.match(line if line[0].isdigit() else f"0 {line}")):
                continue
            thread, call, rest = match.groups()
            counts[thread, call] += 1
            step = Step(call, counts[thread, call], f"{call}({rest}")
            if call == "execve":
                if step.number > 1:
                    return
            elif " = -1 " not in rest and (not call.startswith("open") or "O_CREAT" in rest):
                yield step
