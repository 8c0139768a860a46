"""Seeded programs around a step function, drawn from three tables of kinds.

To add a kind, add a line of source to a table. In it, `{a}` and `{b}` are values of the step with
shape [B, W] and the program's dtype, and `{new}` is the name of its result. These are in scope:

| Of this step | | Captured | |
|---|---|---|---|
| `x` | [B, W] | `w`, `table` | [W, W], [5, W] |
| `s` | a scalar of the other float dtype | `bias`, `rate` | [W], [] |
| `ids`, `i` | [B] and [], integers below 5 | `mask` | [B], bool |
| `count` | the steps so far, an integer carry | `trips` | [], an integer from 0 to 3 |

Write `table.t()`: torch's `while_loop` takes `table.T` for a second operand, and refuses aliases.
`api` has `scan`, torch's `while_loop` and ours as `while_rows`, or Python loops for the reference.
`PIVOTED` is a [W, W] matrix that needs pivoting, and stays regular if no entry moves by over 1/4.
"""

import random
import textwrap
import types
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torch.utils._pytree as pytree
from loop_support import python_scan

import subgraph_lower


class Kind(NamedTuple):
    source: str
    tolerance: float = 0.0  # if it computes in less precision than the program's dtype
    needs_scan: bool = False  # if torch's `while_loop` cannot trace it


SINGLE, HALF = 1e-4, 2e-2

# Each gives another value of shape [B, W]. Keep it bounded.
STEPS = {
    "gate": Kind("{new} = {a}.sigmoid() * {b}"),
    "cell": Kind("{new} = ({a} @ w + {b}).tanh()"),
    "linear": Kind("{new} = F.linear({a}, w, bias).sin()"),
    "pairs": Kind("{new} = (torch.stack(({a}, {b}.cos()), 1) @ w).tanh().mean(1)"),
    "columns": Kind("{new} = (w @ torch.cat(({a}, x)).T).T.unflatten(0, (2, -1)).sin().mean(0)"),
    "derived weight": Kind("{new} = {a} @ w.softmax(0) * rate"),
    "norm": Kind("{new} = F.layer_norm({a} + {b}.cos() * bias, (W,), bias, eps=0.1)"),
    "softmax": Kind("{new} = ({a} * bias).softmax(-1)"),
    "across the batch": Kind("{new} = {a} - {b}.mean(0)"),
    "scalar": Kind("{new} = ({a} * s).sin()", SINGLE),
    "scalar choice": Kind("{new} = torch.where({a} > 0, {a}, s).softmax(1)", SINGLE),
    "counted": Kind("{new} = torch.where(count % 2 == 0, {a}, {b}) / (count + 1)"),
    "rounded": Kind("{new} = {a} + {b}.detach().bfloat16().to({b}.dtype) / 4"),
    "lookup": Kind("{new} = {a}.cos() * table[ids]"),
    "gather": Kind("{new} = {a}.gather(1, ids[:, None] % W) * {b}.cos()"),
    "scatter": Kind("{new} = {a}.scatter(1, ids[:, None] % W, {b}[:, :1])"),
    "scatter that adds": Kind("{new} = {a}.index_add(0, ids % B, {b}).sin()"),
    "masked write": Kind("{new} = {a}.index_put((mask,), rate)"),
    "point write": Kind("{new} = {a}.clone()\n{new}[:, 1] += {b}[:, 0] * rate"),
    "shift": Kind("{new} = torch.cat(({a}[:, 1:], {b}[:, :1]), 1).roll(1, 0)"),
    "index with no axes": Kind(
        "{new} = {a} * table[i] + {b}[:, i % W, None].cos()", needs_scan=True
    ),
    "write at an index": Kind(
        "{new} = {a}.clone()\n{new}[..., i % W] += {b}[count % B, 0]", needs_scan=True
    ),
    "gradient": Kind("{new} = torch.func.grad(lambda q: (q @ w).sin().sum())({a})"),
    # Dynamo cannot hand the very result of torch's loop, if it is trained, to another subgraph.
    "inner while": Kind(
        "{new} = api.while_loop(lambda k, z: k < i, lambda k, z: (k + 1, (z * bias).cos()), "
        "(count * 0, {a}.clone(memory_format=torch.contiguous_format)))[1].clone()"
    ),
    "dropout": Kind("{new} = F.dropout({a}.contiguous(), 0.25)"),
    "noise": Kind("{new} = {a} + torch.randn(B, W, dtype=x.dtype) * torch.rand(W) * rate", SINGLE),
    "chance": Kind(
        "{new} = {a} * (x * bias).sigmoid().contiguous().bernoulli() + torch.randint(2, (B, 1))"
    ),
    "sample": Kind("{new} = {a}.cos() * table[(x @ table.t()).softmax(1).multinomial(1)[:, 0]]"),
    "branch": Kind(
        "{new} = torch.cond(i > 1, lambda z: (z @ w).tanh(), lambda z: z * rate, "
        "({a}.clone(memory_format=torch.contiguous_format),))"
    ),
    "loop by rows": Kind(
        "{new} = api.while_rows(lambda k, z: k < ids, lambda k, z: (k + 1, (z * bias).cos()), "
        "(ids * 0, {a}))[1]",
        needs_scan=True,
    ),
    "solve": Kind(
        "{new} = torch.linalg.solve(PIVOTED + w.tanh() / 4 * {b}.cos()[:, None], {a}[..., None])\n"
        "{new} = {new}[..., 0].contiguous()"
    ),
    "determinant": Kind(
        "{new} = PIVOTED + {a}.sin()[..., None] * w.tanh() / 4\n"
        "{new} = {new}.slogdet()[1][:, None].cos() + {new}.inverse()[:, 0] * {new}.det()[0].sign()"
    ),
    "cholesky": Kind(
        "{new} = {a}[..., None].sin() * {a}.sin()[:, None]\n"
        "{new} = torch.linalg.cholesky(9 * torch.eye(W) + {new})\n"
        "{new} = torch.cholesky_solve({b}[..., None], {new})[..., 0] + {new}[:, -1].cos()"
    ),
    "complex": Kind(
        "{new} = torch.complex({a}, {b}) * torch.polar(bias.cos() + 2, bias)\n"
        "{new} = ({new}.conj() / (1 + {new}.abs()) @ (w * 1j)).exp().imag.tanh()"
    ),
    "sort": Kind("{new} = ({a} + x).sort(1, True).values + ({b} - x).median(0).values.cos()"),
    "search": Kind(
        "{new} = torch.searchsorted((x * bias).topk(2, largest=False).values, x.contiguous())\n"
        "{new} = {a}.gather(1, {new} % W)"
    ),
    "inner scan": Kind("{new} = api.scan(lambda c, r: ((c * r).cos(), None), {a}, table)[0]"),
}

