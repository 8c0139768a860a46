"""A graph that skips AOTAutograd's wrappers must not miss what they do."""

import pytest
import torch

from subgraph_lower import counters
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


def test_library_calls_record_no_gradient(decisions):
    weight = torch.randn(3, 3, requires_grad=True)

    def frozen(x):
        with torch.no_grad():
            return torch.linalg.matrix_exp(weight) @ x

    assert not compiled(frozen)(torch.ones(3)).requires_grad
    assert decisions == [True] and torch.is_grad_enabled()


@pytest.mark.parametrize("trains", [False, True])
def test_the_next_graph_learns_which_sizes_vary(trains):
    first, second = compiled(lambda x: x * 2, dynamic=True), compiled(lambda x: x + 1)
    first(torch.ones(3, requires_grad=trains))
    second(first(torch.ones(4, requires_grad=trains)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert second(first(torch.ones(5, requires_grad=trains))).tolist() == [3] * 5


def layer(x, w, count):
    count.add_(1)
    return x.argmax(-1), (x @ w).view(-1, 2).tanh(), x.size(0), (x * x).flatten()


@pytest.fixture
def warmed():
    """A layer whose first step is past, and its arguments."""
    fast = compiled(layer, dynamic=True)
    args = torch.randn(3, 5, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    fast(*args, torch.zeros(()))[1].sum().backward()
    return fast, torch.randn(6, 5, requires_grad=True), args[1], torch.zeros(())


def test_later_training_steps_go_straight_to_the_kernels(warmed):
    fast, *args = warmed
    results = []
    for run in layer, fast:
        best, y, rows, squares = run(*args)
        grads = torch.autograd.grad(y.t().sum(0).sum() + squares.mul_(2)[3], args[:2])
        results.append((best, y, rows, squares, grads))
    torch.testing.assert_close(*results)
    assert y.grad_fn._forward_cls.forward.__module__.endswith("direct.training")
    assert args[2] == 2 and args[2]._version == 2


def test_later_steps_keep_autograds_rules(warmed):
    fast, x, w, count = warmed
    loss = fast(x, w, count)[1].sum()
    (first,) = torch.autograd.grad(loss, x, retain_graph=True)
    (second,) = torch.autograd.grad(loss, x, create_graph=True)
    assert first.equal(second)
    with pytest.raises(RuntimeError, match="double backward"):
        second.sum().backward()
    with torch.no_grad():
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiled_autograd_traces_a_later_step(warmed):
    fast, x, w, count = warmed
    loss = fast(x, w, count)[1].sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(layer(x, w, count)[1].sum(), x)[0])


@pytest.mark.parametrize("rows", [4, 600])
def test_later_steps_take_a_gradient_of_any_kind(rows):
    fast, x = compiled(lambda x: x.sin()), torch.randn(rows, 300, requires_grad=True)
    given = torch.randn(3, 300, rows).mT
    for grad in given[0], given[1], given[2, :1].expand(rows, -1), torch._neg_view(given[0]):
        torch.testing.assert_close(torch.autograd.grad(fast(x), x, grad)[0], x.cos() * grad)
    (batched,) = torch.autograd.grad(fast(x), x, given, is_grads_batched=True)
    torch.testing.assert_close(batched, x.cos() * given)


def is_direct(y):
    return y.grad_fn._forward_cls.forward.__module__.endswith("direct.training")


@pytest.mark.parametrize("part", ["ViewAndMutationMeta", "InputAliasInfo", "OutputAliasInfo"])
def test_a_field_that_a_later_torch_adds_turns_the_shortcuts_off(part, monkeypatch, decisions):
    record = getattr(torch._functorch._aot_autograd.schemas, part)

    def with_another_field(self, *args, init=record.__init__, **fields):
        init(self, *args, **fields)
        vars(self)["added_later"] = None

    monkeypatch.setattr(record, "__init__", with_another_field)
    fast, x = compiled(lambda x: x.sin()), torch.ones(3, requires_grad=True)
    fast(x.detach())
    assert decisions == [False] and not any(is_direct(fast(x)) for _ in range(2))


@pytest.mark.parametrize("starts_as_a_leaf", [False, True])
def test_an_input_behind_a_stop_gradient_stays_out_of_the_graph(starts_as_a_leaf):
    fast = compiled(lambda target, w: (w - target.detach()).square().sum())
    teacher, student = torch.ones(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    for step in range(3):
        loss = fast(teacher if starts_as_a_leaf and not step else teacher.exp(), student)
        loss.backward()
    assert teacher.grad is None and is_direct(loss)
    torch.testing.assert_close(fast(teacher, student), torch.tensor(3.0))


def test_a_leaf_behind_a_stop_gradient_has_no_hook_called():
    fast = compiled(lambda target, w: (w - target.detach()).square().sum())
    teacher, student = torch.ones(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    teacher.register_hook(calls := lambda _: pytest.fail("eager calls no hook"))
    teacher.register_post_accumulate_grad_hook(calls)
    for _ in range(3):
        fast(teacher, student).backward()
    assert student.grad.tolist() == [-6] * 3


def test_a_view_of_an_input_that_is_otherwise_unused_keeps_its_gradient():
    x, w = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    view, y = compiled(lambda x, w: (x[1:], w * x.detach()))(x * 2, w)
    assert torch.autograd.grad(view.sum() + y.sum(), x)[0].tolist() == [0, 2, 2]


CRITICS = {
    "plain": lambda x, w: (x @ w.T).relu().sum(),
    "with_views": lambda x, w: (x @ w.T).relu().chunk(2)[0],
}


@pytest.mark.parametrize("name", CRITICS)
def test_a_gradient_penalty_is_refused_whatever_it_is_differentiated_for(name):
    fast, leaf = compiled(CRITICS[name]), torch.randn(4, 5, requires_grad=True)
    for depth in (0, 0, 1, 2):
        x, inner = torch.randn(6, 5, requires_grad=True), leaf * 2
        y = fast(x, (leaf, inner, inner.sin())[depth]).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        for wanted in (leaf, inner) if depth else (leaf,):
            with pytest.raises(RuntimeError, match="double backward"):
                torch.autograd.grad(y + slope.square().sum(), wanted, retain_graph=True)


@pytest.mark.parametrize("trained", [0, 1])
def test_two_arguments_are_updated_and_one_is_returned(trained):
    def update(gain, state):
        gain.mul_(0.5)
        return state.sub_(3)

    def outcome(run):
        args = [leaf * 1 if n == trained else torch.ones(3) for n in range(2)]
        assert run(*args) is args[1]
        return args, torch.autograd.grad(args[trained].square().sum(), leaf)

    leaf = torch.randn(3, requires_grad=True)
    torch.testing.assert_close(outcome(compiled(update)), outcome(update))


def test_a_float32_block_under_autocast_has_float32_gradients():
    def block(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    def gradients(run):
        with torch.autocast("cpu"):
            y = run(*args)
        return torch.autograd.grad(y.sin().sum(), args)

    args = torch.randn(4, 9, requires_grad=True), torch.randn(9, 3, requires_grad=True)
    torch.testing.assert_close(gradients(compiled(block)), gradients(block))


@pytest.mark.parametrize("first", ["apart", "overlapping"])
def test_arguments_from_one_numpy_array_are_seen_to_overlap(first):
    pieces = {
        "apart": lambda x: (x[:4], x[4:]),
        "overlapping": lambda x: (x[:4], x[2:6]),
        "columns": lambda x: (x.reshape(2, 4)[:, :2], x.reshape(2, 4)[:, 2:]),
    }
    update = lambda a, b: a.mul_(2) + b
    fast = compiled(update)
    for name in (first, *pieces):
        counters.reset()
        args = lambda name=name: map(torch.from_numpy, pieces[name](torch.arange(8.0).numpy()))
        assert fast(*args()).equal(update(*args()))
        assert bool(counters.snapshot().get("aten_runs")) == (name == "overlapping")
