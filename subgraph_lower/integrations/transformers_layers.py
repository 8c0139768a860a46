"""The recurrent layers of Hugging Face's models, each as a step function under the public `scan`.

Every model file has its own copies of the originals. A replacement has the signature of the one
that it knows, and returns `NotImplemented` to leave a call to it.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..frontend.operators.loops.scan import scan
from .backends import backend_is_ours

__all__ = ["is_model_file", "patches"]

_BOUNDARIES = "cu_seqlens", "cu_seq_lens_q"
_REFUSED = "seq_idx", "cu_seqlens"  # by the originals


def is_model_file(module_name: str) -> bool:
    return re.fullmatch(r"transformers\.models\.\w+\.modeling_\w+", module_name) is not None


def patches(module: Any) -> Iterator[tuple[Any, str, Any]]:
    for name, replacement in _REPLACEMENTS.items():
        if name == "causal_conv1d_fn" and "mamba_selective_scan" in vars(module):
            replacement = _convolution_before_mamba
        original = vars(module).get(name)
        owner, attribute, bound = module, name, 0
        if isinstance(original, torch.nn.Module):  # The `kernels` package gives each its own class.
            owner, attribute, bound, original = type(original), "forward", 1, type(original).forward
        if inspect.isfunction(original) and _parameters(original)[bound:] == _parameters(
            replacement
        ):
            yield owner, attribute, _when_compiled(replacement, original, bound)


def _parameters(function: Callable[..., Any]) -> list[Any]:
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


@functools.cache  # Dynamo would compile again for a new function.
def _when_compiled(
    replacement: Callable[..., Any], original: Callable[..., Any], bound: int
) -> Any:
    is_free = _free_of_kernels(original)

    def layer(*args: Any, **kwargs: Any) -> Any:
        result = NotImplemented
        # Uncompiled, the original's chunks of matrix products are faster than a Python loop.
        if torch.compiler.is_dynamo_compiling() and backend_is_ours():
            first = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)][0]  # noqa: RUF015
            if is_free(first.device.type):
                result = replacement(*args[bound:], **kwargs)
        return original(*args, **kwargs) if result is NotImplemented else result

    layer.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return layer


def _free_of_kernels(function: Any) -> Callable[[str], bool]:
    """Says of a kind of device whether the function runs plain PyTorch code there.

    transformers wraps that code, to call `fla` or `mamba_ssm` instead where they are installed.
    """
    cells = inspect.getclosurevars(function).nonlocals
    if inspect.isfunction(cells.get("func")):  # the wrapper of the `kernels` package
        return _free_of_kernels(cells["func"])
    if "is_new_implementation" not in cells:
        return lambda device: device == "cpu"
    has_kernels, served = cells["is_new_implementation"], cells.get("supported_devices")
    return lambda device: not has_kernels or (served is not None and device not in served)


def _chunked_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    """Tensors are `[batch, time, head, ...]`. Kimi's `g` has a decay for each row of the state."""
    batch, length, heads, width = value.shape
    decay = (g if g.dim() == 4 else g[..., None]).float().exp()
    if _is_packed(kwargs):
        documents = _documents(kwargs, batch, length)
        # `fla` would have a state for each document, and the original refuses the call. It knows
        # nothing of `cu_seq_lens_q`, so there the states are the first and the last document's.
        has_states = initial_state is not None or output_final_state
        if documents is None or (has_states and _is_packed(kwargs, _REFUSED)):
            return NotImplemented
        decay = decay * _same_document(documents, 1)[..., None, None]
    q, k = [_for_each_head(x.float(), heads) for x in (query, key)]
    if use_qk_l2norm_in_kernel:
        q, k = [x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k)]

    def step(state: Tensor, now: Any) -> tuple[Tensor, Tensor]:
        q, k, v, decay, rate = now
        state = state * decay[..., None]
        error = v - (state * k[..., None]).sum(-2)
        state = state + k[..., None] * (rate[..., None] * error)[..., None, :]
        return state, (state * q[..., None]).sum(-2)

    first = k.new_zeros(batch, heads, k.size(-1), width) if initial_state is None else initial_state
    inputs = q * q.size(-1) ** -0.5, k, value.float(), decay, beta.float()
    last, out = scan(step, first.to(k), inputs, dim=1)
    return out.to(query.dtype), last if output_final_state else None


def _recurrent_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    options = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return _chunked_delta_rule(query, key, value, g, beta, 1, *options, **kwargs)


def _recurrent_kimi_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    options = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return _chunked_delta_rule(query, key, value, g, beta, 1, *options, **kwargs)


