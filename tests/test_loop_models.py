"""Hugging Face's recurrent layers under `enable()`, and the examples that train through `scan`."""

import functools
import importlib
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
from loop_support import FrontEnd
from scan_support import values_and_gradients

import subgraph_lower
from subgraph_lower import enable
from subgraph_lower.integrations import transformers_layers

EXAMPLES = Path(__file__).parent.parent / "examples"


def model_file(name):
    pytest.importorskip("transformers")
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


def rand(*shape, times=1):
    return (torch.rand(shape) * times).requires_grad_()


def delta_inputs(key_heads=1, gate=()):
    keys = [rand(2, 5, key_heads, 4) for _ in "qk"]
    return *keys, rand(2, 5, 2, 3), rand(2, 5, 2, *gate, times=-1), rand(2, 5, 2)


def mamba2_inputs():
    return rand(2, 5, 4, 3), rand(2, 5, 4), rand(4, times=-1), rand(2, 5, 2, 6), rand(2, 5, 2, 6)


def delta_options():
    state = {"initial_state": rand(2, 2, 4, 3), "output_final_state": True}
    return state | {"use_qk_l2norm_in_kernel": True}


LAYERS = {
    "qwen3_next.torch_chunk_gated_delta_rule": lambda: (delta_inputs(), delta_options()),
    "qwen3_next.torch_recurrent_gated_delta_rule": lambda: (delta_inputs(), delta_options()),
    "kimi_linear.recurrent_kimi_delta_attention": lambda: (delta_inputs(2, [4]), delta_options()),
    "mamba2.mamba2_chunk_scan": lambda: (
        (*mamba2_inputs(), 4, rand(4), rand(4), rand(2, 4, 3, 6)),
        {"dt_softplus": True, "return_final_states": True},
    ),
    "mamba.mamba_selective_scan": lambda: (
        (rand(2, 3, 5), rand(2, 3, 5), rand(3, 4, times=-1), rand(2, 4, 5), rand(2, 4, 5), rand(3)),
        {"z": rand(2, 3, 5), "delta_softplus": True, "return_last_state": True},
    ),
    "mamba2.causal_conv1d_fn": lambda: ((rand(2, 3, 5), rand(3, 4), rand(3), "silu", 2), {}),
}


def caller_of(path):
    module, name = model_file(path.partition(".")[0]), path.partition(".")[2]
    if not hasattr(module, name):
        pytest.skip("this version of transformers has no such function")
    torch._dynamo.reset()
    return lambda *args, **options: getattr(module, name)(*args, **options)


@pytest.mark.parametrize("path", LAYERS)
def test_a_replacement_agrees_with_its_original(path):
    layer, (args, options), backend = caller_of(path), LAYERS[path](), FrontEnd()
    call = lambda run, *_: run(*args, **options)
    results = lambda run: values_and_gradients(call, run, [*args, *options.values()])
    expected, compiled = results(layer), torch.compile(layer, backend=backend, fullgraph=True)
    for _ in range(2):
        with enable():
            torch.testing.assert_close(results(compiled), expected, rtol=1e-4, atol=1e-4)
    assert len(backend.graphs) == 2
    assert len(backend.loops()) == (0 if "conv" in path else 2)
    assert not any("convolution" in graph.code for graph in backend.graphs)


