"""The interpreter for a whole graph. Each node becomes loops, a view, a size or a call."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..compat.operators import HigherOrderOperator
from ..ir import Buffer, FoldingTracer, HostValue, Program, View, leaves, map_leaves
from ..options import Options
from .builder import InLibrary, ProgramBuilder, never
from .elementwise import apply_rule
from .nodes import (
    Unsupported,
    aten,
    by_schema,
    call_by_schema,
    example,
    is_plain,
    is_view,
    mutates,
    operator_name,
    origin_of,
)
from .reasons import missing_rule, require_supported
from .registry import DRAWS, HIGHER_ORDER, LOOPS, POINTWISE
from .site import Position, Site, stays_in_buffer
from .sizes import Unbound

# They check or hint what the compiler has already relied on.
_NO_OPS = {aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default}
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_OPAQUE = object()


def lower_graph(
    module: fx.GraphModule, options: Options, name: str = "graph", in_library: InLibrary = never
) -> Program:
    """Lowers a functional ATen graph whose nodes carry `meta["val"]`."""
    return GraphLowering(module, ProgramBuilder(name, options, None, in_library)).lower()


class GraphLowering(fx.Interpreter):
    """A node's value is a `View`, a size, a `HostValue`, a constant, or a list of those."""

    def __init__(self, module: fx.GraphModule, program: ProgramBuilder) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.program, self.options = program, program.options
        self._inputs: list[Any] = []
        self._updates: dict[Buffer, Buffer] = {}
        self._claimed: set[Buffer] = set()
        self._late_copies: list[tuple[fx.Node, Any]] = []
        self._nested: dict[Any, Program] = {}

    def lower(self) -> Program:
        nodes = self.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val") for node in nodes]
        names = [node.meta.get("name") or node.name for node in nodes]
        self._inputs, bindings = self.program.holders(names, examples)
        copies = self.graph.find_nodes(op="call_function", target=aten.copy_.default)
        mutated = {copy.args[0] for copy in copies}
        self.program.updated.update(x for x, node in zip(self._inputs, nodes) if node in mutated)
        outputs = self.run(*map(self.program.value_of, self._inputs, examples))
        for node, args in self._late_copies:
            self.call(node, node.target, args, {}, barrier=True)
        program = self.program.finish(self._inputs, bindings, outputs, self._updates.items())
        weights = (holder for node, holder in zip(nodes, self._inputs) if node.meta.get("frozen"))
        return dataclasses.replace(program, frozen=frozenset(weights) | self.program.kept_if_frozen)

    def nested(self, module: fx.GraphModule, name: str) -> Program:
        """A subgraph as a program of its own, which sees this one's sizes."""
        if module not in self._nested:
            builder = ProgramBuilder(name, self.options, self.program, self.program.in_library)
            self._nested[module] = GraphLowering(module, builder).lower()
        return self._nested[module]

    def inline(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        """Lowers a subgraph's nodes into this program."""
        return GraphLowering(module, self.program).run(*operands)

    def at_site(self, node: fx.Node, rule: Callable[[Site], None]) -> Any:
        """Runs a rule, and keeps its loops unless it raises `Unsupported`."""
        site = Site(self.program, node)
        try:
            if any(result.numel != 0 for result in site.results):
                rule(site)
        except Unsupported:
            self.program.release_names(result.buffer.name for result in site.results)
            raise
        filled = {buffer for step in site.steps for buffer in step.writes}
        for result in site.results:
            if result.buffer not in filled:
                self.program.allocate(result.buffer, site.origin)
        self.program.add(site.steps)
        return site.value

    def call(
        self,
        node: fx.Node,
        target: Any,
        args: Sequence[Any],
        kwargs: Any,
        why: Unsupported | None = None,
        **facts: Any,
    ) -> Any:
        """Leaves a node to `target`, which returns what the node does."""
        facts.setdefault("aliases", is_view(target) or getattr(target, "namespace", "") != "aten")
        if why:
            facts.update(reason=why.reason, expected=why.expected)
        result = node.meta.get("val", _OPAQUE) if node.users else None
        if isinstance(result, (list, tuple)) and _only_unpacked(node):
            used = {user.args[1] for user in node.users if user.users}
            result = [item if number in used else None for number, item in enumerate(result)]
        return self.program.call(target, args, kwargs, result, origin_of(node), **facts)

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "call_function":
            return self._lower_call(node, *self.fetch_args_kwargs_from_env(node))
        if node.op in ("call_method", "call_module"):
            raise ValueError(f"{node.format_node()} does not belong in an ATen graph")
        value = super().run_node(node)
        if node.op == "get_attr" and is_plain(value):
            return self.program.constant(node.name, value)
        return value

    def _lower_call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, result = node.target, example(node)
        if target is operator.getitem and isinstance(args[0], (list, tuple, dict)):
            return args[0][args[1]]
        if target in _NO_OPS:
            return None
        if target is aten.copy_.default:
            return self._update_input(node, *args[:2])
        try:
            if isinstance(result, torch.SymInt):
                return self.program.sizes(result)
            if self.options.forces_fallback(operator_name(target)):
                raise Unsupported("the fallback_ops option names it", expected=True)
            if isinstance(target, HigherOrderOperator) and target.name() in HIGHER_ORDER:
                return HIGHER_ORDER[target.name()](self, node, *args, **kwargs)
            if target in DRAWS and self.program.generator:
                return self._apply_rule(node, by_schema(target, args, kwargs), DRAWS[target].rule)
            if target in POINTWISE or target in LOOPS:
                return self._apply_rule(node, by_schema(target, args, kwargs))
            if is_view(target) and (view := self._view(node, args[0])) is not None:
                return view
            why = missing_rule(target)
        except Unbound:
            why = missing_rule(target) and Unsupported("its sizes depend on data", expected=True)
        except Unsupported as unsupported:
            why = None if is_view(target) else unsupported
        barrier = mutates(target) or not node.users
        fills = not barrier and self._is_dense_product(node)
        return self.call(node, target, args, kwargs, why, barrier=barrier, fills=fills)

    def _is_dense_product(self, node: fx.Node) -> bool:
        """The host allocates the result of such a one."""
        if node.target not in _PRODUCTS or self.options.forces_fallback(operator_name(node.target)):
            return False
        result = example(node)
        is_alike = lambda x: is_plain(x) and (x.dtype, x.device) == (result.dtype, result.device)
        return all(map(is_alike, (result, *example(node.args)))) and result.is_contiguous()

    def _apply_rule(self, node: fx.Node, arguments: dict[str, Any], rule: Any = None) -> Any:
        rule = rule or LOOPS.get(node.target)
        operands, is_pointwise = example((node.args, node.kwargs)), rule is None
        require_supported(operands, node.meta["val"], self.options, moves_scalars=is_pointwise)
        if arguments.get("pin_memory"):
            raise Unsupported("only ATen allocates pinned memory", expected=True)
        opaque = [each for each in leaves(arguments) if isinstance(each, HostValue)]
        if not all(map(self.program.is_number, opaque)):
            raise Unsupported("an operand is not a plain tensor or number", expected=True)
        if rule:
            return self.at_site(node, lambda s: call_by_schema(rule, node.target, s, arguments))
        return self.at_site(node, lambda site: _pointwise_loop(site, arguments))

    def _view(self, node: fx.Node, base: Any) -> Any:
        """torch has already worked out every view's sizes, strides and offset."""
        source, result = example(node.args[0]), node.meta["val"]
        same_kind = lambda t: is_plain(t) and (t.dtype, t.device) == (source.dtype, source.device)
        if not isinstance(base, View) or not all(map(same_kind, leaves(result))):
            return None
        view = map_leaves(lambda each: self.program.sizes.window(base, source, each), result)
        if node.target is not aten.as_strided.default:
            return view
        # It counts from the start of the storage, which is known only for what loops fill.
        return view if base.buffer in self.program.looped and stays_in_buffer(view) else None

    def _update_input(self, node: fx.Node, target: Any, source: Any) -> Any:
        """Later nodes still read the old value, so the write waits until all of them have run."""
        try:
            require_supported(example(node.args), None, self.options)
            whole_input = target.buffer in self._inputs and target == target.buffer.whole
            if not whole_input or not isinstance(source, View):
                raise Unsupported("it writes into part of a tensor")
            self._updates[target.buffer] = self._private_copy(node, source, target)
        except Unsupported:
            clone = aten.clone.default
            saved = self.program.call(clone, [source], {}, example(node.args[1]), origin_of(node))
            self._late_copies.append((node, (target, saved)))
        return target

    def _private_copy(self, node: fx.Node, source: View, like: View) -> Buffer:
        """A buffer that holds `source`, is laid out like `like`, and updates no other input."""
        buffer = self.program.original(source.buffer)
        unclaimed = buffer in self.program.looped and buffer not in self._claimed
        if unclaimed and buffer.is_laid_out_like(like.buffer) and source == source.buffer.whole:
            self._claimed.add(buffer)
            return buffer
        return self.at_site(node, lambda site: site.copy(site.result, source)).buffer


def _pointwise_loop(site: Site, arguments: dict[str, Any]) -> None:
    def trace(ops: FoldingTracer, at: Position) -> None:
        read = lambda x: site.read(ops, x, at) if isinstance(x, (View, HostValue)) else x
        emulate = site.program.options.emulate_precision_casts
        for result, value in zip(
            site.results, apply_rule(ops, site.node, arguments, read, emulate)
        ):
            if result.numel != 0:
                site.write(ops, result, at, value)

    site.loop(site.result.sizes, trace)


def _only_unpacked(node: fx.Node) -> bool:
    return all(user.target is operator.getitem for user in node.users)
