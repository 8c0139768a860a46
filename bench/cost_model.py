"""Times every candidate schedule of drawn programs, and says how far the model's choice is off."""

import argparse
import random
import statistics

import torch
import torch.nn.functional as F

import subgraph_lower
from subgraph_lower import autotune, host_machine
from subgraph_lower.ir import Nest
from subgraph_lower.schedule import cpu

WIDTHS = 3, 5, 12, 17, 30, 64, 91, 200, 384, 1000, 2560


def drawn(draw):
    """Each program's name, function and arguments."""

    def tensor(*sizes):
        rest = max(2, int(10 ** draw.uniform(5, 6.3)) // torch.Size(sizes).numel())
        return torch.randn(rest, *sizes)

    width = lambda: draw.choice(WIDTHS)
    yield "gelu with a bias", lambda x, b: F.gelu(x + b), (x := tensor(width()), x[0].clone())
    yield "scaled rows", lambda x, s: x * s, (x := tensor(width()), x[:, :1].clone())
    yield "row sums", lambda x: x.square().sum(1), (tensor(width()),)
    yield "column maxima", lambda x: x.amax(0), (tensor(width()),)
    yield "middle sums", lambda x: x.sum(1), (tensor(width(), width()),)
    yield "argmax", lambda x: x.argmax(1), (tensor(width()),)
    yield "softmax", lambda x: x.softmax(1), (tensor(width()),)
    yield "cumsum", lambda x: x.cumsum(1), (tensor(width()),)
    yield "transposed sum", lambda x, y: x + y.T, (x := tensor(width()), x.T.contiguous())
    points = torch.randn(3000, draw.choice(WIDTHS[:5]))
    distances = lambda x, c: (x[:, None] - c).square().sum(-1)
    yield "distances", distances, (points, torch.randn(width(), points.size(1)))
    rows, depth = draw.choice((7, 50, 300)), draw.choice((96, 384, 1000))
    product = lambda x, w: (x[:, None] * w).sum(-1).relu()
    yield (
        "product",
        product,
        (torch.randn(rows, depth), torch.randn(draw.choice((200, 768)), depth)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--most", type=int, default=100, help="candidates of each nest")
    parser.add_argument("-v", action="store_true", help="list every candidate")
    args = parser.parse_args()
    ratios = []
    for seed in args.seeds:
        for name, function, inputs in drawn(random.Random(seed)):
            program = subgraph_lower.lower(function, *inputs)._compiled.stages["reuse"]
            context = cpu.context_for(program, host_machine.cpu())
            for nest in (step for step in program.steps if isinstance(step, Nest)):
                found = autotune.candidates(context, nest, args.most)
                times = autotune.seconds_of(context, found)
                names = [each.units[-1].choices[0] for each in found]
                # The least of many noisy times is too low, so the winner is timed afresh.
                winner = times.index(min(times))
                chosen, least = autotune.seconds_of(context, [found[0], found[winner]])
                ratios.append(max(chosen / least, 1) if winner else 1)
                shapes = " ".join(str(list(each.shape)) for each in inputs)
                best = names[winner].name
                print(f"{name:18}{shapes:28}{ratios[-1]:5.2f}x the best of {len(found)}: {best}")
                for choice, seconds in zip(names, times) if args.v else ():
                    print(f"    {seconds * 1e6:8.0f} µs {choice.cost:12,.0f} cycles  {choice.name}")
    mean = statistics.geometric_mean(ratios)
    print(f"the model's choice over the best: geometric mean {mean:.2f}x, worst {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
