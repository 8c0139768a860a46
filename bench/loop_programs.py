"""More loops: plain Python ones, and steps that hold more than arithmetic.

They are written like those of `programs.py`. `n` scales the number of independent rows.
"""

import torch
import torch.nn.functional as F
from programs import Program, normal

PROGRAMS = {}
STEPS = 256
UNROLLED_STEPS = 32  # Inductor compiles every trip of a Python loop.


def program(build):
    PROGRAMS[build.__name__] = build
    return build


@program
def python_gru_train(ops, n):
    def run(x, weight):
        hidden, outputs = x.new_zeros(x.size(1), 64), []
        for t in range(len(x)):
            reset, keep, new = (hidden @ weight).chunk(3, -1)
            candidate = (x[t] + reset.sigmoid() * new).tanh()
            hidden = torch.lerp(candidate, hidden, keep.sigmoid())
            outputs.append(hidden)
        return torch.stack(outputs)

    def in_jax(jax):
        def run(x, weight):
            def step(hidden, now):
                reset, keep, new = jax.numpy.split(hidden @ weight, 3, -1)
                candidate = jax.numpy.tanh(now + jax.nn.sigmoid(reset) * new)
                return (candidate + jax.nn.sigmoid(keep) * (hidden - candidate),) * 2

            return jax.lax.scan(step, jax.numpy.zeros_like(x[0]), x)[1]

        return run

    args = normal(UNROLLED_STEPS, n(32) + 1, 64, grad=True), (normal(64, 192) / 8).requires_grad_()
    return Program(run, args, trains=True, in_jax=in_jax, tolerance=1e-3)


@program
def python_discounted_returns(ops, n):
    def run(rewards, ends):
        returns, total = torch.zeros_like(rewards), torch.zeros_like(rewards[0])
        for t in reversed(range(len(rewards))):
            total = rewards[t] + 0.99 * total * ~ends[t]
            returns[t] = total
        return returns

    def in_jax(jax):
        step = lambda total, now: (now[0] + 0.99 * total * ~now[1],) * 2
        return lambda *xs: jax.lax.scan(step, jax.numpy.zeros_like(xs[0][0]), xs, reverse=True)[1]

    shape = UNROLLED_STEPS, n(4096)
    return Program(run, (normal(*shape), torch.rand(shape) < 0.05), in_jax=in_jax)


@program
def step_noise_langevin(ops, n):
    """Compilers draw different numbers, so it gives a statistic that all must agree on."""

    def step(x, dt):
        x = x - dt * (x**3 - x) + (2 * dt).sqrt() * torch.randn_like(x)
        return x, x.square()

    def in_jax(jax):
        def step(x, now):
            dt, key = now
            x = x - dt * (x**3 - x) + (2 * dt) ** 0.5 * jax.random.normal(key, x.shape, x.dtype)
            return x, x * x

        keys = jax.random.split(jax.random.key(0), STEPS)
        return lambda start, dts: jax.lax.scan(step, start, (dts, keys))[1].mean()

    run = lambda start, dts: ops.loop(step, start, dts)[1].mean()
    args = normal(n(8192)), torch.full((STEPS,), 0.01)
    return Program(run, args, in_jax=in_jax, tolerance=3e-2)


