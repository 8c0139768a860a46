"""Runs the Triton tests on a GPU, then times the suite's programs beside eager and Inductor.

    python bench/gpu.py [--out gpu.json]

It needs torch, Triton and pytest, but no network and no install step, and it ends within nine
minutes: what does not fit is listed as skipped. `--rehearse` runs the same steps without a GPU, at
small sizes on a simulated H100 and with no limit on the total, and its times mean nothing.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import loop_programs  # noqa: E402
import programs  # noqa: E402
import torch  # noqa: E402
import triton.testing  # noqa: E402
from contenders import OURS, Contender, check  # noqa: E402

import subgraph_lower  # noqa: E402

# One round of groups. Each kind of step has just one program, so three of those run in a round.
TURNS = "scan loop python step attention reduce step pointwise product step optimizer"
SCALES = {"cuda": 8, "cpu": 0.002}
TEST_SECONDS, PROGRAM_SECONDS, TOTAL_SECONDS = 200, 90, 510
REHEARSAL_SLACK = 100  # what those limits are multiplied by


def scan_one_long_row(ops, n):
    return programs.recurrence(ops, (n(1 << 21),), 0)


def in_bfloat16(build, ops, n):
    """As attention is run on a GPU."""
    program = build(ops, n)
    args = tuple(x.detach().bfloat16().requires_grad_(x.requires_grad) for x in program.args)
    return dataclasses.replace(program, args=args, tolerance=4e-2)


def selected(patterns):
    """The groups take turns, so that a run that is cut short has measured some of each."""
    builds = {"scan_one_long_row": scan_one_long_row, **programs.PROGRAMS, **loop_programs.PROGRAMS}
    groups = {word: iter([x for x in builds if x.startswith(word)]) for word in TURNS.split()}
    rounds = itertools.zip_longest(*map(groups.get, TURNS.split()))
    names = filter(None, itertools.chain.from_iterable(rounds))
    return {
        name: functools.partial(in_bfloat16, builds[name])
        if name.startswith("attention")
        else builds[name]
        for name in names
        if any(pattern in name for pattern in patterns)
    }


def milliseconds(run, device):
    """The median over calls, each with a cold cache."""
    if device == "cuda":
        return triton.testing.do_bench(run, warmup=10, rep=60, return_mode="median")
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def contenders_on(device):
    return ("eager", OURS, "inductor") if device == "cuda" else ("eager", OURS)


def measure(build, device):
    """Yields the figures or the error of each contender in turn."""
    expected = None
    for who in contenders_on(device):
        torch.compiler.reset()
        try:
            options = {"target": "triton"} if who == OURS else None
            run = Contender(build, who, SCALES[device], device, options)
            start = time.perf_counter()
            results = [each.clone() for each in run.first_result()]
            subgraph_lower.check_faults()
            first_call = time.perf_counter() - start
            expected = results if who == "eager" else expected
            if expected is not None:
                check(results, expected, run.program)
            yield {"ms": milliseconds(run, device), "first_call_seconds": first_call}
        except Exception as error:
            yield {"error": f"{type(error).__name__}: {error}"[:2000]}


def measure_all(builds, device, pipe):
    is_rehearsal = device == "cpu"
    with (
        subgraph_lower.testing.simulated_gpu("sm_90") if is_rehearsal else contextlib.nullcontext()
    ):
        for build in builds:
            for cell in measure(build, device):
                pipe.send(cell)


def run_programs(builds, device, deadline, seconds_each):
    """Yields each name with its row. Any failure ends the process that measures, and a new one goes
    on with the next program: after a bad address, every later use of the GPU would fail too."""
    context, pending = multiprocessing.get_context("forkserver"), dict(builds)
    context.set_forkserver_preload(["torch._dynamo"])
    while pending and time.monotonic() < deadline:
        pipe, childs_end = context.Pipe(duplex=False)
        child = context.Process(target=measure_all, args=([*pending.values()], device, childs_end))
        child.start()
        childs_end.close()
        try:
            for name in list(pending):
                row = receive_row(
                    pipe, child, device, min(deadline, time.monotonic() + seconds_each)
                )
                del pending[name]
                yield name, row
                if any("error" in cell for cell in row.values()):
                    break
        finally:
            child.kill()
            child.join()


def receive_row(pipe, child, device, deadline):
    row = {}
    for who in contenders_on(device):
        try:
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                return {**row, who: {"error": "out of time"}}
            row[who] = pipe.recv()
        except EOFError:
            child.join()
            return {**row, who: {"error": f"the process ended with status {child.exitcode}"}}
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


def run_tests(pattern, seconds):
    """The files run side by side, since compiling takes most of their time."""
    deadline = time.monotonic() + seconds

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
    parser.add_argument("-k", nargs="+", default=[""], help="only programs with one of these words")
    parser.add_argument("--tests", default="", help="only tests that match this, as in pytest -k")
    parser.add_argument("--skip-tests", action="store_true", help="only time the programs")
    parser.add_argument("--rehearse", action="store_true", help="use the simulator, not a GPU")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU here. --rehearse runs the same steps without one")
    if not (builds := selected(args.k)):
        parser.error(f"no program matches. They are: {', '.join(selected(['']))}")

    device, slack = ("cpu", REHEARSAL_SLACK) if args.rehearse else ("cuda", 1)
    deadline = time.monotonic() + slack * TOTAL_SECONDS
    tests = {} if args.skip_tests else run_tests(args.tests, slack * TEST_SECONDS)
    for path, result in tests.items():
        print(f"{path:40} {result['outcome']}")
    report = {
        "device": "simulator" if args.rehearse else torch.cuda.get_device_name(),
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
        "tests": tests,
        "programs": (rows := {}),
        "skipped": list(builds),
    }
    args.out.write_text(json.dumps(report, indent=1))
    for name, row in run_programs(builds, device, deadline, slack * PROGRAM_SECONDS):
        rows[name] = row
        report["skipped"].remove(name)
        args.out.write_text(json.dumps(report, indent=1))  # so that it survives an interruption
        cells = (
            f"{who} {r['ms']:.3f} ms" if "ms" in r else f"{who} failed" for who, r in row.items()
        )
        print(f"{name:32}", ", ".join(cells), flush=True)
    print(f"skipped: {', '.join(report['skipped']) or 'nothing'}. Wrote {args.out}")
    failed = any(result["outcome"] in ("failed", "out of time") for result in tests.values())
    return int(failed or not rows or any("ms" not in row.get(OURS, {}) for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
