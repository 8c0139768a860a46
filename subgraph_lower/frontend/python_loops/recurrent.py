"""`nn.RNN`, `nn.LSTM` and `nn.GRU` as loops. AOTAutograd would unroll them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import dropout, linear

from ...lowering.nodes import size_hint
from ..dynamo_nodes import value_of
from ..operators.loops.scan import run_loop
from ..rewrites.context import Context
from .notes import BUILT_IN, Note, first_frame

# Multiplications in a step's recurrent product at which oneDNN's LSTM is the faster, in inference.
_LIBRARY_WINS = range(2**23, 2**26)


def _lstm_cell(ahead: Tensor, behind: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    i, f, g, o = (ahead + behind).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def _gru_cell(ahead: Tensor, behind: Tensor, h: Tensor) -> list[Tensor]:
    (r, z, n), (r_h, z_h, n_h) = ahead.chunk(3, -1), behind.chunk(3, -1)
    new = (n + (r + r_h).sigmoid() * n_h).tanh()
    return [(h - new) * (z + z_h).sigmoid() + new]


_CELLS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda ahead, behind, h: [(ahead + behind).tanh()],
    "rnn_relu": lambda ahead, behind, h: [(ahead + behind).relu()],
}
KINDS = {getattr(torch, kind): kind for kind in _CELLS}


def is_packed(args: Sequence[Any]) -> bool:
    return len(args) != 9 or not isinstance(args[3], bool)


def _library_is_faster(kind: str, x: Tensor, states: Any, weights: Sequence[Tensor]) -> bool:
    has_kernel = kind == "lstm" and x.dtype == torch.float32 and states[0].shape == states[1].shape
    work = size_hint(states[0].size(1)) * size_hint(weights[1].numel()) if has_kernel else 0
    is_there = x.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return work in _LIBRARY_WINS and bool(is_there)


def recurrent_layers_as_loops(root: fx.GraphModule, context: Context) -> None:
    for module in [each for each in root.modules() if isinstance(each, fx.GraphModule)]:
        for node in [
            x for x in module.graph.nodes if x.op == "call_function" and x.target in KINDS
        ]:
            if node.kwargs or is_packed(node.args):
                continue
            kind, (x, states, weights) = KINDS[node.target], fx.map_arg(node.args[:3], value_of)
            trips = size_hint(x.size(int(bool(node.args[8]))))
            note = Note(*first_frame(node.stack_trace or ""), trips, BUILT_IN)
            context.loops.add(note)
            may_leave = context.options.matmul != "own" and not value_of(node)[0].requires_grad
            if may_leave and _library_is_faster(kind, x, states, weights):
                note.became, note.why = "the library's kernel", "it is faster at this size"
            else:
                node.target, node.args = (
                    recurrent_layers,
                    (kind, value_of(node)[0].dtype, *node.args),
                )
                module.recompile()


def recurrent_layers(
    kind: str,
    dtype: torch.dtype,
    x: Tensor,
    states: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropped: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    """The arguments after the first two are those of `torch.lstm` and its kin."""
    states, directions = states if kind == "lstm" else [states], 1 + is_bidirectional
    x, each, lasts = x.transpose(0, 1) if is_batch_first else x, len(weights) // len(states[0]), []
    for layer in range(layers):
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            step = functools.partial(_step, kind, has_biases)
            firsts, own = [state[n].to(dtype) for state in states], weights[n * each :][:each]
            *last, output = run_loop(step, firsts, [x], own, x.size(0), bool(n % directions))
            lasts.append(last)
            outputs.append(output)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        x = dropout(x, dropped) if dropped and is_training and layer < layers - 1 else x
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*lasts))


def _step(kind: str, has_biases: bool, *args: Tensor) -> list[Tensor]:
    count = 1 + (kind == "lstm")
    states, (x, ahead, behind, *rest) = args[:count], args[count:]
    biases = [rest.pop(0), rest.pop(0)] if has_biases else [None, None]
    h, *others = _CELLS[kind](
        linear(x, ahead, biases[0]), linear(states[0], behind, biases[1]), *states
    )
    nexts = [each.to(states[0].dtype) for each in [linear(h, rest[0]) if rest else h, *others]]
    return [*nexts, nexts[0]]
