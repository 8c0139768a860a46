"""Flex attention from plain torch operators, for eager mode and mods that are not pointwise."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import compat
from ...ir.attention import LOG2E
from ...ir.evaluate.attention import in_listed_blocks, per_query_head, softmax_rows, widened

Mod = Callable[..., Tensor]
NO_BLOCKS = 1 << 30  # torch's block size for "there is no block mask"
_SCORES_AT_ONCE = 1 << 22


def log_unit(options: Mapping[str, Any]) -> float:
    """What torch's wrapper takes the operator's logarithms to be multiplied by."""
    is_natural = options.get("BACKEND") == "FLASH" and compat.flash_logarithms_are_natural()
    return 1.0 if is_natural else LOG2E


def check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    problem = _shape_problem(query, key, value, enable_gqa)
    if problem is not None:
        raise ValueError(
            f"flex_attention needs {problem}, but query is {format_shape(query.shape)}, key is "
            f"{format_shape(key.shape)} and value is {format_shape(value.shape)}"
        )


def _shape_problem(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> str | None:
    if query.dim() != 4 or key.dim() != 4 or value.dim() != 4:
        return "tensors of [batch, heads, length, dim]"
    if query.size(3) != key.size(3):
        return "the same last dimension in query and key"
    if key.shape[:3] != value.shape[:3]:
        return "the same batch, heads and length in key and value"
    if key.size(0) != 1 and key.size(0) != query.size(0):
        return "a key batch of 1 or of the query's size"
    if query.size(1) == key.size(1):
        return None
    if not enable_gqa:
        return "as many key heads as query heads, or enable_gqa=True"
    if key.size(1) == 0 or query.size(1) % key.size(1) != 0:
        return "query heads that are a multiple of the key heads"
    return None


def format_shape(sizes: torch.Size) -> str:
    return "[" + ", ".join([str(int(size)) for size in sizes]) + "]"


def attend(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Mod, mask: Sequence[Any], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, logsumexp and maximum score, the last two natural. `mask` is `as_tuple()`."""
    key, value = per_query_head(key, query), per_query_head(value, query)
    parts = [
        _attend_rows(query, key, value, score_mod, mask, scale, rows)
        for rows in _row_ranges(query, key)
    ]
    out, logsumexp, top = (torch.cat(each, 2) for each in zip(*parts))
    return out.to(query.dtype), logsumexp, top


def _row_ranges(query: Tensor, key: Tensor) -> Iterator[slice]:
    if torch.compiler.is_exporting():  # The number of pieces would fix the sizes.
        return iter([slice(None)])
    step = max(1, _SCORES_AT_ONCE // max(1, query.size(0) * query.size(1) * key.size(2)))
    return (slice(start, start + step) for start in range(0, max(1, query.size(2)), step))


def _attend_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod,
    mask: Sequence[Any],
    scale: float,
    rows: slice,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*query.shape[:3], key.size(2))
    b, h, i, j = (torch.arange(n, dtype=torch.int32, device=query.device) for n in shape)
    with torch.autocast(query.device.type, enabled=False):
        scores = widened(query[:, :, rows]) @ key.mT * scale
        if scores.numel():
            with _IndexByTensors():
                modified = _at_every_position(score_mod, (0,))(scores, b, h, i[rows], j)
                visible = _at_every_position(mask[-1], ())(b, h, i[rows], j)
            block = compat.block_sizes(mask)
            if block != (NO_BLOCKS, NO_BLOCKS) or not torch.compiler.is_exporting():
                visible = visible & in_listed_blocks(mask[2], mask[3], block, shape, i[rows])
            if mask[4] is not None:
                visible = visible | in_listed_blocks(mask[4], mask[5], block, shape, i[rows])
            if scores.requires_grad:  # whatever the mod's derivative is where the mask hides it
                scores.register_hook(lambda g: g if g is None else torch.where(visible, g, 0.0))
            scores = torch.where(visible, modified.to(scores.dtype), -math.inf)
        weights, logsumexp, top = softmax_rows(scores)
        return weights @ value, logsumexp, top


class _IndexByTensors(TorchFunctionMode):
    """Keeps `table[i]` from asking for the value of `i`, which it does not have under `vmap`.

    Torch's mode for this gets the gradient wrong where the table itself varies, as in `w[h][i]`.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__:
            table, key = args
            indices = key if isinstance(key, tuple) else (key,)
            if indices and all(isinstance(each, (Tensor, int)) for each in indices):
                tensors = [torch.as_tensor(each, device=table.device) for each in indices]
                return torch.ops.aten.index(table, tensors)
        return func(*args, **(kwargs or {}))


def _at_every_position(mod: Mod, leading: tuple[int, ...]) -> Mod:
    for axis in reversed(range(4)):
        mod = torch.vmap(mod, (*leading, *(0 if each == axis else None for each in range(4))))
    return mod


def _with_captures(mod: Mod, captures: Sequence[Any]) -> Mod:
    return lambda *args: mod(*args, *captures)


def flex_attention_unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_graph: Mod,
    mask: Sequence[Any],
    scale: float,
    options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the place of torch's `flex_attention` operator."""
    mask = (*mask[:-1], _with_captures(mask[-1], mask_captures))
    score_mod = _with_captures(score_graph, score_captures)
    out, logsumexp, top = attend(query, key, value, score_mod, mask, scale)
    return out, (logsumexp * log_unit(options)).float(), (top * log_unit(options)).float()


def flex_attention_backward_unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    out_gradient: Tensor | None,
    logsumexp_gradient: Tensor | None,
    score_graph: Mod,
    wanted: Sequence[int],
    mask: Sequence[Any],
    scale: float,
    options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor | None, ...]]:
    """Takes the place of `flex_attention_backward`, whose own dense form refuses some captures.

    `wanted` stands where the joint graph does, and says which captures get a gradient.
    """
    mask = (*mask[:-1], _with_captures(mask[-1], mask_captures))
    inputs = [widened(query), widened(key), widened(value), *(score_captures[n] for n in wanted)]
    sums = [torch.zeros_like(widened(each)) for each in inputs]

    def loss(rows: slice, q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Tensor:
        captures = list(score_captures)
        for place, tensor in zip(wanted, learned):
            captures[place] = tensor
        k, v, mod = (
            per_query_head(k, q),
            per_query_head(v, q),
            _with_captures(score_graph, captures),
        )
        part, natural, _ = _attend_rows(q, k, v, mod, mask, scale, rows)
        pairs = (part, out_gradient), (natural * log_unit(options), logsumexp_gradient)
        return sum(((x * g[:, :, rows]).sum() for x, g in pairs if g is not None), part.sum() * 0)

    for rows in _row_ranges(query, key):
        parts = torch.func.grad(loss, tuple(range(1, len(inputs) + 1)))(rows, *inputs)
        for total, part in zip(sums, parts):
            total += part
    captured = {n: total.to(score_captures[n].dtype) for n, total in zip(wanted, sums[3:])}
    of_query, of_key, of_value = (t.to(x.dtype) for t, x in zip(sums, (query, key, value)))
    return of_query, of_key, of_value, tuple(map(captured.get, range(len(score_captures))))
