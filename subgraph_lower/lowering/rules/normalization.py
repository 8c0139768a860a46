"""Layer, group and batch normalisation. They differ only in which dims share their statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...index import ONE, ZERO, Expr, FloorDiv, as_expr, product, simplify
from ...ir import FoldingTracer, Value, View, combiners, contiguous_strides
from ...ir.dtypes import value_dtype
from ..nodes import Unsupported, aten
from ..registry import loops
from ..site import Formula, Position, Site
from .reductions import mean_and_squares, summed
from .validity import require_dtype


class _Rows:
    """A tensor whose elements are normalised together along `dims`."""

    def __init__(self, site: Site, x: View, dims: Sequence[int]) -> None:
        if x.numel == 0:
            raise Unsupported("there is nothing to normalise", expected=True)
        self.site, self.x, self.dims, self.dtype = site, x, list(dims), value_dtype(x.dtype)
        self.kept = [ONE if dim in dims else size for dim, size in enumerate(x.sizes)]
        self.count = product(x.sizes[dim] for dim in dims)

    def reader(self, view: View | None, missing: float = 1) -> Formula:
        operand = missing if view is None else view
        return lambda ops, at: self.site.read(ops, operand, at, self.dtype)

    def per_row(self, name: str, formula: Formula) -> Formula:
        """Computes `formula` once for each row, and gives the formula that reads it back."""
        view = self.site.temporary(self.kept, self.dtype, name)
        self.site.define(view, formula)
        return self.reader(view)

    def total(self, formula: Formula, dims: Sequence[int] | None = None) -> Formula:
        chosen = self.dims if dims is None else dims
        return self.reader(summed(self.site, self.x, chosen, self.dtype, formula))

    def sum_into(self, result: View, formula: Formula, dims: Sequence[int]) -> None:
        self.site.reduce(combiners.total(self.dtype), self.x.sizes, dims, formula, [result])

    def averaged(self, total: Formula, lost: int = 0) -> Formula:
        return lambda ops, at: total(ops, at) / ops.index_value(self.count - lost, self.dtype)

    def inverse_deviation(self, variance: Formula, eps: Any) -> Formula:
        floor = self.reader(eps)
        return self.per_row(
            "rstd", lambda ops, at: 1 / ops.sqrt(variance(ops, at) + floor(ops, at))
        )

    def standardised(self, mean: Formula, rstd: Formula) -> Formula:
        return lambda ops, at: (self.reader(self.x)(ops, at) - mean(ops, at)) * rstd(ops, at)

    def save(self, results: Sequence[View], formulas: Sequence[Formula]) -> None:
        for result, formula in zip(results, formulas):
            if result.numel != 0:
                self.site.define(_reshaped(result, self.kept), formula)

    def forward(self, into: View, weight: Any, bias: Any, eps: Any) -> list[Formula]:
        """Fills `into`. Gives each row's mean, inverse deviation and sum of squared deviations."""
        mean, squares = map(self.reader, mean_and_squares(self.site, self.x, self.dims))
        rstd = self.inverse_deviation(self.averaged(squares), eps)
        self.affine(into, self.standardised(mean, rstd), weight, bias)
        return [mean, rstd, squares]

    def affine(self, into: View, unit: Formula, weight: View | None, bias: View | None) -> None:
        require_dtype([weight, bias], self.x.dtype, self.dtype)

        def formula(ops: FoldingTracer, at: Position) -> Value:
            value, scale = unit(ops, at), self.reader(weight)(ops, at)
            if bias is None:
                return value * scale
            shift = self.reader(bias)(ops, at)
            return value + shift if weight is None else ops.fma(value, scale, shift)

        self.site.define(into, formula)

    def backward(
        self, into: View, grad: Formula, unit: Formula, scale: Formula, totals: Sequence[Formula]
    ) -> None:
        """Takes from `grad` what moves the statistics. `totals` are of `grad` and `grad * unit`."""
        shift, stretch = (self.per_row("mean", self.averaged(total)) for total in totals)

        def formula(ops: FoldingTracer, at: Position) -> Value:
            centred = grad(ops, at) - shift(ops, at)
            return ops.fma(unit(ops, at), -stretch(ops, at), centred) * scale(ops, at)

        self.site.define(into, formula)


def _times(a: Formula, b: Formula) -> Formula:
    return lambda ops, at: a(ops, at) * b(ops, at)


def _multiply_add(a: Formula, b: Formula, c: Formula) -> Formula:
    return lambda ops, at: ops.fma(a(ops, at), b(ops, at), c(ops, at))


