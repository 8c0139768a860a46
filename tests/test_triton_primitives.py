"""Every primitive and conversion as Triton prints it, against its meaning in torch."""

import contextlib
import itertools
import math

import mpmath
import pytest
import sympy
import torch
from triton_support import DEVICE

from subgraph_lower.index import FloorDiv, Mod, as_expr
from subgraph_lower.ir import (
    PRIMITIVES,
    Axis,
    Buffer,
    KernelStep,
    Loop,
    Nest,
    Program,
    TracingOpsHandler,
    arguments_of,
    axis_variable,
)
from subgraph_lower.ir.dtypes import NAMES
from subgraph_lower.ir.primitives import BASIC, ELEMENTARY, SPECIAL
from subgraph_lower.options import Options
from subgraph_lower.targets import TARGETS
from subgraph_lower.testing.simulation import simulating

AT = axis_variable(0)
EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.5,
    0.1,
    1e-40,
    -7.0,
    100.3,
    math.inf,
    -math.inf,
    math.nan,
]


@pytest.fixture(autouse=True, params=["interpreted", "simulated"])
def engine(request):
    """The interpreter's math functions are torch's, and the simulator runs libdevice's own code."""
    with simulating("sm_90") if request.param == "simulated" else contextlib.nullcontext():
        yield request.param


def run(inputs, formulas, architecture="sm_90"):
    """One kernel that stores each `formula(ops, *values)`, given with the dtype to store it as."""
    count = as_expr(len(inputs[0]))
    buffer = lambda name, dtype: Buffer(name, dtype, DEVICE, (count,), (sympy.S.One,))
    ops = TracingOpsHandler()
    tensors = {buffer(f"x{n}", x.dtype): x.to(DEVICE) for n, x in enumerate(inputs)}
    values = [ops.load(each, AT) for each in tensors]
    for number, (dtype, formula) in enumerate(formulas):
        result = buffer(f"y{number}", dtype)
        tensors[result] = torch.empty(len(inputs[0]), dtype=dtype, device=DEVICE)
        ops.store(result, AT, formula(ops, *values))
    axes, options, target = (Axis(AT, count),), Options(target="triton"), TARGETS["triton"]
    program = Program("test", (), (), {}, (Nest.of(axes, [Loop(axes, ops.finish())]),), ())
    kernel = KernelStep("kernel", target.arrange(target.plan(program, options).steps, None))
    sources = target.emit([kernel])
    assert sources["kernel"].compile_for(architecture).registers > 0
    target.load([kernel], sources, options)["kernel"](*map(tensors.get, arguments_of(kernel)[0]))
    return [tensor.cpu() for tensor in tensors.values()][len(inputs) :]


def samples(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        return torch.tensor(EDGES, dtype=torch.float64).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, 7, -7, 12, 31, 64, -64, limits.min, limits.max]).to(dtype)


def pairs(left, right):
    return [each.flatten() for each in torch.meshgrid(left, right, indexing="ij")]


def apply_each(names, a, b, architecture="sm_90"):
    """Yields each primitive's name, what the kernel gave, and what torch gives."""
    operands = lambda name, a, b: (a < b, a, b) if name == "where" else (a, b, b)
    taken = lambda name, a, b: operands(name, a, b)[: PRIMITIVES[name].arity]
    expected = [PRIMITIVES[name].meaning(*taken(name, a, b)) for name in names]
    formula = lambda name: lambda ops, a, b: ops.apply(name, *taken(name, a, b))
    formulas = [(each.dtype, formula(name)) for name, each in zip(names, expected)]
    return zip(names, run([a, b], formulas, architecture), expected)


def assert_close(name, got, expected, tolerance=0.0, floor=0.0):
    message = lambda text: f"{name}: {text}"
    torch.testing.assert_close(
        got, expected, rtol=tolerance, atol=floor, equal_nan=True, msg=message
    )


@pytest.mark.parametrize("dtype", sorted(BASIC["where"].dtypes, key=str), ids=str)
def test_basic_primitives_are_exact(dtype):
    a, b = pairs(samples(dtype), samples(dtype))
    names = [n for n, each in PRIMITIVES.items() if dtype in each.dtypes and n in (*BASIC, "gcd")]
    for name, got, expected in apply_each(names, a, b):
        defined = torch.ones_like(a, dtype=torch.bool)
        if name in ("truncdiv", "floordiv"):
            defined = b != 0
        elif name == "sqrt":  # torch's comes from MKL, which rounds wrongly on some processors
            roots = [math.sqrt(x) if x >= 0 else math.nan for x in a.tolist()]
            expected = torch.tensor(roots, dtype=torch.float64).to(dtype)
        elif name == "gcd":
            defined = (a.abs() >= 0) & (b.abs() >= 0)
        assert_close(name, got[defined], expected[defined], 1e-6 * (name == "fma"))
        if dtype.is_floating_point and name not in ("maximum", "minimum", "fma"):
            assert_close(name, 1 / got, 1 / expected)  # the sign of zero


