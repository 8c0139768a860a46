"""Traces a combiner to ATen operators, and decides whether it is pointwise.

Only what varies with the operands has to be. The rest, such as `weight.sum()`, is hoisted: it is
computed once before the scan, by operators that autograd sees. What remains mentions no shape, so
it runs on one slice in the forward pass and on all steps at once in the backward pass.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true, sym_eq
from torch.overrides import TorchFunctionMode

from ....compat.operators import OpOverload, outside_tracing
from ....compat.tracing import detect_fake_mode, disable_functional_mode, suspend_functionalization
from ....lowering.nodes import aten, mutates, packet_of
from ....lowering.registry import POINTWISE
from ...rewrites.complex_numbers.formulas import has_formula, is_complex
from .generic import Step

__all__ = ["NotFusible", "PointwiseCombiner"]


def _packets(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


_READ_ONLY_SHAPE = _packets(
    "sym_size sym_numel sym_stride new_empty new_empty_strided new_full new_ones new_zeros"
)
_FILLED_LIKE = _packets("empty_like full_like ones_like zeros_like")
_POINTWISE_WITHOUT_A_RULE = _packets("_conj alias detach empty_like")
_RESHAPES = _packets("view _unsafe_view permute t squeeze slice")
_SCALAR_OR_TENSOR = _packets("eq ne lt le gt ge pow fmod remainder clamp_min clamp_max masked_fill")
_SELECTS = _packets(
    "where masked_fill maximum minimum fmax fmin clamp clamp_min clamp_max relu hardtanh threshold"
)


class NotFusible(Exception):
    """Why a scan has to take the generic algorithm."""


class PointwiseCombiner:
    def __init__(self, step: Step, xs: Sequence[Tensor], captures: Sequence[Any]) -> None:
        self._module, self._sets_own_gradient = _trace(step, xs, captures)
        graph = self._module.graph
        self._inputs: list[Node] = list(graph.find_nodes(op="placeholder"))
        self._operands = self._inputs[: 2 * len(xs)]
        self._results: list[Node] = list(graph.output_node().args[0])  # type: ignore[arg-type]
        varying = dict.fromkeys(self._operands)
        for node in graph.nodes:
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                raise _refusal(node, "which is random")
            reads_values = node.op == "call_function" and packet_of(node) not in _READ_ONLY_SHAPE
            if reads_values and any(source in varying for source in node.all_input_nodes):
                _check_pointwise(node, varying)
                varying[node] = None
        # A literal is cheaper inside the kernel than as an argument.
        read = [source for node in varying for source in _sources(node)]
        varying.update(dict.fromkeys(filter(_is_literal, read)))
        self._body = [node for node in graph.nodes if node in varying and node.op != "placeholder"]
        self._hoisted = [
            node for node in dict.fromkeys(read + self._results) if node not in varying
        ]
        # Whether it picks between values: a branch not taken stops even an infinite gradient.
        self.selects = any(packet_of(node) in _SELECTS for node in self._body)

    def hoist(self, xs: Sequence[Tensor], captures: Sequence[Any]) -> list[Any]:
        """Computes what does not vary. The results are the captures of `__call__`."""
        values: dict[Node, Any] = dict(zip(self._inputs[len(self._operands) :], captures))
        needed = set(self._hoisted)
        for node in reversed(self._module.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        for node, x in zip(self._operands, [*xs, *xs]):
            if node in needed:  # Only for its shape.
                values[node] = x.new_empty(x.shape[1:])
        for node in self._module.graph.nodes:
            if node in needed and node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(self._module)
            elif node in needed and node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
        hoisted = [_as_capture(node, values[node], xs[0].device) for node in self._hoisted]
        self._constants = {
            node: value for node, value in zip(self._hoisted, hoisted) if not _is_passed(value)
        }
        self._passed = [node for node, value in zip(self._hoisted, hoisted) if _is_passed(value)]
        return [value for value in hoisted if _is_passed(value)]

    def differentiable_results(self, xs: Sequence[Tensor], hoisted: Sequence[Any]) -> list[bool]:
        """Which of the scan's results depend on something that requires a gradient."""
        flags = [torch.is_grad_enabled() and x.requires_grad for x in xs]
        live = {
            node
            for node, value in zip(self._passed, hoisted)
            if torch.is_grad_enabled() and getattr(value, "requires_grad", False)
        }
        if self._sets_own_gradient:
            raise NotFusible("its combine_fn uses an autograd.Function or no_grad")
        for node in self._body:
            if packet_of(node) is aten.index and node.args[0] in live:
                raise _refusal(node, "on a table that requires a gradient")
        for _ in range(len(xs) + 1):  # Each round carries the dependence one leaf further.
            live.update(node for node, flag in zip(self._operands, flags * 2) if flag)
            for node in self._body:
                if _passes_gradient(node) and not live.isdisjoint(_sources(node)):
                    live.add(node)
            flags = [flag or result in live for flag, result in zip(flags, self._results)]
        return flags

    def __call__(self, *args: Any) -> list[Tensor]:
        """Combines `(*left, *right, *captures)`, whose tensors broadcast to the first's shape."""
        values = {**self._constants, **dict(zip([*self._operands, *self._passed], args))}
        for node in self._body:
            with torch.fx.traceback.preserve_node_meta(
                torch.fx.traceback.has_preserved_node_meta()
            ):
                if node.stack_trace:
                    torch.fx.traceback.set_stack_trace([node.stack_trace])
                values[node] = _evaluate(node, values)
        results = []
        for node in self._results:
            # A capture can have the shape of a slice, and still lack the axis of the steps.
            is_small = node in self._passed or values[node].shape != args[0].shape
            results.append(_broadcast_like(args[0], values[node]) if is_small else values[node])
        return results


