"""What a walk costs, in cycles of one thread. The figures suit today's x86 and Arm cores alike."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from ...index import Variable
from ...ir import Element
from ...machine import LINE_BYTES
from .profile import Access, Fold, Profile
from .walks import STRIP, Walk, candidates, could_pack

_ARITHMETIC_PER_CYCLE, _LOADS_PER_CYCLE, _ISSUED_PER_CYCLE = 2, 2, 4
_LATENCY = 4  # of an addition
_LOOP_ENTRY = 3
_OVERLAPPED_CHAIN = 48  # the processor runs the next chain beside one this short
_SECOND_CACHE_LINE, _MEMORY_LINE = 2.5, 25  # to fetch one that the processor did not foresee
_FETCHED_PER_LANE = 2.5  # bytes in a cycle, from the second cache; wider cores have wider paths
_STREAMED_PER_CYCLE = 5.5  # bytes, from memory
_CROWDING_BYTES, _PAGE_BYTES = 1024, 4096
_ROWS_IN_A_SET = 6
_PACKING_CALL = 600
_COMPILING = 12  # for each instruction, so that work which takes no time gets little code


class Ranked(NamedTuple):
    cost: float
    walk: Walk
    cycles: float  # the part of the cost that is the loop itself


def ranked(
    profile: Profile, fixed: Collection[Variable] = (), is_minor: bool = False
) -> list[Ranked]:
    """Every candidate, with the operands that pay for packing. The cheapest is first."""
    known, key = profile.context.remembered, (profile.signature, frozenset(fixed), is_minor)
    elements = [access.element for access in profile.accesses]
    if key not in known:
        found = (_Estimate(profile, w).result() for w in candidates(profile, fixed, is_minor))
        known[key] = elements, sorted(found, key=lambda each: each.cost)
    own = dict(zip(known[key][0], elements))
    renamed = lambda walk: walk._replace(packed=frozenset(map(own.get, walk.packed)))
    return [r._replace(walk=renamed(r.walk)) if r.walk.packed else r for r in known[key][1]]


class _Estimate:
    """Counts instructions at each depth of the walk, and takes the tightest limit of each."""

    def __init__(self, profile: Profile, walk: Walk) -> None:
        self.profile, self.walk, self.machine = profile, walk, profile.context.machine
        sizes, self.jams = profile.sizes, dict(walk.jams)
        # A row of a fixed size that takes one pass has no test for its end, and no dead registers.
        self.is_one_pass = walk.along in profile.static and sizes[walk.along] <= walk.lanes
        live = sizes[walk.along] if walk.along and self.is_one_pass else walk.lanes
        self.registers = math.ceil(live / self.machine.lanes)
        self.spread: dict[Variable, float] = {v: sizes[v] for v in walk.unrolled}
        self.spread |= {v: sizes[v] / math.ceil(sizes[v] / n) for v, n in walk.jams}
        taken = walk.walked | walk.unrolled
        loops = [(v, float(n)) for v, n in sizes.items() if v not in taken]
        if walk.strip:
            loops.append((walk.strip, sizes[walk.strip] / STRIP))
        loops += [(v, math.ceil(sizes[v] / n)) for v, n in walk.jams]
        self.tail = 0.0  # the share of passes that have dead lanes
        if walk.along:
            passes = math.ceil(sizes[walk.along] / walk.lanes)
            is_ragged = sizes[walk.along] % walk.lanes or walk.along not in profile.static
            self.tail = bool(is_ragged) / (self.registers if self.is_one_pass else passes)
            loops.append((walk.along, passes))
        inside = [v for v in walk.inside if v not in walk.unrolled]
        loops += [(v, STRIP if v == walk.strip else sizes[v]) for v in inside]
        self.loops = loops
        self.depths = {variable: depth for depth, (variable, _) in enumerate(loops, 1)}
        self.runs = [1.0]
        for _, trips in loops:
            self.runs.append(self.runs[-1] * trips)
        self.arithmetic, self.loads, self.stores, self.waits = (
            [0.0] * len(self.runs) for _ in range(4)
        )
        self.latency, self.once = 0.0, 0.0
        self.fetched, self.tile_bytes = 0.0, 0.0  # what a register tile reads in a trip, and in all
        self.streamed = 0  # bytes of weights from memory
        self.packed: set[Element] = set()

    def result(self) -> Ranked:
        profile = self.profile
        # Long chains of dependent instructions leave the pipes idle unless several run together.
        idle = 1 + (0.3 / self.registers if profile.cost >= 14 and self.walk.along else 0)
        is_crowded = self.registers * profile.words * profile.cost > 18 * self.machine.registers
        idle *= 1.25 if is_crowded and self.registers > 1 else 1
        idle /= 1 if self.walk.along else profile.words  # a scalar of 64 bits takes one register
        for moving, cost in profile.arithmetic.items():
            self.arithmetic[self._depth(moving)] += idle * cost * self._copies(moving)
        for access in profile.accesses:
            self._access(access, len(self.loops) if access.is_store else self._depth(access.moving))
        for fold in profile.folds:
            self._fold(fold)
        total, code = 0.0, 0.0
        fetching = self._fetching()
        for depth, runs in enumerate(self.runs):
            arithmetic, loads, stores = (
                self.arithmetic[depth],
                self.loads[depth],
                self.stores[depth],
            )
            is_last = depth == len(self.loops)
            code += arithmetic + loads + stores
            total += runs * max(
                arithmetic / _ARITHMETIC_PER_CYCLE,
                loads / _LOADS_PER_CYCLE,
                stores,
                (arithmetic + loads + stores + 2) / _ISSUED_PER_CYCLE,
                self.latency * is_last,
                fetching * is_last,
            )
            # The other limits are never quite hidden, and that breaks ties.
            total += runs * (self.waits[depth] + (arithmetic + 3 * loads + stores + 2) / 32)
            total += runs * _LOOP_ENTRY * (not is_last and self.loops[depth][1] > 1)
        once = (self.once + code * _COMPILING) / profile.context.repeats
        return Ranked(
            total * self._imbalance() + once,
            self.walk._replace(packed=frozenset(self.packed)),
            total,
        )

    def _imbalance(self) -> float:
        """The busiest thread's work over the mean, where threads divide a weight's panels."""
        walk, threads = self.walk, self.machine.threads
        if not (self.streamed and walk.along and self.profile.shares_columns(walk.along)):
            return 1
        weight = max(self.profile.accesses, key=lambda x: self.profile.count(x.moving))
        panels = self.profile.count(weight.moving - self.profile.folded) / walk.lanes
        return math.ceil(panels / threads) * threads / panels if panels > threads else 1

    def _fetching(self) -> float:
        """The cycles that one trip of a register tile needs to get its operands."""
        machine, slab = self.machine, self.walk.slab
        is_near = slab or self.tile_bytes <= machine.l1_bytes
        cached = 0 if is_near else self.fetched / machine.lanes / _FETCHED_PER_LANE
        streamed = self.streamed / self.runs[-1] / _STREAMED_PER_CYCLE
        return cached + streamed  # Both wait in the same few buffers.

    def _depth(self, moving: Collection[Variable]) -> int:
        return max([self.depths.get(v, 0) for v in moving], default=0)

    def _copies(self, moving: Collection[Variable]) -> float:
        """How many instructions one of the body becomes."""
        copies: float = self.registers if self.walk.along in moving else 1
        for variable, count in self.spread.items():
            copies *= count if variable in moving else 1
        return copies

    def _access(self, access: Access, depth: int) -> None:
        cost = self._moves(access, access.strides.get(self.walk.along, 0))
        waits, copies = self._misses(access, depth), self._copies(access.moving)
        window = self.profile.window
        if window and access is window.access and window.taps in self.walk.unrolled:
            # Neighbouring positions share their loads.
            positions, taps = self.spread.get(window.positions, 1), self.spread[window.taps]
            copies *= ((positions - 1) * window.step + taps) / (positions * taps)
        if could_pack(self.profile, self.walk, access):
            packed = self._moves(access, int(self.walk.along in access.moving))
            gain = self.runs[depth] * copies * (sum(cost) / 2 + waits - sum(packed) / 2)
            if gain > (price := self._packing(access)) / self.profile.context.repeats:
                cost, waits = packed, 0.0
                self.once += price
                self.packed.add(access.element)
        if self.jams and self.walk.along in access.moving and depth == len(self.loops):
            fetched = copies * self.machine.lanes * access.itemsize
            self.fetched += fetched
            terms = math.prod(n for v, n in self.loops if v in self.profile.folded)
            self.tile_bytes += fetched * terms
        if self.profile.is_streamed(access):  # Only what the lanes walk is fetched ahead.
            size = self.profile.count(access.moving) * access.itemsize
            self.streamed += size * (1 if self.walk.along in access.moving else 2)
        if access.element not in self.packed and self._is_crowded(access):
            waits += 1
        self.arithmetic[depth] += copies * cost[0]
        (self.stores if access.is_store else self.loads)[depth] += copies * cost[1]
        self.waits[depth] += copies * waits

    def _moves(self, access: Access, stride: int | None) -> tuple[float, float]:
        """The arithmetic and the loads or stores for one register."""
        width, size = self.machine.lanes, access.itemsize
        converts = (3 if access.is_store else 1) * (size < 4) + 2 * access.is_masked
        if stride == 0:
            return 2 * converts, 1
        if access.is_local and access.is_store and stride is not None and not self.walk.jams:
            converts, stride = converts + (stride != 1), 1  # it is laid out to suit its writer
        words = max(size // 4, 1)
        if stride == 1:
            has_masks = "avx512f" in self.machine.features
            masked = 1 if has_masks else 2 * width if size < 4 or width < 8 else 2
            if access.is_store and not has_masks:  # a call, or a few moves if the length is known
                masked = 2 if self.is_one_pass else max(masked, 8)
            is_repeated = (
                not self.profile.folds and self.tail < 1 and self.walk.along in self.profile.static
            )
            return converts, words * (1 + self.tail * masked * (not is_repeated))
        slow_tail = 1 + 1.5 * self.tail
        if stride and width == 16 and size >= 4 and 2 <= stride <= 8 // words:
            return words * 2 * (stride - 1) + 3 * width * self.tail, words * 1.5 * stride
        if stride == -1 or (stride == 2 and not access.is_store):
            return converts + 2 * words + 3 * width * self.tail, words * abs(stride)
        return (converts + width * (1.5 if stride is None else 1.2)) * slow_tail, width * slow_tail

    def _misses(self, access: Access, depth: int) -> float:
        """The wait for one register, where the loop that it is in jumps from line to line."""
        if not depth or access.is_local:
            return 0.0
        variable, trips = self.loops[depth - 1]
        stride = access.strides.get(variable, 0)
        footprint = self.profile.count(access.moving) * access.itemsize
        step = self.walk.lanes if variable == self.walk.along else 1
        if (
            stride is None
            or trips * step <= STRIP * (2 - (step > 1))
            or footprint <= self.machine.l1_bytes
        ):
            return 0.0
        run = (self.walk.lanes if self.walk.along in access.moving else 1) * access.itemsize
        if abs(stride) * access.itemsize < (LINE_BYTES if step > 1 else max(2 * run, LINE_BYTES)):
            return 0.0
        # Rows that are a multiple of a page apart crowd into a few sets of the cache.
        is_crowded = abs(stride) * access.itemsize % _CROWDING_BYTES == 0
        if step > 1:  # each lane has a line of its own, which the next trips further out use too
            return self.machine.lanes * (4 if is_crowded else 0.5)
        is_cached = footprint <= self.machine.l2_bytes or self.profile.reuse(access) >= 16
        line = _SECOND_CACHE_LINE * (1 + is_crowded) if is_cached else _MEMORY_LINE
        together = self._copies([v for v in access.moving if abs(access.strides[v] or 2) == 1])
        return line * max(run / LINE_BYTES, 1) / together

    def _is_crowded(self, access: Access) -> bool:
        """Whether too many of the jammed rows fall into one set of the first cache."""
        pitches = ((access.strides.get(v), count) for v, count in self.walk.jams)
        return any(
            count * math.gcd(pitch * access.itemsize, _PAGE_BYTES) > _ROWS_IN_A_SET * _PAGE_BYTES
            for pitch, count in pitches
            if pitch
        )

    def _packing(self, access: Access) -> float:
        if access.is_frozen:
            return 0.0
        is_straight = access.strides.get(self.walk.along) == 1
        return _PACKING_CALL + self.profile.count(access.moving) * (0.7 if is_straight else 1.4)

    def _fold(self, fold: Fold) -> None:
        walk, last = self.walk, len(self.loops)
        cost = fold.cost * (2 if fold.words > 1 and self.profile.words > 1 else 1)
        self.arithmetic[last] += cost * self._copies(self.profile.sizes)
        shuffles = math.log2(self.machine.lanes) * (cost + 2 * fold.words)
        inner = last  # the depth from which every loop is folded
        while inner and self.loops[inner - 1][0] in fold.along:
            inner -= 1
        if walk.strip:
            inner = last - 1
        kept = [v for v in self.profile.sizes if v not in fold.along]
        states = self._copies(kept) * (self.registers if walk.along in fold.along else 1)
        chain = (
            _LATENCY * math.sqrt(fold.cost) * math.prod(self.spread.get(v, 1) for v in fold.along)
        )
        if inner < last and chain * self.runs[last] / self.runs[inner] > _OVERLAPPED_CHAIN:
            self.latency = max(self.latency, chain)
        if fold.is_scan:
            if walk.along in fold.along:  # each step of the scan in a register waits for the last
                self.arithmetic[last] += shuffles * self.registers
                self.latency = max(self.latency, min(1.6 * shuffles, 40))
            return
        if walk.along in fold.along:
            # Every pass asks whether it is the last, and the branches cost jammed loops registers.
            self.arithmetic[last] += (3 * self.tail + bool(self.tail) * bool(walk.jams)) * states
            self.arithmetic[inner] += self._copies(kept) * (shuffles + cost * self.registers)
        passing = 3 if fold.words <= self.profile.words else 3 * self.registers  # such as an index
        held = states * fold.words * len(self.profile.folds)
        spilled = max(held + passing - self.machine.registers, 0)
        self.stores[last] += spilled
        self.waits[last] += spilled / 2
        if any(v in fold.along for v, _ in self.loops[:inner]):  # an array of accumulators
            self.loads[inner] += states * fold.words
            self.stores[inner] += states * fold.words
        if walk.slab:
            self.waits[last] += states * fold.words / walk.slab.terms
        assert fold.target is not None
        stride = fold.target.strides.get(walk.along, 0)
        arithmetic, stores = self._moves(fold.target, stride)
        times = self.profile.count(kept) / (self.machine.lanes if stride != 0 else 1)
        self.waits[0] += times * max(arithmetic / _ARITHMETIC_PER_CYCLE, stores)
