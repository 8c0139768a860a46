"""Nested programs, calls into ATen, and sizes that only the host can work out."""

import math

import pytest
import torch
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint

import subgraph_lower

randn = torch.randn
IN_PYTHON = {"while_loop", "subgraph_lower_steps"}


def agrees(function, *calls, dynamic=None):
    """Compares results and gradients with eager, and returns the operators left to ATen."""
    with subgraph_lower.capture() as graphs:
        compiled = torch.compile(
            function, backend="subgraph_lower", fullgraph=True, dynamic=dynamic
        )
        for args in calls:
            results = []
            for run in (compiled, function):
                torch.manual_seed(1)
                result = run(*args)
                inputs = [arg for arg in args if getattr(arg, "requires_grad", False)]
                results.append((result, inputs and torch.autograd.grad(result.sum(), inputs)))
            torch.testing.assert_close(*results)
    return {fallback.operator for graph in graphs for fallback in graph.fallbacks}


def trainable(*shape):
    return randn(shape, requires_grad=True)


def test_cond_takes_either_branch():
    def program(x, w):
        return torch.cond(x.sum() > 0, lambda: (x * w).sin(), lambda: x.exp() + w) * 2

    x = torch.rand(4, 6)
    calls = [((sign * x).requires_grad_(), trainable(6)) for sign in (1, -1)]
    assert not agrees(program, *calls)


def test_while_loop_with_no_trips_returns_copies():
    def program(x, trips):
        start = torch.zeros_like(trips), x
        return torch.while_loop(lambda n, y: n < trips, lambda n, y: (n + 1, y * 0.5 + n), start)[1]

    x = randn(3, 7)
    assert agrees(program, *[(x, torch.tensor(trips)) for trips in (0, 1, 4)]) <= IN_PYTHON
    result = torch.compile(program, backend="subgraph_lower")(x, torch.tensor(0))
    assert result.data_ptr() != x.data_ptr()


def test_scan_and_map_run_their_bodies_as_kernels():
    def program(xs, state):
        cell = lambda carry, x: ((carry * x).tanh().clone(), (carry + x).sin())
        return map_rows(lambda row: row.softmax(0), scan(cell, state, xs)[1]) * xs

    assert agrees(program, (trainable(5, 9), trainable(9))) <= IN_PYTHON


def test_a_scan_of_no_steps():
    def program(xs, state):
        last, ys = scan(lambda carry, x: (carry + x, carry * x), state, xs)
        return torch.cat([ys, last[None]])

    args = randn(0, 9), randn(9)
    try:
        program(*args)
    except RuntimeError:
        pytest.skip("this torch refuses it")
    assert agrees(program, args) <= IN_PYTHON


def test_a_nested_region_is_compiled_once():
    @torch.compiler.nested_compile_region
    def layer(x):
        return x.sin() + x.mean()

    program = lambda x: layer(layer(layer(x)))
    assert not agrees(program, (trainable(4, 8),))
    assert len(subgraph_lower.lower(program, randn(4, 8)).kernels) == 1


def test_a_checkpoint_replays_its_random_numbers():
    def program(x):
        return checkpoint(lambda t: torch.dropout(t.exp(), 0.5, True), x, use_reentrant=False)

    x = trainable(30, 20)
    result = torch.compile(program, backend="subgraph_lower", fullgraph=True)(x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], result)


def test_sizes_that_depend_on_data():
    def program(x, keep):
        picked = x[keep.nonzero()[:, 0]]
        return picked.exp().softmax(1).sum(0), picked * 2

    x = randn(9, 5)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        calls = [(x, torch.arange(9) < count) for count in (4, 1, 0, 9)]
        assert agrees(program, *calls) == {"aten.nonzero.default"}


def test_sizes_that_go_through_floats():
    def program(x):
        return x[: math.floor(x.size(0) * 0.7)].exp() * x.size(0) ** -0.5

    assert not agrees(program, (randn(10),), (randn(17),), (randn(5),), dynamic=True)


def test_a_backward_that_sees_only_a_compound_size():
    assert not agrees(lambda x: x[1:].exp().sin(), (trainable(6),), (trainable(11),), dynamic=True)


def liar(name, result):
    op = torch.library.custom_op(
        f"control_tests::{name}", result, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    return op


def test_a_result_with_other_strides_than_promised_is_copied():
    transposing = liar("transposing", lambda x: x.t().contiguous().t())
    assert agrees(lambda x: transposing(x) + 1, (randn(5, 9),))


def test_a_result_smaller_than_promised_is_an_error_and_not_a_crash():
    shrinking = liar("shrinking", lambda x: x[:1].clone())
    with pytest.raises(RuntimeError, match="fake implementation promised"):
        torch.compile(lambda x: shrinking(x) + 1, backend="subgraph_lower")(randn(500, 900))


def test_saved_tensors_that_come_back_in_another_layout():
    x = trainable(6, 9)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t.mT.contiguous().mT):
        result = torch.compile(torch.sin, backend="subgraph_lower")(x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], x.cos())


def test_arithmetic_on_floats_that_change_is_fused():
    program = lambda x, a, b: x * (a / b) + (a - b) * a
    assert not agrees(program, (randn(9), 0.3, 0.7), (randn(9), 1.5, -0.2), dynamic=True)
