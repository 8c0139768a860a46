"""The ATen graph of one step: tracing it, asking what depends on what, and running a part of it.

No graph is edited. A new step is a Python function that runs parts of an old one, traced afresh, so
its sizes and strides are always those that torch infers.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ....compat import functorch
from ....compat.operators import HigherOrderOperator, has_effects, outside_tracing, with_effects
from ....compat.tracing import (
    detect_fake_mode,
    disable_functional_mode,
    enable_python_dispatcher,
    suspend_functionalization,
    without_autocast,
)
from ....errors import InternalError
from ....ir import leaves
from ....lowering.nodes import aten, example, is_view, packet_of, size_hint
from ...decompositions.table import decompositions

__all__ = [
    "Layout",
    "StepGraph",
    "apart",
    "elements",
    "has_weight",
    "is_alias",
    "is_product",
    "is_random",
    "is_tiny",
    "is_zero",
    "split_by",
    "trace",
]

Table = Mapping[Any, Callable[..., Any]]

_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_NEED_STRIDES = {aten.view.default, aten._unsafe_view.default}


class Layout:
    """Describes an input of a step without touching a tensor, which an open trace would record."""

    def __init__(self, like: Tensor, shape: Sequence[Any], strides: Sequence[Any] | None) -> None:
        self.like, self.shape, self.strides = like, shape, strides

    @staticmethod
    def of(carries: Iterable[Tensor], xs: Iterable[Tensor], captures: Iterable[Any]) -> list[Any]:
        return [
            *[Layout(carry, carry.shape, None) for carry in carries],
            *[Layout(x, x.shape[1:], x.stride()[1:]) for x in xs],
            *[Layout(x, x.shape, x.stride()) if isinstance(x, Tensor) else x for x in captures],
        ]

    def empty(self) -> Tensor:
        kind: dict[str, Any] = {"dtype": self.like.dtype, "device": self.like.device}
        if self.strides is None:
            return torch.empty(self.shape, **kind)
        return torch.empty_strided(self.shape, self.strides, **kind)


def trace(
    function: Callable[..., Any], inputs: Sequence[Any], table: Table | None = None
) -> fx.GraphModule:
    """The decomposed graph of `function`. A trace that is under way records none of this."""
    fake_mode = detect_fake_mode([x.like if isinstance(x, Layout) else x for x in inputs])
    assert fake_mode is not None
    with apart(), fake_mode, enable_python_dispatcher(), fx.traceback.preserve_node_meta():
        examples = [x.empty() if isinstance(x, Layout) else x for x in inputs]
        table = decompositions() if table is None else table
        module = make_fx(lambda *args: tuple(function(*args)), table)(*examples)
    _drop_tokens(module)
    return module


def _drop_tokens(module: fx.GraphModule) -> None:
    """No token leaves a step, so torch would take what is ordered by one for dead code."""
    graph = module.graph
    nodes = graph.find_nodes(op="call_function", target=with_effects)
    for node in reversed(nodes):  # A token's readers go first.
        _, target, *args = node.args
        node.target, node.args, results = target, tuple(args), node.meta["val"][1:]
        is_single = len(target._schema.returns) <= 1
        node.meta["val"] = results[0] if is_single else results
        for user in list(node.users):
            if user.args[1] and not is_single:
                user.args = node, user.args[1] - 1
            else:
                user.replace_all_uses_with(node)
                graph.erase_node(user)
    if nodes:
        module.recompile()


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Suspends the trace that is under way, and the modes of the program that it traces."""
    with (
        functorch.suspended(),
        suspend_functionalization(),
        disable_functional_mode(),
        disable_proxy_modes_tracing(),
        outside_tracing(),
        torch.inference_mode(False)
        if torch.is_inference_mode_enabled()
        else contextlib.nullcontext(),
        without_autocast(),
        torch.no_grad(),
    ):
        yield


class StepGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.nodes: list[fx.Node] = [node for node in module.graph.nodes if node.op != "output"]
        self.inputs = [node for node in self.nodes if node.op == "placeholder"]
        self.outputs: list[Any] = list(map(_original, leaves(module.graph.output_node().args[0])))
        self.effects = list(filter(_has_effect, self.nodes))
        # A size depends on no tensor's values, even if it was read from a tensor.
        given = free_symbols([x for x in example(self.inputs) if x is not None])
        self._given = given
        self._sizes = {
            node
            for node in self.nodes
            if isinstance(size := example(node), torch.SymInt) and free_symbols(size) <= given
        }

    def has_fixed_shape(self, node: fx.Node) -> bool:
        """Whether it is a tensor with the same shape at every step."""
        value = example(node)
        return isinstance(value, Tensor) and free_symbols(value.shape) <= self._given

    def sources(self, node: fx.Node) -> list[fx.Node]:
        """The nodes whose values this one needs, sizes aside."""
        return [source for source in node.all_input_nodes if source not in self._sizes]

    def ancestors(self, wanted: Iterable[fx.Node], known: Container[fx.Node] = ()) -> list[fx.Node]:
        """`wanted` and all that they need, in order, going no further back than what is `known`."""
        found = set(wanted)
        for node in reversed(self.nodes):
            if node in found and node not in known and node not in self._sizes:
                found.update(self.sources(node))
        return [node for node in self.nodes if node in found]

    def descendants(self, roots: Iterable[fx.Node]) -> set[fx.Node]:
        found = set(roots)
        for node in self.nodes:
            if node not in self._sizes and not found.isdisjoint(self.sources(node)):
                found.add(node)
        return found

    def evaluate(
        self,
        known: Mapping[fx.Node, Any],
        wanted: Sequence[fx.Node],
        wrappers: Mapping[fx.Node, Callable[..., Any]] | None = None,
    ) -> list[Any]:
        """Runs the nodes that lead from `known`, which may have any strides, to `wanted`.

        A node's wrapper is called in its place, with its operator and then its arguments.
        """
        interpreter = _Interpreter(self.module, garbage_collect_values=False)
        interpreter.env = values = dict(known)
        sizes = _sizes_of(known)
        for node in self.ancestors(wanted, known):
            if node not in known:
                for size in self._sizes.intersection([node, *node.all_input_nodes]):
                    values[size] = _size(example(size).node.expr, sizes)
                if node not in self._sizes:
                    interpreter.wrapper = wrappers.get(node) if wrappers else None
                    values[node] = interpreter.run_node(node)
        return [values[node] for node in wanted]

    def twins_in(self, longer: StepGraph) -> dict[fx.Node, fx.Node]:
        """Pairs nodes with those of a trace that began with the same code.

        Names cannot tell, since arithmetic on sizes shares them, and is not always recorded.
        """
        pairs = dict(zip(*[filter(_is_operation, each.nodes) for each in (self, longer)]))
        if any(ours.target != theirs.target for ours, theirs in pairs.items()):
            raise InternalError("The step of a loop gave another graph when it was traced again.")
        return dict(zip(self.inputs, longer.inputs)) | pairs

    def shape_of(self, node: fx.Node, known: Mapping[fx.Node, Any]) -> list[Any]:
        """In terms of the sizes of what is `known`, which an open trace can follow."""
        sizes = _sizes_of(known)
        return [n if isinstance(n, int) else _size(n.node.expr, sizes) for n in example(node).shape]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        results = self.evaluate(dict(zip(self.inputs, inputs)), self.outputs + self.effects)
        return results[: len(self.outputs)]


class _Interpreter(fx.Interpreter):
    wrapper: Callable[..., Any] | None = None

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        target = aten.reshape.default if target in _NEED_STRIDES else target
        return self.wrapper(target, *args, **kwargs) if self.wrapper else target(*args, **kwargs)


