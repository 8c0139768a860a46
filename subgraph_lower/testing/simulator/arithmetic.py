"""Decodes the instructions that compute within one thread."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import floats
from .ptx import Instruction, elements, literal
from .races import Array
from .threads import DTYPES, Step, Threads, reader

Formula = Callable[..., Any]  # from arrays to an array

_ROUNDINGS = "rn", "rz", "rm", "rp"
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
# The hardware approximates some of these, to within a few units in the last place.
_OF_FLOATS: dict[str, Formula] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fma": floats.fma},
    **{"neg": np.negative, "abs": np.abs, "copysign": lambda sign, x: np.copysign(x, sign)},
    **{"rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x)},
    **{"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh},
}
_RELATIONS: dict[str, Formula] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
}
_RELATIONS_OF_FLOATS: dict[str, Formula] = {
    **_RELATIONS,
    "neu": np.not_equal,  # Those that end in "u" hold for NaN too.
    **{"ne": lambda a, b: (a < b) | (a > b), "equ": lambda a, b: ~((a < b) | (a > b))},
    **{"ltu": lambda a, b: ~(a >= b), "leu": lambda a, b: ~(a > b)},
    **{"gtu": lambda a, b: ~(a <= b), "geu": lambda a, b: ~(a < b)},
    **{"nan": lambda a, b: (a != a) | (b != b), "num": lambda a, b: (a == a) & (b == b)},
}


def decode(instruction: Instruction) -> Step:
    """Raises `NotImplementedError` or `LookupError` for an instruction that is not known here."""
    if special := _DECODERS.get(instruction.opcode):
        return special(instruction)
    return (_of_floats if _is_float(instruction.types[-1]) else _of_integers)(instruction)


def computing(instruction: Instruction, formula: Formula, kinds: Sequence[str] = ()) -> Step:
    """The first operand becomes `formula` of the others, read as `kinds` or as the last type."""
    target, *sources = instruction.operands
    kinds = kinds or instruction.types[-1:] * len(sources)
    readers = [reader(source, kind) for source, kind in zip(sources, kinds, strict=True)]
    if len(readers) == 2:  # the commonest, without building a list
        a, b = readers
        return lambda threads: threads.write(target, formula(a(threads), b(threads)))
    return lambda threads: threads.write(target, formula(*[read(threads) for read in readers]))


def _is_float(kind: str) -> bool:
    return "f" in kind


def _bits(kind: str) -> int:
    return 8 * DTYPES[kind].itemsize


def _move(instruction: Instruction) -> Step:
    """It also splits a register into narrower ones, and joins those."""
    instruction.accept()
    (kind,), (targets, sources) = instruction.types, map(elements, instruction.operands)
    if len(targets) == len(sources):
        read, target = reader(sources[0], kind), targets[0]
        return lambda threads: threads.write(target, read(threads))
    whole, part = f"b{_bits(kind)}", f"b{_bits(kind) // max(len(targets), len(sources))}"
    if len(sources) > 1:
        join = lambda *parts: side_by_side(parts).view(DTYPES[whole]).ravel()
        flattened = instruction._replace(operands=(*targets, *sources))
        return computing(flattened, join, [part] * len(sources))
    read = reader(sources[0], whole)

    def split(threads: Threads) -> None:
        value = read(threads)
        for number, target in enumerate(targets):
            threads.write(target, (value >> number * _bits(part)).astype(DTYPES[part]))

    return split


def side_by_side(columns: Sequence[Array]) -> Array:
    table = np.empty((max(map(len, columns)), len(columns)), columns[0].dtype)
    for number, column in enumerate(columns):
        table[:, number] = column
    return table


def _select(instruction: Instruction) -> Step:
    instruction.accept()
    choose: Formula = lambda a, b, condition: np.where(condition, a, b)
    return computing(instruction, choose, (*instruction.types * 2, "pred"))


def _compare(instruction: Instruction) -> Step:
    (kind,), (relation,) = instruction.types, set(instruction.modifiers) - {"ftz"}
    test = (_RELATIONS_OF_FLOATS if _is_float(kind) else _RELATIONS)[relation]
    if "ftz" in instruction.modifiers:
        test = _on_operands(test, floats.flushed)
    if kind.endswith("16") and _is_float(kind):
        test = _on_operands(test, lambda x: floats.widen(x, kind))
    targets = instruction.operands[0].split("|")
    if len(targets) != 1 + kind.endswith("x2"):
        raise NotImplementedError
    if len(targets) == 1:
        return computing(instruction, test)
    pair = _on_operands(test, lambda x: _unpacked(x, kind))
    a, b = (reader(each, kind) for each in instruction.operands[1:])

    def compare_pairs(threads: Threads) -> None:
        for target, holds in zip(targets, pair(a(threads), b(threads)).T):
            threads.write(target, holds.copy())

    return compare_pairs


def _on_operands(formula: Formula, change: Formula) -> Formula:
    return lambda *operands: formula(*map(change, operands))


def _on_result(formula: Formula, change: Formula) -> Formula:
    return lambda *operands: change(formula(*operands))


def _unpacked(pairs: Array, kind: str) -> Array:
    return floats.widen(pairs.view(np.uint16).reshape(-1, 2), kind.removesuffix("x2"))


def _of_floats(instruction: Instruction) -> Step:
    instruction.accept("rn rz rm rp approx full ftz sat NaN")
    opcode, modifiers, (kind,) = instruction.opcode, instruction.modifiers, instruction.types
    rounding = next((each for each in modifiers if each in _ROUNDINGS), "rn")
    if opcode in ("min", "max"):
        formula = _extremum(opcode, "NaN" in modifiers)
    elif rounding == "rn":
        formula = _OF_FLOATS[opcode]
    else:
        fma, one = functools.partial(floats.fma, rounding=rounding), np.ones(1, DTYPES[kind])
        directed: dict[str, Formula] = {
            "fma": fma,
            "add": lambda a, b: fma(a, one, b),
            "sub": lambda a, b: fma(b, -one, a),
            "mul": lambda a, b: fma(a, b, -0.0 * one),
        }
        formula = directed[opcode]
    if "sat" in modifiers:
        formula = _on_result(formula, floats.saturated)
    if "ftz" in modifiers:
        formula = _on_result(_on_operands(formula, floats.flushed), floats.flushed)
    return computing(instruction, in_format(formula, kind))


def in_format(formula: Formula, kind: str) -> Formula:
    """`formula` for registers that hold one 16-bit float or two. Other types need nothing."""
    if kind.endswith("x2"):
        pack = lambda x: floats.narrow(x, kind.removesuffix("x2")).view(np.uint32).ravel()
        return _on_result(_on_operands(formula, lambda x: _unpacked(x, kind)), pack)
    if kind in ("f16", "bf16"):
        widened = _on_operands(formula, lambda x: floats.widen(x, kind))
        return _on_result(widened, lambda x: floats.narrow(x, kind))
    return formula


def _extremum(opcode: str, keeps_nan: bool) -> Formula:
    """Unlike numpy's, it has -0.0 less than 0.0."""
    is_max = opcode == "max"
    pick = [[np.fmin, np.fmax], [np.minimum, np.maximum]][keeps_nan][is_max]
    return lambda a, b: np.where(a == b, np.where(np.signbit(a) == is_max, b, a), pick(a, b))


