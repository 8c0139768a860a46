"""A wheel, and an install from a git URL, each run the demo outside the checkout."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from process_support import run

ROOT = Path(__file__).parents[1]
PIP = sys.executable, "-m", "pip"
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
# The checkout may be installed too, so the demo says which copy it ran.
RUN_DEMO = """
import runpy, sys
runpy.run_path("demo.py", run_name="__main__")
package = sys.modules["subgraph_lower"]
print(package.__file__, package.counters.snapshot()["kernels"], sep="\\n")
"""

pytest.importorskip("setuptools", minversion="77")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since building leaves files behind."""
    copy = tmp_path_factory.mktemp("source")
    leftovers = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "subgraph_lower", copy / "subgraph_lower", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "-w", folder, source)
    (built,) = folder.glob("*.whl")
    return built


def files_in(root):
    paths = (root / "subgraph_lower").rglob("*")
    return {path.relative_to(root).as_posix() for path in paths if path.is_file()}


def install_and_run_the_demo(requirement, source, folder):
    site = folder / "site packages"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement)
    assert files_in(site) == files_in(source)
    shutil.copy(ROOT / "examples/demo.py", folder)
    printed = run(sys.executable, "-c", RUN_DEMO, cwd=folder, PYTHONPATH=site)
    *_, package, kernels = printed.splitlines()
    assert Path(package).is_relative_to(site)
    assert float(kernels) > 0


def test_the_wheel_holds_every_file_and_the_licence(wheel, source):
    names = set(zipfile.ZipFile(wheel).namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == files_in(source) >= {"subgraph_lower/py.typed"}
    assert {Path(name).name for name in metadata} >= {"LICENSE", "entry_points.txt"}


def test_the_wheel_runs_the_demo(wheel, source, tmp_path):
    install_and_run_the_demo(wheel, source, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_an_install_from_a_git_url_runs_the_demo(source, tmp_path):
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        run(*git, *command)
    install_and_run_the_demo(f"git+{source.as_uri()}", source, tmp_path)
