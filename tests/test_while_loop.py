"""`while_loop`, rows that finish at different times, and branches within a step."""

import collections
import logging
import signal

import pytest
import torch

import subgraph_lower
from subgraph_lower import scan, while_loop


def compiled(fn, target="cpp", **settings):
    options = {"strict": True, "target": target}
    return torch.compile(fn, backend="subgraph_lower", fullgraph=True, options=options, **settings)


def stops_by_rows(fn, *args):
    """Whether slices of the rows run the loop, each until its own have finished."""
    (nest,) = [
        nest
        for step in subgraph_lower.lower(fn, *args)._compiled.stages["slice"].steps
        for nest in [step] * getattr(step, "is_sequential", False)
    ]
    return bool(nest.levels) and any(level.is_by_rows for level in nest.all_levels)


def collatz(start):
    step = lambda n, count: (torch.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1)
    return while_loop(lambda n, count: n != 1, step, (start, torch.zeros_like(start)))[1]


def collatz_in_python(n):
    return 0 if n == 1 else 1 + collatz_in_python(3 * n + 1 if n % 2 else n // 2)


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_each_row_runs_as_it_would_alone(target):
    if target == "triton":
        pytest.importorskip("triton")
    run = compiled(collatz, target, dynamic=True)
    for count in (37, 200) if target == "cpp" else (18,):
        start = torch.arange(1, count + 1)
        expected = list(map(collatz_in_python, start.tolist()))
        assert run(start).tolist() == collatz(start).tolist() == expected


def halving(update, read=slice(2)):
    def fn(x):
        def body(x, trips, count):
            runs = x > 1
            return update(runs, x), trips + runs, count + 1

        first = x, torch.zeros_like(x, dtype=torch.int64), torch.tensor(0)
        test = lambda x, trips, count: (x > 1).any() & (count < 9)
        return torch.while_loop(test, body, first)[read]

    return fn


HALVINGS = {
    "frozen": (halving(lambda runs, x: torch.where(runs, x / 2, x)), True),
    "negated": (halving(lambda runs, x: torch.where(~runs, x, x / 2)), True),
    "the count is read": (halving(lambda runs, x: torch.where(runs, x / 2, x), slice(3)), False),
    "not frozen": (halving(lambda runs, x: x / 2), False),
    "another mask": (halving(lambda runs, x: torch.where(x > 0.5, x / 2, x)), False),
    "mixed rows": (halving(lambda runs, x: torch.where(runs, x / 2 - x.mean() / 99, x)), False),
}


@pytest.mark.parametrize("kind", HALVINGS)
def test_torchs_loop_stops_by_rows_only_where_that_changes_nothing(kind):
    (fn, is_proved), x = HALVINGS[kind], torch.linspace(0, 1, 3001) ** 9 * 2000
    assert stops_by_rows(fn, x) == is_proved
    torch.testing.assert_close(compiled(fn)(x), fn(x))


def test_finished_rows_spoil_neither_indices_nor_gradients():
    def fn(table, lengths):
        def step(state):
            left = lengths - state["at"]
            term = table.gather(1, state["at"][:, None]) * left[:, None].double().rsqrt()
            return {"at": state["at"] + 1, "sum": (state["sum"] + term).sin()}

        first = {"at": torch.zeros_like(lengths), "sum": table[:, :2]}
        return while_loop(lambda state: state["at"] < lengths, step, first)["sum"]

    def by_hand(table, lengths):
        rows = []
        for row, length in zip(table, lengths.tolist()):
            rows.append(row[:2])
            for at in range(length):
                rows[-1] = (rows[-1] + row[at] / (length - at) ** 0.5).sin()
        return torch.stack(rows)

    table = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    results = [run(table, torch.tensor([5, 1, 3])) for run in (by_hand, fn, compiled(fn))]
    outcomes = [(y, *torch.autograd.grad(y.square().sum(), table)) for y in results]
    torch.testing.assert_close(outcomes[1:], outcomes[:1] * 2)


@pytest.mark.parametrize("backend", ["subgraph_lower", "eager", "aot_eager"])
def test_a_pytree_with_aliases_and_one_condition(backend):
    State = collections.namedtuple("State", "a b nothing")

    def fn(x, scale):
        row = x[0]
        step = lambda s: State(s.b, s.a * scale + row + x, None)
        return while_loop(lambda s: s.a.sum() < 100, step, State(x, x, None))

    x = torch.rand(3, 4)
    torch.testing.assert_close(
        torch.compile(fn, backend=backend, fullgraph=True)(x, 1.5), fn(x, 1.5)
    )


def test_export():
    class Collatz(torch.nn.Module):
        forward = staticmethod(collatz)

    program = torch.export.export(Collatz(), (torch.arange(1, 5),))
    assert program.module()(torch.arange(5, 9)).tolist() == [5, 8, 16, 3]


@pytest.mark.parametrize(
    ("cond", "step", "message"),
    [
        (lambda x: x.sum(), lambda x: x, "cond must return a bool tensor, not torch.float32"),
        (lambda x: x[0] > 0, lambda x: x, r"shape \[3\], but init has shape \[2, 3\]"),
        (lambda x: x.sum() > 0, lambda x: x.double(), "while_loop: init has dtype"),
        (lambda x: x.sum() > 0, lambda x: x.sub_(1), "must not change its arguments"),
        (None, lambda x: x, "cond must be callable"),
    ],
)
def test_mistakes_are_named(cond, step, message):
    with pytest.raises(ValueError, match=message):
        while_loop(cond, step, torch.ones(2, 3))


def branching(x, w, table, ids):
    def step(h, now):
        look_up = lambda h: h + table[now[1][None]]  # The index is bad where this is not taken.
        h = torch.cond(now[1] < len(table), look_up, lambda h: (h @ w).tanh(), (h + now[0],))
        h = while_loop(lambda z: z.abs().amax(1) > 1, lambda z: z / 2, h)
        return h, h.sum(1)

    return scan(step, x.new_zeros(x.shape[1:]), (x, ids))


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_a_step_holds_a_branch_and_a_loop(target):
    if target == "triton":
        pytest.importorskip("triton")
    args = torch.randn(9, 37, 4), torch.randn(4, 4), torch.randn(3, 4), torch.randint(6, (9,))
    torch.testing.assert_close(compiled(branching, target)(*args), branching(*args))


def test_an_empty_batch_leaves_the_other_results():
    def fn(x, ts):
        step = lambda c, t: (((c[0] * t).sin(), c[1] + t), c[1] * 2)
        return scan(step, (x[x[:, 0] > 0], torch.ones(())), ts)

    args = -torch.rand(40, 64), torch.rand(500)
    torch.testing.assert_close(compiled(fn)(*args), fn(*args))


class Alarm(Exception):
    pass


ENDLESS = {
    "a long scan": lambda x, n: scan(lambda h, _: (h.sin(), None), x, length=n.size(0))[0],
    # The last thread's rows never finish, while the one that hears signals has.
    "one row": lambda x, n: while_loop(lambda x: x > n.size(0) ** -1, lambda x: x.sqrt(), x),
    "within a step": lambda x, n: scan(
        lambda h, _: (while_loop(lambda z: z.sum() > n.size(0) ** -1, torch.sqrt, h), None),
        x,
        length=3,
    ),
}


@pytest.mark.parametrize("kind", ENDLESS)
def test_signal_handlers_run_and_may_end_a_loop(kind):
    run, x, heard = compiled(ENDLESS[kind], dynamic=True), torch.zeros(4000), []
    run(x, torch.empty(5, 0))
    x[-1] = 1

    def handler(*_):
        heard.append(None)
        if len(heard) == 2:
            raise Alarm

    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
        with pytest.raises(Alarm):
            run(x, torch.empty(10**9, 0))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert not run(x.zero_(), torch.empty(5, 0))[0].any()


def warnings_of(caplog, fn, *args):
    run = torch.compile(fn, backend="subgraph_lower")
    with caplog.at_level(logging.WARNING, "subgraph_lower"):
        for _ in range(2):
            torch.testing.assert_close(result := run(*args), fn(*args))
            result.sum().backward()
    return [x.getMessage() for x in caplog.records if x.name == "subgraph_lower"]


def test_a_step_that_needs_the_library_warns_once(caplog):
    def step(h, now):
        return torch.fft.irfft(torch.fft.rfft(h + now) / 2), None

    fn = lambda x: scan(step, x[0], x)[0]
    (message,) = warnings_of(caplog, fn, torch.randn(5, 64, requires_grad=True))
    assert "runs in Python" in message and "_fft_r2c" in message and "torch.fft.irfft" in message


def test_a_scan_that_is_lost_to_a_graph_break_warns_once(caplog):
    def step(h, now):
        return h + now if now.sum() > 0 else h, None

    fn = lambda x: scan(step, x[0], x)[0]
    (message,) = warnings_of(caplog, fn, torch.randn(5, 8, requires_grad=True))
    assert message.startswith("test_while_loop.py:") and "if now.sum() > 0" in message
