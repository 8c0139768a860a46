"""Trains models from other people's libraries, unmodified, under `enable()` and in eager.

    pip install '.[bench]'
    python bench/libraries.py [NAME...]

It prints the seconds to the first gradient from an empty cache, the time of a forward and backward
pass over 100 steps, and what became of each loop.
"""

import argparse
import functools
import os
import tempfile

import measure
import torch
from torch import nn

import subgraph_lower


def snntorch(steps):
    import snntorch

    class Spiking(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 128), nn.Linear(128, 10)
            self.hidden, self.last = snntorch.Leaky(beta=0.9), snntorch.Leaky(beta=0.9)

        def forward(self, x):
            hidden, last, trace = self.hidden.reset_mem(), self.last.reset_mem(), []
            for now in x:
                spikes, hidden = self.hidden(self.first(now), hidden)
                spikes, last = self.last(self.second(spikes), last)
                trace.append(last)
            return torch.stack(trace)

    model, x = Spiking(), torch.rand(steps, 16, 32)
    return model, lambda: model(x).square().mean()


def torchcrf(steps):
    from torchcrf import CRF

    model, scores, tags = CRF(9), torch.randn(steps, 16, 9), torch.randint(9, (steps, 16))
    mask = torch.arange(steps)[:, None] < torch.randint(steps // 2, steps + 1, (16,))
    return model, lambda: -model(scores, tags, mask, reduction="token_mean")


def _liquid(kind, steps):
    import ncps.torch

    model, x = getattr(ncps.torch, kind)(8, 32), torch.randn(16, steps, 8)
    return model, lambda: model(x)[0].square().mean()


def torchdiffeq(steps):
    from torchdiffeq import odeint

    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4))
    start, times = torch.randn(16, 4), torch.linspace(0, 1, steps)
    return model, lambda: odeint(lambda t, y: model(y), start, times, method="rk4").square().mean()


PROGRAMS = {
    "snntorch": snntorch,
    "torchcrf": torchcrf,
    "ncps_cfc": functools.partial(_liquid, "CfC"),
    "ncps_ltc": functools.partial(_liquid, "LTC"),
    "torchdiffeq": torchdiffeq,
}


def gradients(model, loss):
    weights = [each for each in model.parameters() if each.requires_grad]
    return torch.autograd.grad(loss(), weights, materialize_grads=True)


def compare(name):
    torch.manual_seed(0)
    torch.compiler.reset()
    model, loss = PROGRAMS[name](100)
    eager = functools.partial(gradients, model, loss)
    ours = functools.partial(gradients, model, torch.compile(loss, backend="subgraph_lower"))
    want = eager()
    with subgraph_lower.capture() as graphs:
        first = measure.seconds(ours)
    torch.testing.assert_close(ours(), want, rtol=1e-2, atol=1e-3)
    times = measure.race({"eager": eager, "ours": ours}, 5, 0.1)
    loops = sorted({f"{x.place} {x.became}" for graph in graphs for x in graph.loops})
    cells = f"{first:.1f}", *(f"{1e3 * each:.1f}" for each in times.values())
    return name, *cells, f"{times['eager'] / times['ours']:.1f}", ", ".join(loops) or "in Python"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    names = parser.parse_args().names or PROGRAMS
    if unknown := set(names) - PROGRAMS.keys():
        parser.error(f"there is no program {min(unknown)}")
    print("| Library | First result, s | eager, ms | subgraph_lower, ms | Ratio | Loops |")
    print("|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as cache, subgraph_lower.enable():
        os.environ["SUBGRAPH_LOWER_CACHE_DIR"] = cache
        for name in names:
            print("|", " | ".join(compare(name)), "|", flush=True)


if __name__ == "__main__":
    main()
