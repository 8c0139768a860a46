"""Stand-ins for Triton's driver, which interprets real binaries, and for CUDA graphs."""

import contextlib
import ctypes
import functools
import types
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from subgraph_lower.runtime import cuda_graphs
from subgraph_lower.runtime.triton import faults as triton_faults
from subgraph_lower.runtime.triton import launch as triton_launch
from subgraph_lower.runtime.triton.interpreter import interpret


class Driver:
    """What `CompiledKernel` and the launcher ask of `triton.runtime.driver.active`."""

    def __init__(self):
        self.device, self.launches, self.loaded, self.timed = 0, [], 0, []
        self.recording, self.graphs, self.replays = None, 0, 0
        self.utils = types.SimpleNamespace(load_binary=self.load_binary)

    def load_binary(self, *_):
        self.loaded += 1
        return None, self.loaded, 0, 0, 1024  # With no module, Triton has none to unload.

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
            with _disable_current_modes():
                values = [memory_at(a) if k[0] == "*" else a for a, k in zip(args, kinds)]
            self.launches.append((stream, self.device, x, metadata.num_warps))
            work = functools.partial(interpret, source.fn, x, values, kinds, constants)
            work() if self.recording is None else self.recording.append(work)

        return run


def memory_at(address):
    """The launcher passes bare addresses, so the stand-in cannot know where a tensor ends."""
    return torch.frombuffer((ctypes.c_char * (1 << 24)).from_address(address), dtype=torch.uint8)


class Capture(TorchDispatchMode):
    """As on a GPU, nothing is computed: work is noted, with the memory that it was given."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        run = functools.partial(op, *args, **(kwargs or {}))
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if op.is_view:
            return run()
        if op._schema.is_mutable:
            self.work.append(run)
            return (kwargs or {}).get("out", args[0])
        with torch.random.fork_rng([]):
            results = run()
        for each in tree_leaves(results):
            each.zero_()
        self.work.append(lambda: torch._foreach_copy_(tree_leaves(results), tree_leaves(run())))
        return results


def with_cuda_graphs(driver, monkeypatch):
    class Graph:
        def __init__(self):
            self.work, self.memory = [], []

        def pool(self):
            return self

        def replay(self):
            driver.replays += 1
            for each in self.work:
                each()

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        launch = triton_launch.GpuLauncher.__call__
        # A graph's pool keeps what was allocated for it.
        keep = lambda launcher, *args: graph.memory.append(args) or launch(launcher, *args)
        driver.graphs += 1
        with (
            mock.patch.object(driver, "recording", graph.work),
            mock.patch.object(triton_launch.GpuLauncher, "__call__", keep),
            Capture(graph.work),
        ):
            yield

    cuda = types.SimpleNamespace(
        CUDAGraph=Graph,
        graph=capture,
        Stream=object,
        set_stream=lambda stream: None,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device: None,
        current_stream=lambda device: driver.get_current_stream(driver.device),
        is_current_stream_capturing=lambda: driver.recording is not None,
    )
    monkeypatch.setattr(cuda_graphs, "_cuda", cuda)
    monkeypatch.setattr(cuda_graphs, "_GPU", "cpu")


def stand_in(monkeypatch, tmp_path):
    driver = Driver()
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: 1 << 16)
    monkeypatch.setattr(triton_launch, "triton_launcher", triton_launch.GpuLauncher)
    monkeypatch.setattr(triton_faults, "_on_gpus", [])
    with_cuda_graphs(driver, monkeypatch)
    return driver
