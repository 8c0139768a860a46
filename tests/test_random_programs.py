"""Random programs must agree in eager, on the evaluator at every stage, and as kernels."""

import pytest
import torch
from random_programs import LARGE, SMALL, RandomProgram

import subgraph_lower


def outcome(run, program):
    inputs = program.inputs()
    return run(*inputs), inputs


@pytest.mark.parametrize("seed", range(40))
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
