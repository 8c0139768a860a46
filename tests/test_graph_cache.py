"""A graph that was compiled before skips AOTAutograd and lowering, unless anything has changed."""

import contextlib
import functools
import os
import shutil
import sys
from pathlib import Path

import pytest
import saved_programs as programs
import torch
from process_support import in_new_process, run
from saved_programs import arguments, assert_like_eager
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel

import subgraph_lower
from subgraph_lower import counters, host_machine
from subgraph_lower.frontend import splitting
from subgraph_lower.frontend.saving import key
from subgraph_lower.lowering.registry import POINTWISE
from subgraph_lower.runtime import cache


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory, tmp_path):
    """The tests share libraries, and no graphs."""
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_GRAPHS", "1")
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "graphs"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    for path in entries():
        path.unlink()


def entries():
    return sorted(cache.folder().glob("*.graph"))


def restarted(function, **more):
    torch.compiler.reset()
    counters.reset()
    return torch.compile(function, backend="subgraph_lower", fullgraph=True, **more)


def hits():
    return counters.snapshot().get("graph_cache_hits", 0)


def is_hit(function, *args, **more):
    assert_like_eager(restarted(function, **more), function, *args)
    return hits() == 1 and "graphs" not in counters.snapshot()


def wave(x):
    return x.sin() * 2


@pytest.mark.parametrize("name", ["recurrence", "attention", "loop", "library_calls"])
def test_training_starts_warm_without_a_compiler(name, monkeypatch):
    function = getattr(programs, name)
    assert not is_hit(function, *arguments(9))
    monkeypatch.delattr(splitting, "aot_autograd")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert is_hit(function, *arguments(9))


def test_triton_kernels_start_warm():
    pytest.importorskip("triton")
    function, more = (
        lambda x: x.cumsum(0).sum(1),
        {"dynamic": True, "options": {"target": "triton"}},
    )
    assert [is_hit(function, torch.randn(n, 4), **more) for n in (5, 7)] == [False, True]


def test_a_hit_still_mutates_guards_against_overlap_and_takes_tangents():
    def update(target, source):
        target.add_(source)
        return source.exp()

    for warm in (0, 1):
        fast, x, line = restarted(update), torch.zeros(3), torch.zeros(4)
        fast(x, torch.ones(3))
        assert (hits(), x._version, x.tolist()) == (warm, 1, [1, 1, 1])
        with pytest.raises(RuntimeError, match="single memory location"):
            fast(line[1:], line[:-1])
        with torch.autograd.forward_ad.dual_level():
            y = fast(x, torch.autograd.forward_ad.make_dual(torch.zeros(3), torch.ones(3)))
            assert torch.autograd.forward_ad.unpack_dual(y).tangent.tolist() == [1, 1, 1]


def test_a_hit_keeps_what_tracing_assumed_of_sizes():
    def halves(x):  # Dynamo does not ask whether the length is even, and AOTAutograd does.
        return torch.nn.functional.adaptive_avg_pool1d(x[None], 2) + x[:8].sum()

    assert not is_hit(halves, torch.randn(12), dynamic=True)
    fast = restarted(halves, dynamic=True)
    for length in (14, 5, 13):
        assert_like_eager(fast, halves, torch.randn(length))
    assert hits() == 1


def test_floats_that_must_be_constants_do_not_cost_a_trace(monkeypatch):
    model = torch.nn.Sequential(
        torch.nn.LayerNorm(4, elementwise_affine=False), torch.nn.LeakyReLU()
    )
    assert not is_hit(model, torch.randn(3, 4), dynamic=True)
    with monkeypatch.context() as patch:
        patch.delattr(splitting, "aot_autograd")
        assert is_hit(model, torch.randn(5, 4), dynamic=True)
    model[1].negative_slope = 0.5
    assert not is_hit(model, torch.randn(5, 4), dynamic=True)


