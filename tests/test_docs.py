"""The manual: its examples run, its names import, and its links and formulas work."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

from tests.lm.server import completions_server

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
QUICK_START = ROOT / "docs" / "quickstart.md"
LISTED = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)

pytestmark = pytest.mark.filterwarnings("ignore")


def imported(package):
    if needed := {"objectives.compat.trl": "trl", "objectives.compat.rllib": "ormsgpack"}.get(package):
        pytest.importorskip(needed)
    return importlib.import_module(package)


def name_of(path):
    return str(path.relative_to(ROOT))


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p != QUICK_START], ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    with completions_server() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        for example in blocks(page):
            exec(compile(example, page.name, "exec"), names)


def replaced(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


@pytest.mark.parametrize("diffs", [[], blocks(QUICK_START, "diff")], ids=["one import", "own loss"])
def test_the_quick_start_learns_and_passes_its_audit(diffs, capsys):
    script = replaced("\n".join(blocks(QUICK_START)), "total_frames=20_000", "total_frames=4000")
    for diff in diffs:
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
        script = replaced(script, old, new)
    exec(script, {})
    printed = capsys.readouterr().out
    first, *_, last = map(int, re.findall(r"mean return (\d+)", printed))
    assert last > 1.5 * first
    assert "Audit: no findings." in printed


@pytest.mark.parametrize("package", LISTED)
def test_every_name_on_the_api_page_imports_and_is_described(package):
    module = imported(package)
    things = [getattr(module, name) for name in module.__all__]
    described = [thing for thing in things if inspect.isclass(thing) or inspect.isfunction(thing)]
    assert [thing for thing in described if not thing.__doc__] == []


@pytest.mark.parametrize("path", [*PAGES, *ROOT.glob("objectives/recipes/*/loop.py")], ids=name_of)
def test_code_that_users_copy_imports_only_what_the_api_page_lists(path):
    source = "\n".join(blocks(path)) if path.suffix == ".md" else path.read_text(encoding="utf-8")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("objectives"):
            assert node.module in LISTED
            assert {alias.name for alias in node.names} <= set(imported(node.module).__all__)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_formulas_hold_nothing_that_github_would_take_for_markdown(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    displayed = re.findall(r"\n\n\$\$\n(.*?)\n\$\$\n(?=\n|\Z)", text, re.DOTALL)
    inline = re.findall(r"\$([^$\n]+)\$", text)
    assert text.count("$$") == 2 * len(displayed), "Put $$ on lines of their own, between blank lines."
    assert [each for each in displayed + inline if re.search(r"\\\W|[*|<>]|\\operatorname", each)] == []
    assert [each for each in inline if re.search(r"[})]_|^ | $", each)] == []
