// Scalar types, and operations on one native register.
//
// Instructions that vector extensions cannot express are written as inline assembly: unlike the
// target builtins, it is spelled the same for every version of GCC and clang.
#pragma once

#ifndef SL_WIDEST_BYTES  // A library's loops are laid out for one width, whatever builds them.
#define SL_WIDEST_BYTES 64
#endif

#if defined(SL_PORTABLE_BYTES)  // Tests use this to run any register width on any machine.
#define SL_BYTES SL_PORTABLE_BYTES
#elif defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && \
    defined(__AVX512VL__) && SL_WIDEST_BYTES >= 64
#define SL_AVX512 1
#define SL_AVX 1
#define SL_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && SL_WIDEST_BYTES >= 32
#define SL_AVX2 1
#define SL_AVX 1
#define SL_BYTES 32
#elif defined(__x86_64__)
#define SL_SSE2 1
#define SL_BYTES 16
#elif defined(__aarch64__)
#define SL_NEON 1
#define SL_BYTES 16
#else
#define SL_BYTES 16
#endif

#define SL_INLINE inline __attribute__((always_inline))
#define SL_OUTLINE static __attribute__((noinline, unused))
#define SL_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define SL_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define SL_UNROLL _Pragma("GCC unroll 64")
#ifdef _OPENMP
#define SL_OPENMP(...) _Pragma(#__VA_ARGS__)
#else
#define SL_OPENMP(...)
#endif

// Operand constraints. Offered a memory operand, clang always takes it.
#if SL_AVX512
#define SL_REG "v"
#else
#define SL_REG "x"
#endif
#if defined(__clang__)
#define SL_REG_OR_MEM SL_REG
#else
#define SL_REG_OR_MEM SL_REG "m"
#endif

namespace sl {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = __INT64_TYPE__;
using u64 = __UINT64_TYPE__;
using f32 = float;
using f64 = double;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };

constexpr int kLanes = SL_BYTES / 4;
#if SL_AVX512 || SL_NEON
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
#if SL_AVX || SL_NEON
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;
template <class T> constexpr bool kIsFloat = kSame<T, f32> || kSame<T, f64>;

template <int... I> struct Seq {};
#if __has_builtin(__make_integer_seq)
template <class, int... I> struct SeqOf { using type = Seq<I...>; };
template <int N> struct Count : __make_integer_seq<SeqOf, int, N> {};
#else
template <int N> struct Count { using type = Seq<__integer_pack(N)...>; };
#endif
template <int N> using Upto = typename Count<N>::type;

template <class To, class From> SL_INLINE To reinterpret(From x) {
  return __builtin_bit_cast(To, x);
}

namespace native {

template <class T, int L> struct VectorOf {
  typedef T type __attribute__((vector_size(L * sizeof(T))));
};
template <class T, int L> using Vector = typename VectorOf<T, L>::type;
template <class T> using Reg = Vector<T, SL_BYTES / sizeof(T)>;
using F32 = Reg<f32>;
using F64 = Reg<f64>;
using I32 = Reg<i32>;
using I64 = Reg<i64>;
using U32 = Reg<u32>;
using U64 = Reg<u64>;

template <int Bytes> struct Sized;
template <> struct Sized<1> { using Int = i8; using Unsigned = u8; };
template <> struct Sized<2> { using Int = i16; using Unsigned = u16; };
template <> struct Sized<4> { using Int = i32; using Unsigned = u32; };
template <> struct Sized<8> { using Int = i64; using Unsigned = u64; };

template <class T> T value_of(T);
template <class R> using Lane = decltype(value_of(R{}[0]));
template <class R> constexpr int kCount = sizeof(R) / sizeof(Lane<R>);
template <class R> constexpr bool kSingle = sizeof(Lane<R>) == 4;
// A mask is an Ints<R> whose lanes are 0 or -1.
template <class R> using Ints = Vector<typename Sized<sizeof(Lane<R>)>::Int, kCount<R>>;
template <class R> using Bits = Vector<typename Sized<sizeof(Lane<R>)>::Unsigned, kCount<R>>;

// Subtracting zero changes no value, not even -0, so compilers keep only the broadcast.
template <class R> SL_INLINE R splat(Lane<R> x) { return x - R{}; }

template <class R, int... I> SL_INLINE R ramp(Seq<I...>) { return R{I...}; }
template <class R> SL_INLINE R ramp() { return ramp<R>(Upto<kCount<R>>{}); }

// Lane i of the result is lane Source(i, lanes, D) of a followed by b.
using Pattern = int (*)(int lane, int lanes, int parameter);
template <Pattern Source, int D, class R, int... I> SL_INLINE R permute(R a, R b, Seq<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source(I, sizeof...(I), D)...);
#else
  constexpr Ints<R> sources{Source(I, sizeof...(I), D)...};
  return __builtin_shuffle(a, b, sources);
#endif
}
template <Pattern Source, int D = 0, class R> SL_INLINE R permute(R a, R b) {
  return permute<Source, D>(a, b, Upto<kCount<R>>{});
}

