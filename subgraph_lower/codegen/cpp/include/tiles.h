// Products of bfloat16 or int8 on Intel's matrix unit, AMX. schedule/cpu/tiles.py packs for it.
#pragma once

#include "kernel.h"

namespace sl {
namespace tiles {

constexpr i64 kSide = 16, kRowBytes = 64;

template <class S> struct Sum { using Type = f32; };
template <> struct Sum<i8> { using Type = i32; };

// The sums of up to 32 rows with one pair of panels.
template <class S> using Block = typename Sum<S>::Type[2 * kSide][2 * kSide];

template <class S> constexpr i64 padded(i64 depth) {
  constexpr i64 unit = kRowBytes / sizeof(S);
  return (depth + unit - 1) / unit * unit;
}

// What the tiles compute. It runs where the compiler or the system withholds them.
template <class S>
SL_OUTLINE void by_vectors(Block<S>& sums, const S* left, i64 stride, const S* panels, i64 rows,
                           i64 depth) {
  using Total = typename Sum<S>::Type;
  constexpr i64 group = 4 / sizeof(S);
  for (i64 row = 0; row < rows; ++row)
    for (i64 half = 0; half < 2; ++half) {
      const S* const panel = panels + half * kSide * padded<S>(depth);
      Vec<Total, kSide> sum = Total(0);
      for (i64 k = 0; k < depth; ++k) {
        const S* const terms = panel + k / group * group * kSide + k % group;
        sum = sum + load_strided<kSide>(terms, group, kSide) * Total(load(left + row * stride + k));
      }
      store(&sums[row][half * kSide], sum, kSide);
    }
}

#if defined(__linux__) && (defined(__AMX_TILE__) || defined(__AMXTILE__))
#define SL_TILES 1

// Linux kills a process that uses tiles without asking, and may refuse.
SL_INLINE bool are_granted() {
  static int known;  // 1 or -1, once asked
  if (!__atomic_load_n(&known, __ATOMIC_RELAXED)) {
    constexpr i64 kArchPrctl = 158, kRequestPermission = 0x1023, kTileData = 18;
    i64 failed = kArchPrctl;
    asm volatile("syscall" : "+a"(failed) : "D"(kRequestPermission), "S"(kTileData) : "rcx", "r11");
    __atomic_store_n(&known, failed ? -1 : 1, __ATOMIC_RELAXED);
  }
  return __atomic_load_n(&known, __ATOMIC_RELAXED) > 0;
}

// Tiles 0 to 3 are the sums, 4 and 5 the upper and lower rows, and 6 and 7 the two panels.
SL_INLINE void configure(i64 rows) {
  const u8 upper = min(rows, kSide), lower = max(rows - kSide, 1);
  const struct alignas(64) {
    u8 palette[16];
    u16 bytes[16];
    u8 rows[16];
  } shapes = {{1},
              {64, 64, 64, 64, 64, 64, 64, 64},
              {upper, upper, lower, lower, upper, lower, kSide, kSide}};
  asm volatile("ldtilecfg %0" ::"m"(shapes));
}

#define SL_TILE_LOAD(op, tile, from, stride) \
  asm volatile(op " (%0,%1), %%tmm" #tile ::"r"(from), "r"(i64(stride)) : "memory")
#define SL_TILE_STORE(tile, to, stride) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1)" ::"r"(to), "r"(i64(stride)) : "memory")
#define SL_TILE_ADD(sum, a, b)                                                                    \
  if constexpr (kSame<S, i8>) asm volatile("tdpbssd %tmm" #b ", %tmm" #a ", %tmm" #sum);          \
  else asm volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #sum)

// Adds 64 bytes of terms. Rows are used again and weights are not, so those bypass the first cache.
template <class S>
SL_INLINE void step(const S* left, i64 stride, const S* panel, i64 to_next, bool has_lower) {
  SL_TILE_LOAD("tileloadd", 4, left, stride * sizeof(S));
  SL_TILE_LOAD("tileloaddt1", 6, panel, kRowBytes);
  SL_TILE_ADD(0, 4, 6);
  SL_TILE_LOAD("tileloaddt1", 7, panel + to_next, kRowBytes);
  SL_TILE_ADD(1, 4, 7);
  if (!has_lower) return;
  SL_TILE_LOAD("tileloadd", 5, left + kSide * stride, stride * sizeof(S));
  SL_TILE_ADD(2, 5, 6);
  SL_TILE_ADD(3, 5, 7);
}

SL_INLINE void clear_sums() {
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
}

template <class Total> SL_INLINE void store_sums(Total* to, i64 stride, bool has_lower) {
  SL_TILE_STORE(0, to, stride * 4);
  SL_TILE_STORE(1, to + kSide, stride * 4);
  if (!has_lower) return;
  SL_TILE_STORE(2, to + kSide * stride, stride * 4);
  SL_TILE_STORE(3, to + kSide * stride + kSide, stride * 4);
}
#endif

template <class S, class T>
SL_INLINE void copy_out(T* to, i64 row_stride, i64 column_stride, Block<S>& sums, i64 rows,
                        i64 columns) {
  for (i64 row = 0; row < rows; ++row, to += row_stride) {
    if (column_stride == 1) store(to, load<2 * kSide>(sums[row], 2 * kSide), columns);
    else for (i64 c = 0; c < columns; ++c) store(to + c * column_stride, sums[row][c]);
  }
}

}  // namespace tiles

// to[r, c] = the sum of left[r, k] * weights[k, c], for at most 32 rows. `panels` has the weights.
// Meanwhile it fetches `ahead` into the cache: so many elements for each row.
template <class S, class T>
SL_OUTLINE void multiply_tiles(T* to, i64 row_stride, i64 column_stride, const S* left, i64 stride,
                               const S* panels, i64 rows, i64 columns, i64 depth,
                               const S* ahead = nullptr, i64 ahead_per_row = 0) {
  using namespace tiles;
  if (rows <= 0) return;
  const i64 panel = kSide * padded<S>(depth);
  alignas(64) Block<S> sums;
#if SL_TILES
  if (are_granted()) {
    constexpr i64 unit = kRowBytes / sizeof(S);
    const i64 whole = depth / unit * unit;
    alignas(64) S last[2 * kSide][unit];  // What follows a row may be NaN, or not be mapped.
    for (i64 row = 0; row < rows && whole < depth; ++row)
      for (i64 k = 0; k < unit; ++k)
        last[row][k] = whole + k < depth ? left[row * stride + whole + k] : S{};
    const i64 per_line = max(whole * columns / (2 * kSide), 1);  // fetched by one in each step
    const i64 lines = (rows * ahead_per_row + per_line - 1) / per_line;
    configure(rows);
    const bool has_lower = rows > kSide;
    for (; columns > 0; columns -= 2 * kSide, panels += 2 * panel, to += 2 * kSide * column_stride) {
      clear_sums();
      for (i64 k = 0; k < whole; k += unit) {
        step(left + k, stride, panels + k * kSide, panel, has_lower);
        for (i64 line = 0; line < lines; ++line, ahead += unit) prefetch<1>(ahead);
      }
      if (whole < depth) step(last[0], unit, panels + whole * kSide, panel, has_lower);
      if (kSame<T, typename Sum<S>::Type> && column_stride == 1 && columns >= 2 * kSide) {
        store_sums(to, row_stride, has_lower);
        continue;
      }
      store_sums(sums[0], 2 * kSide, has_lower);
      copy_out<S>(to, row_stride, column_stride, sums, rows, min(columns, 2 * kSide));
    }
    asm volatile("tilerelease");
    return;
  }
#endif
  for (; columns > 0; columns -= 2 * kSide, panels += 2 * panel, to += 2 * kSide * column_stride) {
    by_vectors(sums, left, stride, panels, rows, depth);
    copy_out<S>(to, row_stride, column_stride, sums, rows, min(columns, 2 * kSide));
  }
}

}  // namespace sl
