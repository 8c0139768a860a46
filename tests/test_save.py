"""Saved folders, and the page in a real browser."""

import html
import json
import os
import re
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch

from subgraph_lower import associative_scan, lower


def model(x, weight, rows):
    picked = (x @ weight)[rows].sin()
    return associative_scan(torch.add, picked, dim=0) + torch.tensor([1.0, 2.0])[0]


def make_args():
    return torch.randn(40, 32), torch.randn(32, 48, requires_grad=True), torch.tensor([3, 0, 2])


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_the_saved_script_runs_the_saved_kernels(tmp_path, target):
    if target == "triton":
        pytest.importorskip("triton")
    args, folder = make_args(), tmp_path / "a 'folder' é"
    with torch.no_grad():
        graph, want = lower(model, *args, target=target), model(*args)
    assert graph.save(folder, inputs=True) == folder / "index.html"
    stages = [path.read_text() for path in sorted((folder / "ir").iterdir())]
    assert stages == [graph.ir(after=stage) + "\n" for stage in graph.stages]
    (file,) = (folder / "kernels").iterdir()
    assert file.read_text() == graph.kernels[0].source
    run = lambda: runpy.run_path(str(folder / "run.py"))["outputs"][0]
    torch.testing.assert_close(run(), want)
    file.write_text(file.read_text().replace("sin(", "cos("))
    assert not torch.allclose(run(), want)


def test_inputs_and_weights_are_saved_only_on_request(tmp_path):
    layer, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    secrets = [each.detach().numpy().tobytes() for each in (x, layer.weight)]
    graph = lower(layer, x)
    graph(x).sum().backward()
    for inputs in (True, False):
        graph.save(tmp_path, **({"inputs": True} if inputs else {}))
        written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert [each in written for each in secrets] == [inputs, inputs]
    assert runpy.run_path(str(tmp_path / "run.py"))["outputs"][0].shape == (4, 8)


def test_the_bound_on_saved_inputs_counts_their_gaps(tmp_path, monkeypatch):
    monkeypatch.setattr("subgraph_lower.report.replay._MOST_INPUT_BYTES", 100_000)
    lower(torch.sin, torch.randn(1000, 1000)[:, 0]).save(tmp_path, inputs=True)
    assert (tmp_path / "state.pickle").stat().st_size < 100_000


