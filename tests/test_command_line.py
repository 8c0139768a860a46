"""`python -m subgraph_lower`."""

import contextlib
import io
import json
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from process_support import run

from subgraph_lower.cli import catalogue, main
from subgraph_lower.runtime import cache

SCRIPT = """
import sys, torch
def wave(x):
    return x.sin()
print("got", sys.argv[1:], torch.compile(wave, backend=sys.argv[1])(torch.zeros(3)))
sys.exit(int(sys.argv[-1]))
"""


def printed(*argv, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            found = main(list(map(str, argv)))
        except SystemExit as stop:
            found = stop.code
    assert found == status, out.getvalue()
    return out.getvalue()


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


def test_run_explains_and_saves_what_a_script_compiles(script, tmp_path):
    argv = list(sys.argv)
    out = printed("run", "--save", tmp_path / "out", script, "subgraph_lower", "--x", 3, status=3)
    assert "got ['subgraph_lower', '--x', '3']" in out and sys.argv == argv
    assert "compiled 1 graph " in out and "inference graph of wave: 1 kernel" in out
    assert (tmp_path / "out" / "000_wave" / "index.html").exists()


def test_run_can_force_the_backend(script):
    assert "compiled 0 graphs" in printed("run", script, "eager", 0)
    assert "compiled 1 graph " in printed("run", "--force", script, "eager", 0)
    printed("run", script.with_name("missing.py"), status=2)


def test_doctor_reports_and_notices_a_missing_compiler(monkeypatch):
    out = printed("doctor")
    assert all(word in out for word in ("cpu features", "triton", torch.__version__, "agrees"))
    assert str(cache.folder()) in out
    monkeypatch.setenv("CXX", "/no/such/compiler")
    assert "FAILED: CXX names '/no/such/compiler'" in printed("doctor", status=1)


def test_cache_shows_its_size_and_clears(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path))
    cache.write(cache.key("entry"), bytes(2_000_000))
    assert printed("cache").startswith("2 MB of at most")
    assert "removed 1 file " in run(sys.executable, "-m", "subgraph_lower", "cache", "clear")
    assert printed("cache", "size").startswith("0 B")


@pytest.fixture(scope="module")
def listing():
    return json.loads(printed("ops", "--json"))


def test_the_catalogue_follows_its_schema(listing):
    schema = json.loads(printed("ops", "--schema"))
    jsonschema.validate(listing, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**listing, "operators": [{"name": "aten.add.Tensor"}]}, schema)


def test_the_catalogue_says_what_happens(listing):
    operators = {op["name"].removeprefix("aten."): op for op in listing["operators"]}
    for status, names in {
        "fused": ["gelu.default", "_softmax.default", "permute.default"],
        "decomposed": ["mse_loss.default", "add_.Tensor", "linear.default"],
        "called": ["mm.default", "mode.default"],
    }.items():
        for name in names:
            assert operators[name]["targets"] == {"cpp": status, "triton": status}, name
    assert operators["gelu.default"]["dtypes"] == ["f16", "bf16", "f32", "f64"]
    assert "f32" not in operators["bitwise_and.Tensor"]["dtypes"]
    assert all(op["dtypes"] for op in operators.values() if op["kind"] == "pointwise")


def test_ops_filters_by_name():
    header, *rows = printed("ops", "aten.gelu.").splitlines()
    assert header.split() == ["operator", "cpp", "triton", "dtypes", "signature"]
    assert len(rows) == 2 and "aten::gelu(Tensor self" in rows[0]
    printed("ops", "no such name", status=1)


def test_the_manual_has_todays_coverage(listing):
    page = (Path(__file__).parent.parent / "docs" / "operators.md").read_text(encoding="utf-8")
    if f"torch {listing['torch'].partition('+')[0]}," not in page:
        pytest.skip("the page was made with another version of torch")
    advice = "run: python -m subgraph_lower ops --markdown > docs/operators.md"
    assert page == catalogue.coverage_page(listing) + "\n", advice
