"""Learns the two noise levels of a tracker, by gradient descent through its Kalman filter.

An object's velocity drifts at random, and a noisy sensor sees only its position. The filter gives
the likelihood of what was seen. Its whole loop is one kernel, and its gradient is another.

    python examples/kalman_filter.py
"""

import argparse

import torch
from torch import Tensor

from subgraph_lower import scan

MOVE = torch.tensor([[1.0, 1.0], [0.0, 1.0]])  # of (position, velocity)
PUSHED = torch.tensor([[0.0, 0.0], [0.0, 1.0]])  # Only the velocity drifts.
DRIFT, BLUR = 0.1, 0.5  # The standard deviations to be found.


def surprise(seen: Tensor, log_noise: Tensor) -> Tensor:
    """The mean negative log-likelihood of positions `[time, track]`, but for a constant."""
    drift, blur = (2 * log_noise).exp()

    def step(belief: tuple[Tensor, Tensor], now: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        mean, covariance = belief
        mean, covariance = mean @ MOVE.T, MOVE @ covariance @ MOVE.T + drift * PUSHED
        miss, variance = now - mean[:, 0], covariance[0, 0] + blur
        gain = covariance[0] / variance
        belief = mean + miss[:, None] * gain, covariance - gain[:, None] * covariance[0]
        return belief, (variance.log() + miss**2 / variance) / 2

    return scan(step, (seen.new_zeros(seen.size(1), 2), torch.eye(2)), seen)[1].mean()


def main(steps: int = 100, length: int = 200) -> list[float]:
    """Returns the standard deviations that were learned."""
    torch.manual_seed(0)
    positions = (DRIFT * torch.randn(length, 32)).cumsum(0).cumsum(0)
    seen = positions + BLUR * torch.randn_like(positions)
    log_noise = torch.zeros(2, requires_grad=True)
    compiled = torch.compile(surprise, backend="subgraph_lower", fullgraph=True)
    optimizer = torch.optim.Adam([log_noise], lr=0.1, betas=(0.7, 0.9))
    for number in range(steps):
        loss = compiled(seen, log_noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if number % 20 == 0:
            print(f"step {number:3}  loss {loss.item():.3f}")
    drift, blur = log_noise.exp().tolist()
    print(f"drift {drift:.3f} and blur {blur:.3f}, where the truth is {DRIFT} and {BLUR}")
    return [drift, blur]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fits a Kalman filter through scan.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=200)
    main(**vars(parser.parse_args()))
