"""`lower_pointwise_subgraph` and the classes behind it, as users call them."""

import pytest
import torch
from torch import fx
from torch._higher_order_ops.foreach_map import foreach_map
from torch.fx.experimental.proxy_tensor import make_fx

import subgraph_lower
from subgraph_lower import (
    InputDescriptor,
    OpsHandler,
    PointwiseSubgraphLowering,
    SubgraphLoweringException,
    TracingOpsHandler,
    lower_pointwise_subgraph,
)
from subgraph_lower.testing import check

F32 = InputDescriptor(torch.float32, torch.device("cpu"))
I64 = InputDescriptor(torch.int64, "cpu")


def lowered(function, *inputs):
    return lower_pointwise_subgraph(fx.symbolic_trace(function), inputs)


def dynamo_graph(function, *args):
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(*args)
    return graphs[0]


class Formula(OpsHandler):
    def apply(self, op, *operands):
        return f"{op}({', '.join(operands)})"

    def constant(self, value, dtype):
        return str(value)

    def mul(self, a, b):
        return f"{a}*{b}"


def test_outputs_share_their_subexpressions():
    body = lowered(lambda a, b: ((a * b).exp() + 1, (a * b).exp() - b), F32, F32)
    assert [each.op for each in body.instructions] == ["mul", "exp", "constant", "add", "sub"]
    assert body.replay(Formula(), "a", "b") == ("add(exp(a*b), 1.0)", "sub(exp(a*b), b)")


def test_bodies_compare_by_code_and_not_by_where_it_came_from():
    body = lowered(lambda x: x * 2, F32)
    same = lower_pointwise_subgraph(make_fx(lambda y: torch.mul(y, 2))(torch.ones(3, 3)), [F32])
    assert body == same and hash(body) == hash(same)
    assert body != lowered(lambda x: x * 3, F32)
    ops = TracingOpsHandler()
    assert ops.finish(*body.replay(ops, ops.param(torch.float32))) == body


def test_descriptors_decide_promotion():
    body = lowered(lambda x, n: (x + n, n // 2, x > n), InputDescriptor(torch.float64), I64)
    assert body.result_dtypes == (torch.float64, torch.int64, torch.bool)
    assert lowered(lambda x: x + x, InputDescriptor(torch.bfloat16)).params == (torch.float32,)


def test_an_operator_with_two_results_is_unpacked():
    body = lowered(lambda x: torch.ops.aten.log_sigmoid_forward(x)[0], F32)
    assert body.result_dtypes == (torch.float32,) and body.having("log1p")


def test_a_captured_tensor_is_loaded_and_a_size_is_named():
    table = InputDescriptor(torch.float32, shape=(5, 2))
    size = InputDescriptor(torch.int64, size="length")
    text = str(lowered(lambda w, i, n: w[i][1] * n, table, I64, size))
    assert "load w[2*j" in text and "else bad_index" in text and "index_value length" in text


def test_the_interpreter_can_be_run_by_hand():
    lowering = PointwiseSubgraphLowering(make_fx(lambda x: [x.neg(), x])(torch.ones(())))
    x = lowering.ops.param(torch.float32)
    assert lowering.ops.finish(*lowering.run(x)).replay(Formula(), "x") == ("neg(x)", "x")


@torch.library.custom_op("subgraph_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


def mutating(x):
    return x.exp().add_(1)


def allocating(x):
    return x + torch.zeros(3)


def reducing(x):
    return x / x.sum()


def unknown(x):
    return opaque(x)


@pytest.mark.parametrize(
    ("function", "problem", "line", "advice"),
    [
        (mutating, "aten.add_.Tensor, which mutates", "x.exp().add_(1)", "returns a new value"),
        (allocating, "which creates a buffer", "x + torch.zeros(3)", "capture it"),
        (reducing, "aten.sum.default, which is not pointwise", "x / x.sum()", "outside"),
        (unknown, "opaque.default, which has no rule", "opaque(x)", "register_pointwise"),
    ],
)
def test_a_refusal_names_the_operator_the_line_and_a_way_forward(function, problem, line, advice):
    with pytest.raises(SubgraphLoweringException) as raised:
        lower_pointwise_subgraph(dynamo_graph(function, torch.ones(())), [F32])
    what, where, how = str(raised.value).splitlines()
    assert problem in what and advice in how
    assert where.strip().startswith("test_subgraph.py:") and line in where


def test_descriptors_must_fit_the_graph():
    with pytest.raises(ValueError, match="1 placeholders, but 2"):
        lowered(lambda x: x, F32, F32)
    with pytest.raises(SubgraphLoweringException, match="complex64"):
        lowered(lambda x: x, InputDescriptor(torch.complex64))


def lists():
    return [[torch.randn(shape) for shape in [(5, 7), (33,), ()]] for _ in range(2)]


def test_foreach_map_is_one_kernel_forward_and_backward():
    def step(xs, ys):
        return foreach_map(lambda x, y, rate: x - rate * y.tanh(), xs, ys, 0.5)

    xs, ys = lists()
    check(step, xs, ys, kernels=1, fallbacks=0)
    graph = subgraph_lower.lower(step, xs, [y.requires_grad_() for y in ys])
    assert len(graph.backward.kernels) == 1 and not graph.backward.fallbacks
    # Eager cannot differentiate foreach_map, so the derivative is written out.
    gradients = torch.autograd.grad(sum(each.sum() for each in graph(xs, ys)), ys)
    torch.testing.assert_close(list(gradients), [-0.5 / y.cosh() ** 2 for y in ys])


def test_a_foreach_map_that_is_not_pointwise_still_runs_and_is_reported():
    def step(xs, ys):
        return foreach_map(lambda x, y: x / (y * y).sum(), xs, ys)

    (fallback,) = check(step, *lists()).fallbacks
    assert "aten.sum.default, which is not pointwise" in fallback.reason
    with pytest.raises(subgraph_lower.FallbackError):
        subgraph_lower.lower(step, *lists(), strict=True)
