"""Scatters that add: every term must arrive, however the indices repeat."""

import pytest
import torch
import torch.nn.functional as F
import triton_support

from subgraph_lower import lower
from subgraph_lower.testing import check

randn, randint = torch.randn, torch.randint

SCATTERS = {
    "rows": (lambda x, i, v: x.index_add(0, i, v), (9, 300), (700,), (700, 300)),
    "scaled rows": (lambda x, i, v: x.index_add(0, i, v, alpha=-2), (9, 5), (70,), (70, 5)),
    "columns": (lambda x, i, v: x.index_add(-1, i.int(), v), (200, 9), (700,), (200, 700)),
    "middle": (lambda x, i, v: x.index_add(1, i, v), (3, 9, 40), (70,), (3, 70, 40)),
    "histogram": (lambda x, i, v: x.scatter_add(0, i, v), (9,), (5000,), (5000,)),
    "each row": (lambda x, i, v: x.scatter_add(1, i, v), (100, 9), (90, 400), (100, 400)),
    "each column": (lambda x, i, v: x.scatter_add(0, i, v), (9, 100), (400, 100), (400, 100)),
    "one index for all": (
        lambda x, i, v: x.scatter_add(0, i.expand(v.shape), v),
        *((9, 33), (1, 1), (50, 33)),
    ),
    "pairs": (
        lambda x, i, v: x.index_put((i, i.flip(0) - 9), v, accumulate=True),
        *((9, 9, 20), (300,), (20,)),
    ),
    "in place": (lambda x, i, v: x.index_add_(0, i, v).sum(0), (9, 70), (30,), (30, 70)),
    "from itself": (lambda x, i, v: x.index_add_(0, i, x * v), (9, 70), (9,), (70,)),
    "no terms": (lambda x, i, v: x.index_add(0, i, v), (9, 4), (0,), (0, 4)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.sampled(14)
def test_every_term_is_added(name, dynamic):
    function, table, index, terms = SCATTERS[name]
    whole = lambda shape: randint(-9, 9, shape).float()  # so that every order gives the same sum
    args = whole(table), randint(9, index), whole(terms)
    check(function, *args, dynamic=dynamic, fallbacks=0)


@pytest.mark.parametrize("name", ["scaled rows", "one index for all", "pairs", "from itself"])
@pytest.mark.sampled(2)
def test_triton_adds_every_term_by_atomics(name):
    function, table, index, terms = SCATTERS[name]
    whole = lambda shape: randint(-9, 9, shape).float()
    graph = triton_support.check(function, whole(table), randint(9, index), whole(terms))
    assert "tl.atomic_add" in graph.kernels[-1].source


def test_triton_leaves_adding_to_aten_when_results_must_repeat():
    args = randn(9, 5), randint(9, (70,)), randn(70, 5)
    torch.use_deterministic_algorithms(True)
    try:
        graph = lower(SCATTERS["rows"][0], *args, target="triton")
    finally:
        torch.use_deterministic_algorithms(False)
    assert [each.operator for each in graph.fallbacks] == ["aten.index_add.default"]


def test_max_pooling_saves_only_narrow_indices():
    graph = check(lambda x: F.max_pool2d(x + 1, 3, 2, 1), randn(2, 3, 9, 9, requires_grad=True))
    inputs = [node.meta["val"] for node in graph.backward.graph.graph.find_nodes(op="placeholder")]
    assert [each.dtype for each in inputs] == [torch.int32, torch.float32]
    assert not graph.backward.fallbacks


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_dropout_fuses_with_its_neighbours(target):
    program = lambda x: F.dropout(x.exp(), 0.2) + x
    check(program, randn(30, 40, requires_grad=True), kernels=1, fallbacks=1, target=target)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.bool, torch.float64])
def test_other_dtypes(dtype):
    x, terms = (randint(50, shape).to(dtype) for shape in [(9, 20), (40, 20)])
    check(lambda x, i, v: x.index_add(0, i, v), x, randint(9, (40,)), terms, fallbacks=0)


def test_half_precision_keeps_eagers_wider_sums():
    count = lambda x, i, v: x.scatter_add(0, i, v)
    x, ones = torch.zeros(2, dtype=torch.bfloat16), torch.ones(1000, dtype=torch.bfloat16)
    check(count, x, torch.zeros(1000, dtype=torch.int64), ones, fallbacks=1)


@pytest.mark.parametrize("bad", [-1, 9])
def test_an_index_out_of_range_is_an_error(bad):
    add = torch.compile(lambda x, i, v: x.index_add(0, i, v), backend="subgraph_lower")
    with pytest.raises(IndexError):
        add(randn(9, 4), torch.tensor([0, bad]), randn(2, 4))


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_gradient_of_an_embedding(is_tied, padding):
    def model(ids, table):
        hidden = F.embedding(ids, table, padding).tanh()
        return F.linear(hidden, table) if is_tied else hidden

    graph = check(model, randint(7, (30, 4)).t(), randn(11, 24, requires_grad=True))
    assert {each.operator for each in graph.backward.fallbacks} <= {"aten.mm.default"}


def test_a_tied_table_gets_its_gradient_in_one_buffer():
    model = lambda ids, table: F.linear(F.embedding(ids, table), table)
    table = randn(40_000, 64, requires_grad=True)
    backward = lower(model, randint(7, (2, 5)), table).backward
    assert backward.host_source.count("((40000, 64), (64, 1), _float32") == 1
