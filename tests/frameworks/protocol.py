"""The workload's way of talking, for tenants that use a framework: a command a line, and a line of JSON for each."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from rounds import Round, Rounds

Reply = dict[str, Any]
OUT_OF_MEMORY = 2


class Tenant:
    """A command is a method, called with the command's words. Those here are the same in every framework."""

    def __init__(self) -> None:
        self.blocks: list[object] = []

    def allocate(self, size: int) -> object:
        raise NotImplementedError

    def is_out_of_memory(self, error: Exception) -> bool:
        raise NotImplementedError

    def new_round(self, kind: str) -> Round:
        raise NotImplementedError

    def fill(self, _route: str, size: str, most: str) -> Reply:
        before = len(self.blocks)
        try:
            for _ in range(int(most)):
                self.blocks.append(self.allocate(int(size)))
        except Exception as error:
            if not self.is_out_of_memory(error):
                raise
            return {"error": OUT_OF_MEMORY, "blocks": len(self.blocks) - before, "message": str(error)[:300]}
        return {"blocks": len(self.blocks) - before}

    def take(self, route: str, size: str) -> Reply:
        return self.fill(route, size, "1") | {"block": len(self.blocks)}

    def free_all(self) -> Reply:
        self.blocks.clear()
        return {}

    def prepare_rounds(self, kind: str) -> Reply:
        self._round = self.new_round(kind)
        first, second = self._round(), self._round()
        assert first == second, "two rounds differ"
        return {"checksum": first}

    def start_rounds(self, checksum: str) -> Reply:
        self._rounds = Rounds(self._round, int(checksum))
        return {}

    def await_round(self) -> Reply:
        self._rounds.await_one()
        return {}

    def stop_rounds(self) -> Reply:
        return self._rounds.stop()


def serve(tenant: Tenant) -> None:
    # Frameworks print what they like, so stdout becomes stderr and the answers keep the pipe to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        name, *words = line.split()
        try:
            command: Callable[..., Reply] = getattr(tenant, name.replace("-", "_"))
            reply = {"error": 0} | command(*words)
        except Exception:  # noqa: BLE001 (whoever asked shows it)
            reply = {"fault": traceback.format_exc()}
        print(json.dumps(reply), file=answers)
