// Circular functions of one register, and their inverses.
#pragma once

#include "vmath_tables.h"

namespace sl::native {

// Above this, lanes go to libm one by one.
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
template <class R> SL_INLINE Quadrant<R> quadrant(R a) {
  R rounded = fma(a, SL_CONSTANT(2 / kPi), SL_CONSTANT(kRounder<R>));
  R r = minus_quarter_turns(rounded - kRounder<R>, a), square = r * r;
  return {fma(r * square, polynomial(square, kSin), r),
          fma(square, polynomial(square, kCos), SL_CONSTANT(1)), Bits<R>(rounded)};
}

template <class R> SL_INLINE R usual_sin(R x) {
  return flip_sign(quadrant(abs(x)).sine(), sign_bit(x));
}
template <class R> SL_INLINE R usual_cos(R x) {
  Quadrant<R> q = quadrant(abs(x));
  q.turns += 1;
  return q.sine();
}
template <class R> SL_INLINE R usual_tan(R x) {
  Quadrant<R> q = quadrant(abs(x));
  auto odd = q.bit_as_sign(0) < 0;
  return flip_sign(select(odd, -q.cos, q.sin) / select(odd, q.sin, q.cos), sign_bit(x));
}

// The sign bit is set for a huge angle, and for NaN.
template <class R> SL_INLINE Ints<R> unusual_angle(R x) {
  return Ints<R>(SL_CONSTANT(kLargestAngle)) - Ints<R>(abs(x));
}
template <class R, class Function> SL_INLINE R with_huge_angles(R x, R result, Function libm) {
  return patch_lanes(result, mask_bits(abs(x) > kLargestAngle), libm, x);
}
template <class R> SL_OUTLINE R sin(R x) {
  return with_huge_angles(x, usual_sin(x), [](f64 a) { return __builtin_sin(a); });
}
template <class R> SL_OUTLINE R cos(R x) {
  return with_huge_angles(x, usual_cos(x), [](f64 a) { return __builtin_cos(a); });
}
template <class R> SL_OUTLINE R tan(R x) {
  return with_huge_angles(x, usual_tan(x), [](f64 a) { return __builtin_tan(a); });
}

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
