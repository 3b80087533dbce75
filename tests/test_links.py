"""The links of the Markdown pages, and those to them from the source. Nothing is fetched."""

import re
import subprocess
from collections import Counter
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
MARKDOWN = MarkdownIt("commonmark").enable("table")
# A page as a message or a comment names it, from the repository's root. Our pages have lower-case
# names, which tells them from docs/OPTIMIZATION.md of another project.
NAMED_PAGE = re.compile(r"(?<![\w/])docs/[a-z0-9_-]+\.md(?:#[\w-]+)?")


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


def files(*patterns):
    """The files that git tracks or would track, as paths from the root."""
    listing = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns)
    return sorted(name for name in listing.split("\0") if (ROOT / name).is_file())


def links(page):
    """The targets of a page's links and images."""
    for block in MARKDOWN.parse(page.read_text()):
        for token in block.children or ():
            if token.type == "link_open":
                yield token.attrs["href"]
            elif token.type == "image":
                yield token.attrs["src"]


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    tokens = MARKDOWN.parse(page.read_text())
    seen = Counter()
    for opening, heading in pairwise(tokens):
        if opening.type != "heading_open":
            continue
        words = [part.content for part in heading.children if part.type in ("text", "code_inline")]
        anchor = re.sub(r"[^\w\- ]", "", "".join(words).lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def leads_somewhere(link, page):
    """Whether a link on this page has its target. Links to other sites are not followed."""
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if not target.exists():
        return False
    if url.fragment and target.suffix == ".md":
        return unquote(url.fragment) in anchors(target)
    return True


def broken_links(page):
    return [link for link in links(page) if not leads_somewhere(link, page)]


@pytest.mark.parametrize("page", files("*.md"))
def test_a_pages_links_lead_to_files_and_headings_that_exist(page):
    assert broken_links(ROOT / page) == []


def test_the_pages_that_the_source_names_exist():
    named = {
        (name, link)
        for name in files("hpu_attn/*.py", "scripts", "configs", "Dockerfile")
        for link in NAMED_PAGE.findall((ROOT / name).read_text())
    }
    assert named
    readme = ROOT / "README.md"
    assert [(name, link) for name, link in named if not leads_somewhere(link, readme)] == []


def test_broken_links_are_found_in_every_form_but_not_in_code(tmp_path):
    (tmp_path / "other page.md").write_text(
        "# A fleet's `plan`, [again](x)?\n## Twice\n## Twice\n```\n# Comment\n```\n"
    )
    page = tmp_path / "page.md"
    page.write_text(
        "# Own\n"
        "[a](other%20page.md#a-fleets-plan-again) [b](<other page.md#twice-1>) [c](#own)\n"
        "[d](https://example.org/none.md) `[e](code.md)` [f](#gone) ![g](gone.png) [h][ref]\n\n"
        "| Table |\n|---|\n| [i](other%20page.md#comment) |\n\n"
        "[ref]: gone.md\n"
    )
    assert broken_links(page) == ["#gone", "gone.png", "gone.md", "other%20page.md#comment"]