def _is_operation(node: fx.Node) -> bool:
    is_number = isinstance(example(node), (torch.SymInt, torch.SymFloat, torch.SymBool, int, float))
    reads_data = node.target is aten._local_scalar_dense.default
    return node.op == "call_function" and (reads_data or not is_number)


def _original(output: fx.Node) -> fx.Node:
    """torch's own loops make users clone an output that is also the carry."""
    is_copy = output.target is aten.clone.default
    return _original(output.all_input_nodes[0]) if is_copy else output


def _sizes_of(known: Mapping[fx.Node, Any]) -> dict[Any, Any]:
    """For each symbolic size of these nodes, what it is now."""
    found: dict[Any, Any] = {}
    for node, value in known.items():
        traced = example(node)
        pairs = zip(traced.shape, value.shape) if isinstance(traced, Tensor) else [(traced, value)]
        found.update({old.node.expr: new for old, new in pairs if isinstance(old, torch.SymInt)})
    return found


def _size(formula: Any, sizes: Mapping[Any, Any]) -> Any:
    if formula in sizes:
        return sizes[formula]
    return sympy_interp(PythonReferenceAnalysis, dict(sizes), formula)


def _has_effect(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    only_checks = schema is not None and not schema.returns
    is_metadata = node.target is aten._assert_tensor_metadata.default
    is_nested = any(_has_effect(inner) for inner in _inner_nodes(node))
    return (
        has_effects(node.target)
        or (only_checks and not is_metadata)
        or is_random(node)
        or is_nested
    )


def _inner_nodes(node: fx.Node) -> list[fx.Node]:
    if node.op != "call_function" or not isinstance(node.target, HigherOrderOperator):
        return []
    root: Any = node.graph.owning_module
    named = [getattr(root, str(x.target)) for x in node.all_input_nodes if x.op == "get_attr"]
    return [
        inner for each in named if isinstance(each, fx.GraphModule) for inner in each.graph.nodes
    ]


def is_random(node: fx.Node) -> bool:
    """Whether it draws numbers, itself or in a subgraph."""
    draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return draws or any(map(is_random, _inner_nodes(node)))


def is_product(node: fx.Node) -> bool:
    return packet_of(node) in _PRODUCTS


def is_tiny(rows: Any, *sides: Any) -> bool:
    """Whether a product has so few terms and columns that its lanes run across the rows.

    It is then cheaper than moving its operands or its result through memory.
    """
    return size_hint(rows) >= 16 and all(isinstance(n, int) and 0 < n <= 8 for n in sides)


def has_weight(node: fx.Node, varying: Container[Any]) -> bool:
    """Whether it is a product of something that varies with a matrix that does not."""
    return is_product(node) and (node.args[-2] in varying) != (node.args[-1] in varying)


def is_alias(node: fx.Node) -> bool:
    """A view, or one of the views that a `split` returns."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return is_view(source.target)


def is_zero(value: Any) -> bool:
    """Whether it is the number 0, or a node that is filled with it."""
    if not isinstance(value, fx.Node):
        return bool(value == 0)
    fills = {aten.zeros: (0,), aten.zeros_like: (0,), aten.scalar_tensor: value.args}
    fills |= dict.fromkeys([aten.full, aten.full_like], value.args[1:])
    return fills.get(packet_of(value), ())[:1] == (0,)


def split_by(values: Sequence[Any], counts: Iterable[int]) -> list[list[Any]]:
    """Runs of these lengths, and then the rest."""
    ends = list(itertools.accumulate(counts))
    return [list(values[start:end]) for start, end in zip([0, *ends], [*ends, len(values)])]


def elements(value: Any) -> int:
    """Of a node or a tensor, for typical sizes."""
    tensors = [each for each in leaves(example(value)) if isinstance(each, Tensor)]
    return sum(math.prod(map(size_hint, each.shape)) for each in tensors)
