"""Options, errors, and rules for custom operators."""

import runpy

import pytest
import torch
from torch import Tensor

from subgraph_lower import (
    BuildError,
    FallbackError,
    InternalError,
    SubgraphLowerError,
    associative_scan,
    flex_attention,
    lower,
    passes,
    register_pointwise,
)
from subgraph_lower.options import MODES, parse_options
from subgraph_lower.testing import check


def compiled(function, **options):
    return torch.compile(function, backend="subgraph_lower", options=options)


def unfused(graph):
    return [each.operator for each in graph.fallbacks]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strcit": True}, "no option 'strcit'. Did you mean 'strict'"),
        ({"target": "trition"}, "Did you mean 'triton'"),
        ({"mode": "max_autotune"}, "Did you mean 'max-autotune'"),
        ({"strict": "yes"}, "True or False"),
        ({"fallback_ops": 3}, "a list of operators"),
        ({"fallback_ops": ["sigmod"]}, "no operator 'sigmod'.*Did you mean 'sigmoid'"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        lower(torch.sin, torch.ones(3), **options)


def test_torch_compile_passes_modes_and_options():
    assert {parse_options(mode=mode).mode for mode in MODES} >= {"reduce-overhead", "max-autotune"}
    x = torch.randn(3)
    tuned = torch.compile(torch.sin, backend="subgraph_lower", mode="max-autotune")
    torch.testing.assert_close(tuned(x), x.sin())
    with pytest.raises(Exception, match="Did you mean 'strict'"):
        compiled(lambda x: x.cos(), strcit=True)(x)


def test_emulate_precision_casts_rounds_as_eager_does():
    function, x = (lambda x: (x + 256) - 256), torch.rand(50).bfloat16()
    assert torch.equal(lower(function, x, emulate_precision_casts=True)(x), function(x))
    assert not torch.equal(lower(function, x).evaluate(x), function(x))


def test_fallback_ops_come_from_the_option_and_the_environment(monkeypatch):
    function, x = (lambda x: x.exp().sin().log_softmax(0)), torch.randn(7)
    assert unfused(lower(function, x, fallback_ops=[torch.ops.aten.sin])) == ["aten.sin.default"]
    monkeypatch.setenv("SUBGRAPH_LOWER_FALLBACK_OPS", "aten.exp, _log_softmax")
    check(function, x, fallbacks={"exp", "_log_softmax"}, strict=True, targets=["evaluator"])


def sorting_scan(x):
    return associative_scan(lambda a, b: (a + b).sort().values, x, dim=0)


def test_strict_refuses_only_what_should_have_fused():
    x = torch.randn(2, 3, 3)
    assert unfused(lower(lambda x: x.mode().values, x, strict=True)) == ["aten.mode.default"]
    with pytest.raises(FallbackError, match=r"(?s)sort.*test_options.py:\d+"):
        lower(sorting_scan, x, strict=True)
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(FallbackError):
        compiled(sorting_scan, strict=True)(x)


@pytest.fixture
def faulty_pass(monkeypatch):
    monkeypatch.setattr(passes, "fuse", lambda program, *_, **__: program.steps[99])


def test_our_fault_is_never_a_silent_fallback(faulty_pass):
    message = r"(?s)bug in subgraph_lower.*IndexError.*SUBGRAPH_LOWER_DUMP="
    function = compiled(lambda x: x.cos())
    with torch._dynamo.config.patch(suppress_errors=True):
        for _ in range(2):
            with pytest.raises(InternalError, match=message):
                function(torch.ones(3))
        with pytest.raises(InternalError, match=message):
            lower(torch.cos, torch.ones(3))


def test_our_fault_saves_a_reproducer(faulty_pass, monkeypatch, tmp_path):
    monkeypatch.setenv("SUBGRAPH_LOWER_DUMP", str(tmp_path))
    with pytest.raises(InternalError) as caught:
        compiled(lambda x: associative_scan(torch.maximum, x, 0))(torch.ones(3))
    (script,) = tmp_path.glob("*/reproduce.py")
    assert str(script) in str(caught.value)
    assert "IndexError" in script.with_name("error.txt").read_text()
    with pytest.raises(IndexError):
        runpy.run_path(str(script))
    monkeypatch.undo()
    assert runpy.run_path(str(script))["compiled"].sources


def test_a_missing_compiler_can_be_put_right(monkeypatch):
    function, x = compiled(lambda x: x.sin()), torch.randn(3)
    monkeypatch.setenv("CXX", "/no/such/compiler")
    with pytest.raises(BuildError):
        function(x)
    monkeypatch.undo()
    torch.testing.assert_close(function(x), x.sin())


@torch.library.custom_op("options_test::softcap", mutates_args=())
def softcap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


@torch.library.custom_op("options_test::larger", mutates_args=())
def larger(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b)


@torch.library.custom_op("options_test::exceeds", mutates_args=())
def exceeds(x: Tensor, limit: int) -> Tensor:
    return x > limit


@torch.library.custom_op("options_test::twice", mutates_args=())
def twice(x: Tensor) -> Tensor:
    return x.repeat(2)


@torch.library.custom_op("options_test::bump", mutates_args=("x",))
def bump(x: Tensor) -> None:
    x.add_(1)


softcap.register_fake(lambda x, cap: torch.empty_like(x))
softcap.register_vmap(lambda info, dims, x, cap: (softcap(x, cap), dims[0]))
larger.register_fake(lambda a, b: a + b)
larger.register_vmap(lambda info, dims, a, b: (larger(a, b), dims[0]))
exceeds.register_fake(lambda x, limit: x > limit)
twice.register_fake(lambda x: x.repeat(2))


def test_a_custom_rule_fuses_anywhere():
    def model(q):
        attended = flex_attention(q, q, q, score_mod=lambda s, b, h, i, j: softcap(s, 2.0))
        return softcap(associative_scan(larger, attended, dim=2), 0.5)

    x = torch.randn(1, 1, 20, 16)
    assert unfused(lower(lambda x: softcap(x, 2.0), x)) == ["options_test.softcap.default"]
    register_pointwise(softcap)(lambda ops, x, cap: cap * ops.tanh(x / cap))
    register_pointwise(torch.ops.options_test.larger)(lambda ops, a, b: ops.maximum(a, b))
    check(model, x, nests=2, fallbacks=0, targets=["evaluator"])
    check(lambda x: larger(softcap(x, 2.0), x[0, 0, 0]), x.bfloat16(), nests=1, fallbacks=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_custom_predicate_takes_a_size(dynamic):
    @register_pointwise(exceeds, promote="operands")
    def rule(ops, x, limit):
        return x > (limit if isinstance(limit, int) else ops.cast(limit, x.dtype))

    function, x = (lambda x: exceeds(x, x.size(0) - 4)), torch.arange(6.0)
    check(function, x, fallbacks=0, dynamic=dynamic, targets=["evaluator"])


def test_a_rule_is_checked_against_the_schema():
    with pytest.raises(TypeError, match=r"does not fit options_test::softcap.*cap"):
        register_pointwise(softcap)(lambda ops, x: x)
    with pytest.raises(ValueError, match="mutates"):
        register_pointwise(bump)
    with pytest.raises(ValueError, match="torch's own"):
        register_pointwise(torch.ops.aten.sin.default)
    with pytest.raises(TypeError, match="expected an operator"):
        register_pointwise(torch.sin)


@pytest.mark.parametrize(
    ("operator", "rule", "message"),
    [
        (larger, lambda ops, a, b: a if a > b else b, "rule <lambda> for .* raised .*ops.where"),
        (larger, lambda ops, a, b: (a, b), "must return 1 "),
        (twice, lambda ops, x: x, r"not pointwise.*\[\[3\]\] give \[\[6\]\]"),
    ],
)
def test_a_bad_rule_is_not_taken_for_our_bug(operator, rule, message):
    register_pointwise(operator)(rule)
    with pytest.raises(SubgraphLowerError, match=message) as caught:
        lower(operator, *torch.ones(rule.__code__.co_argcount - 1, 3))
    assert not isinstance(caught.value, InternalError)
