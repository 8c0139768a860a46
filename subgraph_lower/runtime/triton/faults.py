"""How a GPU kernel's bad index reaches the user, though no launch waits for the GPU."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import multiprocessing.util
import os
import sys

import torch

from ...faults import raise_fault

_on_gpus: list[FaultWord] = []  # never freed, since a kernel in flight may yet write one


class FaultWord:
    """In pinned host memory, which a GPU can write and the host can read without waiting."""

    def __init__(self, where: str, device: torch.device) -> None:
        self.where, self.device, self.process = where, device, os.getpid()
        pinned = device.type == "cuda"
        self.tensor = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
        self._cell = (ctypes.c_int32 * 1).from_address(self.tensor.data_ptr())

    def check(self) -> None:
        if faults := self._cell[0]:
            self._cell[0] = 0
            raise_fault(faults, self.where)


def watched_word(kernel: str, device: torch.device) -> FaultWord:
    """A word that `check_faults` reads, at the latest when the process ends."""
    if not _on_gpus or _on_gpus[-1].process != os.getpid():
        # Handlers run last to first, so this one comes before torch's own tear-down.
        atexit.register(_fail_at_exit)
        is_worker = multiprocessing.parent_process() is not None
        if is_worker and multiprocessing.get_start_method() != "spawn":  # It runs no such handler.
            multiprocessing.util.Finalize(None, _fail_in_worker, exitpriority=-sys.maxsize)
    _on_gpus.append(word := FaultWord(f"an earlier run of {kernel}", device))
    return word


def check_faults() -> None:
    """Waits for GPU kernels, and raises if one has met a bad index or an integer division by zero.

    Without this, the error is raised by a later call of the function that it happened in, or else
    printed when the process ends, whose exit status is then 1.
    """
    for word in _finished_words():
        word.check()


def _finished_words() -> list[FaultWord]:
    words = [word for word in _on_gpus if word.process == os.getpid()]  # CUDA survives no fork
    for device in {word.device for word in words if word.device.type == "cuda"}:
        torch.cuda.synchronize(device)
    return words


def _fail_at_exit() -> None:
    """Python ignores an exit from a handler. C's run after Python has closed all of its files."""
    if _report():
        libc = ctypes.CDLL(None)
        for function, argument in (libc._exit, 1), (libc.fflush, None):  # last to first
            libc["__cxa_atexit"](function, ctypes.c_void_p(argument), None)


def _fail_in_worker() -> None:
    if _report():
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        os._exit(1)


def _report() -> bool:
    """Prints the faults that nothing has raised, and says whether there were any."""
    words, has_failed = [], False
    with contextlib.suppress(RuntimeError):  # CUDA has failed, and has said so itself.
        words = _finished_words()
    for word in words:
        try:
            word.check()
        except RuntimeError as fault:
            advice = "Its results were wrong. Call subgraph_lower.check_faults() to learn sooner."
            print(f"subgraph_lower: {fault}. {advice}", file=sys.stderr)
            has_failed = True
    return has_failed
