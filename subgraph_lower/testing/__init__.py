"""Assertions for unit tests of compiled code."""

from .associativity import check_associative
from .checks import check

__all__ = ["check", "check_associative"]
