// The functions of torch.special, with eager's answers at the edges of their domains.
#pragma once

#include "bessel.h"
#include "gamma.h"
#include "orthogonal.h"

namespace sl {
namespace native {

template <class R> SL_OUTLINE R erfcx(R x) {
  R a = abs(x), tail = erfcx_nonnegative(a);
  if (!any(x < 0)) return tail;
  a = at_most(SL_CONSTANT(28), a);
  R square = a * a;
  R growth = exponential<false, false, 1>(square, product_error(a, a, square));
  return select(x < 0, growth - tail, tail);
}

// erfinv(x) / x, from w = -log(1 - x^2).
template <class R> SL_INLINE R erfinv_ratio(R w) {
  R ratio = polynomial(fma(w, SL_CONSTANT(1.0 / 3), SL_CONSTANT(-1)), kErfinv);
  if (!any(w > 6)) return ratio;
  R v = log(w), tail = polynomial(v - 2.75f, kErfinvTail);
  if (any(v > 3.75f))
    tail = select(v > 3.75f, polynomial((v - 5.25f) / 1.5f, kErfinvFarTail), tail);
  return select(w > 6, select(w == SL_CONSTANT(kInfinity), w, sqrt(w) * tail), ratio);
}
template <class R> SL_OUTLINE R erfinv(R x) { return x * erfinv_ratio(-log((1 - x) * (1 + x))); }
template <class R> SL_OUTLINE R ndtri(R p) {
  return (p - 0.5f) * Lane<R>(2.8284271247461903) * erfinv_ratio(-log(4 * p * (1 - p)));
}

template <class R> SL_OUTLINE R log_ndtr(R x) {
  R a = abs(x), exponent = -0.5f * a * a;
  R tail = 0.5f * erfcx_nonnegative(a * Lane<R>(0.7071067811865476));
  return select(x < 0, log(tail) + exponent, log1p(-tail * exp(exponent)));
}

}  // namespace native

SL_BOTH_FORMS_1(erfcx) SL_BOTH_FORMS_1(erfinv) SL_BOTH_FORMS_1(ndtri) SL_BOTH_FORMS_1(log_ndtr)

// For scalars and Vecs of integers.
template <class V> SL_INLINE V gcd(V a, V b) {
  V zero(0);
  for (a = abs(a), b = abs(b); any(a != zero);) {
    V rest = b - truncdiv(b, a) * a;
    b = where(a != zero, a, b);
    a = where(a != zero, rest, zero);
  }
  return b;
}

}  // namespace sl
