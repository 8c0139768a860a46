// Moves and reductions across the lanes of a Vec.
#pragma once

#include "vec.h"

namespace sl {
namespace native {

// Patterns for permute. A block is 16 bytes: x86 moves lanes fastest inside one.
constexpr int block_lanes(int lanes) { return lanes * 16 / SL_BYTES; }
constexpr int exchanged(int i, int, int d) { return i ^ d; }
constexpr int backwards(int i, int lanes, int) { return lanes - 1 - i; }
constexpr int starting_at(int i, int, int d) { return i + d; }
constexpr int second_from(int i, int lanes, int d) { return i < d ? i : lanes + i - d; }
constexpr int last_of_block(int i, int lanes, int) { return i | (block_lanes(lanes) - 1); }
constexpr int last_block(int i, int lanes, int) { return i | (lanes - block_lanes(lanes)); }
constexpr int last_lane(int, int lanes, int) { return lanes - 1; }
constexpr int rotated_in_block(int i, int lanes, int d) {
  int block = block_lanes(lanes);
  return i / block * block + (i + d) % block;
}
constexpr int starting_in_block_at(int i, int lanes, int d) {
  int block = block_lanes(lanes);
  return i % block + d < block ? i + d : lanes + i + d - block;
}
constexpr int zipped_in_block(int i, int lanes, int upper) {
  int block = block_lanes(lanes);
  return i / block * block + i % block / 2 + upper * block / 2 + i % 2 * lanes;
}
constexpr int lower_of_pairs(int i, int lanes, int d) { return i & d ? lanes + i - d : i; }
constexpr int upper_of_pairs(int i, int lanes, int d) { return i & d ? lanes + i : i + d; }

// The last D lanes of before, then the first lanes of x.
template <int D, class R> SL_INLINE R shift_in(R before, R x) {
  constexpr int lanes = kCount<R>;
#if SL_AVX2
  constexpr int block = lanes / 2;
  if constexpr (D % block != 0) {
    auto middle = Ints<R>(permute<starting_at, block>(before, x));
    if constexpr (D < block) return R(permute<starting_in_block_at, block - D>(middle, Ints<R>(x)));
    else return R(permute<starting_in_block_at, lanes - D>(Ints<R>(before), middle));
  }
#endif
  return permute<starting_at, lanes - D>(before, x);
}

// The first D lanes of fill, then the first lanes of x.
template <int D, class R> SL_INLINE R shift_over(R fill, R x) {
#if SL_AVX2
  constexpr int block = kCount<R> / 2;
  if constexpr (D < block) {
    R middle = permute<second_from, block>(permute<rotated_in_block, D>(fill, fill), x);
    return R(permute<starting_in_block_at, block - D>(Ints<R>(middle), Ints<R>(x)));
  }
#elif SL_BYTES == 16
  return shift_in<D>(permute<rotated_in_block, D>(fill, fill), x);
#endif
  return permute<second_from, D>(fill, x);
}

template <int D, int K, class R> SL_INLINE R shifted_part(const R* x, const R* fill) {
  constexpr int whole = D / kCount<R>, rest = D % kCount<R>;
  if constexpr (K < whole) return fill[K];
  else if constexpr (rest == 0) return x[K - whole];
  else if constexpr (K == whole) return shift_over<rest>(fill[K], x[0]);
  else return shift_in<rest>(x[K - whole - 1], x[K - whole]);
}

template <class R> SL_INLINE R reversed(R x) { return permute<backwards>(x, x); }

template <int D, class R> SL_INLINE R sum_lanes(R x) {
  if constexpr (D == 0) return x;
  else return sum_lanes<D / 2>(x + permute<exchanged, D>(x, x));
}
template <int D, class R> SL_INLINE R max_lanes(R x) {
  if constexpr (D == 0) return x;
  else return max_lanes<D / 2>(maximum(x, permute<exchanged, D>(x, x)));
}

// Steps D = 1, 2, ... of the transposition of a square of registers.
template <int D, class R, int... I> SL_INLINE void transpose_from(R* rows, Seq<I...> lanes) {
  constexpr int count = sizeof...(I), block = block_lanes(count);
  if constexpr (D < count) {
    R old[] = {rows[I]...};
    if constexpr (D < block) {
      ((rows[I] = permute<zipped_in_block, I % 2>(
            old[I / block * block + I % block / 2],
            old[I / block * block + (I % block + block) / 2])),
       ...);
    } else {
      ((rows[I] = permute<(I & D ? upper_of_pairs : lower_of_pairs), D>(old[I & ~D], old[I | D])),
       ...);
    }
    transpose_from<2 * D>(rows, lanes);
  }
}

template <class V, int... I> SL_INLINE void transpose(V* rows, Seq<I...> lanes) {
  using R = typename V::Part;
  constexpr int count = sizeof...(I);
  R first[] = {rows[I].part[0]...};
  transpose_from<1>(first, lanes);
  ((rows[I].part[0] = first[I]), ...);
  if constexpr (V::kParts == 2) {
    R right[] = {rows[I].part[1]...}, below[] = {rows[count + I].part[0]...};
    R last[] = {rows[count + I].part[1]...};
    transpose_from<1>(right, lanes);
    transpose_from<1>(below, lanes);
    transpose_from<1>(last, lanes);
    ((rows[I].part[1] = below[I], rows[count + I].part[0] = right[I]), ...);
    ((rows[count + I].part[1] = last[I]), ...);
  }
}

template <class V, int... K> SL_INLINE V iota(Seq<K...>) {
  SL_BY_PART(V, ramp<typename V::Part>() + K * V::kPartLanes);
}

}  // namespace native

// 0, 1, ..., N - 1.
template <class T, int N> SL_INLINE Vec<T, N> iota() {
  return native::iota<Vec<T, N>>(Parts<T, N>{});
}

// True in lanes 0 to n - 1.
template <int N> SL_INLINE Vec<bool, N> first_lanes(i64 n) { return iota<i32, N>() < i32(n); }

// Lane i gets lane i - D of x. The first D lanes keep those of fill.
template <int D, class T, int N, int... K> SL_INLINE SL_VEC shift_up(SL_VEC x, Vec<T, N> fill) {
  SL_BY_PART(decltype(x), native::shifted_part<D, K>(x.part, fill.part));
}

// Lane i gets lane i ^ D.
template <int D, class T, int N, int... K> SL_INLINE SL_VEC swap_lanes(SL_VEC x) {
  constexpr int lanes = N / sizeof...(K);
  SL_BY_PART(decltype(x), native::permute<native::exchanged, D % lanes>(x.part[K ^ D / lanes],
                                                                        x.part[K ^ D / lanes]));
}

SL_VEC_TEMPLATE SL_INLINE SL_VEC reversed(SL_VEC x) {
  SL_BY_PART(decltype(x), native::reversed(x.part[sizeof...(K) - 1 - K]));
}

SL_VEC_TEMPLATE SL_INLINE SL_VEC broadcast_last(SL_VEC x) {
  using namespace native;
  Register<T> last = x.part[sizeof...(K) - 1];
#if SL_AVX2  // On AMD these two steps take half as long as one general permutation.
  last = permute<last_of_block>(last, last);
  last = permute<last_block>(last, last);
#else
  last = permute<last_lane>(last, last);
#endif
  SL_BY_PART(decltype(x), last);
}

SL_VEC_TEMPLATE SL_INLINE T reduce_add(SL_VEC x) {
  if constexpr (kSame<T, bool>) return any(x);
  else return native::sum_lanes<N / sizeof...(K) / 2>((x.part[K] + ...))[0];
}
SL_VEC_TEMPLATE SL_INLINE T reduce_max(SL_VEC x) {
  if constexpr (kSame<T, bool>) return any(x);
  Register<T> top = x.part[0];
  ((top = K == 0 ? top : native::maximum(top, x.part[K])), ...);
  return native::max_lanes<N / sizeof...(K) / 2>(top)[0];
}

template <class T> SL_INLINE void transpose(Vec<T, kLanes> (&rows)[kLanes]) {
  native::transpose(rows, Upto<Vec<T, kLanes>::kPartLanes>{});
}

}  // namespace sl