def test_the_environment_dumps_each_graph_without_its_inputs(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_DUMP", str(tmp_path / "dump"))
    args = make_args()
    got = torch.compile(model, backend="subgraph_lower", dynamic=True)(*args)
    torch.testing.assert_close(got, model(*args))
    torch.compile(lambda x: x.sin(), backend="subgraph_lower")(torch.ones(3))
    first, second = sorted((tmp_path / "dump").iterdir())
    assert (first.name, second.name) == ("000_model", "001_lambda")
    assert "backward graph of model" in (first / "backward" / "explain.txt").read_text()
    outputs = runpy.run_path(str(first / "run.py"))["outputs"]
    assert outputs[0].shape == got.shape and not torch.allclose(outputs[0], got)
    assert runpy.run_path(str(first / "reproduce.py"))["compiled"].program.bindings


def test_a_dump_that_cannot_be_written_is_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SUBGRAPH_LOWER_DUMP", str(tmp_path / "file"))
    x = torch.ones(3)
    torch.testing.assert_close(torch.compile(torch.sin, backend="subgraph_lower")(x), x.sin())
    assert "could not save" in caplog.text


MARKUP = "</script><!--<script><img id=planted src=x>&amp; {data} \"'"
PROGRAM = f"""\
def layer(x, weight):
    hidden = (x @ weight).exp()  # {MARKUP}
    return hidden.tanh()


layer.__code__ = layer.__code__.replace(co_name="<i id=planted>")
"""
# Clicks through the page, and leaves what it saw in the document's title.
DRIVER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((each) => each.textContent);
const press = (selector, text) => all(selector).find((each) => each.textContent.includes(text))
  .dispatchEvent(new MouseEvent("click", { bubbles: true }));
const lit = () => Object.fromEntries(
  ["python", "fx", "ir", "code", "flow"].map((id) => [id, texts(`#${id} .lit`).join("\\n")]));
const seen = { title: texts("h1")[0], python: texts("#python h3, #python .line") };
Object.assign(seen, { steps: texts(".step .name"), buffers: texts(".buffer title") });
press("#python .line", "hidden.tanh()");
seen.fromPython = lit();
press("#code .line", "sl::exp");
seen.fromCode = lit();
press(".step", "aten.mm");
seen.fromStep = lit();
const stage = document.getElementById("stage");
stage.value = "lower";
stage.dispatchEvent(new Event("change"));
seen.lowered = texts("#ir .line");
press("#views button", "schedule");
seen.schedule = document.getElementById("text").innerText;
press("#views button", "memory");
seen.memory = document.getElementById("text").innerText;
seen.flowShown = document.getElementById("flow").checkVisibility();
press("#graphs button", "backward");
seen.backwardMemory = document.getElementById("text").innerText;
seen.backward = texts("#fx .line");
seen.planted = all("#planted").length;
document.title = encodeURIComponent(JSON.stringify(seen));
</script>"""


@pytest.fixture
def marked_up(tmp_path):
    script = tmp_path / "<b id=planted>.py"
    script.write_text(PROGRAM)
    return lower(runpy.run_path(str(script))["layer"], *make_args()[:2])


def title_in_chromium(page):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if not browser:
        pytest.skip("Chromium is not installed")
    with tempfile.TemporaryDirectory() as home:
        file = Path(home, "page.html")
        file.write_text(page, encoding="utf-8")
        user = "nobody" if os.geteuid() == 0 else None  # its sandbox does not run as root
        if user:
            shutil.chown(home, user)
            file.chmod(0o644)
        quiet = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
        done = subprocess.run(
            [browser, "--headless", "--disable-gpu", *quiet, "--dump-dom", file.as_uri()],
            env={"HOME": home, "PATH": os.defpath},
            cwd=home,
            user=user,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    return re.search("<title>(.*?)</title>", done.stdout)[1]


def test_the_page_links_its_panes_and_keeps_markup_as_text(marked_up, tmp_path):
    page = marked_up.save(tmp_path / "saved").read_text(encoding="utf-8")
    seen = json.loads(unquote(title_in_chromium(page + DRIVER)))
    assert seen["planted"] == 0 and seen["title"] == "<i id=planted>"
    assert seen["python"][0] == "<b id=planted>.py" and seen["python"][2].endswith(MARKUP)
    assert seen["steps"] == ["aten.mm.default", marked_up.kernels[0].name]
    assert sorted(each.split()[0] for each in seen["buffers"])[:2] == ["input", "input"]
    for pane in ("python", "fx", "ir", "code"):
        assert "tanh" in seen["fromPython"][pane] and "exp" in seen["fromCode"][pane]
    assert "exp" not in seen["fromPython"]["ir"] and "tanh" not in seen["fromCode"]["ir"]
    assert "mm" not in seen["fromCode"]["fx"].partition("(")[0]
    assert marked_up.kernels[0].name in seen["fromPython"]["flow"]
    assert "call aten.mm" in seen["fromStep"]["ir"] and "@" in seen["fromStep"]["python"]
    assert seen["lowered"] == [line.strip() for line in marked_up.ir(after="lower").splitlines()]
    assert any("tanh_backward" in line for line in seen["backward"])
    assert all(line in seen["schedule"] for line in marked_up.kernels[0].plan.splitlines())
    assert "chosen" in seen["schedule"] and "times as long" in seen["schedule"]
    assert "for the backward" in seen["memory"] and MARKUP in seen["memory"]
    assert "peak of" in seen["backwardMemory"] and not seen["flowShown"]


def test_a_notebook_shows_the_same_page(marked_up, tmp_path):
    page = marked_up.save(tmp_path / "saved").read_text(encoding="utf-8")
    frame = re.fullmatch(
        r'<iframe sandbox=[^<>]* srcdoc="([^"<>]*)"></iframe>', marked_up._repr_html_()
    )
    assert html.unescape(frame[1]) == page
    assert "<img" not in page and not re.search(r"<link|<script src|@import|url\(", page)
