"""Reads a Rust crate's source far enough to tell which module names which.

It follows paths and `use`, through re-exports to the module that defines a name. It knows no types, so it does not see
a call of a method whose `impl` lies in another module than its type. Code under `#[cfg(test)]` is left out.
"""

import graphlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

RustPath = tuple[str, ...]

_COMMENT = r"//[^\n]*|/\*.*?\*/"
_LITERAL = r"""[bc]?r(#*)".*?"\1|[bc]?"(?:\\.|[^"\\])*"|b?'(?:\\.[^']*|[^'\\])'"""
_TOKEN = re.compile(rf"{_COMMENT}|{_LITERAL}|(#\[cfg\(test\)\]|\w+|::|\S)", re.DOTALL)


@dataclass
class Module:
    # What each `use` binds, by name.
    imports: dict[str, RustPath] = field(default_factory=dict)
    # Each path in its code, as written, and each that it imports for itself. A method is `(".", name)`.
    paths: set[RustPath] = field(default_factory=set)


class Crate:
    def __init__(self, src: Path) -> None:
        self.modules: dict[RustPath, Module] = {}
        self._read(("crate",), _tokens(src / "lib.rs" if (src / "lib.rs").exists() else src / "main.rs"), src)

    def cycles(self) -> list[str]:
        """One cycle, if there is any, among the children of each module and that module's own code.

        Each arrow is given with a use that makes it.
        """
        levels: dict[RustPath, dict[RustPath, dict[RustPath, str]]] = defaultdict(lambda: defaultdict(dict))
        for user, module in self.modules.items():
            for path in sorted(module.paths):
                if (used := self._home(user, path)) and used != user:
                    depth = next(n for n in range(len(user), 0, -1) if user[:n] == used[:n])
                    why = f"{'::'.join(user)} uses {'::'.join(path)} of {'::'.join(used)}"
                    levels[user[:depth]][user[: depth + 1]].setdefault(used[: depth + 1], why)
        found = []
        for arrows in levels.values():
            try:
                graphlib.TopologicalSorter(arrows).prepare()
            except graphlib.CycleError as error:
                cycle = error.args[1][::-1]
                found.append("; ".join(arrows[a][b] for a, b in itertools.pairwise(cycle)))
        return found

    def names(self) -> Iterator[tuple[str, str]]:
        """Each module with each path that it names, its own imports spelled out."""
        for name, module in self.modules.items():
            for path in module.paths | set(module.imports.values()):
                yield "::".join(name), "::".join(module.imports.get(path[0], path[:1]) + path[1:])

    def _home(self, start: RustPath, path: RustPath, followed: int = 0) -> RustPath | None:
        """The module that defines what `path` names in `start`; `None` if that is in another crate."""
        here = start
        for index, part in enumerate(path):
            imported = self.modules[here].imports.get(part)
            if part in ("crate", "super", "self"):
                here = {"crate": here[:1], "super": here[:-1], "self": here}[part]
            elif (*here, part) in self.modules and len(path) > 1:
                here = (*here, part)
            elif imported:
                # `use glob::glob` leads back to itself.
                return self._home(here, imported + path[index + 1 :], followed + 1) if followed < 10 else None
            else:
                return here if index else None
        return here

    def _read(self, name: RustPath, tokens: list[str], folder: Path) -> None:
        module = self.modules[name] = Module()
        at = 0
        while at < len(tokens):
            token, end = tokens[at], at + 1
            if token == "#[cfg(test)]":
                end = _end_of_item(tokens, at)
            elif token == "pub" and tokens[end] == "(":
                end = tokens.index(")", at) + 1
            elif token == "mod":
                child, end = tokens[at + 1], _end_of_item(tokens, at)
                file = folder / f"{child}.rs" if (folder / f"{child}.rs").exists() else folder / child / "mod.rs"
                body = _tokens(file) if tokens[at + 2] == ";" else tokens[at + 3 : end - 1]
                self._read((*name, child), body, folder / child)
            elif token == "use" and tokens[at + 1] != "<":
                end = tokens.index(";", at)
                is_exported = at > 0 and tokens[at - 1] in ("pub", ")")
                for alias, path in _imports(tokens[at + 1 : end + 1]):
                    if alias == "*" or not is_exported:
                        module.paths.add(("self", *path) if alias == "*" else path)
                    if alias not in ("*", "_"):
                        module.imports[alias] = path
            elif token.isidentifier():
                while tokens[end : end + 1] == ["::"] and tokens[end + 1].isidentifier():
                    end += 2
                path = tuple(tokens[at:end:2])
                is_method = at > 1 and tokens[at - 1] == "." != tokens[at - 2]
                module.paths.add((".", *path) if is_method else path)
            at = end


def _tokens(file: Path) -> list[str]:
    return [match[2] for match in _TOKEN.finditer(file.read_text()) if match[2]]


def _end_of_item(tokens: list[str], start: int) -> int:
    depth = 0
    for at in range(start, len(tokens)):
        depth += (tokens[at] in "([{") - (tokens[at] in ")]}")
        if depth < 0 or depth == 0 and tokens[at] in ";}":
            return at + (depth == 0)
    return len(tokens)


def _imports(tokens: list[str]) -> Iterator[tuple[str, RustPath]]:
    """The name and the path of each import in a tree such as `a::{self, b::{c as d, *}};`."""
    prefixes: list[list[str]] = [[]]
    words: list[str] = []
    for token in tokens:
        if token == "{":
            prefixes.append(prefixes[-1] + words)
            words = []
        elif token in ",};":
            if words:
                own = words[:-2] if "as" in words else words
                path = prefixes[-1] + (own[:-1] if own[-1] in ("self", "*") else own)
                yield path[-1] if words[-1] == "self" else words[-1], tuple(path)
            words = []
            if token == "}":
                prefixes.pop()
        elif token != "::":
            words.append(token)
