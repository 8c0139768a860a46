"""What can go wrong while a kernel runs. Kernels return flags; the host raises."""

from __future__ import annotations

import enum
from typing import NoReturn

import torch


class Fault(enum.IntFlag):
    BAD_INDEX = 1
    ZERO_DIVISION = 2
    OUT_OF_MEMORY = 4
    BAD_PROBABILITY = 8
    BAD_DISTRIBUTION = 64
    INTERRUPTED = 128  # a signal handler has raised
    SINGULAR = 256
    NOT_POSITIVE_DEFINITE = 512


class IndexOutOfRange(IndexError, RuntimeError):
    """Eager raises one or the other, depending on the operator."""


class IntegerDivisionByZero(ZeroDivisionError, RuntimeError):
    """Eager raises a RuntimeError that says "ZeroDivisionError"."""


class ScratchExhausted(MemoryError, RuntimeError):
    """Eager's allocator raises a RuntimeError."""


def raise_fault(flags: int, where: str) -> NoReturn:
    if flags & Fault.OUT_OF_MEMORY:
        raise ScratchExhausted(f"not enough memory for the scratch space of {where}")
    if flags & Fault.NOT_POSITIVE_DEFINITE:  # ahead of a bad index, which its NaNs may lead to
        raise torch.linalg.LinAlgError(
            "linalg.cholesky: The factorization could not be completed because the input is not "
            f"positive-definite, in {where}"
        )
    if flags & Fault.SINGULAR:
        raise torch.linalg.LinAlgError(f"linalg: The input matrix is singular, in {where}")
    if flags & Fault.BAD_INDEX:
        raise IndexOutOfRange(f"index out of range in {where}")
    if flags & Fault.BAD_DISTRIBUTION:
        raise RuntimeError(f"invalid probabilities or deviation for a random draw in {where}")
    if flags & Fault.BAD_PROBABILITY:
        raise RuntimeError(f"all elements of input and target should be between 0 and 1 in {where}")
    raise IntegerDivisionByZero(f"ZeroDivisionError: integer division by zero in {where}")
