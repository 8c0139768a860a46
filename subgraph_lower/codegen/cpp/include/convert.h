// Conversions between storage types and the types that kernels compute in.
#pragma once

#include "vec.h"

namespace sl {

template <class S> struct WideOf { using type = S; };
template <> struct WideOf<bf16> { using type = f32; };
template <> struct WideOf<f16> { using type = f32; };
template <> struct WideOf<i8> { using type = i32; };
template <> struct WideOf<u8> { using type = i32; };
template <> struct WideOf<i16> { using type = i32; };
template <class S> using Wide = typename WideOf<S>::type;

namespace native {

// Packed<S> is what memory holds for one register of Wide<S>.
template <class S> struct StoredOf { using type = S; };
template <> struct StoredOf<bool> { using type = u8; };
template <> struct StoredOf<bf16> { using type = u16; };
template <> struct StoredOf<f16> { using type = u16; };
template <class S> using Stored = typename StoredOf<S>::type;
template <class S> using Packed = Vector<Stored<S>, kCount<Register<Wide<S>>>>;

// The same bytes at the bottom of a 16-byte register, and back.
template <class P> SL_INLINE auto in_register(P x) {
  if constexpr (sizeof(P) == 4) return Vector<i32, 4>{reinterpret<i32>(x)};
  else if constexpr (sizeof(P) == 8) return Vector<i64, 2>{reinterpret<i64>(x)};
  else return x;
}
template <class P, class R> SL_INLINE P low_bytes(R x) {
  P r;
  __builtin_memcpy(&r, &x, sizeof r);
  return r;
}

constexpr int interleave_low(int i, int lanes, int) { return i / 2 + i % 2 * lanes; }

// Extends 8-bit or 16-bit lanes. Left to itself, GCC does it in pieces or lane by lane.
template <class P> SL_INLINE I32 extend(P x) {
  [[maybe_unused]] I32 r;
#if defined(__clang__) || defined(SL_PORTABLE_BYTES)
  return __builtin_convertvector(x, I32);
#elif SL_AVX
#define SL_EXTEND(T, name)           \
  if constexpr (kSame<Lane<P>, T>) \
  asm(name " %1, %0" : "=" SL_REG(r) : SL_REG(in_register(x)))
  SL_EXTEND(u8, "vpmovzxbd");
  SL_EXTEND(i8, "vpmovsxbd");
  SL_EXTEND(u16, "vpmovzxwd");
  SL_EXTEND(i16, "vpmovsxwd");
#undef SL_EXTEND
  return r;
#else
  auto bytes = Reg<u8>(in_register(x));
  if constexpr (sizeof(Lane<P>) == 1) bytes = permute<interleave_low>(bytes, bytes);
  r = I32(permute<interleave_low>(Reg<u16>(bytes), Reg<u16>(bytes)));
  constexpr int spare = 32 - 8 * sizeof(Lane<P>);
  return Lane<P>(-1) < 0 ? r >> spare : I32(U32(r) >> spare);
#endif
}

// Keeps the low 8 or 16 bits of each lane. With InRange, the other bits are known to be zero.
template <class P, bool InRange = false> SL_INLINE P shorten(I32 x) {
#if SL_AVX2 && !defined(__clang__)
  if constexpr (!InRange) x &= (1 << 8 * sizeof(Lane<P>)) - 1;
  auto words = __builtin_ia32_packusdw128(half<0>(x), half<1>(x));
  if constexpr (sizeof(Lane<P>) == 2) return P(words);
  else return low_bytes<P>(__builtin_ia32_packuswb128(words, words));
#elif SL_AVX512 && !defined(__clang__)
  P r;
  if constexpr (sizeof(Lane<P>) == 2) asm("vpmovdw %1, %0" : "=v"(r) : "v"(x));
  else asm("vpmovdb %1, %0" : "=v"(r) : "v"(x));
  return r;
#elif SL_SSE2 && !defined(__clang__)
  x = sizeof(Lane<P>) == 2 ? I32(U32(x) << 16) >> 16 : x & 255;
  auto words = __builtin_ia32_packssdw128(x, x);
  if constexpr (sizeof(Lane<P>) == 2) return low_bytes<P>(words);
  else return low_bytes<P>(__builtin_ia32_packuswb128(words, words));
#else
  return __builtin_convertvector(x, P);
#endif
}

// The nearest bf16, ties to even, is in the top half of each lane.
template <class R> SL_INLINE U32 round_to_bf16(R x) {
  U32 bits = U32(x);
  return select(x == x, bits + 0x7fff + (bits >> 16 & 1), splat<U32>(0x7fc00000));
}

template <class P> SL_INLINE F32 from_f16(P x) {
  F32 r;
#if SL_AVX
  asm("vcvtph2ps %1, %0" : "=" SL_REG(r) : SL_REG(x));
#elif SL_NEON
  asm("fcvtl %0.4s, %1.4h" : "=w"(r) : "w"(x));
#else
  I32 bits = extend(x), size = bits & 0x7fff;
  I32 normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & 112 << 23);
  r = select(size < 0x400, __builtin_convertvector(size, F32) * 0x1p-24f, F32(normal));
  r = F32(U32(r) | U32(bits ^ size) << 16);
#endif
  return r;
}
template <class R> SL_INLINE Packed<f16> to_f16(R x) {
  Packed<f16> r;
#if SL_AVX
  asm("vcvtps2ph $0, %1, %0" : "=" SL_REG(r) : SL_REG(x));
#elif SL_NEON
  asm("fcvtn %0.4h, %1.4s" : "=w"(r) : "w"(x));
#else
  R size = abs(x);
  I32 normal = (I32(size) - (112 << 23) + 0xfff + (I32(size) >> 13 & 1)) >> 13;
  I32 denormal = I32(size + 0.5f) - 0x3f000000;  // The last place of 0.5 is that of a denormal.
  I32 bits = select(size < 0x1p-14f, denormal, normal);
  bits = select(size < 0x1p16f, bits, 0x7c00 | ((x != x) & 0x200));
  r = shorten<Packed<f16>>(bits | sign_bit(x) >> 16);
#endif
  return r;
}

template <class S> SL_INLINE Register<Wide<S>> unpack(Packed<S> x) {
  if constexpr (kSame<S, bool>) return extend(x) > 0;
  else if constexpr (kSame<S, bf16>) return F32(U32(extend(x)) << 16);
  else if constexpr (kSame<S, f16>) return from_f16(x);
  else if constexpr (sizeof(S) < 4) return extend(x);
  else return x;
}
template <class S> SL_INLINE Packed<S> pack(Register<Wide<S>> x) {
  if constexpr (kSame<S, bool>) return shorten<Packed<S>, true>(I32(U32(x) >> 31));
  else if constexpr (kSame<S, bf16>) return shorten<Packed<S>, true>(I32(round_to_bf16(x) >> 16));
  else if constexpr (kSame<S, f16>) return to_f16(x);
  else if constexpr (sizeof(S) < 4) return shorten<Packed<S>>(x);
  else return x;
}

// Rounds or wraps a value of Wide<S> to the nearest one that S holds.
template <class S, class R> SL_INLINE R restrict_to(R x) {
  if constexpr (kSame<S, bf16>) return R(round_to_bf16(x) & 0xffff0000);
  else if constexpr (kSame<S, f16>) return from_f16(to_f16(x));
  else if constexpr (kSame<S, u8>) return x & 255;
  else return R(U32(x) << (32 - 8 * sizeof(S))) >> (32 - 8 * sizeof(S));
}

// Float to integer. C++ leaves NaN and overflow undefined; this gives what the machine's
// instruction gives, as eager does.
template <class I, class T> SL_INLINE I truncate(T x) {
  constexpr T limit = T(u64(1) << (8 * sizeof(I) - 1));
  constexpr I lowest = I(u64(1) << (8 * sizeof(I) - 1));
  if (SL_LIKELY(sl::abs(x) < limit)) return I(x);
#if defined(__aarch64__)
  return x > 0 ? ~lowest : x < 0 ? lowest : 0;
#else
  return lowest;
#endif
}
template <class R> SL_INLINE Ints<R> truncate_lanes(R a) {
  Ints<R> r;
#if SL_NEON
  SL_UNARY("fcvtzs", "");
#elif SL_AVX
  if constexpr (kSingle<R>) asm("vcvttps2dq %1, %0" : "=" SL_REG(r) : SL_REG(a));
#if SL_AVX512
  else asm("vcvttpd2qq %1, %0" : "=v"(r) : "v"(a));
#else
  else r = I64{truncate<i64>(a[0]), truncate<i64>(a[1]), truncate<i64>(a[2]), truncate<i64>(a[3])};
#endif
#else
#if SL_SSE2
  if constexpr (kSingle<R>) return __builtin_ia32_cvttps2dq(a);
#endif
  for (int i = 0; i < kCount<R>; ++i) r[i] = truncate<Lane<Ints<R>>>(a[i]);
#endif
  return r;
}
template <class R> SL_INLINE I32 truncate_to_i32(R low, R high) {
#if SL_AVX
  Vector<i32, kLanes / 2> a, b;
  asm("vcvttpd2dq %1, %0" : "=" SL_REG(a) : SL_REG(low));
  asm("vcvttpd2dq %1, %0" : "=" SL_REG(b) : SL_REG(high));
  return join(a, b);
#else
  I32 r;
  SL_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
    r[i] = truncate<i32>(low[i]);
    r[i + kLanes / 2] = truncate<i32>(high[i]);
  }
  return r;
#endif
}

