"""Finds a stock's volatility from the price of an option, by gradient descent through a simulation.

Heston's model lets the variance wander. Euler and Maruyama's method solves its two equations for
many paths at once. The loop draws its noise inside the kernel, and a seed gives eager's paths.

    python examples/stochastic_solver.py
"""

import argparse

import torch
from torch import Tensor

from subgraph_lower import scan

PULL, SHAKE, LINK = 2.0, 0.2, -0.7  # of the variance: to its mean, by noise, and with the price
VOLATILITY = 0.3  # the long-run value, which is to be found


def option_price(volatility: Tensor, paths: int, days: int) -> Tensor:
    """Of the right to buy, in a year, at today's price of 1."""
    dt, mean = 1 / days, volatility**2

    def step(state: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], None]:
        log_price, variance = state
        own, other = torch.randn(paths), torch.randn(paths)
        spread = (variance.clamp(min=1e-6) * dt).sqrt()
        log_price = log_price - variance * dt / 2 + spread * own
        noise = LINK * own + (1 - LINK**2) ** 0.5 * other
        return (log_price, variance + PULL * (mean - variance) * dt + SHAKE * spread * noise), None

    (log_price, _), _ = scan(step, (torch.zeros(paths), mean.expand(paths)), length=days)
    return (log_price.exp() - 1).relu().mean()


def main(steps: int = 40, paths: int = 8192, days: int = 250) -> float:
    """Returns the volatility that was found."""
    torch.manual_seed(0)
    quote = option_price(torch.tensor(VOLATILITY), 8 * paths, days)
    volatility = torch.tensor(0.15, requires_grad=True)
    compiled = torch.compile(option_price, backend="subgraph_lower", fullgraph=True)
    optimizer = torch.optim.SGD([volatility], lr=1.0)
    for number in range(steps):
        price = compiled(volatility, paths, days)
        optimizer.zero_grad()
        (price - quote).square().backward()
        optimizer.step()
        if number % 10 == 0:
            print(f"step {number:3}  price {price.item():.4f}  quote {quote.item():.4f}")
    print(f"volatility {volatility.item():.3f}, where the truth is {VOLATILITY}")
    return volatility.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Calibrates a stochastic model through scan.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--paths", type=int, default=8192)
    parser.add_argument("--days", type=int, default=250)
    main(**vars(parser.parse_args()))
