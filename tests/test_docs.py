"""The docs are run: their Python, their links, and their list of names."""

import importlib
import re
import tomllib
from pathlib import Path

import pytest

from tests.models.hub import skipping_if_unreachable
from tinygrad_gpt import __version__, nn
from tinygrad_gpt.models import registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "models" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def snippets(page, kind="python"):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def pages_with(kind):
    return pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, kind)], ids=lambda page: page.name)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "families", dict(registry.families))  # a page may register a model

    def run(page, kind):
        names = {"__name__": "__main__"}
        for snippet in snippets(page, kind):
            exec(compile(snippet, str(page), "exec"), names)

    return run


@pages_with("python")
def test_snippets_run(page, run):
    run(page, "python")


@pytest.mark.peers
@pages_with("python download")
def test_snippets_that_download_run(page, run):
    with skipping_if_unreachable():
        run(page, "python download")


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_manual_is_short_and_the_readme_lists_it():
    pages, readme = sorted(ROOT.glob("docs/*.md")), (ROOT / "README.md").read_text(encoding="utf-8")
    assert len(pages) <= 14 and sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= 24_000
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme] == []


def test_the_changelog_begins_with_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    latest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)[1]
    assert latest == project["version"] == __version__


@pytest.mark.parametrize(
    "package", ["", ".nn", ".nn.functional", ".optim", ".models", ".text", ".generation", ".training", ".analysis"]
)
def test_the_api_page_names_all_that_is_exported(package):
    exported = importlib.import_module(f"tinygrad_gpt{package}").__all__
    assert [name for name in exported if not re.search(rf"[`.]{name}[`(]", API)] == []


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3", "mistral", "gemma3_text", "gpt_neox"])
def test_the_table_of_presets_is_true(family):
    model_class = registry.families[family].model_class
    for name in model_class.presets:
        with nn.init.skipped():
            assert re.search(rf"`{name}`.* \| {model_class.from_preset(name).num_parameters():,} \|", API)
