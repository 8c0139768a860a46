"""Single instructions, against Python's integers and exact fractions."""

import math
import random
import struct
import types
from fractions import Fraction

import pytest
import torch

pytest.importorskip("numpy")

from subgraph_lower.testing.simulator.grid import IN_STEP, Kernel
from subgraph_lower.testing.simulator.launcher import extent

TEMPLATE = """.visible .entry probe(.param .u64 table) {{
    ld.param.u64 %rd1, [table]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd2, %r1, 32, %rd1;
    ld.global.v2.b64 {{a, b}}, [%rd2]; ld.global.b64 c, [%rd2+16]; mov.b64 d, 0;
    {};
    st.global.b64 [%rd2+24], d; ret;
}}"""
COUNT = 256


def execute(code, rows):
    """Each thread gets one row's bits in the registers a, b and c. Gives what it leaves in d."""
    table = torch.tensor([[x % 2**64 for x in (*row, 0)] for row in rows], dtype=torch.uint64)
    metadata = types.SimpleNamespace(name="probe", num_warps=len(rows) // 32, shared=0)
    binary = types.SimpleNamespace(asm={"ptx": TEMPLATE.format(code)}, metadata=metadata)
    Kernel(binary, "").launch(1, [table.data_ptr()], [extent("table", table, True)], [IN_STEP])
    return table[:, 3].tolist()


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def permuted(a, b, c):
    chosen = [(struct.pack("<2I", a, b)[c >> n & 7], c >> n & 8) for n in (0, 4, 8, 12)]
    return int.from_bytes([255 * (x >> 7) if sign else x for x, sign in chosen], "little")


OF_WORDS = {
    "mul.hi.s32 d, a, b": lambda a, b, c: signed(a) * signed(b) >> 32,
    "max.s32.relu d, a, b": lambda a, b, c: max(signed(a), signed(b), 0),
    "or.b32 b, b, 1; div.s32 d, a, b": lambda a, b, c: int(Fraction(signed(a), signed(b | 1))),
    "shl.b32 d, a, b": lambda a, b, c: a << min(b, 32),
    "shr.s32 d, a, b": lambda a, b, c: signed(a) >> min(b, 32),
    "shf.l.wrap.b32 d, a, b, c": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 d, a, b, c": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "bfe.s32 d, a, 5, 9": lambda a, b, c: signed(a >> 5, 9),
    "bfi.b32 d, a, b, 8, 4": lambda a, b, c: b & ~0xF00 | a % 16 << 8,
    "prmt.b32 d, a, b, c": permuted,
    "lop3.b32 d, a, b, c, 0x6a": lambda a, b, c: a & b ^ c,
    "popc.b32 d, a": lambda a, b, c: a.bit_count(),
    "clz.b32 d, a": lambda a, b, c: 32 - a.bit_length(),
    "brev.b32 d, a": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "cvt.s32.s8 d, a": lambda a, b, c: signed(a, 8),
    "add.cc.u32 d, a, b; addc.u32 d, c, 0": lambda a, b, c: c + (a + b >> 32),
    "sub.cc.u32 d, a, b; subc.u32 d, c, 0": lambda a, b, c: c - (a < b),
    "atom.global.cas.b32 d, [%rd2], b, c; ld.global.b32 d, [%rd2]": lambda a, b, c: (a, c)[a == b],
    """and.b32 a, a, 1; to: .branchtargets first, second; brx.idx a, to;
    second: add.s32 b, b, c; first: mov.b32 d, b""": lambda a, b, c: b + a % 2 * c,
    """and.b32 a, a, 7; again: add.s32 d, d, b; sub.s32 a, a, 1; setp.ge.s32 p, a, 0;
    @p bra again""": lambda a, b, c: b * (a % 8 + 1),
}


@pytest.mark.parametrize("code", OF_WORDS, ids=lambda code: code[:24])
def test_integers(code):
    draw = random.Random(0)
    word = lambda: draw.choice(
        [draw.getrandbits(32), draw.choice([0, 1, 31, 32, 2**31, 2**32 - 1])]
    )
    rows = [(word(), word(), word()) for _ in range(COUNT)]
    assert [d % 2**32 for d in execute(code, rows)] == [OF_WORDS[code](*x) % 2**32 for x in rows]


@pytest.mark.parametrize("rounding", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("bits", [32, 64])
def test_a_fused_multiply_add_rounds_once(bits, rounding):
    dtype, words = (torch.float32, torch.int32) if bits == 32 else (torch.float64, torch.int64)
    x = torch.randn(COUNT, 3, dtype=dtype)
    x[::2, 2] = -x[::2, 0] * x[::2, 1]  # which leaves only the product's rounding error
    x[1::4, 2] *= 1e-9
    results = execute(f"fma.{rounding}.f{bits} d, a, b, c", x.view(words).tolist())
    got = torch.tensor([signed(d, bits) for d in results], dtype=words).view(dtype)
    below, above = (got.nextafter(torch.full_like(got, way)) for way in (-math.inf, math.inf))
    for row in torch.column_stack([x, below, got, above]).tolist():
        a, b, c, low, result, high = map(Fraction, row)
        exact = a * b + c
        if rounding == "rn":
            assert abs(exact - result) <= min(exact - low, high - exact)
        elif rounding == "rm" or (rounding == "rz" and exact > 0):
            assert result <= exact < high
        else:
            assert low < exact <= result


def test_conversions_to_integers_saturate():
    x = torch.tensor([math.nan, math.inf, -math.inf, 3e9, -3e9, -2.7, 2.5, 2147483520.0] * 4)
    results = execute("cvt.rzi.s32.f32 d, a", x.view(torch.int32)[:, None].expand(-1, 3).tolist())
    top = 2**31 - 1
    assert list(map(signed, results[:8])) == [0, top, ~top, top, ~top, -2, 2, 2147483520]


ACROSS_LANES = {
    "shfl.sync.down.b32 d, a, 3, 0x181f, -1": lambda x, n: x[n + 3 * (n % 8 < 5)],
    "shfl.sync.up.b32 d, a, 2, 0, -1": lambda x, n: x[n - 2 * (n >= 2)],
    "shfl.sync.idx.b32 d, a, a, 31, -1": lambda x, n: x[x[n] % 32],
    """and.b32 b, %laneid, 28; shl.b32 b, 15, b;
    redux.sync.min.u32 d, a, b""": lambda x, n: min(x[n & 28 :][:4]),
    """and.b32 b, a, 1; setp.ne.b32 p, b, 0;
    vote.sync.ballot.b32 d, p, -1""": lambda x, n: sum(a % 2 << k for k, a in enumerate(x)),
    "movmatrix.sync.aligned.m8n8.trans.b16 d, a": lambda x, n: sum(
        (x[(n % 4 * 2 + half) * 4 + n // 8] >> n // 4 % 2 * 16 & 0xFFFF) << 16 * half
        for half in (0, 1)
    ),
}


@pytest.mark.parametrize("code", ACROSS_LANES, ids=lambda code: code[:24])
def test_across_a_warp(code):
    warps = torch.randint(2**32, (2, 32)).tolist()
    got = execute(code, [(a, 0, 0) for warp in warps for a in warp])
    assert got == [ACROSS_LANES[code](warp, lane) for warp in warps for lane in range(32)]
