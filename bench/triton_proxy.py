"""Compares our Triton kernels with those that Inductor writes for an H100. No GPU is needed.

    python bench/triton_proxy.py [-k scan]

It prints a Markdown table with ours / Inductor's in each cell. These are proxies, not timings.
Both compilers get the same forward and backward ATen graphs. Inductor, on fake CUDA tensors, runs
its decompositions, lowering and scheduler, but not its FX passes or its autotuner. It needs those
for loops and optimizers, so only our figures are given there, and loops have a table of their own.

Instructions are summed, and programs are the fewest, over the launches that touch a large tensor.
A library's product counts as a launch that moves its operands, and adds no instructions. A loop
that the host runs counts one trip. In the table of loops, programs are those of the loops alone.
"""

import argparse
import contextlib
import copy
import math
import re
from collections.abc import Sequence
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from contenders import OURS, operators
from gpu import SCALES, selected
from machine_code import instructions_per_element
from torch import fx
from torch._inductor import config, debug, decomposition, graph, virtualized
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

import subgraph_lower
from subgraph_lower.index import substitute, symbols
from subgraph_lower.ir import Call, KernelStep
from subgraph_lower.options import Options
from subgraph_lower.pipeline import compile_graph
from subgraph_lower.runtime.triton.compile import build, load_module, resources_of
from subgraph_lower.runtime.triton.variants import variant_for

GPU = torch.device("cuda", 0)
H100 = DeviceProperties(
    "cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32, max_threads_per_block=1024
)


SM_90 = GPUTarget("cuda", 90, 32)
FLEX_OPTIONS = {  # as torch's wrapper fills them in on a GPU
    **dict.fromkeys(["PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS"], False),
    **{"BACKEND": "AUTO", "WRITE_DQ": True, "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": False},
}
COLUMNS = "Launches", "MB moved", "Registers", "Bytes spilled", "Instructions", "Programs per SM"
LOOPS = "loop", "python", "step"
NOT_ON_A_GPU = {"step_noise_langevin"}  # Its kernel has only the CPU's generator.
GPU_SIZES = {  # Other loops have as many rows as `gpu.py` gives them.
    "loop_delta_rule": {"heads": 32, "width": 128},
    "loop_linear_attention_train": {"heads": 32, "width": 128},
    "loop_elman_train": {"batch": 256, "width": 128},
    "loop_leaky_neurons": {"count": 65536},
}


class Function(NamedTuple):
    binary: object
    programs: int
    elements: int  # of its largest tensor


class Graph(NamedTuple):
    launches: int
    nbytes: int  # counting an element once for each launch that reads or writes it
    functions: list[Function]
    loops: Sequence[int] = ()  # the programs of each loop with state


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


def relabelled(module, device, mode):
    """The same without tracing again, which flex attention's subgraphs would not survive."""
    parts = {name: relabelled(child, device, mode)[0] for name, child in module.named_children()}
    module = fx.GraphModule(parts, copy.deepcopy(module.graph))
    like = lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
        if "flex_attention" in str(node.target) and node.op == "call_function":
            node.update_arg(len(node.args) - 3, FLEX_OPTIONS)
        if "val" in node.meta:
            with mode:
                node.meta["val"] = tree_map_only(torch.Tensor, like, node.meta["val"])
    module.recompile()
    return module, [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]


def bytes_of(buffers):
    return sum(int(min(each.numel, each.span)) * each.dtype.itemsize for each in buffers)


def ours(module):
    compiled = compile_graph(module, Options(target="triton", machine="h100"))
    launches, nbytes, functions, loops = 0, 0, [], []
    for step in compiled.program.all_steps():
        if isinstance(step, Call):
            launches += bool(step.reason)
            nbytes += bytes_of([*step.reads, *step.writes]) if step.reason else 0
            continue
        source = compiled.sources[step.name]
        if isinstance(step, KernelStep):
            loops += [int(nest.programs) for nest in step.nests if nest.is_sequential]
        for launch, built in zip(source.script.launches, source.compile_for("sm_90").functions):
            variant = variant_for(launch, [0] * len(launch.buffers), {})
            binary = build(load_module(source.text), launch, built.config, variant, SM_90)
            constants = {
                each: built.config.constants[each.name] for each in symbols(launch.programs)
            }
            programs = int(substitute(launch.programs, constants))
            functions.append(Function(binary, programs, max(each.numel for each in launch.buffers)))
            launches, nbytes = launches + 1, nbytes + bytes_of(launch.buffers)
    return Graph(launches, nbytes, functions, loops)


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
        if any("flex_attention" in str(node.target) for node in module.graph.nodes):
            module, inputs = relabelled(module, GPU, mode)
        else:  # Decompositions call tensor methods that a CPU build refuses on fake CUDA tensors.
            table = decomposition.select_decomp_table()
            module, inputs = retraced(
                retraced(module, torch.device("cpu"), mode, table)[0], GPU, mode
            )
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
        built = {name: _inductors(name, source, text) for name, source in sections}
        functions = [built[name] for name in re.findall(r"(triton_\w+)\.run\(", text)]
    return Graph(len(re.findall(r"triton_\w+\.run\(|extern_kernels\.", text)), nbytes, functions)


