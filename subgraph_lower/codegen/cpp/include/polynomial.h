// What the math functions share: polynomials, the layout of floats, and exact arithmetic.
#pragma once

#include "convert.h"

namespace sl::native {

template <int Singles, int Doubles> struct Table {
  f32 singles[Singles];
  f64 doubles[Doubles];
};

template <class R, int... I> SL_INLINE R horner(R x, const Lane<R>* c, Seq<I...>) {
  R sum = splat<R>(c[sizeof...(I)]);
  ((sum = fma(sum, x, c[sizeof...(I) - 1 - I] - R{})), ...);
  return sum;
}
template <class R, int... I> SL_INLINE R every_second_term(R x, const Lane<R>* c, Seq<I...>) {
  R sum = splat<R>(c[2 * sizeof...(I)]);
  ((sum = fma(sum, x, c[2 * (sizeof...(I) - 1 - I)] - R{})), ...);
  return sum;
}
// A long polynomial is split into two chains, which halves its latency.
template <int Size, class R> SL_INLINE R polynomial(R x, const Lane<R>* c) {
  if constexpr (Size <= 8) {
    return horner(x, c, Upto<Size - 1>{});
  } else {
    R square = x * x;
    R rest = fma(every_second_term(square, c + 2, Upto<(Size - 3) / 2>{}), x,
                 every_second_term(square, c + 1, Upto<(Size - 2) / 2>{}));
    return fma(rest, x, splat<R>(c[0]));
  }
}
template <class R, int Singles, int Doubles>
SL_INLINE R polynomial(R x, const Table<Singles, Doubles>& table) {
  if constexpr (kSingle<R>) return polynomial<Singles>(x, table.singles);
  else return polynomial<Doubles>(x, table.doubles);
}

// A constant in every lane; with two values, the first is for f32 and the second for f64.
#define SL_CONSTANT(...) (Lane<R>(__VA_ARGS__) - R{})
#define SL_EITHER(single, twice) (Lane<R>(kSingle<R> ? (single) : (twice)) - R{})

constexpr f64 kInfinity = __builtin_inf(), kNan = __builtin_nan("");
constexpr f64 kPi = 3.141592653589793, kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634;

template <class R> constexpr int kMantissaBits = kSingle<R> ? 23 : 52;
template <class R> constexpr int kExponentBias = kSingle<R> ? 127 : 1023;
// Adding this rounds to a whole number, and leaves that number in the low bits of the sum.
template <class R> constexpr Lane<R> kRounder = kSingle<R> ? 0x1.8p23 : 0x1.8p52;

// The float whose exponent field is the low bits of x.
template <class R> SL_INLINE R low_bits_as_exponent(R x) {
  return R(Bits<R>(x) << kMantissaBits<R>);
}

// a * b - product, where product is a * b rounded.
template <class R> SL_INLINE R product_error(R a, R b, R product) {
  if constexpr (kHasFma) return fma(a, b, -product);
  constexpr int low_bits = kMantissaBits<R> / 2 + 1;
  R a_high = R(Bits<R>(a) >> low_bits << low_bits), a_low = a - a_high;
  R b_high = R(Bits<R>(b) >> low_bits << low_bits), b_low = b - b_high;
  return a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
}

}  // namespace sl::native
