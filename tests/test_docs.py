"""Runs the Python in the README and the manual, and checks the output and links that they show."""

import re
import runpy
from pathlib import Path

import pytest

import subgraph_lower

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|text)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHOW_OUTPUT = {"tutorial", "subgraphs", "inspecting", "testing", "simulator", "python-loops"}
NEEDS = {
    "tutorial": "triton",
    "triton": "triton",
    "simulator": "triton",
    "usage": "transformers",
    "deploying": "transformers",
}


def blocks_of(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "python" in dict(blocks_of(page))], ids=lambda p: p.stem
)
def test_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    if page.stem in NEEDS:
        pytest.importorskip(NEEDS[page.stem])
    script = tmp_path / f"{page.stem}.py"
    script.write_text("\n".join(code for kind, code in blocks_of(page) if kind == "python"))
    monkeypatch.chdir(tmp_path)
    if page.stem == "deploying":  # A bundle holds cached graphs.
        monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_GRAPHS", "1")
    try:
        runpy.run_path(str(script), run_name=f"page_{PAGES.index(page)}")  # Dynamo caches by name
    finally:
        subgraph_lower.disable()
    printed, position = capsys.readouterr().out, 0
    texts = [text for kind, text in blocks_of(page) if kind == "text" and page.stem in SHOW_OUTPUT]
    assert texts or page.stem not in SHOW_OUTPUT
    for part in (part.strip() for text in texts for part in text.split("...")):
        assert part in printed[position:]
        position = printed.index(part, position)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_sliding_window_example_finds_the_lag():
    example = runpy.run_path(str(ROOT / "examples" / "sliding_window_transformer.py"))
    assert example["LAG"] in example["main"](steps=30)
