"""Runs the Triton tests on a GPU, then times the suite's programs beside eager and Inductor.

    python bench/gpu.py [--out gpu.json]

It needs torch, Triton and pytest, but no network and no install step, and it ends within nine
minutes: what does not fit is listed as skipped. `--rehearse` runs the same steps without a GPU, at
small sizes in Triton's interpreter, and its times mean nothing.
"""

import argparse
import concurrent.futures
import functools
import json
import os
import subprocess
import sys
import time
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import programs  # noqa: E402
import torch  # noqa: E402
import triton.testing  # noqa: E402
from contenders import OURS, check, tensors  # noqa: E402
from torch._higher_order_ops.associative_scan import associative_scan  # noqa: E402
from torch.nn.attention.flex_attention import flex_attention  # noqa: E402

import subgraph_lower  # noqa: E402

GROUPS = "scan", "reduce", "pointwise", "attention", "optimizer"
SCALES = {"cuda": 8, "cpu": 0.001}
TEST_SECONDS, TOTAL_SECONDS = 200, 510


def scan_one_long_row(ops, n):
    return programs.recurrence(ops, (n(1 << 21),), 0)


def selected(pattern):
    builds = {"scan_one_long_row": scan_one_long_row, **programs.PROGRAMS}
    in_order = [name for group in GROUPS for name in builds if name.startswith(group)]
    return {name: builds[name] for name in in_order if pattern in name}


def operators(who):
    if who == OURS:
        scan, attend = subgraph_lower.associative_scan, subgraph_lower.flex_attention
    else:
        mode = "generic" if who == "eager" else "pointwise"
        scan, attend = functools.partial(associative_scan, combine_mode=mode), flex_attention
    return types.SimpleNamespace(scan=scan, attend=attend)


def prepared(name, build, who, device):
    """A function that runs the program once, and the tolerance of its results."""
    torch.manual_seed(0)
    with torch.device(device):
        program = build(operators(who), lambda size: max(round(size * SCALES[device]), 2))
        by_hand = who == "eager" and program.by_hand
        function, args = by_hand() if by_hand else program.function, program.args
    if name.startswith("attention"):  # as it is run on a GPU
        args = [x.detach().bfloat16().requires_grad_(x.requires_grad) for x in args]
    if who != "eager":
        options = {"target": "triton"} if who == OURS else None
        function = torch.compile(function, backend=who, dynamic=False, options=options)
    leaves = [each for each in tensors(args) if each.requires_grad]

    def run():
        result = function(*args)
        if program.trains:
            return result, torch.autograd.grad(result, leaves, result.detach())
        return args if result is None else result

    return run, 4e-2 if name.startswith("attention") else program.tolerance


def milliseconds(run, device):
    """The median over calls, each with a cold cache."""
    if device == "cuda":
        return triton.testing.do_bench(run, warmup=10, rep=60, return_mode="median")
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def measure(name, build, device):
    row, expected = {}, None
    for who in ("eager", OURS, "inductor") if device == "cuda" else ("eager", OURS):
        torch.compiler.reset()
        try:
            run, tolerance = prepared(name, build, who, device)
            start = time.perf_counter()
            results = [each.detach().clone() for each in tensors(run())]
            first_call = time.perf_counter() - start
            subgraph_lower.check_faults()
            if who == "eager":
                expected = results
            check(results, expected, tolerance)
            row[who] = {"ms": milliseconds(run, device), "first_call_seconds": first_call}
        except Exception as error:  # one failure must not cost the other measurements
            row[who] = {"error": f"{type(error).__name__}: {error}"[:2000]}
    return row


def in_child(arguments, seconds):
    """Its output, and its exit status or None if it ran out of time."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *arguments], {**os.environ, "PYTHONPATH": paths}
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, timeout=max(seconds, 1)
        )
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode(), None
    return (done.stdout + done.stderr).decode(), done.returncode


def run_tests(pattern):
    """The files run side by side, since compiling takes most of their time."""
    deadline = time.monotonic() + TEST_SECONDS

    def run(path):
        arguments = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-k", pattern, path]
        output, status = in_child(arguments, deadline - time.monotonic())
        outcome = {None: "out of time", 0: "passed", 5: "none selected"}.get(status, "failed")
        return {"outcome": outcome, "output": output[-6000:]}

    paths = sorted(f"tests/{path.name}" for path in ROOT.glob("tests/test_triton*.py"))
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(paths, pool.map(run, paths)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("-k", default="", help="only programs whose name contains this")
    parser.add_argument("--tests", default="", help="only tests that match this, as in pytest -k")
    parser.add_argument("--rehearse", action="store_true", help="use the interpreter, not a GPU")
    parser.add_argument("--time-on", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.time_on:
        for name, build in selected(args.k).items():
            print("\nROW", json.dumps([name, measure(name, build, args.time_on)]), flush=True)
        return 0
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU here. --rehearse runs the same steps without one")

    deadline, device = time.monotonic() + TOTAL_SECONDS, "cpu" if args.rehearse else "cuda"
    tests = run_tests(args.tests)
    output, _ = in_child([__file__, "--time-on", device, "-k", args.k], deadline - time.monotonic())
    rows = dict(json.loads(line[4:]) for line in output.splitlines() if line.startswith("ROW "))
    report = {
        "device": "interpreter" if args.rehearse else torch.cuda.get_device_name(),
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
        "tests": tests,
        "programs": rows,
        "skipped": [name for name in selected(args.k) if name not in rows],
    }
    args.out.write_text(json.dumps(report, indent=1))
    for path, result in tests.items():
        print(f"{path:40} {result['outcome']}")
    for name, row in rows.items():
        cells = (
            f"{who} {r['ms']:.3f} ms" if "ms" in r else f"{who} failed" for who, r in row.items()
        )
        print(f"{name:32}", ", ".join(cells))
    print(f"skipped: {', '.join(report['skipped']) or 'nothing'}. Wrote {args.out}")
    failed = any(result["outcome"] in ("failed", "out of time") for result in tests.values())
    return int(failed or not rows or any("error" in row[OURS] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
