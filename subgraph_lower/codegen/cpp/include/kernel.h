// What generated loop nests need beside vectors: threads, prefetching and index arithmetic.
#pragma once

#include "alarm.h"
#include "chunks.h"
#include "memory.h"
#include "scratch.h"

using sl::bf16, sl::f16, sl::f32, sl::f64, sl::i16, sl::i32, sl::i64, sl::i8, sl::u8, sl::Vec;

namespace sl {

// These match ir.Fault.
constexpr int kBadIndex = 1, kZeroDivision = 2, kOutOfMemory = 4, kBadProbability = 8;
constexpr int kBadDistribution = 64;
constexpr int kSingular = 256, kNotPositiveDefinite = 512;

constexpr i64 min(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 max(i64 a, i64 b) { return a > b ? a : b; }
template <class T> SL_INLINE T floormod(T a, T b) { return a - floordiv(a, b) * b; }

// True in the lanes where first + stride * lane >= 0.
template <int N> SL_INLINE Vec<bool, N> nonnegative(i64 first, i32 stride) {
  constexpr i64 far = 1 << 30;
  return iota<i32, N>() * stride >= i32(min(max(-first, -far), far));
}

// The first n lanes of x, and fill in the others.
template <class T, int N> SL_INLINE Vec<T, N> first_or(Vec<T, N> x, i64 n, Vec<T, N> fill) {
  return SL_LIKELY(n == N) ? x : where(first_lanes<N>(n), x, fill);
}

// Stops GCC from loading `x` again for each product that uses it.
template <class T, int N, int... K> SL_INLINE Vec<T, N> held_in_registers(Vec<T, N, Seq<K...>> x) {
#if SL_AVX
  const auto hold = [](Register<T> part) __attribute__((always_inline)) {
    asm("" : "+" SL_REG(part));
    return part;
  };
  ((x.part[K] = hold(x.part[K])), ...);
#endif
  return x;
}

// A store that goes past the cache, and so does not first read the line that it replaces.
template <int N, class S, class T, int... K>
SL_INLINE void store_streaming(S* p, Vec<T, N, Seq<K...>> x, i64 n) {
#if SL_AVX && !defined(__SANITIZE_ADDRESS__)
  if constexpr (kSame<S, T> && sizeof(S) >= 4) {
    if (SL_LIKELY(n == N && reinterpret_cast<u64>(p) % SL_BYTES == 0)) {
      auto* parts = reinterpret_cast<Register<T>*>(p);
      SL_UNROLL for (u64 k = 0; k < sizeof...(K); ++k)
        asm("vmovntps %1, %0" : "=m"(parts[k]) : SL_REG(x.part[k]));
      return;
    }
  }
#endif
  store(p, x, n);
}
SL_INLINE void finish_streaming() {
#if SL_AVX
  asm volatile("sfence" ::: "memory");
#endif
}

// Asks for the cache lines of N elements. Any address is safe.
template <int N, int kLocality = 2, class S> SL_INLINE void prefetch(const S* p) {
  SL_UNROLL for (u64 byte = 0; byte < N * sizeof(S); byte += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(p) + byte, 0, kLocality);
}

// AMD's processors stream faster into the first cache than into the second.
template <int N, class S> SL_INLINE void prefetch_weights(const S* p) {
#ifdef __SSE4A__
  prefetch<N, 3>(p);
#else
  prefetch<N>(p);
#endif
}

struct Unchanged {
  template <class V> V operator()(V x) const { return x; }
};

// to[c * to_stride + r] = map(from[r * from_stride + c]), by squares transposed in registers.
template <class S, class Map = Unchanged>
SL_OUTLINE void copy_transposed(S* to, i64 to_stride, const S* from, i64 from_stride, i64 rows,
                                i64 columns, Map map = {}) {
  if (min(rows, columns) < kLanes) {
    for (i64 r = 0; r < rows; ++r)
      for (i64 c = 0; c < columns; ++c) {
        const S* const source = from + r * from_stride + c;
        if constexpr (kSame<Map, Unchanged>) to[c * to_stride + r] = *source;
        else store(to + c * to_stride + r, map(load<kLanes>(source, 1)), 1);
      }
    return;
  }
  for (i64 row = 0; row < rows; row += kLanes) {
    for (i64 column = 0; column < columns; column += kLanes) {
      // The last square overlaps the one before it.
      const i64 r = min(row, rows - kLanes), c = min(column, columns - kLanes);
      Vec<Wide<S>, kLanes> square[kLanes];
      SL_UNROLL for (int k = 0; k < kLanes; ++k) {
        prefetch<1>(from + (r + kLanes + k) * from_stride + c);
        square[k] = load<kLanes>(from + (r + k) * from_stride + c, kLanes);
      }
      transpose(square);
      SL_UNROLL for (int k = 0; k < kLanes; ++k)
        store(to + (c + k) * to_stride + r, map(square[k]), kLanes);
    }
  }
}

// Calls step with the distances 1, 2, 4, ... below N, each as a type whose `value` it is.
template <int N, int D = 1, class Step> SL_INLINE void doubling(Step step) {
  if constexpr (D < N) {
    step(Distance<D>{});
    doubling<N, 2 * D>(step);
  }
}
#define SL_STEP(distance) [&](auto distance) __attribute__((always_inline))

}  // namespace sl

#ifndef SL_LIBRARY
// Runs kernels in turn, until one fails. It is given their count, each one's address and number of
// arguments, the number of threads, and then all the arguments.
extern "C" int run_kernels(const i64* plan) {
  const i64 count = *plan++, threads = plan[2 * count], *given = plan + 2 * count + 1;
  for (i64 number = 0; number < count; ++number, given += plan[1], plan += 2) {
    i64 args[1 + plan[1]];
    args[0] = threads;
    __builtin_memcpy(args + 1, given, plan[1] * sizeof(i64));
    const auto kernel = reinterpret_cast<int (*)(const i64*)>(plan[0]);
    if (int faults = kernel(args)) return number << 16 | faults;
  }
  return 0;
}
#endif
