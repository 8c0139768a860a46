"""Parses the command line, and runs the commands that are short."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ..api import capture
from ..frontend.backend import backend
from ..report.save import new_folder
from ..report.text import byte_size, counted, table
from ..runtime import cache
from . import catalogue
from .doctor import doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command is _run and not arguments.script.is_file():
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
        stack.callback(setattr, sys, "argv", sys.argv)
        stack.callback(setattr, sys, "path", sys.path)
        sys.argv = [script, *arguments.args]
        sys.path = [os.path.dirname(os.path.abspath(script)), *sys.path]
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
