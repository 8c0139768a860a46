"""Builds random straight-line tensor programs as Python source, valid for their inputs."""

import math
import random

import torch

import subgraph_lower

SMALL = (1, 2, 3, 5, 8, 17, 32)
LARGE = (2, 3, 16, 67, 128, 300, 1031, 5000)
# Beside the numbers at which passes change their minds: lanes, tiles, long sums and threads.
EDGES = (1, 2, 3, 7, 9, 13, 15, 17, 31, 33, 63, 65, 255, 257, 1023, 1025, 2047, 2049)
MOST_ELEMENTS = 400_000


def affine(left, right):
    return left[0] * right[0], left[1] * right[0] + right[1]


def namespace():
    scan = subgraph_lower.associative_scan
    return {"torch": torch, "F": torch.nn.functional, "scan": scan, "affine": affine}


class RandomProgram:
    mutation_rate = 0.08

    def __init__(self, seed, sizes=SMALL, length=8, dtype=torch.float64):
        self.random, self.dtype = random.Random(seed), dtype
        self.generator = torch.Generator().manual_seed(seed)
        shape = self.shape(sizes)
        self.layouts = [self.layout(shape) for _ in range(self.random.randint(1, 3))]
        self.values = [
            torch.randn([n * step for n in stored], generator=self.generator, dtype=dtype)
            for stored, step, _ in self.layouts
        ]
        self.env = {f"x{n}": x for n, x in enumerate(self.inputs())}
        self.params, self.lines = list(self.env), []
        while len(self.lines) < length:
            self.try_a_line()
        made = [name for name in self.env if name not in self.params] or self.params
        results = sorted({made[-1], *self.random.sample(made, min(len(made), 2))})
        body = [*self.lines, f"return {', '.join(results)},"]
        self.source = f"def program({', '.join(self.params)}):\n    " + "\n    ".join(body)

    def function(self):
        scope = namespace()
        exec(self.source, scope)
        return scope["program"]

    def inputs(self):
        """Fresh tensors each time, since the program may change them."""
        return [
            value.clone()[(..., slice(None, None, step))][tuple(map(slice, stored))].permute(order)
            for value, (stored, step, order) in zip(self.values, self.layouts)
        ]

    def shape(self, sizes):
        while True:
            shape = self.random.choices(sizes, k=self.random.randint(1, 4))
            if max(sizes) <= math.prod(shape) <= MOST_ELEMENTS // 4:
                return shape

    def layout(self, shape):
        order = list(range(len(shape)))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        shape = [1 if self.random.random() < 0.15 else size for size in shape]
        stored = [shape[order.index(dim)] for dim in range(len(shape))]
        return stored, 2 if self.random.random() < 0.1 else 1, order

    def pick(self):
        names = list(self.env)
        return self.random.choice(names[-2:] if self.random.random() < 0.6 else names)

    def try_a_line(self):
        a, b = self.pick(), self.pick()
        mutates = self.random.random() < self.mutation_rate
        name = f"t{len(self.lines)}"
        target = self.random.choice(self.params)
        line = self.mutation(target, a) if mutates else f"{name} = {self.expression(a, b)}"
        shapes = self.env[a].shape, self.env[b].shape
        if math.prod(max(pair) for pair in zip(*map(padded, shapes))) > MOST_ELEMENTS:
            return
        scope = namespace() | self.env
        try:
            exec(line, scope)
        except (RuntimeError, IndexError, ValueError):
            return
        if not mutates:
            value = scope[name]
            if value.dim() > 5 or not 0 < value.numel() <= MOST_ELEMENTS or value.abs().max() > 1e4:
                return
            self.env[name] = value
        self.lines.append(line)

    def mutation(self, target, a):
        part = self.random.choice(["", "", "[1:]", "[..., :2]", "[::2]", "[0]"])
        source = self.random.choice([f"{a}{part} * 0.5", f"{target}{part}.flip(-1)", f"{a}.mean()"])
        return f"{target}{part}.{self.random.choice(['add_', 'copy_'])}({source})"

    def expression(self, a, b):
        x, choose = self.env[a], self.random.choice
        rank = max(x.dim(), 1)
        dim, other = self.random.randrange(rank), self.random.randrange(rank)
        size = x.size(dim) if x.dim() else 1
        cut, before = self.random.randint(0, size), ":, " * dim
        dims, keep = sorted({dim, other}), self.random.random() < 0.7
        factor = choose([n for n in (1, 2, 3, 4, 16) if size % n == 0])
        positions = f"(torch.arange({choose([1, 3, size])}) * 7 + 3) % {size}"
        kinds = [
            [f"{a}.{f}()" for f in ("tanh", "sin", "sigmoid", "neg", "abs", "clone", "contiguous")],
            [f"{a} {sign} {b}" for sign in "+-*"] + [f"torch.maximum({a}, {b})"],
            [f"{a} {sign} {b}" for sign in "+-*"] + [f"{a} / ({b}.abs() + 1)"],
            [f"{a}.{f}({dims}, keepdim={keep})" for f in ("sum", "mean", "amax", "logsumexp")],
            [f"{a} - {a}.mean({dims}, keepdim=True)", f"{a}.softmax({dim})", f"{a}.sum()"],
            [f"{a}.var({dims}, keepdim=True, correction=0)", f"{a}.min({dim}).values"],
            [f"{a}.transpose({dim}, {other})", f"{a}.flip({dims})", f"{a}.roll({cut}, {dim})"],
            [f"{a}[{before}{part}]" for part in (f"{cut}:", f":{cut}", "::2", "-1", positions)],
            [f"{a}.unflatten({dim}, ({factor}, -1))", f"{a}.flatten({dims[0]}, {dims[-1]})"],
            [f"torch.cat([{a}, {b}], {dim})", f"torch.stack([{a}, {b}.cos()], {dim})"],
            [f"F.pad({a}, ({cut % 3}, {choose([0, 1, 9])}), value=0.5)", f"{a}.tril({cut % 3})"],
            [
                f"{a}.cumsum({dim}) / {size}",
                f"{a}.cummax({dim}).values",
                f"scan(affine, ({a}.sigmoid(), {b}), {dim}, reverse={not keep})[1]",
            ],
        ]
        return choose(choose(kinds))


