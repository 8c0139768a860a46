// Circular functions of one register, and their inverses.
#pragma once

#include "vmath_tables.h"

namespace sl::native {

// Above this, lanes are reduced one by one.
constexpr f32 kLargestAngle = 0x1p20;

// The sine and cosine of what is left of an angle after a whole number of quarter turns, whose
// count is in the low bits of turns.
template <class R> struct Quadrant {
  R sin, cos;
  Bits<R> turns;
  SL_INLINE Ints<R> bit_as_sign(int bit) const {
    return Ints<R>(turns << (8 * sizeof(Lane<R>) - 1 - bit));
  }
  SL_INLINE R sine() const {
    return flip_sign(select(bit_as_sign(0) < 0, cos, sin), sign_bit(R(bit_as_sign(1))));
  }
};

template <class R> SL_INLINE R minus_quarter_turns(R n, R a) {
  if constexpr (kSingle<R> && !kHasFma) {
    return narrow_to_f32(minus_quarter_turns(widen<0>(n), widen<0>(a)),
                         minus_quarter_turns(widen<1>(n), widen<1>(a)));
  } else {
    a = fma(n, SL_EITHER(-0x1.921fb6p+0, -0x1.921fb544p+0), a);
    a = fma(n, SL_EITHER(0x1.777a5cp-25, -0x1.0b4611a6p-34), a);
    return fma(n, SL_EITHER(0x1.ee59dap-50, -0x1.3198a2e037073p-69), a);
  }
}

// The binary digits of 2 / pi, after a word of zeros.
constexpr u64 kTwoOverPi[] = {
    0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041,
    0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,
    0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b,
    0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
    0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
};

// Payne and Hanek's reduction. Digits of 2 / pi that only add whole turns are left out, and the
// next 192 give the rest: no f64 is nearer to a quarter turn than 2^-62 of one.
template <class T> SL_OUTLINE T minus_many_quarter_turns(f64 angle, u64& turns) {
  using u128 = unsigned __int128;
  u64 bits;
  __builtin_memcpy(&bits, &angle, 8);
  const u64 mantissa = bits << 12 >> 12 | u64(1) << 52, first = (bits >> 52) - 1075 + 62;
  const auto times_word = [=](u64 k) {
    const u64* at = kTwoOverPi + first / 64 + k;
    return u128(mantissa) * u64((u128(at[0]) << 64 | at[1]) >> (64 - first % 64));
  };
  const u128 quarters = (times_word(0) << 64) + times_word(1) + (times_word(2) >> 64);
  const bool rounds_up = quarters >> 125 & 1;
  turns = u64(quarters >> 126) + rounds_up;
  const u128 rest = rounds_up ? -(quarters << 2) : quarters << 2;
  const int zeros = __builtin_clzll(u64(rest >> 64) | 1);
  const u64 radians = u128(u64(rest << zeros >> 64)) * 0xc90fdaa22168c235 >> 64;  // pi / 2
  return T(f64(radians) * (rounds_up ? -0x1p-63 : 0x1p-63) / f64(u64(1) << zeros));
}

template <bool kMayBeHuge = false, class R> SL_INLINE Quadrant<R> quadrant(R a) {
  R rounded = fma(a, SL_CONSTANT(2 / kPi), SL_CONSTANT(kRounder<R>));
  R r = minus_quarter_turns(rounded - kRounder<R>, a);
  Bits<R> turns = Bits<R>(rounded);
  if constexpr (kMayBeHuge) {
    u32 lanes = mask_bits((a > kLargestAngle) & (a < SL_CONSTANT(kInfinity)));
    for (u64 count; lanes; lanes &= lanes - 1) {
      const int i = __builtin_ctz(lanes);
      r[i] = minus_many_quarter_turns<Lane<R>>(a[i], count);
      turns[i] = count;
    }
  }
  R square = r * r;
  return {fma(r * square, polynomial(square, kSin), r),
          fma(square, polynomial(square, kCos), SL_CONSTANT(1)), turns};
}

template <bool kMayBeHuge = false, class R> SL_INLINE R usual_sin(R x) {
  return flip_sign(quadrant<kMayBeHuge>(abs(x)).sine(), sign_bit(x));
}
template <bool kMayBeHuge = false, class R> SL_INLINE R usual_cos(R x) {
  Quadrant<R> q = quadrant<kMayBeHuge>(abs(x));
  q.turns += 1;
  return q.sine();
}
template <bool kMayBeHuge = false, class R> SL_INLINE R usual_tan(R x) {
  Quadrant<R> q = quadrant<kMayBeHuge>(abs(x));
  auto odd = q.bit_as_sign(0) < 0;
  return flip_sign(select(odd, -q.cos, q.sin) / select(odd, q.sin, q.cos), sign_bit(x));
}

// The sign bit is set for a huge angle, and for NaN.
template <class R> SL_INLINE Ints<R> unusual_angle(R x) {
  return Ints<R>(SL_CONSTANT(kLargestAngle)) - Ints<R>(abs(x));
}
template <class R> SL_OUTLINE R sin(R x) { return usual_sin<true>(x); }
template <class R> SL_OUTLINE R cos(R x) { return usual_cos<true>(x); }
template <class R> SL_OUTLINE R tan(R x) { return usual_tan<true>(x); }

// quarters * pi / 2 + x, with the part of pi that does not fit in one float.
template <class R> SL_INLINE R plus_quarter_turns(R quarters, R x) {
  x = fma(quarters, SL_EITHER(-0x1.777a5cp-25, 0x1.1a62633145c07p-54), x);
  return fma(quarters, SL_CONSTANT(kPi / 2), x);
}

// asin(a) up to 1/2, and acos(a) = 2 asin(sqrt((1 - a) / 2)) above.
template <class R> SL_INLINE R smaller_arc(R a) {
  auto far = a > 0.5f;
  R square = select(far, 0.5f - 0.5f * a, a * a), s = select(far, 2 * sqrt(square), a);
  return fma(s * square, polynomial(square, kAsin), s);
}
template <class R> SL_OUTLINE R asin(R x) {
  R a = abs(x), arc = smaller_arc(a);
  return flip_sign(select(a > 0.5f, plus_quarter_turns(SL_CONSTANT(1), -arc), arc), sign_bit(x));
}
template <class R> SL_OUTLINE R acos(R x) {
  auto far = abs(x) > 0.5f;
  R arc = flip_sign(smaller_arc(abs(x)), sign_bit(x));
  R quarters = select(far, select(x < 0, SL_CONSTANT(2), R{}), SL_CONSTANT(1));
  return plus_quarter_turns(quarters, select(far, arc, -arc));
}

template <class R> SL_INLINE R atan_to_one(R a) {
  R square = a * a;
  return fma(a * square, polynomial(square, kAtan), a);
}
template <class R> SL_OUTLINE R atan(R x) {
  R a = abs(x), arc = atan_to_one(select(a > 1, 1 / a, a));
  return flip_sign(select(a > 1, plus_quarter_turns(SL_CONSTANT(1), -arc), arc), sign_bit(x));
}
template <class R> SL_OUTLINE R atan2(R y, R x) {
  R rise = abs(y), run = abs(x), one = SL_CONSTANT(1);
  auto steep = rise > run, left = Ints<R>(x) < 0;
  R ratio = select(steep, run, rise) / select(steep, rise, run);
  ratio = select(rise == run, select(run == 0, R{}, one), ratio);  // 0 / 0 and inf / inf.
  R arc = atan_to_one(ratio), quarters = select(steep, one, select(left, one + one, R{}));
  return flip_sign(plus_quarter_turns(quarters, select(steep ^ left, -arc, arc)), sign_bit(y));
}

}  // namespace sl::native
