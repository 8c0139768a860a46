"""Finds where a Dynamo graph's equal layers begin and end."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...ir import leaves
from ...lowering.nodes import size_hint
from ..dynamo_nodes import name_of, storage_of, value_of, written_storages
from ..python_loops.large_trips import are_few_and_large
from ..python_loops.repeats import Repeat, repeats
from ..python_loops.signatures import Key, Signatures, can_be_in_a_body, depends_on_data

FEWEST_LAYERS = 8
_FEWEST_NODES = 16  # in a layer. Shorter ones fuse with each other.
_FEWEST_ELEMENTS = 2**19  # that a layer touches, beside which a call costs little
_STEERS = "custom", "recompute", "autograd_backward"  # of a node's `meta`


class Piece(NamedTuple):
    """A run of nodes. Pieces with equal keys compute the same function of their inputs."""

    nodes: Sequence[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    key: Key = None

    @staticmethod
    def of(nodes: Sequence[fx.Node]) -> Piece:
        inside = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
        inputs = [x for x in read if x not in inside and x.op != "get_attr"]
        return Piece(nodes, inputs, [node for node in nodes if not inside.issuperset(node.users)])


def pieces_of(graph: fx.Graph) -> list[Piece]:
    """All of the graph's work in order, or nothing if it had better be compiled whole."""
    nodes = [node for node in graph.nodes if node.op.startswith("call")]
    is_deep = len(graph.find_nodes(op="placeholder")) >= FEWEST_LAYERS
    if not is_deep or len(nodes) < FEWEST_LAYERS * _FEWEST_NODES or not all(map(_can_move, nodes)):
        return []
    layers = dict(_layers(nodes))
    ends = {0, len(nodes), *layers, *(start + len(x.nodes) for start, x in layers.items())}
    pieces = [layers.get(a) or Piece.of(nodes[a:b]) for a, b in itertools.pairwise(sorted(ends))]
    return pieces if layers and _are_independent(graph, pieces) else []


def is_weight(node: fx.Node) -> bool:
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def _can_move(node: fx.Node) -> bool:
    """Whether it does the same in a graph of its own, given tensors like those it has now."""
    sees_beyond = name_of(node) in ("grad", "storage_offset") or "as_strided" in name_of(node)
    # Each piece would make constants of the variable floats that only the others read.
    is_float = isinstance(value_of(node), torch.SymFloat)
    is_known = can_be_in_a_body(node) or name_of(node) == "_log_api_usage_once"
    return is_known and not (sees_beyond or is_float or depends_on_data(node))


def _layers(nodes: Sequence[fx.Node]) -> Iterator[tuple[int, Piece]]:
    signatures, taken = Signatures(is_in_a_body=False), list[Repeat]()
    anonymous = collections.defaultdict(int, {None: 0})
    numbers: dict[Key, int] = {}
    kinds = [numbers.setdefault(signatures.exact(x, anonymous), len(numbers)) for x in nodes]
    for repeat in repeats(kinds, FEWEST_LAYERS):
        is_free = all(repeat.stop <= x.start or x.stop <= repeat.start for x in taken)
        if not is_free or repeat.period < _FEWEST_NODES:
            continue
        taken.append(repeat)
        found = {
            start: _keyed(Piece.of(nodes[start : start + repeat.period]), signatures)
            for start in _starts(nodes, repeat)
        }
        counts = collections.Counter(piece.key for piece in found.values())
        found = {start: x for start, x in found.items() if 2 * counts[x.key] >= FEWEST_LAYERS}
        if len(found) + 1 >= FEWEST_LAYERS and _are_layers(list(found.values())):
            yield from found.items()


def _starts(nodes: Sequence[fx.Node], repeat: Repeat) -> range:
    """Borders go where the least is handed on, which is where fusion has the least to lose."""
    start, stop, period = repeat
    place = {node: n for n, node in enumerate(nodes[start:stop], start)}
    live: list[list[fx.Node]] = [[] for _ in range(period)]
    for n in range(start, start + 2 * period):
        last = max([place.get(user, n) for user in nodes[n].users], default=n)
        for border in range(max(n + 1, start + period), min(last + 1, start + 2 * period)):
            live[border - start - period].append(nodes[n])
    starts = lambda offset: range(start + offset, stop - period + 1, period)

    def cost(offset: int) -> tuple[Any, ...]:
        handed = live[offset]
        readers = sum(len(node.users) for node in handed)
        amount = _elements(handed), len(handed)
        return not all(map(_can_cross, handed)), amount, -len(starts(offset)), -readers

    best = min(range(period), key=cost)
    # Between convolutions, a result takes the layout that suits them. A graph's result may not.
    feeds_convolution = lambda x: any("conv" in name_of(user) for user in x.users)
    is_image = any(getattr(value_of(x), "ndim", 0) > 3 or feeds_convolution(x) for x in live[best])
    return range(0) if is_image else starts(best)


