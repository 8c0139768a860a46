"""Programs that `aot_compile` saves, and modules that `torch.export` takes."""

import enum
import io
import json
import pickletools
import platform
import re

import pytest
import saved_programs as programs
import torch
from saved_programs import STORED, arguments, assert_like_eager, load, save
from torch import nn

from subgraph_lower import SubgraphLowerError, associative_scan, counters, host_machine
from subgraph_lower.frontend.saving import container, references
from subgraph_lower.frontend.saving.functions import SavedFunction
from subgraph_lower.machine import SSE2

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is built for x86-64")


@pytest.fixture
def without_a_compiler(monkeypatch, tmp_path):
    def remove():
        torch.compiler.reset()
        counters.reset()
        monkeypatch.setenv("CXX", "no-such-compiler")
        monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path / "empty"))

    return remove


def wave(x):
    return x.sin() * 2


def our_part(path):
    data = path.read_bytes()
    first = re.search(rb"subgraph_lower program (\d+) \w+\n", data)
    return data[first.start() : first.end() + int(first[1])]


@pytest.mark.parametrize("name", ["attention", "loop"])
@pytest.mark.sampled(1)
def test_a_saved_program_trains_at_other_sizes(name, tmp_path, without_a_compiler):
    function, (x, w) = getattr(programs, name), arguments()
    torch._dynamo.mark_dynamic(x, 0)
    save(function, (x, w), tmp_path / "program")
    without_a_compiler()
    assert_like_eager(load(tmp_path / "program"), function, *arguments(11))
    assert "graphs" not in counters.snapshot()


def layer(x, weight):
    return x * weight.softmax(0)


def test_a_saved_program_prepares_the_weights_that_it_is_given(tmp_path, without_a_compiler):
    x, weight = torch.randn(3, 5), nn.Parameter(torch.randn(5))
    with torch.no_grad():
        save(layer, (x, weight), tmp_path / "program", freezing=True)
        without_a_compiler()
        loaded, weight = load(tmp_path / "program"), nn.Parameter(torch.randn(5))
        for _ in range(2):
            assert_like_eager(loaded, layer, x, weight.mul_(2))
    assert b"_prepared(" in our_part(tmp_path / "program")


def scaled_loop(x, w, scale=2):
    return programs.loop(x, w) * scale + SHIFT


SHIFT = 1


def test_a_saved_program_checks_python_values_and_the_grad_mode(tmp_path):
    args = arguments()
    with torch.no_grad():
        save(scaled_loop, args, tmp_path / "program")
    with open(tmp_path / "program", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file, f_globals=globals())
        file.seek(0)
        shifted = torch.compiler.load_compiled_function(file, f_globals=globals() | {"SHIFT": 5})
    with pytest.raises(RuntimeError, match="grad_mode"):
        loaded(*args)
    with torch.no_grad():
        torch.testing.assert_close(loaded(*args), scaled_loop(*args))
        with pytest.raises(RuntimeError, match="scale"):
            loaded(*args, scale=10)
        with pytest.raises(RuntimeError, match="SHIFT"):
            shifted(*args)


def add(x, y):
    return x + y


def test_sizes_are_checked_even_where_torchs_guards_were_dropped(tmp_path):
    only_tensors = {"guard_filter_fn": torch.compiler.keep_tensor_guards_unsafe}
    save(add, (torch.ones(9), torch.ones(9)), tmp_path / "program", dynamic=True, **only_tensors)
    loaded = load(tmp_path / "program")
    assert loaded(torch.ones(20), torch.ones(20)).sum() == 40
    with pytest.raises(RuntimeError, match=r"sizes \(2000,\)|saved for"):
        loaded(torch.ones(2000), torch.ones(3))


@needs_x86
def test_a_processor_that_lacks_an_instruction_set_refuses(tmp_path, monkeypatch):
    old = host_machine.processor()._replace(features=SSE2, extensions=frozenset())
    monkeypatch.setattr(host_machine, "processor", lambda: old)
    save(wave, (torch.ones(9),), tmp_path / "program", machine="avx512")  # which it can build
    with pytest.raises(SubgraphLowerError, match=r"machine='avx512'.* has no .*avx512f"):
        load(tmp_path / "program")


def test_a_build_for_the_host_needs_all_of_its_extensions(tmp_path, monkeypatch):
    host = host_machine.processor()
    monkeypatch.delenv("SUBGRAPH_LOWER_CXXFLAGS", raising=False)
    monkeypatch.setattr(host_machine, "processor", lambda: host._replace(extensions={"gfni_2"}))
    save(wave, (torch.ones(9),), tmp_path / "program")
    monkeypatch.undo()
    with pytest.raises(SubgraphLowerError, match="has no gfni_2"):
        load(tmp_path / "program")


