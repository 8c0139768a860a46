"""The bytes of a CPU generator's state, as `torch.get_rng_state` gives them."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import sys
import zlib

import torch

from .compat.operators import outside_tracing

BLOCK = 624  # the words that the Mersenne twister makes at a time
STATE_BYTES = 5056
_HEAD = struct.Struct("=Qiiq")  # the seed, words left plus one, whether seeded, the next word
_SPARE = struct.Struct("=8xd8xi")  # a normal number that is left over, and whether there is one
_TAIL = _HEAD.size + 8 * BLOCK  # each word has 8 bytes


class TwisterState:
    def __init__(self, state: torch.Tensor) -> None:
        self.bytes = state
        self._memory = (ctypes.c_char * STATE_BYTES).from_address(state.data_ptr())
        self.seed: int = _HEAD.unpack_from(self._memory)[0]

    @staticmethod
    def of(generator: torch.Generator) -> TwisterState:
        return TwisterState(generator.get_state())

    def put_in(self, generator: torch.Generator) -> None:
        generator.set_state(self.bytes)

    @property
    def words(self) -> torch.Tensor:
        return self.bytes.view(torch.int32).as_strided((BLOCK,), (2,), _HEAD.size // 4)

    @property
    def position(self) -> tuple[int, float]:
        """How many of the words are used, and the spare normal number or NaN."""
        spare, is_there = _SPARE.unpack_from(self._memory, _TAIL)
        return BLOCK + 1 - _HEAD.unpack_from(self._memory)[1], spare if is_there else math.nan

    @position.setter
    def position(self, position: tuple[int, float]) -> None:
        used, spare = position
        _HEAD.pack_into(self._memory, 0, self.seed, BLOCK + 1 - used, 1, used)
        _SPARE.pack_into(self._memory, _TAIL, *((0.0, 0) if math.isnan(spare) else (spare, 1)))

    def branched(self) -> TwisterState:
        """A state whose numbers have nothing to do with this one's, under the same seed."""
        other = TwisterState.of(torch.Generator().manual_seed(zlib.crc32(self._memory)))
        other.seed, other.position = self.seed, (BLOCK, math.nan)
        return other


@functools.cache
def draws_as_known(dtype: torch.dtype) -> bool:
    """Some builds of torch draw through MKL, and some give half precision fewer random bits."""

    def drawn(method: str, dtype: torch.dtype) -> tuple[int, list[float]]:
        generator = torch.Generator().manual_seed(1)
        values = torch.empty(48, dtype=dtype, device="cpu")
        getattr(values, method)(0.5, generator=generator)
        return TwisterState.of(generator).position[0], values.bfloat16().tolist()

    with outside_tracing():
        if torch.Generator().get_state().numel() != STATE_BYTES or sys.byteorder != "little":
            return False
        words = {"bernoulli_": 96, "exponential_": 96, "normal_": 48, "uniform_": 48}
        found = {method: drawn(method, torch.float32) for method in words}
        if any(found[method][0] != count for method, count in words.items()):
            return False
        return dtype not in (torch.float16, torch.bfloat16) or all(
            drawn(method, torch.bfloat16) == found[method] for method in words
        )