def _convert(instruction: Instruction) -> Step:
    (to, source), modifiers = instruction.types, instruction.modifiers
    if not _is_float(source) and not _is_float(to):
        instruction.accept()
        return computing(instruction, lambda x: x.astype(DTYPES[to]))
    if to == "tf32":  # to the nearest, and ties away from zero
        instruction.accept("rna")
        return computing(instruction, lambda bits: (bits + 0x1000) & 0xFFFFE000, ["b32"])
    instruction.accept(f"rn ftz sat {' '.join(_TO_WHOLE)}" + " rz rm rp" * (to == "f32"))
    rounding = next((each for each in modifiers if each in _ROUNDINGS), "rn")
    to_whole = next((_TO_WHOLE[each] for each in modifiers if each in _TO_WHOLE), None)

    def convert(x: Array) -> Array:
        x = floats.widen(x, source)
        x = floats.flushed(x) if "ftz" in modifiers and source == "f32" else x
        x = to_whole(x) if to_whole else x
        if not _is_float(to):
            return _clamped(x, to)
        x = floats.saturated(x) if "sat" in modifiers else x
        result = floats.narrow(x, to.removesuffix("x2"))
        return result if rounding == "rn" else floats.directed(result, x - result, rounding)

    pair = lambda high, low: convert(high).astype(np.uint32) << 16 | convert(low)
    return computing(instruction, pair if to.endswith("x2") else convert)


def _clamped(x: Array, kind: str) -> Array:
    """NaN becomes 0, or the sign bit alone where either type has 64 bits."""
    dtype, limits = DTYPES[kind], np.iinfo(DTYPES[kind])
    is_wide = 8 in (x.itemsize, dtype.itemsize)
    for_nan = np.array([is_wide << limits.bits - 1], np.uint64).astype(dtype)
    inside = np.where(x <= limits.min, dtype.type(limits.min), x.astype(dtype))
    return np.where(x != x, for_nan, np.where(x >= limits.max, dtype.type(limits.max), inside))


def _truncated_quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


_OF_INTEGERS: dict[str, Formula] = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs},
    **{"div": _truncated_quotient, "rem": np.fmod, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
}


def _of_integers(instruction: Instruction) -> Step:
    opcode, modifiers, (kind,) = instruction.opcode, instruction.modifiers, instruction.types
    if "cc" in modifiers or opcode in ("addc", "subc", "madc"):
        return _with_carry(instruction)
    if opcode not in ("mul", "mad"):
        instruction.accept("relu")
        formula, relu = _OF_INTEGERS[opcode], lambda x: x.clip(0)
        return computing(instruction, _on_result(formula, relu) if modifiers else formula)
    (half,) = modifiers
    result = f"{kind[0]}{2 * _bits(kind)}" if half == "wide" else kind
    multiply = _product(half, result)
    if opcode == "mul":
        return computing(instruction, multiply)
    return computing(instruction, lambda a, b, c: multiply(a, b) + c, (kind, kind, result))


