"""Follows a `Script`: on a GPU with compiled binaries, and on the CPU in Triton's interpreter."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

import sympy
import torch

from ... import host_machine
from ...errors import BuildError
from ...launches import Launch, Script
from .. import cache
from ..launch import Launcher
from .compile import argument_types, build, constants_for, load_module, require_triton, span_of
from .faults import FaultWord, watched_word
from .variants import Variant, case_of, formulas, usual_variants, variant_for

_Job = Callable[[], Any]
Loaded = tuple[Callable[..., None], tuple[Any, ...]]  # what launches a binary, and its handles


def triton_launcher(
    name: str, text: str, script: Script, device: torch.device, tunes: bool
) -> Launcher:
    if device.type == "cpu":
        return CpuTensorLauncher(name, text, script)
    return GpuLauncher(name, text, script, device, tunes)


def compile_ahead(launchers: Iterable[Launcher]) -> None:
    """Compiles the binaries that calls with aligned tensors will need, on all cores."""
    jobs: list[_Job] = []
    # Whatever fails here is tried again, and raised, by the first call that needs it.
    with contextlib.suppress(Exception):
        jobs += (job for x in launchers if isinstance(x, GpuLauncher) for job in x.usual_jobs())
    # Triton's passes and ptxas, which take most of the time, run without Python's lock.
    with ThreadPoolExecutor(host_machine.usable_cores()) as pool:
        for job in jobs:
            pool.submit(job)


class CpuTensorLauncher:
    """Runs a kernel in Triton's interpreter, or in the simulator while there is one."""

    simulator: ClassVar[Callable[[str, str, Script], Launcher] | None] = None

    def __init__(self, name: str, text: str, script: Script) -> None:
        self._interpreted = InterpretedLauncher(name, text, script)
        self._simulated = functools.cache(lambda simulator: simulator(name, text, script))

    def __call__(self, *args: Any) -> None:
        simulator = CpuTensorLauncher.simulator
        (self._simulated(simulator) if simulator else self._interpreted)(*args)


class InterpretedLauncher:
    """Runs the first configuration of each launch, and raises a fault at once."""

    def __init__(self, name: str, text: str, script: Script) -> None:
        self._name, self._script, self._module = name, script, load_module(text)

    def __call__(self, *args: Any) -> None:
        from .interpreter import interpret  # it imports Triton

        script, count = self._script, len(self._script.buffers)
        sizes = {symbol.name: value for symbol, value in zip(script.sizes, args[count:])}
        spans = zip(_spans(script)(*args[count:]), script.workspace)
        scratch = [torch.empty(max(n, 0), dtype=buffer.dtype, device="cpu") for n, buffer in spans]
        tensors = dict(zip(script.buffers + script.workspace, [*args[:count], *scratch]))
        for buffer in script.zeroed:
            tensors[buffer].zero_()
        word = FaultWord(self._name, torch.device("cpu"))
        for launch in script.launches:
            config, variant = launch.configs[0], variant_for(launch, [], sizes)
            programs, *numbers = _numbers(script, launch, 0)(*args[count:])
            pointers = [tensors[buffer] for buffer in launch.buffers]
            interpret(
                getattr(self._module, launch.function),
                programs,
                pointers + [word.tensor] * launch.checks + numbers,
                argument_types(launch, variant),
                constants_for(config, variant),
            )
            word.check()


def _spans(script: Script) -> Callable[..., tuple[int, ...]]:
    return formulas(tuple(buffer.span for buffer in script.workspace), script.sizes)


def _numbers(script: Script, launch: Launch, choice: int) -> Callable[..., tuple[int, ...]]:
    """From the script's sizes to the number of programs, and then the launch's own sizes."""
    constants = tuple(launch.configs[choice].constants.items())
    return formulas((sympy.sympify(launch.programs), *launch.sizes), script.sizes, constants)


