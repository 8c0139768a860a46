"""Compares a lowered function with eager, and asserts what it was lowered to."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .. import host_machine
from ..options import TARGETS, Options, choose, names_operator, parse_options
from ..report.graph import LoweredGraph
from ..report.runner import Engine, with_evaluator, with_kernels
from ..tracing import TracedFunction
from .compare import Tolerance, difference
from .diagnose import diagnose
from .experiment import Experiment, Outcome
from .simulation import simulating

Count = int | tuple[int, int]
_EVALUATOR, _SIMULATED = "evaluator", "simulated"


def check(
    function: Callable[..., Any],
    /,
    *args: Any,
    kernels: Count | None = None,
    nests: Count | None = None,
    fallbacks: int | Collection[str] | None = None,
    grad: bool | None = None,
    targets: Sequence[str] | None = None,
    dynamic: bool = False,
    rtol: float = 0.0,
    atol: float = 0.0,
    **options: Any,
) -> LoweredGraph:
    """Asserts that compiling `function(*args)` changes nothing but rounding, and returns its graph.

    Results, mutated tensors and gradients are compared with eager, whose own error is measured
    against a float64 run. The arguments are copied, so they stay as they are.

    kernels: the number of kernel launches in the forward graph, or a pair (forward, backward).
    nests: likewise for loop nests, each of which is one fused pass over memory.
    fallbacks: how many operators are left unfused in both graphs, or their names, such as {"mm"}.
    grad: True differentiates by every floating-point argument, and False by nothing. By default
        `requires_grad` decides.
    targets: any of "cpp", "triton", "simulated", which is Triton as under `simulated_gpu`, and
        "evaluator", which needs no compiler. By default, the target that `torch.compile` would use,
        or the evaluator if the option `machine` names a processor whose code cannot run here. The
        first one's graph is returned.
    rtol, atol: an allowance besides rounding, for ill-conditioned functions.
    """
    __tracebackhide__ = True
    targets = [targets] if isinstance(targets, str) else targets
    if targets is not None and not targets:
        raise ValueError("targets is empty, so there is nothing to check")
    experiment = Experiment(function, args, grad)
    settings = {each: _options_for(each, options) for each in targets or [""]}
    judge = _Judge(experiment, Tolerance(rtol, atol))
    graphs = []
    for target, parsed in settings.items():
        with simulating() if target == _SIMULATED else contextlib.nullcontext():
            with experiment.grad_mode():
                traced = TracedFunction(function, experiment.arguments(), dynamic, parsed)
            graphs.append(graph := LoweredGraph(traced.runner, traced.run))
            if grad and graph.backward is None:
                raise AssertionError("grad=True, but no result has a gradient")
            is_foreign = parsed.machine != "host" and host_machine.lacks(parsed.machine_for("cpp"))
            evaluates = target == _EVALUATOR or (not target and is_foreign)
            engine = with_evaluator() if evaluates else with_kernels
            if problem := judge.problem(traced, engine):
                cause = diagnose(traced.runner, functools.partial(judge.problem, traced))
                raise AssertionError(f"{problem}\n{cause}")
        if problem := _structure_problem(graph, kernels, nests, fallbacks):
            raise AssertionError(f"{problem}\n\n{graph.explain()}")
    return graphs[0]


def _options_for(target: str, options: dict[str, Any]) -> Options:
    if target and choose("target", target, (*TARGETS, _SIMULATED, _EVALUATOR)) != _EVALUATOR:
        options = {**options, "target": "triton" if target == _SIMULATED else target}
    return parse_options(options)


class _Judge:
    def __init__(self, experiment: Experiment, extra: Tolerance) -> None:
        self._experiment, self._extra = experiment, extra
        self._eager = experiment.outcome(experiment.function)
        self._precise = experiment.precise_outcome()

    def problem(self, traced: TracedFunction, engine: Engine) -> str | None:
        got: Outcome = self._experiment.outcome(lambda *args: traced.run(engine, args))
        if list(got) != list(self._eager):
            return f"the call gives {', '.join(got)}, but in eager {', '.join(self._eager)}"
        for name, want in self._eager.items():
            if found := difference(got[name], want, self._precise.get(name), self._extra):
                return f"{name} is wrong: {found}."
        return None


def _structure_problem(
    graph: LoweredGraph,
    kernels: Count | None,
    nests: Count | None,
    fallbacks: int | Collection[str] | None,
) -> str | None:
    passes = [graph.kernels, graph.backward.kernels if graph.backward else ()]
    for word, wanted, found in (
        ("kernels", kernels, tuple(map(len, passes))),
        ("nests", nests, tuple(sum(kernel.nests for kernel in each) for each in passes)),
    ):
        have = found[0] if isinstance(wanted, int) else found
        if wanted is not None and have != wanted:
            return f"expected {word}={wanted}, but found {have}."
    left = [*graph.fallbacks, *(graph.backward.fallbacks if graph.backward else ())]
    operators = [fallback.operator for fallback in left]
    if fallbacks is None:
        return None
    if isinstance(fallbacks, int):
        fits = len(left) == fallbacks
    else:
        names = [fallbacks] if isinstance(fallbacks, str) else list(map(str, fallbacks))
        fits = all(names_operator(names, operator) for operator in operators) and all(
            any(names_operator([name], operator) for operator in operators) for name in names
        )
    return None if fits else f"expected fallbacks={fallbacks!r}, but found {operators}."