def _reshaped(flat: View, sizes: Sequence[Expr]) -> View:
    """A vector or a contiguous tensor, with other sizes."""
    step = next((s for n, s in zip(flat.sizes[::-1], flat.strides[::-1]) if n != 1), ONE)
    strides = tuple(stride * step for stride in contiguous_strides(sizes))
    return View(flat.buffer, tuple(sizes), strides, flat.offset)


def _wanted(site: Site, mask: Sequence[bool]) -> list[Any]:
    return [result if wanted else None for result, wanted in zip(site.value, mask)]


@loops(aten.native_layer_norm.default)
def layer_norm(site: Site, x: View, shape: Any, weight: Any, bias: Any, eps: Any) -> None:
    rows = _Rows(site, x, range(x.rank - len(shape), x.rank))
    rows.save(site.results[1:], rows.forward(site.result, weight, bias, eps))


@loops(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    site: Site, grad: View, x: View, shape: Any, mean: View, rstd: View, weight: Any, *rest: Any
) -> None:
    batch = x.rank - len(shape)
    rows = _Rows(site, x, range(batch, x.rank))
    to_x, to_weight, to_bias = _wanted(site, rest[-1])
    upstream, scale = rows.reader(grad), rows.reader(rstd)
    unit = rows.standardised(rows.reader(mean), scale)
    if to_x:
        weighted = _times(upstream, rows.reader(weight))
        totals = rows.total(weighted), rows.total(_times(weighted, unit))
        rows.backward(to_x, weighted, unit, scale, totals)
    for result, term in ((to_weight, _times(upstream, unit)), (to_bias, upstream)):
        if result:
            sizes, strides = (ONE,) * batch + result.sizes, (ZERO,) * batch + result.strides
            rows.sum_into(View(result.buffer, sizes, strides), term, range(batch))


def _grouped(x: View, groups: int) -> View:
    """Splits the channels into groups."""
    (batch, channels, *image), (across, step, *within) = x.sizes, x.strides
    members = simplify(FloorDiv(channels, groups))
    sizes = (batch, as_expr(groups), members, *image)
    return View(x.buffer, sizes, (across, members * step, step, *within), x.offset)


class _Groups(_Rows):
    """One number for each image, normalised together within each group of channels.

    Passes over the images use per-channel tables only, so that they can run across all channels
    when those are the innermost dim.
    """

    def __init__(self, site: Site, per_image: View, groups: int) -> None:
        super().__init__(site, _grouped(per_image, groups), [2])
        self._per_image, self._groups = per_image, groups

    def of_images(self, per_image: View) -> Formula:
        return self.reader(_grouped(per_image, self._groups))

    def of_groups(self, matrix: View) -> Formula:
        strides = matrix.strides + (ZERO,) * (self.x.rank - 2)
        return self.reader(View(matrix.buffer, tuple(self.kept), strides, matrix.offset))

    def by_channel(self, vector: View | None) -> Any:
        return vector and _reshaped(vector, (ONE, *self.x.sizes[1:]))

    def tables(self, **formulas: Formula) -> list[Formula]:
        """One loop computes them all for each image. Gives the formulas that a pass reads by."""
        views = [self.site.temporary(self._per_image.sizes, self.dtype, name) for name in formulas]

        def fill(ops: FoldingTracer, at: Position) -> None:
            for view, formula in zip(views, formulas.values()):
                self.site.write(ops, _grouped(view, self._groups), at, formula(ops, at))

        self.site.loop(self.x.sizes, fill)
        return list(map(self.reader, views))


@loops(aten.native_group_norm.default)
def group_norm(site: Site, x: View, weight: Any, bias: Any, *numbers: Any) -> None:
    *_, count, eps = numbers
    require_dtype([weight, bias], x.dtype, value_dtype(x.dtype))
    images = _Rows(site, x, range(2, x.rank))
    centres, squares = mean_and_squares(site, x, images.dims)
    groups = _Groups(site, centres, count)
    centre, own_variance = groups.of_images(centres), images.averaged(groups.of_images(squares))
    mean = groups.per_row("mean", groups.averaged(groups.total(centre)))
    offset = lambda ops, at: centre(ops, at) - mean(ops, at)
    spread = lambda ops, at: ops.fma(offset(ops, at), offset(ops, at), own_variance(ops, at))
    variance = groups.averaged(groups.total(spread))
    rstd = groups.inverse_deviation(variance, eps)
    groups.save(site.results[1:], [mean, rstd])

    gain, lift = groups.reader(groups.by_channel(weight)), groups.reader(groups.by_channel(bias), 0)
    slope = _times(gain, rstd)
    scale, shift = groups.tables(scale=slope, shift=_multiply_add(offset, slope, lift))
    centred = lambda ops, at: site.read(ops, x, at) - site.read(ops, centres, at)
    site.define(site.result, _multiply_add(centred, scale, shift))


