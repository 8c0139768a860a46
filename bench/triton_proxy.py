"""Compares our Triton kernels with those that Inductor writes for an H100. No GPU is needed.

    python bench/triton_proxy.py [-k scan]

It prints a Markdown table of launches, bytes moved and registers. These are proxies, not timings.
Both compilers get the same forward and backward ATen graphs. Inductor, on fake CUDA tensors, runs
its decompositions, lowering and scheduler, but not its FX passes or its autotuner.
"""

import argparse
import contextlib
import copy
import re
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from gpu import OURS, operators, selected
from torch import fx
from torch._inductor import config, debug, decomposition, graph, virtualized
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from triton.backends.compiler import GPUTarget

import subgraph_lower
from subgraph_lower.ir import Kernel
from subgraph_lower.options import Options
from subgraph_lower.pipeline import compile_graph
from subgraph_lower.runtime.triton_compile import load_module, resources_of

GPU = torch.device("cuda", 0)
H100 = DeviceProperties(
    "cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32, max_threads_per_block=1024
)


class Figures(NamedTuple):
    launches: int
    nbytes: int  # counting an element once for each launch that reads or writes it
    registers: int
    spills: int


def retraced(module, device, mode, table=None):
    """The graph on fake tensors of another device, and those tensors."""
    module = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    module.recompile()
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    like = lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    with mode, torch.no_grad():
        inputs = list(map(like, examples))
        return make_fx(module, table)(*inputs), inputs


def bytes_moved(grid):
    nbytes = 0
    for side in ("reads", "writes"):
        accesses = {e: stage.iterations for stage in grid.stages for e in getattr(stage.body, side)}
        for buffer in getattr(grid, side):
            reached = sum(count for each, count in accesses.items() if each.buffer == buffer)
            nbytes += min(buffer.numel, reached) * buffer.dtype.itemsize
    return nbytes


def ours(module):
    compiled = compile_graph(module, Options(target="triton"))
    kernels = [step for step in compiled.program.steps if isinstance(step, Kernel)]
    built = [compiled.sources[kernel.name].compile_for("sm_90") for kernel in kernels]
    nbytes = sum(bytes_moved(g) for k in kernels for g in k.nests)
    functions = [(f.registers, f.spills) for each in built for f in each.functions]
    return Figures(len(functions), int(nbytes), *map(max, zip(*functions)))


@contextlib.contextmanager
def pretending_to_have_an_h100():
    with (
        patch.object(DeviceProperties, "create", lambda device: H100),
        patch("torch.cuda.get_device_capability", lambda *_: (9, 0)),
        patch("torch._inductor.scheduler.has_triton", lambda: True),
        patch("torch.utils._triton.triton_hash_with_backend", str),
        patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        config.patch(compile_threads=1),
    ):
        yield


def inductor(module):
    mode, scope = FakeTensorMode(), virtualized.V
    with pretending_to_have_an_h100():
        # Decompositions call tensor methods that a CPU build refuses on fake CUDA tensors.
        module, _ = retraced(module, torch.device("cpu"), mode, decomposition.select_decomp_table())
        module, inputs = retraced(module, GPU, mode)
        lowering = graph.GraphLowering(module, inputs)
        with (
            mode,
            scope.set_fake_mode(mode),
            scope.set_graph_handler(lowering),
            scope.set_debug_handler(debug.DebugContext()),
        ):
            lowering.run(*inputs)
            text = lowering.codegen()[0].value
            nbytes = lowering.count_bytes()[0]
        sections = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", text, re.DOTALL)
        usage = [_usage(getattr(load_module(source), name)) for name, source in sections]
    return Figures(len(re.findall(r"triton_\w+\.run\(", text)), nbytes, *map(max, zip(*usage)))


def _usage(kernel):
    meta, first = kernel.triton_meta, kernel.configs[0]
    constants = {**meta["constants"], **first.kwargs}
    source = triton.compiler.ASTSource(kernel.fn, meta["signature"], constants, meta["configs"][0])
    options = {"num_warps": first.num_warps, "num_stages": first.num_stages}
    return resources_of(triton.compile(source, GPUTarget("cuda", 90, 32), options))[1:]


def total(compiler, modules):
    launches, nbytes, registers, spills = zip(*map(compiler, modules))
    return Figures(sum(launches), sum(nbytes), max(registers), max(spills))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", default="", help="only programs whose name contains this")
    pattern = parser.parse_args().k
    print("| Program | Launches | MB moved | Registers | Bytes spilled |\n|---|---|---|---|---|")
    for name, build in selected(pattern).items():
        if name.startswith(("attention", "optimizer")):
            continue  # Inductor needs a CUDA build for the one, and its FX passes for the other
        program = build(operators(OURS), lambda size: size)
        lowered = subgraph_lower.lower(program.function, *program.args, target="triton")
        modules = [each.graph for each in (lowered, lowered.backward) if each]
        both = [total(compiler, modules) for compiler in (ours, inductor)]
        both = [each._replace(nbytes=f"{each.nbytes / 1e6:.1f}") for each in both]
        print(f"| `{name}` |", " | ".join(f"{a} / {b}" for a, b in zip(*both)), "|", flush=True)


if __name__ == "__main__":
    main()
