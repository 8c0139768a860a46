"""Compiles a model with a plain Python loop, compares it with eager, times it, shows its kernel."""

import statistics
import time

import torch
from torch import nn

import subgraph_lower


class GatedRecurrence(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(width, 2 * width)
        self.recur = nn.Linear(width, width, bias=False)

    def forward(self, x):
        state, states = torch.zeros_like(x[0]), []
        for now in x:
            forget, value = self.project(now).chunk(2, dim=-1)
            state = torch.lerp(state, torch.tanh(value + self.recur(state)), forget.sigmoid())
            states.append(state)
        return torch.stack(states)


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
    model, x = GatedRecurrence(32), torch.randn(2000, 8, 32)

    compiled = torch.compile(model, backend="subgraph_lower")
    start = time.perf_counter()
    with subgraph_lower.enable(), subgraph_lower.capture() as graphs:
        result = compiled(x)
    first_call = time.perf_counter() - start
    expected = model(x)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)

    print(*[kernel.source for kernel in graphs[0].kernels], graphs[0].explain(), sep="\n")
    print(f"first call, with compiling   {first_call:8.2f} s")
    print(f"largest difference to eager  {(result - expected).abs().max():8.1e}")
    eager, ours = milliseconds(model, x), milliseconds(compiled, x)
    print(f"eager                        {eager:8.2f} ms")
    print(f"subgraph_lower               {ours:8.2f} ms  ({eager / ours:.1f}x)")


if __name__ == "__main__":
    main()
