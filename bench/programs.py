"""The suite's programs. The first word of a name is its group.

Each is a function of `ops`, the scans and attention of whoever runs it, and of `n`, which scales
one size so that the work grows in proportion.
"""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from subgraph_lower import host_machine

PROGRAMS = {}


@dataclasses.dataclass
class Program:
    function: Callable
    args: tuple
    trains: bool = False  # A call also takes the gradient of each argument that requires one.
    by_hand: Callable | None = None  # Makes what an eager user would call in place of `function`.
    in_jax: Callable | None = None  # Makes the same function from the `jax` module.
    driver: Callable | None = None  # Wraps the compiled function in Python that is not compiled.
    network: torch.nn.Module | None = None  # In inference, compilers may freeze its weights.
    flops: int | None = 0  # Of the matrix products that cannot be avoided. None: count eager's.
    extra_bytes: int = 0  # What must be moved beside one pass over arguments and results.
    has_slow_peers: bool = False  # It only shows their slow path, and stays out of the means.
    tolerance: float = 1e-4
    norm: float = torch.inf  # In which errors are measured.


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def normal(*shape, grad=False, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


@program
def pointwise_geglu(ops, n):
    def geglu(x):
        gate, value = x.chunk(2, -1)
        return F.gelu(gate, approximate="tanh") * value

    return Program(geglu, (normal(n(640), 5120),))


@program
def pointwise_mish_odd_train(ops, n):
    args = normal(n(1009), 1021, grad=True), normal(1021, grad=True)
    return Program(lambda x, bias: F.mish(x + bias), args, trains=True)


@program
def pointwise_silu_bf16(ops, n):
    args = tuple(normal(n(768), 2816, dtype=torch.bfloat16) for _ in range(2))
    return Program(lambda gate, up: F.silu(gate) * up, args, tolerance=2e-2)


@program
def pointwise_rgb_narrow(ops, n):
    def standardize(pixels, mean, spread):
        return (pixels.float() / 255 - mean) / spread

    pixels = torch.randint(256, (n(1080), 720, 3), dtype=torch.uint8)
    return Program(standardize, (pixels, torch.rand(3), torch.rand(3) + 0.5))


@program
def pointwise_haversine_f64(ops, n):
    def distance(lat_a, lon_a, lat_b, lon_b):
        across = lat_a.cos() * lat_b.cos() * ((lon_b - lon_a) / 2).sin() ** 2
        return 12742 * (((lat_b - lat_a) / 2).sin() ** 2 + across).sqrt().asin()

    args = tuple(torch.rand(n(400_003), dtype=torch.float64) for _ in range(4))
    return Program(distance, args, tolerance=1e-12)


@program
def pointwise_heat_stencil(ops, n):
    def step(u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return 0.2 * (u[1:-1, 1:-1] + around)

    return Program(step, (normal(n(1500) + 2, 1403),))


@program
def reduce_softmax_odd(ops, n):
    args = normal(n(48), 197, 197), normal(197, 197)
    return Program(lambda scores, bias: (scores / 8 + bias).softmax(-1), args)


@program
def reduce_layer_norm_train(ops, n):
    args = normal(n(1576), 768, grad=True), normal(768, grad=True), normal(768, grad=True)
    return Program(lambda x, w, b: F.layer_norm(x, (768,), w, b), args, trains=True)


@program
def reduce_smoothed_loss_train(ops, n):
    args = normal(n(64), 50257, grad=True), torch.randint(50257, (n(64),))
    return Program(lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), args, trains=True)


@program
def reduce_unit_vectors_narrow(ops, n):
    return Program(lambda points: F.normalize(points, dim=-1), (normal(n(600_000), 3),))


@program
def reduce_column_moments_f64(ops, n):
    def moments(x):
        centred = x - x.mean(0)
        return centred.square().mean(0), (centred**3).mean(0)

    return Program(moments, (normal(n(10_000), 101, dtype=torch.float64),), tolerance=1e-10)


def compose(first, then):
    return first[0] * then[0], first[1] * then[0] + then[1]


def recurrence(ops, shape, dim, trains=False, dtype=torch.float32):
    gate = torch.rand(shape, dtype=dtype).requires_grad_(trains)
    return Program(
        lambda a, b: ops.scan(compose, (a, b), dim)[1],
        (gate, normal(*shape, grad=trains, dtype=dtype)),
        trains,
        in_jax=lambda jax: lambda a, b: jax.lax.associative_scan(compose, (a, b), axis=dim)[1],
    )


@program
def scan_gated_rnn_train(ops, n):
    return recurrence(ops, (8, n(256), 512), 1, trains=True)


@program
def scan_last_axis_odd(ops, n):
    return recurrence(ops, (n(3001), 499), 1)


@program
def scan_narrow_f64(ops, n):
    return recurrence(ops, (n(512), 256, 3), 1, dtype=torch.float64)


@program
def scan_state_space(ops, n):
    def layer(exp, scan):
        def apply(x, step, rate, write, read):
            pairs = exp(-step[..., None] * rate), (step * x)[..., None] * write[:, None]
            return (scan(pairs)[1] * read[:, None]).sum(-1)

        return apply

    length = n(256)
    shapes = [(length, 768), (length, 768), (768, 16), (length, 16), (length, 16)]
    return Program(
        layer(torch.exp, lambda pairs: ops.scan(compose, pairs, 0)),
        tuple(map(torch.rand, shapes)),
        in_jax=lambda jax: layer(jax.numpy.exp, lambda xs: jax.lax.associative_scan(compose, xs)),
    )


def attention(ops, shape, mask_mod, by_hand, score_mod=None, trains=False):
    batch, heads, length, dim = shape
    extent = None, None, length, length, torch.get_default_device()
    blocks = create_block_mask(mask_mod, *extent)
    keep = create_mask(mask_mod, *extent)
    products = 7 if trains else 2
    return Program(
        lambda q, k, v: ops.attend(q, k, v, score_mod, blocks),
        tuple(normal(*shape, grad=trains) for _ in range(3)),
        trains,
        by_hand=lambda: by_hand(keep),
        flops=2 * products * batch * heads * int(keep.sum()) * dim,
    )


def causal(b, h, i, j):
    return j <= i


def causal_sdpa(keep):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)