def _broadcast_like(operand: Tensor, value: Tensor) -> Tensor:
    """`expand` would write the shape of one slice into a graph that also runs on many."""
    return value * torch.ones_like(operand, dtype=value.dtype)


class _GradModeWatch(TorchFunctionMode):
    """Notices `no_grad` blocks, of which the forward of an `autograd.Function` is one."""

    saw_no_grad = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.saw_no_grad |= not torch.is_grad_enabled()
        return func(*args, **(kwargs or {}))


def _trace(step: Step, xs: Sequence[Tensor], captures: Sequence[Any]) -> tuple[GraphModule, bool]:
    """A functional ATen graph of one step, and whether its derivative is not the combiner's."""
    count, watch = len(xs), _GradModeWatch()
    needs_grad = torch.is_grad_enabled() and any(
        getattr(value, "requires_grad", False) for value in (*xs, *captures)
    )

    def flat_step(*args: Any) -> list[Tensor]:
        with watch:
            return step(args[:count], args[count : 2 * count], *args[2 * count :])

    fake_mode = detect_fake_mode(xs)
    assert fake_mode is not None
    # The trace of the outer graph, which is under way, must record none of this.
    with (
        suspend_functionalization(),
        disable_functional_mode(),
        disable_proxy_modes_tracing(),
        outside_tracing(),
        fake_mode,
    ):
        samples = [torch.empty(x.shape[1:], dtype=x.dtype, device=x.device) for x in [*xs, *xs]]
        samples += [_sample(value) for value in captures]
        module = make_fx(flat_step)(*samples)
        if any(mutates(node.target) for node in module.graph.nodes):
            module = make_fx(torch.func.functionalize(module))(*samples)
    module.graph.eliminate_dead_code()
    return module, needs_grad and watch.saw_no_grad