def test_compiled_autograd_can_trace_a_cached_backward():
    is_hit(wave, x := torch.randn(4, requires_grad=True))
    loss = restarted(wave)(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert hits() == 1 and torch.allclose(x.grad, 2 * x.cos())


@contextlib.contextmanager
def setting(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


def test_each_part_of_the_key_makes_a_miss(monkeypatch):
    x, patch = torch.randn(4), pytest.MonkeyPatch.context
    precision = functools.partial(torch._C._set_fp32_precision_setter, "mkldnn", "matmul")
    other = host_machine.processor()._replace(identity="another")

    @contextlib.contextmanager
    def patched(method, *args):
        with patch() as patcher:
            getattr(patcher, method)(*args)
            yield

    changes = {
        "our version": patched("setattr", key, "_package_digest", lambda: "another"),
        "torch's version": patched("setattr", torch.version, "git_version", "another"),
        "the processor": patched("setattr", host_machine, "processor", lambda: other),
        "flags": patched("setenv", "SUBGRAPH_LOWER_CXXFLAGS", "-DANOTHER"),
        "products": patched("setenv", "SUBGRAPH_LOWER_MATMUL", "aten"),
        "fallbacks": patched("setenv", "SUBGRAPH_LOWER_FALLBACK_OPS", "mm"),
        "threads": setting(torch.set_num_threads, 7, torch.get_num_threads()),
        "dtype": setting(torch.set_default_dtype, torch.float64, torch.float32),
        "determinism": setting(torch.use_deterministic_algorithms, True, False),
        "precision": setting(precision, "bf16", "none"),
        "autocast": torch.autocast("cpu"),
        "attention": sdpa_kernel(SDPBackend.MATH),
        "partitioner": functorch_config.patch(activation_memory_budget=0.5),
        "tag": torch.compiler.config.patch(cache_key_tag="mine"),
    }
    assert [is_hit(wave, x), is_hit(wave, x)] == [False, True]
    for options in ({"emulate_precision_casts": True}, {"strict": True}, {"freezing": True}):
        assert not is_hit(wave, x, options=options), options
    for name, change in changes.items():
        with change:
            assert not is_hit(wave, x), name
    assert not is_hit(wave, torch.randn(8)[::2])
    assert not is_hit(wave, x.clone().requires_grad_())


def test_a_graph_that_differs_in_one_constant_misses():
    x = torch.ones(3)
    for number in (0.0, -0.0, 0):
        assert not is_hit(lambda x: 1 / (x * number), x)  # noqa: B023


@torch.library.custom_op("graph_cache::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


scaled.register_fake(torch.empty_like)


def test_a_graph_with_a_users_rule_or_derivative_is_never_cached(monkeypatch):
    call = lambda x: scaled(x)
    assert [is_hit(call, torch.ones(3)) for _ in range(2)] == [False, True]
    for factor in (2, 3):
        scaled.register_autograd(lambda ctx, gradient, factor=factor: gradient * factor)
        y = restarted(call)(x := torch.ones((), requires_grad=True))
        assert (torch.autograd.grad(y, x)[0], hits()) == (factor, 0)
    monkeypatch.setitem(POINTWISE, scaled._opoverload, None)
    for factor in (2, 3):
        subgraph_lower.register_pointwise(scaled)(lambda ops, x: x * factor)  # noqa: B023
        assert (restarted(call)(torch.ones(3))[0], hits()) == (factor, 0)


def test_a_graph_with_a_users_rule_for_vmap_is_never_cached():
    @torch.library.custom_op("graph_cache_tests::mapped", mutates_args=())
    def mapped(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    mapped.register_fake(torch.empty_like)
    for factor in (2, 3):
        mapped.register_vmap(lambda _, axes, x, factor=factor: (x * factor, axes[0]))
        assert not is_hit(lambda x: torch.vmap(mapped)(x), torch.ones(2, 3))


def test_a_replaced_operator_of_torchs_makes_a_miss(monkeypatch):
    layer, x = torch.nn.MultiheadAttention(4, 2).requires_grad_(False), torch.randn(3, 2, 4)
    attend = lambda x: layer(x, x, x)[0]
    assert not is_hit(attend, x)
    for owner, name, replacement in (
        (torch.nn.functional, "softmax", lambda x, dim: torch.softmax(x * 3, dim)),
        (torch.nn.functional, "softmax", torch.nn.functional.log_softmax),
        (torch.Tensor, "softmax", lambda x, dim: torch.softmax(x * 3, dim)),
        (torch, "bmm", functools.partial(torch.bmm)),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, replacement)
            assert not is_hit(attend, x), name
    monkeypatch.setattr(torch, "load", print)
    assert is_hit(attend, x)


def test_a_replaced_python_method_or_a_function_wrapped_in_a_mode_makes_a_miss(monkeypatch):
    function, x = lambda x: 3 / torch.nn.functional.normalize(x), torch.rand(2, 3)
    assert [is_hit(function, x) for _ in range(2)] == [False, True]
    with monkeypatch.context() as patched:
        patched.setattr(torch.Tensor, "__rtruediv__", lambda self, other: self * other)
        assert not is_hit(function, x)
    monkeypatch.setattr(torch.Tensor, "norm", torch.no_grad()(torch.Tensor.norm))
    assert not is_hit(function, x)


def test_views_of_a_longer_base_are_another_graph():
    for length in (12, 40):
        fast = restarted(lambda a, b: a.mul_(2) + b)
        for base in (torch.arange(float(length)), torch.arange(20.0)):
            assert fast(base[:4], base[2:6]).tolist() == [4, 8, 8, 11]


def test_a_function_that_only_aotautograd_traces_is_never_cached():
    for factor in (2, 3):
        hidden = torch.compiler.allow_in_graph(lambda x: x * factor)  # noqa: B023
        assert not is_hit(lambda x: hidden(x), torch.ones(3))  # noqa: B023
    assert not entries()


def test_another_compiler_is_used_if_it_works(monkeypatch, tmp_path):
    x, working = torch.randn(4), tmp_path / "another++"
    working.symlink_to(shutil.which("g++") or shutil.which("clang++"))
    is_hit(wave, x)
    for command, warm in (shutil.which("false"), True), (str(working), False):
        monkeypatch.setenv("CXX", command)
        assert is_hit(wave, x) == warm


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b.replace(b"sin", b"cos")]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage):
    x = torch.randn(4)
    is_hit(wave, x)
    (path,) = entries()
    path.write_bytes(damage(path.read_bytes()))
    assert [is_hit(wave, x), is_hit(wave, x), entries()] == [False, True, [path]]


def test_torchs_switch_turns_it_off_and_capture_bypasses_it():
    x = torch.randn(4)
    is_hit(wave, x)
    with functorch_config.patch(enable_autograd_cache=False):
        assert not is_hit(wave, x)
    with subgraph_lower.capture() as graphs:
        assert not is_hit(wave, x) and len(graphs) == 1


def test_nothing_is_written_where_inductor_looks(tmp_path):
    is_hit(wave, torch.randn(4, requires_grad=True))
    assert entries() and not list(tmp_path.glob("torch/aotautograd/*"))


def starts_from_a_bundle():
    assert torch.compiler.load_cache_artifacts(Path(os.environ["BUNDLE"]).read_bytes())
    assert is_hit(programs.recurrence, *arguments(11), dynamic=True)


def test_a_bundle_carries_graphs_to_a_machine_without_a_compiler(tmp_path):
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        is_hit(programs.recurrence, *arguments(), dynamic=True)
        (tmp_path / "bundle").write_bytes(torch.compiler.save_cache_artifacts()[0])
    folders = dict.fromkeys(
        ["SUBGRAPH_LOWER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], tmp_path / "new"
    )
    in_new_process(starts_from_a_bundle, BUNDLE=tmp_path / "bundle", PATH="", CXX="", **folders)


def test_the_demo_runs_twice():
    demo = Path(__file__).parent.parent / "examples" / "demo.py"
    without_numbers = lambda text: [c for c in text if c.isalpha()]
    first, second = (run(sys.executable, demo) for _ in range(2))
    assert without_numbers(first) == without_numbers(second)
