"""The GPU launch path. A stand-in for Triton's driver takes real binaries and interprets them."""

import ctypes
import types
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton_support import DEVICE, on_device, randn, recurrence

import subgraph_lower
from subgraph_lower.errors import BuildError, InternalError
from subgraph_lower.runtime import cache, triton_launch
from subgraph_lower.runtime.triton_compile import load_module
from subgraph_lower.runtime.triton_interpreter import interpret

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


class Driver:
    """What `CompiledKernel` and the launcher ask of `triton.runtime.driver.active`."""

    def __init__(self):
        self.device, self.launches, self.loaded, self.timed = 0, [], 0, []
        self.utils = types.SimpleNamespace(load_binary=self.load_binary)

    def load_binary(self, *_):
        self.loaded += 1
        return object(), self.loaded, 0, 0, 1024

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return self.device

    def get_device_interface(self):
        return types.SimpleNamespace(device=lambda index: mock.patch.object(self, "device", index))

    def get_current_stream(self, device):
        return 100 + device

    def get_benchmarker(self):
        def bench(run, **_):
            run()
            self.timed.append(self.launches[-1])
            return 0 if len(self.timed) == 2 else 1

        return bench

    def launcher_cls(self, source, metadata):
        kinds = [kind for kind in source.signature.values() if kind != "constexpr"]

        def run(x, y, z, stream, function, packed, info, on_enter, on_exit, *args):
            assert x > 0 and (y, z) == (1, 1) and len(args) == len(source.signature)
            assert all(args[n] % 16 == 0 for (n,) in source.attrs)
            constants = dict(zip(source.fn.arg_names[len(kinds) :], args[len(kinds) :]))
            values = [memory_at(a) if k[0] == "*" else a for a, k in zip(args, kinds)]
            self.launches.append((stream, self.device, x, metadata.num_warps))
            interpret(source.fn, x, values, kinds, constants)

        return run


def memory_at(address):
    """The launcher passes bare addresses, so the stand-in cannot know where a tensor ends."""
    return torch.frombuffer((ctypes.c_char * (1 << 24)).from_address(address), dtype=torch.uint8)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    fake = Driver()
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", fake)
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: 1 << 16)
    monkeypatch.setattr(triton_launch, "triton_launcher", triton_launch.GpuLauncher)
    monkeypatch.setattr(triton_launch, "_fault_words", [])
    return fake


def lower(function, *args, **options):
    return subgraph_lower.lower(function, *args, target="triton", **options)


def test_launches_go_to_the_tensors_device_and_its_current_stream(driver):
    x, driver.device = randn(20000), 1
    graph = lower(torch.sum, x)
    for _ in range(2):
        torch.testing.assert_close(graph(x), x.sum(), rtol=1e-4, atol=1e-3)
    assert [launch[:2] for launch in driver.launches] == [(100, 0)] * 4
    assert (driver.device, driver.loaded) == (1, 2)


def test_binaries_are_specialised_on_alignment_and_reused_across_sizes(driver):
    x, loaded = randn(100), []
    graph = lower(torch.neg, x[:32].clone(), dynamic=True)
    for part in (x[:32], x[:64], x[1:33], x[:33], x[:35]):
        assert torch.equal(graph(part), -part)
        loaded.append(driver.loaded)
    assert loaded == [1, 1, 2, 3, 3]


def test_a_fault_is_raised_once_by_the_next_call_or_on_request(driver):
    table, good, bad = randn(5), torch.tensor([1, 2]), torch.tensor([1, 9])
    graph = lower(lambda table, i: table[i], table, good)
    for notice in (lambda: graph(table, good), subgraph_lower.check_faults):
        graph(table, bad)
        with pytest.raises(IndexError, match="earlier run"):
            notice()
        assert torch.equal(graph(table, good), table[good])


def test_a_kernel_too_large_for_the_chip_says_so(driver, monkeypatch):
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: 0)
    graph = lower(torch.sum, x := randn(4000))
    for _ in range(2):
        with pytest.raises(BuildError, match="shared memory"):
            graph(x)


def test_tiles_that_do_not_fit_are_passed_over_for_every_size(driver, monkeypatch):
    attend = lambda x: subgraph_lower.flex_attention(x, x, x)
    graph = lower(attend, randn(1, 1, 32, 16, dtype=torch.half), dynamic=True)
    too_much = graph.kernels[0].compile_for("sm_90").shared_memory
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: too_much - 1)
    for length in (32, 48):
        x = randn(1, 1, length, 16, dtype=torch.half)
        want = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        torch.testing.assert_close(graph(x), want, rtol=4e-3, atol=4e-3)


def test_autotuning_spares_the_inputs_and_remembers_the_winner(driver, monkeypatch):
    monkeypatch.setattr("subgraph_lower.passes.gpu.plan._TUNED_ITERATIONS", 0)
    for _ in range(2):
        x = torch.zeros(3000)
        lower(lambda x: x.add_(1), x, mode="max-autotune")(x)
        assert torch.equal(x, torch.ones(3000))
        assert driver.launches[-1] == driver.timed[1]
        assert len(driver.timed) == len(set(driver.timed)) > 3


def test_autotuning_copies_a_tensor_with_its_gaps(driver, monkeypatch):
    monkeypatch.setattr("subgraph_lower.passes.gpu.plan._TUNED_ITERATIONS", 0)
    whole = torch.zeros(3000, 2)
    lower(lambda x: x.add_(1), whole[:, 1], mode="max-autotune")(whole[:, 1])
    assert driver.timed and whole.sum(0).tolist() == [0, 3000]


def test_reduce_overhead_says_that_it_replays_nothing():
    x = on_device(randn(4))
    with pytest.warns(UserWarning, match="does not replay CUDA graphs"):
        assert torch.equal(lower(torch.neg, x, mode="reduce-overhead")(x), -x)


def test_the_interpreter_refuses_to_leave_a_tensor_and_restores_the_language():
    text = """import triton
import triton.language as tl
@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 8), 1.0)
"""
    store, memory = triton.language.store, torch.zeros(8)
    with pytest.raises(InternalError, match="outside its tensors"):
        interpret(load_module(text).fill, 1, [memory[:7]], ["*fp32"], {})
    assert triton.language.store is store and not memory.any()


def test_a_module_leaves_only_its_text_in_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    assert load_module(f"home = {str(tmp_path)!r}").home == str(tmp_path)
    assert [path.suffix for path in cache.folder().iterdir()] == [".py"]


@needs_gpu
def test_kernels_can_be_captured_in_a_cuda_graph():
    function = lambda a, b, i: recurrence(0)(a, b)[1][i]
    a, b, i = on_device((randn(50000).sigmoid(), randn(50000), torch.tensor([7, 49999])))
    compiled, graph = lower(function, a, b, i), torch.cuda.CUDAGraph()
    compiled(a, b, i)
    with torch.cuda.graph(graph):
        result = compiled(a, b, i)
    b.mul_(2)
    graph.replay()
    torch.testing.assert_close(result, compiled(a, b, i))


@needs_gpu
def test_offsets_past_32_bits():
    x = torch.zeros(2**31 + 8, dtype=torch.uint8, device=DEVICE)
    x[-3] = 1
    assert lower(torch.argmax, x)(x) == 2**31 + 5
