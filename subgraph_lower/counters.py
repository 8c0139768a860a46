"""Totals for this process, such as cache hits and seconds spent building."""

import os
import threading

__all__ = ["add", "reset", "snapshot"]

_totals: dict[str, float] = {}
_lock = threading.Lock()


def add(name: str, amount: float = 1) -> None:
    with _lock:
        _totals[name] = _totals.get(name, 0) + amount


def snapshot() -> dict[str, float]:
    """A copy of the totals. A name that was never counted is absent."""
    with _lock:
        return dict(_totals)


def reset() -> None:
    with _lock:
        _totals.clear()


def _renew_lock() -> None:
    # The thread that held the lock at the fork does not exist in the child.
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
