"""Follows a `Script`: on a GPU with compiled binaries, and on the CPU in Triton's interpreter."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import BuildError
from ..ir.faults import raise_fault
from ..launches import Launch, Script
from . import cache
from .launch import Launcher
from .triton_compile import (
    Sizes,
    Variant,
    argument_types,
    build,
    constants_for,
    load_module,
    require_triton,
    span_of,
    value_of,
    variant_for,
)

_MOST_REMEMBERED = 1024  # combinations of sizes, for each kernel
_fault_words: list[_FaultWord] = []  # never freed, since a kernel in flight may yet write one


def triton_launcher(
    name: str, text: str, script: Script, device: torch.device, tunes: bool
) -> Launcher:
    if device.type == "cpu":
        return InterpretedLauncher(name, text, script)
    return GpuLauncher(name, text, script, device, tunes)


def check_faults() -> None:
    """Waits for GPU kernels, and raises if one has met a bad index or an integer division by zero.

    Without this, the error is raised by a later call of the function that it happened in.
    """
    for device in {word.device for word in _fault_words if word.device.type == "cuda"}:
        torch.cuda.synchronize(device)
    for word in _fault_words:
        word.check()


class _FaultWord:
    """In pinned host memory, which a GPU can write and the host can read without waiting."""

    def __init__(self, where: str, device: torch.device) -> None:
        self.where, self.device = where, device
        pinned = device.type == "cuda"
        self.tensor = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
        self._cell = self.tensor.numpy().data

    def check(self) -> None:
        if faults := self._cell[0]:
            self._cell[0] = 0
            raise_fault(faults, self.where)


def _named_sizes(script: Script, values: Sequence[int]) -> Sizes:
    return {symbol.name: value for symbol, value in zip(script.sizes, values)}


def _workspace(script: Script, sizes: Sizes) -> list[tuple[int, torch.dtype]]:
    return [(max(value_of(buffer.span, sizes), 0), buffer.dtype) for buffer in script.workspace]


class InterpretedLauncher:
    """Runs the first configuration of each launch, and raises a fault at once."""

    def __init__(self, name: str, text: str, script: Script) -> None:
        self._name, self._script, self._module = name, script, load_module(text)

    def __call__(self, *args: Any) -> None:
        from .triton_interpreter import interpret  # it imports Triton

        script, count = self._script, len(self._script.buffers)
        sizes = _named_sizes(script, args[count:])
        scratch = [torch.empty(n, dtype=t, device="cpu") for n, t in _workspace(script, sizes)]
        tensors = dict(zip(script.buffers + script.workspace, [*args[:count], *scratch]))
        for buffer in script.zeroed:
            tensors[buffer].zero_()
        word = _FaultWord(self._name, torch.device("cpu"))
        for launch in script.launches:
            config, variant = launch.configs[0], variant_for(launch, [], sizes)
            arguments: list[Any] = [tensors[buffer] for buffer in launch.buffers]
            arguments += [word.tensor] * launch.checks + [sizes[s.name] for s in launch.sizes]
            interpret(
                getattr(self._module, launch.function),
                value_of(launch.programs, {**sizes, **config.constants}),
                arguments,
                argument_types(launch, variant),
                constants_for(config, variant),
            )
            word.check()


class _Ready(NamedTuple):
    """One launch, with everything settled but the stream and the tensors' addresses."""

    run: Callable[..., None]
    programs: int
    function: int
    metadata: Any
    slots: tuple[int, ...]
    rest: tuple[Any, ...]

    def launch(self, stream: int, addresses: Sequence[int]) -> None:
        run, programs, function, metadata, slots, rest = self
        pointers = [addresses[slot] for slot in slots]
        # As in Triton's `CompiledKernel.__getitem__`, less the hooks for its profiler.
        run(programs, 1, 1, stream, function, metadata, None, None, None, *pointers, *rest)


