// Loads and stores of every storage type.
//
// A vector access covers the first n of N lanes, and may take a mask as well. Other lanes touch no
// memory and load as zero. A strided load with every lane live may read the gaps between them.
#pragma once

#include "simd.h"

namespace sl {

// Stands for an absent mask.
struct Unmasked {};

template <int D> struct Distance { static constexpr int value = D; };

namespace native {

template <class S> constexpr int kPackedLanes = kCount<Packed<S>>;
template <class S> using PackedLanes = Upto<kPackedLanes<S>>;
template <class S> using Word = typename Sized<sizeof(S)>::Unsigned;

// The live lanes of an access: the first n, less those that a mask turns off.
template <int N, class Mask> struct Live {
  i64 n;
  Mask mask;
  SL_INLINE bool full() const { return n == N && sl::all(mask); }
  SL_INLINE Vec<bool, N> lanes() const { return first_lanes<N>(n) & mask; }
  SL_INLINE u64 bits() const { return sl::mask_bits(lanes()); }
  SL_INLINE bool empty() const { return !sl::any(mask); }
};
template <int N> struct Live<N, Unmasked> {
  i64 n;
  Unmasked mask;
  SL_INLINE bool full() const { return n == N; }
  SL_INLINE Vec<bool, N> lanes() const { return first_lanes<N>(n); }
  SL_INLINE u64 bits() const { return N == 64 && n == 64 ? ~u64(0) : (u64(1) << n) - 1; }
  SL_INLINE bool empty() const { return false; }
};

// The slow paths go lane by lane, to or from a buffer that holds the vector as memory would.
template <class W> SL_OUTLINE void copy_lanes(W* to, i64 to_stride, const W* from, i64 from_stride,
                                              u64 live) {
  for (; live; live &= live - 1) {
    i64 i = __builtin_ctzll(live);
    to[i * to_stride] = from[i * from_stride];
  }
}
// Moves of `Size` bytes, of which the last may overlap the one before.
template <i64 Size> SL_INLINE void copy_by(char* to, const char* from, i64 bytes) {
  if constexpr (Size > 0) {
    if (bytes < Size) return copy_by<Size / 2>(to, from, bytes);
    for (i64 at = 0; Size == 16 && at < bytes - Size; at += Size) {
      __builtin_memcpy(to + at, from + at, Size);
      asm("");  // A call of libc's memcpy would cost the caller all its vector registers.
    }
    if constexpr (Size < 16) __builtin_memcpy(to, from, Size);
    __builtin_memcpy(to + bytes - Size, from + bytes - Size, Size);
  }
}
template <class W> SL_OUTLINE void copy_first(W* to, const W* from, i64 n) {
  copy_by<16>(reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from), n * sizeof(W));
}
template <class W, class O>
SL_OUTLINE void gather_lanes(W* to, const W* from, const O* offsets, u64 live) {
  for (; live; live &= live - 1) to[__builtin_ctzll(live)] = from[offsets[__builtin_ctzll(live)]];
}
template <class W, class O>
SL_OUTLINE void scatter_lanes(W* to, const W* from, const O* offsets, u64 live) {
  for (; live; live &= live - 1) to[offsets[__builtin_ctzll(live)]] = from[__builtin_ctzll(live)];
}

template <class S> SL_INLINE Packed<S> read(const S* p) {
  Packed<S> x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}
template <class S> SL_INLINE void write(S* p, Packed<S> x) { __builtin_memcpy(p, &x, sizeof x); }

#if SL_AVX512
template <class S> constexpr bool kHasMaskedMove = true;
#define SL_BY_SIZE(statement)                         \
  if constexpr (sizeof(S) == 1) statement("vmovdqu8");  \
  if constexpr (sizeof(S) == 2) statement("vmovdqu16"); \
  if constexpr (sizeof(S) == 4) statement("vmovdqu32"); \
  if constexpr (sizeof(S) == 8) statement("vmovdqu64")
template <int K, class S, class L> SL_INLINE Packed<S> read_masked(const S* p, L live) {
  Packed<S> x;
  u16 bits = live.bits() >> K * kPackedLanes<S>;
  auto* bytes = reinterpret_cast<const char(*)[sizeof x]>(p);
#define SL_READ(name) asm(name " %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*bytes), "Yk"(bits))
  SL_BY_SIZE(SL_READ);
#undef SL_READ
  return x;
}
template <int K, class S, class L> SL_INLINE void write_masked(S* p, Packed<S> x, L live) {
  u16 bits = live.bits() >> K * kPackedLanes<S>;
  auto* bytes = reinterpret_cast<char(*)[sizeof x]>(p);
#define SL_WRITE(name) asm(name " %1, %0%{%2%}" : "+m"(*bytes) : "v"(x), "Yk"(bits))
  SL_BY_SIZE(SL_WRITE);
#undef SL_WRITE
}
#undef SL_BY_SIZE

// Register K of a gather. AVX2 has the instruction too, but there it is no faster than loads.
template <class S> constexpr bool kHasGather = sizeof(S) >= 4;
template <int K, class S, class V> SL_INLINE Packed<S> gather_masked(const S* p, V at, u64 live) {
  using Offsets = Reg<long long>;
  using Half = Vector<f32, 8>;
  live >>= K * kPackedLanes<S>;
  if constexpr (sizeof(S) == 4 && sizeof(at[0]) == 4) {
    return Packed<S>(__builtin_ia32_gathersiv16sf(F32{}, p, at.part[K], live, 4));
  } else if constexpr (sizeof(S) == 4) {
    Half low = __builtin_ia32_gatherdiv16sf(Half{}, p, Offsets(at.part[2 * K]), live, 4);
    Half high = __builtin_ia32_gatherdiv16sf(Half{}, p, Offsets(at.part[2 * K + 1]), live >> 8, 4);
    return Packed<S>(join(low, high));
  } else if constexpr (sizeof(at[0]) == 4) {
    return Packed<S>(__builtin_ia32_gathersiv8df(F64{}, p, half<K % 2>(at.part[K / 2]), live, 8));
  } else {
    return Packed<S>(__builtin_ia32_gatherdiv8df(F64{}, p, Offsets(at.part[K]), live, 8));
  }
}
#elif SL_AVX2
template <class S> constexpr bool kHasMaskedMove = sizeof(S) >= 4;
template <int K, class S, class L> SL_INLINE Packed<S> read_masked(const S* p, L live) {
  I32 mask = I32(mask_part<S, K>(live.lanes()));
  return Packed<S>(__builtin_ia32_maskloadd256(reinterpret_cast<const I32*>(p), mask));
}
template <int K, class S, class L> SL_INLINE void write_masked(S* p, Packed<S> x, L live) {
  I32 mask = I32(mask_part<S, K>(live.lanes()));
  __builtin_ia32_maskstored256(reinterpret_cast<I32*>(p), mask, I32(x));
}
#else
template <class S> constexpr bool kHasMaskedMove = false;
template <int K, class S, class L> Packed<S> read_masked(const S* p, L live);
template <int K, class S, class L> void write_masked(S* p, Packed<S> x, L live);
#endif

// The second register ends at the last lane's element, so nothing past it is read.
constexpr int every_other(int i, int lanes, int) { return 2 * i < lanes ? 2 * i : 2 * i + 1; }
constexpr int every_other_in_block(int i, int lanes, int) {
  int block = block_lanes(lanes), at = i % block * 2;
  return i / block * block + (at < block ? at : lanes + at - block + 1);
}

template <int Stride, class S> SL_INLINE Packed<S> read_every(const S* p) {
  if constexpr (Stride == 1) {
    return read(p);
  } else {
    Packed<S> low = read_every<Stride / 2>(p);
    Packed<S> high = read_every<Stride / 2>(p + (kPackedLanes<S> - 1) * (Stride / 2));
#if SL_AVX2
    if constexpr (sizeof(S) >= 4) {
      F64 mixed = sizeof(S) == 4 ? F64(permute<every_other_in_block>(F32(low), F32(high)))
                                 : permute<every_other_in_block>(F64(low), F64(high));
      return Packed<S>(permute<evens_then_odds>(mixed, mixed));
    }
#endif
    return permute<every_other>(low, high);
  }
}
template <class S, int... I> SL_INLINE Packed<S> read_strided(const S* p, i64 stride, Seq<I...>) {
  return Packed<S>{reinterpret_cast<const Stored<S>*>(p)[I * stride]...};
}
template <class S, int... I>
SL_INLINE void write_strided(S* p, i64 stride, Packed<S> x, Seq<I...>) {
  ((reinterpret_cast<Stored<S>*>(p)[I * stride] = x[I]), ...);
}

// Elements at a short, constant stride lie in a few registers. Where one instruction picks any
// lanes of two, those are moved whole. D is 16 * stride + the register's number.
template <int Stride, class S>
constexpr bool kMovesWhole = kLanes == 16 && kHasMaskedMove<S> && sizeof(S) >= 4 &&
                             2 * Stride <= kPackedLanes<S>;
constexpr int start_of(int lanes, int D) {
  const int last = (lanes - 1) * (D / 16) + 1 - lanes;
  return D % 16 * lanes < last ? D % 16 * lanes : last;
}
constexpr int from_register(int i, int lanes, int D) {
  const int at = i * (D / 16);
  if (at / lanes == D % 16) return lanes + at - start_of(lanes, D);
  return D % 16 == 1 ? at % lanes : i;
}
constexpr int into_register(int i, int lanes, int D) { return (D % 16 * lanes + i) / (D / 16); }
template <int Lanes, int D> struct InRegister {
  static constexpr u64 bits() {
    u64 found = 0;
    for (int i = 0; i < Lanes; ++i) found |= u64((D % 16 * Lanes + i) % (D / 16) == 0) << i;
    return found;
  }
};

template <int Stride, class S, int... K> SL_INLINE Packed<S> read_spaced(const S* p, Seq<K...>) {
  constexpr int lanes = kPackedLanes<S>, D = 16 * Stride + 1;
  if constexpr (kMovesWhole<Stride, S>) {
    Packed<S> x = read(p);
    ((x = permute<from_register, D + K>(x, read(p + start_of(lanes, D + K)))), ...);
    return x;
  } else if constexpr (Stride == 2 || (Stride == 4 && lanes == 16)) {
    return read_every<Stride>(p);
  } else {
    return read_strided(p, Stride, PackedLanes<S>{});
  }
}
template <int Stride, class S, int... K> SL_INLINE void write_spaced(S* p, Packed<S> x, Seq<K...>) {
  constexpr int lanes = kPackedLanes<S>, D = 16 * Stride;
  if constexpr (kMovesWhole<Stride, S>) {
    (write_masked<0>(p + K * lanes, permute<into_register, D + K>(x, x), InRegister<lanes, D + K>{}),
     ...);
  } else {
    write_strided(p, Stride, x, PackedLanes<S>{});
  }
}

template <class S, class O, int... I>
SL_INLINE Packed<S> read_gathered(const S* p, const O* offsets, Seq<I...>) {
  return Packed<S>{reinterpret_cast<const Stored<S>*>(p)[offsets[I]]...};
}

// Accesses to N lanes of storage type S, held in registers K.
template <class S, int N, class = Parts<Wide<S>, N>> struct Access;
template <class S, int N, int... K> struct Access<S, N, Seq<K...>> {
  using V = Vec<Wide<S>, N>;
  using W = Word<S>;
  static constexpr int kStep = kPackedLanes<S>;
  template <class L> static constexpr bool kIsRun = kSame<L, Live<N, Unmasked>>;
  struct Buffer {
    Packed<S> part[sizeof...(K)];
    SL_INLINE W* words() { return reinterpret_cast<W*>(part); }
  };

  static SL_INLINE V unpacked(Buffer x) { SL_BY_PART(V, unpack<S>(x.part[K])); }
  static SL_INLINE Buffer packed(V x) { SL_BY_PART(Buffer, pack<S>(x.part[K])); }

  static SL_INLINE Buffer read_all(const S* p) { return {{read(p + K * kStep)...}}; }
  static SL_INLINE void write_all(S* p, Buffer x) { (write(p + K * kStep, x.part[K]), ...); }

  // The copies keep the caller's registers from having their address taken.
  static SL_INLINE Buffer read_lanes(const S* p, i64 stride, u64 live) {
    Buffer x{};
    copy_lanes(x.words(), 1, reinterpret_cast<const W*>(p), stride, live);
    return {{x.part[K]...}};
  }
  static SL_INLINE void write_lanes(S* p, i64 stride, Buffer x, u64 live) {
    Buffer copy{{x.part[K]...}};
    copy_lanes(reinterpret_cast<W*>(p), stride, copy.words(), 1, live);
  }

  // Where the compiler knows n, at most one register needs a mask, and later ones do no work.
  template <class L> static SL_INLINE bool is_known(L live) {
    return kIsRun<L> && __builtin_constant_p(live.n);
  }
  template <int Part, class L> static SL_INLINE Packed<S> read_part(const S* p, L live) {
    if (is_known(live) && live.n >= (Part + 1) * kStep) return read(p);
    if (is_known(live) && live.n <= Part * kStep) return Packed<S>{};
    return read_masked<Part>(p, live);
  }
  template <int Part> static SL_INLINE void write_known(S* p, Packed<S> x, i64 n) {
    const i64 left = n - Part * kStep;
    if (left >= kStep) return write(p, x);
    if (left <= 0) return;
    asm("" : "+m"(x));  // Or GCC keeps the accumulator that x comes from in memory.
    copy_by<16>(reinterpret_cast<char*>(p), reinterpret_cast<const char*>(&x), left * sizeof(S));
  }
  template <class L> static SL_INLINE Buffer read_run(const S* p, L live) {
    if (SL_LIKELY(live.full())) return read_all(p);
    if (live.empty()) return {};
    if constexpr (kHasMaskedMove<S>) {
      return {{read_part<K>(p + K * kStep, live)...}};
    } else if constexpr (kIsRun<L>) {
      Buffer x{};
      copy_first(x.words(), reinterpret_cast<const W*>(p), live.n);
      return {{x.part[K]...}};
    } else {
      return read_lanes(p, 1, live.bits());
    }
  }
  template <class L> static SL_INLINE void write_run(S* p, Buffer x, L live) {
    if (SL_LIKELY(live.full())) return write_all(p, x);
    if (live.empty()) return;
    if constexpr (kIsRun<L> && kLanes < 16) {  // AVX2's masked store is slower than this.
      if (is_known(live)) return (write_known<K>(p + K * kStep, x.part[K], live.n), ...);
      Buffer copy{{x.part[K]...}};
      copy_first(reinterpret_cast<W*>(p), copy.words(), live.n);
    } else if constexpr (kHasMaskedMove<S>) {
      (write_masked<K>(p + K * kStep, x.part[K], live), ...);
    } else {
      write_lanes(p, 1, x, live.bits());
    }
  }

  template <class L> static SL_INLINE V load_reversed(const S* p, L live) {
    if (SL_LIKELY(live.full())) return sl::reversed(unpacked(read_all(p - (N - 1))));
    return unpacked(read_lanes(p, -1, live.bits()));
  }
  template <class L> static SL_INLINE void store_reversed(S* p, V x, L live) {
    if (SL_LIKELY(live.full())) write_all(p - (N - 1), packed(sl::reversed(x)));
    else write_lanes(p, -1, packed(x), live.bits());
  }

  template <class L> static SL_INLINE Buffer read_apart(const S* p, i64 stride, L live) {
    if (SL_LIKELY(live.full()))
      return {{read_strided(p + K * kStep * stride, stride, PackedLanes<S>{})...}};
    if (live.empty()) return {};
    return read_lanes(p, stride, live.bits());
  }
  template <class L> static SL_INLINE void write_apart(S* p, i64 stride, Buffer x, L live) {
    if (SL_LIKELY(live.full()))
      (write_strided(p + K * kStep * stride, stride, x.part[K], PackedLanes<S>{}), ...);
    else write_lanes(p, stride, x, live.bits());
  }

  template <int Stride, class L> static SL_INLINE Buffer read_near(const S* p, L live) {
    if (SL_LIKELY(live.full()))
      return {{read_spaced<Stride>(p + K * kStep * Stride, Upto<Stride - 1>{})...}};
    if (live.empty()) return {};
    return read_lanes(p, Stride, live.bits());
  }
  template <int Stride, class L> static SL_INLINE void write_near(S* p, Buffer x, L live) {
    if (SL_LIKELY(live.full()))
      (write_spaced<Stride>(p + K * kStep * Stride, x.part[K], Upto<Stride>{}), ...);
    else write_lanes(p, Stride, x, live.bits());
  }

  template <class O, int... J> static SL_INLINE bool consecutive(Vec<O, N, Seq<J...>> offsets) {
    Vec<O, N> start = offsets - sl::iota<O, N>();
    O first = offsets[0];
    return all(((start.part[J] == first) & ...));
  }
  template <class O, class L>
  static SL_INLINE Buffer gather(const S* p, Vec<O, N> offsets, L live) {
    if (live.empty()) return {};
    if (live.full() && consecutive(offsets)) return read_all(p + offsets[0]);
#if SL_AVX512
    if constexpr (kHasGather<S>) return {{gather_masked<K>(p, offsets, live.bits())...}};
#endif
    if (SL_LIKELY(live.full())) {
      Vec<O, N> copy = offsets;
      auto* at = reinterpret_cast<const O*>(copy.part);
      return {{read_gathered(p, at + K * kStep, PackedLanes<S>{})...}};
    }
    Buffer x{};
    Vec<O, N> copy = offsets;
    gather_lanes(x.words(), reinterpret_cast<const W*>(p), reinterpret_cast<const O*>(copy.part),
                 live.bits());
    return {{x.part[K]...}};
  }
  template <class O, class L>
  static SL_INLINE void scatter(S* p, Vec<O, N> offsets, Buffer x, L live) {
    if (live.full() && consecutive(offsets)) return write_all(p + offsets[0], x);
    Buffer values{{x.part[K]...}};
    Vec<O, N> copy = offsets;
    scatter_lanes(reinterpret_cast<W*>(p), values.words(), reinterpret_cast<const O*>(copy.part),
                  live.bits());
  }
};

}  // namespace native