MARKS = {
    "seq_idx": torch.tensor([[0, 0, 1, 1, 1]] * 2),
    "cu_seq_lens_q": torch.tensor([0, 2, 5, 7, 10]),
    "cu_seqlens": torch.tensor([0, 2, 5]),
}


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("kind", ["delta", "kimi", "mamba2", "convolution"])
@pytest.mark.sampled(6, always=["delta-seq_idx", "kimi-cu_seq_lens_q", "convolution-cu_seq_lens_q"])
def test_packed_documents_stay_apart(kind, mark):
    packing = {mark: MARKS[mark]}
    path, inputs, axis = {
        "delta": ("qwen3_next.torch_chunk_gated_delta_rule", delta_inputs(), 1),
        "kimi": ("kimi_linear.chunk_kimi_delta_attention", delta_inputs(2, [4]), 1),
        "mamba2": ("mamba2.mamba2_chunk_scan", (*mamba2_inputs(), 4), 1),
        "convolution": ("mamba2.causal_conv1d_fn", (rand(2, 3, 5), rand(3, 4)), 2),
    }[kind]
    layer, first = caller_of(path), lambda out: out[0] if kind in ("delta", "kimi") else out
    is_timed = lambda x: torch.is_tensor(x) and x.dim() > 2
    part = lambda *span: [x.narrow(axis, *span) if is_timed(x) else x for x in inputs]
    expected = torch.cat([first(layer(*part(*span))) for span in ((0, 2), (2, 3))], axis)
    with enable(), torch.no_grad():
        packed = torch.compile(layer, backend=FrontEnd(), fullgraph=True)(*inputs, **packing)
    torch.testing.assert_close(first(packed), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch, starts", [(1, [0, 2, 5]), (2, [0, 2, 5]), (2, [0, 2, 5, 7, 10])])
def test_boundaries_do_not_count_the_tokens_from_a_cache(batch, starts):
    layer, x, weight = caller_of("mamba2.causal_conv1d_fn"), rand(batch, 3, 4 + 5), rand(3, 4)
    expected = torch.cat([layer(part, weight) for part in x.split([4 + 2, 3], 2)], 2)
    with enable(), torch.no_grad():
        packed = torch.compile(layer, backend=FrontEnd(), fullgraph=True)
        torch.testing.assert_close(packed(x, weight, cu_seq_lens_q=torch.tensor(starts)), expected)


def test_documents_stay_apart_with_a_cache_where_the_original_would_mix_them():
    layer, inputs = caller_of("kimi_linear.chunk_kimi_delta_attention"), delta_inputs(2, [4])
    options = delta_options()
    first, _ = layer(*[x[:, :2] for x in inputs], **options)
    second, last = layer(*[x[:, 2:] for x in inputs], **options | {"initial_state": None})
    with enable(), torch.no_grad():
        packed = torch.compile(layer, backend=FrontEnd(), fullgraph=True)
        found = packed(*inputs, **options, cu_seq_lens_q=MARKS["cu_seq_lens_q"])
    torch.testing.assert_close(found, (torch.cat([first, second], 1), last), rtol=1e-4, atol=1e-4)


def test_a_layer_whose_scan_is_told_of_no_documents_is_still_refused():
    layer = torch.compile(caller_of("mamba.causal_conv1d_fn"), backend=FrontEnd())
    with enable(), pytest.raises(ValueError, match="packed"):
        layer(rand(2, 3, 5), rand(3, 4), seq_idx=MARKS["seq_idx"])


def test_another_backend_gets_the_original():
    layer, args, graphs = caller_of("mamba2.causal_conv1d_fn"), (rand(2, 3, 5), rand(3, 4)), []
    with enable(), torch.no_grad():
        torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)(*args)
        ours = subgraph_lower.lower(layer, *args)
    assert "conv1d" in graphs[0].code and "conv" not in ours.graph.code


@pytest.mark.parametrize("devices", [("cpu",), ("cuda",)])
def test_a_librarys_own_kernel_is_left_alone(devices, monkeypatch):
    module, library = model_file("mamba2"), types.ModuleType("causal_conv1d")
    library.causal_conv1d_fn = lambda x, weight: x.cos()
    monkeypatch.setitem(sys.modules, "causal_conv1d", library)
    kernels = importlib.import_module("transformers.integrations.hub_kernels")
    monkeypatch.setitem(kernels._PACKAGE_SUPPORTED_DEVICES, "causal_conv1d", devices)
    decorate = kernels.use_kernel_func_from_hub_with_fallback("causal_conv1d_fn", "causal_conv1d")
    plain = functools.wraps(transformers_layers._causal_convolution)(lambda *args: None)
    monkeypatch.setattr(module, "causal_conv1d_fn", decorate(plain))
    layer, x = caller_of("mamba2.causal_conv1d_fn"), rand(2, 3, 5)
    with enable(), torch.no_grad():
        result = torch.compile(layer, backend=FrontEnd(), fullgraph=True)(x, rand(3, 4))
    assert result.equal(x.cos()) == (devices == ("cpu",))


def test_a_function_with_another_signature_is_left_alone(monkeypatch):
    module, changed = model_file("mamba2"), lambda hidden_states, newer_option=None: None
    monkeypatch.setattr(module, "mamba2_chunk_scan", changed, raising=False)
    with enable():
        assert module.mamba2_chunk_scan is changed


def test_a_model_file_that_is_imported_later_is_covered(monkeypatch):
    name, finders = model_file("mamba2").__name__, list(sys.meta_path)
    package, _, attribute = name.rpartition(".")
    monkeypatch.setitem(vars(sys.modules[package]), attribute, sys.modules[name])
    monkeypatch.delitem(sys.modules, name)
    with enable(), torch.no_grad():
        module, backend = importlib.import_module(name), FrontEnd()
        torch.compile(lambda *x: module.mamba2_chunk_scan(*x, 4), backend=backend)(*mamba2_inputs())
    assert backend.loops() and sys.meta_path == finders


def test_the_delta_rule_learns():
    assert runpy.run_path(str(EXAMPLES / "delta_rule.py"))["main"](steps=40, length=32) > 0.9


@pytest.mark.slow
def test_the_filter_finds_its_noise():
    example = runpy.run_path(str(EXAMPLES / "kalman_filter.py"))
    truth = [example["DRIFT"], example["BLUR"]]
    assert example["main"](steps=60, length=50) == pytest.approx(truth, rel=0.25)