class ImageProgram(RandomProgram):
    """Reads the neighbours of each pixel, in images of few channels that lie side by side."""

    def shape(self, sizes):
        choose = self.random.choice
        return [choose([1, 3]), choose([2, 3, 4, 7, 15, 16]), choose([5, 31]), choose([23, 24, 65])]

    def layout(self, shape):
        batch, channels, height, width = shape
        return [batch, height, width, channels], 1, [0, 3, 1, 2]

    def expression(self, a, b):
        choose, (height, width) = self.random.choice, self.env[a].shape[2:]
        left, right, top, bottom = self.random.choices([0, 1, 2, 4], k=4)
        mode = choose(["constant", "reflect", "replicate", "circular"])
        y, x = self.random.randint(0, top + bottom), self.random.randint(0, left + right)
        border = f"F.pad({a}, {left, right, top, bottom}, {mode!r})"
        shifted = f"{border}[..., {y}:{y + height}, {x}:{x + width}]"
        return choose(
            [f"{b} - {shifted}", f"{shifted}.sin()", f"{b} * {a}.roll({left - right}, 3)"]
        )


class IndexingProgram(RandomProgram):
    """Also has indices that are formulas and collide, views with gaps, and chains of writes."""

    mutation_rate = 0.3

    def __init__(self, seed, sizes=SMALL, length=8, trains=False):
        self.trains = trains
        super().__init__(seed, sizes, length)

    def inputs(self):
        """Each has a gap after its rows, or none, so its strides may not divide each other."""
        found = []
        for number, (x, (_, _, order)) in enumerate(zip(super().inputs(), self.layouts)):
            stored = x.permute([order.index(dim) for dim in range(x.dim())])
            width = stored.size(-1)
            wider = torch.nn.functional.pad(stored, (0, (width + number) % 3))
            found.append(wider[..., :width].permute(order))
        return [x.detach().requires_grad_() for x in found] if self.trains else found

    def try_a_line(self):
        if self.trains and not self.lines:  # autograd lets nobody write into a leaf
            self.lines.append("own = x0 * 1")
            self.env["own"] = self.env["x0"] * 1
        with torch.no_grad():
            super().try_a_line()

    def index(self, count, size):
        """`count` positions below `size`, by a formula that may name one of them many times."""
        at, step = f"torch.arange({count})", self.random.choice([2, 3, 17])
        formulas = [
            f"({at} // {step})",
            f"({at} * {step} + 1)",
            f"({at} - {step}).clamp(0, {step})",
            f"({count - 1} - {at})",
            f"({at} - {count // 2}).abs()",
            f"({at} * {at})",
        ]
        return f"{self.random.choice(formulas)}{self.random.choice([f' % {size}', ''])}"

    def view(self, name):
        """A view of a view of ..., as source."""
        for _ in range(self.random.randint(1, 3)):
            x, choose = eval(name, dict(self.env)), self.random.choice
            if x.dim() == 0:
                break
            dim = self.random.randrange(x.dim())
            size, before = x.size(dim), ":, " * dim
            cut, group = self.random.randrange(size), choose([n for n in (1, 2, 3) if n <= size])
            whole = size - size % group
            name += choose(
                [
                    f"[{before}{cut}]",
                    f"[{before}{cut}:{cut + choose([1, 2, size])}]",
                    f"[{before}{cut % 3}::{choose([2, 3])}]",
                    f"[{before}:{whole}].unflatten({dim}, (-1, {group}))[{before}:, ::2]",
                    f".transpose({dim}, -1)",
                ]
            )
        return name

    def mutation(self, target, a):
        target, choose = "own" if self.trains else target, self.random.choice
        view = self.view(target)
        x = eval(view, dict(self.env))
        if x.dim() == 0:
            return f"{view}.copy_({a}.mean())"
        # Autograd refuses to differentiate what reads a tensor that is later written.
        like = f"({view} * 0.5)" if self.trains else f"{view}.sin()"
        dim = self.random.randrange(x.dim())
        index, few = self.index(x.size(dim), x.size(dim)), self.index(2, x.size(dim))
        return choose(
            [
                f"{view}.copy_({like})",
                f"{view}.copy_({like}.flip({dim}) + {a}.mean())",
                f"{view}.add_({a}.mean())",
                f"{view}.index_add_({dim}, {index}, {like} / {x.size(dim)})",
                f"{view}.index_fill_({dim}, {few}, 0.25)",
            ]
        )

    def expression(self, a, b):
        if a == "own" or b == "own":
            return "own * 1"  # which later writes leave alone
        x, choose = self.env[a], self.random.choice
        if x.dim() == 0 or self.random.random() < 0.5:
            return super().expression(a, b)
        dim = self.random.randrange(x.dim())
        size, before = x.size(dim), ":, " * dim
        index, short = self.index(size, size), min(size, 9)
        at = f"torch.arange({short})"
        front, back = f"{a}.movedim({dim}, 0)", f"{a}.movedim({dim}, -1)"
        return choose(
            [
                f"{a}[{before}{index}]",
                f"{a}[{before}({at}[:, None] - {at}).clamp(-2, 2) % {size}]",
                f"{a}[{before}{at}[:, None] // 2 + {at} // 2]",
                f"{a}.index_add({dim}, {index}, {a}.cos() / {size})",
                f"{front}.index_put(({index},), {front} / {size}, accumulate=True)",
                f"{back}.scatter_add(-1, ({index}).expand({back}.shape), {back} / {size})",
                f"{self.view(a)}.sin()",
            ]
        )


