// pow and log10 of one register. They work in extra precision, so that results that are whole
// numbers come out exact.
#pragma once

#include "exponential.h"

namespace sl::native {

// The logarithm of an f64 as an unevaluated sum, good to about 65 bits.
template <class R> struct Sum { R high, low; };
template <class R> SL_INLINE Sum<R> ordered_sum(R large, R small) {
  R high = large + small;
  return {high, large - high + small};
}
template <class R> SL_INLINE Sum<R> precise_log(Reduced<R> r) {
  Sum<R> divisor = ordered_sum(SL_CONSTANT(2), r.f);
  R inverse = 1 / divisor.high, s = r.f * inverse, back = s * divisor.high;
  R s_low = (r.f - back - product_error(s, divisor.high, back) - s * divisor.low) * inverse;
  R square = s * s, cube = square * s;
  R cube_low = fma(product_error(s, s, square), s, product_error(square, s, cube));
  R two_thirds = SL_CONSTANT(2.0 / 3), term = cube * two_thirds;
  R low = fma(cube, SL_CONSTANT(0x1.5555555555555p-55), product_error(cube, two_thirds, term));
  low = fma(cube_low, two_thirds, fma(2 * s_low, fma(square, square, 1 + square), low));
  low = fma(r.halvings, SL_CONSTANT(0x1.8432a1b0e2634p-43), low);
  Sum<R> series = ordered_sum(2 * s, term);
  Sum<R> total = ordered_sum(r.halvings * -0x1.62e42fefa4p-1, series.high);
  low = fma(2 * cube * square, polynomial(square, kAtanhTail), low + series.low + total.low);
  return ordered_sum(total.high, low);
}

// The binary logarithm of half the lanes of an f32 register, good to about 36 bits.
template <int Which, class R> SL_INLINE F64 widened_log2(Reduced<R> r) {
  F64 f = widen<Which>(r.f), s = f / (2 + f);
  return fma(s, polynomial(s * s, kCoarseLog2), widen<Which>(r.halvings * (-1 / kHalving<R>)));
}
// 2^(a b) to about 30 bits, where that is a normal f64.
template <class R> SL_INLINE R coarse_exp2_of_product(R a, R b) {
  R rounder = SL_CONSTANT(kRounder<R> + kExponentBias<R>), rounded = fma(a, b, rounder);
  R r = fma(a, b, rounder - rounded);
  return fma(polynomial(r, kCoarseExp2), r, SL_CONSTANT(1)) * low_bits_as_exponent(rounded);
}

template <class R> SL_OUTLINE R log10(R x) {
  Reduced<R> r = reduce(x);
  if constexpr (kSingle<R>) {
    constexpr f64 log10_2 = 0.3010299956639812;
    return narrow_to_f32(widened_log2<0>(r) * log10_2, widened_log2<1>(r) * log10_2);
  } else {
    Sum<R> log = precise_log(r);
    R factor = SL_CONSTANT(0x1.bcb7b1526e50ep-2), high = log.high * factor;
    R low = fma(log.low, factor, product_error(log.high, factor, high));
    low = fma(log.high, SL_CONSTANT(0x1.95355baaafad3p-57), low);
    return select(abs(r.halvings) < kInfinity, high + low, -r.halvings);
  }
}

// e^(high + low) / 2^n for f64, with an error little above that of the last rounding.
template <class R> SL_INLINE R precise_exp(R high, R low, R n) {
  R r = fma(n, SL_CONSTANT(-0x1.62e42fefa4p-1), high);
  Sum<R> rest = ordered_sum(r, fma(n, SL_CONSTANT(0x1.8432a1b0e2634p-43), low));
  Sum<R> p = ordered_sum(SL_CONSTANT(1), rest.high);
  R square = rest.high * rest.high;
  return p.high + fma(square, polynomial(rest.high, kExpm1), fma(rest.low, p.high, p.low));
}

// x^y for a finite, positive x, where y log2(x) is within 1000 of zero; or in two steps, 2000.
template <bool InTwoSteps, class R> SL_INLINE R power(Reduced<R> x, R y) {
  if constexpr (kSingle<R>) {
    return narrow_to_f32(coarse_exp2_of_product(widened_log2<0>(x), widen<0>(y)),
                         coarse_exp2_of_product(widened_log2<1>(x), widen<1>(y)));
  } else {
    constexpr f64 rounder = kRounder<R> + kExponentBias<R>;
    Sum<R> log = precise_log(x);
    R high = y * log.high, rounded = fma(high, SL_CONSTANT(kLog2E), SL_CONSTANT(rounder));
    R n = rounded - rounder;
    R p = precise_exp(high, fma(y, log.low, product_error(y, log.high, high)), n);
    if constexpr (!InTwoSteps) return p * low_bits_as_exponent(rounded);
    R first = floor(n * 0.5);
    return p * low_bits_as_exponent(first + rounder) * low_bits_as_exponent(n - first + rounder);
  }
}

// Zero is usual too, since pictures and the results of relu are full of it.
template <class R> SL_INLINE R usual_pow(R x, R y) {
  return select(x == 0, R{}, power<false>(reduce_normal(x), y));
}
// The sign bit is set unless x is normal and positive, or is +0 with y positive, and y log2(x) is
// certainly in range.
template <class R> SL_INLINE Ints<R> unusual_power(R x, R y) {
  auto is_zero = (Ints<R>(x) == 0) & (y > 0);
  auto is_normal = (x >= SL_EITHER(0x1p-126, 0x1p-1022)) & (x < SL_CONSTANT(kInfinity));
  R doublings = fma(abs(reduce_normal(x).halvings), SL_CONSTANT(1 / kHalving<R>), SL_CONSTANT(1));
  return ~(is_zero | (is_normal & (doublings * abs(y) < 1000)));
}

template <class R> SL_OUTLINE R pow(R x, R y) {
  R a = abs(x), infinity = SL_CONSTANT(kInfinity), limit = SL_EITHER(120, 800);
  Reduced<R> r = reduce_any(a);
  R rough = y * log_of(r);  // It is NaN for a NaN, and for zero times infinity.
  R beyond = select(rough < 0, R{}, rough * infinity);
  R result = select(abs(rough) < limit, power<true>(r, y), beyond);
  auto whole = round(y) == y, odd = whole & (round(y * 0.5f) != y * 0.5f);
  result = select((y == 0) | (x == 1) | ((a == 1) & whole), SL_CONSTANT(1), result);
  return select((x < 0) & (a < infinity) & ~whole, SL_CONSTANT(kNan),
                flip_sign(result, sign_bit(x) & odd));
}

}  // namespace sl::native