@loops(aten.native_group_norm_backward.default)
def group_norm_backward(
    site: Site, grad: View, x: View, means: View, rstds: View, weight: Any, *rest: Any
) -> None:
    """All three gradients follow from two sums over each image."""
    *_, count, mask = rest
    to_x, to_weight, to_bias = _wanted(site, mask)
    images = _Rows(site, x, range(2, x.rank))
    upstream, value = images.reader(grad), images.reader(x)
    terms = upstream, _times(upstream, value)
    sums = [summed(site, x, images.dims, images.dtype, term) for term in terms]
    groups = _Groups(site, sums[0], count)
    plain, weighted = map(groups.of_images, sums)
    mean, rstd = groups.of_groups(means), groups.of_groups(rstds)
    along = _times(lambda ops, at: weighted(ops, at) - mean(ops, at) * plain(ops, at), rstd)
    if to_x:
        gain = groups.reader(groups.by_channel(weight))
        share = lambda term: images.averaged(groups.averaged(groups.total(_times(term, gain))))
        common, stretch = _times(share(plain), rstd), _times(share(along), _times(rstd, rstd))
        of_grad, of_x, offset = groups.tables(
            of_grad=_times(gain, rstd),
            of_x=lambda ops, at: -stretch(ops, at),
            offset=lambda ops, at: stretch(ops, at) * mean(ops, at) - common(ops, at),
        )
        site.define(to_x, _multiply_add(upstream, of_grad, _multiply_add(value, of_x, offset)))
    for result, term in ((to_bias, plain), (to_weight, along)):
        if result:
            groups.sum_into(groups.by_channel(result), term, [0])


def _channels(site: Site, x: View, *vectors: View | None) -> tuple[Any, ...]:
    rows = _Rows(site, x, [0, *range(2, x.rank)])
    return rows, *(vector and _reshaped(vector, rows.kept) for vector in vectors)


@loops(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    site: Site, x: View, weight: Any, bias: Any, means: Any, variances: Any, *options: Any
) -> None:
    training, momentum, eps = options
    rows, weight, bias, means, variances = _channels(site, x, weight, bias, means, variances)
    require_dtype([means, variances], x.dtype, rows.dtype)
    running = [rows.reader(means), rows.reader(variances)]
    if training:
        mean, rstd, squares = rows.forward(site.result, weight, bias, eps)
        blend = lambda old, new: (
            lambda ops, at: momentum * new(ops, at) + (1 - momentum) * old(ops, at)
        )
        running = list(map(blend, running, (mean, rows.averaged(squares, lost=1))))
    else:
        mean, rstd = running[0], rows.inverse_deviation(running[1], eps)
        rows.affine(site.result, rows.standardised(mean, rstd), weight, bias)
    rows.save(site.results[1:], [mean, rstd, *running])


@loops(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_history(site: Site, x: View, weight: Any, bias: Any, *options: Any) -> None:
    batch_norm(site, x, weight, bias, None, None, *options)


@loops(aten._native_batch_norm_legit_no_training.default)
def frozen_batch_norm(site: Site, *arguments: Any) -> None:
    *tensors, momentum, eps = arguments
    batch_norm(site, *tensors, False, momentum, eps)


@loops(aten.native_batch_norm_backward.default)
def batch_norm_backward(site: Site, grad: View, x: View, weight: Any, *rest: Any) -> None:
    means, variances, batch_mean, batch_rstd, training, eps, mask = rest
    statistics = (batch_mean, batch_rstd) if training else (means, variances)
    rows, weight, mean, spread = _channels(site, x, weight, *statistics)
    to_x, to_weight, to_bias = _wanted(site, mask)
    rstd = rows.reader(spread) if training else rows.inverse_deviation(rows.reader(spread), eps)
    upstream, unit = rows.reader(grad), rows.standardised(rows.reader(mean), rstd)
    totals = rows.total(upstream), rows.total(_times(upstream, unit))
    scale = rows.per_row("scale", _times(rstd, rows.reader(weight)))
    if to_x and training:
        rows.backward(to_x, upstream, unit, scale, totals)
    elif to_x:
        site.define(to_x, _times(upstream, scale))
    for result, total in zip((to_bias, to_weight), totals):
        if result:
            rows.save([result], [total])
