"""Assertions for unit tests of compiled code."""

from .checks import check

__all__ = ["check"]
