// Orthogonal polynomials. As in eager, the degree is truncated to an integer, a negative degree
// gives zero, and the recurrences run in the argument's precision.
#pragma once

#include "vmath.h"

namespace sl {
namespace native {

template <class R> SL_INLINE R degree_of(R n) {
  return select(abs(n) < 0x1p63f, trunc(n), SL_CONSTANT(-1));
}
template <class R> SL_INLINE R negated_if_odd(R n, R x) {
  return select(round(0.5f * n) == 0.5f * n, x, -x);
}

// The polynomial of degree n, where next(k, p[k], p[k - 1]) is p[k + 1] and p[0] is 1.
template <class R, class Next> SL_INLINE R recur(R n, R first, Next next) {
  R previous = SL_CONSTANT(1), current = first;
  for (i64 k = 1; any((n > Lane<R>(k)) & (current == current)); ++k) {
    R following = select(n > Lane<R>(k), next(Lane<R>(k), current, previous), current);
    previous = current;
    current = following;
  }
  return select(n > 0, current, select(n == 0, SL_CONSTANT(1), R{}));
}

enum class Chebyshev { T, U, V, W };

template <Chebyshev Kind, class R> SL_OUTLINE R chebyshev(R x, R n) {
  constexpr bool t = Kind == Chebyshev::T, u = Kind == Chebyshev::U, v = Kind == Chebyshev::V;
  n = degree_of(n);
  auto inside = (abs(x) < 1) & (n > 8), edge = (abs(x) == 1) & (n > 0);
  R twice = x + x, one = SL_CONSTANT(1);
  R result = recur(select(inside | edge, R{}, n), t ? x : u ? twice : v ? twice - 1 : twice + 1,
                   [=](Lane<R>, R current, R previous) { return twice * current - previous; });
  if (any(inside)) {
    R angle = acos(x), offset = SL_CONSTANT(t ? 0 : u ? 1 : 0.5), phase = (n + offset) * angle;
    R wave = t || v ? cos(phase) / cos(offset * angle) : sin(phase) / sin(offset * angle);
    result = select(inside, wave, result);
  }
  R right = t || v ? one : u ? n + 1 : n + n + 1, left = u ? n + 1 : v ? n + n + 1 : one;
  return select(edge, select(x > 0, right, negated_if_odd(n, left)), result);
}

// H when Scale is 2, and He when it is 1. Eager gives up on degrees that must overflow.
template <int Scale, class R> SL_OUTLINE R hermite(R x, R n) {
  n = degree_of(n);
  R first = select(n > SL_EITHER(128, 512), SL_CONSTANT(kNan), Scale * x);
  return recur(n, first, [=](Lane<R> k, R current, R previous) {
    return first * current - Scale * k * previous;
  });
}
template <class R> SL_INLINE R hermite_polynomial_h(R x, R n) { return hermite<2>(x, n); }
template <class R> SL_INLINE R hermite_polynomial_he(R x, R n) { return hermite<1>(x, n); }

template <class R> SL_OUTLINE R laguerre_polynomial_l(R x, R n) {
  n = degree_of(n);
  return recur(select((x == 0) & (n > 0), R{}, n), 1 - x, [=](Lane<R> k, R current, R previous) {
    return ((k + k + (1 - x)) * current - k * previous) / (k + 1);
  });
}

template <class R> SL_OUTLINE R legendre_polynomial_p(R x, R n) {
  n = degree_of(n);
  auto edge = (abs(x) == 1) & (n > 0);
  R result = recur(select(edge, R{}, n), x, [=](Lane<R> k, R current, R previous) {
    return ((k + k + 1) * x * current - k * previous) / (k + 1);
  });
  return select(edge & (x < 0), negated_if_odd(n, result), result);
}

}  // namespace native

#define SL_CHEBYSHEV(name, Kind)                                                              \
  namespace native {                                                                          \
  template <class R> SL_INLINE R name(R x, R n) { return chebyshev<Chebyshev::Kind>(x, n); }  \
  template <class R> SL_INLINE R shifted_##name(R x, R n) { return name(x + x - 1, n); }      \
  }                                                                                           \
  SL_BOTH_FORMS_2(name) SL_BOTH_FORMS_2(shifted_##name)
SL_CHEBYSHEV(chebyshev_polynomial_t, T)
SL_CHEBYSHEV(chebyshev_polynomial_u, U)
SL_CHEBYSHEV(chebyshev_polynomial_v, V)
SL_CHEBYSHEV(chebyshev_polynomial_w, W)
#undef SL_CHEBYSHEV
SL_BOTH_FORMS_2(hermite_polynomial_h) SL_BOTH_FORMS_2(hermite_polynomial_he)
SL_BOTH_FORMS_2(laguerre_polynomial_l) SL_BOTH_FORMS_2(legendre_polynomial_p)

}  // namespace sl
