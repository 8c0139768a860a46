"""Random programs must agree in eager, on the evaluator at every stage, and as kernels."""

import pytest
import torch
from random_programs import (
    EDGES,
    LARGE,
    SMALL,
    AlgebraProgram,
    ImageProgram,
    IndexingProgram,
    RandomProgram,
)

import subgraph_lower


def outcome(run, program):
    inputs = program.inputs()
    return run(*inputs), inputs


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(20)
def test_a_random_program(seed):
    program = RandomProgram(seed, SMALL if seed % 2 else LARGE, length=6 + seed % 7)
    function = program.function()
    graph = subgraph_lower.lower(function, *program.inputs(), dynamic=seed % 5 == 0)
    runs = {"kernels": graph}
    for stage in ("lower", "inline", "fuse", "release") if seed % 2 else ():
        runs[stage] = lambda *inputs, stage=stage: graph.evaluate(*inputs, after=stage)
    expected = outcome(function, program)
    for name, run in runs.items():
        message = lambda text, name=name: f"{name}: {text}\n{program.source}"
        torch.testing.assert_close(outcome(run, program), expected, msg=message)
    assert not graph.fallbacks, program.source


def outcome_with_gradients(run, program):
    results, inputs = outcome(run, program)
    generator = torch.Generator().manual_seed(0)
    weigh = lambda x: (x * torch.randn(x.shape, generator=generator, dtype=x.dtype)).sum()
    loss = sum(map(weigh, results))
    return results, torch.autograd.grad(loss, inputs, materialize_grads=True)


def check_indexing_program(seed):
    trains, sizes = seed % 3 == 0, EDGES if seed % 4 else SMALL
    program = IndexingProgram(seed, sizes, 4 + seed % 5, trains)
    function, measure = program.function(), outcome_with_gradients if trains else outcome
    expected, threads = measure(function, program), torch.get_num_threads()
    torch.set_num_threads((1, 2, 3, 5, 8)[seed % 5])
    try:
        graph = subgraph_lower.lower(function, *program.inputs(), dynamic=seed % 7 == 0)
        message = lambda text: f"{text}\n{program.source}"
        torch.testing.assert_close(measure(graph, program), expected, msg=message)
    finally:
        torch.set_num_threads(threads)


COLLIDING_INDICES, SCRATCH_WITH_GAPS = (7, 62, 66, 332), (246, 435, 661)
SEEDS = sorted({*range(8), *COLLIDING_INDICES, *SCRATCH_WITH_GAPS})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_that_indexes_and_writes(seed):
    check_indexing_program(seed)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(3)
def test_a_random_program_of_complex_numbers_matrices_and_sorts(seed):
    program = AlgebraProgram(seed, SMALL, length=4)
    function = program.function()
    graph = subgraph_lower.lower(function, *program.inputs(), dynamic=seed % 5 == 0)
    message = lambda text: f"{text}\n{program.source}"
    torch.testing.assert_close(outcome(graph, program), outcome(function, program), msg=message)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(4)
def test_a_random_program_on_images_of_few_channels(seed):
    program = ImageProgram(seed, length=1 + seed % 4)
    drawn, channels = program.function(), program.inputs()[0].size(1)

    def function(*images):
        for image in images:
            torch._check(image.size(1) == channels)  # an axis of dynamic size is not short
        return drawn(*images)

    graph = subgraph_lower.lower(function, *program.inputs(), dynamic=seed % 5 == 0)
    message = lambda text: f"{text}\n{program.source}"
    torch.testing.assert_close(outcome(graph, program), outcome(function, program), msg=message)
