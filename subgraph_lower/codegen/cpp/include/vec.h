// Vec<T, N>: N lanes of bool, i32, i64, f32 or f64, held in native registers.
//
// Each function has a Vec form and a scalar form with the same meaning.
#pragma once

#include "native.h"

// The body of a function whose result is built register by register, over a pack of indices K.
#define SL_BY_PART(Result, ...)              \
  Result result;                             \
  ((result.part[K] = (__VA_ARGS__)), ...);   \
  return result

namespace sl {

// A bool lane is an i32 that is 0 or -1.
template <class T> struct LaneOf { using type = T; };
template <> struct LaneOf<bool> { using type = i32; };
template <class T> using Register = native::Reg<typename LaneOf<T>::type>;
template <class T, int N> using Parts = Upto<N * sizeof(typename LaneOf<T>::type) / SL_BYTES>;

// The third parameter is never written out. It lets functions expand over the registers as a
// pack, which compiles much faster than a loop that has to be unrolled.
template <class T, int N, class = Parts<T, N>> struct Vec;

template <int N, class P, int... K> SL_INLINE Vec<bool, N> narrow_mask(const P* wide, Seq<K...>) {
  using Mask = Vec<bool, N>;
  SL_BY_PART(Mask, native::narrow(wide[2 * K], wide[2 * K + 1]));
}

template <class T, int N, int... K> struct Vec<T, N, Seq<K...>> {
  static_assert(N == kLanes || N == 2 * kLanes || N == 4 * kLanes, "unsupported number of lanes");
  using Part = Register<T>;
  using Mask = Vec<bool, N>;
  static constexpr int kParts = sizeof...(K);
  static constexpr int kPartLanes = N / kParts;

  Part part[kParts];

  Vec() = default;
  Vec(const Vec&) = default;
  // GCC copies a whole struct into an array through the integer registers.
  SL_INLINE Vec& operator=(const Vec& other) { return ((part[K] = other.part[K]), ...), *this; }
  SL_INLINE Vec(T x) {
    Part all;
    if constexpr (kSame<T, bool>) all = native::splat<Part>(-i32(x));
    else all = native::splat<Part>(x);
    ((part[K] = all), ...);
  }
  SL_INLINE T operator[](int i) const {
    if constexpr (kParts == 1) return part[0][i];
    else return part[u32(i) / kPartLanes][u32(i) % kPartLanes];
  }

#define SL_OPERATOR(op) \
  friend SL_INLINE Vec operator op(Vec a, Vec b) { SL_BY_PART(Vec, a.part[K] op b.part[K]); }
  SL_OPERATOR(+) SL_OPERATOR(-) SL_OPERATOR(*) SL_OPERATOR(/)
  SL_OPERATOR(&) SL_OPERATOR(|) SL_OPERATOR(^)
#undef SL_OPERATOR
  friend SL_INLINE Vec operator-(Vec a) { SL_BY_PART(Vec, -a.part[K]); }
  friend SL_INLINE Vec operator~(Vec a) { SL_BY_PART(Vec, ~a.part[K]); }
  friend SL_INLINE Vec operator!(Vec a) {
    static_assert(kSame<T, bool>);
    return ~a;
  }

#define SL_COMPARISON(op)                                                   \
  friend SL_INLINE Mask operator op(Vec a, Vec b) {                         \
    if constexpr (sizeof(T) == 8) {                                         \
      native::I64 wide[] = {native::I64(a.part[K] op b.part[K])...};        \
      return narrow_mask<N>(wide, Parts<bool, N>{});                        \
    } else if constexpr (kSame<T, bool>) { /* True is -1, so swap. */       \
      SL_BY_PART(Mask, b.part[K] op a.part[K]);                             \
    } else {                                                                \
      SL_BY_PART(Mask, a.part[K] op b.part[K]);                             \
    }                                                                       \
  }
  SL_COMPARISON(==) SL_COMPARISON(!=) SL_COMPARISON(<)
  SL_COMPARISON(<=) SL_COMPARISON(>) SL_COMPARISON(>=)
#undef SL_COMPARISON
};

#define SL_VEC_TEMPLATE template <class T, int N, int... K>
#define SL_VEC Vec<T, N, Seq<K...>>

// The lanes of a mask that go with register K of a Vec<T, N>, as wide as that register's lanes.
template <class T, int K, int N> SL_INLINE auto mask_part(Vec<bool, N> mask) {
  if constexpr (sizeof(T) == 8) return native::widen<K % 2>(mask.part[K / 2]);
  else return mask.part[K];
}

SL_VEC_TEMPLATE SL_INLINE SL_VEC where(Vec<bool, N> mask, SL_VEC a, SL_VEC b) {
  SL_BY_PART(decltype(a), native::select(mask_part<T, K>(mask), a.part[K], b.part[K]));
}
template <class T> SL_INLINE T where(bool mask, T a, T b) { return mask ? a : b; }

// Bit i of the result is lane i of the mask.
SL_VEC_TEMPLATE SL_INLINE u64 mask_bits(SL_VEC mask) {
  return ((u64(native::mask_bits(mask.part[K])) << K * kLanes) | ...);
}
SL_VEC_TEMPLATE SL_INLINE bool any(SL_VEC mask) { return native::any((mask.part[K] | ...)); }
SL_VEC_TEMPLATE SL_INLINE bool all(SL_VEC mask) { return native::all((mask.part[K] & ...)); }
SL_INLINE bool any(bool mask) { return mask; }
SL_INLINE bool all(bool mask) { return mask; }

// Define the Vec form of a function of registers, or its scalar form as one lane of it.
#define SL_VEC_FORM_1(name)                           \
  SL_VEC_TEMPLATE SL_INLINE SL_VEC name(SL_VEC a) {   \
    SL_BY_PART(decltype(a), native::name(a.part[K])); \
  }
#define SL_VEC_FORM_2(name)                                      \
  SL_VEC_TEMPLATE SL_INLINE SL_VEC name(SL_VEC a, SL_VEC b) {    \
    SL_BY_PART(decltype(a), native::name(a.part[K], b.part[K])); \
  }
#define SL_BOTH_FORMS_1(name)                              \
  SL_VEC_FORM_1(name)                                      \
  template <class T> SL_INLINE T name(T a) {               \
    return native::name(native::splat<Register<T>>(a))[0]; \
  }
#define SL_BOTH_FORMS_2(name)                                                              \
  SL_VEC_FORM_2(name)                                                                      \
  template <class T> SL_INLINE T name(T a, T b) {                                          \
    return native::name(native::splat<Register<T>>(a), native::splat<Register<T>>(b))[0]; \
  }

SL_BOTH_FORMS_1(floor)
SL_BOTH_FORMS_1(ceil)
SL_BOTH_FORMS_1(trunc)
SL_BOTH_FORMS_1(round)

#ifdef SL_LIBRARY  // Without -fno-math-errno, the builtins call libm for a negative number.
SL_BOTH_FORMS_1(sqrt)
#else
SL_VEC_FORM_1(sqrt)
SL_INLINE f32 sqrt(f32 a) { return __builtin_sqrtf(a); }
SL_INLINE f64 sqrt(f64 a) { return __builtin_sqrt(a); }
#endif

SL_VEC_FORM_2(copysign)
SL_INLINE f32 copysign(f32 a, f32 b) { return __builtin_copysignf(a, b); }
SL_INLINE f64 copysign(f64 a, f64 b) { return __builtin_copysign(a, b); }

SL_VEC_TEMPLATE SL_INLINE SL_VEC abs(SL_VEC a) {
  if constexpr (kSame<T, bool>) return a;
  SL_BY_PART(decltype(a), native::abs(a.part[K]));
}
template <class T> SL_INLINE T abs(T a) {
  if constexpr (kIsFloat<T>) return copysign(a, T(1));
  else return a < T(0) ? T(-a) : a;
}

SL_VEC_TEMPLATE SL_INLINE SL_VEC maximum(SL_VEC a, SL_VEC b) {
  if constexpr (kSame<T, bool>) return a | b;
  SL_BY_PART(decltype(a), native::maximum(a.part[K], b.part[K]));
}
SL_VEC_TEMPLATE SL_INLINE SL_VEC minimum(SL_VEC a, SL_VEC b) {
  if constexpr (kSame<T, bool>) return a & b;
  SL_BY_PART(decltype(a), native::minimum(a.part[K], b.part[K]));
}
template <class T> SL_INLINE T maximum(T a, T b) { return b != b ? b : b > a ? b : a; }
template <class T> SL_INLINE T minimum(T a, T b) { return b != b ? b : b < a ? b : a; }

// Rounds once where the target has the instruction, and twice elsewhere.
SL_VEC_TEMPLATE SL_INLINE SL_VEC fma(SL_VEC a, SL_VEC b, SL_VEC c) {
  if constexpr (kIsFloat<T>) {
    SL_BY_PART(decltype(a), native::fma(a.part[K], b.part[K], c.part[K]));
  } else {
    return a * b + c;
  }
}
template <class T> SL_INLINE T fma(T a, T b, T c) {
  if constexpr (kHasFma && kSame<T, f32>) return __builtin_fmaf(a, b, c);
  else if constexpr (kHasFma && kSame<T, f64>) return __builtin_fma(a, b, c);
  else return a * b + c;
}

SL_VEC_FORM_2(shl)
SL_VEC_FORM_2(shr)
template <class T> SL_INLINE T shl(T a, T count) {
  return u64(count) < 8 * sizeof(T) ? T(u64(a) << count) : 0;
}
template <class T> SL_INLINE T shr(T a, T count) {
  return a >> (u64(count) < 8 * sizeof(T) ? count : T(8 * sizeof(T) - 1));
}

}  // namespace sl
