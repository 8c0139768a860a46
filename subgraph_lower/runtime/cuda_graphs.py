"""`mode="reduce-overhead"`: records a host function's launches once, and replays them in one call.

A CUDA graph has its addresses built in. So an input that stays where it is, as a weight does, is
used in place, and one that moves is copied to a fixed place first. Results are copied out, which
lets the user hold them for any time.
"""

from __future__ import annotations

import dataclasses
import logging
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from ..compat.functorch import is_wrapped
from ..compat.operators import has_storage
from ..ir import Buffer, Call, HostValue, Program, leaves
from . import memory
from .inputs import LastInputs
from .launch import Host, Launcher
from .triton.launch import GpuLauncher

_GPU, _cuda = "cuda", torch.cuda  # Tests put a stand-in here.
_MOST_RECORDINGS = 64  # for one function; calls with still other sizes launch their kernels
_MOST_SIZES = 1024  # that have been seen once
_CALLS_TO_SETTLE = 8  # at one address, after which an input that has moved is used in place again
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_WAITING = ("linalg", "cholesky", "ctc_loss", "histc", "segment_reduce", "assert_scalar", "_obs_fq")

_log = logging.getLogger("subgraph_lower")


class Recordable(NamedTuple):
    """What replaying needs to know of a program. The numbers are positions among its inputs."""

    device: torch.device
    tensors: tuple[int, ...]
    varying: tuple[int, ...]  # tensors with symbolic sizes
    numbers: tuple[int, ...]
    written: frozenset[int]


def recordable(program: Program) -> Recordable | None:
    """None if the program uses no GPU, or needs the host in the middle, which is logged."""
    inputs = list(enumerate(program.inputs))
    buffers = {n: each for n, each in inputs if isinstance(each, Buffer)}
    touched = [buffer for step in program.steps for buffer in (*step.reads, *step.writes)]
    devices = {buffer.device for buffer in (*touched, *buffers.values())}
    if not touched or not any(device.type == _GPU for device in devices):
        return None
    obstacles = [f"it uses {len(devices)} devices"] * (len(devices) > 1)
    obstacles += filter(None, (_obstacle(s) for s in program.steps if isinstance(s, Call)))
    if obstacles:
        _log.warning("the %s graph is not replayed as a CUDA graph: %s", program.name, obstacles[0])
        return None
    written = {buffer for step in program.steps for buffer in step.writes}
    if any(isinstance(step, Call) and step.barrier for step in program.steps):
        written.update(buffers.values())  # It may change any argument.
    is_static = lambda buffer: all(each.is_Integer for each in buffer.sizes + buffer.strides)
    return Recordable(
        devices.pop(),
        tuple(buffers),
        tuple(n for n, buffer in buffers.items() if not is_static(buffer)),
        tuple(n for n, _ in inputs if n not in buffers),
        frozenset(n for n, buffer in buffers.items() if buffer in written),
    )


def _obstacle(call: Call) -> str | None:
    name = call.origin.operator
    if call.programs:
        return f"the host drives {name}"
    if call.reason and getattr(call.target, "namespace", None) not in ("aten", "prims"):
        return f"{name} may do work on the host"
    tags = getattr(call.target, "tags", ())
    if torch.Tag.cudagraph_unsafe in tags:
        return f"{name} is tagged as unsafe to record"
    # A number or a sparse tensor, whose size is one, comes from the GPU.
    is_opaque = any(isinstance(each, HostValue) for each in leaves(call.results))
    reads_back, is_tagged = is_opaque and (call.reads or call.reason), _DATA_DEPENDENT & {*tags}
    has_mask = "index_put" in name and any(each.dtype == torch.bool for each in call.reads)
    if reads_back or is_tagged or has_mask or any(word in name for word in _WAITING):
        return f"{name} waits for the GPU"
    return None


