"""Makes a loop operator of a Python loop's body, or says why it cannot.

Indexing by the trip becomes rows of the loop's inputs, and so do numbers that change. A tensor
that the body writes to becomes a carry, or a `Window` if it is written row by row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.functorch import has_dual_level, is_transforming
from ...compat.tracing import is_traceable_wrapper_subclass, keeping_version
from ...ir import leaves
from ..dynamo_nodes import is_loop, name_of, storage_of
from ..operators.loops.scan import run_loop
from .accesses import Access, Window, gathered, rows_of
from .notes import Unrollable, Unsettled
from .numbers import (
    Affine,
    Arithmetic,
    Changing,
    Series,
    computed,
    function_of,
    is_access,
    with_numbers,
)
from .probe import Probe

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
_VIEWS = ("getitem", "select", "narrow", "transpose", "permute", "movedim", "unsqueeze", "squeeze")


def _arguments(node: fx.Node, value_of: Any) -> tuple[Any, Any]:
    return fx.map_arg(node.args, value_of), fx.map_arg(node.kwargs, value_of)


class Trip(fx.Interpreter):
    """Runs a body once. A number may be a `Series`, and an access may find its part `cut` out."""

    def __init__(self, body: fx.GraphModule, cut: dict[fx.Node, Tensor] | None = None) -> None:
        super().__init__(body, garbage_collect_values=False)
        self.extra_traceback, self._cut = False, cut or {}

    def run_node(self, node: fx.Node) -> Any:
        args, kwargs = _arguments(node, self.env.__getitem__)
        is_changing = any(isinstance(self.env[x], Changing) for x in node.all_input_nodes)
        if not is_changing or is_loop(node):
            return super().run_node(node)
        with self._set_current_node(node):
            if node.op == "output":
                raise Unrollable("a number that changes with the trip leaves it")
            if is_access(node):
                return self._access(node, args)
            if not any(isinstance(x, Tensor) for x in leaves(args)) and not _makes_tensor(node):
                return computed(function_of(node), args)
            is_on_number = isinstance(args[0], Series) and not kwargs
            target = function_of(node) if is_on_number and node.op != "call_method" else node.target
            run = lambda args: getattr(self, node.op)(target, args, kwargs)
            return with_numbers(node, run, args)

    def _access(self, node: fx.Node, args: Sequence[Any]) -> Any:
        is_write, access = name_of(node) == "setitem", Access.of(name_of(node), args)
        if node in self._cut:
            part = self._cut[node]
        elif is_write:
            raise Unrollable(
                "it writes at an index that changes with the trip, inside a new tensor"
            )
        else:
            indices = [cut.start.values[None] for cut in access.cuts]  # type: ignore[union-attr]
            part = gathered(args[0], access.cuts, indices).squeeze(0)
        if not is_write:
            return part[access.rest]
        value = args[2].values.to(part.dtype) if isinstance(args[2], Series) else args[2]
        part[access.rest] = value
        return None


def _makes_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), Tensor)


class Steps:
    """The trips of a loop from `first` on, but for the `trips_left` that must run after it."""

    def __init__(
        self,
        body: fx.GraphModule,
        first: int,
        stop: Any,
        carries: Sequence[Tensor],
        captures: Sequence[Any],
        unused: Sequence[int],
    ) -> None:
        self._body, self._first, self._operands = body, first, [*carries, *captures]
        self._index, *self._inputs = body.graph.find_nodes(op="placeholder")
        self._check_modes()
        self._probe = probe = Probe(body, first, len(carries), self._operands)
        # A tensor that is only updated in place is no carry for Python: the name never moves.
        self._carried = [n for n in range(len(carries)) if probe.outputs[n] is not probe.inputs[n]]
        self._check_writes()
        kept = [n for n in self._carried if n not in unused]
        depths = [self._depth(n) for n in kept if not self._is_as_eager(n, kept)]
        self.trips_left = max(depths, default=0)
        self._count = stop - first - self.trips_left
        if self._count < 2:
            raise Unrollable("it is too short to gain")

    def _check_modes(self) -> None:
        tensors = [x for x in self._operands if isinstance(x, Tensor)]
        if is_transforming() or has_dual_level():
            raise Unrollable("it runs under a function transform")
        if any(is_traceable_wrapper_subclass(x) or x.layout != torch.strided for x in tensors):
            raise Unrollable("it reads a sparse tensor or a subclass of Tensor")
        switches = [x for x in self._body.graph.nodes if name_of(x) == "_set_grad_enabled"]
        self._switches_modes = bool(switches)
        if not torch.is_grad_enabled() and any(node.args[0] for node in switches):
            raise Unrollable("it switches gradients on")

    def _check_writes(self) -> None:
        probe = self._probe
        storages = [storage_of(x) for x in self._operands]
        made = [storage_of(y) for y in probe.outputs]
        for n in probe.written:
            operand, storage = self._operands[n], storage_of(probe.inputs[n])
            if storages.count(storages[n]) > 1:
                raise Unsettled("it writes to a tensor that it also reads under another name")
            is_trained = torch.is_grad_enabled() and probe.kinds[n].requires_grad
            if is_trained and (self._switches_modes or (operand.is_leaf and operand.requires_grad)):
                raise Unrollable("it updates a trained tensor behind autograd's back")
            if made.count(storage) > (n < probe.carried and n not in self._carried):
                raise Unrollable("it keeps a view of a tensor that it writes to")
            if n in self._carried:
                if made.count(made[n]) > 1 or self._source(n) is not None:
                    raise Unrollable("it overwrites a state that it has kept elsewhere")
                if not self._first:  # Only the first trip overwrites something that outlives it.
                    raise Unsettled("it overwrites its first state")

    def _source(self, n: int) -> int | None:
        """The operand whose memory the next value of this carry lies in, if any."""
        storages = [storage_of(x) for x in self._probe.inputs]
        storage = storage_of(self._probe.outputs[n])
        return storages.index(storage) if storage in storages else None

    def _depth(self, n: int, passed: int = 0) -> int:
        """How many trips before the end the memory of this last carry is chosen."""
        if passed > len(self._carried):
            raise Unrollable("its states change places without being computed anew")
        source = self._source(n)
        return 1 + self._depth(source, passed + 1) if source in self._carried else 1

    def _is_as_eager(self, n: int, kept: Sequence[int]) -> bool:
        """Whether the operator's last carry, a new contiguous tensor, can stand for Python's."""
        probe, source = self._probe, self._source(n)
        y, others = probe.outputs[n], [probe.outputs[k] for k in kept if k != n]
        if storage_of(y) in map(storage_of, others) or not y.is_contiguous():
            return False
        if source is not None:
            is_handed_on = source in self._carried and y is probe.inputs[source]
            return is_handed_on and self._depth(n) > 0 and self._is_as_eager(source, kept)
        # The other trips would get a gradient of zero for it, and zero times infinity is NaN.
        return bool(self._inputs[n].users) or not y.requires_grad

    def run(self, dim: int) -> tuple[list[Tensor], list[Tensor]]:
        """The carries after the trips, and their outputs in order along a first axis."""
        self._plan()
        probe, operands, windows = self._probe, self._operands, self._windows
        held = [*self._carried, *self._updated]
        entering = [window.read(self._numbers) for window in windows.values()]
        firsts = [operands[n].clone() if n in probe.written else operands[n] for n in held]
        firsts += [carry for carries, _ in entering for carry in carries]
        rows = [*self._rows.values(), *self._tables.values(), *[rows for _, rows in entering]]
        self._captured = [
            n
            for n, x in enumerate(operands)
            if n not in held and isinstance(x, (Tensor, *_NUMBERS[2:5])) and self._is_needed(n)
        ]
        captures = [operands[n] for n in self._captured]
        results = run_loop(self._step, firsts, rows, captures, self._count, self._reverse, dim)

        lasts = iter(results[: len(firsts)])
        stacks = [y.movedim(dim % y.dim(), 0) for y in results[len(firsts) :]]
        carries = operands[: probe.carried]
        for n in self._carried:
            kind = probe.kinds[n]._replace(requires_grad=probe.outputs[n].requires_grad)
            carries[n] = kind.imposed_on(next(lasts))
        for n in self._updated:
            # A batch norm updates its statistics unseen by autograd, which may have saved them.
            unseen = () if probe.inputs[n]._version else (operands[n],)
            with keeping_version(unseen):
                operands[n].copy_(probe.kinds[n].imposed_on(next(lasts)))
        for window, behind in zip(windows.values(), stacks):
            window.write([next(lasts) for _ in window.cells[1:]], behind)
        return carries, [y.flip(0) if self._reverse else y for y in stacks[len(windows) :]]

    def _is_needed(self, n: int) -> bool:
        """Whether the step reads this operand, and not only rows that were cut from it."""
        node = self._inputs[n]
        is_cut = lambda user: user in self._accesses and user.all_input_nodes[0] is node
        return any(not is_cut(user) or node in user.args[2:] for user in node.users)

    def _plan(self) -> None:
        """Works out the changing numbers of all trips, and what each access by one takes."""
        tensors = [x for x in [*self._operands, *self._probe.outputs] if isinstance(x, Tensor)]
        self._numbers = Arithmetic(self._count, max((x.device for x in tensors), key=_is_remote))
        self._evaluate(Affine(self._first, 1))
        lines = [cut.start for x in self._accesses.values() for cut in x.cuts]
        self._reverse = sum(x.step / abs(x.step or 1) for x in lines if isinstance(x, Affine)) < 0
        if self._reverse:
            self._evaluate(Affine(self._first + self._count - 1, -1))

        self._rows: dict[Any, Tensor] = {}
        self._windows: dict[int, Window] = {}
        for n in self._probe.written:
            if users := [x for x in self._inputs[n].users if x in self._accesses]:
                if self._is_needed(n) or n < self._probe.carried:
                    raise Unrollable("it uses the whole of a tensor that it writes row by row")
                accesses = [self._accesses[x] for x in users]
                self._windows[n] = Window.of(
                    self._operands[n], accesses, self._count, self._reverse
                )
        self._updated = [
            n for n in self._probe.written if n not in [*self._carried, *self._windows]
        ]
        for node, access in self._accesses.items():
            base = node.all_input_nodes[0]
            if not self._probe.is_written(self._probe.values[base]):
                if (key := self._key(node)) not in self._rows:
                    self._rows[key] = rows_of(self._outside(base), access.cuts, self._numbers)
            elif base not in [self._inputs[n] for n in self._windows]:
                raise Unrollable("it indexes a view of a tensor that it writes to")
        is_computed = lambda user: user not in self._changing and not self._is_only_cut(user)
        needed = [node for node in self._changing if any(map(is_computed, node.users))]
        self._tables = {node: self._numbers.table(self._changing[node]) for node in needed}

    def _is_only_cut(self, node: fx.Node) -> bool:
        stores_number = name_of(node) == "setitem" and node.args[2] in self._changing
        return node in self._accesses and not stores_number

    def _key(self, node: fx.Node) -> tuple[fx.Node, str]:
        """Two accesses with the same key take the same rows."""
        cuts = self._accesses[node].cuts
        return node.all_input_nodes[0], str([x if type(x.start) is Affine else node for x in cuts])

    def _evaluate(self, index: Affine) -> None:
        given = zip(self._inputs, self._operands)
        self._changing: dict[fx.Node, Any] = {x: v for x, v in given if isinstance(v, Series)}
        self._changing[self._index] = index
        self._accesses: dict[fx.Node, Access] = {}
        values, is_written = self._probe.values, self._probe.is_written
        for node in self._body.graph.nodes:
            if self._changing.keys().isdisjoint(node.all_input_nodes):
                continue
            if isinstance(values.get(node), _NUMBERS):
                args, _ = _arguments(node, self._outside)
                self._changing[node] = self._numbers.apply(function_of(node), args)
            elif is_access(node) and self._is_invariant(node.all_input_nodes[0]):
                known = lambda x: values[x] if isinstance(values[x], Tensor) else self._outside(x)
                access = Access.of(name_of(node), _arguments(node, known)[0])
                if access.cuts:
                    self._accesses[node] = access
            elif (is_access(node) or is_loop(node)) and any(
                is_written(values[x]) for x in node.all_input_nodes
            ):
                raise Unrollable("it indexes, by the trip, a tensor that it also overwrites")

    def _is_invariant(self, node: fx.Node) -> bool:
        """Whether it is the same in every trip, and costs nothing to work out beforehand."""
        if node.op == "placeholder":
            is_carried = node in [self._inputs[n] for n in self._carried]
            return not is_carried and node not in self._changing
        is_view = name_of(node) in _VIEWS and not self._switches_modes
        values, bases = self._probe.values, node.all_input_nodes
        is_view = is_view and storage_of(values[node]) == storage_of(values[bases[0]])
        is_free = is_view or isinstance(values[node], _NUMBERS)
        return is_free and all(map(self._is_invariant, node.all_input_nodes))

    def _outside(self, node: fx.Node) -> Any:
        """Its value outside the loop."""
        if node in self._changing:
            return self._changing[node]
        if not self._is_invariant(node):
            raise Unrollable("an index depends on its state")
        if node.op == "placeholder":
            return self._operands[self._inputs.index(node)]
        run = getattr(fx.Interpreter(self._body), node.op)
        return run(node.target, *_arguments(node, self._outside))

    def _step(self, *args: Any) -> list[Tensor]:
        probe, given = self._probe, iter(args)
        take = lambda keys: {key: next(given) for key in keys}
        operands = dict(enumerate(self._operands))
        for n, carry in take([*self._carried, *self._updated]).items():
            operands[n] = probe.kinds[n].imposed_on(carry.clone() if n in probe.written else carry)
        cells = {n: [next(given) for _ in x.cells[1:]] for n, x in self._windows.items()}
        rows, tables = take(self._rows), take(self._tables)
        for n in cells:
            cells[n] = [cell.clone() for cell in [*cells[n], next(given)]]
        operands |= take(self._captured)

        cut = {node: rows.get(self._key(node)) for node in self._accesses}
        for n, window in self._windows.items():
            users = [x for x in self._inputs[n].users if x in self._accesses]
            cut |= {node: cells[n][place] for node, place in zip(users, window.places)}
        known = dict(zip(self._inputs, operands.values())) | self._changing
        known |= {node: Series(value) for node, value in tables.items()}
        trip = Trip(self._body, cut)  # type: ignore[arg-type]
        outputs = list(trip.run(initial_env=known))
        nexts = [outputs[n] for n in self._carried] + [operands[n] for n in self._updated]
        nexts += [cell for window in cells.values() for cell in window[1:]]
        return nexts + [window[0] for window in cells.values()] + outputs[probe.carried :]


def _is_remote(device: torch.device) -> bool:
    return device.type != "cpu"
