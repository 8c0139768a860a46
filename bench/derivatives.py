"""Time of one step of programs that compute a derivative, most of which then train on it.

python bench/derivatives.py
"""

import argparse
import itertools

import torch
from measure import race
from torch.func import grad, jacrev, vmap

from subgraph_lower import scan


def weights(*widths):
    return [(torch.randn(a, b) / a**0.5).requires_grad_() for a, b in itertools.pairwise(widths)]


def network(x, ws):
    for w in ws[:-1]:
        x = (x @ w).tanh()
    return (x @ ws[-1]).sum()


def force_field():
    def loss(places, forces, *ws):
        return (grad(network)(places, ws) + forces).square().mean()

    return loss, (torch.randn(2048, 3), torch.randn(2048, 3), *weights(3, 64, 64, 1))


def heat_equation():
    def loss(points, *ws):  # Each point is a time and a place.
        slopes = lambda points: grad(network)(points, ws)
        curvature = grad(lambda points: slopes(points)[:, 1].sum())(points)[:, 1]
        return (slopes(points)[:, 0] - 0.1 * curvature).square().mean()

    return loss, (torch.rand(2048, 2), *weights(2, 32, 32, 1))


def each_samples_gradient():
    def loss(w, sequence):
        step = lambda h, now: 2 * [(h @ w + now).tanh()]
        return scan(step, sequence.new_zeros(16), sequence)[1].square().mean()

    return vmap(grad(loss), (None, 0)), (torch.randn(16, 16) / 8, torch.randn(32, 200, 16))


def sensitivity():
    def loss(starts, w):
        end = lambda q: scan(lambda q, _: (q + 0.01 * (q @ w).sin(), None), q, length=200)[0]
        return vmap(jacrev(end))(starts).square().mean()

    return loss, (torch.randn(64, 4), *weights(4, 4))


PROGRAMS = {f.__name__: f for f in (force_field, heat_equation, each_samples_gradient, sensitivity)}
UNROLLED_BY_INDUCTOR = "each_samples_gradient", "sensitivity"


def one_step(function, args):
    trained = [x for x in args if x.requires_grad]
    return lambda: torch.autograd.grad(function(*args), trained) if trained else function(*args)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--backends", nargs="+", default=["inductor", "subgraph_lower"])
    args = parser.parse_args()
    columns = ["eager", *args.backends]
    print(f"{'milliseconds':24}" + "".join(f"{who:>16}" for who in columns))
    for name in args.programs:
        torch.manual_seed(0)
        function, inputs = PROGRAMS[name]()
        runs = {"eager": one_step(function, inputs)}
        for backend in args.backends:
            if backend != "inductor" or name not in UNROLLED_BY_INDUCTOR:
                runs[backend] = one_step(torch.compile(function, backend=backend), inputs)
                torch.testing.assert_close(runs[backend](), runs["eager"](), rtol=1e-3, atol=1e-4)
        times = {who: f"{1e3 * each:.3f}" for who, each in race(runs, 5, 0.05).items()}
        print(f"{name:24}" + "".join(f"{times.get(who, '-'):>16}" for who in columns), flush=True)


if __name__ == "__main__":
    main()