def _product(half: str, result: str) -> Formula:
    wide = functools.partial(np.multiply, dtype=DTYPES[result])
    products: dict[str, Formula] = {"lo": np.multiply, "wide": wide, "hi": _high_product}
    return products[half]


def _high_product(a: Array, b: Array) -> Array:
    """Python's integers stand in for those of 128 bits."""
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


def _with_carry(instruction: Instruction) -> Step:
    instruction.accept("cc lo hi")
    (target, *sources), kind = instruction.operands, instruction.types[0]
    unsigned, opcode = DTYPES[f"u{_bits(kind)}"], instruction.opcode
    readers, carry = [reader(each, kind) for each in sources], reader("%carry", "pred")
    multiply = opcode.startswith("mad") and _product(instruction.modifiers[0], kind)

    def run(threads: Threads) -> None:
        *first, last = (read(threads) for read in readers)
        a, b = (multiply(*first) if multiply else first[0]).view(unsigned), last.view(unsigned)
        carried = carry(threads) & opcode.endswith("c")
        total = a - b - carried if opcode.startswith("sub") else a + b + carried
        low, high = (a, b) if opcode.startswith("sub") else (total, a)
        threads.write(target, total)
        if "cc" in instruction.modifiers:
            threads.write("%carry", np.where(carried, low <= high, low < high))

    return run


def _shift(instruction: Instruction) -> Step:
    """numpy, like PTX, lets a long shift push every bit out."""
    instruction.accept()
    (kind,) = instruction.types
    shift = np.left_shift if instruction.opcode == "shl" else np.right_shift
    if (count := instruction.operands[2]).isdecimal() and literal(count) < _bits(kind):
        return computing(instruction, shift)
    formula = lambda x, count: shift(x, np.minimum(count, _bits(kind)).astype(x.dtype))
    return computing(instruction, formula, (kind, "u32"))


def _funnel_shift(instruction: Instruction) -> Step:
    instruction.accept("l r wrap clamp")
    direction, mode = instruction.modifiers

    def shift(low: Array, high: Array, count: Array) -> Array:
        both = high.astype(np.uint64) << 32 | low
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (both << count >> 32 if direction == "l" else both >> count).astype(np.uint32)

    return computing(instruction, shift)


def _extract_field(instruction: Instruction) -> Step:
    instruction.accept()
    (kind,) = instruction.types

    def extract(x: Array, start: Array, length: Array) -> Array:
        unused = (_bits(kind) - np.minimum(length, _bits(kind))).astype(x.dtype)
        return x >> start.astype(x.dtype) << unused >> unused

    return computing(instruction, extract, (kind, "u8", "u8"))


def _insert_field(instruction: Instruction) -> Step:
    instruction.accept()

    def insert(field: Array, x: Array, start: Array, length: Array) -> Array:
        mask = (np.ones(1, x.dtype) << length) - 1 << start
        return x & ~mask | field << start & mask

    return computing(instruction, insert, (*instruction.types * 2, "u8", "u8"))


def _permute_bytes(instruction: Instruction) -> Step:
    """Each 4 bits of the selector choose one of eight bytes, or that byte's sign."""
    instruction.accept()

    def permute(low: Array, high: Array, selector: Array) -> Array:
        choices = selector[:, None] >> np.array([0, 4, 8, 12], np.uint32)
        both = high.astype(np.uint64) << 32 | low
        chosen = (both[:, None] >> (choices & 7) * 8).astype(np.int8)
        return np.where(choices & 8, chosen >> 7, chosen).view(np.uint32).ravel()

    return computing(instruction, permute)


def _truth_table(instruction: Instruction) -> Step:
    instruction.accept()
    rows = [row for row in range(8) if literal(instruction.operands[4]) >> row & 1]

    def look_up(a: Array, b: Array, c: Array, _: Array) -> Array:
        terms = ((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in rows)
        return functools.reduce(np.bitwise_or, terms, a & 0)

    return computing(instruction, look_up)


def _of_bits(instruction: Instruction) -> Step:
    """These see an integer as a row of bits, with the lowest first."""
    instruction.accept()
    dtype = DTYPES[instruction.types[0]]
    formula = {
        "popc": lambda bits: bits.sum(1, np.uint32),
        "clz": lambda bits: (bits[:, ::-1].cumsum(1) == 0).sum(1, np.uint32),
        "brev": lambda bits: np.packbits(bits[:, ::-1], 1, "little").view(dtype).ravel(),
    }[instruction.opcode]
    row = lambda x: np.unpackbits(x[:, None].view(np.uint8), 1, bitorder="little")
    return computing(instruction, _on_operands(formula, row))


_DECODERS: dict[str, Callable[[Instruction], Step]] = {
    **{"mov": _move, "selp": _select, "setp": _compare, "cvt": _convert},
    **{"shl": _shift, "shr": _shift, "shf": _funnel_shift, "prmt": _permute_bytes},
    **{"bfe": _extract_field, "bfi": _insert_field, "lop3": _truth_table},
    **dict.fromkeys(("popc", "clz", "brev"), _of_bits),
}
