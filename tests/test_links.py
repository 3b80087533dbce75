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
HASH = re.compile(r"\b[0-9a-f]{7,40}\b")
needs_history = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git clone")


def files(pattern):
    """The files in the root and in the project's folders, as paths from the root."""
    found = list(ROOT.glob(pattern))
    for folder in ("configs", "docs", "hpu_attn", "scripts", "tests"):
        found += (ROOT / folder).rglob(pattern)
    return sorted(str(file.relative_to(ROOT)) for file in found)


def history():
    """The hashes of this clone's commits, the newest first."""
    return subprocess.check_output(["git", "rev-list", "HEAD"], cwd=ROOT, text=True).split()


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


def our_commits_in(text):
    """The words that begin the hash of a commit in this clone's history."""
    ours = history()
    return [word for word in HASH.findall(text) if any(id.startswith(word) for id in ours)]


@pytest.mark.parametrize("page", files("*.md"))
def test_a_pages_links_lead_to_files_and_headings_that_exist(page):
    assert broken_links(ROOT / page) == []


def test_the_pages_that_the_source_names_exist():
    named = {
        (name, link)
        for pattern in ("*.py", "*.sh", "*.yaml", "Dockerfile")
        for name in files(pattern)
        for link in NAMED_PAGE.findall((ROOT / name).read_text())
    }
    assert named
    readme = ROOT / "README.md"
    assert [(name, link) for name, link in named if not leads_somewhere(link, readme)] == []


@needs_history
@pytest.mark.parametrize("page", files("*.md"))
def test_a_page_names_no_commit_of_ours(page):
    assert our_commits_in((ROOT / page).read_text()) == []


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


@needs_history
def test_our_commits_are_found_and_those_of_other_projects_are_not():
    head = history()[0]
    text = f"Since `{head[:7]}`, or {head}, we differ from vllm-gaudi `091bbadd`."
    assert our_commits_in(text) == [head[:7], head]