@dataclasses.dataclass
class _Case:
    """Calls with the same sizes and numbers, on one stream."""

    layouts: LastInputs
    addresses: dict[int, int]  # of the inputs in the last call
    moving: dict[int, int] = dataclasses.field(default_factory=dict)  # calls since each last moved
    patience: int = _CALLS_TO_SETTLE
    recording: _Recording | None = None

    def follow(self, inputs: Sequence[Any], may_settle: bool) -> None:
        """Drops the recording if an input that it uses in place has moved, or others now stay."""
        now = {n: inputs[n].data_ptr() for n in self.addresses}
        moving = {n: calls + 1 for n, calls in self.moving.items()}
        moving |= {n: 0 for n, address in now.items() if address != self.addresses[n]}
        if may_settle and max(moving.values(), default=0) >= self.patience:
            moving = {n: calls for n, calls in moving.items() if calls < self.patience}
            self.patience *= 4  # or an input that moves now and then would use up the recordings
        if moving.keys() != self.moving.keys():
            self.recording = None
        self.addresses, self.moving = now, moving


class Replayer:
    """Stands for `host`. The first call of a case runs it, which compiles; the second records."""

    def __init__(self, host: Host, facts: Recordable, launchers: Iterable[Launcher]) -> None:
        self._host, self._facts = host, facts
        self._checking = [x for x in launchers if isinstance(x, GpuLauncher) and x.checks]
        self._cases: dict[Any, _Case] = {}
        self._pools: dict[Any, _Recording] = {}  # by stream: the last, whose memory the next shares
        self._recordings_left = _MOST_RECORDINGS
        self._lock = threading.Lock()  # from copying the inputs in to copying the results out

    def __call__(self, inputs: list[Any]) -> Any:
        with self._lock:
            if recording := self._recording_for(inputs):
                self._raise_earlier_faults()
                outputs = recording.replay(inputs)
                inputs.clear()
                return outputs
        return self._host(inputs)

    def _raise_earlier_faults(self) -> None:
        for launcher in self._checking:
            launcher.raise_earlier_fault()

    def _recording_for(self, inputs: list[Any]) -> _Recording | None:
        facts = self._facts
        tensors, numbers = [inputs[n] for n in facts.tensors], [inputs[n] for n in facts.numbers]
        is_simple = all(type(number) in (int, bool, type(None)) for number in numbers)
        may_have_tangents = forward_ad._current_level >= 0
        if not is_simple or may_have_tangents or _cuda.is_current_stream_capturing():
            return None
        stream = _cuda.current_stream(facts.device)
        sizes = [inputs[n].shape for n in facts.varying]
        key = stream, torch.is_inference_mode_enabled(), *numbers, *sizes
        if (case := self._cases.get(key)) is None:
            if len(self._cases) < _MOST_SIZES and all(map(_is_plain_memory, tensors)):
                addresses = {n: inputs[n].data_ptr() for n in facts.tensors}
                self._cases[key] = case = _Case(LastInputs(), addresses)
                case.layouts.remember(*tensors)
            return None
        if not case.layouts.match(*tensors):  # The host function converts them, or says why not.
            return None
        case.follow(inputs, may_settle=self._recordings_left > _MOST_RECORDINGS // 2)
        if _would_part_aliases(inputs, facts, case.moving):
            return None
        if case.recording is None and self._recordings_left:
            case.recording = self._record(inputs, set(case.moving), stream)
        return case.recording

    def _record(self, inputs: list[Any], moving: set[int], stream: Any) -> _Recording | None:
        _cuda.synchronize(self._facts.device)
        self._raise_earlier_faults()  # or a launcher would, in the middle of the recording
        try:
            made = _Recording(self._host, inputs, self._facts, moving, self._pools.get(stream))
        except RuntimeError as error:  # Nothing has run, so the host function still can.
            _log.warning("a CUDA graph could not be recorded, so kernels are launched: %s", error)
            self._recordings_left = 0
            _cuda.set_stream(stream)  # If the capture fails as it ends, torch stays on ours.
            return None
        self._recordings_left -= 1
        self._pools[stream] = made
        return made


def _is_plain_memory(x: Any) -> bool:
    is_dense = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    is_dense = is_dense and has_storage(x) and not is_wrapped(x)
    return is_dense and not (x.is_neg() or x.is_conj() or x._is_zerotensor())


def _would_part_aliases(inputs: Sequence[Any], facts: Recordable, moving: Iterable[int]) -> bool:
    """Whether a written input that must be copied shares its storage with another input."""
    if not (copied := facts.written.intersection(moving)):
        return False
    storages = [_storage_of(inputs[n]) for n in facts.tensors]
    return any(storages.count(_storage_of(inputs[n])) > 1 for n in copied)


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Result(NamedTuple):
    """Where one output lies: in an input, or in the copy of one of the graph's own storages."""

    is_input: bool
    base: int
    layout: tuple[Any, ...] | None  # None for the base itself


class _Recording:
    def __init__(
        self,
        host: Host,
        inputs: Sequence[Any],
        facts: Recordable,
        moving: set[int],
        earlier: _Recording | None,
    ) -> None:
        """Graphs of one stream share their memory, since no result stays in it."""
        places = {n: _like(inputs[n]) for n in sorted(moving)}
        self._places = {n: _each_element_once(place) for n, place in places.items()}
        self._written = sorted(facts.written & moving)
        given = [places.get(n, each) for n, each in enumerate(inputs)]
        self._graph = _cuda.CUDAGraph()
        with _cuda.device(facts.device):
            self._side: Any = earlier._side if earlier else _cuda.Stream()
            pool = earlier._graph.pool() if earlier else None
            with _cuda.graph(self._graph, pool, self._side, capture_error_mode="thread_local"):
                outputs = host(list(given))
        self._storages: list[torch.Tensor] = []
        self._container = type(outputs)
        known: dict[int, _Result] = {}
        for output in outputs:
            if isinstance(output, torch.Tensor) and id(output) not in known:
                known[id(output)] = self._locate(output, {n: given[n] for n in facts.tensors})
        self._results = [known.get(id(output), output) for output in outputs]

    def _locate(self, output: torch.Tensor, given: dict[int, torch.Tensor]) -> _Result:
        if same := [n for n, each in given.items() if each is output]:
            return _Result(True, same[0], None)
        storage, offset = _storage_of(output), int(output.storage_offset())
        starts = {n: int(x.storage_offset()) for n, x in given.items() if _storage_of(x) == storage}
        if is_input := bool(starts):  # Of several in one storage, the nearest below holds it.
            number = min(starts, key=lambda n: (starts[n] > offset, offset - starts[n]))
            base, offset = given[number], offset - starts[number]
        else:
            stored = list(map(_storage_of, self._storages))
            if storage not in stored:
                stored.append(storage)
                self._storages.append(output.new_empty(0).set_(output.untyped_storage()))
            base = self._storages[number := stored.index(storage)]
        if base.dtype != output.dtype or not _is_plain_memory(output):
            raise RuntimeError("a result is not a plain view of its memory")
        return _Result(is_input, number, (tuple(output.shape), output.stride(), offset))

    def replay(self, inputs: Sequence[Any]) -> Any:
        moved = {n: _each_element_once(inputs[n]) for n in self._places}
        _copy(list(self._places.values()), list(moved.values()))
        self._graph.replay()
        copies = list(map(torch.empty_like, self._storages))
        _copy(
            copies + [moved[n] for n in self._written],
            self._storages + [self._places[n] for n in self._written],
        )

        def rebuilt(result: Any) -> Any:
            if not isinstance(result, _Result):
                return result
            base = (inputs if result.is_input else copies)[result.base]
            return memory.view(base, *result.layout) if result.layout else base

        return self._container(map(rebuilt, self._results))


def _like(tensor: torch.Tensor) -> torch.Tensor:
    shape, strides = tensor.shape, tensor.stride()
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)


def _each_element_once(tensor: torch.Tensor) -> torch.Tensor:
    """A view that autograd does not know of, without the repeats of an expanded tensor."""
    strides = tensor.stride()
    sizes = tuple(size if step else min(size, 1) for size, step in zip(tensor.shape, strides))
    return memory.view(tensor, sizes, strides, 0)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
