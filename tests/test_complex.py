"""Complex numbers, computed as pairs of reals, against eager."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from loop_support import check

import subgraph_lower

STRICT = {"backend": "subgraph_lower", "options": {"strict": True}}


def rand(*shape, dtype=torch.complex128):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def rotary(z, w, x):
    turned = torch.view_as_complex(x[:, None].repeat(1, 2, 1).unflatten(-1, (-1, 2))) * w[:2]
    return torch.view_as_real(turned).flatten(2)


def written(z, w, x):
    z = z * w
    z[0] = x[1]
    z[1:, ::2] *= 2j
    z.imag[2] = 0
    return z


def mutated(z, w, x):
    with torch.no_grad():
        z.mul_(w)
    return x * 2


FUNCTIONS = {
    "arithmetic": lambda z, w, x: (z * w - x / z + 2j, (1 - z) / w * x, z.add(w, alpha=2 - 1j) / x),
    "real results": lambda z, w, x: (z.abs(), w.angle(), z == w, x != z, z.isnan(), z.isinf()),
    "functions": lambda z, w, x: (z.exp(), z.log(), z.sqrt(), z.sin(), z.cos(), z.tanh(), z.sgn()),
    "powers": lambda z, w, x: (z**2, z**3, z**-1, w**0.5, w.reciprocal(), torch.addcmul(z, w, z)),
    "made": lambda z, w, x: (torch.polar(x.abs(), x[0]), torch.complex(x[:, :1], x[0]), x * 1j),
    "filled": lambda z, w, x: (torch.full_like(z, 1j) + z.new_ones(4), torch.ones_like(z.real) * w),
    "chosen": lambda z, w, x: (
        torch.where(x > 0, z, x.detach()),
        z.masked_fill(x < 0, 3j),
        z.to(torch.cfloat),
    ),
    "parts": lambda z, w, x: ((z * w).real * z.conj().imag, (z.mT * 2).imag.T.flatten() + 1),
    "aliases": lambda z, w, x: (y := z.mT * 2, y.real, y[1:].conj(), y.conj().imag, z.imag, y.T),
    "one part": lambda z, w, x: ((z * w).real, torch.view_as_real(z + 1)),
    "moved": lambda z, w, x: (torch.cat([z, x]).roll(1, 0), F.pad(z, (1, 0)), z.flip(0).tril()),
    "pieces": lambda z, w, x: [a * b for a, b in itertools.pairwise((z * w).unbind(1))],
    "unsafe pieces": lambda z, w, x: [piece * 2 for piece in (z * w).real.unsafe_chunk(2, 1)],
    "summed": lambda z, w, x: (z.sum(), z.mean(0), z.cumsum(1), z[:, torch.arange(5) % 3]),
    "rotary": rotary,
    "written": written,
    "mutated": mutated,
}
IN_ATEN = {
    "transform": lambda z, w, x: torch.fft.ifft(torch.fft.fft(x) * w.conj()).real.square(),
    "product": lambda z, w, x: ((z * x).mH @ (z + w)).abs(),
    "no formula": lambda z, w, x: (z * x).T[1:].asinh() * 2,
}
LAYOUTS = {
    "plain": lambda: (rand(3, 4), rand(4), rand(3, 4, dtype=torch.float64)),
    "odd": lambda: (rand(4, 6).T[::2], rand(4).conj(), rand(3, 4, dtype=torch.float32)),
}


def facts(function, args):
    """Values, gradients, strides, lazy signs, aliasing and the arguments afterwards."""
    results = function(*args)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    losses = [(x * torch.randn(x.shape, dtype=x.dtype)).real.sum() for x in results if x.grad_fn]
    grads = torch.autograd.grad(sum(losses), args, materialize_grads=True)
    memory = [x.untyped_storage().data_ptr() for x in (*args, *results)]
    layouts = [(*x.squeeze().stride(), x.is_conj(), x.is_neg()) for x in results]
    return results, grads, layouts, list(map(memory.index, memory)), args


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*FUNCTIONS, *IN_ATEN])
@pytest.mark.sampled(8)
def test_all_that_a_caller_sees_is_eagers(name, layout):
    function, found = (FUNCTIONS | IN_ATEN)[name], []
    arguments = lambda: [x.detach().requires_grad_() for x in LAYOUTS[layout]()]
    graph = subgraph_lower.lower(function, *arguments(), dynamic=layout == "odd")
    for run in graph.evaluate, function:
        torch.manual_seed(0)
        found.append(facts(run, arguments()))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)
    if name in FUNCTIONS and layout == "plain":
        assert not graph.fallbacks and not graph.backward.fallbacks


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.sampled(1)
def test_infinities_zeros_and_extremes(dtype):
    info = torch.finfo(dtype)
    parts = [0.0, -0.0, 1.5, -0.7, math.inf, -math.inf, math.nan, info.max / 9, info.tiny * 9]
    z = torch.tensor([complex(*pair) for pair in itertools.product(parts, parts)], dtype=dtype)

    def fn(z):
        tame, w = z.real.abs() < 2, z.new_full((), 1 + 2j)
        binary = z + w, w + z, w - z, z * w, z * 2, z / 2, w / z, z / w
        return *binary, z.abs(), z.angle(), z.log(), z.sqrt(), z.reciprocal(), z[None].exp() * tame

    in_parts = lambda xs: [
        torch.view_as_real(torch.where(x.isnan(), math.nan, x).cdouble()) for x in xs
    ]
    got, want = in_parts(subgraph_lower.lower(fn, z)(z)), in_parts(fn(z))
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(1)
def test_a_loop_over_complex_state_is_one_kernel(dynamic):
    def fn(scan, x, w, start):
        def step(z, now):
            z = (z @ w + now.conj()).tanh() / (1 + z.abs())
            return z, (z.imag, z * w[0])

        return scan(step, start.conj(), x.conj(), dim=1)

    check(fn, (rand(2, 5, 3), rand(3, 3), rand(2, 3)), dynamic=dynamic, **STRICT)


def test_branches_and_conditions():
    def fn(z, w):
        (z,) = torch.while_loop(lambda z: z.abs().sum() > 1, lambda z: (z * w.sgn() / 2,), (z,))
        return torch.cond(z.real.sum() > 0, lambda z: z * w, lambda z: z.conj() + 1, (z,))

    args = rand(2, 3).detach(), rand(6).detach()[::2]
    torch.testing.assert_close(torch.compile(fn, **STRICT)(*args), fn(*args))
