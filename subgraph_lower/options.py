"""What `torch.compile(..., options=..., mode=...)` and the environment can set."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any

TARGETS = ("auto", "cpp", "triton")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")


@dataclasses.dataclass(frozen=True)
class Options:
    target: str = "auto"  # "auto": C++ for CPU tensors, Triton for GPU tensors
    emulate_precision_casts: bool = False
    strict: bool = False
    fallback_ops: frozenset[str] = frozenset()
    mode: str = "default"

    @property
    def autotunes(self) -> bool:
        return self.mode.startswith("max-autotune")

    def target_for(self, device_type: str) -> str | None:
        """The back end that runs kernels on this kind of device, if any does."""
        if device_type == "cpu":
            return "triton" if self.target == "triton" else "cpp"
        return "triton" if device_type == "cuda" else None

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
    for name in ("emulate_precision_casts", "strict"):
        if not isinstance(values.get(name, False), bool):
            raise ValueError(f"the option {name} must be True or False, not {values[name]!r}")
    target = values.get("target") or os.environ.get("SUBGRAPH_LOWER_TARGET") or "auto"
    values["target"] = choose("target", target, TARGETS)
    values["mode"] = choose("mode", mode or values.get("mode") or "default", MODES)
    from_environment = _operator_names(os.environ.get("SUBGRAPH_LOWER_FALLBACK_OPS", ""))
    values["fallback_ops"] = _operator_names(values.get("fallback_ops", ())) | from_environment
    return Options(**values)


def _operator_names(operators: str | Iterable[Any]) -> frozenset[str]:
    listed = operators.split(",") if isinstance(operators, str) else operators
    return frozenset(str(each).strip().replace("::", ".") for each in listed) - {""}


def choose(kind: str, given: Any, known: Iterable[str]) -> str:
    known = list(known)
    if given not in known:
        nearest = difflib.get_close_matches(str(given), known, n=1, cutoff=0)[0]
        raise ValueError(
            f"subgraph_lower has no {kind} {given!r}. Did you mean {nearest!r}? "
            f"The {kind}s are: {', '.join(known)}."
        )
    return str(given)
