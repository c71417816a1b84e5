"""The docs' links lead somewhere, and the quickstart works as printed."""

import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT, Server, environment

PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))
QUICKSTART = (ROOT / "docs/start/quickstart.md").read_text()
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives a page's headings. It numbers the repeated ones."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{s}-{n}" if (n := slugs[:i].count(s)) else s for i, s in enumerate(slugs)}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not resolves(link, page)] == []


@pytest.mark.slow
def test_quickstart_prints_what_the_page_shows():
    model = re.search(r"make serve MODEL=(\S+)", QUICKSTART)[1]
    blocks = CODE_BLOCK.findall(QUICKSTART)
    # The block after each snippet shows its output, or a part of that.
    snippets = [
        (language, code, blocks[i + 1][1])
        for i, (language, code) in enumerate(blocks)
        if language == "python" or code.startswith("curl")
    ]
    assert [language for language, _, _ in snippets] == ["sh", "sh", "python", "python"]
    with Server(model) as server:
        for language, code, shown in snippets:
            result = subprocess.run(
                [sys.executable if language == "python" else "sh"],
                input=code.replace("http://127.0.0.1:8000", server.url),
                capture_output=True,
                text=True,
                env=environment(),
                timeout=300,
            )
            assert result.returncode == 0, result.stderr[-3000:]
            assert shown.removesuffix("...\n").strip() in result.stdout