# Each gives an output of the step, of any shape and dtype.
OUTPUTS = {
    "value": Kind("{new} = {a}"),
    "projection": Kind("{new} = ({a} @ table.t()).log_softmax(1)"),
    "row sums": Kind("{new} = {a}.square().sum(1)"),
    "argmin": Kind("{new} = (x * bias).argmin(keepdim=True)"),
    "rolled scalar": Kind("{new} = x.sum().roll(1)"),
    "floor": Kind("{new} = torch.where(x > 0, x, s)", SINGLE),
    "comparison": Kind("{new} = ({a} @ w) > s"),
    "scalars": Kind("{new} = s * rate + i", SINGLE),
    "a capture": Kind("{new} = bias.exp()"),
}

# Each gives a term that a carry adds up, of any shape, in float32 or float64.
TOTALS = {
    "sum": Kind("{new} = {a}.sum(0) * bias"),
    "outer product": Kind("{new} = {a}.T @ {b}"),
    "wide products": Kind("{new} = (torch.cat(({a}, x)).T @ torch.cat((x, {b}))).double() * 3"),
    "histogram": Kind("{new} = torch.zeros_like(table).index_put((ids,), {a}, accumulate=True)"),
    "widened": Kind("{new} = (ids + 2.0**21).sum().double()"),
    "rounded terms": Kind("{new} = {a}.detach().sum(1).bfloat16().to({a}.dtype)"),
    "half products": Kind(
        "{new} = ({a}.detach().tanh() + (70 if B < 5 else 20)).half()\n"
        "{new} = ({new}.T @ ({new} + 1)).float()",
        HALF,
    ),
    "half factor": Kind(
        "{new} = (ids + 3000.0).sum() * bias.detach().cos().half().float()", SINGLE
    ),
}

_INPUTS = "first, xs, scalars, all_ids, w, table, bias, rate, mask, trips"
_BATCH_AXES = {0: 0, 1: 1, 3: 1, 8: 0}