template <class M, class R> SL_INLINE R select(M mask, R a, R b) {
#if SL_AVX512
  return mask ? a : b;
#elif SL_AVX2
  return mask < 0 ? a : b;
#else
  return R((M(a) & mask) | (M(b) & ~mask));
#endif
}

// Bit i of the result is lane i of the mask.
template <class M> SL_INLINE u32 mask_bits(M mask) {
#if SL_AVX512
  if constexpr (kSingle<M>) return __builtin_ia32_cvtd2mask512(I32(mask));
  else return __builtin_ia32_cvtq2mask512(Reg<long long>(mask));
#elif SL_AVX2
  if constexpr (kSingle<M>) return __builtin_ia32_movmskps256(F32(mask));
  else return __builtin_ia32_movmskpd256(F64(mask));
#elif SL_SSE2
  if constexpr (kSingle<M>) return __builtin_ia32_movmskps(F32(mask));
  else return __builtin_ia32_movmskpd(F64(mask));
#elif SL_NEON
  Ints<M> weights = Ints<M>(mask) & (1 << ramp<Ints<M>>());
  I32 sum;
  asm("addv %s0, %1.4s" : "=w"(sum) : "w"(weights));
  return sum[0];
#else
  u32 bits = 0;
  for (int i = 0; i < kCount<M>; ++i) bits |= u32(mask[i] & 1) << i;
  return bits;
#endif
}
template <class M> SL_INLINE bool any(M mask) { return mask_bits(mask) != 0; }
template <class M> SL_INLINE bool any_negative(M x) {
#if SL_AVX || SL_SSE2
  return any(x);  // There a mask is read by its sign bits alone.
#else
  return any(x < 0);
#endif
}
template <class M> SL_INLINE bool all(M mask) { return mask_bits(mask) == (1u << kCount<M>) - 1; }

// r = instruction(a) or instruction(a, b), in the precision of R.
#if SL_AVX
#define SL_UNARY(name, immediate)                                                              \
  if constexpr (kSingle<R>) asm("v" name "ps " immediate "%1, %0" : "=" SL_REG(r) : SL_REG(a)); \
  else asm("v" name "pd " immediate "%1, %0" : "=" SL_REG(r) : SL_REG(a))
#define SL_BINARY(name)                                                     \
  if constexpr (kSingle<R>)                                                 \
    asm("v" name "ps %2, %1, %0" : "=" SL_REG(r) : SL_REG(a), SL_REG_OR_MEM(b)); \
  else asm("v" name "pd %2, %1, %0" : "=" SL_REG(r) : SL_REG(a), SL_REG_OR_MEM(b))
#elif SL_SSE2
#define SL_UNARY(name, immediate)                                                 \
  if constexpr (kSingle<R>) asm(name "ps " immediate "%1, %0" : "=x"(r) : "x"(a)); \
  else asm(name "pd " immediate "%1, %0" : "=x"(r) : "x"(a))
#define SL_BINARY(name)                                                     \
  if constexpr (kSingle<R>) asm(name "ps %2, %0" : "=x"(r) : "0"(a), "x"(b)); \
  else asm(name "pd %2, %0" : "=x"(r) : "0"(a), "x"(b))
