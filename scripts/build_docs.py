"""Builds the manual into build/site, and fails if a link or an anchor in it leads nowhere.

The pages keep their places in the repository, so the same links work on a git host.
"""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).resolve().parents[1]
PAGES = ROOT / "build" / "pages"
SITE = ROOT / "build" / "site"


def gather_pages() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    for folder in ("docs", "examples"):
        shutil.copytree(ROOT / folder, PAGES / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"):
        shutil.copy(ROOT / name, PAGES)

    # A browser would download these files, so each gets a page that shows it.
    for page in PAGES.rglob("*.md"):
        text = re.sub(r"(\]\([\w./-]*(?:\.py|LICENSE))\)", r"\1.md)", page.read_text("utf-8"))
        page.write_text(text, "utf-8")
    for file in [PAGES / "LICENSE", *PAGES.glob("examples/*.py")]:
        language = "python" if file.suffix == ".py" else "text"
        text = f"# {file.name}\n\n````{language}\n{file.read_text('utf-8')}````\n"
        file.with_name(f"{file.name}.md").write_text(text, "utf-8")


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors: set[str] = set()
        self.links: list[str] = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.anchors.update(value for name, value in attrs if value and name == "id")
        self.links += [value for name, value in attrs if value and name in ("href", "src")]


def broken_links(site: Path) -> Iterator[str]:
    """Zensical checks links to pages, but not those to other files or those written in HTML."""
    # The page for a missing address has links from the server's root.
    pages = {path: Page(path) for path in site.rglob("*.html") if path.name != "404.html"}
    for path, page in pages.items():
        for link in page.links:
            url = urlsplit(link)
            if url.scheme:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            anchors = pages[target].anchors if target in pages else set()
            exists = target.is_relative_to(site) and target.is_file()
            if not exists or (url.fragment and unquote(url.fragment) not in anchors):
                yield f"{path.relative_to(site)}: {link} leads nowhere"


def main() -> None:
    gather_pages()
    build = subprocess.run(
        [sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT
    )
    if build.returncode:
        sys.exit(build.returncode)
    if problems := list(broken_links(SITE.resolve())):
        sys.exit("\n".join(problems))
    print(f"Open {SITE / 'index.html'}")


if __name__ == "__main__":
    main()
