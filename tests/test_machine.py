"""The option `machine`, and what is found out about the host."""

import platform

import pytest
import torch

import subgraph_lower
from subgraph_lower import BuildError, host_machine
from subgraph_lower.machine import AVX2, AVX512, MACHINES
from subgraph_lower.options import parse_options
from subgraph_lower.testing import check

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86-64 flags")
FOREIGN = "neon" if platform.machine() == "x86_64" else "avx2"


def softmax(x):
    return (x * 2).softmax(-1)


def pretend(monkeypatch, **facts):
    processor = host_machine.processor()._replace(**facts)
    monkeypatch.setattr(host_machine, "processor", lambda: processor)


@pytest.mark.parametrize("name", ["avx2", "avx512", "neon", "h100"])
def test_a_named_machine_lowers_alike_on_any_host(name, monkeypatch):
    x = torch.randn(300, 5000)
    kernels = lambda: subgraph_lower.lower(softmax, x, machine=name).kernels
    here = kernels()
    pretend(monkeypatch, features=AVX512, caches=(1024, 2048, 4096))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", "-march=x86-64")
    monkeypatch.setenv("CXX", "/no/compiler")
    assert [kernel.source for kernel in here] == [kernel.source for kernel in kernels()]
    assert here[0].target == ("triton" if MACHINES[name].is_gpu else "cpp")


def test_code_for_another_machine_is_evaluated_but_not_run():
    x = torch.randn(5, 37)
    check(softmax, x, machine=FOREIGN, kernels=1)
    compiled = torch.compile(softmax, backend="subgraph_lower", options={"machine": FOREIGN})
    with pytest.raises(Exception, match=f"machine='{FOREIGN}'.* has no (asimd|avx)"):
        compiled(x)


@on_x86
def test_flags_that_widen_the_host_are_an_error_and_not_an_illegal_instruction(monkeypatch):
    pretend(monkeypatch, features=AVX2)
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", "-march=x86-64-v4")
    with pytest.raises(BuildError, match=r"SUBGRAPH_LOWER_CXXFLAGS.*has no avx512bw"):
        check(softmax, torch.randn(5, 37), targets=["cpp"])


@on_x86
def test_kernels_are_built_for_the_named_machine(monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", "-march=x86-64-v3")
    x = torch.randn(64)
    assert "%zmm" in subgraph_lower.lower(torch.neg, x, machine="avx512").kernels[0].assembly()
    narrow = check(torch.neg, x, machine="x86-64", targets=["cpp"])
    assert "%ymm" not in narrow.kernels[0].assembly()


@pytest.mark.parametrize(
    ("flags", "lanes", "registers", "bf16"),
    [
        ("-O1", 16, 32, True),
        ("-mno-avx512bf16", 16, 32, False),
        ("-mno-avx512f", 8, 16, False),
        ("-march=x86-64-v3", 8, 16, False),
        ("-march=armv8.6-a+bf16", 4, 32, True),
    ],
)
def test_flags_narrow_the_host(flags, lanes, registers, bf16, monkeypatch):
    pretend(monkeypatch, features=MACHINES["zen4"].features)
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", flags)
    host = parse_options().machine_for("cpp")
    assert (host.lanes, host.registers, host.has_bf16_dot) == (lanes, registers, bf16)


def test_a_machine_of_one_kind_leaves_the_other_target_to_the_host():
    assert parse_options({"machine": "a100"}).machine_for("cpp").name == "host"
    assert parse_options({"machine": "neon"}).machine_for("triton").is_gpu
    with pytest.raises(ValueError, match="Did you mean 'avx512'"):
        parse_options({"machine": "avx-512"})


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}),
        (
            "2:cpu,cpuacct:/docker/1\n1:memory:/docker/1",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_cores_and_memory_are_those_of_the_container(own, files, tmp_path, monkeypatch):
    memory = dict.fromkeys(["pod/job/memory.max", "memory/memory.limit_in_bytes"], "1048576")
    monkeypatch.setattr(host_machine.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(host_machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(host_machine, "_OWN_GROUPS", tmp_path / "own")
    assert host_machine.usable_cores() == 64 and host_machine.memory_bytes() > 2**20
    for name, text in {"own": own, **files, **memory}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (host_machine.usable_cores(), host_machine.memory_bytes()) == (3, 2**20)


def test_fusion_fits_the_machines_cache():
    """Weights of 200 KB stay in a cache of 1 MB while rows go past, but not in one of 512 KB."""
    args = torch.randn(1000, 400), torch.randn(400, 128)
    fused = lambda machine: subgraph_lower.lower(
        lambda x, w: softmax(x @ w), *args, machine=machine, matmul="own"
    ).ir("fuse")
    assert ["local mm" in fused(machine) for machine in ("avx512", "avx2")] == [True, False]
