"""Arrows run one way: between the product's crates, and between the modules of each."""

import re
import tomllib
from pathlib import Path

import pytest

from harness.modules import Crate

CHECKOUT = Path(__file__).parents[2]

# A crate may use these, and whatever these may use.
MAY_USE = {
    "region": [],
    "lib-inject": ["region"],
    "model": ["region"],
    "host": ["model"],
    "bundle": ["model"],
    "hook": ["lib-inject", "host", "bundle"],
    "shim": ["lib-inject", "host", "bundle"],
    "daemon": ["host"],
    "engines": ["host"],
    "cli": ["hook", "shim", "daemon", "engines"],
    "agent": ["host"],
}

IMPURE = re.compile(
    r"""
    std::(fs|io|net|os|process|env|thread)\b
    | (libc|nix|rustix|procfs|tempfile|glob|libloading|nvml_wrapper)::
    | .*\b(Instant|SystemTime)::now$
    | \.::(elapsed|exists|try_exists|is_file|is_dir|is_symlink|canonicalize|read_dir|read_link|symlink_metadata)$
    | e?print(ln)?$
    """,
    re.VERBOSE,
)


def manifest(folder):
    return tomllib.loads((CHECKOUT / folder / "Cargo.toml").read_text())


def allowed(folder):
    return {each for used in MAY_USE[folder] for each in {used} | allowed(used)}


def impurities(crate):
    return sorted(f"{module} names {path}" for module, path in crate.names() if IMPURE.match(path))


def crate_of(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return Crate(folder)


def test_each_product_crate_has_its_place():
    members = manifest(".")["workspace"]["members"]
    assert {member for member in members if not member.startswith("tests/")} == set(MAY_USE)


@pytest.mark.parametrize("folder", MAY_USE)
def test_a_crate_uses_only_those_below_it(folder):
    shared, own = manifest(".")["workspace"]["dependencies"], manifest(folder)
    tables = [own, *own.get("target", {}).values()]
    wanted = [each for table in tables for kind in ("", "build-") for each in table.get(f"{kind}dependencies", {})]
    ours = [name for name in wanted if name.startswith("gpuslice")]
    assert {shared[name]["path"] for name in ours} <= allowed(folder)


@pytest.mark.parametrize("folder", MAY_USE)
def test_modules_form_no_cycle(folder):
    cycles = Crate(CHECKOUT / folder / "src").cycles()
    assert not cycles, "\n".join(["move what both sides need into a module of its own:", *cycles])


def test_the_model_touches_no_file_process_environment_or_clock():
    assert impurities(Crate(CHECKOUT / "model/src")) == []


@pytest.mark.parametrize(
    ("b", "is_cycle"),
    [
        ("use crate::a::A;", True),
        ("use super::{a::{self as other}, c};", True),
        ("use crate::A;", True),
        ("use crate::a::*;", True),
        ("fn f() { crate::a::g() }", True),
        ("mod inner { use super::super::a::A; }", True),
        ("use crate::c::C; pub(in crate::a) struct B;", False),
        ('// use crate::a::A;\nconst S: (char, &str) = (\'"\', r#"" crate::a::A"#);', False),
        ("#[cfg(test)]\nmod tests { use crate::a::A; }", False),
        ("#[cfg(test)]\nmod tests;\nuse crate::a::A;", True),
    ],
)
def test_a_cycle_is_found_however_it_is_written(tmp_path, b, is_cycle):
    files = {"lib.rs": "mod a; mod b; mod c; pub use a::A;", "a.rs": "use crate::b::B;", "b.rs": b, "c.rs": ""}
    assert len(crate_of(tmp_path, files).cycles()) == is_cycle


@pytest.mark.parametrize(
    ("parent", "is_cycle"),
    [("pub use b::B;", False), ("pub use b::B; fn f(_: B) {}", True), ("fn f() { b::g() }", True)],
)
def test_a_parent_and_its_child_can_form_a_cycle(tmp_path, parent, is_cycle):
    files = {"lib.rs": "mod a;", "a/mod.rs": f"mod b; struct A; {parent}", "a/b.rs": "use super::A;"}
    assert len(crate_of(tmp_path, files).cycles()) == is_cycle


@pytest.mark.parametrize(
    ("code", "is_pure"),
    [
        ("use std::{fmt, fs::File};", False),
        ("fn f() { std::env::var(NAME); }", False),
        ("use std::time::Instant as Clock; fn f() { Clock::now(); }", False),
        ("fn f(path: &Path) -> bool { path.exists() }", False),
        ("use std::{path::Path, time::Duration}; fn f(now: u64, env: &str) {}", True),
    ],
)
def test_an_impurity_is_found_however_it_is_written(tmp_path, code, is_pure):
    assert (impurities(crate_of(tmp_path, {"lib.rs": code})) == []) == is_pure
