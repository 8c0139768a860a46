"""A lowered graph, as a user sees it.

Reports are imported when they are asked for, since every `torch.compile` loads this module.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from ..frontend.fallbacks import Fallback, fallbacks_of
from ..frontend.python_loops.notes import Note
from ..ir.printer import format_program
from .kernels import Kernel, kernels_of
from .runner import Engine, Runner, with_evaluator, with_kernels
from .text import Text

if TYPE_CHECKING:
    from .profile import Profile


class LoweredGraph:
    """Every stage of one graph. Only running and `Kernel.assembly` need a compiler.

    The graph that `lower` returns is called like the function that it came from. Backward and
    captured graphs take one argument for each placeholder of `graph`, and return flat results.
    """

    def __init__(
        self,
        runner: Runner,
        run: Callable[[Engine, Sequence[Any]], Any] | None = None,
        save_library: Callable[[Path, str], Path] | None = None,
    ) -> None:
        self._runner, self._compiled = runner, runner.compiled
        self._run = run or self._run_flat
        self._save_library = save_library

    @property
    def graph(self) -> fx.GraphModule:
        """The functional ATen graph that was lowered."""
        return self._compiled.module

    @property
    def stages(self) -> tuple[str, ...]:
        """What `after` can be: "lower", then each pass in order."""
        return tuple(self._compiled.stages)

    def ir(self, after: str | None = None) -> str:
        """The loop IR after one of the `stages`, by default the last."""
        return Text(format_program(self._runner.stage(after)))

    @functools.cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """One for each launch, in order. Those inside control flow come last."""
        return kernels_of(self._compiled)

    @functools.cached_property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return fallbacks_of(self._compiled)

    @property
    def loops(self) -> tuple[Note, ...]:
        """For each Python loop its `file` and `line`, its `trips`, what it `became`, and `why`."""
        return tuple(self._runner.loops)

    @property
    def host_source(self) -> str:
        """The Python that allocates buffers, launches the kernels and calls ATen."""
        return self._compiled.host.text

    @property
    def backward(self) -> LoweredGraph | None:
        """The backward graph, or None if no input needs a gradient."""
        return LoweredGraph(self._runner.backward) if self._runner.backward else None

    def __call__(self, *args: Any) -> Any:
        """Builds the kernels, once, and runs them."""
        return self._run(with_kernels, args)

    def evaluate(self, *args: Any, after: str | None = None) -> Any:
        """Runs the IR on the reference evaluator, which is slow and needs no compiler."""
        self._runner.stage(after)
        return self._run(with_evaluator(after), args)

    def explain(self) -> str:
        """Tables of what was fused, what was not and why, and what is held in memory."""
        from .explain import explain

        runners = filter(None, (self._runner, self._runner.backward))
        return Text("\n\n".join(map(explain, runners)))

    def profile(self, runs: int = 10) -> Profile:
        """Each kernel's time and what bounds it, on copies of the inputs it was lowered for."""
        from .profile import profile

        return profile(self._runner, runs)

    def save(self, folder: str | os.PathLike[str], *, inputs: bool = False) -> Path:
        """Writes every stage, the kernels, a script that runs them, and a page. Gives its path.

        The script makes up its inputs. With `inputs`, the real ones are saved, weights included.
        """
        from .save import save

        return save(self._runner, Path(folder), inputs)

    def save_library(self, folder: str | os.PathLike[str], name: str) -> Path:
        """Writes the function as a library for C, with its weights as they are now.

        The folder gets `<name>.h`, whose path this gives, C++ source, a CMake file and an example.
        """
        if self._save_library is None:
            raise ValueError("only a graph that lower() returns can be saved as a library")
        return self._save_library(Path(folder), name)

    def _repr_html_(self) -> str:
        from .page import embedded_page

        return embedded_page(self._runner)

    def __repr__(self) -> str:
        counts = f"kernels={len(self.kernels)}, fallbacks={len(self.fallbacks)}"
        return f"<LoweredGraph {self._compiled.program.name}: {counts}>"

    def _run_flat(self, engine: Engine, args: Sequence[Any]) -> Any:
        self._runner.require_fit(args)
        with torch.no_grad():
            return engine(self._runner, list(args))
