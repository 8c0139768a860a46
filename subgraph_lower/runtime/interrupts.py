"""Gives kernels the functions of Python with which they run its signal handlers.

If a handler raises, as Ctrl-C's does, the kernel puts the exception aside and returns a fault.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from typing import NoReturn

from .. import faults

_FUNCTIONS = """
    PyThread_get_thread_ident PyGILState_Ensure PyErr_CheckSignals PyGILState_Release PyErr_Fetch
"""


class _Python(ctypes.Structure):
    """`sl::Python`, in alarm.h."""

    _fields_ = (
        ("main_thread", ctypes.c_ulong),
        ("functions", ctypes.c_void_p * 5),
        ("error", ctypes.c_void_p * 3),
    )


_python = _Python(
    threading.main_thread().ident,
    tuple(ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in _FUNCTIONS.split()),
)
_raise_again = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
os.register_at_fork(after_in_child=lambda: setattr(_python, "main_thread", threading.get_ident()))


def connect(library: ctypes.CDLL) -> ctypes.CDLL:
    with contextlib.suppress(ValueError):  # It holds no loops.
        ctypes.c_void_p.in_dll(library, "sl_python").value = ctypes.addressof(_python)
    return library


def raise_fault(flags: int, where: str) -> NoReturn:
    if flags & faults.Fault.INTERRUPTED:
        _raise_again(*_python.error)
    faults.raise_fault(flags, where)