def python_while(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return carried


def python_while_rows(test, body, carried):
    runs = test(*carried)
    while runs.any():
        masks = [runs.view(-1, *[1] * (x.dim() - 1)) for x in carried]
        carried = list(map(torch.where, masks, body(*carried), carried))
        runs = runs & test(*carried)
    return carried


REFERENCE = types.SimpleNamespace(
    scan=python_scan, while_loop=python_while, while_rows=python_while_rows
)
OURS = types.SimpleNamespace(
    scan=subgraph_lower.scan, while_loop=torch.while_loop, while_rows=subgraph_lower.while_loop
)


class RandomLoop:
    """A `scan` or a `while_loop` with two states and a total. It holds each kind in `including`.

    With a `batch` of 16 or more, a product that sums over the batch is added up row by row.
    """

    def __init__(self, seed, including=(), batch=None):
        self.seed, self.random = seed, random.Random(seed)
        choose = self.random.choice
        self.length, self.batch, self.width = map(choose, ((1, 2, 7, 9), (1, 3, 4, 17), (2, 6)))
        self.batch = batch or self.batch
        self.dtype = choose((torch.float32, torch.float64))
        self.trains, self.is_while = self.random.random() < 0.6, self.random.random() < 0.25
        self.tolerance = 1e-9 if self.dtype == torch.float64 else SINGLE
        self.kinds, self._values, self._including = [], ["x", "h", "g"], including
        count = max(sum(name in STEPS for name in including), choose((2, 4)))
        lines = [self._line(STEPS, f"v{n}", n) for n in range(count)]
        nexts = f"{self._values[-1]}, {choose(self._values)}"
        lines += [self._line(OUTPUTS, "y"), self._line(TOTALS, "term")]
        self.source = self._around("\n".join(lines), nexts)

    def _line(self, table, new, position=0):
        required = [name for name in self._including if name in table][position:]
        name = required[0] if required else self.random.choice(list(table))
        a, b = self.random.choice(self._values[-3:]), self.random.choice(self._values)
        self.kinds.append(name)
        self.is_while &= not table[name].needs_scan
        self.tolerance = max(self.tolerance, table[name].tolerance)
        self._values += [new] * (table is STEPS)
        return table[name].source.format(new=new, a=a, b=b)

    def _around(self, lines, nexts):
        if self.is_while:
            loop = _WHILE
        else:
            used = self.random.choice(("last, ys", "last, ys", "ys, last[3]", "last[0], last[3]"))
            loop = _SCAN.format(reverse=self.random.random() < 0.3, used=used)
        step = textwrap.indent(lines, " " * 8)
        return _PROGRAM.format(inputs=_INPUTS, step=step, nexts=nexts) + loop

    def function(self, api):
        scope = {"torch": torch, "F": F, "api": api, "B": self.batch, "W": self.width}
        scope["PIVOTED"] = 3 * torch.eye(self.width, dtype=self.dtype).roll(1, 0)
        exec(self.source, scope)
        with torch.no_grad():  # One step tells the type of the total.
            scope["api"], scope["ZERO"] = REFERENCE, None
            term = scope["program"](*self.inputs())
        scope["api"], scope["ZERO"] = api, torch.zeros(term.shape, dtype=term.dtype)
        return scope["program"]

    def inputs(self):
        generator = torch.Generator().manual_seed(self.seed)
        n, b, w = self.length, self.batch, self.width
        other = torch.float32 if self.dtype == torch.float64 else torch.float64

        def floats(*shape, dtype=self.dtype):
            values = torch.randn(shape, generator=generator, dtype=dtype) / 2
            return values.requires_grad_(self.trains)

        ids, mask = torch.randint(5, (n, b), generator=generator), torch.arange(b) % 2 == 0
        rows = floats(b, w), floats(n, b, w), floats(n, dtype=other), ids
        captures = floats(w, w), floats(5, w), floats(w), floats()
        return *rows, *captures, mask, torch.tensor(self.seed % 4)

    def outcome(self, function, batch_is_dynamic=False):
        """The results, the gradients, and where the generator is left."""
        inputs = self.inputs()
        for number, axis in _BATCH_AXES.items() if batch_is_dynamic else ():
            torch._dynamo.maybe_mark_dynamic(inputs[number], axis)
        torch.manual_seed(self.seed)
        results = pytree.tree_leaves(function(*inputs))
        generator, grads = torch.Generator().manual_seed(0), ()
        if outputs := [y for y in results if y.requires_grad]:
            seeds = [torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in outputs]
            trained = [x for x in inputs if x.requires_grad]
            grads = torch.autograd.grad(outputs, trained, seeds, materialize_grads=True)
        elif self.trains:
            grads = [torch.zeros_like(x) for x in inputs if x.requires_grad]
        return [*results, *grads, torch.rand(2)]

    def check(self, backend, batch_is_dynamic=False, **options):
        compiled = torch.compile(self.function(OURS), backend=backend, fullgraph=True, **options)
        expected = self.outcome(self.function(REFERENCE))
        found = self.outcome(compiled, batch_is_dynamic)
        for n, (got, want) in enumerate(zip(found, expected, strict=True)):
            rtol = max(self.tolerance, SINGLE * (want.dtype != torch.float64))
            rtol = rtol * want.is_floating_point()
            atol = rtol * max(float(want.detach().double().abs().max()), 1)
            message = lambda text, n=n: f"seed {self.seed}, result {n}: {text}\n{self.source}"
            torch.testing.assert_close(got, want, rtol=rtol, atol=atol, msg=message)


_PROGRAM = """
def program({inputs}):
    def step(h, g, count, x, s, ids):
        i = ids[0]
{step}
        return {nexts}, y, term

    start = first.clone(), first.cos(), torch.zeros((), dtype=torch.int64)
    if ZERO is None:
        return step(*start, xs[0], scalars[0], all_ids[0])[-1]
"""

_SCAN = """
    def scanned(carry, now):
        h, g, y, term = step(*carry[:3], *now)
        return (h, g, carry[2] + 1, carry[3] + term), y

    last, ys = api.scan(scanned, (*start, ZERO), (xs, scalars, all_ids), reverse={reverse})
    return {used}
"""

_WHILE = """
    def body(h, g, count, total):
        now = [each[count[None] % len(xs)][0] for each in (xs, scalars, all_ids)]
        h, g, _, term = step(h, g, count, *now)
        dense = lambda x: x.clone(memory_format=torch.contiguous_format)
        return dense(h), dense(g), count + 1, total + term

    return api.while_loop(lambda h, g, count, total: count < trips, body, (*start, ZERO))
"""
