"""What is measured, and the file that keeps it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1


@dataclass
class Row:
    what: str
    unit: str
    gpuslice: float
    bare: float | None = None
    peer: float | None = None
    target: str = ""
    met: bool | None = None
    # Further figures, by names that read well in a table.
    more: dict[str, float] = field(default_factory=dict)
    # What the figures were made from. No table shows it.
    samples: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class Outcome:
    host: str
    outcome: str = "cut short"
    seconds: float = 0
    rows: list[Row] = field(default_factory=list)


def load(file: Path) -> dict[str, Outcome]:
    saved = json.loads(file.read_text())
    if saved.get("version") != VERSION:
        raise SystemExit(f"{file} has version {saved.get('version')}, and this benchmark reads version {VERSION}")
    cases: dict[str, dict[str, Any]] = saved["cases"]
    for case in cases.values():
        case["rows"] = [Row(**row) for row in case["rows"]]
    return {name: Outcome(**case) for name, case in cases.items()}


class Results:
    """Saved after every row, so that a run which is cut short keeps what it had."""

    def __init__(self, file: Path, host: str) -> None:
        self._file = file
        self._host = host
        self._cases = load(file) if file.exists() else {}

    def begin(self, name: str) -> list[Row]:
        self._cases[name] = Outcome(self._host)
        return self._cases[name].rows

    def end(self, name: str, outcome: str, seconds: float) -> None:
        self._cases[name].outcome, self._cases[name].seconds = outcome, round(seconds, 1)
        self.save()

    def save(self) -> None:
        cases = {name: asdict(case) for name, case in self._cases.items()}
        draft = self._file.with_suffix(".tmp")
        draft.write_text(json.dumps({"version": VERSION, "cases": cases}, indent=1))
        draft.replace(self._file)
