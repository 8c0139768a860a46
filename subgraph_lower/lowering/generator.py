"""Torch's CPU generator, the Mersenne twister, as part of a loop's state.

The generator is a stream of 32-bit words, each a function of three earlier ones. A kernel extends
the stream by as many words as some trips may need. A draw is then a pointwise formula of the words
from its position on, which fuses and runs in parallel like any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from .. import drivers
from ..index import ONE, ZERO, Expr, Max, as_expr, ceil_div, expand, simplify
from ..ir import Buffer, Call, FoldingTracer, Value, View
from ..twister import BLOCK, STATE_BYTES
from .nodes import Unsupported

if TYPE_CHECKING:
    from .site import Position, Site

_MIDDLE = 397  # word `n + 624` comes from words `n`, `n + 1` and `n + 397`
_RUN = 208  # so a run of up to 227 words needs none of its own


class Generator(NamedTuple):
    """The next word is `words[start + used]`."""

    words: View  # one block, whose end `start` may be at, unless `is_ample`
    start: View
    spare: View  # the second of a pair of normal numbers, or NaN
    used: Expr = ZERO
    is_ample: bool = False  # `words` has all that the loop will draw

    @property
    def parts(self) -> list[View]:
        """What drawing changes."""
        assert self.used == 0
        return [self.start, self.spare] + [self.words] * (not self.is_ample)

    def holding(self, parts: Sequence[View]) -> Generator:
        start, spare, words = [*parts, self.words][:3]
        return self._replace(start=start, spare=spare, words=words)

    def after(self, count: Expr | int) -> Generator:
        return self._replace(used=expand(self.used + count))

    def raw(self, ops: FoldingTracer, ahead: Expr, mask: Value | None = None) -> Value:
        """A word before `tempered` has made it fit for use."""
        start = ops.as_index(ops.load(*self.start.at(())), self.words.numel)
        return ops.load(*self.words.at([start + self.used + ahead]), mask)


def tempered(ops: FoldingTracer, word: Value) -> Value:
    word ^= _shifted_right(ops, word, 11)
    word ^= ops.shl(word, 7) & 0x9D2C5680
    word ^= ops.shl(word, 15) & 0xEFC60000
    return word ^ _shifted_right(ops, word, 18)


def _shifted_right(ops: FoldingTracer, word: Value, bits: int) -> Value:
    return ops.shr(word, bits) & (1 << 32 - bits) - 1


def extended(site: Site, generator: Generator, count: Expr, most: Expr | None = None) -> Generator:
    """With at least `count` words ahead. If that varies from trip to trip, `most` bounds it."""
    blocks, room = (simplify(ceil_div(Max(n, ONE), BLOCK)) for n in (count, most or count))
    words = site.temporary([expand((room + 1) * BLOCK)], torch.int32, "words")
    site.copy(View(words.buffer, generator.words.sizes, words.strides), generator.words)
    runs = site.sequential(expand(room * (BLOCK // _RUN)), expand(blocks * (BLOCK // _RUN)))

    def twist(ops: FoldingTracer, at: Position) -> None:
        n = runs.variable * _RUN + at[0]
        first, second, middle = (site.read(ops, words, [n + k]) for k in (0, 1, _MIDDLE))
        joined = first & 0x80000000 | second & 0x7FFFFFFF
        word = middle ^ _shifted_right(ops, joined, 1) ^ (-(second & 1) & 0x9908B0DF)
        site.write(ops, words, [n + BLOCK], word)

    with site.under(runs):
        site.loop([as_expr(_RUN)], twist)
    return generator._replace(words=words, is_ample=True)


def settled(site: Site, generator: Generator) -> Generator:
    """With nothing `used`."""
    if generator.used == 0:
        return generator
    start = site.temporary((), torch.int64, "position")
    site.define(
        start, lambda ops, _: site.read(ops, generator.start) + ops.index_value(generator.used)
    )
    return generator._replace(start=start, used=ZERO)


def shortened(site: Site, generator: Generator) -> Generator:
    """With only the block that the last word came from, as torch keeps it."""
    generator = settled(site, generator)
    words = site.temporary([as_expr(BLOCK)], torch.int32, "block")
    start = site.temporary((), torch.int64, "position")

    def passed(ops: FoldingTracer) -> Value:
        return ops.truncdiv(site.read(ops, generator.start) - 1, BLOCK) * BLOCK

    first = lambda ops: ops.as_index(passed(ops), generator.words.numel)
    site.define(words, lambda ops, at: site.read(ops, generator.words, [first(ops) + at[0]]))
    site.define(start, lambda ops, _: site.read(ops, generator.start) - passed(ops))
    return Generator(words, start, generator.spare)


@contextlib.contextmanager
def borrowed(site: Site) -> Iterator[None]:
    """The host hands the generator's state to the kernel, and takes it back."""
    program, device = site.program, site.result.buffer.device
    if device.type != "cpu":
        raise Unsupported("its step draws random numbers, which a kernel does only on a CPU")
    name = program.fresh_name(f"{site.node.name}_twister")
    words = Buffer(name, torch.int32, device, (as_expr(BLOCK),), (as_expr(2),)).whole
    start, spare = (site.temporary((), t, "twister") for t in (torch.int64, torch.float64))
    loan = site.temporary([as_expr(STATE_BYTES)], torch.uint8, "loan")
    results = [each.buffer for each in (loan, start, spare, words)]
    site.steps.append(Call(drivers.lend_generator, (), {}, results, site.origin, barrier=True))
    program.generator = Generator(words, start, spare)
    try:
        yield
        args = loan, *program.generator.parts
        site.steps.append(Call(drivers.return_generator, args, {}, None, site.origin, barrier=True))
    finally:
        program.generator = None
