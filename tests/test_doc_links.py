"""Every relative link in the README and the manual leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`[^`]*`")
HEADING = re.compile(r"^#+ +(.+)", re.MULTILINE)
INLINE_LINK = re.compile(r"\]\(([^)\s]*)[^)]*\)")
LINK_DEFINITION = re.compile(r"^\[[^\]]+\]: +(\S+)", re.MULTILINE)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives the page's headings. It numbers a heading's repeats from 1."""
    titles = (INLINE_LINK.sub("", title).strip().lower() for title in HEADING.findall(prose(page)))
    slugs = Counter(re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles)
    return {f"{slug}-{repeat}" if repeat else slug for slug, count in slugs.items() for repeat in range(count)}


def is_broken(page, link):
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return False
    target = page.parent / unquote(url.path) if url.path else page
    if not link or not target.exists():
        return True
    return bool(url.fragment) and target.suffix == ".md" and unquote(url.fragment) not in anchors(target)


def broken_links(page):
    text = CODE_SPAN.sub("", prose(page))
    return [link for link in INLINE_LINK.findall(text) + LINK_DEFINITION.findall(text) if is_broken(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    assert broken_links(page) == []


@pytest.mark.parametrize(
    ("text", "broken"),
    [
        ("[a](other.md) [b](other.md#get-apirequestsid) [c](other.md#limits-1) [d](#top)", []),
        ("[a](https://example.com/missing.md) `[b](missing.md)`\n```\n[c](missing.md)\n```", []),
        ("[text on\ntwo lines](missing.md) ![an image](missing.png 'title')", ["missing.md", "missing.png"]),
        ("[`code`](other.md#missing) [b](#limits) [c]()", ["other.md#missing", "#limits", ""]),
        ("[a](other.md#limits-2) [b](other.md#a-comment)", ["other.md#limits-2", "other.md#a-comment"]),
        ("[a][name]\n\n[name]: missing.md", ["missing.md"]),
    ],
)
def test_the_check_finds_exactly_the_broken_links(tmp_path, text, broken):
    (tmp_path / "other.md").write_text("# GET `/api/requests/{id}/`\n## Limits\n## Limits\n```sh\n# a comment\n```\n")
    (tmp_path / "page.md").write_text(f"# Top\n\n{text}\n")
    assert broken_links(tmp_path / "page.md") == broken
