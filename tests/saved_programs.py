"""Functions that are saved by one process and loaded by another.

Release 0.1.0 saved those in `stored`, which must never be written again.
"""

from pathlib import Path

import torch
import torch.nn.functional as F

import subgraph_lower

STORED = Path(__file__).parent / "stored" / "format_1.bin"


def affine(first, then):
    return first[0] * then[0], first[1] * then[0] + then[1]


def recurrence(x, w):
    h = subgraph_lower.associative_scan(affine, (x.sigmoid(), x), 0)[1]
    h = torch.cond(h.sum() > 0, torch.sin, torch.cos, (h.sort(1).values,))
    return h * w * torch.tensor([1.0, 2.0, 3.0, 4.0])


def attention(x, w):
    x = x[None, None]
    return subgraph_lower.flex_attention(x, x, x, lambda s, b, h, i, j: s + w[(i - j) % 4])


def loop(x, w):
    step = lambda h, row: ((h * w + row).tanh(), h * 2)
    return subgraph_lower.scan(step, torch.zeros(4), x)[1]


def library_calls(x, w):
    resized = F.interpolate(x[None], scale_factor=1.5)[0]
    return torch.linalg.solve(torch.diag(w.exp()), resized[:4, :4]).sum() + x[: len(x) // 2]


def mixture(x, w):
    """Its saved forms name many parts of the runtime, and modules that have moved since."""
    y = attention(x, w)[0, 0] + loop(x, w)
    return F.layer_norm(y, (4,)).softmax(0) + torch.special.i0(y.sigmoid()).cumsum(0)


def arguments(rows=6, trains=True):
    return torch.randn(rows, 4, requires_grad=trains), torch.randn(4, requires_grad=trains)


def assert_like_eager(function, reference, *args):
    def results(run):
        y = run(*args)
        return y, y.requires_grad and torch.autograd.grad(y.sin().sum(), args)

    torch.testing.assert_close(results(function), results(reference), atol=1e-4, rtol=1e-4)


@torch._dynamo.config.patch(enable_aot_compile=True)
def save(function, args, path, dynamic=None, **options):
    options.setdefault("guard_filter_fn", subgraph_lower.savable_guards)
    compiled = torch.compile(
        function, backend="subgraph_lower", fullgraph=True, dynamic=dynamic, options=options
    )
    program = compiled.aot_compile((args, {}))
    program.source_info().inlined_sources.clear()  # the text of every module that was traced
    program.save_compiled_function(str(path))


def load(path):
    with open(path, "rb") as file:
        return torch.compiler.load_compiled_function(file, f_globals=globals())
