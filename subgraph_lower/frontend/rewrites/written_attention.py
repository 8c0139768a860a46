"""Turns attention that is written out into one node for each pass, so that no score is stored.

It works on the joint graph, before the partitioner. There `@`, `einsum`, autocast, in-place masks
and `scaled_dot_product_attention` with dropout have all become the same few operators, and
autograd has already written the pointwise part of the backward pass.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ...ir.dtypes import HALVES, value_dtype
from ...lowering.attention.formulas import is_formula
from ...lowering.attention.pattern import COPIES, SOFTMAXES, VIEWS, Pattern
from ...lowering.attention.places import Matrix, matrix_behind, shape_of
from ...lowering.attention.region import INPUT_GRADIENTS, attention_region, copied_operand
from ...lowering.nodes import (
    Unsupported,
    aten,
    example,
    operator_name,
    packet_of,
    size_hint,
    users_through_views,
)
from ...lowering.reasons import require_supported
from ...options import Options
from .attention_matcher import find_attention
from .context import Context

_FEWEST_QUERIES, _FEWEST_KEYS, _WIDEST_HEAD = 8, 16, 256
_FEWEST_PRODUCTS = 1 << 20  # fewer would not repay a second of compiling
_MANY_SCORES = 1 << 22  # so many that their memory outweighs the other considerations
_MOST_ABSORBED = 24


def outline_attention(module: fx.GraphModule, context: Context) -> None:
    graph, options, trains = module.graph, context.options, context.kind == "joint"
    softmaxes = [node for node in graph.nodes if node.target in SOFTMAXES]
    for softmax in softmaxes if not options.emulate_precision_casts else ():
        _draw_masks_apart(softmax, options)
        pattern = find_attention(softmax)
        if pattern and (trains or not pattern.of_out) and _is_worthwhile(pattern, options):
            _outline(module, pattern, options)


def _is_worthwhile(pattern: Pattern, options: Options) -> bool:
    nodes = [*pattern.places, *(each.result.node for each in pattern.exits.values())]
    if not all(_is_compiled(node, options) for node in nodes):
        return False
    (queries, width), (keys, value_width) = pattern.query.sizes, pattern.value.sizes
    product = example(pattern.product)
    scores, widths = size_hint(product.numel(), 0), [size_hint(width, 0), size_hint(value_width, 0)]
    if not scores or not all(0 < each <= _WIDEST_HEAD for each in widths):
        return False
    if any(2 * size_hint(example(each).numel(), 0) > scores for each in pattern.sums):
        return False  # a gradient of that size is quadratic in any case
    for length, fewest in (queries, _FEWEST_QUERIES), (keys, _FEWEST_KEYS):
        if isinstance(length, int) and length < fewest:
            return False
    machine = options.machine_for(str(options.target_for(product.device.type)))
    if machine.is_gpu and not machine.has_matrix_units:
        return False  # the library's products are many times faster there
    if scores >= _MANY_SCORES:
        return bool(int(width) and int(value_width))  # guards: a kernel is built for its widths
    if product.dtype in HALVES and machine.has_amx:
        return False
    may_grow = not isinstance(queries * keys, int)
    is_fixed = isinstance(width * value_width, int)
    return is_fixed and (may_grow or scores * max(widths) >= _FEWEST_PRODUCTS)


def _is_compiled(node: fx.Node, options: Options) -> bool:
    try:
        require_supported(example(node.args), example(node), options, moves_scalars=True)
    except Unsupported:
        return False
    return not options.forces_fallback(operator_name(node.target))


def _draw_masks_apart(weights: fx.Node, options: Options) -> None:
    """Splits a dropout of `weights` into eager's own draw, which needs no weights, and its use."""
    for user in list(weights.users):
        if packet_of(user) in VIEWS or packet_of(user) in COPIES:
            _draw_masks_apart(user, options)
        elif user.target is aten.native_dropout.default and _is_compiled(user, options):
            _, chance, trains = user.args
            is_random = trains and isinstance(chance, float) and 0 < chance < 1
            if is_random and example(weights).is_contiguous() and (sizes := _size_nodes(weights)):
                _split_dropout(user, sizes)


