"""The manual's pages, read as a git host reads them."""

from pathlib import Path
from typing import NamedTuple

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [
    *(ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
    *sorted((ROOT / "docs").glob("*.md")),
]


class Block(NamedTuple):
    kind: str  # the word after the fence; empty if there is none, or the block is only indented
    code: str
    line: int
    output: str | None  # of a Python block: the `text` block that follows it at once


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def inline_tokens(page):
    return [child for token in tokens(page) for child in token.children or ()]


def blocks(page, kind=None):
    found, previous = [], None
    for token in tokens(page):
        if token.info == "text" and previous and previous.info == "python":
            found[-1] = found[-1]._replace(output=token.content)
        elif token.type in ("fence", "code_block"):
            found.append(Block(token.info, token.content, token.map[0] + 1, None))
        previous = token
    return [block for block in found if kind in (None, block.kind)]


def each_page(kind=None):
    """Runs a test for every page, or for those with a block of that kind."""
    pages = [page for page in PAGES if kind is None or blocks(page, kind)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)
