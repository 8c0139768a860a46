"""Rebuilds each loop of a forward or backward graph with only the work that has to be in it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from ....lowering.nodes import example, size_hint
from ...decompositions.table import decompositions
from ...rewrites.context import Context
from .generators import drop_marks
from .graph import Layout, StepGraph, Table, is_random, trace
from .motion import Motion
from .operators import steps, steps_back
from .totals import Totals, term_added_to

__all__ = ["simplify_loops"]

_FEW = 1 << 21  # elements of a value at all steps


def simplify_loops(module: fx.GraphModule, context: Context) -> None:
    """From the outside in."""
    drop_marks(module)
    loops = [node for node in module.graph.nodes if node.target in (steps, steps_back)]
    for node in reversed(loops):  # A later loop may turn out not to need an earlier one's output.
        _replace(module, node, context)
        module.graph.eliminate_dead_code(lambda each: each in loops or _stays(each))
    if loops:
        named = {node.target for node in module.graph.find_nodes(op="get_attr", sort=False)}
        for name in [name for name in module._modules if name not in named]:
            delattr(module, name)
        module.recompile()
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            simplify_loops(child, context)


def _stays(node: fx.Node) -> bool:
    return (
        node.is_impure()
        or is_random(node)
        or (node.op == "call_function" and example(node) is None)
    )


def _replace(module: fx.GraphModule, loop: fx.Node, context: Context) -> None:
    table = decompositions(context.options.forces_fallback)
    inputs = [node for node in loop.all_input_nodes if not _subgraph(module, node)]
    readers = [user for user in loop.users if user.users]
    used = sorted({user.args[1] for user in readers})  # type: ignore[type-var]
    if not used and example(loop) and is_random(loop):
        used = [0]  # A kernel needs a result.

    def rebuilt(*values: Any) -> list[Tensor]:
        given = dict(zip(inputs, values))
        value_of: Callable[[fx.Node], Any] = lambda x: _subgraph(module, x) or given[x]
        args: Any = fx.map_arg(loop.args, value_of)
        args = args if loop.target is steps_back else [None, args[0], (), *args[1:]]
        results = _Rebuilder(context.kind != "inference", *args)
        taken = {StorageWeakRef(x.untyped_storage()) for x in values if isinstance(x, Tensor)}
        return [
            _as_promised(x, example(loop)[i], taken) for i, x in zip(used, results(used, table))
        ]

    examples = [x.detach() if isinstance(x, Tensor) else x for x in example(inputs)]
    traced = trace(rebuilt, examples, table)
    results = dict(zip(used, _splice(module, traced, inputs, loop)))
    for user in list(loop.users):
        if user in readers:
            user.replace_all_uses_with(results[user.args[1]])
        module.graph.erase_node(user)
    module.graph.erase_node(loop)


def _subgraph(module: fx.GraphModule, node: fx.Node) -> StepGraph | None:
    value = operator.attrgetter(str(node.target))(module) if node.op == "get_attr" else None
    return StepGraph(value) if isinstance(value, fx.GraphModule) else None


def _splice(module: fx.GraphModule, part: fx.GraphModule, inputs: Any, before: fx.Node) -> Any:
    copies = dict(zip(part.graph.find_nodes(op="placeholder"), inputs))
    with module.graph.inserting_before(before):
        results = module.graph.graph_copy(part.graph, copies)
    for node, copy in copies.items():
        if node.op == "get_attr":
            names = (f"step_{n}" for n in itertools.count())
            copy.target = next(name for name in names if not hasattr(module, name))
            setattr(module, copy.target, operator.attrgetter(str(node.target))(part))
        if node.op != "placeholder" and (
            copy.target in (steps, steps_back) or not copy.stack_trace
        ):
            copy.stack_trace = before.stack_trace
    return results


def _as_promised(value: Tensor, promise: Tensor, taken: set[StorageWeakRef]) -> Tensor:
    """The rest of the graph was traced with these strides, and with memory of its own."""
    # The trace under way cannot follow arithmetic on the sizes of `promise`, so compare formulas.
    formula = lambda n: n if isinstance(n, int) else n.node.expr.expand()
    columns = [map(formula, x) for x in (value.stride(), promise.stride(), promise.shape)]
    alike = all(have == want or size == 1 for have, want, size in zip(*columns))
    if not alike or StorageWeakRef(value.untyped_storage()) in taken:
        hints = [size_hint(x, 2**40) for x in promise.stride()]
        order = sorted(range(value.dim()), key=lambda axis: -hints[axis])
        copy = value.permute(order).clone(memory_format=torch.contiguous_format)
        value = copy.permute([order.index(axis) for axis in range(value.dim())])
    taken.add(StorageWeakRef(value.untyped_storage()))
    return value


class _Rebuilder:
    """Takes the arguments of `steps_back`. For `steps` there is no `advance` and nothing `kept`."""

    def __init__(
        self, trains: bool, advance: StepGraph | None, step: StepGraph, *arguments: Any
    ) -> None:
        self.kept, self.carries, xs, captures, *self.order, self.chunk, self.dims = arguments
        self.step, self.count = step, len(self.carries)
        length = self.order[0]
        self.motion = Motion(step, self.count + len(self.kept), xs, captures, length)
        self.replay = advance and Motion(advance, len(self.kept), xs, captures, length)
        self.totals = Totals(self.motion)
        # Training keeps a cell's vectors anyway. Otherwise memory is spent only on a short loop.
        self.spare = None if trains else _FEW // max(length, 1) if isinstance(length, int) else 0

    def __call__(self, used: Sequence[Any], table: Table) -> list[Tensor]:
        """The operator's results at these positions."""
        step, motion, count = self.step, self.motion, self.count
        ys = {i: step.outputs[i] for i in used if count <= i < len(step.outputs)}
        kept = [i - len(step.outputs) for i in used if i >= len(step.outputs)]
        lasts = [i for i in used if i < count]
        motion.hoist(list(ys.values()), self.spare)
        terms = {
            i: term
            for i in lasts
            if (term := term_added_to(step.inputs[i], step.outputs[i])) and i not in kept
            if self.totals.gains(term) and step.outputs[i] not in ys.values()
        }
        live = _live(
            step, count, [*kept, *set(lasts) - set(terms)], [*ys.values(), *terms.values()]
        )
        nexts = [step.outputs[i] for i in live]
        motion.sink(nexts)
        for y in ys.values():
            motion.stack(y)
        sums = {i: self.totals.of(term, self.carries[i].dtype) for i, term in terms.items()}

        dims = {node: self.dims[i - count] for i, node in ys.items()}
        results = self._run(live, [dims.get(x, 0) for x in motion.stacked], bool(kept), table)
        carried = len(live) + len(self.totals.running)
        self.totals.results = results[len(live) : carried]
        motion.known.update(zip(motion.stacked, results[carried:]))
        found = dict(zip(live, results))
        found |= zip(
            [i + len(step.outputs) for i in live], results[carried + len(motion.stacked) :]
        )
        found |= {i: self._plus(self.carries[i], total()) for i, total in sums.items()}
        found |= {i: self._at_all_steps(node) for i, node in ys.items()}
        return [found[i] for i in used]

    def _plus(self, first: Tensor, total: Tensor) -> Tensor:
        """With no steps, a total is zero times its factors, and those may be infinite."""
        if statically_known_true(self.order[0] > 0):
            return first + total
        has_steps = torch.scalar_tensor(self.order[0], dtype=torch.int64, device=first.device) > 0
        return torch.where(has_steps, first + total, first)

    def _at_all_steps(self, node: fx.Node) -> Tensor:
        if node in self.motion.varying:
            return self.motion.at_all_steps([node])[0]
        value: Tensor = self.motion.once(node)
        return value.expand(self.order[0], *value.shape)

    def _run(self, live: list[int], dims: list[int], keeps: bool, table: Table) -> list[Tensor]:
        """Makes the new loop, whose carries are those that are `live` and then the totals."""
        step, motion, running = self.step, self.motion, self.totals.running
        nexts, added = [step.outputs[i] for i in live], [x for each in running for x in each.nodes]
        wanted = nexts + added + motion.stacked
        if not wanted + step.effects:
            return []
        operands = [motion.operands(wanted + step.effects)]
        states = step.inputs[self.count : len(motion.carries)]
        if self.replay and set(states).intersection(step.ancestors(wanted, operands[0])):
            self.replay.hoist([], self.spare)
            operands.append(self.replay.operands(self.replay.graph.outputs))
        else:
            states = []
        xs, captures = self._shared(operands)
        positions = {id(value): n for n, value in enumerate([*xs, *captures])}

        def given(operands: dict[fx.Node, Any], shared: Sequence[Any]) -> dict[fx.Node, Any]:
            return {node: shared[positions[id(value)]] for node, value in operands.items()}

        def body(*args: Any) -> list[Tensor]:
            carried = len(live) + len(running)
            known = dict(zip([step.inputs[i] for i in live], args))
            known |= zip(states, args[carried:])
            known |= given(operands[0], args[carried + len(states) :])
            values = dict(zip(wanted, step.evaluate(known, wanted + step.effects)))
            totals = [
                total + each.term(*[values[x].to(total.dtype) for x in each.nodes])
                for total, each in zip(args[len(live) :], running)
            ]
            return [
                *map(values.__getitem__, nexts),
                *totals,
                *map(values.__getitem__, motion.stacked),
            ]

        def advance(*args: Any) -> list[Tensor]:
            graph = self.replay.graph  # type: ignore[union-attr]
            known = dict(zip(graph.inputs, args[: len(states)]))
            return graph.evaluate(known | given(operands[1], args[len(states) :]), graph.outputs)

        def traced(function: Callable[..., Any], carries: list[Tensor]) -> fx.GraphModule:
            return trace(function, Layout.of(carries, xs, captures), table)

        starts = [self.carries[i] for i in live] + [each.start for each in running]
        module, (length, reverse) = traced(body, starts + example(states)), self.order
        rest = starts, xs, captures, length
        if states:
            modules = traced(advance, example(states)), module
            return list(steps_back(*modules, self.kept, *rest, reverse, self.chunk, dims))
        return list(steps(module, *rest, reverse != bool(self.replay), self.chunk * keeps, dims))

    def _shared(self, operands: list[dict[fx.Node, Any]]) -> tuple[list[Tensor], list[Any]]:
        """The `xs` and captures of one or both subgraphs, each once."""
        xs: dict[int, Tensor] = {}
        captures: dict[int, Any] = {}
        for motion, needed in zip([self.motion, self.replay], operands):
            for node, value in needed.items():
                (xs if node in motion.varying else captures)[id(value)] = value  # type: ignore
        return list(xs.values()), list(captures.values())


def _live(step: StepGraph, count: int, read: Sequence[int], wanted: list[fx.Node]) -> list[int]:
    """The carries that are `read` after the loop, and all that those or `wanted` depend on."""
    live = sorted(set(read))
    while True:
        needed = step.ancestors([*wanted, *step.effects, *[step.outputs[i] for i in live]])
        grown = [i for i in range(count) if i in live or step.inputs[i] in needed]
        if grown == live:
            return live
        live = grown
