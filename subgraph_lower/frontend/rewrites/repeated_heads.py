"""Lets attention share heads of keys and values that the model has repeated for it.

Under a mask, transformers copies each head of its cache once for each head of queries that reads
it. In decoding, those copies take longer than the attention does.
"""

from __future__ import annotations

from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...lowering.nodes import aten, example, is_plain, new_node
from .context import Context

_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_RESHAPES = aten.view.default, aten._unsafe_view.default


def share_repeated_heads(module: fx.GraphModule, context: Context) -> None:
    """The operator takes fewer heads of keys than of queries, and groups the queries in order."""
    graph = module.graph
    for attention in graph.find_nodes(op="call_function", target=_ATTENTION):
        query, key, value, *rest = attention.args
        sources = [each for each in map(_before_repeating, (key, value)) if each]
        if len(sources) == 2 and example(sources[0]).size(1) == example(sources[1]).size(1):
            with graph.inserting_before(attention), example(query).fake_mode:
                heads = (new_node(attention, aten.select.int, each, 2, 0) for each in sources)
                grouped = graph.call_function(_ATTENTION, (query, *heads, *rest), attention.kwargs)
            attention.replace_all_uses_with(grouped, propagate_meta=True)
            graph.erase_node(attention)


def _before_repeating(reshape: Any) -> fx.Node | None:
    """The `[batch, head, 1, position, width]` that it holds once for each of a group of heads."""
    node = reshape
    for targets in _RESHAPES, [aten.clone.default], [aten.expand.default]:
        if node.target not in targets:
            return None
        node = node.args[0]
    source, expanded, repeated = example((node, reshape.args[0], reshape))
    if not (is_plain(source) and source.dim() == expanded.dim() == 5):
        return None
    batches, heads, copies, positions, width = expanded.shape
    facts = (
        isinstance(heads, int) and isinstance(copies, int),
        *(a == b for a, b in zip(source.shape, (batches, heads, 1, positions, width))),
        *(a == b for a, b in zip(repeated.shape, (batches, heads * copies, positions, width))),
        source.stride(4) == 1,  # ATen reads each head as a plain matrix.
        source.stride(3) >= width,
    )
    return node if all(map(statically_known_true, facts)) else None
