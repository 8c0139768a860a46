"""Computes a graph's complex values as pairs of real tensors, in its subgraphs too.

A value goes back into complex memory only for what has no formula, and to be returned. It then has
eager's strides, and the views that were taken of it are taken again, so aliasing is eager's too.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ....ir import leaves
from ....lowering.nodes import (
    aten,
    by_schema,
    call_by_schema,
    example,
    is_view,
    mutates,
    operator_name,
    packet_of,
)
from ....options import Options
from ...operators.loops.graph import is_random
from ..context import Context
from .formulas import FORMULAS, PRODUCTS, can_be_split, has_formula, is_complex
from .parts import Builder, Pair, Real, is_dense

__all__ = ["split_complex_numbers"]

_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_VIEWS = {
    getattr(aten, name)
    for name in """
        _conj _neg_view alias detach diagonal expand permute select slice split split_with_sizes
        squeeze t transpose unbind unfold unsafe_split unsqueeze view_as_complex view_as_real
    """.split()  # noqa: SIM905
}
_READ_STORAGE = aten.as_strided, aten.as_strided_scatter
# Their subgraphs take the tensors of their lists in order, and give those that they return.
_STEPS = "subgraph_lower_steps", "subgraph_lower_steps_back"  # which take any strides
_WITH_SUBGRAPHS = *_STEPS, "associative_scan", "cond", "while_loop"


def split_complex_numbers(module: fx.GraphModule, context: Context) -> None:
    if found := _complex_values(module):
        _Splitter(module, context.options, found[0].fake_mode).run()


def _complex_values(root: fx.GraphModule) -> list[Any]:
    graphs = (each.graph for each in root.modules() if isinstance(each, fx.GraphModule))
    values = (example(node) for graph in graphs for node in graph.nodes)
    return [value for value in values if is_complex(value) and hasattr(value, "fake_mode")]


def _is_view(node: fx.Node) -> bool:
    node = node.all_input_nodes[0] if node.target is operator.getitem else node
    return (node.target in _RESHAPES or packet_of(node) in _VIEWS) and bool(node.all_input_nodes)


def _chain(node: fx.Node) -> list[fx.Node]:
    """The node, what it is a view of, and so on."""
    return [node, *_chain(node.all_input_nodes[0])] if _is_view(node) else [node]


def _is_concerned(node: fx.Node) -> bool:
    """Whether it is a complex tensor, or a view of one."""
    kinds = [example(each) for each in _chain(node) if is_complex(example(each))]
    return bool(kinds) and all(map(can_be_split, kinds))


class _Splitter:
    def __init__(
        self, module: fx.GraphModule, options: Options, fake_mode: Any, within: Sequence[str] = ()
    ) -> None:
        """`within` names the operators that this is a subgraph of, from the outermost."""
        self.module, self.options, self.within = module, options, within
        self.ops = Builder(fake_mode)
        self._computed: dict[fx.Node, Pair] = {}  # what is not in complex memory
        self._values: dict[fx.Node, Any] = {}
        self._wholes: dict[fx.Node, fx.Node] = {}
        self._replaced: list[fx.Node] = []
        nodes = list(module.graph.nodes)
        first = next(node for node in nodes if node.op != "placeholder")
        self._after = {x: first if x.op == "placeholder" else x.next for x in nodes}

    def run(self) -> None:
        graph = self.module.graph
        for node in list(graph.nodes):
            self.ops.origin = self.ops.place = node
            if node.op == "placeholder":
                if self.within and is_complex(example(node)):
                    self._split_input(node)
            elif node.op == "output":
                (self._split_results if self.within else self._return)(node)
            elif node in self._computed or _is_view(node):
                self._replaced += [node] * _is_concerned(node)
            elif self._has_formula(node):
                self._apply_formula(node)
            elif node.target is aten.sym_size.int and _is_concerned(node.all_input_nodes[0]):
                part, *_ = leaves(self._value(node.all_input_nodes[0]))
                args = part.node, node.args[1]
                node.replace_all_uses_with(self.ops.node(node.target, args, {}, example(node)))
                self._replaced.append(node)
            elif not self._split_subgraphs(node):
                self._keep(node)
        unneeded = {*self._replaced, *self.ops.added}
        for node in reversed(graph.nodes):
            if node in unneeded and not node.users:
                graph.erase_node(node)
        self.module.recompile()

    def _has_formula(self, node: fx.Node) -> bool:
        """Outside a loop, the library's complex product beats four real ones."""
        is_own = self.options.matmul == "own" or any(name != "cond" for name in self.within)
        return (
            has_formula(node)
            and (node.target not in PRODUCTS or is_own)
            and self.options.target_for(example(node).device.type) is not None
            and not self.options.forces_fallback(str(node.target))
        )

    def _apply_formula(self, node: fx.Node) -> None:
        ops, result = self.ops, example(node)
        args, kwargs = self._map(node.args), dict(zip(node.kwargs, self._map(node.kwargs.values())))
        operands = example(node.args)
        if result.is_complex():
            dtype = result.dtype
        elif packet_of(node) in (aten.eq, aten.ne):
            dtype = torch.result_type(*operands)
        else:
            dtype = operands[0].dtype
        ops.device, ops.dtype = result.device, dtype.to_real()
        arguments = by_schema(node.target, args, kwargs)
        made = call_by_schema(FORMULAS[node.target].apply, node.target, ops, arguments)
        if isinstance(made, Pair):
            self._computed[node] = self._in_full(made)
        else:
            node.replace_all_uses_with(ops.laid_out_like(made, result).node)
        self._replaced.append(node)

    def _in_full(self, z: Pair) -> Pair:
        """The parts of `complex(column, row)` have to broadcast."""
        if str(z.real.example.shape) == str(z.imag.example.shape):
            return z
        room = self.ops.zeros_like(z.real + z.imag)
        return z.map(lambda part: self.ops.copy(room, part))

    def _map(self, args: Any) -> list[Any]:
        is_tensor = lambda x: isinstance(x, fx.Node) and isinstance(example(x), torch.Tensor)
        one = lambda x: self._value(x) if is_tensor(x) else x
        return [self._map(x) if isinstance(x, (list, tuple)) else one(x) for x in args]

    def _value(self, node: fx.Node) -> Any:
        """Its elements, with any strides: a `Pair` if they are complex, and else a `Real`."""
        if node not in self._values:
            with self._just_after(node):
                self._values[node] = self._computed.get(node) or self._derive(node)
        return self._values[node]

    @contextlib.contextmanager
    def _just_after(self, node: fx.Node) -> Iterator[None]:
        """What is made there serves all that read the node, whichever asks first."""
        ops, before = self.ops, (self.ops.origin, self.ops.place)
        ops.origin, ops.place = node, self._after.get(node, node.next)
        yield
        ops.origin, ops.place = before

    def _is_in_memory(self, node: fx.Node) -> bool:
        base, value = _chain(node)[-1], example(node)
        is_lazy = value.is_conj() or value.is_neg()
        return is_complex(example(base)) and base not in self._computed and not is_lazy

    def _derive(self, node: fx.Node) -> Any:
        ops, value = self.ops, example(node)
        if not _is_concerned(node):
            return Real(ops, node)
        if not _is_view(node) and (value.is_conj() or value.is_neg()):
            return self._parts(ops.interleaved(ops.clone(Real(ops, node)).node))
        if value.is_complex() and self._is_in_memory(node):
            return self._parts(ops.interleaved(node))
        source = node.all_input_nodes[0]
        if node.target is aten.view_as_complex.default:
            return self._parts(self._value(source))
        if node.target is aten.view_as_real.default:
            if self._is_in_memory(source):
                return ops.interleaved(source)
            return ops.stack(list(self._value(source)), -1)
        if node.target is aten._conj.default:
            return Pair((z := self._value(source)).real, -z.imag)
        if source.target is aten.view_as_real.default and (k := _selected_part(node)) is not None:
            return self._value(source.all_input_nodes[0])[k]
        viewed = self._value(source.all_input_nodes[0] if _is_piece(node) else source)
        view = lambda x: self._view(node, x)
        return viewed.map(view) if isinstance(viewed, Pair) else view(viewed)

    def _view(self, node: fx.Node, x: Real) -> Real:
        if node.target is aten._neg_view.default:
            return -x
        if _is_piece(node):
            return self.ops.call(
                operator.getitem, self._view(node.all_input_nodes[0], x), node.args[1]
            )
        x = self.ops.contiguous(x) if node.target in _RESHAPES else x
        return self.ops.call(node.target, x, *node.args[1:], **node.kwargs)

    def _parts(self, both: Real) -> Pair:
        return Pair(self._part(both.node, 0), self._part(both.node, 1))

    def _part(self, both: fx.Node, k: int) -> Real:
        """The gradient of `z.imag` is written into zeros, which need not be interleaved."""
        if both.target is aten.clone.default:
            return self._part(both.all_input_nodes[0], k)
        if both.target is aten.select_scatter.default and (at := _selected_part(both)) is not None:
            old, new = (Real(self.ops, x) for x in both.args[:2])  # type: ignore[arg-type]
            if old.node.target is aten.full.default and new.example.dtype == old.example.dtype:
                return new if at == k else self.ops.full_like(new, old.node.args[1])
        return self.ops.call(aten.select.int, Real(self.ops, both), -1, k)

    def _whole(self, node: fx.Node) -> fx.Node:
        """The tensor that eager has there, with its strides and aliasing."""
        if node not in self._wholes:
            with self._just_after(node):
                self._wholes[node] = self._restore(node)
        return self._wholes[node]

    def _restore(self, node: fx.Node) -> fx.Node:
        value = example(node)
        if self.within and _has_lost_its_layout(node):
            return self.ops.packed(self._value(node), value).node
        if node in self._computed and (is_dense(value) or _is_piece(node)):
            return self.ops.packed(self._computed[node], value).node
        if node.target is aten.view_as_real.default and not example(node.args[0]).is_neg():
            return self.ops.interleaved(self._whole(node.all_input_nodes[0])).node
        if node in self._computed or (_is_view(node) and _is_concerned(node)):
            node.args = fx.map_arg(node.args, self._whole)  # type: ignore[assignment]
        return node

    def _keep(self, node: fx.Node) -> None:
        def operand(x: fx.Node) -> fx.Node:
            if not _is_concerned(x):
                return x
            if _minds_layout(node) or is_complex(example(x)):
                return self._whole(x)
            real: Real = self._value(x)
            # Random numbers are given out in the order of memory.
            return (self.ops.laid_out_like(real, example(x)) if is_random(node) else real).node

        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), operand)  # type: ignore

    def _return(self, output: fx.Node) -> None:
        """A real view that is all the user sees of a value needs no complex memory behind it."""
        bases = [_chain(x)[-1] for x in output.all_input_nodes]

        def result(x: fx.Node) -> fx.Node:
            if not _is_concerned(x):
                return x
            base, value = _chain(x)[-1], example(x)
            if base in self._computed and not value.is_complex():
                is_gradient = x.meta.get("partitioner_tag") == "is_backward"
                is_alone = bases.count(base) == 1 and is_dense(value) and not value.is_neg()
                with self._just_after(x):
                    if is_gradient or is_alone:
                        return self.ops.laid_out_like(self.ops.clone(self._value(x)), value).node
            return self._whole(x)

        output.args = fx.map_arg(output.args, result)  # type: ignore[assignment]

    def _split_input(self, node: fx.Node) -> None:
        def part(name: str) -> Real:
            with node.graph.inserting_before(node):
                new = node.graph.placeholder(f"{node.name}_{name}")
            new.meta["val"] = self._room_for_part(example(node))
            return Real(self.ops, new)

        self._computed[node] = Pair(part("real"), part("imag"))
        self._replaced.append(node)

    def _room_for_part(self, z: torch.Tensor, keeps_strides: bool = False) -> torch.Tensor:
        with self.ops.fake_mode:
            kind: Any = {"dtype": z.dtype.to_real(), "device": z.device}
            if keeps_strides:
                return torch.empty_strided(z.shape, z.stride(), **kind)
            return torch.empty(z.shape, **kind)

    def _flattened(self, items: Sequence[Any], name: str) -> list[Any]:
        """What crosses into or out of a subgraph of that operator, with pairs side by side."""
        found = []
        for item in items:
            if not (isinstance(item, fx.Node) and _is_concerned(item)):
                found.append(item)
            elif name in _STEPS:
                found += [part.node for part in leaves(self._value(item))]
            elif is_complex(example(item)):  # Torch's operators refuse aliases.
                found += [self.ops.contiguous(x, copies=True).node for x in self._value(item)]
            elif is_dense(like := example(item)):
                found.append(self.ops.laid_out_like(self._value(item), like).node)
            else:
                found.append(self._whole(item))
        return found

    def _split_results(self, output: fx.Node) -> None:
        (results,) = output.args
        if isinstance(results, (list, tuple)):
            flat = self._flattened(results, self.within[-1])
            output.graph.erase_node(output)
            output.graph.output(tuple(flat))
        else:
            self._keep(output)

    def _split_subgraphs(self, node: fx.Node) -> bool:
        """Whether it is a loop or a branch, and now takes and gives pairs."""
        name = _name(node)
        if name not in _WITH_SUBGRAPHS or any(node.kwargs.values()):
            return False
        named = [x for x in node.args if isinstance(x, fx.Node) and x.op == "get_attr"]
        modules = [operator.attrgetter(str(x.target))(self.module) for x in named]
        modules = [each for each in modules if isinstance(each, fx.GraphModule)]
        if not all(map(_can_split, modules)):
            return False
        for module in filter(_complex_values, modules):
            _Splitter(module, self.options, self.ops.fake_mode, (*self.within, name)).run()
        results, is_list = list(example(node)), lambda x: isinstance(x, (list, tuple))
        if not any(map(is_complex, results)) and not any(map(_is_concerned, node.all_input_nodes)):
            return True
        flatten = lambda x: type(x)(self._flattened(x, name)) if is_list(x) else self._operand(x)
        args = list(map(flatten, node.args))
        if name in _STEPS:
            stacks = zip(args[-1], results[len(node.args[-7]) :])  # type: ignore[arg-type]
            args[-1] = [dim for dim, y in stacks for _ in range(1 + y.is_complex())]
        values: list[Any] = []
        starts = []
        for result in results:
            starts.append(len(values))
            rooms = (self._room_for_part(result, name in _STEPS) for _ in Pair._fields)
            values += rooms if is_complex(result) else [result]
        new = self.ops.node(node.target, tuple(args), node.kwargs, tuple(values))
        self.ops.added.remove(new)  # It may have effects.
        item = lambda n: Real(self.ops, self.ops.node(operator.getitem, (new, n), {}, values[n]))
        for user in list(node.users):
            start = starts[user.args[1]]  # type: ignore[index]
            if is_complex(example(user)):
                self._computed[user] = Pair(item(start), item(start + 1))
            else:
                user.replace_all_uses_with(item(start).node)
            self._replaced.append(user)
        self._replaced.append(node)
        return True

    def _operand(self, x: Any) -> Any:
        return self._whole(x) if isinstance(x, fx.Node) and _is_concerned(x) else x


