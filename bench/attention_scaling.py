"""Attention's FLOP/s against this machine's peak, and its memory from 2,048 to 20,480 tokens.

Only products for scores that the mask keeps count as work. The peak is a loop of nothing but
multiply-adds on every thread. Peak memory is the growth of the resident set above the inputs,
outputs and gradients included; reading it needs Linux.

    python bench/attention_scaling.py [speed] [memory] [masks]
"""

import argparse
import math

import torch
from measure import best_seconds, peak_bytes, peak_flops
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import subgraph_lower

HEADS, DIM, WINDOW = 8, 64, 256


def causal(b, h, i, j):
    return i >= j


def window(b, h, i, j):
    return (i >= j) & (i - j < WINDOW)


def documents(length):
    document = (torch.rand(length) < 1 / 400).cumsum(0)
    return lambda b, h, i, j: (document[i] == document[j]) & (i >= j)


def soft_cap(s, b, h, i, j):
    return 30 * torch.tanh(s / 30)


def compiled(fn, dynamic=False):
    return torch.compile(fn, backend="subgraph_lower", fullgraph=True, dynamic=dynamic)


def attention_call(attend, length, train):
    inputs = [torch.randn(1, HEADS, length, DIM, requires_grad=train) for _ in range(3)]
    if not train:
        return lambda: attend(*inputs)
    seed = torch.randn(1, HEADS, length, DIM)
    return lambda: torch.autograd.grad(attend(*inputs), inputs, seed)


def report_speed(length=2048):
    slope = torch.exp2(-torch.arange(1.0, HEADS + 1))
    variants = {
        "plain": (None, None),
        "causal": (None, causal),
        "soft cap": (soft_cap, None),
        "window, ALiBi": (lambda s, b, h, i, j: s + slope[h] * (j - i), window),
        "documents": (None, documents(length)),
    }
    peak = peak_flops()
    print(f"{torch.get_num_threads()} threads, float32 peak {peak / 1e9:.0f} GFLOP/s")
    print(f"{length} tokens, {HEADS} heads of {DIM}")
    print(f"{'':16}{'pass':>10}{'ms':>10}{'GFLOP/s':>10}{'of peak':>10}")
    for name, (score_mod, mask_mod) in variants.items():
        shape = None, None, length, length, "cpu"
        mask = mask_mod and create_block_mask(mask_mod, *shape)
        scores = int(create_mask(mask_mod, *shape).sum()) if mask_mod else length**2
        # The forward pass has two products, and the backward pass five more.
        for label, products in (("forward", 2), ("training", 7)):
            torch.compiler.reset()
            fused = compiled(subgraph_lower.flex_attention)
            attend = lambda *qkv, f=fused, s=score_mod, m=mask: f(*qkv, s, m)
            seconds = best_seconds(attention_call(attend, length, products > 2))
            rate = 2 * products * HEADS * scores * DIM / seconds
            print(f"{name:16}{label:>10}{seconds * 1e3:10.2f}{rate / 1e9:10.1f}{rate / peak:10.0%}")


def report_memory(lengths):
    print(f"causal training step, {HEADS} heads of {DIM}")
    print(f"{'tokens':>8}{'peak MB':>10}{'KB/token':>10}{'scores would be, MB':>22}")
    peaks = []
    for length in lengths:
        torch.compiler.reset()
        mask = compiled(create_block_mask)(causal, None, None, length, length, "cpu")
        attend = compiled(lambda *qkv, mask=mask: subgraph_lower.flex_attention(*qkv, None, mask))
        run = attention_call(attend, length, train=True)
        run()
        peaks.append(peak_bytes(run))
        dense = 4 * HEADS * length**2 / 2**20
        print(f"{length:8}{peaks[-1] / 2**20:10.1f}{peaks[-1] / length / 1024:10.2f}{dense:22.0f}")
    if lengths[0] != lengths[-1]:
        power = math.log(peaks[-1] / peaks[0], lengths[-1] / lengths[0])
        print(f"memory grows as length^{power:.2f}")


def report_masks(lengths):
    print("create_block_mask for packed documents")
    print(f"{'tokens':>8}{'ms':>10}{'peak MB':>10}{'eager ms':>10}{'eager MB':>10}")
    for length in lengths:
        torch.compiler.reset()
        line, arguments = f"{length:8}", (documents(length), None, None, length, length, "cpu")
        for create in (compiled(create_block_mask), create_block_mask):
            run = lambda create=create, arguments=arguments: create(*arguments)
            line += f"{best_seconds(run, 2) * 1e3:10.1f}{peak_bytes(run) / 2**20:10.1f}"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["speed", "memory", "masks"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[2048, 6144, 20480])
    args = parser.parse_args()
    reports = {
        "speed": report_speed,
        "memory": lambda: report_memory(args.lengths),
        "masks": lambda: report_masks(args.lengths),
    }
    for part in args.parts:
        if part not in reports:
            parser.error(f"there is no part {part!r}; choose from {', '.join(reports)}")
        torch.manual_seed(0)
        reports[part]()
        print()


if __name__ == "__main__":
    main()