template <int Which, class R> SL_INLINE F64 widen_to_f64(R x) {
#if SL_AVX && !defined(__clang__)
  F64 r;
  asm("vcvtdq2pd %1, %0" : "=" SL_REG(r) : SL_REG(half<Which>(x)));
  return r;
#else
  return __builtin_convertvector(half<Which>(x), F64);
#endif
}
template <class R> SL_INLINE F64 to_f64(R x) {
#if SL_AVX2 || SL_SSE2
  // Each half goes into the mantissa of a large constant, so only the last addition rounds.
  F64 low = F64((U64(x) & 0xffffffff) | 0x4330000000000000);
  F64 high = F64(U64(x) >> 32 ^ 0x4530000080000000);
  return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
#else
  return __builtin_convertvector(x, F64);
#endif
}

// Register K of the conversion of x, from lanes of type T to lanes of type W.
template <class W, class T, int K, class R> SL_INLINE Register<W> convert(const R* x) {
  if constexpr (sizeof(W) == sizeof(T)) {
    if constexpr (kIsFloat<T>) return truncate_lanes(x[K]);
    else if constexpr (sizeof(T) == 8) return to_f64(x[K]);
    else return __builtin_convertvector(x[K], F32);
  } else if constexpr (sizeof(W) == 8) {
    R source = x[K / 2];
    if constexpr (kIsFloat<W> == kIsFloat<T>) return widen<K % 2>(source);
    else if constexpr (kIsFloat<W>) return widen_to_f64<K % 2>(source);
    else {
#if SL_AVX2
      if (SL_LIKELY(all(abs(source) < 0x1p31f))) return widen<K % 2>(truncate_lanes(source));
#endif
      return truncate_lanes(widen<K % 2>(source));
    }
  } else {
    R low = x[2 * K], high = x[2 * K + 1];
    if constexpr (kSame<W, i32> && kIsFloat<T>) return truncate_to_i32(low, high);
    else if constexpr (kSame<W, i32>) return narrow(low, high);
    else {
#if SL_AVX2
      if constexpr (kSame<T, i64>) {
        if (SL_LIKELY(all(U64((low + 0x80000000) | (high + 0x80000000)) >> 32 == 0)))
          return __builtin_convertvector(narrow(low, high), F32);
      }
#endif
      return narrow_to_f32(low, high);
    }
  }
}

