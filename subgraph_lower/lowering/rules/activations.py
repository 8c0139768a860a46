"""Activation functions and their derivatives. At a kink, each takes the side that eager does."""

from __future__ import annotations

import math

import torch

from ...ir import TracingOpsHandler as Ops
from ...ir import Value
from ...ir.dtypes import convert
from ..nodes import aten
from ..registry import pointwise
from .arithmetic import at_least, at_most, between, times
from .division import div
from .validity import require

# (1 + tanh(u)) / 2 is sigmoid(2u), and for the tanh GELU 2u is x * (_LINEAR + _CUBIC * x * x).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_SINGLE_SIXTH = convert(1 / 6, torch.float32)  # eager uses it in float64 too


@pointwise(aten.relu)
def relu(ops: Ops, x: Value) -> Value:
    return at_least(ops, x, ops.constant(0, x.dtype))


@pointwise(aten.threshold, stores=("value",))
def threshold(ops: Ops, x: Value, limit: Value, value: Value) -> Value:
    return ops.where(x <= limit, value, x)


@pointwise(aten.threshold_backward)
def threshold_backward(ops: Ops, grad: Value, x: Value, limit: Value) -> Value:
    return ops.where(x <= limit, 0, grad)


@pointwise(aten.leaky_relu, aten._prelu_kernel)
def leaky_relu(ops: Ops, x: Value, slope: Value) -> Value:
    return ops.where(x > 0, x, x * slope)


@pointwise(aten.leaky_relu_backward)
def leaky_relu_backward(ops: Ops, grad: Value, x: Value, slope: Value, is_result: bool) -> Value:
    return ops.where(x > 0, grad, grad * slope)


