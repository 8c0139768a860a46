"""The loop tree by hand: carries and blocked products on the evaluator, and what is refused."""

import re

import pytest
import torch
from random_programs import EDGES, SMALL, IndexingProgram, RandomProgram

import subgraph_lower
from subgraph_lower import InternalError, TracingOpsHandler
from subgraph_lower.index import ZERO, Min, Variable, as_expr, ranges_of, separates, size_symbol
from subgraph_lower.ir import (
    Axis,
    Buffer,
    Carry,
    Element,
    Level,
    Loop,
    Mark,
    Nest,
    Program,
    combiners,
    contiguous_strides,
)
from subgraph_lower.ir.evaluate.program import evaluate
from subgraph_lower.ir.verify.program import verify
from subgraph_lower.testing import check

i, j, k = map(Variable, "imn")
SUM = combiners.total(torch.float32)


def dense(name, *sizes):
    sizes = tuple(map(as_expr, sizes))
    return Buffer(name, torch.float32, torch.device("cpu"), sizes, contiguous_strides(sizes))


def over(variable, size, mark=Mark.SERIAL):
    return Level.over(Axis(variable, as_expr(size)), mark)


def loop(trace, **sizes):
    ops = TracingOpsHandler()
    trace(ops)
    axes = tuple(Axis(Variable(name), as_expr(size)) for name, size in sizes.items())
    return Loop(axes, ops.finish())


def program(inputs, output, tree):
    return Program("p", tuple(inputs), (), {}, (tree,), [output.whole])


def test_the_delta_rule_as_a_carry():
    t, keys, values, out = size_symbol("t0", 0), *(dense(name, 5, 3) for name in "kvo")
    state, following, read = dense("state", 3, 3), dense("next", 3, 3), dense("read", 3)
    key = lambda ops: ops.load(keys, 3 * t + i)

    def update(ops):
        error = ops.load(values, 3 * t + j) - ops.load(read, j)
        ops.store(following, 3 * i + j, new := ops.load(state, 3 * i + j) + key(ops) * error)
        ops.reduce(SUM, [key(ops) * new], [Element(out, 3 * t + j)])

    recall = lambda ops: ops.reduce(
        SUM, [key(ops) * ops.load(state, 3 * i + j)], [Element(read, j)]
    )
    step = loop(recall, i=3, m=3), loop(update, i=3, m=3)
    steps = Nest(
        (over(t, 5, Mark.SEQUENTIAL),), step, (read, following), (Carry(state, following),)
    )
    start = loop(lambda ops: ops.store(state, i, ops.constant(0, torch.float32)), i=9)
    rule = program([keys, values], out, Nest((), (start, steps), (state,)))
    verify(rule)

    args, matrix, want = [torch.randn(5, 3), torch.randn(5, 3)], torch.zeros(3, 3), []
    for a, b in zip(*args):
        matrix = matrix + torch.outer(a, b - a @ matrix)
        want.append(a @ matrix)
    torch.testing.assert_close(evaluate(rule, args)[0], torch.stack(want))


def test_a_blocked_product_with_ragged_tiles_and_an_epilogue():
    a, b, out, tile = dense("a", 7, 5), dense("b", 5, 11), dense("out", 7, 11), dense("tile", 3, 4)
    (row_tiles, rows), (column_tiles, columns) = (
        over(i, 7).tiled("tile", 3),
        over(j, 11).tiled("tile", 4),
    )
    at = Element(tile, 4 * (i - row_tiles.variable) + j - column_tiles.variable)
    lanes = columns.but(mark=Mark.LANES, lanes=as_expr(4))
    term = lambda ops: ops.reduce(SUM, [ops.load(a, 5 * i + k) * ops.load(b, 11 * k + j)], [at])
    finish = lambda ops: ops.store(out, 11 * i + j, ops.maximum(ops.load(*at), 0))
    stages = Nest((lanes, over(k, 5), rows), (loop(term),)), Nest((rows, lanes), (loop(finish),))
    threads = over(Variable("chunk"), 2, Mark.THREADS)
    distributed = (each.but(mark=Mark.DISTRIBUTED) for each in (row_tiles, column_tiles))
    blocked = program([a, b], out, Nest((threads, *distributed), stages, (tile,)))
    verify(blocked)
    x, y = torch.randn(7, 5), torch.randn(5, 11)
    torch.testing.assert_close(evaluate(blocked, [x, y])[0], (x @ y).relu())


