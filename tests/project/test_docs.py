"""The Markdown pages: their links resolve, and they describe the options that the code has."""

import re
import sys
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
import pytest
from markdown_it import MarkdownIt
from support.toolchains import ROOT, run

from ep_plugin.options import Geometry, Launch, Metrics, Options

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])


@cache
def parse(page: Path):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page: Path) -> list[str]:
    """The targets of its links and images, without those to other sites."""
    inline = [child for token in parse(page) for child in token.children or ()]
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    return [unquote(target) for target in targets if target and not urlsplit(target).scheme]


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to its headings."""
    tokens = parse(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(link: str, source: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


def test_a_missing_page_image_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `top` command\n\n    # code\n\n[a](#the-top-command) [b](page.md#code)\n"
        "[c](gone.md) ![d](gone.png) [e](https://example.org/gone.md)\n"
    )
    broken = [link for link in links(page) if not resolves(link, page)]
    assert broken == ["page.md#code", "gone.md", "gone.png"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_every_page_table_and_image_is_linked():
    linked = {
        (page.parent / link.partition("#")[0]).resolve() for page in PAGES for link in links(page)
    }
    assert {path.resolve() for path in ROOT.glob("docs/**/*.*")} - linked == set()


def test_every_page_that_the_code_names_exists():
    sources = [*ROOT.glob("ep_plugin/**/*.py"), *ROOT.glob("integration/**/*.*")]
    named = {
        (str(source.relative_to(ROOT)), link)
        for source in sources
        if source.is_file() and source.suffix != ".pyc"
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", source.read_text())
    }
    assert named
    assert [(name, link) for name, link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_table_of_options_has_every_option_with_its_default():
    section = (ROOT / "docs/serving.md").read_text().split("\n## Options\n")[1].split("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` \| `?(.*?)`? \|", section, re.MULTILINE))
    defaults = msgspec.structs.asdict(Options())
    assert documented.keys() == defaults.keys()
    for name, default in defaults.items():
        if default is not None:  # None leaves the value to the engine or to a profile
            shown = f"{default:g}" if isinstance(default, float) else str(default).lower()
            assert documented[name] == shown, name


@pytest.mark.parametrize(
    ("options", "page"),
    [(Metrics, "metrics.md"), (Geometry, "mori.md"), (Launch, "mori.md")],
)
def test_every_nested_option_is_documented(options, page):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in options.__struct_fields__ if f"`{name}`" not in text] == []


def test_the_example_profile_is_valid(tmp_path):
    (example,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/tuning.md").read_text(), re.DOTALL)
    (tmp_path / "mine.json").write_text(example)
    shown = run(sys.executable, "-m", "ep_plugin", "profiles", "show", "./mine.json", cwd=tmp_path)
    assert "mine" in shown
