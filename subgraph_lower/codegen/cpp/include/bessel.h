// Bessel functions of orders 0 and 1, and the Airy function.
#pragma once

#include "bessel_tables.h"
#include "vmath.h"

namespace sl {
namespace native {

// The polynomial of order 0 or of order 1.
#define SL_OF_ORDER(x, zero, one) (Order == 0 ? polynomial(x, zero) : polynomial(x, one))

template <int Order, class R> SL_INLINE R bessel_i_near(R x) {
  return Order == 0 ? polynomial(x * x, kI0) : x * polynomial(x * x, kI1);
}
template <int Order, bool Scaled, class R> SL_OUTLINE R bessel_i(R x) {
  R a = abs(x), result = bessel_i_near<Order>(a);
  if constexpr (Scaled) result *= exp(-a);
  if (any(a > 8)) {
    R far = SL_OF_ORDER(16 / a - 1, kI0Far, kI1Far);
    result = select(a > 8, (Scaled ? far : far * exp(a)) / sqrt(a), result);
  }
  return Order == 0 ? result : select(x < 0, -result, result);
}

template <int Order, bool Scaled, class R> SL_OUTLINE R bessel_k(R x) {
  R near = log(x) * bessel_i_near<Order>(x);
  near = Order == 0 ? polynomial(x * x, kK0) - near : near + 1 / x + x * polynomial(x * x, kK1);
  R far = SL_OF_ORDER(4 / x - 1, kK0Far, kK1Far) / sqrt(x);
  R result = Scaled ? select(x > 2, far, near * exp(x)) : select(x > 2, far * exp(-x), near);
  return select(x == 0, SL_CONSTANT(kInfinity), result);
}

// J, or Y when Second.
template <int Order, bool Second, class R> SL_OUTLINE R bessel_cylinder(R x) {
  R a = Second ? x : abs(x), t = fma(a * a, SL_CONSTANT(0.08), SL_CONSTANT(-1));
  R result = Order == 0 ? select(a == 0, SL_CONSTANT(1), polynomial(t, kJ0))
                        : a * polynomial(t, kJ1);
  if constexpr (Second) {
    R singular = log(a) * result - (Order == 0 ? R{} : 1 / a);
    R regular = Order == 0 ? polynomial(t, kY0) : a * polynomial(t, kY1);
    result = select(a == 0, SL_CONSTANT(-kInfinity), fma(singular, SL_CONSTANT(2 / kPi), regular));
  }
  if (any(a > 5)) {
    t = 50 / (a * a) - 1;
    R p = SL_OF_ORDER(t, kHankelP0, kHankelP1), q = SL_OF_ORDER(t, kHankelQ0, kHankelQ1) / a;
    R phase = a - Lane<R>((2 * Order + 1) * kPi / 4), sine = sin(phase), cosine = cos(phase);
    R wave = Second ? p * sine + q * cosine : p * cosine - q * sine;
    result = select(a > 5, wave * Lane<R>(0.7978845608028654) / sqrt(a), result);
  }
  return Order == 1 && !Second ? flip_sign(result, sign_bit(x)) : result;
}
#undef SL_OF_ORDER

template <class R> SL_OUTLINE R airy_ai(R x) {
  if constexpr (kSingle<R>) {
    return narrow_to_f32(airy_ai(widen<0>(x)), airy_ai(widen<1>(x)));
  } else {
    R a = abs(x), root = sqrt(a), z = 2 * a * root / 3, t = 4 / z - 1, far = R{};
    if (any(x > 2.09)) far = select(x > 103.892, R{}, exp(-z) * polynomial(t, kAiryDecay));
    if (any(x < -2.09)) {
      R phase = z + kPi / 4;
      R wave = polynomial(t, kAiryCos) * cos(phase) - polynomial(t, kAirySin) * sin(phase);
      far = select(x < 0, wave, far);
    }
    R result = select(a > 2.09, far / sqrt(root), polynomial(x * (1 / 2.09), kAiry));
    return select(a == kInfinity, SL_CONSTANT(kNan), result);
  }
}

}  // namespace native

#define SL_BESSEL(name, ...)                                            \
  namespace native {                                                    \
  template <class R> SL_INLINE R name(R x) { return __VA_ARGS__(x); }   \
  }                                                                     \
  SL_BOTH_FORMS_1(name)
SL_BESSEL(i0, bessel_i<0, false>)
SL_BESSEL(i1, bessel_i<1, false>)
SL_BESSEL(i0e, bessel_i<0, true>)
SL_BESSEL(i1e, bessel_i<1, true>)
SL_BESSEL(modified_bessel_k0, bessel_k<0, false>)
SL_BESSEL(modified_bessel_k1, bessel_k<1, false>)
SL_BESSEL(scaled_modified_bessel_k0, bessel_k<0, true>)
SL_BESSEL(scaled_modified_bessel_k1, bessel_k<1, true>)
SL_BESSEL(bessel_j0, bessel_cylinder<0, false>)
SL_BESSEL(bessel_j1, bessel_cylinder<1, false>)
SL_BESSEL(bessel_y0, bessel_cylinder<0, true>)
SL_BESSEL(bessel_y1, bessel_cylinder<1, true>)
#undef SL_BESSEL
SL_BOTH_FORMS_1(airy_ai)

}  // namespace sl
