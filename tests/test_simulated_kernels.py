"""Users' programs in the simulator. `triton_support.check` sends many more kernels through it."""

import dataclasses
import os

import pytest
import test_barriers
import torch
import torch.nn.functional as F
from attention_support import block_mask, causal, qkv
from attention_support import check as check_attention
from random_programs import EDGES, SMALL, IndexingProgram, RandomProgram
from test_random_programs import outcome, outcome_with_gradients

import subgraph_lower
from subgraph_lower import testing
from subgraph_lower.codegen import triton as triton_codegen
from subgraph_lower.runtime.triton import launch as triton_launch

pytest.importorskip("triton")


@pytest.fixture
def launches(monkeypatch):
    """The name of each function that the simulator has run."""
    from subgraph_lower.testing.simulator.grid import Kernel

    names, launch = [], Kernel.launch
    monkeypatch.setattr(
        Kernel, "launch", lambda k, *args: names.append(k._name) or launch(k, *args)
    )
    return names


def compiled(function, **options):
    return torch.compile(function, backend="subgraph_lower", fullgraph=True, **options)


def test_only_calls_within_the_block_are_simulated(launches):
    function, x, environment = compiled(lambda x: x.sin()), torch.randn(50), dict(os.environ)
    function(x)
    with testing.simulated_gpu():
        torch.testing.assert_close(function(x), x.sin())
        assert len(launches) == 1
    with subgraph_lower.capture() as graphs:
        function(x)
    assert len(launches) == 1 and graphs[0].kernels[0].target == "cpp"
    assert os.environ.get("SUBGRAPH_LOWER_TARGET") == environment.get("SUBGRAPH_LOWER_TARGET")


def test_an_unknown_chip_is_refused():
    with pytest.raises(ValueError, match="sm_80"), testing.simulated_gpu("gfx942"):
        pass


def test_check_takes_it_as_a_target(launches):
    function = lambda table, ids: F.layer_norm(F.embedding(ids, table), (24,))
    args = torch.randn(5, 24), torch.randint(5, (40,))
    graph = testing.check(function, *args, grad=True, targets=["simulated"])
    assert "atomic_add" in "".join(kernel.source for kernel in graph.backward.kernels)
    assert {kernel.name for kernel in graph.kernels + graph.backward.kernels} <= set(launches)


@pytest.mark.parametrize("name", ["put_then_sum", "add_then_read", "shift"])
def test_a_schedule_without_its_barriers_races(name, monkeypatch):
    function, emit = getattr(test_barriers, name), triton_codegen.emit_triton
    bare = lambda step: emit(dataclasses.replace(step, tree=step.tree.without_barriers()))
    monkeypatch.setattr(triton_codegen, "emit_triton", bare)
    with pytest.raises(AssertionError, match=r"The kernel k\d\w+ has a race") as caught:
        testing.check(function, *test_barriers.ARGS, targets=["simulated"])
    assert "test_barriers.py:" in str(caught.value)


def test_memory_that_an_earlier_kernel_should_have_written(monkeypatch):
    real = triton_launch.triton_launcher
    skipping = lambda name, *rest: (lambda *_: None) if "exp" in name else real(name, *rest)
    monkeypatch.setattr(triton_launch, "triton_launcher", skipping)
    function = compiled(lambda x: ((y := x.exp()).sin() * (x @ x).abs().sum() + (y @ x)[0], y))
    with testing.simulated_gpu(), pytest.raises(AssertionError, match="a read of unwritten memory"):
        function(torch.randn(64, 64))


@pytest.mark.parametrize("total", [torch.clone, lambda x: x.sum(1, keepdim=True).expand_as(x) * 1])
def test_a_branch_in_a_step_leaves_its_result_in_registers(total):
    def step(state, x):
        state = torch.cond(x.sum() > 0, lambda s: total(s + x).tanh(), lambda s: 0.9 * s, (state,))
        return state, state.clone()

    function = lambda xs: subgraph_lower.scan(step, torch.zeros_like(xs[0]), xs)
    testing.check(function, torch.randn(9, 2, 20), targets=["simulated"], fallbacks=0)


def test_new_sizes_misaligned_tensors_and_bad_indices():
    function = compiled(lambda x, i: x.softmax(-1)[i], dynamic=True)
    with testing.simulated_gpu():
        for rows, length, offset in (3, 64, 0), (5, 37, 0), (4, 64, 1):
            x, i = torch.randn(rows * length + offset)[offset:].view(rows, length), torch.arange(2)
            torch.testing.assert_close(function(x, i), x.softmax(-1)[i])
        with pytest.raises(IndexError):
            function(x, i + 3)


@pytest.mark.parametrize(
    "chip, dtype, length",
    [
        ("sm_80", torch.float16, 40),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("sm_75", torch.float16, 70),
                ("sm_80", torch.float32, 150),
                ("sm_89", torch.bfloat16, 150),
                ("sm_90", torch.bfloat16, 300),
                ("sm_90", torch.float64, 40),
            ]
        ),
    ],
    ids=str,
)
def test_attention_and_its_gradients(chip, dtype, length):
    q, k, v = qkv(1, 2, length, 16, dtype=dtype)
    mask = block_mask(causal, q, k)
    with testing.simulated_gpu(chip):
        check_attention(lambda attend, q, k, v: attend(q, k, v, None, mask), q, k, v)


def check_random_program(program, measure, seed):
    function = program.function()
    with testing.simulated_gpu("sm_90" if seed % 2 else "sm_80"):
        graph = subgraph_lower.lower(function, *program.inputs(), dynamic=seed % 5 == 0)
        got = measure(graph, program)
    message = lambda text: f"{text}\n{program.source}"
    torch.testing.assert_close(got, measure(function, program), msg=message)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(1)
def test_a_random_program(seed):
    check_random_program(
        RandomProgram(seed, SMALL if seed % 3 else EDGES, 6 + seed % 7), outcome, seed
    )


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(1)
def test_a_random_program_that_indexes_and_writes(seed):
    trains = seed % 3 == 0
    program = IndexingProgram(seed, EDGES if seed % 4 else SMALL, 4 + seed % 5, trains)
    check_random_program(program, outcome_with_gradients if trains else outcome, seed)