template <class W, class T, int N, int... K> SL_INLINE Vec<W, N> convert(Vec<T, N> x, Seq<K...>) {
  using Result = Vec<W, N>;
  SL_BY_PART(Result, convert<W, T, K>(x.part));
}

}  // namespace native

// Converts to storage type S as eager does, and holds the result in Wide<S>.
template <class S, class T, int N, int... K> SL_INLINE Vec<Wide<S>, N> cast(SL_VEC x) {
  using W = Wide<S>;
  using Result = Vec<W, N>;
  if constexpr (kSame<S, T>) {
    return x;
  } else if constexpr (kSame<S, bool>) {
    return x != T(0);
  } else if constexpr (kSame<T, bool> && sizeof(W) == 4) {
    SL_BY_PART(Result, Register<W>(x.part[K] & native::I32(native::splat<Register<W>>(1))));
  } else if constexpr (kSame<T, bool>) {
    return cast<S>(cast<i32>(x));
  } else if constexpr (kSame<S, u8> && kSame<T, f64>) {  // Eager goes through i64.
    return cast<S>(cast<i64>(x));
  } else if constexpr (kSame<S, W>) {
    return native::convert<W>(x, Parts<W, N>{});
  } else if constexpr (kSame<T, W>) {
    SL_BY_PART(Result, native::restrict_to<S>(x.part[K]));
  } else {
    return cast<S>(cast<W>(x));
  }
}
template <class S, class T> SL_INLINE Wide<S> cast(T x) {
  using W = Wide<S>;
  if constexpr (kSame<S, bool>) return x != T(0);
  else if constexpr (kSame<S, bf16> || kSame<S, f16>) return cast<S>(Vec<f32, kLanes>(f32(x)))[0];
  else if constexpr (kIsFloat<S> || !kIsFloat<T>) return S(x);
  else if constexpr (kSame<S, u8> && kSame<T, f64>) return S(native::truncate<i64>(x));
  else return S(native::truncate<W>(x));
}

// Reads the bits that x has in storage type From as storage type To.
template <class To, class From, class T, int N, int... K>
SL_INLINE Vec<Wide<To>, N> bitcast(SL_VEC x) {
  static_assert(sizeof(To) == sizeof(From) && kSame<T, Wide<From>>);
  using namespace native;
  using Result = Vec<Wide<To>, N>;
  if constexpr (kSame<From, bf16>) {  // Taking the bits as they are keeps a NaN's payload.
    SL_BY_PART(Result, unpack<To>(shorten<Packed<To>, true>(
                           I32(select(x.part[K] == x.part[K], round_to_bf16(x.part[K]),
                                      U32(x.part[K])) >> 16))));
  } else {
    SL_BY_PART(Result, unpack<To>(Packed<To>(pack<From>(x.part[K]))));
  }
}
template <class To, class From> SL_INLINE Wide<To> bitcast(Wide<From> x) {
  if constexpr (sizeof(To) >= 4) return reinterpret<To>(x);
  else return bitcast<To, From>(Vec<Wide<From>, kLanes>(x))[0];
}

}  // namespace sl
