"""The workload's way of talking, for tenants that use a framework: a command a line, and a line of JSON for each."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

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
