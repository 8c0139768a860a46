"""Time and peak memory of a scan's forward plus backward pass, from 10^4 to 10^6 steps.

Each length runs in a new process. Peak memory is the growth of the resident set above the inputs,
outputs and gradients included; reading it needs Linux.

    python bench/scan_scaling.py
"""

import argparse
import json
import math
import subprocess
import sys

import torch
from measure import best_seconds, peak_bytes

from subgraph_lower import associative_scan

CHANNELS, ORDER = 16, 16


def compose(first, then):
    return first[0] * then[0], first[1] * then[0] + then[1]


def recurrence(gate, value):
    return associative_scan(compose, (gate, value), 0)[1]


def state_space(x, step, rate, write, read):
    decay = torch.exp(-step[..., None] * rate)
    state = recurrence(decay, (step * x)[..., None] * write[:, None])
    return (state * read[:, None]).sum(-1)


# For a length: the function, the shapes of its inputs, and the elements of its state.
PROGRAMS = {
    "recurrence": lambda t: (recurrence, [(t, 64)] * 2, t * 64),
    "state_space": lambda t: (
        state_space,
        [(t, CHANNELS), (t, CHANNELS), (CHANNELS, ORDER), (t, ORDER), (t, ORDER)],
        t * CHANNELS * ORDER,
    ),
}


def measure(program, length, backend):
    fn, shapes, state_elements = PROGRAMS[program](length)
    torch.manual_seed(0)
    inputs = [torch.rand(shape, requires_grad=True) for shape in shapes]
    seed = torch.rand(shapes[0])
    if backend != "none":
        fn = torch.compile(fn, backend=backend, fullgraph=True)
    run = lambda: torch.autograd.grad(fn(*inputs), inputs, seed)
    return {"seconds": best_seconds(run, 5), "peak": peak_bytes(run), "state": 4 * state_elements}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="subgraph_lower", help="'none' does not compile")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--lengths", nargs="+", type=int, default=[10**4, 10**5, 10**6])
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.programs[0], args.lengths[0], args.backend)))
        return
    print(f"{'program':12}{'steps':>10}{'ms':>10}{'ns/step':>10}{'peak MB':>10}{'peak/state':>12}")
    for program in args.programs:
        rows = []
        for length in args.lengths:
            options = ["--backend", args.backend, "--programs", program, "--lengths", str(length)]
            row = json.loads(
                subprocess.check_output([sys.executable, __file__, "--child", *options])
            )
            rows.append(row)
            print(
                f"{program:12}{length:10}{row['seconds'] * 1e3:10.2f}"
                f"{row['seconds'] * 1e9 / length:10.1f}{row['peak'] / 2**20:10.1f}"
                f"{row['peak'] / row['state']:12.2f}",
                flush=True,
            )
        span = args.lengths[-1] / args.lengths[0]
        if span != 1 and rows[0]["peak"] > 0:
            power = {k: math.log(rows[-1][k] / rows[0][k], span) for k in ("seconds", "peak")}
            print(f"  time grows as T^{power['seconds']:.2f}, memory as T^{power['peak']:.2f}")


if __name__ == "__main__":
    main()
