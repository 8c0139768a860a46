"""Times `scaled_dot_product_attention` on our kernels and in ATen, beside the estimate.

    python bench/sdpa.py [--dtypes float32 bfloat16] [--train]

Use it on an idle machine to set the figures in `subgraph_lower/lowering/attention/cost.py`. Both
sides run under this back end, so they pay the same for the call.
"""

import argparse
import itertools
import os
import warnings
from unittest.mock import patch

import measure
import torch
import torch.nn.functional as F

from subgraph_lower import host_machine
from subgraph_lower.lowering.attention import cost as attention_cost
from subgraph_lower.lowering.rules import sdpa

MASKS = "none", "padding", "causal"


def runner(work, batches, mask, trains, is_ours):
    """With heads laid out as a model's projections leave them."""
    shape = batches, work.queries, work.heads // batches, work.width
    args = [
        torch.randn(shape, dtype=work.dtype).transpose(1, 2).requires_grad_(trains) for _ in "qkv"
    ]
    lengths = torch.linspace(0.9, 0.6, batches).view(-1, 1, 1, 1) * work.keys
    keep = torch.arange(work.keys) < lengths if mask == "padding" else None
    attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, keep, is_causal=work.is_causal)
    # Dynamo keeps what it compiled with the code, and the two sides must not share that.
    attend.__code__ = attend.__code__.replace()
    compiled = torch.compile(attend, backend="subgraph_lower", dynamic=False)

    def run():
        out = compiled(*args)
        return torch.autograd.grad(out, args, out.detach()) if trains else out

    with patch.object(sdpa, "wins", lambda *_: is_ours):
        run()
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--lengths", nargs="+", type=int, default=[13, 32, 50, 128, 197, 384, 512])
    add("--dtypes", nargs="+", default=["float32"], choices=["float32", "bfloat16", "float16"])
    add("--masks", nargs="+", default=MASKS, choices=MASKS)
    add("--batches", type=int, default=1)
    add("--heads", type=int, default=12)
    add("--width", type=int, default=64)
    add("--train", action="store_true", help="time the backward pass too")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["SUBGRAPH_LOWER_CACHE_GRAPHS"] = "0"  # or one side would be given the other's graph
    machine = host_machine.cpu()
    print("| dtype | Mask | Tokens | Ours, µs | ATen, µs | ATen / ours | Expected | Chosen |")
    print("|---" * 8 + "|")
    for dtype, mask, length in itertools.product(args.dtypes, args.masks, args.lengths):
        torch.compiler.reset()
        sizes = args.batches * args.heads, length, length, args.width
        work = attention_cost.Work(*sizes, getattr(torch, dtype), mask == "causal")
        runs = {side: runner(work, args.batches, mask, args.train, side) for side in (True, False)}
        ours, aten = measure.race(runs, rounds=5, turn_seconds=0.02).values()
        expected = attention_cost.aten_seconds(work, machine) / attention_cost.our_seconds(
            work, machine
        )
        chosen = "ours" if attention_cost.wins(work, machine) else "ATen"
        figures = f"{1e6 * ours:.0f} | {1e6 * aten:.0f} | {aten / ours:.2f} | {expected:.2f}"
        print(f"| {dtype} | {mask} | {length} | {figures} | {chosen} |", flush=True)


if __name__ == "__main__":
    main()
