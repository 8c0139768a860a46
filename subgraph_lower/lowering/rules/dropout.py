"""Dropout. ATen draws the mask, so that a seed gives eager's numbers, and a loop applies it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ...ir import Call, FoldingTracer, Value, View
from ..nodes import Unsupported, aten
from ..reasons import RANDOM
from ..registry import loops
from ..site import Position, Site


@loops(aten.native_dropout.default)
def dropout(site: Site, x: View, p: Any, train: bool | None) -> None:
    result, mask = site.results
    is_cpp = site.program.options.target_for(x.buffer.device.type) == "cpp"
    # On a GPU, which number an element gets depends on how its tensor is laid out and aligned.
    is_like_new = x == x.buffer.whole and x.buffer in site.program.looped
    is_usual = train and isinstance(p, float) and 0 < p <= 1 and x.dtype.is_floating_point
    if not is_usual or not (is_cpp or is_like_new):
        raise Unsupported(RANDOM, expected=True)

    if p == 1:  # `F.dropout` then draws nothing
        site.define(mask, lambda ops, _: ops.constant(False, torch.bool))
        return site.define(result, lambda ops, at: site.read(ops, x, at) * 0.0)
    like = mask.buffer if is_cpp else x.buffer
    blank = dataclasses.replace(like, name=site.program.fresh_name(f"{site.node.name}_blank"))
    site.program.allocate(blank, site.origin)
    if is_cpp:
        draw = Call(aten.bernoulli_.float, (blank.whole, 1 - p), {}, mask.buffer, site.origin)
    else:  # no other operator draws as this one does
        args, results = (blank.whole, p, True), (None, mask.buffer)
        draw = Call(aten.native_dropout.default, args, {}, results, site.origin)
    site.steps.append(dataclasses.replace(draw, reason=RANDOM))

    def kept(ops: FoldingTracer, at: Position) -> Value:
        value = site.read(ops, x, at)
        return value * site.read(ops, mask, at, value.dtype) * (1 / (1 - p))

    site.define(result, kept)
