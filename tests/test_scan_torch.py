"""Programs that call torch's own scan."""

import importlib
import sys

import pytest
import torch
from scan_support import Recorder, affine, check, rand, sequential_scan
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op

from subgraph_lower.frontend.operators import flex_attention
from subgraph_lower.integrations.enable import disable, enable


def test_torchs_operator_gets_the_right_gradient():
    def fn(scan, a, b):
        if scan is sequential_scan:
            return scan(affine, (a, b), 0)[1]
        flat = lambda a0, b0, a1, b1: list(affine((a0, b0), (a1, b1)))
        return associative_scan_op(flat, [a, b], additional_inputs=())[1]

    assert check(fn, (rand(6, 2), rand(6, 2))).scans() == [2, 2]


def bindings():
    module = importlib.import_module("torch._higher_order_ops.associative_scan")
    owners = [module, torch._higher_order_ops, sys.modules[__name__]]
    patched = [getattr(owner, name) for owner, name, _ in flex_attention.patches()]
    return [owner.associative_scan for owner in owners] + patched


def test_enable_is_idempotent_and_reversible():
    before = bindings()
    with enable():
        during = bindings()
        assert all(new is not old for new, old in zip(during, before))
        with enable():
            assert bindings() == during
        assert bindings() == during
    assert bindings() == before
    enable()
    disable()
    disable()
    assert bindings() == before


@pytest.mark.parametrize("mode", ["pointwise", "generic"])
def test_enabled_calls_are_fused_for_every_length(mode):
    def fn(scan, a, b):
        scan = scan if scan is sequential_scan else associative_scan
        return scan(affine, (a, b), dim=1, combine_mode=mode)[1]

    with enable():
        backend = check(fn, *[(rand(2, n), rand(2, n)) for n in (5, 8)], dynamic=True)
    assert backend.scans() == [2, 2]


def test_hugging_face_mamba_trains_on_one_graph():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    torch._dynamo.reset()
    config = transformers.MambaConfig(hidden_size=8, state_size=4, num_hidden_layers=1)
    if not getattr(config, "use_associative_scan", False):
        pytest.skip("this version of transformers does not call associative_scan")
    if torch.compile(lambda x: x + torch.compiler.is_exporting(), backend="eager")(torch.zeros(())):
        pytest.skip("transformers believes this torch to be exporting, and does not call the scan")
    mixer = transformers.MambaModel(config).layers[0].mixer
    compiled = torch.compile(mixer, backend=(backend := Recorder()), fullgraph=True)
    with enable():
        for length in (7, 11):
            x = torch.randn(2, length, 8)
            torch._dynamo.mark_dynamic(x, 1)
            grads = [
                torch.autograd.grad(model(x).square().sum(), list(mixer.parameters()))
                for model in (compiled, mixer)
            ]
            torch.testing.assert_close(*grads)
    assert backend.scans() == [2, 2]


def test_another_backend_keeps_torchs_scan():
    def codes():
        torch._dynamo.reset()
        graphs, fn = [], lambda x: associative_scan(torch.add, x, 0, combine_mode="generic")
        torch.compile(fn, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(5))
        return [[node.target for node in each.graph.nodes][1:] for each in graphs]

    before = codes()
    with enable():
        assert codes() == before
