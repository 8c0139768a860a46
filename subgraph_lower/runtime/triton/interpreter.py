"""Runs Triton functions on CPU tensors, in Triton's interpreter.

The interpreter differs from compiled code in ways that would hide faults or invent them. The
repairs here hold only while a launch runs, so that the same process can also compile.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from ...errors import InternalError
from .compile import LANGUAGE_LOCK, span_of

Handle = interpreter.TensorHandle
Patch = tuple[Any, str, Any]

_SAME_NAME = """copysign floor ceil trunc exp exp2 expm1 log log2 log10 log1p tanh erf erfc sin cos
    tan asin acos atan sinh cosh asinh acosh atanh atan2 pow fmod hypot nextafter erfinv lgamma"""
_LIBDEVICE = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{name: getattr(torch.special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
    **{"rint": torch.round, "erfcx": torch.special.erfcx},
    **{"cyl_bessel_i0": torch.special.i0, "cyl_bessel_i1": torch.special.i1},
}
_OPTIONS = interpreter.InterpreterOptions(allowed_dot_input_precisions=("tf32", "ieee", "bf16x6"))
_ABSENT = object()
_extents: list[tuple[int, int]] = []  # the memory that the current launch may touch


def interpret(
    function: Any,
    programs: int,
    arguments: Sequence[torch.Tensor | int],
    kinds: Sequence[str],
    constants: Mapping[str, Any],
) -> None:
    """`kinds` has Triton's name for the type of each argument."""
    builder = interpreter.interpreter_builder
    values = list(map(_argument, arguments, kinds))
    with LANGUAGE_LOCK.alone(), _applied(_patches()), np.errstate(all="ignore"):
        _extents[:] = [_extent(each) for each in arguments if isinstance(each, torch.Tensor)]
        run = _rewritten(function.fn)
        builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            run(*values, **constants)


def _argument(value: torch.Tensor | int, kind: str) -> Any:
    dtype = tl.str_to_ty(kind, None)
    if isinstance(value, torch.Tensor):
        return tl.tensor(Handle(np.array([value.data_ptr()], np.uint64), dtype), dtype)
    return tl.tensor(Handle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span_of(tensor) * tensor.element_size()


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _applied(patches: Sequence[Patch]) -> Iterator[None]:
    originals = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in patches]
    try:
        for owner, name, replacement in patches:
            setattr(owner, name, replacement)
        yield
    finally:
        for owner, name, original in originals:
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


@functools.cache
def _patches() -> list[Patch]:
    """Triton's own, recorded once because finding them takes milliseconds, and then ours."""
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"a": tl, "b": tl.core}))
    patches = [(owner, name, getattr(owner, name)) for owner, name, _ in scope._changes]
    scope.restore()
    builder = interpreter.InterpreterBuilder
    cast, dot, splat = builder.cast_impl, builder.create_dot, builder.create_splat
    load, store, atomic = (
        builder.create_masked_load,
        builder.create_masked_store,
        builder.create_atomic_rmw,
    )

    def checked_load(self: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        _check(pointers, mask)
        return load(self, pointers, mask, _junk(pointers) if other is None else other, *rest)

    def checked_store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def checked_atomic(self: Any, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _check(pointers, mask)
        return atomic(self, op, pointers, value, mask, *rest)

    def rounding_cast(self: Any, value: Any, dtype: Any, *_: Any) -> Any:
        if dtype.scalar == tl.bfloat16:
            return _bfloat16(_as_torch(value))
        return cast(self, _widened(value), dtype)

    def widening_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return dot(self, _widened(a), _widened(b), *rest)

    def splat_keeping_bools(self: Any, shape: Any, value: Any) -> Any:
        # A comparison's result is labelled with its operands' dtype, and would be spread as that.
        is_bool = value.data.dtype == np.bool_
        return splat(self, shape, Handle(value.data, tl.int1) if is_bool else value)

    call = lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)
    return [
        *patches,
        (triton.JITFunction, "__call__", call),
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        (builder, "create_splat", splat_keeping_bools),
        (builder, "create_masked_load", checked_load),
        (builder, "create_masked_store", checked_store),
        (builder, "create_atomic_rmw", checked_atomic),
        (builder, "cast_impl", rounding_cast),
        (builder, "create_fp_to_fp", rounding_cast),
        (builder, "create_dot", widening_dot),
        (interpreter.interpreter_builder, "options", _OPTIONS),
        (builder, "get_bf16", lambda self, value: _bfloat16(torch.tensor([value]))),
        (builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax)),
        (builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin)),
        (interpreter.ScanOps, "generic_scan", _scan),
        (interpreter.ReduceOps, "generic_reduce", _reduce),
        *[(libdevice, name, _elementwise(function)) for name, function in _LIBDEVICE.items()],
    ]


