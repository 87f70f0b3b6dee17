"""Links between the manual's pages, and from the source to them, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE_FOLDERS = ["benchmarks", "deployments", "examples", "gpt2_serve", "k8s", "scripts", "tests"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """Gives the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


@pytest.mark.parametrize("link", ["docs/missing.md", "docs/api.md#missing", "#missing"])
def test_a_broken_link_would_be_found(link):
    assert not resolves(link, ROOT / "README.md")


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_every_page_that_the_source_names_exists():
    files = [*ROOT.glob("*.yaml"), *ROOT.glob("*.toml")]
    files += [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*") if file.is_file()]
    broken = [
        (file, link)
        for file in files
        if file != Path(__file__) and file.suffix != ".pyc"
        for link in re.findall(r"(?:docs/[\w-]+|CONTRIBUTING)\.md(?:#[\w-]+)?", file.read_text("latin-1"))
        if not resolves(link, ROOT / "README.md")
    ]
    assert broken == []