@program
def attention_causal(ops, n):
    return attention(ops, (1, n(12), 768, 64), causal, causal_sdpa)


@program
def attention_causal_train(ops, n):
    return attention(ops, (1, n(12), 512, 64), causal, causal_sdpa, trains=True)


@program
def attention_capped_odd(ops, n):
    def by_hand(keep):
        def attend(q, k, v):
            scores = 50 * (q @ k.mT / (50 * 80**0.5)).tanh()
            return scores.masked_fill(~keep, -torch.inf).softmax(-1) @ v

        return attend

    cap = lambda score, b, h, i, j: 50 * (score / 50).tanh()
    return attention(ops, (1, n(6), 777, 80), causal, by_hand, cap)


@program
def attention_window_train(ops, n):
    near = lambda b, h, i, j: (i - j).abs() <= 96
    by_hand = lambda keep: lambda q, k, v: F.scaled_dot_product_attention(q, k, v, keep)
    program = attention(ops, (1, n(4), 1536, 64), near, by_hand, trains=True)
    return dataclasses.replace(program, has_slow_peers=True)  # They compute every score.


@program
def attention_written_out_train(ops, n):
    def attend(q, k, v):
        return (q @ k.mT / 8).masked_fill(~keep, -torch.inf).softmax(-1) @ v

    keep, heads = torch.ones(512, 512, dtype=torch.bool).tril(), n(12)
    args = tuple(normal(1, heads, 512, 64, grad=True) for _ in range(3))
    return Program(attend, args, trains=True, flops=2 * 7 * heads * int(keep.sum()) * 64)