template <class S> SL_INLINE Wide<S> load(const S* p) {
  if constexpr (kSame<S, bool>) return *reinterpret_cast<const u8*>(p) != 0;
  else if constexpr (kSame<S, bf16>) return reinterpret<f32>(u32(p->bits) << 16);
  else if constexpr (kSame<S, f16>) return native::from_f16(native::Packed<f16>{p->bits})[0];
  else return *p;
}
template <class S> SL_INLINE Wide<S> load(const S* p, bool mask) {
  return mask ? load(p) : Wide<S>(0);
}
template <class S> SL_INLINE void store(S* p, Wide<S> x, bool mask = true) {
  if (!mask) return;
  if constexpr (kSame<S, bf16>) p->bits = reinterpret<u32>(cast<bf16>(x)) >> 16;
  else if constexpr (kSame<S, f16>) p->bits = native::to_f16(native::splat<native::F32>(x))[0];
  else *p = S(x);
}

#define SL_LOAD template <int N, class S, class Mask = Unmasked> SL_INLINE Vec<Wide<S>, N>
#define SL_STORE template <int N, class S, class Mask = Unmasked> SL_INLINE void
#define SL_LIVE native::Live<N, Mask>{n, mask}

SL_LOAD load(const S* p, i64 n, Mask mask = {}) {
  using A = native::Access<S, N>;
  return A::unpacked(A::read_run(p, SL_LIVE));
}
SL_STORE store(S* p, Vec<Wide<S>, N> x, i64 n, Mask mask = {}) {
  using A = native::Access<S, N>;
  A::write_run(p, A::packed(x), SL_LIVE);
}

