"""Draws the source of a function with a Python loop, some trip of which may be irregular."""

import linecache
import random

import torch

HEADS = [  # Each binds `t` and `now`.
    "for t in range(n):\n        now = x[t]",
    "for t in range(1, n - 1):\n        now = x[t + 1] - x[t - 1]",
    "for t in reversed(range(n)):\n        now = x[t]",
    "for t in range(n - 1, 0, -2):\n        now = x.transpose(0, 1)[:, t]",
    "for t, now in enumerate(x):",
    "for t, (now, other) in enumerate(zip(x, x.flip(0).unbind()), 1):\n        now = now * other",
    "for t in range(n):\n        now = x[-1 - t]",
    "for t in range(n):\n        now = x[(5 * t) % n]",
    "for t, now in enumerate(x.split(1)):\n        now = now[0]",
    "for t in range(n - 2):\n        now = x[t : t + 2].sum(0)",
]
STARTS = ["x[0]", "x[1] * 2", "x.new_zeros(3, 5)", "torch.ones(3, 5)", "x[0].T.contiguous().T"]
UPDATES = [
    "h = (h @ w + now).tanh()",
    "h, c = (c + now).sin(), 0.5 * h + 0.25 * c",
    "h, c = c, h + 0.1 * now",
    "c = torch.where(now > 0, 0.5 * c, h)",
    "h = h * 0.9**t + now / (t + 1)",
    "h = h * 0.5 + (now.long() * t).float().sin() + (now < t * 0.1)",
    "h = (h.half() * (0.01 * t)).float() + now",
    "h = h * 0.5 + h.sum() * (t / 500) + torch.full((5,), t) / 40",
    "c = c * 0.5\n        c += now",
    "total += (h * now).mean()",
    "box['state'] = (box['state'][1], box['state'][0] * 0.5 + h)",
    "rate *= 0.9\n        h = h * rate + now",
    "count += 2\n        c = c * 0.5 + now / count",
    "h = h + 0.25 * kept[-1].cos()",
    "h = 0.5 * h + 0.1 * torch.randn(3, 5)",
    "c = now",
    "h = torch.cat((h, now), 1).chunk(2, 1)[1] + 0.5 * h",
    "for k in range(3):\n            h = (h @ w).sin() + now[k]",
    "with torch.no_grad():\n            scale = 1 + h.abs().mean()\n        h = h / scale",
    "y[t] = h",
    "y[t, 1:] += c[:2]",
    "h = 0.5 * h + y[t - 1].clone()",
]
KEEPS = [
    "kept.append(h)",
    "kept.append(h + c)",
    "kept.insert(0, c * 2)",
    "kept.append(now)",
    "pass",
]
IRREGULARITIES = [
    "h = h.detach()",
    "h = h * 1.5",
    "h, c = c, h",
    "now = x[0]",
    "h = h + w[0]",
    "h = h.double().float()",
    "kept.append(c)",
    "y[0] = c",
    "total = total * 2",
    "saved = h",
    "continue",
    "break",
]
WHENS = ["t == {k}", "t == 0", "t == n - 1", "t > {k}", "t % 2", "t % 7 == 3"]
RESULTS = [
    "h",
    "c",
    "total",
    "y",
    "saved",
    "box['state']",
    "torch.stack(kept)",
    "torch.stack(kept[1:] or kept, -1)",
    "torch.cat(kept[::-1], 1)",
    "kept[-1]",
    "kept[len(kept) // 2] * 2",
    "kept[-3:]",
    "sum(kept)",
    "h * rate + count",
]


def source_of(seed):
    draw = random.Random(seed)
    body = [*draw.sample(UPDATES, draw.randint(1, 4)), draw.choice(KEEPS)]
    if draw.random() < 0.7:
        when = draw.choice(WHENS).format(k=draw.randint(1, 20))
        odd = f"if {when}:\n            {draw.choice(IRREGULARITIES)}"
        body.insert(draw.randint(0, len(body)), odd)
    lines = [
        "def loop(x, w):",
        f"    n, h, c = len(x), {draw.choice(STARTS)}, {draw.choice(STARTS)}",
        "    kept, box, saved, rate, count = [h * 1], {'state': (h, c)}, w * 1, 1.0, 1",
        "    total, y = torch.zeros(()), x.new_zeros(n + 1, 3, 5)",
        "    " + draw.choice(HEADS),
        *["        " + line for line in body],
        "    return h * 1, " + ", ".join(draw.sample(RESULTS, draw.randint(1, 3))),
    ]
    return "\n".join(lines) + "\n"


def function_of(seed):
    source, file, names = source_of(seed), f"<random loop {seed}>", {"torch": torch}
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names)
    return names["loop"]