@program
def loop_delta_rule(ops, n, heads=8, width=32):
    def step(state, now):
        q, k, v, decay = now
        state = state * decay[..., None, None]
        error = v - (k[..., None] * state).sum(-2)
        state = state + k[..., None] * error[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    length = n(256)
    q, k, v = (F.normalize(normal(length, heads, width), dim=-1) for _ in range(3))
    shape = heads, width, width
    run = lambda *xs: ops.loop(step, xs[0].new_zeros(shape), xs)[1]
    in_jax = lambda jax: lambda *xs: jax.lax.scan(step, jax.numpy.zeros(shape, "f4"), xs)[1]
    return Program(run, (q, k, v, torch.rand(length, heads)), in_jax=in_jax)


@program
def loop_linear_attention_train(ops, n, heads=8, width=32):
    def step(state, now):
        q, k, v, gate = now
        state = gate[..., None] * state + k[..., None] * v[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    q, k, v = (normal(n(256), heads, width, grad=True) for _ in range(3))
    shape = heads, width, width
    run = lambda *xs: ops.loop(step, xs[0].new_zeros(shape), xs)[1]
    in_jax = lambda jax: lambda *xs: jax.lax.scan(step, jax.numpy.zeros(shape, "f4"), xs)[1]
    return Program(run, (q, k, v, torch.rand(q.shape).requires_grad_()), trains=True, in_jax=in_jax)


@program
def loop_elman_train(ops, n, batch=16, width=64):
    def run(x, weight):
        def step(hidden, now):
            hidden = (now + hidden @ weight).tanh()
            return hidden, hidden.clone()

        return ops.loop(step, x.new_zeros(batch, width), x)[1]

    def in_jax(jax):
        def run(x, weight):
            step = lambda hidden, now: (jax.numpy.tanh(now + hidden @ weight),) * 2
            return jax.lax.scan(step, jax.numpy.zeros_like(x[0]), x)[1]

        return run

    args = normal(n(128), batch, width, grad=True), (normal(width, width) / 16).requires_grad_()
    return Program(run, args, trains=True, in_jax=in_jax, flops=None)


@program
def loop_leaky_neurons(ops, n, count=4096):
    def step(potential, current):
        potential = 0.875 * potential + current
        fires = potential > 1
        return torch.where(fires, 0.0, potential), fires.float()

    def in_jax(jax):
        def step(potential, current):
            potential = 0.875 * potential + current
            fires = potential > 1
            return jax.numpy.where(fires, 0.0, potential), fires.astype("f4")

        return lambda currents: jax.lax.scan(step, jax.numpy.zeros_like(currents[0]), currents)[1]

    run = lambda currents: ops.loop(step, currents.new_zeros(count), currents)[1]
    return Program(run, (torch.rand(n(256), count),), in_jax=in_jax)


@program
def product_gated_mlp_bf16(ops, n):
    def layer(x, gate, up, down):
        return x + (F.silu(x @ gate) * (x @ up)) @ down

    weights = (normal(*shape) / 16 for shape in [(256, 768), (256, 768), (768, 256)])
    args = tuple(each.bfloat16() for each in (normal(n(1024), 256), *weights))
    is_emulated = not host_machine.cpu().has_bf16_dot
    return Program(layer, args, flops=None, has_slow_peers=is_emulated, tolerance=3e-2)


@program
def product_narrow_layers(ops, n):
    def field(points, first, second, last):
        return ((points @ first).tanh() @ second).tanh() @ last

    args = normal(n(40_000), 3), normal(3, 32), normal(32, 32) / 6, normal(32, 4)
    return Program(field, args, flops=None)


@program
def product_vocabulary_loss(ops, n):
    args = normal(n(512), 128), normal(8000, 128) / 11, torch.randint(8000, (n(512),))
    return Program(lambda x, table, y: F.cross_entropy(x @ table.T, y), args, flops=None)


@program
def product_vocabulary_loss_train(ops, n):
    x, table = normal(n(2048), 128, grad=True), (normal(8000, 128) / 11).requires_grad_()
    words = torch.randint(8000, x.shape[:1])
    loss = lambda x, table: F.cross_entropy(x @ table.T, words)
    return Program(loss, (x, table), trains=True, flops=None)


def optimizer(step, shapes, states):
    lists = tuple([torch.rand(shape) for shape in shapes] for _ in range(2 + states))
    written = (1 + states) * sum(each.nbytes for each in lists[0])
    return Program(step, lists, extra_bytes=written)


@program
def optimizer_adamw(ops, n):
    def step(weights, grads, first, second):
        torch._foreach_mul_(weights, 1 - 1e-4)
        torch._foreach_lerp_(first, grads, 0.1)
        torch._foreach_lerp_(second, torch._foreach_mul(grads, grads), 0.05)
        spread = torch._foreach_sqrt(second)
        torch._foreach_add_(spread, 1e-8)
        torch._foreach_addcdiv_(weights, first, spread, -1e-2)

    return optimizer(step, [(n(384), 384), (n(384),), (n(1536), 384), (n(1536),)] * 3, states=2)


@program
def optimizer_many_small(ops, n):
    def step(weights, grads, velocities):
        torch._foreach_mul_(velocities, 0.9)
        torch._foreach_add_(velocities, grads)
        torch._foreach_add_(weights, velocities, alpha=-0.1)

    return optimizer(step, [(n(size),) for size in (17, 64, 300, 1000)] * 16, states=1)
