"""The script for a GPU's first day gives times when it is rehearsed, and outlives a crash."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def crashing(ops, n):
    os._exit(7)


def test_a_rehearsal_has_times_in_every_row_but_one_that_crashed(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    gpu, out = importlib.import_module("gpu"), tmp_path / "gpu.json"
    monkeypatch.setitem(gpu.programs.PROGRAMS, "pointwise_crash", crashing)
    words = ["pointwise_mish", "pointwise_crash", "scan_narrow"]
    ordered = {name: build for word in words for name, build in gpu.selected([word]).items()}
    monkeypatch.setattr(gpu, "selected", lambda _: ordered)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--rehearse", "--skip-tests", "--out", str(out)])
    assert gpu.main() == 1
    report = json.loads(out.read_text())
    rows = report["programs"]
    assert rows.pop("pointwise_crash") == {"eager": {"error": "the process ended with status 7"}}
    assert len(rows) == 2 and not report["skipped"]
    for row in rows.values():
        assert row["eager"]["ms"] > 0 and row["subgraph_lower"]["ms"] > 0, row