def _sample(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _check_pointwise(node: Node, varying: dict[Node, None]) -> None:
    packet = packet_of(node)
    if _is_identity(node) or node.target is operator.getitem:
        return
    if packet is aten.index:
        table, indices = node.args
        if table in varying or len(indices) != table.meta["val"].dim():  # type: ignore
            raise _refusal(node, "which mixes elements")
        if any(index is None or _dtype(index) == torch.bool for index in indices):  # type: ignore
            raise _refusal(node, "which mixes elements")
    elif not (
        node.target in POINTWISE
        or packet in _POINTWISE_WITHOUT_A_RULE
        or torch.Tag.pointwise in getattr(node.target, "tags", ())
    ):
        raise _refusal(node, "which is not pointwise")
    if _touches_complex(node) and not (has_formula(node) or packet in _POINTWISE_WITHOUT_A_RULE):
        raise _refusal(node, "on complex numbers")


def _refusal(node: Node, why: str) -> NotFusible:
    frames = (node.stack_trace or "").split('File "')
    line = "".join(f"\n  {text.strip()}" for text in f'File "{frames[-1]}'.splitlines()[:2])
    return NotFusible(f"its combine_fn calls {packet_of(node)}, {why}{line * (len(frames) > 1)}")


def _evaluate(node: Node, values: dict[Node, Any]) -> Any:
    if _is_identity(node):
        return values[node.all_input_nodes[0]]
    args: Any = map_arg(node.args, values.__getitem__)
    kwargs: Any = map_arg(node.kwargs, values.__getitem__)
    # In the backward pass operands gain axes, which a format or a fill value does not allow.
    kwargs = {name: value for name, value in kwargs.items() if name != "memory_format"}
    target: Any = node.target
    if target in (aten.copy.default, aten.fill.Tensor):
        result = _broadcast_like(args[0], args[1])
    elif packet_of(node) is aten.masked_fill and isinstance(args[2], Tensor):
        result = torch.where(args[1], args[2].to(_dtype(node)), args[0])
    elif packet_of(node) in _SCALAR_OR_TENSOR and any(map(_is_float, node.all_input_nodes)):
        result = packet_of(node)(*args, **kwargs)  # The number has become a tensor.
    else:
        result = target(*args, **kwargs)
    # Promotion treats tensors without axes as weak, and here they may have gained or lost axes.
    if isinstance(result, Tensor) and result.dtype != _dtype(node):
        return result.to(_dtype(node))
    return result


def _as_capture(node: Node, value: Any, device: torch.device) -> Any:
    """The scan node takes tensors and ints. Other symbols become tensors, or else constants."""
    if isinstance(value, torch.SymFloat) and all(_takes_tensor(user, node) for user in node.users):
        return torch.ones((), dtype=torch.float64, device=device) * value  # type: ignore[operator]
    return guard_scalar(value) if isinstance(value, (torch.SymFloat, torch.SymBool)) else value


def _takes_tensor(user: Node, number: Node) -> bool:
    if not isinstance(user.target, OpOverload) or packet_of(user) in _SCALAR_OR_TENSOR:
        return True
    return number not in user.kwargs.values() and all(
        isinstance(formal.type, torch.TensorType)
        for formal, actual in zip(user.target._schema.arguments, user.args)
        if actual is number
    )


def _is_passed(value: Any) -> bool:
    return isinstance(value, (Tensor, torch.SymInt))


def _is_identity(node: Node) -> bool:
    """True if it at most broadcasts, which the operators that follow do anyway."""
    packet = packet_of(node)
    if packet not in _RESHAPES:
        return packet is aten.expand
    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return before.dtype == after.dtype and statically_known_true(
        sym_eq((*before.shape, *before.stride()), (*after.shape, *after.stride()))
    )


def _sources(node: Node) -> Iterator[Node]:
    return iter(node.all_input_nodes[:1] if _is_identity(node) else node.all_input_nodes)


def _passes_gradient(node: Node) -> bool:
    if packet_of(node) in _FILLED_LIKE or packet_of(node) is aten.detach:
        return False
    value = node.meta.get("val")
    return not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex()


def _touches_complex(node: Node) -> bool:
    return any(is_complex(each.meta.get("val")) for each in (node, *node.all_input_nodes))


def _is_literal(node: Node) -> bool:
    return packet_of(node) is aten.scalar_tensor and not node.all_input_nodes


def _is_float(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymFloat)


def _dtype(node: Node) -> torch.dtype:
    return node.meta["val"].dtype