// Lane i is p[-i].
SL_LOAD load_reversed(const S* p, i64 n, Mask mask = {}) {
  return native::Access<S, N>::load_reversed(p, SL_LIVE);
}
SL_STORE store_reversed(S* p, Vec<Wide<S>, N> x, i64 n, Mask mask = {}) {
  native::Access<S, N>::store_reversed(p, x, SL_LIVE);
}

// Lane i is p[i * stride].
SL_LOAD load_strided(const S* p, i64 stride, i64 n, Mask mask = {}) {
  using A = native::Access<S, N>;
  return A::unpacked(A::read_apart(p, stride, SL_LIVE));
}
SL_STORE store_strided(S* p, i64 stride, Vec<Wide<S>, N> x, i64 n, Mask mask = {}) {
  using A = native::Access<S, N>;
  A::write_apart(p, stride, A::packed(x), SL_LIVE);
}

// The same for a constant stride from 2 to 8.
template <int N, int Stride, class S, class Mask = Unmasked>
SL_INLINE Vec<Wide<S>, N> load_strided(const S* p, Distance<Stride>, i64 n, Mask mask = {}) {
  using A = native::Access<S, N>;
  return A::unpacked(A::template read_near<Stride>(p, SL_LIVE));
}
template <int N, int Stride, class S, class Mask = Unmasked>
SL_INLINE void store_strided(S* p, Distance<Stride>, Vec<Wide<S>, N> x, i64 n, Mask mask = {}) {
  using A = native::Access<S, N>;
  A::template write_near<Stride>(p, A::packed(x), SL_LIVE);
}

// Lane i is p[offsets[i]]. Where offsets repeat, the highest lane is stored last.
template <int N, class S, class O, class Mask = Unmasked>
SL_INLINE Vec<Wide<S>, N> gather(const S* p, Vec<O, N> offsets, i64 n, Mask mask = {}) {
  using A = native::Access<S, N>;
  return A::unpacked(A::gather(p, offsets, SL_LIVE));
}
template <int N, class S, class O, class Mask = Unmasked>
SL_INLINE void scatter(S* p, Vec<O, N> offsets, Vec<Wide<S>, N> x, i64 n, Mask mask = {}) {
  using A = native::Access<S, N>;
  A::scatter(p, offsets, A::packed(x), SL_LIVE);
}

#undef SL_LOAD
#undef SL_STORE
#undef SL_LIVE

}  // namespace sl
