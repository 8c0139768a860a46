"""Assertions for unit tests of compiled code."""

from .associativity import check_associative
from .checks import check
from .simulation import simulated_gpu

__all__ = ["check", "check_associative", "simulated_gpu"]
