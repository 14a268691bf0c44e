"""A pytest plugin that saves each outcome as it comes, so that a run which is cut short still leaves its figures."""

import json
from pathlib import Path
from typing import Any

import pytest


class Results:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._saved: dict[str, Any] = json.loads(file.read_text()) if file.exists() else {"version": 1, "tests": {}}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        name = report.nodeid + (" (teardown)" if report.when == "teardown" else "")
        self._saved["tests"][name] = {
            "outcome": report.outcome,
            "seconds": round(report.duration, 2),
            "figures": dict(report.user_properties),
            "detail": report.longreprtext[-6000:],
        }
        self._file.write_text(json.dumps(self._saved, indent=1))