def _mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Any:
    """Tensors are `[batch, time, head or group, ...]`. Our state is the transpose of theirs."""
    if kwargs.get("z") is not None:
        return NotImplemented
    x = hidden_states.float()
    batch, length, heads, width = x.shape
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()
    decay = (A.float() * dt).exp()
    if _is_packed(kwargs):
        if (documents := _documents(kwargs, batch, length)) is None:
            return NotImplemented
        decay = decay * _same_document(documents, 1)[..., None]

    def step(state: Tensor, now: Any) -> tuple[Tensor, Tensor]:
        x, dt, decay, b, c = now
        state = state * decay[..., None, None] + b[..., None] * (dt[..., None] * x)[..., None, :]
        return state, (state * c[..., None]).sum(-2)

    first = (
        x.new_zeros(batch, heads, width, B.size(-1)) if initial_states is None else initial_states
    )
    b, c = [_for_each_head(each.float(), heads) for each in (B, C)]
    last, out = scan(step, first.to(x).mT, (x, dt, decay, b, c), dim=1)
    out = out if D is None else out + D[..., None] * x
    return (out, last.mT.contiguous()) if return_final_states else out


def _mamba(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **kwargs: Any,
) -> Any:
    """Tensors are `[batch, channel, time]`. The original's associative scan is fused as it is."""
    # The original unrolls a loop when exporting, which torch 2.11 claims under `torch.compile` too.
    if (use_associative_scan and not torch.compiler.is_exporting()) or _is_packed(kwargs):
        return NotImplemented
    dt = dt if delta_bias is None else dt + delta_bias.to(dt.dtype)[..., None]
    dt, rates = F.softplus(dt) if delta_softplus else dt, A.float().T.contiguous()

    def step(state: Tensor, now: Any) -> tuple[Tensor, Tensor]:
        x, dt, b, c = now
        state = state * (rates * dt[:, None]).exp() + b[..., None] * (dt * x)[:, None]
        return state, (state * c[..., None]).sum(1)

    inputs = [each.float().mT.contiguous() for each in (hidden_states, dt, B, C)]
    last, out = scan(step, rates.new_zeros(B.size(0), *rates.shape), inputs, dim=1)
    out = out.mT.to(hidden_states.dtype)
    out = out if D is None else out + hidden_states * D[:, None]
    out = out if z is None else out * F.silu(z)
    return (out, last.mT.contiguous()) if return_last_state else out


def _causal_convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Any:
    """A few shifted copies fuse with their neighbours, and keep channels last as they have them."""
    documents = _documents(kwargs, hidden_states.size(0), hidden_states.size(2), weight.size(1))
    if activation not in (None, "silu", "swish") or (_is_packed(kwargs) and documents is None):
        return NotImplemented
    x, taps = hidden_states.mT.to(weight.dtype), weight.T.contiguous()
    out = x * taps[-1] if bias is None else x * taps[-1] + bias
    for age in range(1, len(taps)):
        earlier = F.pad(x, (0, 0, age * dilation, 0))[:, : x.size(1)]
        if documents is not None:
            earlier = torch.where(_same_document(documents, age * dilation)[..., None], earlier, 0)
        out = out + earlier * taps[-1 - age]
    return (out if activation is None else F.silu(out)).to(hidden_states.dtype).mT


@functools.wraps(_causal_convolution)
def _convolution_before_mamba(*args: Any, **kwargs: Any) -> Any:
    """Such a layer tells its scan nothing of documents, and counts on this call to refuse them."""
    return NotImplemented if _is_packed(kwargs) else _causal_convolution(*args, **kwargs)


def _is_packed(options: Mapping[str, Any], by: Sequence[str] = ("seq_idx", *_BOUNDARIES)) -> bool:
    return any(options.get(name) is not None for name in by)


def _documents(
    options: Mapping[str, Any], batch: int, length: int, cached: int = 0
) -> Tensor | None:
    """Each token's document, if one of the options says so for these tokens.

    A cache puts earlier tokens before a convolution's, usually `cached` of them. The boundaries do
    not count those, which belong to a row's first document.
    """
    if (numbers := options.get("seq_idx")) is not None:
        return numbers if numbers.shape == (batch, length) else None
    for name in _BOUNDARIES:
        if (starts := options.get(name)) is not None:
            # They count along all rows, end to end, unless they end with the first.
            is_one_row = (starts[-1] == length) | (starts[-1] == length - cached)
            counted = torch.where(is_one_row, starts[-1], starts[-1] // batch)
            rows, tokens = [torch.arange(n, device=starts.device) for n in (batch, length)]
            tokens = (tokens - (length - counted)).clamp(min=0) if cached else tokens
            tokens = tokens + torch.where(is_one_row, 0, rows * counted)[:, None]
            return (tokens[..., None] >= starts).sum(-1)
    return None


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Heads come in groups that share `x`."""
    return x[:, :, :, None].expand(-1, -1, -1, heads // x.size(2), -1).flatten(2, 3)


def _same_document(documents: Tensor, back: int) -> Tensor:
    """For each token, whether that so many before it is of its document, or before all tokens."""
    earlier = (torch.arange(documents.size(1), device=documents.device) - back).clamp(min=0)
    return documents == documents[:, earlier]


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _chunked_delta_rule,
    "torch_recurrent_gated_delta_rule": _recurrent_delta_rule,
    "chunk_kimi_delta_attention": _chunked_delta_rule,
    "recurrent_kimi_delta_attention": _recurrent_kimi_delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
    "causal_conv1d_fn": _causal_convolution,
}
