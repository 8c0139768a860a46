"""A graph that skips AOTAutograd's wrappers must not miss what they do."""

import pytest
import torch

from subgraph_lower.frontend import compilation as dynamo_backend


@pytest.fixture
def decisions(monkeypatch):
    made, decide = [], dynamo_backend.needs_no_wrappers
    record = lambda *args: made.append(decide(*args)) or made[-1]
    monkeypatch.setattr(dynamo_backend, "needs_no_wrappers", record)
    return made


def compiled(function, **options):
    return torch.compile(function, backend="subgraph_lower", fullgraph=True, **options)


def test_a_pure_graph_is_called_directly(decisions):
    model, x = torch.nn.LayerNorm(5), torch.randn(3, 5)
    with torch.no_grad():
        result = compiled(lambda x: (model(x), x.sum()))(x)
        torch.testing.assert_close(result, (model(x), x.sum()))
    assert decisions == [True] and not result[0].requires_grad


def test_a_mutation_still_bumps_the_version(decisions):
    x = torch.zeros(4)
    compiled(lambda x: x.add_(1).sum())(x)
    assert decisions == [True] and x._version == 1 and x.tolist() == [1] * 4


def test_an_update_of_a_saved_weight_is_noticed_by_autograd(decisions):
    weight = torch.ones(4, requires_grad=True)
    loss = weight.square().sum()
    with torch.no_grad():
        compiled(lambda w: w.mul_(2).sum())(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert decisions == [True]


def test_a_view_of_a_changed_input_is_still_one(decisions):
    x = torch.zeros(4)
    assert compiled(lambda x: x.add_(1).view(4))(x)._base is x and decisions == [False]


def test_overlapping_inputs_are_still_merged(decisions):
    x = torch.zeros(4)
    assert compiled(lambda a, b: a.add_(1).sum() + b.sum())(x[:3], x[1:]) == 5
    assert decisions == [False] and x.tolist() == [1, 1, 1, 0]


def test_a_view_still_knows_its_base(decisions):
    x = torch.zeros(4)
    assert compiled(lambda x: x[1:])(x)._base is x and decisions == [False]


def test_a_change_of_mode_still_lasts(decisions):
    def switch_off(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        compiled(switch_off)(torch.zeros(4))
        assert not torch.is_grad_enabled() and decisions == [False]