X, Y, SCRATCH = dense("x", 8), dense("y", 8), dense("scratch", 8)
copy = lambda target, at, source=X: loop(lambda ops: ops.store(target, at, ops.load(source, i)))
total = loop(lambda ops: ops.reduce(SUM, [ops.load(X, i)], [Element(Y, ZERO)]))
THREADS, SERIAL = (over(i, 8, Mark.THREADS),), (over(i, 8),)
PARTS = over(j, 2, Mark.GRID), Level(i, as_expr(8), Mark.SERIAL, 3 * j, 3 * j + 5, as_expr(5))


@pytest.mark.parametrize(
    "tree",
    [
        Nest(THREADS, (total,)),
        Nest(THREADS, (copy(Y, Min(i, 5)),)),
        Nest((over(i, 8, Mark.LANES).but(lanes=as_expr(8)),), (copy(Y, ZERO),)),
        Nest(PARTS, (copy(Y, i),)),
        Nest((), (Nest(THREADS, (copy(SCRATCH, ZERO), copy(Y, i))),), (SCRATCH,)),
    ],
    ids=["sum", "clamped", "lanes", "overlapping tiles", "shared scratch"],
)
def test_the_verifier_refuses_a_race(tree):
    with pytest.raises(InternalError, match="run in parallel, may write one element"):
        verify(program([X], Y, tree))


def test_a_distributed_level_of_one_trip_is_no_race():
    team = over(Variable("chunk"), 2, Mark.THREADS)
    levels = team, over(i, 8, Mark.DISTRIBUTED), over(j, 1, Mark.DISTRIBUTED)
    verify(program([X], Y, Nest(levels, (copy(Y, i),))))
    with pytest.raises(InternalError, match="run in parallel, may write one element"):
        verify(program([X], Y, Nest(levels, (copy(Y, j),))))


def test_the_verifier_refuses_a_tile_that_outgrows_its_scratch():
    tiles, rows = over(i, 8).tiled("tile", 3)

    def staged(size):
        tile, at = dense("tile", size), i - tiles.variable
        back = loop(lambda ops: ops.store(Y, i, ops.load(tile, at)))
        return program([X], Y, Nest((tiles,), (Nest((rows,), (copy(tile, at), back)),), (tile,)))

    verify(staged(3))
    with pytest.raises(InternalError, match="an access leaves tile"):
        verify(staged(2))


def test_a_plan_says_what_is_hoisted_and_where_things_live():
    function = lambda x, y: (x * y.exp()).softmax(-1)
    text = lambda n: subgraph_lower.lower(function, torch.zeros(4, n), torch.zeros(4, 1)).ir()
    assert "# outside i" in text(100) and "# in registers" in text(100)
    assert "on the stack" in text(100) and "on the heap" in text(30_000)


def test_each_thread_may_have_scratch_of_its_own():
    verify(program([X], Y, Nest(THREADS, (copy(SCRATCH, ZERO), copy(Y, i)), (SCRATCH,))))


def test_the_verifier_refuses_a_race_between_nests():
    both = Nest(SERIAL, (copy(SCRATCH, i),)), Nest(SERIAL, (copy(Y, i, SCRATCH),))
    verify(program([X], Y, Nest((), both, (SCRATCH,))))
    with pytest.raises(InternalError, match="side by side race for scratch"):
        verify(program([X], Y, Nest((), both, (SCRATCH,), side_by_side=True)))


