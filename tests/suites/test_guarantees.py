"""`docs/reference/guarantees.md` names a test for each of its rows, and each of those exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/reference/guarantees.md"
NAMED = re.compile(r"`(\w+)::(\w+)`")

pytestmark = pytest.mark.skipif(not (ROOT / "Cargo.toml").exists(), reason="needs the whole checkout")


def rows():
    tables = re.findall(r"^\|---.*\n((?:\|.*\n)+)", PAGE.read_text(), re.MULTILINE)
    return [row for table in tables for row in table.splitlines()]


def exists(suite, name):
    in_python = (f"def test_{name}(" in file.read_text() for file in ROOT.glob(f"tests/suites/**/test_{suite}.py"))
    rust_files = [*ROOT.glob(f"*/tests/{suite}/*.rs"), *ROOT.glob(f"*/tests/{suite}.rs")]
    in_rust = (f"#[test]\nfn {name}(" in file.read_text() for file in rust_files)
    in_module = (f"#[test]\n    fn {name}(" in file.read_text() for file in ROOT.glob(f"*/src/**/{suite}.rs"))
    return any(in_python) or any(in_rust) or any(in_module)


def test_each_guarantee_names_a_test():
    assert rows() and [row for row in rows() if not NAMED.search(row)] == []


def test_each_test_that_is_named_exists():
    assert [named for row in rows() for named in NAMED.findall(row) if not exists(*named)] == []