def test_damage_another_torch_and_a_later_format_are_named(monkeypatch):
    deserialize, data = SavedFunction.deserialize_compile_artifacts, container.pack({}, (), "host")
    for damaged in (b"", data[:30], data[:-1], data.replace(b"host", b"hose")):
        with pytest.raises(SubgraphLowerError, match="truncated"):
            deserialize(damaged)
    with monkeypatch.context() as patch, pytest.raises(SubgraphLowerError, match=r"torch 9\.9"):
        patch.setattr(torch, "__version__", "9.9")
        deserialize(data)
    monkeypatch.setattr(container, "FORMAT", 0)
    with pytest.raises(SubgraphLowerError, match="has format 1"):
        deserialize(data)


def test_a_truncated_file_is_named(tmp_path):
    save(wave, (torch.ones(9),), tmp_path / "program")
    (tmp_path / "program").write_bytes((tmp_path / "program").read_bytes()[:-5000])
    with pytest.raises(Exception, match="truncated"):
        load(tmp_path / "program")


@needs_x86
def test_a_program_in_format_1_still_loads(without_a_compiler):
    header = json.loads(our_part(STORED).split(b"\n")[1])
    assert (header["format"], header["machine"]) == (1, "x86-64")
    without_a_compiler()
    if (header["torch"], header["Python"]) != tuple(container._system().values())[:2]:
        with pytest.raises(SubgraphLowerError, match=r"was saved with (torch|Python)"):
            SavedFunction.deserialize_compile_artifacts(our_part(STORED))
        return
    for rows in (3, 40):
        assert_like_eager(load(STORED), programs.recurrence, *arguments(rows))


@needs_x86
@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_loops_and_attention_in_format_1_still_train(target, without_a_compiler):
    path = STORED.with_name(f"format_1_{target}.bin")
    header = json.loads(our_part(path).split(b"\n")[1])
    if any(header[part] != ours for part, ours in container._system().items()):
        pytest.skip(f"it was saved with torch {header['torch']} and Python {header['Python']}")
    if target == "triton":
        pytest.importorskip("triton")
    without_a_compiler()
    assert_like_eager(load(path), programs.mixture, *arguments(9))
    assert "graphs" not in counters.snapshot()


def test_our_part_is_plain_data(tmp_path):
    save(programs.recurrence, arguments(), tmp_path / "program")
    payload = our_part(tmp_path / "program").split(b"\n", 2)[2]
    assert not [op for op, _, _ in pickletools.genops(payload) if "GLOBAL" in op.name]


def test_the_helpers_of_format_1_keep_their_names():
    names = """
        cond switch invoke while_loop while_loop_stacked scan map_rows sequential_scan steps
        steps_back scalar_on flex_attention_unfused flex_attention_backward_unfused enter_stream
        leave_stream
    """
    assert set(names.split()) <= references.HELPERS.keys()


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.function(x, self.w)


def gated(x, w):
    combine = lambda a, b: torch.maximum(a, b) + 0 * w
    decayed = associative_scan(programs.affine, ((x * w).sigmoid(), x), 0)
    return associative_scan(combine, decayed[1], 0, reverse=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [gated, programs.attention, programs.loop])
@pytest.mark.sampled(2)
def test_export_gives_a_program_that_trains_and_saves(function, dynamic):
    module, shapes = Calls(function), ({0: torch.export.Dim.DYNAMIC},) if dynamic else None
    program = torch.export.export(module, (torch.randn(6, 4),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions({}), file := io.BytesIO())
    assert "subgraph_lower" not in program.graph_module.code
    x = torch.randn(9 if dynamic else 6, 4, requires_grad=True)
    assert_like_eager(program.module(), module, x)
    assert_like_eager(torch.export.load(io.BytesIO(file.getvalue())).module(), module, x)


class Direction(enum.Enum):
    UP, DOWN = 1, 2


def moved(x, direction):
    return x + 1 if direction is Direction.UP else x - 1


def test_a_saved_program_refuses_another_member_of_an_enum(tmp_path):
    save(moved, (x := torch.ones(3), Direction.UP), tmp_path / "program")
    loaded = load(tmp_path / "program")
    assert_like_eager(loaded, moved, x, Direction.UP)
    with pytest.raises(RuntimeError, match="direction"):
        loaded(x, Direction.DOWN)
