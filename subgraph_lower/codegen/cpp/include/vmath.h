// Elementary functions of f32 and f64. docs/math-functions.md gives their error bounds.
//
// Each is written once, for a register. The scalar form is one lane of it, so both give the same
// bits.
#pragma once

#include "exponential.h"
#include "power.h"
#include "simd.h"
#include "trigonometric.h"

namespace sl {
namespace native {

// exp(a^2) erfc(a), for a >= 0.
template <class R> SL_INLINE R erfcx_nonnegative(R a) {
  R finite = at_most(SL_CONSTANT(0x1p60), a);
  return polynomial((finite - 3) / (finite + 3), kErfcx) / (a + 0.5f);
}
template <class R> SL_INLINE R erfc_nonnegative(R a) {
  a = at_most(SL_CONSTANT(28), a);
  R square = a * a;
  return erfcx_nonnegative(a) * exponential<false, false>(-square, -product_error(a, a, square));
}
template <class R> SL_OUTLINE R erfc(R x) {
  R tail = erfc_nonnegative(abs(x));
  return select(x == 0, SL_CONSTANT(1), select(x < 0, 2 - tail, tail));
}

// -expm1(log erfc(a)). That logarithm needs fewer and fewer digits as erfc vanishes, so one
// polynomial serves all the way.
template <class R> SL_INLINE R erf_f64(R x) {
  constexpr f64 rounder = kRounder<R> + kExponentBias<R>;
  R a = at_most(SL_CONSTANT(6.1), abs(x)), excess = polynomial(a, kLogErfc);
  R rounded = fma(fma(a, excess, a), SL_CONSTANT(-kLog2E), SL_CONSTANT(rounder));
  R r = fma(-a, excess, minus_ln2_times(rounded - rounder, -a));
  R scale = low_bits_as_exponent(rounded);
  return copysign(fma(fma(r * r, polynomial(r, kExpm1), r), -scale, 1 - scale), x);
}
template <class R> SL_INLINE R erf(R x) {
  if constexpr (kSingle<R>) {
    // The ratio has passed 1 at the limit, so the second clamp makes the tails exact.
    x = at_most(SL_CONSTANT(4.5), at_least(SL_CONSTANT(-4.5), x));
    R square = x * x, ratio = x * polynomial(square, kErfAbove) / polynomial(square, kErfBelow);
    return at_most(SL_CONSTANT(1), at_least(SL_CONSTANT(-1), ratio));
  } else {
    return erf_f64(x);
  }
}

// Long division, in which no subtraction rounds.
template <class T> SL_OUTLINE T long_fmod(T x, T y) {
  T rest = x < 0 ? -x : x;
  const T divisor = y < 0 ? -y : y;
  if (rest < divisor) return x;
  if (!(rest < T(kInfinity) && divisor > 0)) return T(kNan);
  T step = divisor;
  while (2 * step <= rest) step *= 2;
  for (; step >= divisor; step /= 2) rest -= rest >= step ? step : 0;
  return x < 0 ? -rest : rest;
}

// Exact. While the quotient is small, it is at most one too large and the fma does not round.
template <class R> SL_OUTLINE R fmod(R x, R y) {
  R a = abs(x), b = abs(y), quotient = trunc(a / b), product = quotient * b;
  R rest = kHasFma ? fma(-quotient, b, a) : a - product - product_error(quotient, b, product);
  R result = copysign(select(rest < 0, rest + b, rest), x);
  auto easy = (quotient < SL_EITHER(0x1p23, 0x1p52)) & (b < SL_CONSTANT(kInfinity));
  if constexpr (!kHasFma) {  // Splitting is exact only for a short quotient and normal products.
    easy &= (quotient < SL_EITHER(0x1p23, 0x1p26)) & (b > 0x1p-90f) & (a < 0x1p120f);
  }
  if (SL_LIKELY(all(easy))) return result;
  for (u32 lanes = mask_bits(~easy); lanes; lanes &= lanes - 1) {
    const int i = __builtin_ctz(lanes);
    result[i] = long_fmod<Lane<R>>(x[i], y[i]);
  }
  return result;
}

template <class R> SL_INLINE R hypot(R x, R y) {
  R a = abs(x), b = abs(y), larger = at_least(a, b), infinity = SL_CONSTANT(kInfinity);
  R up = SL_EITHER(0x1p90, 0x1p600), down = SL_EITHER(0x1p-90, 0x1p-600);
  R scale = select(larger > SL_EITHER(0x1p50, 0x1p500), down,
                   select(larger < SL_EITHER(0x1p-50, 0x1p-500), up, SL_CONSTANT(1)));
  R unscale = R(2 * Bits<R>(SL_CONSTANT(1)) - Bits<R>(scale)), u = a * scale, v = b * scale;
  return select((a == infinity) | (b == infinity), infinity, sqrt(fma(u, u, v * v)) * unscale);
}

template <class R> SL_INLINE R nextafter(R x, R y) {
  Ints<R> towards_zero = (x < y) ^ (x > 0);
  R next = select(x == 0, R(sign_bit(y) | 1), R(Ints<R>(x) + (towards_zero | 1)));
  return select((x != x) | (y != y), x + y, select(x == y, y, next));
}

}  // namespace native

// Both forms of a function whose usual arguments have a short formula, which is inlined. One branch
// for all registers leads to the general function, which gives the same bits for those arguments.
#define SL_USUALLY(name, unusual, ...)                                            \
  decltype(a) result;                                                             \
  ((result.part[K] = native::usual_##name(__VA_ARGS__)), ...);                    \
  if (SL_UNLIKELY(native::any_negative((native::unusual(__VA_ARGS__) | ...)))) {  \
    ((result.part[K] = native::name(__VA_ARGS__)), ...);                          \
  }                                                                               \
  return result
#define SL_USUALLY_1(name, unusual)                                                         \
  SL_VEC_TEMPLATE SL_INLINE SL_VEC name(SL_VEC a) { SL_USUALLY(name, unusual, a.part[K]); } \
  template <class T> SL_INLINE T name(T a) { return name(Vec<T, kLanes>(a))[0]; }
#define SL_USUALLY_2(name, unusual)                             \
  SL_VEC_TEMPLATE SL_INLINE SL_VEC name(SL_VEC a, SL_VEC b) {   \
    SL_USUALLY(name, unusual, a.part[K], b.part[K]);            \
  }                                                             \
  template <class T> SL_INLINE T name(T a, T b) {               \
    return name(Vec<T, kLanes>(a), Vec<T, kLanes>(b))[0];       \
  }

SL_BOTH_FORMS_1(exp) SL_BOTH_FORMS_1(exp2) SL_BOTH_FORMS_1(expm1)
SL_BOTH_FORMS_1(log) SL_BOTH_FORMS_1(log2) SL_BOTH_FORMS_1(log10) SL_BOTH_FORMS_1(log1p)
SL_USUALLY_1(sin, unusual_angle) SL_USUALLY_1(cos, unusual_angle) SL_USUALLY_1(tan, unusual_angle)
SL_BOTH_FORMS_1(asin) SL_BOTH_FORMS_1(acos) SL_BOTH_FORMS_1(atan) SL_BOTH_FORMS_2(atan2)
SL_BOTH_FORMS_1(sinh) SL_BOTH_FORMS_1(cosh) SL_BOTH_FORMS_1(tanh)
SL_BOTH_FORMS_1(asinh) SL_BOTH_FORMS_1(acosh) SL_BOTH_FORMS_1(atanh)
SL_BOTH_FORMS_1(erf) SL_BOTH_FORMS_1(erfc)
SL_USUALLY_2(pow, unusual_power)
SL_BOTH_FORMS_2(fmod) SL_BOTH_FORMS_2(hypot) SL_BOTH_FORMS_2(nextafter)

// Cheaper forms for x <= 0, as in softmax. Denormal results may be flushed to zero.
SL_BOTH_FORMS_1(exp_nonpositive) SL_BOTH_FORMS_1(exp2_nonpositive)

}  // namespace sl
