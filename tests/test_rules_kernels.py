"""Rules that depend on the backend's front end or on a kernel's checks, through torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from rule_support import assert_close


def compiled(fn, **settings):
    torch._dynamo.reset()
    options = {"strict": True}
    return torch.compile(fn, backend="subgraph_lower", fullgraph=True, options=options, **settings)


def with_gradients(fn, x):
    results = fn(x)
    torch.manual_seed(1)
    return results, [
        torch.autograd.grad(y, x, torch.randn(y.shape), retain_graph=True) for y in results
    ]


def aten_calls(run):
    with torch.profiler.profile() as profile:
        run()
    return {event.name for event in profile.events() if event.name.startswith("aten::")}


@pytest.mark.parametrize(
    ("mode", "corners", "dynamic"),
    [("nearest", None, False), ("bilinear", False, True), ("bicubic", True, False)],
)
@pytest.mark.sampled(1)
def test_interpolation_is_fused_both_ways(mode, corners, dynamic):
    def fn(x):
        resize = lambda **how: F.interpolate(x, mode=mode, align_corners=corners, **how)
        return resize(scale_factor=(2.0, 1.7)), resize(size=(3, 150))

    ours = compiled(fn, dynamic=dynamic)
    torch.manual_seed(0)
    for shape in [(4, 5, 19, 56), (2, 3, 7, 4)][: 1 + dynamic]:
        x = torch.randn(shape, requires_grad=True)
        assert_close(with_gradients(ours, x), with_gradients(fn, x))
    calls = aten_calls(lambda: with_gradients(ours, x))
    assert not [name for name in calls if "upsample" in name or "index" in name]


@pytest.mark.parametrize(
    ("mode", "scale", "dynamic"),
    [
        ("nearest", 2.05, False),
        ("nearest", 1.05, True),
        ("bicubic", 1.05, False),
        ("bilinear", 1.05, False),
        ("bilinear", 1.05, True),
    ],
)
@pytest.mark.sampled(2)
def test_a_scale_that_rounds_to_a_whole_factor(mode, scale, dynamic):
    def fn(x):
        return (F.interpolate(x, scale_factor=scale, mode=mode),)

    torch._dynamo.reset()
    ours = torch.compile(fn, backend="subgraph_lower", fullgraph=True, dynamic=dynamic)
    for shape in [(2, 3, 10, 7), (2, 3, 30, 11)][: 1 + dynamic]:
        x = torch.randn(shape, requires_grad=True)
        assert_close(with_gradients(ours, x), with_gradients(fn, x))


def test_binary_cross_entropy_checks_its_probabilities():
    ours, x = compiled(F.binary_cross_entropy), torch.linspace(0, 1, 37)
    assert_close(ours(x, x.flip(0)), F.binary_cross_entropy(x, x.flip(0)))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        ours(x * 1.01, x.flip(0))


def test_columns_are_gathered_from_a_row_that_was_just_computed():
    def fn(x, columns):
        return x.softmax(1)[:, columns]

    ours, x, columns = compiled(fn), torch.randn(300, 70), torch.randint(-70, 70, (200,))
    assert_close(ours(x, columns), fn(x, columns))
    columns[199] = 70
    with pytest.raises(IndexError):
        ours(x, columns)


@pytest.mark.parametrize("left_to_aten", [[], ["{}"], ["{}_backward"], ["{}", "{}_backward"]])
@pytest.mark.parametrize("norm", ["native_layer_norm", "native_group_norm"])
def test_a_norm_with_wider_weights_saves_wide_statistics(norm, left_to_aten):
    layer = torch.nn.LayerNorm(32) if "layer" in norm else torch.nn.GroupNorm(2, 4)
    x = (torch.randn(6, 4, 32) + 100).bfloat16().requires_grad_()  # a mean that bfloat16 blurs
    options = {"fallback_ops": [each.format(norm) for each in left_to_aten]}
    compiled = torch.compile(layer, backend="subgraph_lower", options=options)
    seed = torch.randn(x.shape).bfloat16()
    got, want = (torch.autograd.grad(f(x), (x, layer.weight), seed) for f in (compiled, layer))
    torch.testing.assert_close(got, want, rtol=0, atol=0.1)  # eager sums in bfloat16


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("pad", [(2, 3, 1, 0), (0, 0, 0, 0), (40, 40, 2, 2), (-1, 2, 1, 1)])
@pytest.mark.sampled(3)
def test_circular_padding(pad, dynamic):
    fn = lambda x: [F.pad(x, pad, "circular"), F.pad(x, pad, value=2.0)]
    x = torch.randn(3, 4, 19, 40).to(memory_format=torch.channels_last).requires_grad_()
    got, want = with_gradients(compiled(fn, dynamic=dynamic), x), with_gradients(fn, x)
    assert_close(got, want)
    assert got[0][0].stride() == want[0][0].stride()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_by_whole_factors(mode, dynamic):
    fn = lambda x: [F.interpolate(x, scale_factor=s, mode=mode) for s in [2, (4, 1), (3, 8)]]
    x = torch.randn(2, 3, 9, 21, requires_grad=True)
    assert_close(with_gradients(compiled(fn, dynamic=dynamic), x), with_gradients(fn, x))


@pytest.mark.parametrize("divisor", [1009, -7, 1, -1, 2**40 + 1])
def test_wide_integers_by_a_constant(divisor):
    fn = lambda x: (x // divisor, x % divisor, x.div(divisor, rounding_mode="trunc"))
    x = torch.randint(-(2**62), 2**62, (5000,))
    assert_close(compiled(fn)(x), fn(x))
