"""Writes a graph into a folder, on request or for `SUBGRAPH_LOWER_DUMP`."""

from __future__ import annotations

import itertools
import logging
import os
import pickle
import re
from pathlib import Path

from torch import fx

from ..ir.body_text import as_text
from ..ir.printer import format_program
from ..options import DUMP_VARIABLE, Options
from . import replay
from .explain import explain, function_name
from .page import page
from .reproducer import reproducer
from .runner import Runner
from .schedules import explain_schedules
from .text import graph_lines

_log = logging.getLogger("subgraph_lower")


def save(runner: Runner, folder: Path, with_inputs: bool = False) -> Path:
    """Returns the page's path. Files that are in the way are replaced, and others are left."""
    _save_files(runner, folder, with_inputs)
    if runner.backward:
        _save_files(runner.backward, folder / "backward", with_inputs)
    return _write(folder / "index.html", page(runner))


def dump(runner: Runner) -> None:
    """Saves the graph where the environment says. Failing at that does not stop the program."""
    try:
        folder = new_folder(Path(os.environ[DUMP_VARIABLE]), runner.compiled.module)
        _log.info("saved %s", save(runner, folder))
    except OSError as error:
        _log.warning("could not save a graph in %s: %s", DUMP_VARIABLE, error)


def dump_failure(module: fx.GraphModule, options: Options, name: str, traceback: str) -> str:
    """Saves a graph that could not be compiled, if that was asked for. Returns what to do next."""
    if not os.environ.get(DUMP_VARIABLE):
        return f"To save a reproducer for a bug report, run again with {DUMP_VARIABLE}=some/folder."
    try:
        folder = new_folder(Path(os.environ[DUMP_VARIABLE]), module)
        _write(folder / "error.txt", traceback)
        script = _save_graph(module, options, name, folder)
    except Exception as error:  # the fault that is being reported matters more
        return f"A reproducer could not be saved in {DUMP_VARIABLE}: {error}"
    return f"Please report it with the reproducer, which is saved as {script}"


def new_folder(parent: Path, module: fx.GraphModule) -> Path:
    """Numbered in order, and never one that this or another process has made before."""
    parent.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"\W+", "_", function_name(module), flags=re.ASCII).strip("_")[:40]
    for number in itertools.count(len(os.listdir(parent))):
        folder = parent / f"{number:03}_{name}"
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def _save_files(runner: Runner, folder: Path, with_inputs: bool) -> None:
    compiled = runner.compiled
    _save_graph(compiled.module, compiled.options, compiled.program.name, folder)
    _write(folder / "explain.txt", explain(runner))
    _write(folder / "schedule.txt", explain_schedules(compiled))
    for number, (rewrite, lines) in enumerate(runner.rewrites.items()):
        _write(folder / "fx" / f"{number:02}_{rewrite.replace(' ', '_')}.txt", as_text(lines))
    for number, (stage, program) in enumerate(compiled.stages.items()):
        _write(folder / "ir" / f"{number:02}_{stage}.txt", format_program(program))
    for source in compiled.sources.values():
        _write(folder / replay.kernel_file(source), source.text)
    _write(folder / replay.HOST_FILE, compiled.host.text)
    try:
        state = replay.state_of(runner, with_inputs)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        (folder / replay.STATE_FILE).unlink(missing_ok=True)  # an earlier one may hold inputs
        _log.warning(
            "%s has no run.py, since the graph holds what cannot be saved: %s", folder, error
        )
    else:
        (folder / replay.STATE_FILE).write_bytes(state)
        _write(folder / "run.py", replay.SCRIPT)


def _save_graph(module: fx.GraphModule, options: Options, name: str, folder: Path) -> Path:
    _write(folder / "graph.txt", as_text(graph_lines(module, name)))
    return _write(folder / "reproduce.py", reproducer(module, options, name))


def _write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text.rstrip("\n") + "\n", encoding="utf-8", errors="backslashreplace")
    return path