class GpuLauncher:
    """Compiles when sizes or alignment call for it. No other call waits for anything."""

    def __init__(
        self, name: str, text: str, script: Script, device: torch.device, tunes: bool
    ) -> None:
        self._name, self._script, self._module = name, script, load_module(text)
        self._device, self._index, self._tunes = device, device.index or 0, tunes
        self._slots = {buffer: n for n, buffer in enumerate(script.buffers + script.workspace)}
        self._zeroed = [self._slots[buffer] for buffer in script.zeroed]
        self._word: _FaultWord | None = None
        self._binaries: dict[tuple[int, int, Variant], Any] = {}
        self._known: dict[Any, tuple[list[tuple[int, torch.dtype]], list[_Ready]]] = {}

    @functools.cached_property
    def _driver(self) -> Any:
        return require_triton().runtime.driver.active

    def __call__(self, *args: Any) -> None:
        driver, count = self._driver, len(self._script.buffers)
        if driver.get_current_device() != self._index:
            # Going back by `set_current_device` would create a context on a GPU that is not in use.
            with driver.get_device_interface().device(self._index):
                return self(*args)
        if self._word:
            self._word.check()
        tensors = list(args[:count])
        addresses = [tensor.data_ptr() for tensor in tensors]
        is_misaligned = functools.reduce(operator.or_, addresses, 0) & 15
        key = args[count:], is_misaligned and tuple(each & 15 == 0 for each in addresses)
        stream = driver.get_current_stream(self._index)
        if known := self._known.get(key):
            self._allocate(known[0], tensors, addresses)
            for ready in known[1]:
                ready.launch(stream, addresses)
        else:
            self._first_call(key, stream, tensors, addresses)

    def _allocate(self, workspace: Sequence[Any], tensors: list[Any], addresses: list[int]) -> None:
        """torch's allocator follows the stream, so a workspace may be freed while kernels run."""
        for count, dtype in workspace:
            tensors.append(torch.empty(count, dtype=dtype, device=self._device))
            addresses.append(tensors[-1].data_ptr())
        for slot in self._zeroed:
            tensors[slot].zero_()

    def _first_call(self, key: Any, stream: int, tensors: list[Any], addresses: list[int]) -> None:
        """Runs each launch as soon as it is ready, so that the next is timed on its real input."""
        script, sizes = self._script, _named_sizes(self._script, key[0])
        if self._word is None and any(launch.checks for launch in script.launches):
            self._word = _FaultWord(f"an earlier run of {self._name}", self._device)
            _fault_words.append(self._word)
        workspace, launches = _workspace(script, sizes), []
        self._allocate(workspace, tensors, addresses)
        for number, launch in enumerate(script.launches):
            if value_of(launch.programs, {**sizes, **launch.configs[0].constants}) <= 0:
                continue
            variant = variant_for(
                launch, [addresses[self._slots[b]] for b in launch.buffers], sizes
            )
            prepare = functools.partial(self._prepare, number, variant, sizes)
            order: Sequence[int] = range(len(launch.configs))
            if self._tunes and len(order) > 1:
                order = [*self._fastest(launch, sizes, prepare, stream, tensors), *order]
            ready = next(filter(None, map(prepare, order)), None)
            if ready is None:
                raise BuildError(f"{launch.function} needs more shared memory than this GPU has")
            ready.launch(stream, addresses)
            launches.append(ready)
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[key] = workspace, launches

    def _prepare(self, number: int, variant: Variant, sizes: Sizes, choice: int) -> _Ready | None:
        """None if that configuration does not fit the chip."""
        launch, key = self._script.launches[number], (number, choice, variant)
        config = launch.configs[choice]
        if key not in self._binaries:
            target = self._driver.get_current_target()
            self._binaries[key] = _loaded(build(self._module, launch, config, variant, target))
        if (binary := self._binaries[key]) is None:
            return None
        rest = [self._word.tensor.data_ptr()] if launch.checks and self._word else []
        rest += [*(sizes[s.name] for s in launch.sizes), *constants_for(config, variant).values()]
        programs = value_of(launch.programs, {**sizes, **config.constants})
        slots = tuple(self._slots[buffer] for buffer in launch.buffers)
        handles = binary.function, binary.packed_metadata
        return _Ready(binary.run, programs, *handles, slots, tuple(rest))

    def _fastest(
        self,
        launch: Launch,
        sizes: Sizes,
        prepare: Callable[[int], _Ready | None],
        stream: int,
        tensors: Sequence[torch.Tensor],
    ) -> list[int]:
        """The winner, if there is one. It is kept on disk, for sizes of the same magnitude."""
        magnitudes = [value.bit_length() for value in sizes.values()]
        is_cuda = self._device.type == "cuda"
        chip = is_cuda and torch.cuda.get_device_name(self._index), require_triton().__version__
        facts = self._module.__name__, launch.function, launch.configs, magnitudes, chip
        entry = cache.key(repr(facts)) + ".tuned"
        if (winner := cache.read_text(entry)) is not None:
            return [int(winner)]
        if is_cuda and torch.cuda.is_current_stream_capturing():
            return []
        # Trial runs must not update the user's tensors, nor report faults from doing so repeatedly.
        trial = list(tensors)
        for buffer in launch.writes:
            tensor = tensors[self._slots[buffer]].detach()
            # The kernel steps over the tensor's gaps, so the copy must have them too.
            trial[self._slots[buffer]] = tensor.as_strided((span_of(tensor),), (1,)).clone()
        addresses = [tensor.data_ptr() for tensor in trial]
        word, times = torch.empty(1, dtype=torch.int32, device=self._device), {}
        for choice in range(len(launch.configs)):
            if ready := prepare(choice):
                if launch.checks:
                    ready = ready._replace(rest=(word.data_ptr(), *ready.rest[1:]))
                run = functools.partial(ready.launch, stream, addresses)
                times[choice] = self._driver.get_benchmarker()(run, warmup=2, rep=10)
        winners = sorted(times, key=times.__getitem__)[:1]
        for choice in winners:
            cache.write_text(entry, str(choice))
        return winners


def _loaded(binary: Any) -> Any:
    """The binary on the current device, or None if it does not fit. Triton says that only once."""
    try:
        _ = binary.run
    except require_triton().OutOfResources:
        return None
    return binary
