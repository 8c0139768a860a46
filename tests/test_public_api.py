"""Pins every public name and signature. After a deliberate change, run this file as a script."""

import dataclasses
import inspect
from pathlib import Path

import subgraph_lower
from subgraph_lower.options import Options

PINNED = Path(__file__).with_name("public_api.txt")

# These classes also serve the passes. docs/subgraphs.md says which members users can rely on.
STABLE = {
    "Body": {"params", "replay", "result_dtypes"},
    "PointwiseSubgraphLowering": set(),
    "TracingOpsHandler": {"finish", "param"},
}


def signature(function):
    """Without annotations, whose spelling depends on the versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def members(cls):
    """What this package defines on a class, leaving out what it inherits from others."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("subgraph_lower")]
    found = {}
    for base in ours:
        found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    is_public = lambda name: not name.startswith("_") or name == "__call__"
    names = STABLE.get(cls.__name__, filter(is_public, found))
    return {name: found[name] for name in sorted(names)}


def describe(name, thing):
    if inspect.ismodule(thing):
        for member in sorted(thing.__all__):
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"{name} < {thing.__base__.__name__}"
    elif inspect.isclass(thing):
        yield name
        for member, value in members(thing).items():
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"
    else:
        yield f"{name}{signature(thing) if callable(thing) else ''}"


def surface():
    names = [line.partition(".")[2] for line in describe("package", subgraph_lower)]
    return names + [f"option {field.name}" for field in dataclasses.fields(Options)]


def test_the_public_api_is_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


def test_the_package_exposes_nothing_else():
    public = {name: value for name, value in vars(subgraph_lower).items() if name[0] != "_"}
    others = {name for name, value in public.items() if not inspect.ismodule(value)}
    assert others <= set(subgraph_lower.__all__)


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
