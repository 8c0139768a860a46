// The gamma function's logarithm, its derivatives, and the incomplete gamma functions.
#pragma once

#include "special_tables.h"
#include "vmath.h"

namespace sl {
namespace native {

// Recurrences carry an argument up to here, or down from here; beyond it the expansions hold.
constexpr int kAsymptotic = 6;

// The sine and cosine of pi times the signed distance from x to the nearest whole number.
template <class R> SL_INLINE R sin_pi_fraction(R x) {
  R angle = (x - round(x)) * Lane<R>(kPi);
  return flip_sign(quadrant(abs(angle)).sine(), sign_bit(angle));
}
template <class R> SL_INLINE R cos_pi_fraction(R x) {
  return quadrant((0.5f - abs(x - round(x))) * Lane<R>(kPi)).sine();
}

template <class R> SL_OUTLINE R lgamma(R x) {
  R a = abs(x), n = round(a), t = a - n, one = SL_CONSTANT(1);
  // gamma(a) is gamma(2 + t) times these factors, or over them when a is below 3/2.
  R factors = select(n == 0, a * (a + 1), select(n == 1, a, one));
  SL_UNROLL for (int k = 3; k <= kAsymptotic; ++k)
    factors *= select(n >= Lane<R>(k), t + Lane<R>(k - 1), one);
  auto large = n > kAsymptotic;
  R logarithm = log(select(large, a, factors)), inverse = 1 / a;
  R stirling = fma(inverse, polynomial(inverse * inverse, kStirling),
                   SL_CONSTANT(0.4189385332046727));  // (log(2 pi) - 1) / 2
  R result = select(large, fma(a - 0.5f, logarithm - 1, stirling),
                    fma(t, polynomial(t, kLgamma), select(n < 2, 0 - logarithm, logarithm)));
  if (any(x < 0)) {
    R reflected = -log(abs(sin_pi_fraction(a)) * Lane<R>(1 / kPi) * a) - result;
    reflected = select(t == 0, SL_CONSTANT(kInfinity), reflected);
    result = select(x < -0x1p-60f, reflected, result);
  }
  return select(a == SL_CONSTANT(kInfinity), a, result);
}

template <class R> SL_OUTLINE R digamma(R x) {
  R a = select(x < 0, 1 - x, x), steps = R{};
  if (any(a < kAsymptotic)) {
    // The sum of 1 / (a + k) for k from 1 to 5, over one denominator; a + 3 is their middle.
    R middle = a + 3, square = middle * middle;
    R sum = fma(fma(SL_CONSTANT(5), square, SL_CONSTANT(-15)), square, SL_CONSTANT(4)) /
            (middle * (square - 1) * (square - 4));
    steps = select(a < kAsymptotic, sum + 1 / a, R{});
    a = select(a < kAsymptotic, a + kAsymptotic, a);
  }
  R inverse = 1 / a;
  R series = fma(inverse, polynomial(inverse * inverse, kDigamma), SL_CONSTANT(0.5));
  R result = log(a) - inverse * series - steps;
  if (!any(x < 0)) return result;
  R reflected = result - Lane<R>(kPi) * cos_pi_fraction(x) / sin_pi_fraction(x);
  return select(x < 0, select(x == round(x), SL_CONSTANT(kNan), reflected), result);
}

template <class R> SL_OUTLINE R trigamma(R x) {
  auto reflect = x < 0.5f;
  R a = select(reflect, 1 - x, x), sum = R{};
  for (int k = 0; k < kAsymptotic; ++k, a += 1) sum += 1 / (a * a);
  R inverse = 1 / a;
  sum += inverse * fma(inverse, SL_CONSTANT(0.5), polynomial(inverse * inverse, kTrigamma));
  if (!any(reflect)) return sum;
  R sine = sin(x * Lane<R>(kPi));  // Rounding the angle first keeps the poles finite, as in eager.
  return select(reflect, Lane<R>(kPi * kPi) / (sine * sine) - sum, sum);
}

// Hurwitz's zeta for q > 0: ten terms, then the Euler-Maclaurin formula.
template <class R> SL_OUTLINE R zeta_positive(R x, R q) {
  R sum = R{};
  for (int k = 0; k < 10; ++k, q += 1) sum += pow(q, -x);
  R last = pow(q, -x), inverse = 1 / q, rising = last * x * inverse;
  R tail = last * (q / (x - 1) + 0.5);
  for (f64 coefficient : kBernoulli.doubles) {
    tail += coefficient * rising;
    rising = rising * ((x + 1) * inverse) * ((x + 2) * inverse);
    x += 2;
  }
  return select((last == 0) & (sum > 0), sum, sum + tail);
}
template <class R> SL_OUTLINE R zeta(R x, R q) {
  if constexpr (kSingle<R>) {
    return narrow_to_f32(zeta(widen<0>(x), widen<0>(q)), zeta(widen<1>(x), widen<1>(q)));
  } else {
    R fraction = q - floor(q), result = zeta_positive(x, select(q < 0, fraction, q));
    if (any(q < 0)) {  // The terms below zero are a difference of two more series.
      R below = zeta_positive(x, ceil(q) - q) - zeta_positive(x, 1 - q);
      R both = select(round(0.5 * x) == 0.5 * x, result + below, result - below);
      result = select(q < 0, select(x == round(x), both, SL_CONSTANT(kNan)), result);
    }
    result = select((x == 1) | ((q <= 0) & (q == round(q))), SL_CONSTANT(kInfinity), result);
    return select(x < 1, SL_CONSTANT(kNan), result);
  }
}

template <class R> SL_OUTLINE R polygamma(R n, R x) {
  R result = R{};
  if (any(n == 0)) result = digamma(x);
  if (any(n == 1)) result = select(n == 1, trigamma(x), result);
  if (!any(n > 1)) return result;
  R size = exp(lgamma(n + 1)) * zeta(n + 1, x);
  return select(n > 1, select(round(0.5f * n) == 0.5f * n, -size, size), result);
}

// The loops below leave a lane alone once it has converged, so that lanes stay independent.
constexpr int kMostTerms = 2000;

// P(a, x) over x^a e^-x / gamma(a), for x below a + 1.
template <class R> SL_INLINE R lower_gamma_series(R a, R x, Ints<R> live) {
  R term = 1 / a, sum = term;
  for (int k = 1; k < kMostTerms && any(live); ++k) {
    term *= x / (a + f64(k));
    sum = select(live, sum + term, sum);
    live &= term > sum * 0x1p-54;
  }
  return sum;
}
// Q(a, x) over the same, by Legendre's continued fraction in Lentz's form.
template <class R> SL_INLINE R upper_gamma_fraction(R a, R x, Ints<R> live) {
  R b = x + 1 - a, c = SL_CONSTANT(kInfinity), d = 1 / b, value = d;
  for (int k = 1; k < kMostTerms && any(live); ++k) {
    R numerator = f64(k) * (a - f64(k));
    b += 2;
    d = 1 / (b + numerator * d);
    c = b + numerator / c;
    value = select(live, value * c * d, value);
    live &= abs(c * d - 1) > 0x1p-50;
  }
  return value;
}
// Q(a, x) for a < 1/2 and x < 3/2, where 1 - P would cancel.
template <class R> SL_INLINE R upper_gamma_small(R a, R x) {
  R term = SL_CONSTANT(1), sum = R{};
  for (int k = 1; k < 24; ++k) term *= -x / f64(k), sum += term / (a + f64(k));
  R excess = expm1(a * log(x) - (a * polynomial(a, kLgamma) - log1p(a)));
  return -excess - (excess + 1) * a * sum;
}
// The smaller of P and Q for large a, by Temme's uniform expansion.
template <class R> SL_INLINE R gamma_tail_large(R a, R x) {
  R mu = (x - a) / a, exponent = a * mu * mu * polynomial(mu, kTemmeExponent);
  R correction = (polynomial(mu, kTemme0) + polynomial(mu, kTemme1) / a) / sqrt(2 * kPi * a);
  R scaled = 0.5 * erfcx_nonnegative(sqrt(exponent)) + select(x < a, -correction, correction);
  return select(abs(mu) > 0.4, R{}, exp(-exponent) * scaled);
}

template <bool Upper, class R> SL_OUTLINE R incomplete_gamma(R a, R x) {
  if constexpr (kSingle<R>) {
    return narrow_to_f32(incomplete_gamma<Upper>(widen<0>(a), widen<0>(x)),
                         incomplete_gamma<Upper>(widen<1>(a), widen<1>(x)));
  } else {
    Ints<R> large = a > 1e4, usual = (a > 0) & (x > 0) & ~large, is_lower = x < a + 1;
    R tail = exp(a * log(x) - x - lgamma(a)) *
             select(is_lower, lower_gamma_series(a, x, usual & is_lower),
                    upper_gamma_fraction(a, x, usual & ~is_lower));
    if (Ints<R> small = is_lower & (a < 0.5); Upper && any(small)) {
      tail = select(small, upper_gamma_small(a, x), tail);
      is_lower &= ~small;
    }
    if (any(large)) {
      tail = select(large, gamma_tail_large(a, x), tail);
      is_lower = select(large, Ints<R>(x < a), is_lower);
    }
    R none = SL_CONSTANT(Upper), whole = SL_CONSTANT(!Upper), nan = SL_CONSTANT(kNan);
    R result = select(Upper ? is_lower : ~is_lower, 1 - tail, tail);
    result = select(x == kInfinity, whole, result);
    result = select(a == kInfinity, select(x == kInfinity, nan, none), result);
    result = select(a == 0, select(x > 0, whole, nan), select(x == 0, none, result));
    return select((a < 0) | (x < 0), nan, result);
  }
}
template <class R> SL_INLINE R igamma(R a, R x) { return incomplete_gamma<false>(a, x); }
template <class R> SL_INLINE R igammac(R a, R x) { return incomplete_gamma<true>(a, x); }

}  // namespace native

SL_BOTH_FORMS_1(lgamma) SL_BOTH_FORMS_1(digamma) SL_BOTH_FORMS_2(polygamma)
SL_BOTH_FORMS_2(zeta) SL_BOTH_FORMS_2(igamma) SL_BOTH_FORMS_2(igammac)

}  // namespace sl
