"""The meaning of an `Attention` step, over the whole matrix of scores."""

from __future__ import annotations

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from ...faults import Fault, raise_fault
from ...index import Expr
from ..attention import Attention, BlockList, Gradients
from ..buffer import Buffer, View
from .body import Evaluator


class Run(Protocol):
    """What a step needs of the evaluator that runs its program."""

    memory: dict[Any, Any]
    sizes: dict[Any, int]

    def size(self, expr: Expr) -> int: ...
    def read(self, tree: Any) -> Any: ...


def in_listed_blocks(
    counts: Tensor, indices: Tensor, block: tuple[int, int], shape: tuple[int, ...], rows: Tensor
) -> Tensor:
    """Whether each score of the queries `rows` is in a listed block. It broadcasts to `shape`."""
    batches, heads, queries, keys = shape
    while counts.dim() < 3:
        counts, indices = counts[None], indices[None]
    counts, indices = counts[:batches, :heads], indices[:batches, :heads].long()
    columns = -(-keys // block[1])
    listed = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
    if (
        counts.size(0) not in (1, batches)
        or counts.size(1) not in (1, heads)
        or counts.size(2) * block[0] < queries
        or _is_seen((counts < 0) | (counts > indices.size(-1)))
        or _is_seen(listed & ((indices < 0) | (indices >= columns)))
    ):
        raise_fault(Fault.BAD_INDEX, "the lists of a block mask")
    table = listed.new_zeros(*listed.shape[:3], columns + 1)
    table.scatter_(-1, torch.where(listed, indices, columns), True)
    return table[:, :, rows // block[0]][..., torch.arange(keys, device=rows.device) // block[1]]


def _is_seen(fault: Tensor) -> bool:
    """`torch.export` traces without values."""
    return not torch.compiler.is_exporting() and bool(fault.any())


def per_query_head(keys: Tensor, query: Tensor) -> Tensor:
    """Keys or values with a head for each head of the query, in the dtype of the scores."""
    groups = query.size(1) // max(keys.size(1), 1)
    return widened(keys).repeat_interleave(groups, 1)


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def softmax_rows(scores: Tensor, empty_weight: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, logsumexp and maximum. A row of minus infinity has `empty_weight` throughout."""
    top = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf).amax(-1)
    empty = (top == -math.inf)[..., None]
    scores = torch.where(empty, 0.0, scores)
    logsumexp = torch.where(empty[..., 0], -math.inf, scores.logsumexp(-1))
    return torch.where(empty, empty_weight, scores.softmax(-1)), logsumexp, top


class _ModEvaluator(Evaluator):
    """Faults count only where `matters`, and stores add."""

    matters: Tensor

    def check(self, holds: Tensor, fault: Fault) -> None:
        super().check(holds | ~self.matters, fault)

    def store(self, buffer: Buffer, index: Expr, value: Tensor, mask: Tensor | None = None) -> None:
        offsets, value, live = (
            t.expand(self.shape) for t in (self.index(index), value, self._or_true(mask))
        )
        self.sums[buffer].index_add_(0, offsets[live], value[live].double())

    def start_sums(self, buffers: tuple[Buffer, ...]) -> None:
        self.sums = {b: torch.zeros_like(self.memory[b]).double().flatten() for b in buffers}


def evaluate_attention(step: Attention, run: Run) -> None:
    """Fills the results, which have been allocated."""
    query, key, value = run.read((step.query, step.key, step.value))
    axes = [(axis.variable, run.size(axis.size)) for axis in step.axes]
    mods = _ModEvaluator(axes, run.memory, run.sizes, step.device)
    mods.matters = visible = _visible(step, run, mods)
    query, key, value = widened(query), per_query_head(key, query), per_query_head(value, query)
    raw = query @ key.mT * step.scale
    (modified,) = step.score.replay(mods, raw, visible)
    modified = torch.where(visible, modified, -math.inf)
    weights, logsumexp, top = softmax_rows(modified, step.empty_weight)
    factor = step.factor.replay(mods)[0] if step.factor else 1
    results: list[tuple[View | None, Tensor]]
    if gradients := step.gradients:
        out = widened(run.read(step.out))
        incoming = widened(run.read(gradients.out)) if gradients.out else torch.zeros_like(out)
        mean = (incoming * out).sum(-1)
        if gradients.logsumexp:
            mean = mean - run.read(gradients.logsumexp).to(mean.dtype) * step.log_unit
        if not gradients.recounts:
            saved = run.read(step.logsumexp)[..., None] / step.log_unit
            weights = torch.where(saved == -math.inf, step.empty_weight, (modified - saved).exp())
        of_modified = weights * (incoming @ value.mT * factor - mean[..., None])
        of_raw = _run_joint(gradients, mods, raw, visible, of_modified) * step.scale
        results = [
            (gradients.query, of_raw @ key),
            (gradients.key, _sum_groups(of_raw.mT @ query, run.read(step.key))),
            (gradients.value, _sum_groups((weights * factor).mT @ incoming, run.read(step.value))),
        ]
    else:
        results = [
            (step.out, (weights * factor) @ value),
            (step.logsumexp, logsumexp * step.log_unit),
            (step.max_score, top * step.log_unit),
        ]
    for view, tensor in results:
        if view:
            run.read(view).copy_(tensor)
    if mods.faults:
        raise_fault(mods.faults, step.name)


def _visible(step: Attention, run: Run, mods: _ModEvaluator) -> Tensor:
    def listed(blocks: BlockList | None) -> Tensor:
        if not blocks or not step.blocks:
            return mods.constant(False, torch.bool)
        counts, indices = run.read(blocks)
        rows = torch.arange(mods.shape[2], device=step.device)
        return in_listed_blocks(counts, indices, run.read(step.blocks[:2]), (*mods.shape,), rows)

    everything = mods.constant(True, torch.bool)
    mods.matters = partial = listed(step.blocks.partial) if step.blocks else everything
    kept = step.mask.replay(mods)[0] if step.mask else everything
    return ((partial & kept) | listed(step.blocks and step.blocks.full)).expand(mods.shape)


def _run_joint(
    gradients: Gradients, mods: _ModEvaluator, raw: Tensor, visible: Tensor, of_modified: Tensor
) -> Tensor:
    mods.start_sums(gradients.captured)
    _, of_raw = gradients.joint.replay(mods, raw, visible, of_modified)
    for buffer, sums in mods.sums.items():
        mods.memory[buffer].copy_(sums.view_as(mods.memory[buffer]))
    return torch.where(visible, of_raw, 0.0)


def _sum_groups(gradient: Tensor, keys: Tensor) -> Tensor:
    """Adds up what the heads and batches that share `keys` give."""
    groups = gradient.size(1) // max(keys.size(1), 1)
    return gradient.unflatten(1, (keys.size(1), groups)).sum(2).sum_to_size(keys.shape)