@pointwise(aten._prelu_kernel_backward.default)
def prelu_backward(ops: Ops, grad: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    return ops.where(x > 0, grad, grad * slope), ops.where(x > 0, 0, x * grad)


@pointwise(aten.hardtanh_backward)
def hardtanh_backward(ops: Ops, grad: Value, x: Value, low: Value, high: Value) -> Value:
    return ops.where((x > low) & (x < high), grad, 0)


@pointwise(aten.sigmoid)
def sigmoid(ops: Ops, x: Value) -> Value:
    return 1 / (1 + ops.exp(-x))


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(ops: Ops, grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@pointwise(aten.tanh_backward)
def tanh_backward(ops: Ops, grad: Value, y: Value) -> Value:
    return grad * ops.fma(-y, y, 1)


@pointwise(aten.silu)
def silu(ops: Ops, x: Value) -> Value:
    return x / (1 + ops.exp(-x))


@pointwise(aten.silu_backward.default)
def silu_backward(ops: Ops, grad: Value, x: Value) -> Value:
    gate = sigmoid(ops, x)
    return grad * gate * ops.fma(x, 1 - gate, 1)


def _normal_cdf(ops: Ops, x: Value) -> Value:
    return ops.fma(ops.erf(x * math.sqrt(0.5)), 0.5, 0.5)


def _one_over_gate(ops: Ops, x: Value) -> Value:
    return 1 + ops.exp(x * ops.fma(x * x, -_CUBIC, -_LINEAR))


@pointwise(aten.gelu)
def gelu(ops: Ops, x: Value, *, approximate: str) -> Value:
    return x / _one_over_gate(ops, x) if approximate == "tanh" else x * _normal_cdf(ops, x)


@pointwise(aten.gelu_backward)
def gelu_backward(ops: Ops, grad: Value, x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        gate = 1 / _one_over_gate(ops, x)
        slope = ops.fma(x * x, 3 * _CUBIC, _LINEAR)
        return grad * ops.fma(x * (gate * (1 - gate)), slope, gate)
    density = ops.exp_nonpositive(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * ops.fma(x, density, _normal_cdf(ops, x))


@pointwise(aten.elu)
def elu(ops: Ops, x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    negative = times(times(ops.expm1(times(x, input_scale)), alpha), scale)
    return ops.where(x > 0, times(x, scale), negative)


@pointwise(aten.celu)
def celu(ops: Ops, x: Value, alpha: Value) -> Value:
    require(alpha.constant != 0, "its alpha")
    return ops.where(x > 0, x, times(ops.expm1(div(ops, x, alpha)), alpha))


@pointwise(aten.elu_backward)
def elu_backward(
    ops: Ops, grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value
) -> Value:
    depth = times(alpha, scale)
    slope = x + depth if is_result else times(ops.exp(times(x, input_scale)), depth)
    return ops.where(x > 0, times(grad, scale), times(grad, input_scale) * slope)


@pointwise(aten.softplus)
def softplus(ops: Ops, x: Value, beta: Value, limit: Value) -> Value:
    scaled = times(x, beta)
    return ops.where(scaled > limit, x, div(ops, ops.log1p(ops.exp(scaled)), beta))


@pointwise(aten.softplus_backward)
def softplus_backward(ops: Ops, grad: Value, x: Value, beta: Value, limit: Value) -> Value:
    scaled = times(x, beta)
    power = ops.exp(scaled)
    return ops.where(scaled > limit, grad, grad * power / (power + 1))


def _tanh_of_softplus(ops: Ops, x: Value) -> tuple[Value, Value]:
    """With e = exp(x) it is n / (n + 2) for n = e * (e + 2), and past 20 that rounds to 1."""
    power = ops.exp(at_most(ops, x, ops.constant(20, x.dtype)))
    n = power * (power + 2)
    return n / (n + 2), power


@pointwise(aten.mish)
def mish(ops: Ops, x: Value) -> Value:
    return x * _tanh_of_softplus(ops, x)[0]


@pointwise(aten.mish_backward.default)
def mish_backward(ops: Ops, grad: Value, x: Value) -> Value:
    gate, power = _tanh_of_softplus(ops, x)
    return grad * ops.fma(x * (power / (power + 1)), 1 - gate * gate, gate)


@pointwise(aten.log_sigmoid_forward.default)
def log_sigmoid(ops: Ops, x: Value) -> tuple[Value, Value]:
    """The second result is a buffer for eager's backward."""
    power = ops.exp(-ops.abs(x))
    return at_most(ops, x, ops.constant(0, x.dtype)) - ops.log1p(power), power


@pointwise(aten.hardsigmoid)
def hardsigmoid(ops: Ops, x: Value) -> Value:
    return between(ops, x + 3, 0, 6) / 6


@pointwise(aten.hardsigmoid_backward)
def hardsigmoid_backward(ops: Ops, grad: Value, x: Value) -> Value:
    return ops.where(ops.abs(x) < 3, grad * _SINGLE_SIXTH, 0)


@pointwise(aten.hardswish)
def hardswish(ops: Ops, x: Value) -> Value:
    return x * between(ops, x + 3, 0, 6) / 6


@pointwise(aten.hardswish_backward)
def hardswish_backward(ops: Ops, grad: Value, x: Value) -> Value:
    return ops.where(x <= -3, 0, ops.where(x < 3, grad * ops.fma(x, 1 / 3, 0.5), grad))


@pointwise(aten.hardshrink)
def hardshrink(ops: Ops, x: Value, width: Value) -> Value:
    return ops.where(ops.abs(x) <= width, 0, x)


@pointwise(aten.softshrink)
def softshrink(ops: Ops, x: Value, width: Value) -> Value:
    return ops.where(x > width, x - width, ops.where(x < -width, x + width, x * 0))


@pointwise(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(ops: Ops, grad: Value, x: Value, width: Value) -> Value:
    return ops.where(ops.abs(x) > width, grad, 0)


@pointwise(aten.native_dropout_backward)
def dropout_backward(ops: Ops, grad: Value, kept: Value, scale: float) -> Value:
    return grad * kept * scale
