"""Learns the two noise levels of a tracker, by gradient descent through its Kalman filter.

An object's velocity in the plane drifts at random, and a noisy sensor sees only its position. The
filter gives the likelihood of what was seen. Its whole loop is one kernel, with the Cholesky
factorisation and the solves inside, and its gradient is another.

    python examples/kalman_filter.py
"""

import argparse

import torch
from torch import Tensor, linalg

from subgraph_lower import scan

MOVE = torch.eye(4) + torch.diag(torch.ones(2), 2)  # of (x, y) and their velocities
PUSHED = torch.diag(torch.tensor([0.0, 0.0, 1.0, 1.0]))  # Only the velocity drifts.
DRIFT, BLUR = 0.1, 0.5  # The standard deviations to be found.


def surprise(seen: Tensor, log_noise: Tensor) -> Tensor:
    """The mean negative log-likelihood of positions `[time, track, 2]`, but for a constant."""
    drift, blur = (2 * log_noise).exp()

    def step(belief: tuple[Tensor, Tensor], now: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        mean, covariance = belief
        mean, covariance = mean @ MOVE.T, MOVE @ covariance @ MOVE.T + drift * PUSHED
        miss, root = now - mean[:, :2], linalg.cholesky(covariance[:2, :2] + blur * torch.eye(2))
        gain = torch.cholesky_solve(covariance[:2], root)
        white = linalg.solve_triangular(root, miss.T, upper=False)
        belief = mean + miss @ gain, covariance - gain.T @ covariance[:2]
        return belief, root.diagonal().log().sum() + white.square().sum(0) / 2

    return scan(step, (seen.new_zeros(seen.size(1), 4), torch.eye(4)), seen)[1].mean()


def main(steps: int = 100, length: int = 200) -> list[float]:
    """Returns the standard deviations that were learned."""
    torch.manual_seed(0)
    positions = (DRIFT * torch.randn(length, 16, 2)).cumsum(0).cumsum(0)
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
