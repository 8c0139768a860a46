// Exponentials, logarithms and hyperbolic functions of one register.
#pragma once

#include "vmath_tables.h"

namespace sl::native {

#if SL_AVX512
// p * 2^n, or zero where x < lowest. Lanes that are masked off cost no denormal assist.
template <class R> SL_INLINE R scale_or_zero(R p, R n, R x, R lowest) {
  constexpr int not_less = 5, current_rounding = 4;
  if constexpr (kSingle<R>) {
    auto live = __builtin_ia32_cmpps512_mask(x, lowest, not_less, -1, current_rounding);
    return __builtin_ia32_scalefps512_mask(p, n, R{}, live, current_rounding);
  } else {
    auto live = __builtin_ia32_cmppd512_mask(x, lowest, not_less, -1, current_rounding);
    return __builtin_ia32_scalefpd512_mask(p, n, R{}, live, current_rounding);
  }
}
#endif

// x - n ln 2. The first part of the constant is short, so its product with n is exact.
template <class R> SL_INLINE R minus_ln2_times(R n, R x) {
  x = fma(n, SL_EITHER(-0x1.62e4p-1, -0x1.62e42fefa4p-1), x);
  return fma(n, SL_EITHER(-0x1.7f7d1cp-20, 0x1.8432a1b0e2634p-43), x);
}

// 2^Shift times 2^x or e^(x + tail), as 2^n times a polynomial of what n leaves over.
// A Narrow result must not overflow, and may be flushed to zero where it would be denormal.
template <bool Base2, bool Narrow, int Shift = 0, class R, class... Tail>
SL_INLINE R exponential(R x, Tail... tail) {
  constexpr int bias = kExponentBias<R>, spare = Narrow ? 0 : kMantissaBits<R> + 2;
  constexpr f64 unit = Base2 ? 1 : kLn2;
  constexpr Lane<R> rounder = kRounder<R> + Shift + (Narrow ? bias : 2 * bias);
  R lowest = SL_CONSTANT(-(bias + spare + Shift) * unit);
#if !SL_AVX512
  x = at_least(lowest, x);
#endif
  if constexpr (!Narrow) x = at_most(SL_CONSTANT((bias + 3) * unit), x);
  R rounded = Base2 ? x + rounder : fma(x, SL_CONSTANT(kLog2E), SL_CONSTANT(rounder));
  R n = rounded - rounder, p;
  if constexpr (Base2) {
    p = fma(polynomial(x - n, kExp2), x - n, SL_CONSTANT(1));
  } else {
    R r = Narrow && kHasFma && kSingle<R> ? fma(n, SL_CONSTANT(-kLn2), x) : minus_ln2_times(n, x);
    r = (r + ... + tail);
    p = fma(polynomial(r, kExp), r, SL_CONSTANT(1));
  }
#if SL_AVX512
  return scale_or_zero(p, Shift ? n + Shift : n, x, lowest);
#else
  // At the lowest x the first factor's exponent field is zero, so no denormal arises.
  if constexpr (Narrow) return p * low_bits_as_exponent(rounded);
  R second = select(Ints<R>(x) < 0, SL_EITHER(0x1p-25, 0x1p-54), SL_CONSTANT(16));
  return p * R(Bits<R>(low_bits_as_exponent(rounded)) - Bits<R>(second)) * second;
#endif
}
template <class R> SL_INLINE R exp(R x) { return exponential<false, false>(x); }
template <class R> SL_INLINE R exp2(R x) { return exponential<true, false>(x); }
template <class R> SL_INLINE R exp_nonpositive(R x) { return exponential<false, true>(x); }
template <class R> SL_INLINE R exp2_nonpositive(R x) { return exponential<true, true>(x); }

template <class R> SL_INLINE R expm1(R x) {
  constexpr Lane<R> rounder = kRounder<R> + kExponentBias<R> - 1;
  R clamped = at_most(SL_EITHER(89, 710), at_least(SL_CONSTANT(-40), x));
  R rounded = fma(clamped, SL_CONSTANT(kLog2E), SL_CONSTANT(rounder));
  R r = minus_ln2_times(rounded - rounder, clamped);
  R half_scale = low_bits_as_exponent(rounded);  // 2^n may overflow when the result does not.
  R half = fma(fma(r * r, polynomial(r, kExpm1), r), half_scale, half_scale - 0.5f);
  return select(abs(x) < 0x1p-60f, x, half + half);
}

// The addition formula for x = n ln(2) / 2 + r, where the tanh of the first term is
// (2^n - 1) / (2^n + 1). It has no cancellation near zero, and reaches 1 exactly.
template <class R> SL_INLINE R tanh(R x) {
  constexpr Lane<R> rounder = kRounder<R> + kExponentBias<R>;
  x = at_most(SL_CONSTANT(20), at_least(SL_CONSTANT(-20), x));
  R rounded = fma(x, SL_CONSTANT(2 * kLog2E), SL_CONSTANT(rounder));
  R r = fma(rounded - rounder, SL_CONSTANT(-kLn2 / 2), x), square = r * r;
  R t = r * fma(square, polynomial(square, kTanh), SL_CONSTANT(1));
  R scale = low_bits_as_exponent(rounded), sum = 1 + scale, difference = 1 - scale;
  return fma(sum, t, -difference) / fma(-difference, t, sum);
}

template <class R> SL_OUTLINE R cosh(R x) {
  R half = exponential<false, false, -1>(abs(x));
  return half + 0.25f / half;
}
template <class R> SL_OUTLINE R sinh(R x) {
  R a = abs(x), square = a * a, half = exponential<false, false, -1>(a);
  R small = fma(a * square, polynomial(square, kSinh), a);
  return flip_sign(select(a < 1, small, half - 0.25f / half), sign_bit(x));
}

// A number as (1 + f) / 2^(halvings / kHalving), with 1 + f between sqrt(1/2) and sqrt(2).
// For zero, infinity and arguments that have no logarithm, halvings is infinite or NaN.
template <class R> struct Reduced { R f, halvings; };
template <class R> constexpr Lane<R> kHalving = kSingle<R> ? 0x1p23 : 1;

// What to add to the bits of x to bring it into that range.
template <class R> SL_INLINE Ints<R> exponent_step(R x) {
  constexpr auto mantissa = (Lane<Ints<R>>(1) << kMantissaBits<R>) - 1;
  return (Ints<R>(SL_CONSTANT(0.7071067811865476)) + mantissa - Ints<R>(x)) & ~mantissa;
}
template <class R> SL_INLINE R halvings_of(Ints<R> step) {
  if constexpr (kSingle<R>) return __builtin_convertvector(step, R);
  else return R(Bits<R>(step) >> 52 ^ 0x4330000000000800) - (0x1p52 + 0x800);
}
template <class R> SL_INLINE Reduced<R> reduce_normal(R x) {
  Ints<R> step = exponent_step(x);
  return {R(Ints<R>(x) + step) - 1, halvings_of<R>(step)};
}
template <class R> SL_INLINE Reduced<R> reduce_any(R x) {
  auto tiny = x < SL_EITHER(0x1p-126, 0x1p-1022);
  Reduced<R> r = reduce_normal(select(tiny, x * 0x1p54f, x));
  R special = select(x == 0, SL_CONSTANT(kInfinity), select(x > 0, -x, SL_CONSTANT(kNan)));
  r.halvings += select(tiny, SL_CONSTANT(54 * kHalving<R>), R{});
  return {r.f, select((x > 0) & (x < SL_CONSTANT(kInfinity)), r.halvings, special)};
}
// Whether every lane is a positive normal number below limit, in one signed comparison.
template <class R> SL_INLINE bool all_normal_below(R x, R limit) {
  Bits<R> offset = Bits<R>(SL_CONSTANT(kInfinity));  // It wraps the least normal to the lowest int.
  return all(Ints<R>(Bits<R>(limit) + offset) > Ints<R>(Bits<R>(x) + offset));
}
template <class R> SL_INLINE Reduced<R> reduce(R x) {
  if (SL_LIKELY(all_normal_below(x, SL_CONSTANT(kInfinity)))) return reduce_normal(x);
  return reduce_any(x);
}

// log(1 + f) - f + start.
template <class R> SL_INLINE R log_series(R f, R start) {
  if constexpr (kSingle<R>) {
    return fma(f * f, polynomial(f, kLog1p), start);
  } else {  // log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    R s = f / (2 + f), square = s * s;
    return fma(-s, fma(-2 * square, polynomial(square, kAtanh), f), start);
  }
}
template <class R> SL_INLINE R log_of(Reduced<R> r) {
  return log_series(r.f, fma(r.halvings, SL_CONSTANT(-kLn2 / kHalving<R>), r.f));
}
template <class R> SL_INLINE R log(R x) { return log_of(reduce(x)); }
template <class R> SL_INLINE R log2(R x) {
  Reduced<R> r = reduce(x);
  return fma(log_series(r.f, r.f), SL_CONSTANT(kLog2E), r.halvings * (-1 / kHalving<R>));
}
template <class R> SL_INLINE R log1p(R x) {
  R sum = 1 + x;
  Ints<R> step = exponent_step(sum);
  R scale = R(Ints<R>(SL_CONSTANT(1)) + step);
  Reduced<R> r{fma(x, scale, -(1 - scale)), halvings_of<R>(step)};
  R limit = SL_EITHER(0x1p126, 0x1p1022);
  if (SL_UNLIKELY(!all_normal_below(sum, limit))) {
    auto usual = (sum > 0) & (sum < limit);
    Reduced<R> other = reduce_any(sum);
    r = {select(usual, r.f, other.f), select(usual, r.halvings, other.halvings)};
  }
  return log_of(r);
}

template <class R> SL_OUTLINE R asinh(R x) {
  R a = abs(x), square = a * a;
  auto large = a > 0x1p60f;
  R result = log1p(select(large, a, a + square / (1 + sqrt(1 + square))));
  return flip_sign(result + select(large, SL_CONSTANT(kLn2), R{}), sign_bit(x));
}
template <class R> SL_OUTLINE R acosh(R x) {
  R t = select(x < 1, SL_CONSTANT(kNan), x - 1);
  auto large = t > 0x1p60f;
  return log1p(select(large, t, t + sqrt(fma(t, t, t + t)))) +
         select(large, SL_CONSTANT(kLn2), R{});
}
template <class R> SL_OUTLINE R atanh(R x) {
  R a = abs(x);
  return flip_sign(0.5f * log1p((a + a) / (1 - a)), sign_bit(x));
}

}  // namespace sl::native
