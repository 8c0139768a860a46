"""Parses the command line, and runs the commands that are short."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import runpy
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..api import capture, lower
from ..codegen.library.interface import require_name
from ..errors import SubgraphLowerError
from ..frontend.backend import backend
from ..machine import MACHINES
from ..report.save import new_folder
from ..report.text import byte_size, counted, table
from ..runtime import cache
from . import catalogue
from .doctor import doctor

_CPUS = [name for name, machine in MACHINES.items() if not machine.is_gpu]
_SCRIPT_MODULE = "subgraph_lower_script"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command in (_run, _library) and not arguments.script.is_file():
        parser.error(f"there is no script {arguments.script}")
    try:
        return int(arguments.command(arguments))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m subgraph_lower")
    commands = parser.add_subparsers(required=True, metavar="command")

    def add(name: str, command: object, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(command=command)
        return added

    run = add("run", _run, "run a script, and explain every graph that it compiles")
    run.add_argument("--save", type=Path, metavar="FOLDER", help="also save each graph there")
    run.add_argument(
        "--force", action="store_true", help="use this backend whichever one the script names"
    )
    run.add_argument("script", type=Path)
    run.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    library = add("library", _library, "save a function as a library for C, with its weights")
    library.add_argument("script", type=Path)
    library.add_argument(
        "maker", help="a function in the script that returns (function or module, *arguments)"
    )
    library.add_argument("folder", type=Path)
    library.add_argument("--name", help="of the library and its function; by default the script's")
    library.add_argument("--machine", choices=["host", *_CPUS], default="host")
    library.add_argument("--dynamic", action="store_true", help="make all sizes arguments")
    add("doctor", lambda _: doctor(), "check the compiler, the CPU, torch, Triton and the cache")
    entries = add("cache", _cache, "show the size of the kernel cache, or clear it")
    entries.add_argument("action", choices=["size", "clear"], nargs="?", default="size")
    ops = add("ops", _ops, "list ATen's operators, and whether each is fused, decomposed or called")
    ops.add_argument("name", nargs="?", default="", help="only operators whose name contains this")
    formats = ops.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="as the schema describes")
    formats.add_argument("--markdown", action="store_true", help="as the manual's page")
    formats.add_argument("--schema", action="store_true", help="print the JSON Schema")
    return parser


def _run(arguments: argparse.Namespace) -> int:
    script = str(arguments.script)
    with capture() as graphs, contextlib.ExitStack() as stack:
        if arguments.force:
            stack.enter_context(torch.compiler.set_stance(force_backend=backend))
        stack.enter_context(_as_if_started(script, arguments.args))
        folder = arguments.save and arguments.save.absolute()  # the script may change directory
        try:
            runpy.run_path(script, run_name="__main__")
        finally:  # what was compiled before a failure or an exit is still of interest
            print(f"\n{script} compiled {counted(len(graphs), 'graph')} with subgraph_lower.")
            for each in graphs.breaks:
                print(f"graph break: {each}")
            for graph in graphs:
                print("\n" + graph.explain())
                if folder:
                    print(f"\n  saved as {graph.save(new_folder(folder, graph.graph))}")
    return 0


def _library(arguments: argparse.Namespace) -> int:
    script, folder = str(arguments.script), arguments.folder.absolute()
    name = arguments.name or arguments.script.stem
    try:
        require_name(name)
    except ValueError as error:
        return _failure(f"{error}. Choose one with --name.")
    with _as_if_started(script, ()):
        maker = getattr(_imported(script), arguments.maker, None)
        if not callable(maker):
            return _failure(f"{script} defines no function {arguments.maker}")
        made = maker()
        if not (isinstance(made, (tuple, list)) and made and callable(made[0])):
            return _failure(f"{arguments.maker}() must return (function or module, *arguments)")
        try:
            with torch.no_grad():
                graph = lower(*made, dynamic=arguments.dynamic, machine=arguments.machine)
            print(f"saved {graph.save_library(folder, name)}")
        except (SubgraphLowerError, OSError) as error:
            return _failure(str(error))
    return 0


def _imported(script: str) -> types.ModuleType:
    """Dynamo finds a function's globals through its module, so that has to stay."""
    module = sys.modules[_SCRIPT_MODULE] = types.ModuleType(_SCRIPT_MODULE)
    module.__file__ = script
    exec(compile(Path(script).read_bytes(), script, "exec", dont_inherit=True), vars(module))
    return module


def _failure(message: str) -> int:
    print(message, file=sys.stderr)
    return 1


@contextlib.contextmanager
def _as_if_started(script: str, args: Sequence[str]) -> Iterator[None]:
    before = sys.argv, sys.path
    sys.argv, sys.path = [script, *args], [os.path.dirname(os.path.abspath(script)), *sys.path]
    try:
        yield
    finally:
        sys.argv, sys.path = before


def _cache(arguments: argparse.Namespace) -> int:
    if arguments.action == "clear":
        print(f"removed {counted(cache.clear(), 'file')} from {cache.folder()}")
    else:
        print(
            f"{byte_size(cache.size())} of at most {byte_size(cache.limit())} in {cache.folder()}"
        )
    return 0


def _ops(arguments: argparse.Namespace) -> int:
    if arguments.schema:
        print(catalogue.SCHEMA.read_text(encoding="utf-8"), end="")
        return 0
    listing = catalogue.catalogue(arguments.name)
    if not listing["operators"]:
        print(f"no operator's name contains {arguments.name!r}", file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(listing, indent=1))
    elif arguments.markdown:
        print(catalogue.coverage_page(listing))
    else:
        targets = listing["targets"]
        rows = [
            (op["name"], *op["targets"].values(), " ".join(op["dtypes"] or "-"), op["signature"])
            for op in listing["operators"]
        ]
        print(table(("operator", *targets, "dtypes", "signature"), rows))
    return 0
