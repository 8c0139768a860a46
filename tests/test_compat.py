"""A torch that lacks one of the private names that serve only speed still gives right results."""

import contextlib
import os
import pkgutil
import re
from pathlib import Path

import pytest
from process_support import in_new_process


def test_private_names_are_reached_through_compat():
    """The hooks into Dynamo's interpreter are the exception: `enable()` does without them."""
    package = Path(__file__).parent.parent / "subgraph_lower"
    private = re.compile(
        r"torch\.(utils\._python|_(?!check|assert_async|foreach_|_|dynamo.config.spec))"
    )
    users = [x for x in package.rglob("*.py") if private.search(x.read_text(encoding="utf-8"))]
    assert {path.parent.name for path in users} == {"compat", "dynamo_loops"}


def speed_names():
    from subgraph_lower.compat import speed

    return list(speed.NAMES)


def works_without_a_name():
    """Torch needs the name itself, so it is gone only while this package is imported."""
    module, _, path = os.environ["MISSING"].partition(":")
    owner, _, name = path.rpartition(".")
    import torch._dynamo.backends.common  # all of torch that binds names on import
    import torch._functorch._aot_autograd.aot_autograd_result

    with pytest.MonkeyPatch.context() as patch:
        with contextlib.suppress(ImportError, AttributeError):
            patch.delattr(pkgutil.resolve_name(f"{module}:{owner}"), name)
        import subgraph_lower

    def layer(x, w, total):
        total.add_(x.detach().sum(0))
        return (x * w).softmax(-1)[:, 1:] @ x.T[1:]

    def outcome(run, trains):
        flat = torch.zeros(1024)
        flat[512:] = 1
        y = run(x, w if trains else flat[512:], flat[:512])
        return y, flat, trains and torch.autograd.grad(y.t().sum(0).square().sum(), w)

    x, w = torch.rand(256, 512), torch.rand(512, requires_grad=True)
    fast = torch.compile(layer, backend=subgraph_lower.backend, fullgraph=True)
    for trains in (False, False, True, True, True):
        got, expected = outcome(fast, trains), outcome(layer, trains)
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", speed_names(), ids=lambda name: name.partition(":")[2])


@pytest.mark.sampled(2)
def test_a_torch_without_the_name_still_works(name):
    in_new_process(works_without_a_name, MISSING=name, SUBGRAPH_LOWER_CACHE_GRAPHS="1")