def _inductors(name, source, host):
    kernel = getattr(load_module(source), name)
    meta, first = kernel.triton_meta, kernel.configs[0]
    constants = {**meta["constants"], **first.kwargs}
    ast = triton.compiler.ASTSource(kernel.fn, meta["signature"], constants, meta["configs"][0])
    binary = triton.compile(
        ast, SM_90, {"num_warps": first.num_warps, "num_stages": first.num_stages}
    )
    if name.startswith("triton_tem"):  # A template's grid ends its arguments.
        grid = re.search(rf"{name}\.run\(.*, (\d+), (\d+), (\d+), stream", host).groups()
        return Function(binary, math.prod(map(int, grid)), math.inf)
    sizes = {axis: int(n) for axis, n in re.findall(r"(\w+)numel = (\d+)", source)}
    blocks = [-(-sizes.get(axis, 1) // constants.get(f"{axis.upper()}BLOCK", 1)) for axis in "xy"]
    return Function(binary, math.prod(blocks), math.prod(sizes.values()))


def uses_tensor_cores(binary):
    return re.search(r"\b(wg)?mma\.", binary.asm["ptx"]) is not None


def figures(compiler, modules):
    graphs = list(map(compiler, modules))
    functions = [each for graph in graphs for each in graph.functions]
    usage = [resources_of(each.binary)[1:] for each in functions] or [(0, 0)]
    most = max((each.elements for each in functions), default=0)
    large = [each for each in functions if 4 * each.elements >= most]
    programs = [n for graph in graphs for n in graph.loops] or [each.programs for each in large]
    return (
        sum(graph.launches for graph in graphs),
        f"{sum(graph.nbytes for graph in graphs) / 1e6:.1f}",
        *map(max, zip(*usage)),
        f"{sum(instructions_per_element(each.binary) for each in large):.1f}",
        f"{min(programs, default=0) / H100.multi_processor_count:.2f}",
        "yes" if any(uses_tensor_cores(each.binary) for each in functions) else "no",
    )


def graphs_of(program, **options):
    lowered = subgraph_lower.lower(program.function, *program.args, target="triton", **options)
    return [each.graph for each in (lowered, lowered.backward) if each]


def compared(name, build_program):
    program = build_program(operators(OURS), lambda size: size)
    mine, theirs = figures(ours, graphs_of(program)), ["–"] * len(COLUMNS)
    if not name.startswith("optimizer"):
        # Naming the softmax keeps written-out attention from becoming an operator of ours.
        theirs = figures(inductor, graphs_of(program, fallback_ops=["_softmax"]))
    return f"`{name}`", *(f"{a} / {b}" for a, b, _ in zip(mine, theirs, COLUMNS))


def alone(name, build_program, **sizes):
    scale = 1 if sizes else SCALES["cuda"]
    program = build_program(operators(OURS), lambda size: size * scale, **sizes)
    label = ", ".join([f"`{name}`", *(f"{word} {size}" for word, size in sizes.items())])
    return label, *figures(ours, graphs_of(program))


def print_table(header, rows):
    print(f"| {' | '.join(header)} |\n" + "|---" * len(header) + "|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", nargs="+", default=[""], help="only programs with one of these words")
    chosen = selected(parser.parse_args().k)
    builds = [(name, chosen[name]) for name in sorted(chosen.keys() - NOT_ON_A_GPU)]
    others = (compared(name, build) for name, build in builds if not name.startswith(LOOPS))
    print_table(["Program", *COLUMNS], others)
    loops = (alone(n, build, **GPU_SIZES.get(n, {})) for n, build in builds if n.startswith(LOOPS))
    print_table(["Loop", *COLUMNS, "Tensor cores"], loops)


if __name__ == "__main__":
    main()
