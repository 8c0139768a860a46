"""Hugging Face's recurrent layers under `enable()`, and the examples that train through `scan`."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest
import torch
from loop_support import FrontEnd
from scan_support import values_and_gradients

from subgraph_lower import enable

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


@pytest.mark.parametrize("kind", ["delta", "mamba2", "convolution"])
def test_packed_documents_stay_apart(kind):
    documents = {"seq_idx": torch.tensor([[0, 0, 1, 1, 1]] * 2)}
    path, inputs, axis, packing = {
        "delta": (
            "qwen3_next.torch_chunk_gated_delta_rule",
            delta_inputs(),
            1,
            {"cu_seqlens": torch.tensor([0, 2, 5])},
        ),
        "mamba2": ("mamba2.mamba2_chunk_scan", (*mamba2_inputs(), 4), 1, documents),
        "convolution": ("mamba2.causal_conv1d_fn", (rand(2, 3, 5), rand(3, 4)), 2, documents),
    }[kind]
    layer, first = caller_of(path), lambda out: out[0] if kind == "delta" else out
    is_timed = lambda x: torch.is_tensor(x) and x.dim() > 2
    part = lambda *span: [x.narrow(axis, *span) if is_timed(x) else x for x in inputs]
    expected = torch.cat([first(layer(*part(*span))) for span in ((0, 2), (2, 3))], axis)
    with enable(), torch.no_grad():
        packed = torch.compile(layer, backend=FrontEnd(), fullgraph=True)(*inputs, **packing)
    torch.testing.assert_close(first(packed), expected, rtol=1e-4, atol=1e-4)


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
