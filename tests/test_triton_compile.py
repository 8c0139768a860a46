"""What the kernels become on real GPUs' instruction sets, at realistic sizes. No GPU is needed."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from triton_support import for_fake_gpu, launches_of, recurrence

from subgraph_lower.ir import Call
from subgraph_lower.runtime.triton.compile import SHARED_KIB
from subgraph_lower.runtime.triton.variants import variant_for

f32, bf16 = torch.float32, torch.bfloat16

KINDS = {
    "pointwise": (lambda x, b: F.gelu(x + b), ((1024, 3072), bf16), ((3072,), bf16)),
    "held rows": (lambda x: x.softmax(-1), ((4096, 4096), f32)),
    "split columns": (lambda x: x.max(0), ((8192, 256), f32)),
    "looped scan": (recurrence(1, reverse=True), ((512, 8192), f32), ((512, 8192), f32)),
    "split scan": (recurrence(0), ((1 << 22,), f32), ((1 << 22,), f32)),
    "list": (lambda a, b: (a.exp(), b.exp()), ((65536,), f32), ((1024,), f32)),
}


def compiled_for(architecture, function, *specs, **options):
    (source,) = for_fake_gpu(function, *specs, **options).sources.values()
    return source.compile_for(architecture)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(12)
def test_fits_the_chip_and_loads_128_bits(kind, architecture):
    kernel = compiled_for(architecture, *KINDS[kind])
    assert kernel.spills == 0 and kernel.registers > 0
    assert kernel.shared_memory <= SHARED_KIB[architecture] << 10
    assert re.search(r"ld\.global\S*\.v(4\.b32|8\.b32|2\.b64)|_load_dwordx4", kernel.assembly)


def test_arithmetic_rounds_as_in_eager():
    ptx = compiled_for("sm_90", lambda x: (x * x + x).sqrt().floor() / x, ((4096,), f32)).assembly
    assert "div.rn.f32" in ptx and "sqrt.rn.f32" in ptx
    assert not re.search(r"fma\.|\.ftz|\.approx|div\.full", ptx)


def test_a_long_scan_of_two_tensors_fills_the_gpu():
    launches = launches_of(for_fake_gpu(*KINDS["split scan"]))
    assert [launch.programs >= 1024 for launch in launches] == [True, False, True]


@pytest.mark.parametrize(("rows", "is_wide"), [(1 << 10, False), (1 << 21, True)])
def test_indices_are_64_bits_wide_only_when_they_must_be(rows, is_wide):
    compiled = for_fake_gpu(lambda x: x.sum(0), ((rows, 2048), bf16))
    assert variant_for(launches_of(compiled)[0], [], {}).is_wide == is_wide
    assert all(source.compile_for("sm_90").spills == 0 for source in compiled.sources.values())


def test_a_long_list_takes_few_launches():
    compiled = for_fake_gpu(lambda *xs: [x + 1 for x in xs], *[((n,), f32) for n in range(2, 102)])
    assert len(launches_of(compiled)) == 2


def test_each_kernel_goes_to_its_own_device_and_cpu_scalars_fuse():
    def function(x, y, scale):
        return (x * scale).relu(), y.exp()

    compiled = for_fake_gpu(function, ((64,), f32), ((64,), f32, "cpu"), ((), torch.float64, "cpu"))
    assert sorted(source.target for source in compiled.sources.values()) == ["cpp", "triton"]
    assert not any(step.reason for step in compiled.program.steps if isinstance(step, Call))
    assert len(launches_of(compiled)) == 1


def test_lines_know_their_origin():
    (source,) = for_fake_gpu(torch.tanh, ((64,), f32)).sources.values()
    (line,) = [line for line in source.lines if "libdevice.tanh" in line.text]
    assert line.origin.operator == "aten.tanh.default"


def test_an_unknown_architecture_is_named():
    with pytest.raises(ValueError, match="'h100' is not a GPU architecture"):
        compiled_for("h100", torch.tanh, ((64,), f32))


def test_without_triton_sources_print_and_running_says_what_to_install():
    script = """
import sys
sys.modules["triton"] = None
import torch, subgraph_lower
x = torch.ones(3)
assert subgraph_lower.lower(lambda x: x + 1, x, target="cpp")(x).tolist() == [2, 2, 2]
graph = subgraph_lower.lower(lambda x: x + 2, x, target="triton")
assert "tl.store" in graph.kernels[0].source
try:
    graph(x)
except subgraph_lower.BuildError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'triton>=3.6'" in done.stdout, done.stderr