def _split_dropout(dropout: fx.Node, sizes: list[Any]) -> None:
    weights, chance = dropout.all_input_nodes[0], float(dropout.args[1])  # type: ignore[arg-type]
    like = example(weights)
    with dropout.graph.inserting_before(dropout), like.fake_mode:
        if like.device.type == "cpu":
            one = _new(dropout, aten.empty.memory_format, [], dtype=torch.bool, device=like.device)
            mask = _new(
                dropout,
                aten.bernoulli.p,
                _new(dropout, aten.expand.default, one, sizes),
                1 - chance,
            )
        else:  # where only dropout's own kernel draws these numbers
            blank = _new(
                dropout, aten.empty.memory_format, sizes, dtype=like.dtype, device=like.device
            )
            mask = _new(
                dropout, operator.getitem, _new(dropout, dropout.target, blank, chance, True), 1
            )
        kept = _new(dropout, aten.native_dropout_backward.default, weights, mask, 1 / (1 - chance))
    for part in list(dropout.users):
        part.replace_all_uses_with(mask if part.args[1] else kept)
        dropout.graph.erase_node(part)
    dropout.graph.erase_node(dropout)


def _size_nodes(node: fx.Node) -> list[Any] | None:
    """Its sizes as arguments that do not depend on it."""
    is_fixed = isinstance(example(node).numel(), int)
    earlier = () if is_fixed else (each for each in node.graph.nodes if each < node)
    known = {each.meta["val"].node.expr: each for each in earlier if _is_size(each)}
    sizes = [n if isinstance(n, int) else known.get(n.node.expr) for n in shape_of(node)]
    return None if None in sizes else sizes


def _is_size(node: fx.Node) -> bool:
    return isinstance(example(node), torch.SymInt)


def _outline(module: fx.GraphModule, pattern: Pattern, options: Options) -> None:
    exits, out = pattern.exits, pattern.exits["out"].result
    gradients = [exits[name].result.node for name in INPUT_GRADIENTS if name in exits]
    gradients += pattern.sums
    inside = {*pattern.places, out.node, *gradients}
    inside |= _views_of_operands(pattern, inside) | _formulas_read(pattern, options)
    forward = _Cut(pattern, [out.node], inside)
    backward = _Cut(pattern, [out.node, *gradients], inside) if gradients else None
    later = _dependents(gradients)
    if backward and not set(backward.operands).isdisjoint([*later, *gradients]):
        return
    with example(out.node).fake_mode:
        inner = forward.copies[out.node]
        results = forward.call(
            module, [inner, _unknown_rows(inner, out)], out.node, pattern.softmax
        )
        if backward:
            last = max(gradients)
            for node in reversed(later):
                last.append(node)
            backward.add_operand(_safe_from_the_caller(results[0], out.node))
            backward.add_operand(results[1])
            wanted = [backward.copies[each] for each in gradients]
            found = backward.call(module, wanted, last, last, unused=backward.copies[out.node])
            for old, new in zip(gradients, found):
                old.replace_all_uses_with(new)
    out.node.replace_all_uses_with(results[0])
    for node in sorted([*inside, results[1]], reverse=True):
        if not node.users:
            module.graph.erase_node(node)


def _unknown_rows(node: fx.Node, out: Matrix) -> fx.Node:
    """A NaN for each query."""
    column = _new(node, aten.select.int, node, -2 if out.is_swapped else -1, 0)
    kind = {"dtype": value_dtype(example(node).dtype), "memory_format": torch.contiguous_format}
    return _new(node, aten.full_like.default, column, math.nan, **kind)


def _views_of_operands(pattern: Pattern, inside: Collection[fx.Node]) -> set[fx.Node]:
    """The transposes of the products' operands, and the copies that kernels do not need."""
    found: set[Any] = set()
    products = [each.result.node for each in pattern.exits.values()]
    for product in filter(None, (pattern.product, pattern.incoming, *products)):
        for node in (each for each in product.args[-2:] if each not in inside):
            matrix = matrix_behind(node)
            source = copied_operand(matrix, pattern.batches_and_heads) or matrix.node
            while node is not source:
                found.add(node)
                node = node.args[0]  # type: ignore[union-attr, assignment]
    return found