@pytest.mark.parametrize(
    ("dtype", "architecture"), [(torch.float32, "gfx942"), (torch.float64, "sm_90")], ids=str
)
def test_elementary_functions(dtype, architecture):
    a, b = pairs(samples(dtype), samples(dtype)[:9])
    for name, got, expected in apply_each(list(ELEMENTARY), a, b, architecture):
        if name == "fmod":  # torch's vector code gives NaN where the quotient overflows
            got = got.where((a / b).isfinite() | (a / b.double()).isinf(), expected)
        assert_close(name, got, expected, 8 * torch.finfo(dtype).eps, torch.finfo(dtype).tiny)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.sampled(1)
def test_special_functions_of_one_argument(dtype):
    x = torch.cat(
        [torch.linspace(-12.03, 12.1, 90), torch.rand(16) ** 8, torch.tensor([70.0, 1e-30])]
    )
    x = torch.cat([x, torch.tensor([0.0, 1.0, -3.0, math.nan])]).to(dtype)
    names = [name for name, each in SPECIAL.items() if each.arity == 1]
    for name, got, _ in apply_each(names, x, x):
        expected = SPECIAL[name].meaning(x.double()).to(dtype)
        if name == "airy_ai":  # torch's own is good to about 1e-6 only, as are its J and Y
            expected[:-1] = torch.tensor(
                [float(mpmath.airyai(n)) for n in x[:-1].tolist()], dtype=dtype
            )
        tolerance = 1e-5 if dtype == torch.float32 or name.startswith("bessel") else 1e-10
        assert_close(name, got, expected, tolerance, tolerance / 10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_orthogonal_polynomials(dtype):
    x = torch.tensor([-1.5, -1.0, -0.3, 0.0, 0.25, 0.9, 1.0, 2.0], dtype=dtype)
    x, n = pairs(x, torch.tensor([-1, 0, 1, 2, 3.7, 6, 9, 12], dtype=dtype))
    for result in apply_each([name for name in SPECIAL if "polynomial" in name], x, n):
        assert_close(*result, *[1e-4 if dtype == torch.float32 else 1e-12] * 2)


def test_special_functions_of_two_arguments():
    numbers = [-2.5, -1.0, 0.0, 0.01, 0.7, 1.0, 2.0, 3.0, 17.5, 20000.0, 20150.0]
    a, b = pairs(*[torch.tensor(numbers, dtype=torch.float64)] * 2)
    for result in apply_each(["igamma", "igammac", "zeta"], a, b):
        assert_close(*result, 1e-8, 1e-12)


def test_polygamma():
    x = torch.linspace(-3.3, 20, 64, dtype=torch.float64)
    formula = lambda n: lambda ops, x: ops.polygamma(n, x)
    for n, got in enumerate(run([x], [(x.dtype, formula(n)) for n in (1, 2, 3)]), 1):
        assert_close(n, got, torch.polygamma(n, x), 1e-8)


def test_conversions_between_all_dtypes():
    values = torch.tensor([0, 0.5, 1, 1.00390625, 1.01171875, 2.7, 100.9, 127], dtype=torch.float64)
    inputs = [values.to(t) if t.is_floating_point else samples(t).repeat(4)[-8:] for t in NAMES]
    cases = list(itertools.product(range(len(inputs)), NAMES))
    formula = lambda n, dtype: lambda ops, *xs: ops.cast(xs[n], dtype)
    for (n, dtype), got in zip(cases, run(inputs, [(t, formula(n, t)) for n, t in cases])):
        assert_close(f"{inputs[n].dtype} to {dtype}", got, inputs[n].to(dtype))


def test_bitcasts():
    x = torch.tensor([1.5, -0.0, 3.25, -math.inf])
    cases = [(torch.int32, torch.float32), (torch.int16, torch.bfloat16), (torch.int16, torch.half)]
    formula = lambda case: lambda ops, x: ops.bitcast(x, *case)
    for (dtype, source), got in zip(cases, run([x], [(c[0], formula(c)) for c in cases])):
        assert torch.equal(got, x.to(source).view(dtype))


def test_constants_keep_every_bit():
    cases = [
        (0.1, torch.float64),
        (-0.0, torch.float64),
        (-0.0, torch.float32),
        (1e-42, torch.float32),
    ]
    cases += [(-(2**63), torch.int64), (2**31, torch.int64), (200, torch.uint8), (True, torch.bool)]
    formula = lambda case: lambda ops, x: ops.constant(*case)
    for (value, dtype), got in zip(
        cases, run([torch.ones(2)], [(c[1], formula(c)) for c in cases])
    ):
        expected = torch.full((2,), value, dtype=dtype)
        assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


def test_indices_divide_downwards_and_widen():
    at = torch.arange(128)
    cases = {FloorDiv(AT - 64, 32): (at - 64) // 32, Mod(AT - 64, 32): (at - 64) % 32}
    cases[AT * 2**40 + 1] = at * 2**40 + 1
    formula = lambda index: lambda ops, x: ops.index_value(index)
    for got, expected in zip(run([at], [(at.dtype, formula(i)) for i in cases]), cases.values()):
        assert torch.equal(got, expected)