def _has_lost_its_layout(node: fx.Node) -> bool:
    """In a subgraph: whether it is in an operand with gaps, which a copy does not have."""
    base = _chain(node)[-1]
    return base.op == "placeholder" and is_complex(example(base)) and not is_dense(example(base))


def _minds_layout(node: fx.Node) -> bool:
    """Only ATen's own operators are known to take any strides, and to mind no aliasing."""
    op: Any = node.target
    is_aten = getattr(op, "namespace", "") == "aten"
    return not is_aten or mutates(op) or is_view(op) or packet_of(node) in _READ_STORAGE


def _can_split(subgraph: fx.GraphModule) -> bool:
    def is_safe(node: fx.Node) -> bool:
        if node.op == "output" or _is_view(node) or _name(node) in _STEPS:
            return True
        return not (_minds_layout(node) and any(map(_has_lost_its_layout, node.all_input_nodes)))

    values = _complex_values(subgraph)
    writes = (node for node in subgraph.graph.nodes if mutates(node.target))
    is_functional = not any(_is_concerned(x) for node in writes for x in node.all_input_nodes)
    return (
        is_functional and all(map(can_be_split, values)) and all(map(is_safe, subgraph.graph.nodes))
    )


def _name(node: fx.Node) -> str:
    return operator_name(node.target) if node.op == "call_function" else ""


def _is_piece(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _selected_part(node: fx.Node) -> int | None:
    """Which of the two along its last axis a `select` reads, or a `select_scatter` writes."""
    if node.target not in (aten.select.int, aten.select_scatter.default):
        return None
    *_, dim, index = node.args
    is_last = dim in (-1, example(node.args[0]).dim() - 1)
    return index % 2 if is_last and isinstance(index, int) else None
