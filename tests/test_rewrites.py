"""The list of the front end's rewrites: each is verified, saved and described."""

import operator
from pathlib import Path

import pytest
import torch

import subgraph_lower
from subgraph_lower.frontend.rewrites import stages

aten = torch.ops.aten


def halve_dynamos_sines(module, context):
    """It promises the old type, and does not keep that promise."""
    for node in module.graph.find_nodes(op="call_method", target="sin"):
        with module.graph.inserting_after(node):
            half = module.graph.call_method("half", (node,))
        node.replace_all_uses_with(half, lambda user, half=half: user is not half)
        half.meta["example_value"] = node.meta["example_value"]


def halve_atens_sines(module, context):
    for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
        with module.graph.inserting_after(node):
            half = module.graph.call_function(aten._to_copy.default, (node,), {"dtype": torch.half})
        node.replace_all_uses_with(half, lambda user, half=half: user is not half)
        half.meta["val"] = node.meta["val"].half()


@pytest.mark.parametrize(
    ("apply", "kind"), [(halve_dynamos_sines, "dynamo"), (halve_atens_sines, "inference")]
)
def test_the_verifier_refuses_a_rewrite_that_changes_a_dtype(apply, kind, monkeypatch):
    monkeypatch.setattr(stages, "REWRITES", (stages.Rewrite(apply, (kind,)), *stages.REWRITES))
    with pytest.raises(Exception, match=rf"{apply.__name__}' changed .*float32.* to torch.float16"):
        subgraph_lower.lower(lambda x: x.sin() + x, torch.randn(4))


def test_each_rewrite_that_changes_the_graph_is_saved(tmp_path):
    def powers(x, rate):
        for _ in range(16):
            x = (x * rate.sigmoid()).tanh()
        return x

    subgraph_lower.lower(powers, torch.randn(4), torch.randn(4)).save(tmp_path)
    saved = {path.stem[3:]: path.read_text() for path in sorted((tmp_path / "fx").iterdir())}
    assert "simplify_loops" in saved and "mark_weights" not in saved
    assert [text.count("tanh(") for text in (saved["dynamo_graph"], saved["roll_loops"])] == [16, 1]


def test_the_architecture_page_names_every_rewrite_and_pass():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
    names = [each.apply.__name__ for each in stages.REWRITES]
    names += subgraph_lower.lower(operator.neg, torch.ones(1)).stages[1:]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_a_training_graph_calls_tensors_what_the_user_did():
    def layer(tokens, scale):
        return (tokens * scale).tanh()

    graph = subgraph_lower.lower(layer, torch.randn(8, 4), torch.randn(4, requires_grad=True))
    for each in graph, graph.backward:
        text = each.ir() + each.kernels[0].source
        assert "tokens" in text and "primals" not in text and "tangents" not in text