def _formulas_read(pattern: Pattern, options: Options) -> set[fx.Node]:
    """Constants, and masks and biases that would be as large as one head's scores if stored."""
    least = size_hint(pattern.query.sizes[0] * pattern.key.sizes[0], 0)
    readers = [node for node in pattern.places if node not in (pattern.product, pattern.incoming)]
    pending = [each for node in readers for each in node.all_input_nodes]
    pending += pattern.product.all_input_nodes[:1] * (len(pattern.product.args) == 3)
    found: set[fx.Node] = set()
    for node in pending:
        if node in found or node in pattern.places or not is_formula(node):
            continue
        is_constant = all(map(_is_size, node.all_input_nodes))
        is_large = size_hint(example(node).numel(), 0) >= least and len(found) < _MOST_ABSORBED
        # A clone is how torch keeps the old value of an input that the function changes.
        is_wanted = (is_constant or is_large) and packet_of(node) is not aten.clone
        if is_wanted and _is_compiled(node, options):
            found.add(node)
            pending += node.all_input_nodes
    return found - {pattern.query.node, pattern.key.node, pattern.value.node}


def _dependents(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """What is computed from `nodes` before the last of them, in order."""
    found = dict.fromkeys(nodes)
    node, last = min(nodes, default=None), max(nodes, default=None)
    while node is not None and (node := node.next if node is not last else None):
        if any(each in found for each in node.all_input_nodes):
            found[node] = None
    return [node for node in found if node not in nodes]


def _safe_from_the_caller(out: fx.Node, original: fx.Node) -> fx.Node:
    """Eager's backward does not need the output, so a caller may overwrite it."""
    if not any(user.op == "output" for user in users_through_views(original)):
        return out
    with out.graph.inserting_after(out):
        copy = _new(out, aten.clone.default, out)
    copy.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    return copy


class _Cut:
    """A copy of `roots` and of what they are computed from, as far as that is `inside`."""

    def __init__(
        self, pattern: Pattern, roots: Sequence[fx.Node], inside: Collection[fx.Node]
    ) -> None:
        self.graph, self.operands = fx.Graph(), list[fx.Node]()
        self.copies: dict[fx.Node, fx.Node] = {}
        needed, pending = set(roots), list(roots)
        for node in pending:
            pending += [
                each for each in node.all_input_nodes if each not in needed and each in inside
            ]
            needed.update(node.all_input_nodes)
        for node in sorted(needed.difference(inside)):
            self.copies[node] = self.add_operand(node)
        for node in sorted(needed.intersection(inside)):
            self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        # By name, since torch copies a backward graph before it is lowered.
        names = {node: copy.name for node, copy in self.copies.items()}
        self.copies[pattern.softmax].meta["attention"] = pattern.moved_to(names)

    def add_operand(self, node: fx.Node) -> fx.Node:
        first = next((each for each in self.graph.nodes if each.op != "placeholder"), None)
        with self.graph.inserting_before(first) if first else contextlib.nullcontext():
            placeholder = self.graph.placeholder(f"operand_{len(self.operands)}")
        placeholder.meta["val"] = example(node)
        self.operands.append(node)
        return placeholder

    def call(
        self,
        module: fx.GraphModule,
        results: list[fx.Node],
        place: fx.Node,
        like: fx.Node,
        unused: fx.Node | None = None,
    ) -> list[fx.Node]:
        """Adds the region before `place`, and gives the nodes for its results."""
        self.graph.output([*results, unused])  # which keeps it from being removed
        name = f"attention_graph_{len(list(module.children()))}"
        module.add_module(name, fx.GraphModule(torch.nn.Module(), self.graph))
        with module.graph.inserting_before(place):
            args = module.graph.get_attr(name), *self.operands
            region = module.graph.call_function(attention_region, args)
            region.meta = _meta(like, [*map(example, results), None])
            return [_new(like, operator.getitem, region, n) for n in range(len(results))]


def _new(like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = like.graph.call_function(op, args, kwargs)
    node.meta = _meta(like, op(*example(args), **kwargs))
    return node


def _meta(like: fx.Node, value: Any) -> dict[str, Any]:
    """The source line, the pass and the checkpoint of `like`."""
    return {key: each for key, each in like.meta.items() if key != "tensor_meta"} | {"val": value}
