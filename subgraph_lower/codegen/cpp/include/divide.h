// Integer division that never traps. The quotient by zero is unspecified; lowest / -1 wraps.
#pragma once

#include "convert.h"

namespace sl {

template <class T> SL_INLINE T truncdiv(T a, T b) { return b == 0 || b == -1 ? T(-a) : T(a / b); }
template <class T> SL_INLINE T floordiv(T a, T b) {
  T quotient = truncdiv(a, b), rest = a - quotient * b;
  return quotient - (rest != 0 && (rest ^ b) < 0);
}

namespace native {

template <bool Floor, class R> SL_INLINE R divide_each(R a, R b) {
  SL_UNROLL for (int i = 0; i < kCount<R>; ++i)
    a[i] = Floor ? floordiv(a[i], b[i]) : truncdiv(a[i], b[i]);
  return a;
}
template <bool Floor, class R> SL_OUTLINE R divide_apart(R a, R b) {
  return divide_each<Floor>(a, b);
}

// Where it sees a constant divisor, the compiler multiplies instead.
template <bool Floor, class R> SL_INLINE R divide_lanes(R a, R b) {
  return __builtin_constant_p(b) ? divide_each<Floor>(a, b) : divide_apart<Floor>(a, b);
}

template <bool Floor, class R> SL_INLINE R divide_i32(R a, R b) {
  if (__builtin_constant_p(b)) {  // The compiler multiplies or shifts instead.
    R negate = (b == 0) | (b == -1), divisor = negate ? splat<R>(1) : b;
    R quotient = a / divisor, rest = a - quotient * divisor;
    if constexpr (Floor) quotient += b > 0 ? rest < 0 : rest > 0;
    return (quotient ^ negate) - negate;
  }
  // A quotient of 32-bit integers is never so near a whole number that f64 rounds it to one.
  F64 low = widen_to_f64<0>(a) / widen_to_f64<0>(b), high = widen_to_f64<1>(a) / widen_to_f64<1>(b);
  if constexpr (Floor) low = floor(low), high = floor(high);
#if defined(__aarch64__)
  return narrow(truncate_lanes(low), truncate_lanes(high));
#else
  return truncate_to_i32(low, high);
#endif
}

template <bool Floor, class T, int N, int... K> SL_INLINE SL_VEC divide(SL_VEC a, SL_VEC b) {
  if constexpr (kSame<T, i32>) {
    SL_BY_PART(decltype(a), divide_i32<Floor>(a.part[K], b.part[K]));
  } else {
    U64 offset = (U64((a.part[K] + 0x40000000) | (b.part[K] + 0x40000000)) | ...);
    if (SL_LIKELY(all(offset >> 31 == 0)))
      return cast<i64>(divide<Floor>(cast<i32>(a), cast<i32>(b)));
    SL_BY_PART(decltype(a), divide_lanes<Floor>(a.part[K], b.part[K]));
  }
}

}  // namespace native

SL_VEC_TEMPLATE SL_INLINE SL_VEC truncdiv(SL_VEC a, SL_VEC b) {
  return native::divide<false>(a, b);
}
SL_VEC_TEMPLATE SL_INLINE SL_VEC floordiv(SL_VEC a, SL_VEC b) {
  return native::divide<true>(a, b);
}

}  // namespace sl