@program
def step_solve_kalman(ops, n):
    def run(seen, motion, sensor, drift, noise):
        def step(state, now):
            mean, spread = motion @ state[0], motion @ state[1] @ motion.T + drift
            shared = sensor @ spread
            gain = torch.linalg.solve(shared @ sensor.T + noise, shared).mT
            mean = mean + gain @ (now - sensor @ mean)
            return (mean, spread - gain @ shared), mean.clone()

        rows = seen.size(1)
        return ops.loop(step, (seen.new_zeros(rows, 4, 1), seen.new_zeros(rows, 4, 4)), seen)[1]

    def in_jax(jax):
        def run(seen, motion, sensor, drift, noise):
            def step(state, now):
                mean, spread = motion @ state[0], motion @ state[1] @ motion.T + drift
                shared = sensor @ spread
                gain = jax.numpy.linalg.solve(shared @ sensor.T + noise, shared).mT
                mean = mean + gain @ (now - sensor @ mean)
                return (mean, spread - gain @ shared), mean

            zeros = tuple(jax.numpy.zeros((seen.shape[1], 4, n), "f4") for n in (1, 4))
            return jax.lax.scan(step, zeros, seen)[1]

        return run

    args = normal(STEPS, n(512) + 1, 2, 1), 0.8 * torch.eye(4) + normal(4, 4) / 20, normal(2, 4)
    args += torch.eye(4) / 10, torch.eye(2)
    # The peers call LAPACK for each matrix.
    return Program(run, args, in_jax=in_jax, has_slow_peers=True, tolerance=1e-3)


@program
def step_complex_oscillators(ops, n):
    def run(drive, rates):
        def step(z, now):
            z = z * rates.exp() + now
            return z / (1 + z.abs()), z.abs()

        return ops.loop(step, rates.new_zeros(drive.shape[1:]), drive)[1]

    def in_jax(jax):
        def run(drive, rates):
            def step(z, now):
                z = z * jax.numpy.exp(rates) + now
                return z / (1 + abs(z)), abs(z)

            return jax.lax.scan(step, jax.numpy.zeros(drive.shape[1:], rates.dtype), drive)[1]

        return run

    args = normal(STEPS, n(32) + 1, 64), torch.complex(-torch.rand(64), normal(64))
    return Program(run, args, in_jax=in_jax)


@program
def step_sort_running_median(ops, n):
    def step(window, now):
        window = torch.cat((window[:, 1:], now[:, None]), 1)
        return window, window.sort(1).values[:, 4].clone()

    run = lambda x: ops.loop(step, x.new_zeros(x.size(1), 9), x)[1]
    # Each of them sorts the rows one by one.
    return Program(run, (normal(STEPS, n(1024)),), has_slow_peers=True)


@program
def step_cond_skipping_cell(ops, n):
    def with_branch(branch):
        def run(x, updates):
            def step(hidden, now):
                update, fade = lambda h: F.layer_norm(h + now[0], (64,)).tanh(), lambda h: 0.9 * h
                hidden = branch(now[1], update, fade, (hidden,))
                return hidden, hidden.clone()

            return ops.loop(step, torch.zeros_like(x[0]), (x, updates))[1]

        return run

    def in_jax(jax):
        def step(hidden, now):
            update = lambda h: jax.numpy.tanh(jax.nn.standardize(h + now[0]))
            return (jax.lax.cond(now[1], update, lambda h: 0.9 * h, hidden),) * 2

        return lambda *xs: jax.lax.scan(step, jax.numpy.zeros_like(xs[0][0]), xs)[1]

    plain = lambda holds, yes, no, operands: (yes if holds else no)(*operands)
    args = normal(STEPS, n(64) + 1, 64), torch.rand(STEPS) < 0.3
    return Program(with_branch(torch.cond), args, by_hand=lambda: with_branch(plain), in_jax=in_jax)


@program
def step_while_rows_collatz(ops, n):
    def step(x, count):
        return torch.where(x % 2 == 0, x // 2, 3 * x + 1), count + 1

    def in_jax(jax):
        def masked(state):
            (x, count), where = state, jax.numpy.where
            return where(x > 1, where(x % 2 == 0, x // 2, 3 * x + 1), x), count + (x > 1)

        goes_on = lambda state: (state[0] > 1).any()
        return lambda x: jax.lax.while_loop(goes_on, masked, (x, 0 * x))[1].astype("f4")

    run = lambda x: ops.repeat(lambda x, count: x > 1, step, (x, torch.zeros_like(x)))[1].float()
    return Program(run, (torch.randint(1, 10_000, (n(32768),)),), in_jax=in_jax)