def _keyed(piece: Piece, signatures: Signatures) -> Piece:
    names = {node: n for n, node in enumerate([*piece.inputs, *piece.nodes])}
    work = [(signatures.exact(x, names), repr([*map(x.meta.get, _STEERS)])) for x in piece.nodes]
    return piece._replace(key=(*map(_kind, piece.inputs), *work, *map(names.get, piece.outputs)))


def _kind(node: fx.Node) -> Key:
    x = value_of(node)
    if not isinstance(x, Tensor):
        return str(x)
    layout = x.dtype, x.device, str((x.shape, x.stride(), x.storage_offset()))
    return layout, x.requires_grad, x.is_leaf, is_weight(node), node.op == "placeholder"


def _are_layers(pieces: Sequence[Piece]) -> bool:
    """With no inputs of their own they are trips, which are rolled unless they are large."""
    first, second, *_ = pieces
    has_own = any(x.op == "placeholder" and x not in second.inputs for x in first.inputs)
    stay_apart = has_own or are_few_and_large(first.nodes, len(pieces))
    return stay_apart and _elements([*first.inputs, *first.nodes]) >= _FEWEST_ELEMENTS


def _elements(nodes: Sequence[fx.Node]) -> int:
    tensors = [x for node in nodes for x in leaves(value_of(node)) if isinstance(x, Tensor)]
    return sum({storage_of(x): size_hint(x.numel()) for x in tensors}.values())


def _can_cross(node: fx.Node) -> bool:
    x = value_of(node)
    if not isinstance(x, Tensor):
        return isinstance(x, torch.SymInt)
    is_known: bool = getattr(x, "constant", None) is not None  # It may be an index or a size.
    is_lazy = bool(x.is_conj() or x.is_neg())
    return bool(str(x.storage_offset()) == "0" and not (is_lazy or is_known))


def _are_independent(graph: fx.Graph, pieces: Sequence[Piece]) -> bool:
    """Whether only plain values pass between them, and no mode or hidden write does."""
    crossing = [x for piece in pieces for x in piece.inputs if x.op != "placeholder"]
    trains = any(_is_trained(node) for node in graph.nodes if node.op != "placeholder")
    written, seen = written_storages(graph.nodes), list[Any]()
    for piece in pieces:
        given = [storage for x in piece.inputs if (storage := storage_of(value_of(x))) in written]
        if len(set(given)) < len(given) or not _restores_modes(piece.nodes):
            return False
        made = {storage_of(value_of(x)) for x in piece.outputs} & written
        seen += made.union(given)
    # A piece may save for its backward what eager does not, so no other may then write to it.
    is_saved_safely = not trains or len(set(seen)) == len(seen)
    results = [x for piece in pieces for x in piece.outputs]
    are_plain = all(isinstance(value_of(x), (Tensor, torch.SymInt)) for x in results)
    # A piece's backward takes zeros for a gradient that never comes, and zero times inf is NaN.
    reached = _reached_by_gradients(graph, written)
    all_get_one = all(x in reached for x in crossing if _is_trained(x))
    return is_saved_safely and are_plain and all_get_one and all(map(_can_cross, crossing))


def _is_trained(node: fx.Node) -> bool:
    return any(getattr(x, "requires_grad", False) for x in leaves(value_of(node)))


def _reached_by_gradients(graph: fx.Graph, written: set[int | None]) -> set[fx.Node]:
    reached: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_written = storage_of(value_of(node)) in written
        passes_on = _is_trained(node) and (node in reached or is_written)
        if passes_on or node.op == "output" or name_of(node) == "setitem":
            reached.update(node.all_input_nodes)
    return reached


def _restores_modes(nodes: Sequence[fx.Node]) -> bool:
    """An autocast that stays open is a value that crosses a border, and is refused as that."""
    switches = [node.args[0] for node in nodes if name_of(node) == "_set_grad_enabled"]
    return not switches or switches[-1] is torch.is_grad_enabled()
