"""The manual leaves out no page and no public name, and its links work on a git host."""

import importlib
import inspect
import re
import tomllib
from urllib.parse import urlsplit

import pytest
from manual import PAGES, ROOT, each_page, inline_tokens, tokens

MODULES = ["", ".compat", ".distributed", ".learn", ".transformers"]


def links(page):
    found = [x.attrs.get("href") or x.attrs.get("src") for x in inline_tokens(page)]
    found += re.findall(r'<img src="(.*?)"', page.read_text("utf-8"))
    return [url for url in map(urlsplit, filter(None, found)) if not url.scheme]


def anchors(page):
    """As GitHub makes them. The site's build checks its own."""
    found = tokens(page)
    headings = [found[i + 1].content for i, x in enumerate(found) if x.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page()
def test_links_lead_somewhere(page):
    for url in links(page):
        target = page.parent / url.path if url.path else page
        assert target.exists(), url.geturl()
        assert not url.fragment or url.fragment in anchors(target), url.geturl()


@each_page()
def test_the_files_that_a_page_names_exist(page):
    code = " ".join(x.content for x in inline_tokens(page) if x.type == "code_inline")
    for path in re.findall(r"(?<![\w/])(?:src|csrc|tests|examples|scripts|\.ci)/[\w./-]*", code):
        assert (ROOT / path).exists(), path


def test_the_readme_and_the_site_list_every_page():
    nav = str(tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"])
    pages = {page.relative_to(ROOT).as_posix() for page in PAGES}
    assert set(re.findall(r"[\w/-]+\.md", nav)) == pages
    assert pages - {url.path for url in links(ROOT / "README.md")} == {"README.md"}


@pytest.mark.parametrize("name", [f"causal_attention{module}" for module in MODULES])
def test_every_public_name_is_in_the_reference_with_a_docstring(name):
    module, reference = importlib.import_module(name), (ROOT / "docs/api.md").read_text()
    assert set(re.findall(r"^### `(\w+)`$", reference, re.MULTILINE)) >= set(module.__all__)
    for public in module.__all__:
        value = getattr(module, public)
        assert value.__doc__, public
        for member in vars(value) if inspect.isclass(value) else ():
            assert member.startswith("_") or inspect.getdoc(getattr(value, member)), member
