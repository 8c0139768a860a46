"""CPU buffers for generated host code.

The system hands out large blocks as unmapped pages, and faulting them in takes longer than most
kernels do. So large buffers come from a pool of storages that no tensor refers to any more.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence

import torch

from .. import host_machine
from ..compat import speed

__all__ = [
    "LARGE_BYTES",
    "empty",
    "empty_large",
    "empty_small",
    "pooled_bytes",
    "release",
    "view",
    "workspace",
]

# Below this, malloc mostly recycles by itself, and is quicker about it.
LARGE_BYTES = 512 * 2**10

# empty_small(size, stride, dtype) and view(tensor, size, stride, offset), where sizes and strides
# are tuples and the offset is added to the tensor's own. Both skip the dispatcher.
empty_small, view = speed.empty_on_cpu, speed.view

_HUGE_PAGE_BYTES = 2 * 2**20
_SPARE_BYTES = 64 * 2**20  # How far idle blocks may take the pool above the most it had in use.
_MOST_BLOCKS = 512
_STALE_AFTER_REQUESTS = 4 * _MOST_BLOCKS

_use_count = speed.storage_use_count
_in_inference_mode = torch.is_inference_mode_enabled
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Block:
    """One storage, and a private tensor over it of which the pool hands out aliases."""

    __slots__ = (
        "address",
        "dtype",
        "handle",
        "inference",
        "last_request",
        "nbytes",
        "own_references",
        "own_uses",
        "storage",
        "tensor",
    )

    def __init__(self, tensor: torch.Tensor, nbytes: int) -> None:
        self.tensor = tensor
        self.dtype = tensor.dtype
        self.inference = _in_inference_mode()
        self.storage = tensor.untyped_storage()
        self.handle = self.storage._cdata
        self.address = self.storage.data_ptr()
        self.nbytes = nbytes
        self.last_request = 0
        self.own_uses = _use_count(self.handle)
        self.own_references = sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        # Tensors, arrays and capsules show in the first count. `untyped_storage()` returns the
        # very object that is held here, so whoever keeps that shows in the second.
        return (
            _use_count(self.handle) == self.own_uses
            and sys.getrefcount(self.storage) == self.own_references
        )

    def is_intact(self) -> bool:
        """False once a user has resized it, moved it to shared memory or lent it to numpy.

        So too if something waits for its end through a weak reference, as frozen weights do.
        """
        storage = self.storage
        return (
            storage.resizable()
            and storage.nbytes() == self.nbytes
            and storage.data_ptr() == self.address
            and not weakref.getweakrefcount(storage)
        )

    def retype(self, dtype: torch.dtype) -> None:
        """Aliases inherit the dtype, and whether they are inference tensors."""
        self.tensor = empty_small((0,), (1,), dtype).set_(self.storage)
        self.dtype = dtype
        self.inference = _in_inference_mode()


class _Pool:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.Lock()
        # By exact size, since `torch.save` writes a whole storage. The last used comes first.
        self.blocks: dict[int, list[_Block]] = {}
        self.requests = 0
        self.most_in_use = 0

    def take(
        self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, nbytes: int
    ) -> torch.Tensor:
        """An uninitialised tensor whose storage takes `nbytes`, recycled if possible."""
        with self.lock:
            self.requests += 1
            same_size = self.blocks.get(nbytes, [])
            for block in same_size:
                if block.is_idle() and block.is_intact():
                    if block is not same_size[0]:
                        same_size.remove(block)
                        same_size.insert(0, block)
                    if block.dtype is not dtype or block.inference is not _in_inference_mode():
                        block.retype(dtype)
                    block.last_request = self.requests
                    return view(block.tensor, size, stride, 0)
            return self._grow(size, stride, dtype, nbytes)

    def _grow(
        self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, nbytes: int
    ) -> torch.Tensor:
        has_room = self._make_room(nbytes)
        try:
            tensor = empty_small(size, stride, dtype)
        except (RuntimeError, MemoryError):
            self.blocks.clear()
            tensor = empty_small(size, stride, dtype)
        _prefer_huge_pages(tensor.data_ptr(), nbytes)
        if not has_room:
            return tensor
        block = _Block(tensor, nbytes)
        block.last_request = self.requests
        self.blocks.setdefault(nbytes, []).insert(0, block)
        return view(tensor, size, stride, 0)

    def _make_room(self, nbytes: int) -> bool:
        """Drops blocks before `nbytes` are allocated, and says whether the pool can keep those.

        Dropping an idle block frees it. Dropping one in use leaves it to the tensors that use it.
        """
        kept: list[_Block] = []
        idle: list[_Block] = []
        for same_size in self.blocks.values():
            for block in same_size:
                if self.requests - block.last_request > _STALE_AFTER_REQUESTS:
                    continue
                if not block.is_idle():
                    kept.append(block)
                elif block.is_intact():
                    idle.append(block)
        total = nbytes + sum(block.nbytes for block in kept)
        has_room = total <= self.limit and len(kept) < _MOST_BLOCKS
        if has_room:
            self.most_in_use = max(self.most_in_use, total)
        budget = min(self.most_in_use + _SPARE_BYTES, self.limit)
        for block in sorted(idle, key=lambda block: -block.last_request):
            if total + block.nbytes <= budget and len(kept) + 1 < _MOST_BLOCKS:
                kept.append(block)
                total += block.nbytes
        self.blocks = {}
        for block in kept:
            self.blocks.setdefault(block.nbytes, []).append(block)
        return has_room

    def forget_all(self) -> None:
        self.blocks = {}
        self.most_in_use = 0

    def restart_in_child(self) -> None:
        # The lock's holder may not exist here, and writing to the parent's pages would copy them.
        self.lock = threading.Lock()
        self.forget_all()


def _prefer_huge_pages(address: int, nbytes: int) -> None:
    """Asks for one fault per 2 MB instead of one per 4 KB. A refusal costs only speed."""
    start = address + -address % _HUGE_PAGE_BYTES
    length = (address + nbytes - start) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise(start, length, mmap.MADV_HUGEPAGE)


def _configured_limit() -> int:
    text = os.environ.get("SUBGRAPH_LOWER_POOL_MB")
    if not text:
        return min(host_machine.memory_bytes() // 8, 4 * 2**30)
    if not text.isdecimal():
        raise ValueError(f"SUBGRAPH_LOWER_POOL_MB must be a whole number, not {text!r}")
    return int(text) * 2**20


_pool = _Pool(_configured_limit() if _use_count else 0)
os.register_at_fork(after_in_child=_pool.restart_in_child)

empty_large = _pool.take


def empty(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, nbytes: int
) -> torch.Tensor:
    """`empty_small` or `empty_large`, for a size that is only known at run time."""
    if nbytes < LARGE_BYTES:
        return empty_small(size, stride, dtype)
    return empty_large(size, stride, dtype, nbytes)


def workspace(nbytes: int) -> torch.Tensor:
    """Bytes that start on a cache line, as all of torch's own allocations do."""
    if nbytes < LARGE_BYTES:
        return empty_small((nbytes,), (1,), torch.uint8)
    return empty_large((nbytes,), (1,), torch.uint8, nbytes)


def pooled_bytes() -> int:
    """The size of all blocks that the pool holds, idle or in use."""
    with _pool.lock:
        return sum(nbytes * len(blocks) for nbytes, blocks in _pool.blocks.items())


def release() -> None:
    """Frees the idle blocks. Those in use are freed with their last tensor."""
    with _pool.lock:
        _pool.forget_all()
