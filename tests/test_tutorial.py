"""Runs the manual's pages on inspecting and testing, and checks the output that they show."""

import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
BLOCK = re.compile(r"^```(python|text)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["tutorial", "inspecting", "testing"])
def test_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    if page == "tutorial":
        pytest.importorskip("triton")
    blocks = BLOCK.findall((DOCS / f"{page}.md").read_text(encoding="utf-8"))
    script = tmp_path / f"{page}.py"
    script.write_text("\n".join(code for kind, code in blocks if kind == "python"))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    printed, position = capsys.readouterr().out, 0
    shown = [part for kind, text in blocks if kind == "text" for part in text.split("...")]
    assert shown
    for part in map(str.strip, shown):
        assert part in printed[position:]
        position = printed.index(part, position)
