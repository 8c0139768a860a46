"""Functions saved as libraries, built by a plain compiler and called from C."""

import os
import random
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from emulators import ARM_COMPILER, ARM_EMULATOR
from library_support import SANITIZED, Library, ReturnCode
from process_support import run
from random_programs import EDGES, LARGE, SMALL, IndexingProgram, RandomProgram
from torch import nn, randn

import subgraph_lower
from subgraph_lower import FallbackError, SubgraphLowerError, lower
from subgraph_lower.cli.commands import main

ROOT = Path(__file__).parent.parent
NEAR = {"rtol": 1e-4, "atol": 1e-4}


def need(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"{missing[0]} is not installed")


class Everything(nn.Module):
    """A convolution, attention, a loop, and functions that C would take from libm."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(3, 16, 3, padding=1), nn.BatchNorm1d(16)).eval()
        self.cell, self.gain = nn.GRUCell(16, 8), torch.tensor([3e9, 1.0, -7e20])

    def forward(self, sound, state):
        x = self.front(sound).transpose(1, 2)
        x = x + subgraph_lower.flex_attention(x[:, None], x[:, None], x[:, None])[:, 0]
        step = lambda h, now: (h := self.cell(now, h), h.norm(dim=1))
        last, norms = subgraph_lower.scan(step, state, x.transpose(0, 1))
        state.copy_(last)
        loud = sound[0, :, 0] * self.gain
        return norms, loud.sin(), loud.fmod(0.37)


def everything(folder, length=21, **options):
    args = randn(2, 3, length), randn(2, 8)
    return Library(folder, Everything(), *args, **options).check(*args, **NEAR)


def test_a_model_needs_nothing_but_memcpy(tmp_path):
    library = everything(tmp_path, flags=("-O2", "-march=native", "-Wall", "-Wextra", "-Werror"))
    assert not library.needs()
    assert (
        "const float *sound," in library.header and "float32[2, 3, 21], is read" in library.header
    )
    assert " float *state," in library.header and "[2, 8], is updated in place" in library.header
    symbols = [
        line.split()[1:] for line in run("nm", "--defined-only", tmp_path / "model.o").splitlines()
    ]
    assert {name for kind, name in symbols if kind.isupper()} == {
        *("model", "model_message", "model_workspace_bytes")
    }
    assert not [name for kind, name in symbols if kind in "bd"]  # no variable, so no state


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_for_an_arm_board(dynamic, tmp_path):
    need(ARM_COMPILER, ARM_EMULATOR)
    how = {"cxx": ARM_COMPILER, "flags": ("-O2", "-static"), "runner": [shutil.which(ARM_EMULATOR)]}
    assert not everything(tmp_path, machine="neon", dynamic=dynamic, **how).needs()


@pytest.mark.slow
@pytest.mark.parametrize("cxx", ["g++", "clang++"])
@pytest.mark.parametrize("machine", ["host", "x86-64", "avx2", "avx512"])
@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O3 -march=native"])
def test_any_compiler_builds_it_for_any_processor(cxx, machine, flags, tmp_path):
    need(cxx)
    library = everything(tmp_path, cxx=cxx, machine=machine, flags=flags.split())
    assert flags == "-O0" or not library.needs()


def test_dynamic_sizes_and_bad_indices_give_codes(tmp_path):
    def lookup(table, rows):
        if table.size(1) % 2 == 0:
            table = table.softmax(0).cumsum(1).flip(0)
        return table[rows] * table.sum()

    table, rows = randn(5, 6), torch.tensor([4, 0, 1])
    library = Library(tmp_path, lookup, table, rows, dynamic=True, flags=SANITIZED)
    assert "float32[rows_size0, table_size1], is written" in library.header
    library.check(table, rows).check(randn(3000, 70), torch.arange(99), **NEAR)
    refusals = {
        "code 1: an index is out of range": (table, rows + 1),
        r"code -\d+: .*table_size1 % 2\) == 0": (randn(5, 7), rows),
        r"code -\d+: .*rows_size0 >= 2": (table, rows[:1]),
    }
    for message, (a, b) in refusals.items():
        with pytest.raises(ReturnCode, match=message):
            library([a, b, randn(len(b), a.size(1))])


def test_only_the_marked_sizes_are_dynamic(tmp_path):
    torch._dynamo.mark_dynamic(x := randn(5, 6), 0, min=3, max=40)
    header = lower(lambda x: x * 2, x).save_library(tmp_path, "twice").read_text()
    assert "float32[x_size0, 6]" in header and "x_size0 >= 3\n//   x_size0 <= 40\n" in header


def with_threads(x, q):
    mixed = F.scaled_dot_product_attention(q[:, :, :1], q, q)
    return x.softmax(1).cumsum(1) - x.sum(0), mixed


@pytest.mark.parametrize(
    "flags", [("-O1", "-march=native"), pytest.param(SANITIZED, marks=pytest.mark.slow)]
)
def test_threads_share_the_workspace_under_openmp(flags, tmp_path):
    args = randn(40, 30_000), randn(1, 3, 9000, 16)
    library = Library(tmp_path, with_threads, *args, flags=(*flags, "-fopenmp"))
    assert "sl::Arena" in library.source and "GOMP_parallel" in library.needs()
    for threads in "1", "5", "40":
        environment = {"OMP_NUM_THREADS": threads, "OMP_WAIT_POLICY": "passive"}
        library.check(*args, environment=environment, **NEAR)


def test_results_of_every_kind(tmp_path):
    weight = randn(4, 9)[:, ::2].t()

    def function(x, options, unused, count):
        doubled, old = x * options["scale"], count.clone()
        count += 1
        named = {"again": doubled, "none": None, "view": doubled[1:], "empty": x[:0]}
        return x.t(), x > 0, doubled, named, weight, x, old, count, x.bfloat16() + 1, x.size(0)

    args = randn(4, 3).t(), {"scale": 3}, randn(2), torch.tensor(5)
    Library(tmp_path, function, *args, flags=SANITIZED).check(*args)


def test_branches_and_open_loops(tmp_path):
    def function(x, w):
        y = torch.cond(x.sum() > 0, lambda x: (x @ w).tanh(), lambda x: x.cumsum(0) * 2, [x])
        goes_on = lambda n, y: y.abs().sum() < 1000
        return torch.while_loop(goes_on, lambda n, y: (n + 1, y * 1.5), (torch.tensor(0), y + 0))

    x, w = torch.rand(6, 4), randn(4, 4)
    Library(tmp_path, function, x, w, flags=SANITIZED).check(x, w, **NEAR).check(-x, w, **NEAR)


def test_a_recurrent_layer_takes_any_length(tmp_path):
    torch._dynamo.decorators.mark_unbacked(x := randn(9, 1, 3), 0)
    with torch.no_grad():
        library = Library(tmp_path, nn.GRU(3, 4), x)
    assert "was 9 when traced" in library.header
    library.check(randn(1, 1, 3), **NEAR).check(randn(40, 1, 3), **NEAR)


def test_an_lstm_that_torch_would_run_faster_is_saved(tmp_path):
    with torch.no_grad():
        lower(nn.LSTM(3, 256), randn(5, 40, 3)).save_library(tmp_path, "model")


def test_arithmetic_on_sizes(tmp_path):
    def function(x, measured):
        length = measured.size(0)
        y = torch.cond(length > 6, torch.sin, lambda x: x.cumsum(0), [x])
        return y / (length / 2), F.scaled_dot_product_attention(*[x[None, None]] * 3)

    with torch.no_grad():
        library = Library(tmp_path, function, randn(5, 3), randn(4), dynamic=True)
    assert "[measured_size0], is not used" in library.header
    library.check(randn(5, 3), randn(4), **NEAR).check(randn(2, 7), randn(9), **NEAR)


def test_complex_numbers_are_pairs(tmp_path):
    rates, mixing = randn(4, dtype=torch.cfloat) / 4, randn(4, 3, dtype=torch.cfloat).t()

    def function(x, state):
        last, states = subgraph_lower.scan(lambda h, now: (h * rates + now, h), state, x)
        state.copy_(last)
        return (states @ mixing.t()).real, states.conj(), mixing

    args = randn(9, 4), randn(4, dtype=torch.cfloat)
    library = Library(tmp_path, function, *args, flags=SANITIZED).check(*args, **NEAR)
    assert "float32[4, 2], is updated in place" in library.header


def test_what_eager_checks_gives_codes(tmp_path):
    def function(matrix, choice):
        torch._assert_async(choice.sum() < 4, 'too "much"\n??/')
        return torch.linalg.solve(matrix, F.one_hot(choice, 3)[0].float()).topk(2)

    matrix, choice = torch.eye(3) * 3 + torch.rand(3, 3), torch.tensor([1, 0])
    library = Library(tmp_path, function, matrix, choice).check(matrix, choice, **NEAR)
    refusals = {
        "a matrix is singular": (matrix * 0, choice),
        "smaller than num_classes": (matrix, choice * 3),
        re.escape('too "much"\n??/'): (matrix, choice + 2),
    }
    for message, args in refusals.items():
        with pytest.raises(ReturnCode, match=message):
            library([*args, randn(2), choice])


def test_a_transformer_layer(tmp_path):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), randn(1, 5, 16)
    with torch.no_grad():
        Library(tmp_path, layer, x).check(x, **NEAR)
    assert torch.backends.mha.get_fastpath_enabled()


def test_the_manual_goes_from_training_to_a_c_program(tmp_path, monkeypatch):
    need("cmake", "cc")
    page = (ROOT / "docs/deploying.md").read_text(encoding="utf-8")
    commands, declared = re.search(
        r"to a C program\n.*?```sh\n(.*?)```.*?```c\n(.*?)```", page, re.DOTALL
    ).groups()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    paths = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": ROOT}
    printed = run("sh", "-ec", commands, **paths)
    assert float(re.findall(r"has (\S+)% of", printed)[-1]) < 1
    assert declared in (tmp_path / "pedal_library/pedal.h").read_text()
    assert run("pedal_build/example").startswith("all went well")
    play, _, state = runpy.run_path("examples/pedal.py")["deployed"]()
    dry, wet = (torch.from_file(f"{name}.raw", size=640) for name in ("dry", "wet"))
    with torch.no_grad():
        torch.testing.assert_close(wet, play(dry, state), **NEAR)


def test_large_weights_are_not_text(tmp_path):
    layer, x, folder = nn.Linear(700, 600), randn(3, 700), tmp_path / "a folder"
    Library(folder, layer, x).check(x, **NEAR)
    assert (folder / "model_weights.cpp").stat().st_size < 1000
    run("g++", "-c", folder / "model_weights.cpp", cwd=tmp_path)  # from anywhere
    lower(nn.Linear(700, 2), x).save_library(folder, "model")
    assert not list(folder.glob("*.bin"))


def test_large_weights_survive_link_time_optimisation(tmp_path):
    need("cmake")
    with torch.no_grad():
        lower(nn.Embedding(700, 600), torch.tensor(3)).save_library(tmp_path, "model")
    run("cmake", "-B", "built", "-DCMAKE_INTERPROCEDURAL_OPTIMIZATION=ON", cwd=tmp_path)
    run("cmake", "--build", "built", cwd=tmp_path)
    assert run(tmp_path / "built/example").startswith("all went well")


def test_the_users_names_stay_text(tmp_path):
    def function(int, linux, größe, SL_BYTES, workspace, I):  # noqa: E741
        return int + linux + größe + SL_BYTES + workspace + sum(I.values())  # */ ??/

    args = *randn(5, 2), {"a\n#error */\\": randn(2), 'b"??/': randn(2)}
    library = Library(tmp_path, function, *args).check(*args)
    assert "größe: float32[2]" in library.header
    run("gcc", "-std=c11", "-pedantic", "-Wall", "-Werror", "-c", "example.c", cwd=tmp_path)
    for name in "a b", "x;", "1x", "../x", "int", "main", "", "exp", "features":
        with pytest.raises(ValueError, match="library"):
            lower(torch.neg, args[0]).save_library(tmp_path, name)


class Counting(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.calls = how, 0
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        if self.how == "total":
            self.total.add_(x)
        else:
            self.calls += 1
        return x + self.total * self.calls


def spectrum(x):
    return torch.fft.rfft(x).abs() * 2


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (spectrum, FallbackError, r"(?s)_fft_r2c.*test_libraries.py:\d+: return torch.fft.rfft"),
        (Counting("total"), SubgraphLowerError, "changes .*total.*keeps no state"),
        (Counting("calls"), SubgraphLowerError, "changes .*keeps no state"),
        (lambda x: x * random.uniform(0, 1), SubgraphLowerError, "Python's `random`"),
        (lambda x: (x + 1, "text"), SubgraphLowerError, "only tensors and numbers"),
    ],
)
def test_what_a_library_cannot_hold_is_refused(function, error, message, tmp_path):
    with pytest.raises(error, match=message):
        lower(function, randn(3)).save_library(tmp_path, "model")
    assert not list(tmp_path.iterdir())


def test_the_users_own_files_are_not_replaced(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="CMakeLists"):
        lower(torch.neg, randn(3)).save_library(tmp_path, "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_two_libraries_from_the_command_line_link_together(tmp_path, capsys):
    (script := tmp_path / "first.py").write_text(
        "import torch\n"
        "def double(x): return torch.exp(x) * 2\n"
        "def made(): return double, torch.randn(4)\n"
        "def refused(): return torch.fft.rfft, torch.randn(4)\n"
    )
    command = ["library", str(script), "made", str(tmp_path)]
    assert main([*command, "--name", "second", "--dynamic"]) == main(command) == 0
    sources = sorted(tmp_path.glob("*.cpp"))
    run("g++", "-march=native", *sources, "-x", "c", "example.c", cwd=tmp_path)
    assert len(sources) == 4 and run(tmp_path / "a.out") == "all went well\nresult[0] = 2\n"
    for maker, message in ("absent", "defines no function"), ("refused", "only torch can run"):
        assert main([*command[:2], maker, str(tmp_path)]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_under_the_address_sanitizer(seed, tmp_path):
    if seed % 3:
        program = RandomProgram(seed, SMALL if seed % 2 else LARGE, length=6 + seed % 7)
    else:
        program = IndexingProgram(seed, EDGES, 4 + seed % 5)
    print(program.source)
    flags = *SANITIZED, *["-fopenmp"] * (seed % 4 == 0)
    inputs = [x.contiguous() for x in program.inputs()]
    library = Library(tmp_path, program.function(), *inputs, flags=flags, dynamic=seed % 5 < 2)
    library.check(*inputs, environment={"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"})