class _Ready(NamedTuple):
    """One launch, with everything settled but the stream, the tensors' addresses and the sizes."""

    run: Callable[..., None]
    handles: tuple[Any, ...]
    slots: tuple[int, ...]
    word: tuple[int, ...]
    numbers: Callable[..., tuple[int, ...]]
    constants: tuple[Any, ...]

    def launch(self, stream: int, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        run, handles, slots, word, numbers, constants = self
        programs, *own = numbers(*sizes)
        pointers = [addresses[slot] for slot in slots]
        run(programs, 1, 1, stream, *handles, *pointers, *word, *own, *constants)


class GpuLauncher:
    """Sizes fall into a few cases, and only the first call of a case does more than launch."""

    def __init__(
        self, name: str, text: str, script: Script, device: torch.device, tunes: bool
    ) -> None:
        self._name, self._script, self._module = name, script, load_module(text)
        self._device, self._index = device, device.index or 0
        self._tunes = tunes and any(len(launch.configs) > 1 for launch in script.launches)
        self._slots = {buffer: n for n, buffer in enumerate(script.buffers + script.workspace)}
        self._zeroed = [self._slots[buffer] for buffer in script.zeroed]
        self.checks = any(launch.checks for launch in script.launches)
        self._word: FaultWord | None = None  # Loading may happen under a fake tensor mode.
        self._spans, self._case_of = _spans(script), case_of(script)
        self._binaries: dict[tuple[int, int, Variant], Any] = {}
        self._too_large: set[tuple[int, int, Variant]] = set()
        self._cases: dict[Any, list[_Ready]] = {}

    @functools.cached_property
    def _driver(self) -> Any:
        return require_triton().runtime.driver.active

    @functools.cached_property
    def _target(self) -> Any:
        with self._driver.get_device_interface().device(self._index):
            return self._driver.get_current_target()

    def usual_jobs(self) -> list[_Job]:
        return [
            functools.partial(self._compile, self._target, number, choice, variant)
            for number, launch in enumerate(self._script.launches)
            for choice in range(len(launch.configs) if self._tunes else 1)
            for variant in usual_variants(launch)
        ]

    def raise_earlier_fault(self) -> None:
        if self._word:
            self._word.check()

    def __call__(self, *args: Any) -> None:
        driver, count = self._driver, len(self._script.buffers)
        if driver.get_current_device() != self._index:
            # Going back by `set_current_device` would create a context on a GPU that is not in use.
            with driver.get_device_interface().device(self._index):
                return self(*args)
        self.raise_earlier_fault()
        tensors, sizes = list(args[:count]), args[count:]
        if self._script.workspace or self._zeroed:
            self._allocate(tensors, sizes)
        addresses = [tensor.data_ptr() for tensor in tensors]
        is_misaligned = functools.reduce(operator.or_, addresses, 0) & 15
        key = (
            self._case_of(*sizes),
            is_misaligned and tuple(each & 15 == 0 for each in addresses),
            self._tunes and tuple(map(int.bit_length, sizes)),
        )
        stream = driver.get_current_stream(self._index)
        if (launches := self._cases.get(key)) is None:
            self._cases[key] = self._first_call(stream, tensors, addresses, sizes)
        else:
            for ready in launches:
                ready.launch(stream, addresses, sizes)

    def _allocate(self, tensors: list[Any], sizes: Sequence[int]) -> None:
        """torch's allocator follows the stream, so a workspace may be freed while kernels run."""
        for count, buffer in zip(self._spans(*sizes), self._script.workspace):
            tensors.append(torch.empty(max(count, 0), dtype=buffer.dtype, device=self._device))
        for slot in self._zeroed:
            tensors[slot].zero_()

    def _first_call(
        self, stream: int, tensors: list[Any], addresses: list[int], sizes: Sequence[int]
    ) -> list[_Ready]:
        """Runs each launch as soon as it is ready, so that the next is timed on its real input."""
        script, launches = self._script, []
        if self.checks and self._word is None:
            self._word = watched_word(self._name, self._device)
        named = {symbol.name: value for symbol, value in zip(script.sizes, sizes)}
        for number, launch in enumerate(script.launches):
            if _numbers(script, launch, 0)(*sizes)[0] <= 0:
                continue
            pointers = [addresses[self._slots[buffer]] for buffer in launch.buffers]
            prepare = functools.partial(self._prepare, number, variant_for(launch, pointers, named))
            order: Sequence[int] = range(len(launch.configs))
            if self._tunes and len(order) > 1:
                order = [*self._fastest(launch, sizes, prepare, stream, tensors), *order]
            ready = next(filter(None, map(prepare, order)), None)
            if ready is None:
                raise BuildError(f"{launch.function} needs more shared memory than this GPU has")
            ready.launch(stream, addresses, sizes)
            launches.append(ready)
        return launches

    def _compile(self, target: Any, number: int, choice: int, variant: Variant) -> Any:
        launch, key = self._script.launches[number], (number, choice, variant)
        if key not in self._binaries:
            config = launch.configs[choice]
            self._binaries[key] = build(self._module, launch, config, variant, target)
        return self._binaries[key]

    def _prepare(self, number: int, variant: Variant, choice: int) -> _Ready | None:
        """None if that configuration does not fit the chip."""
        launch, key = self._script.launches[number], (number, choice, variant)
        if key in self._too_large:  # Triton says so only once.
            return None
        if (loaded := self._load(self._compile(self._target, *key), launch)) is None:
            self._too_large.add(key)
            return None
        return _Ready(
            *loaded,
            tuple(self._slots[buffer] for buffer in launch.buffers),
            (self._word.tensor.data_ptr(),) if launch.checks and self._word else (),
            _numbers(self._script, launch, choice),
            tuple(constants_for(launch.configs[choice], variant).values()),
        )

    def _load(self, binary: Any, launch: Launch) -> Loaded | None:
        """Puts a binary on the current device, if it fits."""
        try:
            # As in Triton's `CompiledKernel.__getitem__`, less the hooks for its profiler.
            return binary.run, (binary.function, binary.packed_metadata, None, None, None)
        except require_triton().OutOfResources:
            return None

    def _fastest(
        self,
        launch: Launch,
        sizes: Sequence[int],
        prepare: Callable[[int], _Ready | None],
        stream: int,
        tensors: Sequence[torch.Tensor],
    ) -> list[int]:
        """The winner, if there is one. It is kept on disk, for sizes of the same magnitude."""
        magnitudes = [value.bit_length() for value in sizes]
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
                    ready = ready._replace(word=(word.data_ptr(),))
                run = functools.partial(ready.launch, stream, addresses, sizes)
                times[choice] = self._driver.get_benchmarker()(run, warmup=2, rep=10)
        winners = sorted(times, key=times.__getitem__)[:1]
        for choice in winners:
            cache.write_text(entry, str(choice))
        return winners
