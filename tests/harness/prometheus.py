"""A real Prometheus of a test's own, on loopback."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from harness.common import eventually
from harness.daemon import free_address, get
from harness.engines import tools
from harness.machine import Machine


def program(name: str) -> Path:
    """`prometheus` or `promtool`."""
    return tools.debian("prometheus") / "usr/bin" / name


class Prometheus:
    def __init__(self, machine: Machine, targets: Sequence[str], rules: Path) -> None:
        self._address = free_address()
        config = machine.folder / "prometheus.yml"
        settings = {
            "global": {"scrape_interval": "2s", "scrape_timeout": "2s", "evaluation_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "gpuslice", "static_configs": [{"targets": targets}]}],
        }
        config.write_text(json.dumps(settings))
        flags = {
            "config.file": config,
            "storage.tsdb.path": machine.folder / "tsdb",
            "web.listen-address": self._address,
        }
        self._session = machine.start([program("prometheus"), *(f"--{key}={value}" for key, value in flags.items())])
        machine.cleanup.callback(self._session.process.kill)
        eventually(self._is_ready, "Prometheus is ready")

    def _is_ready(self) -> bool:
        assert self._session.process.poll() is None, self._session.stderr
        return get(self._address, "/-/ready")[0] == 200

    def api(self, route: str, **parameters: str) -> Any:
        status, body = get(self._address, f"/api/v1/{route}?{urlencode(parameters)}")
        assert status == 200, f"{parameters}: {body}"
        return json.loads(body)["data"]

    def query(self, expression: str) -> list[Any]:
        return list(self.api("query", query=expression)["result"])