class AlgebraProgram(RandomProgram):
    """Also has complex numbers, small linear algebra, sorts and searches."""

    def expression(self, a, b):
        x, choose = self.env[a], self.random.choice
        if x.dim() == 0 or self.random.random() < 0.3:
            return super().expression(a, b)
        dim, side = self.random.randrange(x.dim()), min(*x.shape[-2:], choose([2, 3, 5]))
        z, view = (
            f"torch.complex({a}, {b})",
            choose(["", ".conj()", f".transpose({dim}, -1)", "[:1]"]),
        )
        turned = choose([f"({z}{view} * {z}{view}.exp())", f"({z}{view} / ({z}{view}.abs() + 2j))"])
        matrix = f"({a}[..., :{side}, :{side}].tanh() + 7 * torch.eye({side}).roll(1, 0))"
        root, given = f"torch.linalg.cholesky({matrix} @ {matrix}.mT)", f"{a}[..., :{side}, :]"
        row = f"{a}.movedim({dim}, -1)[..., :40]"
        kinds = [
            [f"{turned}.{part}" for part in ("real", "imag", "abs()", f"sum({dim}).imag")],
            [f"torch.view_as_real({turned}.resolve_conj())", f"{turned}.flatten()[::2].real"],
            [f"torch.linalg.solve({matrix}, {given})", f"torch.cholesky_solve({given}, {root})"],
            [f"{matrix}.inverse()", f"{matrix}.slogdet()[1]", f"({matrix} / 7).det()", root],
            [f"{row}.sort(stable=True, descending={side == 3}).values", f"{row}.median(-1).values"],
            [f"torch.searchsorted({row}.contiguous(), {row}.flip(-1).contiguous()).double()"],
        ]
        return choose(choose(kinds))


def padded(shape):
    return (1,) * (5 - len(shape)) + tuple(shape)
