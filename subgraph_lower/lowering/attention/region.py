"""Lowers the regions that the front end cuts around written-out attention to `Attention` steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...compat.operators import HigherOrderOperator
from ...index import ONE, ZERO
from ...ir import Body, FoldingTracer, HostValue, Value, View
from ...ir.attention import Attention, Gradients, position_axes
from ...ir.dtypes import value_dtype
from ..graph import GraphLowering
from ..nodes import Unsupported, aten, by_schema, example, packet_of
from ..registry import higher_order
from ..site import Site
from .blocks import blocks_around
from .formulas import Formulas, hides, where_kept
from .pattern import SOFTMAXES, VIEWS, Pattern
from .places import Matrix, Size, shape_of, strides_as

INPUT_GRADIENTS = "of_query", "of_key", "of_value"


class AttentionRegion(HigherOrderOperator):
    """`attention_region(graph, *operands)` means `graph(*operands)`, as one node.

    A forward graph returns the output and a stand-in for the logsumexp, which is all NaN. A
    backward graph takes those two as its last operands, and returns the `INPUT_GRADIENTS` that are
    wanted and then the pattern's sums. The last result of either is not to be used. The softmax's
    `meta["attention"]` is the `Pattern`, with names for nodes.
    """

    def __init__(self) -> None:
        super().__init__("attention_region", cacheable=True)

    def __call__(self, graph: Any, *operands: Any) -> Any:  # type: ignore[override]
        return graph(*operands)


attention_region = AttentionRegion()


@higher_order(attention_region.name())
def lower_region(graph: GraphLowering, node: fx.Node, module: fx.GraphModule, *args: Any) -> Any:
    (softmax,) = (each for each in module.graph.nodes if each.target in SOFTMAXES)
    is_plain = all(graph.program.is_number(x) for x in args if isinstance(x, HostValue))
    if is_plain and "attention" in softmax.meta:
        pattern = softmax.meta["attention"].moved_to({x.name: x for x in module.graph.nodes})
        given = dict(zip(module.graph.find_nodes(op="placeholder"), args))
        try:
            return graph.at_site(node, lambda site: _Region(site, pattern, given).lower())
        except Unsupported:
            pass  # the operator concerned is then reported, as anywhere else
    return graph.inline(module, args)


def copied_operand(matrix: Matrix, groups: Sequence[Size]) -> fx.Node | None:
    """The tensor that `matmul` copied to merge its batches and heads, if kernels can read it."""
    node = matrix.node
    if packet_of(node) not in (aten.view, aten._unsafe_view):
        return None
    copy = node.all_input_nodes[0]
    if packet_of(copy) is not aten.clone or not copy.kwargs or not example(copy).is_contiguous():
        return None
    source, sizes = copy.all_input_nodes[0], (*groups, *shape_of(node)[-2:])
    is_alike = example(source).dtype == example(node).dtype
    return source if is_alike and strides_as(example(source), sizes) else None


class _Region:
    def __init__(self, site: Site, pattern: Pattern, given: dict[fx.Node, Any]) -> None:
        self.site, self.pattern, self.given = site, pattern, given
        self.groups = pattern.batches_and_heads
        self.query, self.key, self.value = map(
            self._operand, (pattern.query, pattern.key, pattern.value)
        )
        self.axes, self.dtype = position_axes(self.query, self.key), value_dtype(self.query.dtype)
        exits = (pattern.exits.get(name) for name in INPUT_GRADIENTS[:2])
        self.of_raw = next((pattern.behind_views(each.scores) for each in exits if each), None)
        self.scale, self.scaled = self._leading_scale()

    def lower(self) -> None:
        site, pattern = self.site, self.pattern
        out, logsumexp = list(self.given.values())[-2:] if pattern.of_out else site.results
        out, logsumexp = self._by_heads(out, pattern.exits["out"].result), self._rows(logsumexp)
        modified, raw, _ = self._modified(self._formulas())
        score = raw.tracer.finish(modified if pattern.of_out else where_kept(modified, raw))
        kept, sees_all = self._mask(), self._is_not_finite(logsumexp) if pattern.of_out else None
        blocks = blocks_around(site, self.axes, kept, sees_all)
        if kept and sees_all:
            ops = FoldingTracer(self.axes)
            kept = ops.finish(kept.replay(ops)[0] | sees_all.replay(ops)[0])
        is_saved = pattern.of_out or any(user.args[1] == 1 for user in site.node.users)
        step = Attention(
            site.program.fresh_name("attention_backward" if pattern.of_out else "attention"),
            *(self.query, self.key, self.value, self.scale, blocks, kept, score),
            *(out, logsumexp if is_saved else None, None, site.origin),
            gradients=self._gradients(pattern.of_out) if pattern.of_out else None,
            factor=self._factor(),
            empty_weight=pattern.empty_weight,
        )
        site.steps.append(step)

    def _formulas(self) -> Formulas:
        return Formulas(self.site, self.pattern, self.given, self.axes)

    def _modified(self, formulas: Formulas) -> tuple[Value, Value, Value]:
        """What the softmax is given, and the parameters `score` and `visible`."""
        raw, visible = map(formulas.ops.param, (self.dtype, torch.bool))
        if self.scaled:
            formulas.known[self.scaled] = raw
        else:
            formulas.set_product(raw)
        return formulas.of(self.pattern.operand(self.pattern.softmax)), raw, visible

    def _mask(self) -> Body | None:
        formulas = self._formulas()
        modified, raw, _ = self._modified(formulas)
        if (hidden := hides(modified, raw)).constant is False:
            return None
        ops = FoldingTracer(self.axes)
        unused = ops.constant(0, self.dtype), ops.constant(True, torch.bool)
        return ops.finish(~formulas.ops.finish(hidden).replay(ops, *unused)[0])

    def _is_not_finite(self, logsumexp: View) -> Body:
        """In such a row eager's weights may be NaN, even the hidden ones, so nothing is skipped."""
        ops = FoldingTracer(self.axes)
        saved = self.site.read(ops, logsumexp, [variable for variable, _ in self.axes[:3]])
        return ops.finish(~(ops.abs(saved) < math.inf))

    def _factor(self) -> Body | None:
        weights = self.pattern.exits["out"].scores
        if not self.pattern.scalings(weights):
            return None
        formulas = self._formulas()
        formulas.known[self.pattern.softmax] = formulas.ops.constant(1, self.dtype)
        return formulas.ops.finish(formulas.of(weights))

    def _gradients(self, of_out: Matrix) -> Gradients:
        pattern, results = self.pattern, iter(self.site.results)
        of_query, of_key, of_value = (
            self._by_heads(next(results), pattern.exits[name].result)
            if name in pattern.exits
            else self.site.temporary(like.sizes, like.dtype, name)
            for name, like in zip(INPUT_GRADIENTS, (self.query, self.key, self.value))
        )
        sums = dict(zip(pattern.sums, results))
        captured = tuple(view.buffer for view in sums.values())
        inputs = of_query, of_key, of_value
        return Gradients(self._operand(of_out), None, *inputs, captured, self._joint(sums), True)

    def _joint(self, sums: dict[fx.Node, View]) -> Body:
        pattern, formulas = self.pattern, self._formulas()
        ops = formulas.ops
        modified, _, visible = self._modified(formulas)
        gradient = ops.param(self.dtype)
        if pattern.softmax_backward:
            formulas.known[pattern.softmax_backward] = gradient
        for node, view in sums.items():
            addend, arguments = (
                pattern.operand(node),
                by_schema(node.target, node.args, node.kwargs),
            )
            at = formulas.position(addend)
            dims = {dim % len(at) for dim in arguments.get("dim") or range(len(at))}
            kept = [ZERO if dim in dims else index for dim, index in enumerate(at)]
            kept = kept if view.rank == len(at) else [i for n, i in enumerate(at) if n not in dims]
            ops.store(*view.at(kept), ops.cast(formulas.of(addend), self.dtype), visible)
        if self.of_raw is None:
            return ops.finish(modified, gradient)
        of_raw = pattern.operand(self.of_raw) if self.scaled else self.of_raw
        return ops.finish(modified, formulas.of(of_raw))

    def _leading_scale(self) -> tuple[float, fx.Node | None]:
        """A constant factor on the product, which kernels apply for free, and the node with it."""
        node = self.pattern.product
        while len(node.users) == 1 and packet_of(next(iter(node.users))) in VIEWS:
            (node,) = node.users
        factors = [_constant_factor(each) for each in (*node.users, self.of_raw) if each]
        is_plain = len(node.users) == 1 and len(self.pattern.product.args) == 2
        if is_plain and factors[0] and factors[0] == factors[-1]:
            return factors[0], next(iter(node.users))
        return 1.0, None

    def _operand(self, matrix: Matrix) -> View:
        source = copied_operand(matrix, self.groups) or matrix.node
        if source not in self.given:
            raise Unsupported("an operand of a product is computed inside it")
        return self._by_heads(self.given[source], matrix, source)

    def _by_heads(self, view: View, matrix: Matrix, source: fx.Node | None = None) -> View:
        """As [batches, heads, rows, width]. `view` holds `source`, or else the matrix's node."""
        sizes = [*self.groups, *shape_of(matrix.node)[-2:]]
        strides = strides_as(example(source or matrix.node), sizes)
        if strides is None:
            raise Unsupported("its batches and heads cannot be told apart")
        order, translate = (0, 1, 3, 2) if matrix.is_swapped else range(4), self.site.program.sizes
        extents, steps = (translate.of([x[dim] for dim in order]) for x in (sizes, strides))
        return View(view.buffer, extents, steps, view.offset)

    def _rows(self, view: View) -> View:
        _, heads, queries = sizes = self.query.sizes[:3]
        return View(view.buffer, sizes, (heads * queries, queries, ONE), view.offset)


def _constant_factor(node: fx.Node) -> float | None:
    number = node.args[1] if packet_of(node) in (aten.mul, aten.div) and not node.kwargs else None
    if not isinstance(number, (int, float)) or not 1e-6 < number < 1e6:
        return None
    return float(number) if packet_of(node) is aten.mul else 1 / number
