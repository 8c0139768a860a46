"""What a GPU's schedule says of barriers and registers, and what the verifier refuses of it."""

import dataclasses

import pytest
import torch
from triton_support import check, plan_of, randn

import subgraph_lower
from subgraph_lower import InternalError, scan
from subgraph_lower.ir import KernelStep, Nest
from subgraph_lower.ir.verify.program import verify


def put_then_sum(state, rows):
    def step(state, row):
        state = (state * 2).index_put((row,), torch.tensor(100.0))
        return state, state.sum()

    return scan(step, state, rows)[1]


def add_then_read(state, rows):
    def step(state, row):
        state = state.index_add(0, row, state.new_ones(2))
        return state, state.tanh()

    return scan(step, state, rows)[1]


def shift(state, rows):
    return scan(lambda s, row: (s.roll(1) + row[0], s.sum()), state, rows)[1]


def in_turn(x, rows):
    return (x - x.mean()).cumsum(0).flip(0)[rows].sum()


PROGRAMS = [put_then_sum, add_then_read, shift, in_turn, lambda x, rows: x.mul_(2) + 1]
ARGS = randn(8), torch.tensor([[0, 1], [2, 3], [2, 7]])


def with_tree(program, change):
    changed = lambda step: dataclasses.replace(step, tree=change(step.tree))
    return program.with_steps(changed(s) if isinstance(s, KernelStep) else s for s in program.steps)


def scheduled(function):
    graph = subgraph_lower.lower(function, *ARGS, target="triton")
    return graph._compiled.program


@pytest.mark.parametrize("function", PROGRAMS)
def test_each_barrier_of_the_source_is_in_the_plan(function):
    graph = check(function, *ARGS)
    printed = sum(kernel.source.count("tl.debug_barrier()") for kernel in graph.kernels)
    assert plan_of(graph).count("barrier") == printed > 0


@pytest.mark.parametrize("function", PROGRAMS)
def test_the_verifier_refuses_a_schedule_without_its_barriers(function):
    verify(program := scheduled(function))
    with pytest.raises(InternalError, match="no barrier separates two accesses"):
        verify(with_tree(program, Nest.without_barriers))


def test_the_verifier_refuses_a_scatter_without_its_barrier():
    bare = lambda loop: loop.placed(barriers=frozenset()) if loop.overwrites else loop
    with pytest.raises(InternalError, match="no barrier separates two accesses"):
        verify(with_tree(scheduled(put_then_sum), lambda tree: tree.with_loops(bare)))


def test_the_verifier_refuses_a_value_from_before_a_scatter():
    def stale(loop):
        loads = (n for n, each in loop.body.numbered() if each.op == "load")
        return loop.placed(reused=frozenset(loads)) if loop.body.having("reduce") else loop

    with pytest.raises(InternalError, match="registers do not hold the current value"):
        verify(with_tree(scheduled(put_then_sum), lambda tree: tree.with_loops(stale)))
