"""Small factorisations and solves, against eager."""

import pytest
import torch
from loop_support import check
from rule_support import assert_like_eager
from torch import linalg

import subgraph_lower


def matrices(*shape, dtype=torch.float64):
    """Far from singular, and with the large entries off the diagonal, so that rows must swap."""
    return (3 * torch.eye(*shape[-2:]).roll(1, 0) + torch.randn(shape) / 2).to(dtype)


def positive(a):
    return a @ a.mT + torch.eye(a.size(-1))


def triangular(upper, left, unit):
    def solve(a, b):
        a, b = a + 9 * torch.eye(a.size(-1)), b if left else b.mT
        return linalg.solve_triangular(a, b, upper=upper, left=left, unitriangular=unit)

    return solve


def lu_solve(left, adjoint):
    factor = lambda a: linalg.lu_factor_ex(a)[:2]
    return lambda a, b: linalg.lu_solve(*factor(a), b if left else b.mT, left=left, adjoint=adjoint)


FUNCTIONS = {
    "solve": lambda a, b: linalg.solve_ex(a, b),
    "solve on the right": lambda a, b: linalg.solve_ex(a, b.mT, left=False),
    "solve for a vector": lambda a, b: linalg.solve_ex(a, b.flatten(0, -3)[0, :, 0]),
    "solve for vectors": lambda a, b: linalg.solve_ex(a, a[..., 0] * b.sum()),
    "inv": lambda a, b: (*linalg.inv_ex(a), b * 2),
    "det": lambda a, b: (linalg.det(a), b * 2),
    "slogdet": lambda a, b: (*linalg.slogdet(a), b * 2),
    "cholesky": lambda a, b: (*linalg.cholesky_ex(positive(a)), b * 2),
    "upper cholesky": lambda a, b: (*linalg.cholesky_ex(positive(a).triu(), upper=True), b * 2),
    "cholesky_solve": lambda a, b: torch.cholesky_solve(b, positive(a)),
    "upper cholesky_solve": lambda a, b: torch.cholesky_solve(b, positive(a), upper=True),
    "lu": lambda a, b: (*linalg.lu(a), *linalg.lu(b), *linalg.lu(b.mT)),
    "lu_factor": lambda a, b: (*linalg.lu_factor_ex(a), *linalg.lu_factor_ex(b)),
    **{f"lu_solve {n:02b}": lu_solve(n & 1 > 0, n & 2 > 0) for n in range(4)},
    **{f"triangular {n:03b}": triangular(n & 1 > 0, n & 2 > 0, n & 4 > 0) for n in range(8)},
}
OPERANDS = {
    "batched": lambda: (matrices(5, 3, 3), torch.randn(5, 3, 2)),
    "transposed": lambda: (matrices(2, 4, 4).mT, torch.randn(2, 3, 4).mT),
    "broadcast": lambda: (matrices(2, 2), torch.randn(3, 1, 2, 4)),
    "scalars": lambda: (matrices(2, 1, 1), torch.randn(2, 1, 3)),
}


@pytest.mark.parametrize("operands", OPERANDS)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(16)
def test_values_strides_and_gradients(name, operands, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "own")
    a, b = (x.double().requires_grad_() for x in OPERANDS[operands]())
    assert_like_eager(FUNCTIONS[name], a, b)


def test_info_counts_to_the_first_bad_pivot():
    a = torch.stack([torch.eye(3), torch.ones(3, 3), torch.zeros(3, 3), -torch.eye(3)])
    infos = lambda a: (linalg.cholesky_ex(a).info, *linalg.lu_factor_ex(a), *linalg.slogdet(a))
    assert_like_eager(infos, a)


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.inv])
def test_a_kernel_raises_eagers_error(function):
    good = positive(matrices(19, 3, 3, dtype=torch.float32))
    graph = subgraph_lower.lower(function, good)
    assert not graph.fallbacks
    torch.testing.assert_close(graph(good), function(good))
    good[18] = 0
    with pytest.raises(linalg.LinAlgError, match=r"singular|not positive-definite"):
        graph(good)


def test_a_factorisation_that_only_tests_its_matrix_still_raises():
    def tested(a):
        linalg.cholesky(a)
        return a + 1

    with pytest.raises(linalg.LinAlgError):
        torch.compile(tested, backend="subgraph_lower")(-torch.eye(2))


def test_large_matrices_are_left_to_the_library():
    assert_like_eager(linalg.inv_ex, matrices(40, 40), in_aten=["linalg_inv_ex.default"])


def test_a_step_with_dynamic_matrices_is_one_kernel():
    def fn(scan, x, a):
        def step(h, now):
            h = linalg.solve(a + torch.diag_embed(h.tanh()) / 9, now) + linalg.solve(a, h)
            return h, linalg.cholesky(positive(a * h[..., None]))

        return scan(step, x[0] * 0, x)

    args = torch.randn(7, 5, 3).double().requires_grad_(), matrices(5, 3, 3).requires_grad_()
    check(fn, args, backend="subgraph_lower", dynamic=True, options={"strict": True})


@pytest.mark.parametrize("side", [2, 20])
def test_a_step_raises_where_its_matrix_stops_being_positive(side):
    def fn(shifts):
        step = lambda root, now: (linalg.cholesky(root @ root.T + now * torch.eye(side)), None)
        return subgraph_lower.scan(step, torch.eye(side), shifts)[0]

    compiled = torch.compile(fn, backend="subgraph_lower")
    torch.testing.assert_close(compiled(torch.ones(3)), 2 * torch.eye(side))
    with pytest.raises(linalg.LinAlgError, match="not positive-definite"):
        compiled(torch.tensor([1.0, -9, 20]))
