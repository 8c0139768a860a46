"""Every pointwise rule against eager, on a grid of ordinary and extreme values."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from rule_support import assert_close, assert_like_eager, lowered
from torch import fx
from torch.utils import _pytree as pytree

from subgraph_lower.frontend.decompositions.table import decompositions
from subgraph_lower.lowering.registry import LOOPS, POINTWISE, signature_problem

aten = torch.ops.aten
INF, NAN = math.inf, math.nan
FLOATS = [0.0, -0.0, 0.25, -0.5, 1.0, -1.0, 2.0, 2.5, 3.0, -3.0, -7.5, 30.0, -110.0, INF, -INF, NAN]
INTEGERS = [1, -1, 2, 3, -4, 7, 9, 64, 127, -127]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8, torch.uint8]
REQUIRED = {"float": 0.5, "int": 2, "bool": False, "Optional[str]": "floor", "List[int]": [3]}


def test_every_rule_takes_its_operators_arguments():
    formulas = dict(LOOPS)
    for op, rule in POINTWISE.items():
        formulas[op] = functools.partial(rule.formula, None) if rule.wants_dtype else rule.formula
        formulas[op].__name__ = rule.formula.__name__
    assert [p for op, rule in formulas.items() if (p := signature_problem(rule, op))] == []


def functional_pointwise_overloads():
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::"):
            continue
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        split_by_torch = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        gives_tensors = all(str(each.type) == "Tensor" for each in op._schema.returns)
        is_functional = gives_tensors and not op._schema.is_mutable
        if torch.Tag.pointwise in op.tags and is_functional and not split_by_torch:
            yield op


def test_every_functional_pointwise_overload_is_covered():
    overloads = set(functional_pointwise_overloads())
    assert len(overloads) > 200
    assert sorted(map(str, overloads - POINTWISE.keys() - decompositions().keys())) == []


def arguments_for(op, dtype):
    """Each tensor gets an axis of its own, so that every combination of values occurs."""
    values = FLOATS if dtype.is_floating_point else INTEGERS
    if op.overloadpacket.__name__.endswith("backward"):
        # Eager's vector and scalar loops disagree with each other on the other values.
        values = [value for value in values if math.isfinite(value)]
    if op is aten.logit_backward.default:  # and on the sign of the infinity at -0.0
        values = [value for value in values if str(value) != "-0.0"]
    tensors = [each.name for each in op._schema.arguments if "Tensor" in str(each.type)]
    grids = torch.meshgrid([torch.tensor(values)] * len(tensors), indexing="ij") if tensors else ()
    given = {name: grid.to(dtype).contiguous() for name, grid in zip(tensors, grids)}
    for each in op._schema.arguments:
        if each.name in ("mask", "condition"):
            given[each.name] = given[each.name] > 0
        elif "number" in str(each.type):
            given[each.name] = {"min": -1, "min_val": -1}.get(each.name, 3)
        elif each.name not in given and not each.has_default_value():
            given[each.name] = REQUIRED[str(each.type)]
    return given


def one_node(op, given, result):
    graph, inputs = fx.Graph(), {}
    for name, value in given.items():
        if isinstance(value, torch.Tensor):
            inputs[name] = graph.placeholder(f"{name}_")
            inputs[name].meta["val"] = value
    node = graph.call_function(op, kwargs=given | inputs)
    node.meta["val"] = result
    graph.output(node)
    return fx.GraphModule({}, graph), [given[name] for name in inputs]


def by_scalar_loop(op, given):
    """Eager's answer without its vector code and oneDNN, whose edge cases vary by processor."""
    spread = lambda x: torch.stack([x, x], -1)[..., 0]
    return op(**pytree.tree_map_only(torch.Tensor, spread, given))


def takes_a_grid(op):
    return (
        op.namespace == "aten" and op is not aten.fill.Tensor and op is not aten.masked_fill.Tensor
    )


@pytest.mark.parametrize("op", sorted(filter(takes_a_grid, POINTWISE), key=str), ids=str)
def test_rule_matches_eager(op):
    compared = 0
    for dtype in [*DTYPES, torch.bool]:
        given, left_to_aten = arguments_for(op, dtype), set()
        try:
            want = by_scalar_loop(op, given)
        except RuntimeError:
            continue  # eager does not take this dtype
        module, inputs = one_node(op, given, want)
        got = lowered(module, left_to_aten)(inputs)
        try:
            assert_close(pytree.tree_leaves(got), pytree.tree_leaves(want))
        except AssertionError as error:
            raise AssertionError(f"in {dtype}: {error}") from None
        assert not left_to_aten or dtype == torch.uint8  # which a bound of -1 does not fit
        compared += 1
    assert compared


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 5, 8, 9, -1, -2, -3, 0.5, -0.5, 1.5])
def test_constant_powers(exponent):
    assert_like_eager(lambda x: x**exponent, torch.tensor(FLOATS))


@pytest.mark.parametrize("divisor", [1, 4, 7, -4, 0.25, 0.1, 2.0**121, INF])
def test_constant_divisors_are_exact(divisor):
    def fn(x, n):
        return x / divisor, x // divisor, x % divisor, n // divisor, n % divisor

    assert_like_eager(fn, torch.tensor(FLOATS), torch.tensor(INTEGERS), exact=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_ends_of_each_float_format(dtype):
    def fn(x, n):
        return x.frexp(), x.nan_to_num(), x[:, None].nextafter(x), torch.ldexp(x[:, None], n)

    info = torch.finfo(dtype)
    x = torch.tensor([info.max, info.tiny, -info.tiny / 4, *FLOATS], dtype=dtype)
    assert_like_eager(fn, x, torch.tensor([0, 3, -9]), exact=True)


def test_half_precision_quotients_round_before_they_are_truncated():
    a, b = torch.arange(1, 200).bfloat16()[:, None], torch.linspace(0.1, 3, 30).bfloat16()
    assert_like_eager(lambda a, b: torch.div(a, b, rounding_mode="trunc"), a, b, exact=True)


def test_tanh_gelu_and_options_of_activations():
    def fn(x):
        curves = F.gelu(x, approximate="tanh"), F.elu(x, 0.5), F.celu(x, 0.3), F.softplus(x, 2, 4)
        return curves, F.mish(x), F.silu(x), F.logsigmoid(x), F.hardswish(x), (x / 4).logit(0.1)

    assert_like_eager(fn, torch.tensor([v for v in FLOATS if math.isfinite(v)]).requires_grad_())
