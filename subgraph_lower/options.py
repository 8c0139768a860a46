"""What `torch.compile(..., options=..., mode=...)` and the environment can set."""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from . import host_machine
from .compat.operators import HIGHER_ORDER_OPERATORS, registered_names
from .machine import MACHINES, Machine

DUMP_VARIABLE = "SUBGRAPH_LOWER_DUMP"
TARGETS = ("auto", "cpp", "triton")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
MATMULS = ("auto", "own", "aten")
_OPERATOR_NAME = re.compile(r"(\w+)::(\w+)(?:\.(\w+))?")


@dataclasses.dataclass(frozen=True)
class Options:
    target: str = "auto"  # "auto": C++ for CPU tensors, Triton for GPU tensors
    emulate_precision_casts: bool = False
    strict: bool = False
    fallback_ops: frozenset[str] = frozenset()
    mode: str = "default"
    machine: str = "host"
    freezing: bool = False
    matmul: str = "auto"  # who runs matrix products and convolutions

    @property
    def autotunes(self) -> bool:
        """Timings could choose another tile, and so another order of summation, in each run."""
        is_wanted = self.mode.startswith("max-autotune")
        return is_wanted and not torch.are_deterministic_algorithms_enabled()

    def target_for(self, device_type: str) -> str | None:
        """The back end that runs kernels on this kind of device, if any does."""
        if device_type == "cpu":
            return "triton" if self.target == "triton" else "cpp"
        return "triton" if device_type == "cuda" else None

    def machine_for(self, target: str) -> Machine:
        """What the kernels of "cpp" or "triton" are scheduled for: the named one, or the host's."""
        named, on_gpu = MACHINES.get(self.machine), target == "triton"
        if named and named.is_gpu == on_gpu:
            return named
        return host_machine.gpu() if on_gpu else host_machine.cpu()

    def forces_fallback(self, operator: str) -> bool:
        return bool(self.fallback_ops) and names_operator(self.fallback_ops, operator)


def names_operator(names: Iterable[str], operator: str) -> bool:
    """`operator` is like "aten.add.Tensor"; "add", "aten.add" and "add.Tensor" name it too."""
    parts = operator.split(".")
    spellings = {".".join(parts[a:b]) for a in (0, 1) for b in (2, 3)} | {operator}
    return not spellings.isdisjoint(names)


def parse_options(given: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    """Checks the user's options. What they leave out comes from the environment."""
    values = dict(given or {})
    names = [field.name for field in dataclasses.fields(Options)]
    for name in values:
        choose("option", name, names)
    for name in ("emulate_precision_casts", "strict", "freezing"):
        if not isinstance(values.get(name, False), bool):
            raise ValueError(f"the option {name} must be True or False, not {values[name]!r}")
    machine = choose("machine", values.get("machine") or "host", ["host", *MACHINES])
    values["machine"] = machine
    implied = "triton" if machine in MACHINES and MACHINES[machine].is_gpu else None
    target = values.get("target") or implied or os.environ.get("SUBGRAPH_LOWER_TARGET") or "auto"
    values["target"] = choose("target", target, TARGETS)
    values["mode"] = choose("mode", mode or values.get("mode") or "default", MODES)
    matmul = values.get("matmul") or os.environ.get("SUBGRAPH_LOWER_MATMUL") or "auto"
    values["matmul"] = choose("matmul setting", matmul, MATMULS)
    from_environment = _operator_names(os.environ.get("SUBGRAPH_LOWER_FALLBACK_OPS", ""))
    values["fallback_ops"] = _operator_names(values.get("fallback_ops", ())) | from_environment
    return Options(**values)


def _operator_names(operators: str | Iterable[Any]) -> frozenset[str]:
    listed = operators.split(",") if isinstance(operators, str) else operators
    if not isinstance(listed, (list, tuple, set, frozenset)):
        raise ValueError(f"the option fallback_ops must be a list of operators, not {operators!r}")
    names = frozenset(str(each).strip().replace("::", ".") for each in listed) - {""}
    for name in sorted(names):
        _require_operator(name)
    return names


def _require_operator(name: str) -> None:
    """A misspelt name would match nothing, and so clear an operator that is at fault."""
    registered = map(_OPERATOR_NAME.fullmatch, registered_names())
    known = {f"{m[1]}.{m[2]}.{m[3] or 'default'}" for m in registered if m}
    known.update(HIGHER_ORDER_OPERATORS)
    if not any(names_operator([name], operator) for operator in known):
        short = sorted({operator.split(".")[:2][-1] for operator in known})
        nearest = difflib.get_close_matches(name, short, n=1, cutoff=0)[0]
        raise ValueError(
            f"torch has no operator {name!r}, which fallback_ops names. Did you mean {nearest!r}?"
        )


def choose(kind: str, given: Any, known: Iterable[str]) -> str:
    known = list(known)
    if given not in known:
        nearest = difflib.get_close_matches(str(given), known, n=1, cutoff=0)[0]
        raise ValueError(
            f"subgraph_lower has no {kind} {given!r}. Did you mean {nearest!r}? "
            f"The {kind}s are: {', '.join(known)}."
        )
    return str(given)
