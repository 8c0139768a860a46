"""With `freezing`, work on weights alone is done once, and again whenever a weight changes."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subgraph_lower
from subgraph_lower.runtime import frozen, memory


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.randn(6, 6)), nn.BatchNorm1d(6)
        self.eval()

    def forward(self, x):
        return self.norm(x @ F.normalize(self.weight, dim=0)).relu()


@pytest.fixture(autouse=True)
def preparations(monkeypatch):
    """The first result of each run of a preparing program, held weakly."""
    runs, call = [], frozen.Prepared.__call__

    def counting(self, prepare, weights):
        def counted(args):
            results = prepare(args)
            runs.append(weakref.ref(results[0]))
            return results

        return call(self, counted, weights)

    monkeypatch.setattr(frozen.Prepared, "__call__", counting)
    with torch.no_grad():
        yield runs


def compiled(function, **more):
    return torch.compile(function, backend="subgraph_lower", options={"freezing": True}, **more)


def kept_by(function, *args):
    program = subgraph_lower.lower(function, *args, freezing=True)._runner.compiled.program
    return [buffer for step in program.steps if getattr(step, "once", 0) for buffer in step.writes]


def recalibrate(model):
    model.norm.train()(torch.randn(9, 6) * 3)
    model.eval()


CHANGES = {
    "in_place": lambda model: model.weight.add_(1),
    "through_a_view": lambda model: model.weight[0].zero_(),
    "replaced": lambda model: setattr(model, "weight", nn.Parameter(torch.randn(6, 6))),
    "data_replaced": lambda model: setattr(model.weight, "data", torch.randn(6, 6)),
    "loaded": lambda model: model.load_state_dict(Normalised().state_dict()),
    "running_statistics": recalibrate,
    "through_data": lambda model: model.weight.data.sub_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_are_prepared_once_and_again_after_a_change(change, preparations):
    model = Normalised()
    fast = compiled(model)
    for count in (1, 2):
        for x in torch.randn(2, 5, 6):
            torch.testing.assert_close(fast(x), model(x))
        assert len(preparations) == count
        CHANGES[change](model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("shape", [(), (3,), (17, 33), (64, 512), (8, 16, 3, 3)])
def test_a_change_to_most_rows_or_most_columns_is_seen(shape, dtype):
    wide = torch.zeros(*shape, 2, dtype=dtype)
    for weight in (wide[..., 0], wide[..., 0].contiguous()):
        prepared, copy = frozen.Prepared(), lambda weights: [weights[0].clone()]
        halves = [weight.data]
        for axis, size in enumerate(shape):
            halves += [
                weight.data.narrow(axis, start, size - size // 2) for start in (0, size // 2)
            ]
        for part in halves:
            before = prepared(copy, [weight])
            wide.data[..., 1] += 1  # which lies in its gaps
            assert prepared(copy, [weight]) is before
            part += 1
            assert prepared(copy, [weight])[0].equal(weight)


def test_the_pool_does_not_hand_out_a_frozen_weights_address_unseen():
    prepared, weight = frozen.Prepared(), nn.Parameter(torch.empty(0))
    for number in range(4):
        weight.data = torch.empty(0)
        weight.data = memory.empty_large((2**18,), (1,), torch.float32, 2**20).zero_()
        weight.data[1] = number
        assert prepared(lambda weights: [weights[0].sum()], [weight])[0] == number


def test_one_graph_keeps_each_modules_results_until_the_module_goes(preparations):
    models, fast = [Normalised(), Normalised()], compiled(lambda m, x: m(x), dynamic=True)
    for rows, number in enumerate((0, 1, 0, 1), 2):
        x = torch.randn(rows, 6)
        torch.testing.assert_close(fast(models[number], x), models[number](x))
    assert len(preparations) == 2
    models.pop()
    gc.collect()
    assert [each() is not None for each in preparations] == [True, False]


def test_a_weight_whose_storage_moves_leaves_no_results_behind(preparations):
    prepared, weight, obstacles = frozen.Prepared(), torch.ones(1000), []
    for value in range(3):
        weight.untyped_storage().resize_(0)
        obstacles.append(torch.empty(1000))
        weight.untyped_storage().resize_(4000)
        assert prepared(lambda weights: [weights[0] * 2], [weight.fill_(value)])[0][0] == 2 * value
    assert [run() is not None for run in preparations] == [False, False, True]


def test_a_weight_with_no_version_counter_is_read_afresh():
    with torch.inference_mode():
        fast, x = compiled(lambda m, x: m(x)), torch.randn(5, 6)
        with torch.inference_mode(False):
            ordinary = Normalised()
        for model in (ordinary, Normalised()):
            for _ in range(2):
                torch.testing.assert_close(fast(model, x), model(x))
                model.weight.add_(1)


def test_results_random_numbers_and_updated_buffers_are_never_kept(preparations):
    model = Normalised()

    def step(x):
        model.norm.running_mean.add_(1)
        return model.weight.exp(), x * F.dropout(model.weight).sum() + model.norm.running_mean.exp()

    fast, x = compiled(step), torch.randn(5, 6)
    first, second = fast(x), fast(x)
    first[0].zero_()
    torch.testing.assert_close(second[0], model.weight.exp())
    assert not preparations and not torch.equal(first[1], second[1])


def test_quantized_weights_are_not_kept_unpacked():
    layer = nn.Module()
    layer.register_buffer("packed", torch.randint(256, (64, 32), dtype=torch.uint8))
    layer.register_buffer("scale", torch.rand(64, 1))

    def forward(x):
        nibbles = torch.cat([layer.packed & 15, layer.packed >> 4], 1)
        return x @ (nibbles * layer.scale.exp()).T

    kept = kept_by(forward, torch.randn(300, 64))
    assert 0 < sum(each.span * each.dtype.itemsize for each in kept) <= 1.25 * (64 * 32 + 64 * 4)


def test_training_graphs_freeze_nothing(preparations):
    model, x = Normalised(), torch.randn(5, 6)
    with torch.enable_grad():
        (got,) = torch.autograd.grad(compiled(model)(x).sum(), model.weight)
        torch.testing.assert_close(got, torch.autograd.grad(model(x).sum(), model.weight)[0])
    assert not preparations
