"""Work that repeats in a thread of its own. Every round starts from the same data, and must give the same checksum."""

import threading
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

Round = Callable[[], int]


class Rounds:
    def __init__(self, one: Round, expected: int) -> None:
        self._one, self._expected = one, expected
        self._count = self._wrong = 0
        self._going = True
        self._fault = ""
        self._ended = threading.Condition()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    def _repeat(self) -> None:
        while self._going and not self._fault:
            try:
                self._wrong += self._one() != self._expected
                self._count += 1
            except Exception:  # noqa: BLE001 (the next command shows it)
                self._fault = traceback.format_exc()
            with self._ended:
                self._ended.notify()

    def await_one(self) -> None:
        with self._ended:
            before = self._count
            self._ended.wait_for(lambda: self._count > before or self._fault)
        assert not self._fault, self._fault

    def stop(self) -> dict[str, int]:
        self._going = False
        self._thread.join()
        assert not self._fault, self._fault
        return {"rounds": self._count, "wrong": self._wrong}


def mixing(arrays: ModuleType, compiled: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> Round:
    """For a module like NumPy. It has only integers, so that the result does not follow a compiler's choice of kernels."""
    start = arrays.arange(16 << 20, dtype="uint32")

    @compiled
    def mix(state: Any) -> Any:
        return (state * 1664525 + arrays.roll(state, 4099)) ^ (state >> 13)

    def one() -> int:
        state = start
        for _ in range(16):
            state = mix(state)
        return int(state.sum())

    return one
