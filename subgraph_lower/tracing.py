"""Takes a function through Dynamo as one graph, apart from the user's own `torch.compile`."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .compat.tracing import (
    BackendCompilerFailed,
    Unsupported,
    dynamo_config,
    keeping_version,
    tracing_rnns,
)
from .errors import SubgraphLowerError
from .frontend import overlap
from .frontend.aten_compiler import Compile, boxed, counted_compile
from .frontend.splitting import split
from .options import Options
from .report.breaks import break_at
from .report.runner import Engine, Runner
from .report.text import snapshot

_GRAPH_BREAK_ADVICE = (
    "lower() and check() need one graph. To list every break, and the graphs between them, call "
    "torch.compile inside `with subgraph_lower.capture() as graphs:`."
)


def keeping(runners: list[Runner], options: Options) -> Compile:
    """Compiles without building, and adds each graph to `runners`."""

    def compile(graph: fx.GraphModule, kind: str) -> Any:
        forward = runners[-1] if kind == "backward" and runners else None
        runners.append(runner := Runner(counted_compile(options, graph, kind), forward))
        return boxed(lambda inputs: runner(inputs))

    return compile


class _Stop(Exception):
    """Ends the first call when the graph's inputs are known, before anything is computed."""


class TracedFunction:
    """One graph of `function`, with Dynamo's guards around it. Making it runs nothing."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], dynamic: bool, options: Options
    ) -> None:
        if not callable(function):
            raise TypeError(f"expected a function or a module, not {type(function).__name__}")
        self._options = options
        self.parameters = positional_parameters(function)
        self._runners: list[Runner] = []
        self._versions: Any = None
        self._is_traced = False
        self._compiled = torch.compile(
            private_caller(function), backend=self._backend, fullgraph=True, dynamic=dynamic
        )
        try:
            self._call(args)
        except _Stop:
            self._is_traced = True
        except Unsupported as error:
            found = break_at(getattr(error, "real_stack", None) or (), str(error))
            error.args = (
                f"{error}\n\ngraph break: {found}\n{_GRAPH_BREAK_ADVICE}",
                *error.args[1:],
            )
            raise
        else:
            raise ValueError("there is no graph to lower: the function runs no operator on tensors")
        finally:
            if self._versions:
                self._versions.__exit__()

    @property
    def runner(self) -> Runner:
        return self._runners[0]

    def run(self, engine: Engine, args: Sequence[Any]) -> Any:
        """Calls the function. Backward passes use `engine` too, until the next call."""
        self.runner.engine = engine
        return self._call(args)

    def _call(self, args: Sequence[Any]) -> Any:
        try:
            with dynamo_config.patch(suppress_errors=False), tracing_rnns():
                return self._compiled(*args)
        except BackendCompilerFailed as failure:
            if not isinstance(failure.inner_exception, (SubgraphLowerError, _Misfit)):
                raise
            error = failure.inner_exception
        raise error

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self._is_traced:
            raise _Misfit(
                "these arguments need another graph than the one that was lowered. Shapes (unless "
                "dynamic=True), dtypes, strides, requires_grad, Python values and the grad mode "
                "must be the same."
            )
        self._runners.clear()  # Dynamo may start over
        keep = keeping(self._runners, self._options)
        function, safeguards = split(module, inputs, self._options, keep, snapshot, self.parameters)
        compiled = safeguards.around(function, _refuse_overlap)
        self.runner.engine = _stop

        def call(*inputs: Any) -> Any:
            if not self._is_traced:
                # AOTAutograd marks the inputs that the graph mutates as changed, ahead of time.
                tensors = [x for x in inputs if torch.is_tensor(x) and not x.is_inference()]
                self._versions = keeping_version(tuple(tensors))
            return compiled(*inputs)

        return call


class _Misfit(ValueError):
    pass


def _refuse_overlap(*args: Any) -> Any:
    raise _Misfit(f"these arguments need another graph: {overlap.REASON}")


def _stop(runner: Runner, inputs: list[Any]) -> Any:
    raise _Stop


def positional_parameters(function: Callable[..., Any]) -> list[str]:
    called = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = inspect.signature(called).parameters.values()
    except ValueError:  # Most of torch's own functions have no signature.
        return []
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]


def private_caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs, and counts recompilations, by code object. This one is new."""

    def lowered(*args: Any) -> Any:
        return function(*args)

    # Dynamo finds another namespace by importing its name, which fails for code run by `exec`.
    namespace = getattr(function, "__globals__", None)
    if namespace is None or str(namespace.get("__name__")).startswith("torch."):
        namespace = {"__name__": __name__, "__builtins__": __builtins__}
    return types.FunctionType(lowered.__code__.replace(), namespace, closure=lowered.__closure__)
