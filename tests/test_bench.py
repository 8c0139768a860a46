"""The benchmark suite runs at tiny sizes, refuses wrong results, and reports losses."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    return importlib.import_module("suite")


def run(suite, monkeypatch, out, *words):
    tiny = ["--scale", "0.002", "--rounds", "1", "--turn", "0", "--warm", "--grow", "--peers"]
    monkeypatch.setattr(sys, "argv", ["suite.py", *tiny, "--out", str(out), "-k", *words])
    return suite.main(), json.loads(out.read_text())


def test_a_run_writes_figures_a_table_and_a_chart(suite, monkeypatch, tmp_path, capsys):
    status, results = run(suite, monkeypatch, tmp_path / "run.json", "narrow_f64")
    (row,) = results["programs"]
    assert status == 0
    assert row["seconds"].keys() == {"eager", "subgraph_lower"}
    assert row["bytes"] == 3 * 256 * 3 * 8
    assert row["larger"]["seconds"] > 0
    assert "| scan_narrow_f64 |" in capsys.readouterr().out
    assert "scan_narrow_f64" in (tmp_path / "run.svg").read_text()


def test_a_wrong_result_fails_the_run_and_is_not_timed(suite, monkeypatch, tmp_path):
    def wrong(ops, n):
        shift = lambda x: x + (2 if torch.compiler.is_compiling() else 1)
        return importlib.import_module("programs").Program(shift, (torch.ones(n(1000)),))

    monkeypatch.setitem(suite.PROGRAMS, "wrong", wrong)
    status, results = run(suite, monkeypatch, tmp_path / "run.json", "wrong")
    (row,) = results["programs"]
    assert status == 1
    assert list(row["seconds"]) == ["eager"]
    assert "differs from eager's" in row["errors"]["subgraph_lower"]


def test_every_program_runs_in_eager(suite):
    for build in suite.PROGRAMS.values():
        results = suite.Contender(build, "eager", scale=0.01).first_result()
        assert results and all(each.isfinite().all() for each in results)


def recorded(threads=2, **times):
    machine = {"cpu": "cpu", "threads": threads, "vector_bits": 256, "torch": "2", "compiler": "c"}
    work = {"bytes": 5e8, "flops": 0, "bandwidth": 1e9, "errors": {}, "first_result_seconds": {}}
    rows = [
        {"name": name, "seconds": {"subgraph_lower": 1, "eager": 9, "inductor": peer}, **work}
        for name, peer in times.items()
    ]
    return {"machine": machine | {"flops": 1e9, "bandwidth": 1e9}, "scale": 1, "programs": rows}


def test_a_peers_slow_path_is_in_no_mean(suite):
    results = recorded(product_a=2, product_b=8, attention_c=9)
    results["programs"][2]["has_slow_peers"] = True
    text = suite.report.markdown(results)
    assert "| Attention and products | 2 | eager, Inductor | 4.0× | 2.0× |" in text
    assert "4.0× the fastest peer over 2 programs" in text and "9.0×, in no mean" in text


def test_runs_merge_and_a_loss_is_stated(suite):
    text = suite.report.markdown(suite.report.merge([recorded(a=3, b=4.5), recorded(a=0.5)]))
    assert "Geometric mean 1.50× the fastest peer over 2 programs; slower on 1" in text
    assert "**0.50×, slower** | 50% of bandwidth" in text
    with pytest.raises(ValueError, match="differ in size or machine"):
        suite.report.merge([recorded(a=1), recorded(threads=8, b=1)])
