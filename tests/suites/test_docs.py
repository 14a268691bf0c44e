"""The manual's links lead somewhere, and the messages that it quotes are the product's."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING", "SECURITY")]
PAGES += ROOT.glob("docs/**/*.md")

pytestmark = pytest.mark.skipif(not (ROOT / "Cargo.toml").exists(), reason="needs the whole checkout")


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    targets = (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def sources():
    """Without what builds and tools leave, whose caches may hold older text."""
    folders = (folder for folder in ROOT.glob("[!.]*/") if folder.name not in ("target", "docs"))
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return [file for file in files if not {"target", "__pycache__"} & set(file.relative_to(ROOT).parts)]


def product_text():
    """The product's code without its tests and comments, and the chart's templates."""
    rust = (file for file in ROOT.glob("*/src/**/*.rs") if file.stem not in ("tests", "testing"))
    code = "".join(file.read_text().partition("#[cfg(test)]\nmod tests {")[0] for file in rust)
    code = re.sub(r"^ *//.*|\\\n *", "", code, flags=re.MULTILINE)
    # An error is printed as `cause; cure`.
    code = re.sub(r'"[^"\n]*\s*\.with_cure\(\s*(?:format!\(\s*)?"', "; ", code)
    return code + "".join(file.read_text() for file in ROOT.glob("configs/helm/gpuslice/templates/*"))


def test_each_link_and_anchor_resolves():
    every = [(page, file, anchor) for page in PAGES for file, anchor in links(page)]
    broken = [
        f"{page.relative_to(ROOT)}: {file.name}#{anchor}"
        for page, file, anchor in every
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert every and broken == []


def test_the_readme_links_to_each_page():
    assert set(PAGES) - {file for file, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


def test_each_page_that_the_code_names_exists():
    named = {path for file in sources() for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(errors="ignore"))}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


def test_each_source_file_that_a_page_names_exists():
    named = {path for page in PAGES for path in re.findall(r"`([\w-]+/[\w/-]+\.(?:rs|py|sh))`", prose(page))}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


def test_each_message_in_troubleshooting_stands_in_the_source():
    """An entry starts with the words of its messages, up to the colon. In them, `…` stands for a value."""
    entries = re.findall(r"^- ((?:`[^`]+`,\s+)*`[^`]+`):", prose(ROOT / "docs/troubleshooting.md"), re.MULTILINE)
    assert len(entries) == prose(ROOT / "docs/troubleshooting.md").count("\n- `")
    text = product_text()
    quoted = [words for entry in entries for words in re.findall(r"`([^`]+)`", entry)]
    assert [words for words in quoted if not re.search(".*".join(map(re.escape, words.split("…"))), text)] == []
