"""Decides whether two results differ by more than rounding."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Relative to an element's size plus the tensor's typical size, since sums cancel.
_RELATIVE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_ABSOLUTE = {torch.float64: 1e-12}  # for results that are nothing but rounding; else 1e-5
_SLACK = 4  # times eager's own error
_NOT_ROUNDING = 0.05  # where eager is further than this from float64, they took different branches


class Tolerance(NamedTuple):
    """What the user allows besides."""

    rtol: float = 0.0
    atol: float = 0.0


def difference(
    got: Any,
    want: Any,
    precise: Any = None,
    extra: Tolerance = Tolerance(),  # noqa: B008
    source: str = "eager",
) -> str | None:
    """How `got` differs from `want`, if it does. `precise` is `want` computed in float64."""
    if not isinstance(got, Tensor) or not isinstance(want, Tensor):
        if isinstance(got, float) and isinstance(want, float):  # from `.item()`, so maybe float32
            kind = torch.float32 if abs(want) <= torch.finfo(torch.float32).max else torch.float64
            pair = torch.tensor([got, want], dtype=kind)
            return difference(pair[0], pair[1], None, extra, source)
        same = type(got) is type(want) and got == want
        return None if same else f"it is {_brief(got)}, but {source} gives {_brief(want)}"
    if (got.dtype, got.shape, got.device) != (want.dtype, want.shape, want.device):
        return f"it is {_brief(got)}, but {source} gives {_brief(want)}"
    dtype = want.dtype.to_real() if want.is_complex() else want.dtype
    is_usable = isinstance(precise, Tensor) and precise.shape == want.shape
    got, want, precise = _widened(got), _widened(want), _widened(precise) if is_usable else None
    wrong = ~_acceptable(got, want, precise, dtype, extra)
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    in_float64 = "" if precise is None else f" (and {_number(precise[at])} in float64)"
    which = f"{int(wrong.sum())} of {wrong.numel()} elements differ. The first, at {list(at)},"
    values = f"{_number(got[at])}, but {source} gives {_number(want[at])}{in_float64}"
    return f"{which if at else 'it'} is {values}"


def _acceptable(
    got: Tensor, want: Tensor, precise: Tensor | None, dtype: torch.dtype, extra: Tolerance
) -> Tensor:
    fine = _same(got, want)
    if precise is not None:
        fine |= _same(got, precise)
    if not dtype.is_floating_point or fine.all():
        return fine
    relative = _RELATIVE.get(dtype) or torch.finfo(dtype).eps
    absolute = _ABSOLUTE.get(dtype, 1e-5)
    if precise is not None:
        error, scale = _distance(want, precise), _scale(precise)
        noise = _largest((error / scale)[error <= _NOT_ROUNDING * scale])
        fine |= _distance(got, precise) <= max(relative, _SLACK * noise) * scale
        if dtype != torch.float64:
            absolute = min(absolute, 2 * _SLACK * _largest(error))
    smallest = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    allowed = relative * _scale(want) + extra.rtol * want.abs() + absolute + smallest + extra.atol
    return fine | (want.isfinite() & (_distance(got, want) <= allowed))


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """NaN unless both are finite, so that no comparison holds."""
    return torch.where(a.isfinite() & b.isfinite(), (a - b).abs(), torch.nan)


def _scale(values: Tensor) -> Tensor:
    sizes = values.abs()
    ordinary = sizes[sizes.isfinite() & (sizes > 0)]
    # A mask's fill value, such as -1e9, says nothing about the other elements.
    typical = ordinary.kthvalue(len(ordinary) // 4 + 1).values * 2 if len(ordinary) else 0
    return sizes + typical


def _largest(values: Tensor) -> float:
    values = values[values.isfinite()]
    return float(values.max()) if len(values) else 0.0


def _widened(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _number(element: Tensor) -> str:
    return f"{element.item():.9g}" if element.is_floating_point() else str(element.item())


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)} on {value.device}"
    return repr(value)
