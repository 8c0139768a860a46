"""Builds random straight-line tensor programs as Python source, valid for their inputs."""

import math
import random

import torch

import subgraph_lower

SMALL = (1, 2, 3, 5, 8, 17, 32)
LARGE = (2, 3, 16, 67, 128, 300, 1031, 5000)
MOST_ELEMENTS = 400_000


def affine(left, right):
    return left[0] * right[0], left[1] * right[0] + right[1]


def namespace():
    scan = subgraph_lower.associative_scan
    return {"torch": torch, "F": torch.nn.functional, "scan": scan, "affine": affine}


class RandomProgram:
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
        mutates = self.random.random() < 0.08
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


def padded(shape):
    return (1,) * (5 - len(shape)) + tuple(shape)
