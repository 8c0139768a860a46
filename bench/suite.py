"""Times subgraph_lower beside eager, Inductor, JAX and ONNX Runtime, in turns, once checked.

    python bench/suite.py                        everything; writes suite.json and suite.svg
    python bench/suite.py -k scan optimizer      programs whose name holds one of these words
    python bench/report.py a.json b.json         one chart and table from several runs

Caches start empty, so the seconds to a first result are those of a new program. What a compiler
does only once on a machine is paid beforehand; first_result.py measures that.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import loop_programs
import measure
import programs
import report
import torch
from contenders import OURS, Contender, JaxContender, OnnxContender, check, tensors
from models import MODELS
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from subgraph_lower import host_machine
from subgraph_lower.runtime import compiler

GROWTH = 10
OUTSIDE = {"jax": JaxContender, "onnxruntime": OnnxContender}  # of torch
PROGRAMS = programs.PROGRAMS | loop_programs.PROGRAMS


def prepare(build, row, args, show):
    """Those who ran the program correctly, and eager's result. The others are noted in `row`."""
    eager = Contender(build, "eager", args.scale)
    want = eager.first_result()
    runs = {"eager": eager}
    for who in (OURS, *args.peers):
        if not {"jax": eager.program.in_jax, "onnxruntime": eager.program.network}.get(who, True):
            continue
        show(f"compiling with {who}")
        try:
            run = OUTSIDE[who](eager) if who in OUTSIDE else Contender(build, who, args.scale)
            start = time.perf_counter()
            got = run.first_result()
            waited = time.perf_counter() - start
            check(got, want, eager.program)
        except Exception as error:
            row["errors"][who] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        else:
            runs[who], row["first_result_seconds"][who] = run, waited
    return runs, want


def least_work(eager, results):
    """The bytes and the FLOPs that no implementation can avoid."""
    program = eager.program
    moved = {each.data_ptr(): each.nbytes for each in tensors([program.args, results, eager.seed])}
    flops = program.flops
    if flops is None:
        with FlopCounterMode(display=False) as counter:
            eager()
        flops = counter.get_total_flops()
    footprint = sum(moved.values())
    return {
        "bytes": footprint + program.extra_bytes,
        "flops": flops,
        "bandwidth": measure.peak_bandwidth(footprint),
    }


def run_program(name, build, args, show):
    torch.compiler.reset()
    row = {"name": name, "first_result_seconds": {}, "errors": {}}
    runs, results = prepare(build, row, args, show)
    row["has_slow_peers"] = runs["eager"].program.has_slow_peers
    show("timing")
    row |= least_work(runs["eager"], results)
    del results
    row["seconds"] = measure.race(runs, args.rounds, args.turn)
    if sys.platform == "linux":  # The others keep their buffers, which the resident set hides.
        row["peak_bytes"] = {x: measure.peak_bytes(runs[x]) for x in runs if x not in OUTSIDE}
    if OURS in runs and args.grow:
        show(f"{GROWTH} times the size")
        runs.clear()
        larger = Contender(build, OURS, args.scale * GROWTH)
        larger()
        row["larger"] = {"seconds": measure.race({OURS: larger}, 3, args.turn)[OURS]}
        if sys.platform == "linux":
            row["larger"]["peak_bytes"] = measure.peak_bytes(larger)
    return row


def describe_machine(scale):
    facts = compiler.describe()
    return {
        "cpu": facts["cpu"],
        "vector_bits": 32 * host_machine.cpu().lanes,
        "threads": torch.get_num_threads(),
        "compiler": facts["version"],
        "torch": torch.__version__,
        "flops": measure.peak_flops(),
        "bandwidth": measure.peak_bandwidth(int(2**29 * min(scale, 1))),
    }


def parse_arguments():
    installed = list(filter(importlib.util.find_spec, OUTSIDE))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-k", nargs="+", default=[""], metavar="WORD", help="only names that hold one of these")
    add("--peers", nargs="*", choices=["inductor", *OUTSIDE], default=["inductor", *installed])
    add("--out", type=Path, default=Path("suite.json"), help="the chart goes beside it")
    add("--rounds", type=int, default=7)
    add("--turn", type=float, default=0.05, help="seconds that each one runs in a round")
    add("--scale", type=float, default=1.0, help="multiplies every program's size")
    add("--grow", action="store_true", help=f"run ours at {GROWTH} times the size too")
    add("--warm", action="store_true", help="use the usual caches, and report no compile times")
    args = parser.parse_args()
    known = PROGRAMS | MODELS
    args.chosen = {name: known[name] for name in known if any(word in name for word in args.k)}
    if not args.chosen:
        parser.error(f"no program matches {' or '.join(args.k)}. They are: {', '.join(known)}")
    if args.rounds < 1 or args.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    if not importlib.util.find_spec("transformers") and args.chosen.keys() & MODELS.keys():
        parser.error("the models need `pip install transformers`; or leave them out with -k")
    return args


def run_suite(args):
    results = {"machine": describe_machine(args.scale), "scale": args.scale, "programs": []}
    with tqdm(args.chosen.items(), unit="program", disable=None, leave=False) as progress:
        for backend in {OURS, *args.peers} - OUTSIDE.keys():
            progress.set_description(f"starting {backend}")
            x = torch.ones(64, requires_grad=True)
            torch.compile(lambda x: x.exp().sum(), backend=backend)(x).backward()
        for name, build in progress:
            show = lambda stage, name=name: progress.set_description(f"{name}: {stage}")
            row = run_program(name, build, args, show)
            if args.warm:
                row["first_result_seconds"] = {}
            results["programs"].append(row)
            args.out.write_text(json.dumps(results, indent=1) + "\n")  # Survives an interruption.
            progress.write(report.one_line(row), file=sys.stderr)
    return results


def main():
    args = parse_arguments()
    warnings.simplefilter("ignore")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as caches:
        if not args.warm:
            for variable in ("SUBGRAPH_LOWER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
                os.environ[variable] = os.path.join(caches, variable.lower())
        results = run_suite(args)
    print(report.markdown(results))
    report.draw(results, args.out.with_suffix(".svg"))
    return int(any(OURS in row["errors"] for row in results["programs"]))


if __name__ == "__main__":
    sys.exit(main())