#elif SL_NEON
#define SL_UNARY(name, immediate)                                           \
  if constexpr (kSingle<R>) asm(name " %0.4s, %1.4s" : "=w"(r) : "w"(a)); \
  else asm(name " %0.2d, %1.2d" : "=w"(r) : "w"(a))
#define SL_BINARY(name)                                                                    \
  if constexpr (kSingle<R>) asm(name " %0.4s, %1.4s, %2.4s" : "=w"(r) : "w"(a), "w"(b)); \
  else asm(name " %0.2d, %1.2d, %2.2d" : "=w"(r) : "w"(a), "w"(b))
#endif

template <class R> SL_INLINE R fma(R a, R b, R c) {
#if (SL_AVX || SL_NEON) && __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif SL_AVX512
  if constexpr (kSingle<R>) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  else return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#elif SL_AVX2
  if constexpr (kSingle<R>) return __builtin_ia32_vfmaddps256(a, b, c);
  else return __builtin_ia32_vfmaddpd256(a, b, c);
#elif SL_NEON && __has_builtin(__builtin_aarch64_fmav4sf)
  if constexpr (kSingle<R>) return __builtin_aarch64_fmav4sf(a, b, c);
  else return __builtin_aarch64_fmav2df(a, b, c);
#elif SL_NEON
  if constexpr (kSingle<R>) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  else asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

// The larger and the smaller of two floats. A NaN in b is kept; one in a may be lost.
template <class R> SL_INLINE R at_least(R a, R b) {
  R r;
#if SL_AVX || SL_SSE2
  SL_BINARY("max");
#elif SL_NEON
  SL_BINARY("fmax");
#else
  r = a > b ? a : b;
#endif
  return r;
}
template <class R> SL_INLINE R at_most(R a, R b) {
  R r;
#if SL_AVX || SL_SSE2
  SL_BINARY("min");
#elif SL_NEON
  SL_BINARY("fmin");
#else
  r = a < b ? a : b;
#endif
  return r;
}

// r, or a NaN where x is one. This folds away for a constant x.
template <class R> SL_INLINE R keep_nan(R x, R r) {
#if SL_NEON
  return r;
#elif SL_AVX512
  return x != x ? x : r;
#else
  return R(Ints<R>(r) | (x != x));
#endif
}
template <class R> SL_INLINE R maximum(R a, R b) {
  if constexpr (kIsFloat<Lane<R>>) return keep_nan(b, at_least(b, a));
  else return a > b ? a : b;
}
template <class R> SL_INLINE R minimum(R a, R b) {
  if constexpr (kIsFloat<Lane<R>>) return keep_nan(b, at_most(b, a));
  else return a < b ? a : b;
}

template <class R> SL_INLINE Ints<R> sign_bit(R x) { return Ints<R>(x) & Ints<R>(-R{}); }
template <class R> SL_INLINE R flip_sign(R x, Ints<R> sign) { return R(Ints<R>(x) ^ sign); }
template <class R> SL_INLINE R abs(R x) {
  if constexpr (kIsFloat<Lane<R>>) return R(Ints<R>(x) & ~Ints<R>(-R{}));
  else return x < 0 ? -x : x;
}
template <class R> SL_INLINE R copysign(R x, R y) { return R(Ints<R>(abs(x)) | sign_bit(y)); }

// The builtin may call libm, which a library is not linked with.
SL_INLINE f64 sqrt_of_lane(f64 a) {
#if defined(__x86_64__)
  asm("sqrtsd %0, %0" : "+x"(a));
#elif defined(__aarch64__)
  asm("fsqrt %d0, %d0" : "+w"(a));
#else
  a = __builtin_sqrt(a);
#endif
  return a;
}
template <class R> SL_INLINE R sqrt(R a) {
  R r;
#if SL_AVX || SL_SSE2
  SL_UNARY("sqrt", "");
#elif SL_NEON
  SL_UNARY("fsqrt", "");
#else
  for (int i = 0; i < kCount<R>; ++i) r[i] = sqrt_of_lane(a[i]);
#endif
  return r;
}

#if SL_AVX512
#define SL_ROUNDING(mode, neon, portable) SL_UNARY("rndscale", "$" #mode ", ")
#elif SL_AVX2 || (SL_SSE2 && defined(__SSE4_1__))
#define SL_ROUNDING(mode, neon, portable) SL_UNARY("round", "$" #mode ", ")
#elif SL_NEON
#define SL_ROUNDING(mode, neon, portable) SL_UNARY(neon, "")
#else
#define SL_ROUNDING(mode, neon, portable) r = copysign(portable, a)
#endif
template <class R> SL_INLINE R round(R a) {
  [[maybe_unused]] constexpr Lane<R> whole = kSingle<R> ? 0x1p23 : 0x1p52;
  R r;
  SL_ROUNDING(8, "frintn", select(abs(a) < whole, abs(a) + whole - whole, a));
  return r;
}
template <class R> SL_INLINE R floor(R a) {
  R r;
  SL_ROUNDING(9, "frintm", round(a) - select(round(a) > a, splat<R>(1), R{}));
  return r;
}
template <class R> SL_INLINE R ceil(R a) {
  R r;
  SL_ROUNDING(10, "frintp", floor(-a));
  return r;
}
template <class R> SL_INLINE R trunc(R a) {
  R r;
  SL_ROUNDING(11, "frintz", floor(abs(a)));
  return r;
}
#undef SL_ROUNDING

// As in torch, a count that is negative or too large shifts every bit out.
template <class R> SL_INLINE R shl(R a, R count) {
  constexpr int top = 8 * sizeof(Lane<R>) - 1;
  return R(Bits<R>(a) << Bits<R>(count & top)) & ((count & ~top) == 0);
}
template <class R> SL_INLINE R shr(R a, R count) {
  constexpr int top = 8 * sizeof(Lane<R>) - 1;
  return a >> ((count | ((count & ~top) != 0)) & top);
}

// Conversions between one register of 32-bit lanes and two of 64-bit lanes.
constexpr int even_lanes(int i, int, int) { return 2 * i; }
constexpr int even_in_blocks(int i, int lanes, int) {
  return i / 4 * 4 + i % 2 * 2 + (i & 2) / 2 * lanes;
}
constexpr int evens_then_odds(int i, int lanes, int) { return 2 * i % lanes + 2 * i / lanes; }

template <int Which, class R> SL_INLINE auto half(R x) {
  Vector<Lane<R>, kCount<R> / 2> r;
  __builtin_memcpy(&r, reinterpret_cast<char*>(&x) + Which * sizeof r, sizeof r);
  return r;
}
template <int Which> SL_INLINE I64 widen(I32 x) {
#if SL_AVX && !defined(__clang__)  // GCC would convert each quarter separately.
  if (!__builtin_constant_p(x)) {
    I64 r;
    asm("vpmovsxdq %1, %0" : "=" SL_REG(r) : SL_REG(half<Which>(x)));
    return r;
  }
#endif
  return __builtin_convertvector(half<Which>(x), I64);
}
template <int Which> SL_INLINE F64 widen(F32 x) {
#if SL_AVX && !defined(__clang__)
  F64 r;
  asm("vcvtps2pd %1, %0" : "=" SL_REG(r) : SL_REG(half<Which>(x)));
  return r;
#else
  return __builtin_convertvector(half<Which>(x), F64);
#endif
}
SL_INLINE I32 narrow(I64 low, I64 high) {
#if SL_AVX2
  I64 mixed = I64(permute<even_in_blocks>(F32(low), F32(high)));
  return I32(permute<evens_then_odds>(mixed, mixed));
#else
  return permute<even_lanes>(I32(low), I32(high));
#endif
}
template <class H, int... I> SL_INLINE auto join(H low, H high, Seq<I...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(low, high, I..., (I + kCount<H>)...);
#else
  return Reg<Lane<H>>{low[I]..., high[I]...};
#endif
}
template <class H> SL_INLINE auto join(H low, H high) { return join(low, high, Upto<kCount<H>>{}); }
template <class R> SL_INLINE F32 narrow_to_f32(R low, R high) {
  using Half = Vector<f32, kLanes / 2>;
  return join(__builtin_convertvector(low, Half), __builtin_convertvector(high, Half));
}

}  // namespace native
}  // namespace sl
