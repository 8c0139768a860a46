"""Compiles a small gated recurrent model, compares it with eager, times it, and shows a kernel."""

import statistics
import time

import torch
from torch import nn

import subgraph_lower


def affine(earlier, later):
    """Composes two steps of `state = gate * state + value`."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


class GatedRecurrence(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x):
        forget, value, gate = self.project(self.norm(x)).chunk(3, dim=-1)
        forget = forget.sigmoid()
        _, state = subgraph_lower.associative_scan(affine, (forget, (1 - forget) * value), dim=1)
        return x + state * nn.functional.silu(gate)


def milliseconds(function, x):
    times = []
    for _ in range(15):
        start = time.perf_counter()
        function(x)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = nn.Sequential(GatedRecurrence(64), GatedRecurrence(64))
    x = torch.randn(8, 2048, 64)

    compiled = torch.compile(model, backend="subgraph_lower")
    start = time.perf_counter()
    with subgraph_lower.capture() as graphs:
        result = compiled(x)
    first_call = time.perf_counter() - start
    expected = model(x)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)

    scan = next(k for k in graphs[0].kernels if "associative_scan" in k.operators)
    print(scan.source)
    print(f"first call, with compiling   {first_call:8.2f} s")
    print(f"largest difference to eager  {(result - expected).abs().max():8.1e}")
    eager, ours = milliseconds(model, x), milliseconds(compiled, x)
    print(f"eager                        {eager:8.2f} ms")
    print(f"subgraph_lower               {ours:8.2f} ms  ({eager / ours:.1f}x)")


if __name__ == "__main__":
    main()
