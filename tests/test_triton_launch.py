"""The GPU launch path. A stand-in for Triton's driver takes real binaries and interprets them."""

import multiprocessing
import subprocess
import sys
import threading

import pytest
import torch
import triton
from stand_in_gpu import stand_in
from triton_support import DEVICE, on_device, randn, recurrence

import subgraph_lower
from subgraph_lower import host_machine
from subgraph_lower.errors import BuildError, InternalError
from subgraph_lower.frontend.saving import graphs as saved_graphs
from subgraph_lower.runtime import cache
from subgraph_lower.runtime.triton import launch as triton_launch
from subgraph_lower.runtime.triton.compile import load_module
from subgraph_lower.runtime.triton.interpreter import interpret
from subgraph_lower.runtime.triton.variants import usual_variants

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.fixture
def driver(monkeypatch, tmp_path):
    return stand_in(monkeypatch, tmp_path)


@pytest.fixture
def builds(monkeypatch):
    made, build = [], triton_launch.build
    monkeypatch.setattr(triton_launch, "build", lambda *args: made.append(args) or build(*args))
    return made


def lower(function, *args, **options):
    return subgraph_lower.lower(function, *args, target="triton", **options)


def test_launches_go_to_the_tensors_device_and_its_current_stream(driver):
    x, driver.device = randn(20000), 1
    graph = lower(torch.sum, x)
    for _ in range(2):
        torch.testing.assert_close(graph(x), x.sum(), rtol=1e-4, atol=1e-3)
    assert [launch[:2] for launch in driver.launches] == [(100, 0)] * 4
    assert (driver.device, driver.loaded) == (1, 2)


def test_no_size_compiles_anything_after_loading(driver, builds):
    x = randn(200)
    graph = lower(torch.neg, x[:32].clone(), dynamic=True)
    for part in (x[:32], x[:33], x[:64], x[:199]):
        assert torch.equal(graph(part), -part)
        assert len(builds) == 2  # for round sizes, and for any
    assert driver.loaded == 2
    assert torch.equal(graph(x[1:33]), -x[1:33])
    assert len(builds) == 3  # for an address that is not aligned


def test_any_number_of_round_rows_takes_one_binary(driver, builds):
    x = randn(33, 64)
    torch._dynamo.mark_static(x, 1)
    graph = lower(lambda x: x.softmax(1), x, dynamic=True)
    for rows in (33, 16, 7):
        torch.testing.assert_close(graph(x[:rows].clone()), x[:rows].softmax(1))
    assert len(builds) == 1


def test_kernels_compile_at_the_same_time(driver, monkeypatch):
    together, compile = threading.Barrier(2, timeout=60), triton.compile
    monkeypatch.setattr(host_machine, "usable_cores", lambda: 2)
    monkeypatch.setattr(triton, "compile", lambda *args: (together.wait(), compile(*args))[1])
    function = lambda x: x.sin().mode().values.cos()
    torch.testing.assert_close(lower(function, x := randn(40))(x), function(x))


def test_a_new_size_costs_no_more_python_than_an_old_one(driver):
    graph = lower(torch.sum, randn(20000), dynamic=True)
    graph(randn(20000))
    driver.recording = []  # so that the interpreter's work is not counted

    def calls(x):
        events = []
        sys.setprofile(lambda frame, *_: events.append(frame.f_code.co_filename))
        graph(x)
        sys.setprofile(None)
        return sum("runtime/triton_" in file or file == "<string>" for file in events)

    assert 0 < calls(randn(30000)) == calls(randn(20000))


def test_a_fault_in_the_last_call_fails_a_forked_worker(driver, capfd):
    table, bad = randn(5), torch.tensor([1, 9])
    graph = lower(lambda table, i: table[i], table, bad)
    statuses = []
    for index in bad, bad % 5:
        worker = multiprocessing.get_context("fork").Process(target=graph, args=(table, index))
        worker.start()
        worker.join()
        statuses.append(worker.exitcode)
    assert statuses == [1, 0]
    assert capfd.readouterr().err.count("index out of range in an earlier run of k0") == 1


def test_a_fault_that_nothing_raised_fails_the_process_after_its_files_are_written(tmp_path):
    code = """if True:
        import sys, torch
        sys.modules["numpy"] = None
        from subgraph_lower.runtime.triton import faults
        from subgraph_lower.faults import Fault
        faults.watched_word("k0", torch.device("cpu")).tensor.fill_(Fault.BAD_INDEX)
        left_open = open(sys.argv[1], "w")
        left_open.write("kept")
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "log"], capture_output=True)
    assert b"index out of range in an earlier run of k0" in done.stderr
    assert (done.returncode, (tmp_path / "log").read_text()) == (1, "kept")


def test_a_saved_script_loads_rows_as_widely_as_a_fresh_one():
    graph = lower(lambda x: x.softmax(-1), randn(40, 64), dynamic=True)
    (source,) = graph._runner.compiled.sources.values()
    fresh, saved = source.script, saved_graphs._revived(saved_graphs._plain(source.script))
    variants = [list(map(usual_variants, script.launches)) for script in (fresh, saved)]
    assert variants[0] == variants[1] and len(variants[0][0]) == 2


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
    monkeypatch.setattr("subgraph_lower.schedule.gpu.plan._TUNED_ITERATIONS", 0)
    for _ in range(2):
        x = torch.zeros(3000)
        lower(lambda x: x.add_(1), x, mode="max-autotune")(x)
        assert torch.equal(x, torch.ones(3000))
        assert driver.launches[-1] == driver.timed[1]
        assert len(driver.timed) == len(set(driver.timed)) > 3


def test_autotuning_copies_a_tensor_with_its_gaps(driver, monkeypatch):
    monkeypatch.setattr("subgraph_lower.schedule.gpu.plan._TUNED_ITERATIONS", 0)
    whole = torch.zeros(3000, 2)
    lower(lambda x: x.add_(1), whole[:, 1], mode="max-autotune")(whole[:, 1])
    assert driver.timed and whole.sum(0).tolist() == [0, 3000]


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