def _check(pointers: Any, mask: Any) -> None:
    live = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if live.size:
        low, high = int(live.min()), int(live.max())
        if not any(start <= low and high < end for start, end in _extents):
            raise InternalError("a Triton kernel reached outside its tensors")


def _junk(pointers: Any) -> Any:
    """What a masked load gives: NaN, or a large integer. Zero would hide a missing mask."""
    dtype = pointers.get_element_ty()
    kind = np.dtype(interpreter._get_np_dtype(dtype))
    junk = np.nan if kind.kind == "f" else np.iinfo(kind).max
    return Handle(np.full(pointers.data.shape, junk, kind), dtype)


def _as_torch(handle: Any) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(handle.data))
    return tensor.view(torch.bfloat16) if handle.dtype == tl.bfloat16 else tensor


def _bfloat16(tensor: torch.Tensor) -> Any:
    return Handle(tensor.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _widened(handle: Any) -> Any:
    """numpy has no bfloat16, and the interpreter would compute with the bit patterns."""
    if handle.dtype != tl.bfloat16:
        return handle
    return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _tile(data: Any, dtype: Any, is_scalar: bool = False) -> Any:
    kind = dtype if is_scalar or not data.shape else tl.block_type(dtype, list(data.shape))
    data = np.ascontiguousarray(data, interpreter._get_np_dtype(dtype))
    return tl.tensor(Handle(data, dtype), kind)


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        tiles = [interpreter.interpreter_semantic.to_tensor(each) for each in operands]
        result = function(*[_as_torch(each.handle) for each in tiles]).numpy()
        return _tile(result, tiles[0].dtype, not any(each.type.is_block() for each in tiles))

    return apply


def _combined(fold: Any, dtypes: Sequence[Any], left: Sequence[Any], right: Sequence[Any]) -> Any:
    results = fold.combine_fn(*map(_tile, left, dtypes), *map(_tile, right, dtypes))
    results = results if isinstance(results, (tuple, tl.tuple)) else [results]
    return [np.broadcast_to(each.handle.data, left[0].shape) for each in results]


def _scan(fold: Any, tiles: Sequence[Any]) -> list[Any]:
    """Combines whole tiles log2(n) times, where the interpreter goes element by element."""
    dtypes = [each.dtype for each in tiles]
    rows = [np.moveaxis(each.handle.data, fold.axis, 0).copy() for each in tiles]
    for gap in (1 << n for n in range(len(rows[0]).bit_length() - 1)):
        results = _combined(fold, dtypes, [np.roll(row, gap, 0) for row in rows], rows)
        rows = [np.concatenate([row[:gap], new[gap:]]) for row, new in zip(rows, results)]
    return [_tile(np.moveaxis(row, 0, fold.axis), dtype) for row, dtype in zip(rows, dtypes)]


def _reduce(fold: Any, tiles: Sequence[Any]) -> list[Any]:
    """Takes the operands out of order, as compiled code does."""
    dtypes, datas = [each.dtype for each in tiles], [each.handle.data for each in tiles]
    rows = [d.ravel() if fold.axis is None else np.moveaxis(d, fold.axis, 0) for d in datas]
    while half := len(rows[0]) // 2:
        rows = _combined(fold, dtypes, [row[half:] for row in rows], [row[:half] for row in rows])
    if not fold.keep_dims:
        return [_tile(row[0], dtype) for row, dtype in zip(rows, dtypes)]
    shape = [1 if fold.axis in (None, n) else size for n, size in enumerate(datas[0].shape)]
    return [_tile(row.reshape(shape), dtype) for row, dtype in zip(rows, dtypes)]
