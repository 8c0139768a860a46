"""The interpreter for the pointwise subgraph of a higher-order operator."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import sympy
import torch
from torch import fx

from ..compat.operators import outside_tracing
from ..errors import SubgraphLoweringException
from ..index import ZERO, Expr, dot
from ..ir import FoldingTracer, Value, View, leaves, map_leaves
from ..ir.dtypes import NAMES
from ..options import Options
from .builder import ProgramBuilder
from .elementwise import apply_rule, number_as_value
from .nodes import Unsupported, aten, by_schema, example, is_view, mutates, origin_of, packet_of
from .registry import LOOPS, POINTWISE
from .site import checked_index
from .sizes import Unbound

_SAME_TENSOR = {
    aten.alias.default,
    aten.detach.default,
    aten.detach_.default,  # of a constant index
    aten.clone.default,
    aten.lift_fresh_copy.default,
}
_RESHAPES = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.expand}
_NUMBER_OPERATORS = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    operator.neg: "neg",
    operator.pow: "pow",
}
_MAKE_IT_OUTSIDE = "Make the tensor outside the function, and capture it."


class PointwiseSubgraphLowering(fx.Interpreter):
    """Traces a subgraph into `ops`, by the same rules as the graph around it.

    `run` takes, for each placeholder, a `Value` (one element), a `View` (a captured tensor) or a
    size, and returns a flat list with a `Value` or None for each output. Nodes need `meta["val"]`.

    The subgraph is applied to tensors of `shape`, at `position`, which is where captured tensors
    are read when they are not indexed. A `shape` of None allows any. `role` names it in errors.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        ops: FoldingTracer | None = None,
        *,
        role: str = "the subgraph",
        shape: Sequence[Expr] | None = (),
        position: Sequence[Expr] = (),
        program: ProgramBuilder | None = None,
    ) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.ops = ops or FoldingTracer()
        self.role, self.shape, self.position = role, shape, tuple(position)
        self.program = program or ProgramBuilder("subgraph", Options())

    def run_node(self, node: fx.Node) -> Any:
        try:
            if node.op == "output":
                return [self._result(x) for x in leaves(super().run_node(node))]
            if node.op == "placeholder":
                return super().run_node(node)
            self.ops.locate(origin_of(node))
            if node.op == "get_attr":
                return self._constant(node, super().run_node(node))
            return self.lower_call(node, *self.fetch_args_kwargs_from_env(node))
        except Unbound:
            self.refuse(node, "gives a size that depends on data", _MAKE_IT_OUTSIDE)
        except Unsupported as unsupported:
            self.refuse(node, f"cannot be lowered: {unsupported.reason}", "Do that step outside.")

    def refuse(self, node: fx.Node, problem: str, advice: str) -> NoReturn:
        origin = origin_of(node)
        subject = "has a result that" if node.op == "output" else f"calls {origin.operator}, which"
        where = [f"  {origin.source}"] if origin.source else []
        lines = [f"{self.role} {subject} {problem}.", *where, advice]
        raise SubgraphLoweringException("\n".join(lines)) from None

    def element(self, operand: Any) -> Any:
        """The current element of a captured tensor. Values and numbers stay as they are."""
        if not isinstance(operand, View):
            return operand
        if not self._fits(operand.sizes):
            raise Unsupported(f"it needs a whole captured tensor of sizes {list(operand.sizes)}")
        if operand.dtype not in NAMES:
            raise Unsupported(f"kernels do not compute in {operand.dtype}")
        return self.ops.load(*operand.at((ZERO,) * operand.rank + self.position))

    def lower_call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, result = node.target, node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        if target is aten._assert_tensor_metadata.default:
            return None
        if target in _SAME_TENSOR:
            return args[0]
        if mutates(target):
            self.refuse(node, "mutates a tensor", "Use the form that returns a new value.")
        if target is aten._local_scalar_dense.default:
            return self.element(args[0])
        if isinstance(result, torch.SymInt) and not any(isinstance(x, Value) for x in args):
            return self.program.sizes(result)
        if target in _NUMBER_OPERATORS and isinstance(result, torch.SymFloat):
            numbers = [self._as_float(arg) for arg in args]
            return self.ops.apply(_NUMBER_OPERATORS[target], *numbers)
        if target in POINTWISE:
            return self._pointwise(node, by_schema(target, args, kwargs))
        if args and isinstance(args[0], View):
            if target in (aten.index.Tensor, aten._unsafe_index.Tensor):
                return self._index(node, *args)
            if is_view(target):
                return self._captured_view(node, args)
        if is_view(target) and self._keeps_each_element_in_place(node):
            return map_leaves(lambda _: args[0], result)
        self._refuse_operator(node)

    def _refuse_operator(self, node: fx.Node) -> NoReturn:
        tags = getattr(node.target, "tags", ())
        if torch.Tag.nondeterministic_seeded in tags:
            self.refuse(node, "draws random numbers", _MAKE_IT_OUTSIDE)
        reads = any(isinstance(x, torch.Tensor) for x in leaves(example(node.args)))
        if not reads or "empty" in str(node.target):
            self.refuse(node, "creates a buffer", _MAKE_IT_OUTSIDE)
        built_in = getattr(node.target, "namespace", "") == "aten"
        if node.target in LOOPS or (built_in and torch.Tag.pointwise not in tags):
            advice = "The function sees one element of each operand. Do that step outside it."
            self.refuse(node, "is not pointwise", advice)
        advice = "If it is pointwise, give it one with subgraph_lower.register_pointwise."
        self.refuse(node, "has no rule", advice)

    def _pointwise(self, node: fx.Node, arguments: dict[str, Any]) -> Any:
        results = node.meta["val"]
        for tensor in leaves(results):
            if tensor.dtype not in NAMES:
                raise Unsupported(f"kernels do not compute in {tensor.dtype}")
            if not self._fits(self.program.sizes.of(tensor.shape)):
                problem = f"creates a buffer of sizes {list(tensor.shape)}"
                self.refuse(node, problem, "Compute that outside the function, and capture it.")
        emulate = self.program.options.emulate_precision_casts
        values = iter(apply_rule(self.ops, node, arguments, self.element, emulate))
        return map_leaves(lambda _: next(values), results)

    def _index(self, node: fx.Node, table: View, indices: Sequence[Any]) -> Any:
        """Indexing by elements narrows the window on a captured tensor, so nothing is copied."""
        examples = [index for index in example(node.args[1]) if index is not None]
        if any(index.dtype in (torch.bool, torch.uint8) for index in examples):
            raise Unsupported("it selects by a mask")
        chosen = [dim for dim, index in enumerate(indices) if index is not None]
        others = [dim for dim in range(table.rank) if dim not in chosen]
        if others and any(index.dim() for index in examples):
            raise Unsupported("it gathers whole rows")
        at = [
            checked_index(self.ops, self.element(indices[d]), table.sizes[d], True) for d in chosen
        ]
        offset = table.offset + dot(at, [table.strides[dim] for dim in chosen])
        sizes, strides = (tuple(each[d] for d in others) for each in (table.sizes, table.strides))
        view = View(table.buffer, sizes, strides, offset)
        return view if others else self.element(view)

    def _captured_view(self, node: fx.Node, args: Any) -> Any:
        view, source, sizes = args[0], example(node.args[0]), self.program.sizes
        if node.target is aten.select.int and isinstance(args[2], int):
            dim, index = args[1] % view.rank, args[2]
            start = view.strides[dim] * (index if index >= 0 else view.sizes[dim] + index)
            without = lambda each: each[:dim] + each[dim + 1 :]
            return View(
                view.buffer, without(view.sizes), without(view.strides), view.offset + start
            )
        traced = zip(view.sizes, view.strides, sizes.of(source.stride()))
        if any(size != 1 and stride != assumed for size, stride, assumed in traced):
            raise Unsupported("it reshapes a strided part of a captured tensor")
        if any(result.dtype != source.dtype for result in leaves(node.meta["val"])):
            raise Unsupported("it reinterprets a captured tensor")
        return map_leaves(lambda result: sizes.window(view, source, result), node.meta["val"])

    def _keeps_each_element_in_place(self, node: fx.Node) -> bool:
        source, results = example(node.args[0]), list(leaves(node.meta["val"]))
        before, *after = (_trimmed(self.program.sizes.of(t.shape)) for t in (source, *results))
        if any(result.dtype != source.dtype for result in results):
            return False
        packet = packet_of(node)
        if packet is aten.expand:
            return self._fits(after[0])
        return all(sizes == before for sizes in after) and (not before or packet in _RESHAPES)

    def _fits(self, sizes: Sequence[Expr]) -> bool:
        """Whether a tensor of these sizes has just one element for the current position."""
        if self.shape is None:
            return True
        sizes = _trimmed(sizes)
        pairs = zip(reversed(sizes), reversed(self.shape))
        return len(sizes) <= len(self.shape) and all(size in (1, full) for size, full in pairs)

    def _constant(self, node: fx.Node, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if tensor.dim() or tensor.dtype not in NAMES:
            return self.program.constant(node.name, tensor)
        with outside_tracing():
            return self.ops.constant(tensor.item(), tensor.dtype)

    def _as_float(self, number: Any) -> Value:
        number = self.element(number)
        if isinstance(number, Value):
            return self.ops.cast(number, torch.float64)
        return number_as_value(self.ops, number, torch.float64)

    def _result(self, output: Any) -> Value | None:
        if isinstance(output, (int, float, sympy.Expr)):
            return number_as_value(self.ops, output, None)
        return self.element(output)


def _trimmed(sizes: Sequence[Expr]) -> tuple[Expr, ...]:
    """Without the leading ones, which broadcasting ignores."""
    start = next((dim for dim, size in enumerate(sizes) if size != 1), len(sizes))
    return tuple(sizes[start:])
