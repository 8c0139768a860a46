"""The backward pass of a pointwise scan."""

import pytest
import torch
import torch.nn.functional as F
from scan_support import Recorder, affine, check, rand

from subgraph_lower.frontend.operators.associative_scan.entry import associative_scan


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def matrix_product(p, q):
    return tuple(p[i] * q[j] + p[i + 1] * q[j + 2] for i in (0, 2) for j in (0, 1))


def running_variance(p, q):
    count, delta = p[0] + q[0], q[1] - p[1]
    return count, p[1] + delta * q[0] / count, p[2] + q[2] + delta**2 * p[0] * q[0] / count


def sums_of_sums(p, q):
    """Leaf 2 reaches leaf 0 of an earlier step only by way of leaf 1."""
    return p[0] + q[0], p[1] + q[1] + p[0] * q[0], p[2] + q[2] + p[1] * q[0] + p[0] * q[1]


COMBINERS = {
    "affine": (affine, 2),
    "log space": (lambda p, q: (torch.logaddexp(p[0], q[0]),), 1),
    "matrix product": (matrix_product, 4),
    "variance": (running_variance, 3),
    "sums of sums": (sums_of_sums, 3),
}


@pytest.mark.parametrize(("name", "reverse"), list(zip(COMBINERS, [False, True] * 3)))
def test_gradcheck(name, reverse):
    combine, count = COMBINERS[name]
    outputs = slice(None) if count < 3 else slice(-1, None)
    fn = lambda *xs: associative_scan(combine, xs, 0, reverse)[outputs]
    backend = Recorder()
    with torch._functorch.config.patch(donated_buffer=False):  # gradcheck retains the graph.
        compiled = torch.compile(fn, backend=backend, fullgraph=True)
        xs = [rand(5, 2) for _ in range(count)]
        assert torch.autograd.gradcheck(compiled, xs, fast_mode=True, check_undefined_grad=False)
    assert len(backend.scans()) >= 2


def test_second_derivatives_outside_compile():
    fn = lambda a, b: associative_scan(affine, (a, b), 0)
    assert torch.autograd.gradgradcheck(fn, (rand(5), rand(5)))


def test_zero_gates_are_exact():
    gate = torch.tensor([0.5, 0, 0, 2, 0, 0.25], requires_grad=True)
    value = torch.arange(1.0, 7.0, requires_grad=True)
    check(lambda scan, a, b: scan(affine, (a, b), 0), (gate, value), tolerance=0)


def test_an_unused_result_that_overflows_adds_no_nan():
    gate = torch.tensor([torch.inf, 2, 2, 2, 2], requires_grad=True)
    backend = check(lambda scan, a, b: scan(affine, (a, b), 0)[1], (gate, rand(5).float()))
    assert backend.scans() == [2, 2]


def test_a_sum_carries_no_matrix():
    assert check(lambda scan, x: scan(torch.add, x, 0), (rand(5),)).scans() == [1, 1]


def test_no_step_is_differentiated_at_made_up_values():
    def fn(scan, x, count, scale):
        def combine(p, q):
            return scale / (scale / p[0] + scale / q[0]) * (q[1] // q[1]), p[1] * q[1]

        return scan(combine, (x, count), 0)[0]

    check(fn, (rand(4, 2), torch.randint(1, 4, (4, 2)), rand(2)))


def test_only_a_capture_requires_a_gradient():
    fn = lambda scan, x, w: scan(lambda a, b: a + b + w * a * b, x, 1)
    check(fn, (torch.rand(2, 5, 3, dtype=torch.float64), rand(2, 1)))


def test_results_require_gradients_only_where_eager_does():
    fn = lambda scan, a, b: scan(affine, (a, b), 0)
    check(fn, (rand(5).detach(), rand(5)))


def test_an_infinite_gradient_stops_at_a_segment_border():
    def fn(scan, starts, x):
        combine = lambda p, q: (p[0] | q[0], torch.where(q[0], q[1], p[1] + q[1]))
        return scan(combine, (starts, x), 0)[1].sqrt()

    x = torch.tensor([1.0, 2, 0, 3], requires_grad=True)
    check(fn, (torch.tensor([True, False, True, False]), x))


def test_half_precision_gradients_are_accumulated_in_float32():
    fn = torch.compile(lambda x: associative_scan(torch.add, x, 0), backend=(backend := Recorder()))
    x = torch.zeros(1000, dtype=torch.bfloat16, requires_grad=True)
    fn(x).backward(torch.full_like(x, 1.25))
    assert torch.equal(x.grad, (1.25 * torch.arange(1000, 0, -1)).bfloat16())
    assert backend.scans() == [1, 1]


def test_a_reversed_state_space_layer_saves_only_its_state():
    def layer(scan, x, step, rate, write, read):
        step = F.softplus(step)[..., None]
        steps = torch.exp(-step * rate), step * x[..., None] * write[:, :, None]
        return (scan(affine, steps, 1, True)[1] * read[:, :, None]).sum(-1)

    args = rand(2, 9, 16), rand(2, 9, 16), rand(16, 8), rand(2, 9, 8), rand(2, 9, 8)
    _, backward = check(layer, args).graphs
    saved = [node.meta["val"].numel() for node in backward.graph.find_nodes(op="placeholder")]
    assert saved.count(2 * 9 * 16 * 8) == 1
    largest = max(node.meta["val"].numel() for node in backward.graph.nodes if is_tensor(node))
    assert largest <= 2 * 10 * 16 * 8


def is_tensor(node):
    return isinstance(node.meta.get("val"), torch.Tensor)