def test_scratch_is_written_before_it_is_read():
    early = Nest(SERIAL, (copy(Y, i, SCRATCH), copy(SCRATCH, i)), (SCRATCH,))
    with pytest.raises(InternalError, match="scratch is not there to read"):
        verify(program([X], Y, early))
    partly = Nest(SERIAL, (copy(SCRATCH, ZERO), copy(Y, i, SCRATCH)), (SCRATCH,))
    with pytest.raises(InternalError, match="scratch is read before it is written"):
        evaluate(program([X], Y, partly), [torch.zeros(8)])


@pytest.mark.parametrize(
    ("offset", "apart"),
    [
        (13 * i + 3 * j + k, "imn"),
        (13 * i + 2 * j + k, "i"),
        (i - j + k, ""),
        (3 * (i + j) + k, "n"),
        (3 * Min(i, 2) + k, "n"),
        (5 * i + 6 * j + k, ""),
    ],
)
def test_only_digits_are_free_of_collisions(offset, apart):
    ranges = ranges_of([(i, as_expr(9)), (j, as_expr(4)), (k, as_expr(3))])
    assert "".join(v.name for v in (i, j, k) if separates(offset, v, ranges)) == apart


@pytest.mark.parametrize("machine", ["avx2", "avx512", "neon", "h100"])
@pytest.mark.parametrize("seed", range(4))
def test_every_stage_agrees_with_eager_on_any_machine(machine, seed):
    seed += 10 * len(machine)
    drawn = (
        IndexingProgram(seed, EDGES, 4, False) if seed % 2 else RandomProgram(seed, SMALL, length=8)
    )
    function = drawn.function()
    graph = subgraph_lower.lower(function, *drawn.inputs(), machine=machine)
    want = function(*(inputs := drawn.inputs())), inputs
    for stage in graph.stages:
        got = graph.evaluate(*(inputs := drawn.inputs()), after=stage), inputs
        torch.testing.assert_close(got, want, msg=f"after {stage}:\n{drawn.source}")


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_split_folds_are_evaluated_as_scheduled(target):
    folds = lambda a, b, c: (a.cumsum(0), b.sum(0), c.argmax())
    x = torch.randint(-9, 9, (3, 20_009, 8)).float()
    graph = subgraph_lower.lower(folds, *x, target=target)
    assert "_prefix" in graph.ir() and "_partial" in graph.ir()
    torch.testing.assert_close(graph.evaluate(*x, after="plan"), folds(*x))


@pytest.mark.parametrize(
    "link",
    [
        lambda x: x.t().reshape(x.shape),
        lambda x: torch.nn.functional.pad(x[None], (2, 1, 1, 2), "reflect")[0, 2:-1, 1:-2],
    ],
    ids=["reshapes", "reflections"],
)
def test_source_grows_linearly_with_a_chain(link):
    def length(count):
        chain = lambda x: [x := link(x) for _ in range(count)][-1]
        return sum(
            len(each.source) for each in subgraph_lower.lower(chain, torch.zeros(62, 90)).kernels
        )

    assert length(24) < 4 * length(8)


def test_arithmetic_on_sizes_is_done_once():
    padded = lambda x: torch.nn.functional.pad(x, (0, -x.size(1) % 64)).view(3, -1, 64).sum(-1)
    source = check(padded, torch.randn(3, 150), dynamic=True).kernels[0].source
    in_lanes = [line for line in source.splitlines() if "Vec<" in line]
    assert source.count("+ 63) / 64") == 1 and not re.search("floor|/|%", "".join(in_lanes))


def test_autotuning_keeps_its_winner_and_leaves_the_arguments_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path / "cache"))
    update = lambda x: x.mul_(2).exp().sum(1)
    for is_first in True, False:
        check(update, torch.randn(300, 500), mode="max-autotune", kernels=1)
        assert ("tuned" in capsys.readouterr().err) == is_first
