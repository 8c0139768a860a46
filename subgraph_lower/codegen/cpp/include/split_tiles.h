// Products of float32 on AMX. Each factor is cut into three bfloat16 parts that add up to it, and
// six of the nine products of parts are taken. The others are below a float32's rounding.
#pragma once

#include "tiles.h"

namespace sl {
namespace tiles {

constexpr i64 kParts = 3, kTerms = 32, kTile = kSide * kTerms;  // of bfloat16
constexpr i64 kSteps = 4;  // The parts of so many tiles of terms, for 32 rows, fit the first cache.

// One row of results, from weights that are put together again. It is right for any values.
SL_OUTLINE void row_by_vectors(f32* to, i64 column_stride, const f32* left, const bf16* panels,
                               i64 columns, i64 depth) {
  for (i64 c = 0; c < columns; c += kSide, panels += kParts * kSide * padded<bf16>(depth)) {
    Vec<f32, kSide> sum = 0.0f;
    for (i64 k = 0; k < depth; ++k) {
      const bf16* const terms = panels + k / kTerms * kParts * kTile + k % kTerms / 2 * kTerms;
      const auto part = [=](i64 n) {
        return load_strided<kSide>(terms + n * kTile + k % 2, Distance<2>{}, kSide);
      };
      sum = sum + (part(0) + part(1) + part(2)) * left[k];
    }
    store_strided(to + c * column_stride, column_stride, sum, min(columns - c, kSide));
  }
}

#if SL_TILES && SL_AVX512
using Parts = bf16[kSteps][kParts][2 * kSide][kTerms];

SL_INLINE void split(Parts& parts, const f32* left, i64 stride, i64 rows, i64 terms) {
  using Words = u16 __attribute__((vector_size(64)));
  using Bits = u32 __attribute__((vector_size(64)));
  const Words upper = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
                       33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
  for (i64 row = 0; row < rows; ++row, left += stride)
    for (i64 k = 0; k < terms; k += kTerms) {
      auto rest = first_or(load<kTerms>(left + k, min(terms - k, kTerms)), min(terms - k, kTerms),
                           Vec<f32, kTerms>(0.0f));
      SL_UNROLL for (i64 n = 0; n < kParts; ++n) {
        Words words = Words(rest.part[0]);
        asm("vpermt2w %2, %1, %0" : "+v"(words) : "v"(upper), "v"(rest.part[1]));
        __builtin_memcpy(parts[k / kTerms][n][row], &words, kRowBytes);
        for (auto& half : rest.part) half -= Register<f32>(Bits(half) & 0xffff0000);
      }
    }
}

// Adds 32 terms. Each product of parts keeps one operand of the one before it.
template <bool kHasLower>
SL_INLINE void split_step(const bf16* left, const bf16* panel, i64 to_next, const bf16* ahead,
                          i64 lines) {
  using S = bf16;
  const auto fetch = [&]() __attribute__((always_inline)) {
    for (i64 line = 0; line < lines; ++line, ahead += kTerms) {
      prefetch<1>(ahead);
      prefetch<1>(ahead + to_next);
    }
  };
  const auto with_rows = [&](i64 n) __attribute__((always_inline)) {
    SL_TILE_LOAD("tileloadd", 4, left + 2 * n * kTile, kRowBytes);
    SL_TILE_ADD(0, 4, 6);
    SL_TILE_ADD(1, 4, 7);
    if constexpr (kHasLower) {
      SL_TILE_LOAD("tileloadd", 5, left + (2 * n + 1) * kTile, kRowBytes);
      SL_TILE_ADD(2, 5, 6);
      SL_TILE_ADD(3, 5, 7);
    }
    fetch();
  };
  const auto with_weights = [&](i64 n) __attribute__((always_inline)) {
    SL_TILE_LOAD("tileloaddt1", 6, panel + n * kTile, kRowBytes);
    SL_TILE_ADD(0, 4, 6);
    if constexpr (kHasLower) { SL_TILE_ADD(2, 5, 6); }
    SL_TILE_LOAD("tileloaddt1", 7, panel + to_next + n * kTile, kRowBytes);
    SL_TILE_ADD(1, 4, 7);
    if constexpr (kHasLower) { SL_TILE_ADD(3, 5, 7); }
    fetch();
  };
  SL_TILE_LOAD("tileloaddt1", 6, panel, kRowBytes);
  SL_TILE_LOAD("tileloaddt1", 7, panel + to_next, kRowBytes);
  with_rows(2), with_rows(1), with_rows(0), with_weights(2), with_weights(1), with_rows(1);
}

SL_INLINE void load_sums(const f32* from, i64 stride, bool has_lower) {
  SL_TILE_LOAD("tileloadd", 0, from, stride * 4);
  SL_TILE_LOAD("tileloadd", 1, from + kSide, stride * 4);
  if (!has_lower) return;
  SL_TILE_LOAD("tileloadd", 2, from + kSide * stride, stride * 4);
  SL_TILE_LOAD("tileloadd", 3, from + kSide * stride + kSide, stride * 4);
}

// All rows go past 128 terms of the weights, and meanwhile the next of each are fetched.
SL_INLINE void by_parts(f32* to, i64 row_stride, const f32* left, i64 stride, const bf16* panels,
                        i64 rows, i64 columns, i64 depth) {
  constexpr i64 kBlock = 2 * kSide, kStep = kParts * kTile, kProducts = 6;
  const i64 panel = kParts * kSide * padded<bf16>(depth), blocks = (rows + kBlock - 1) / kBlock;
  const i64 lines = (kStep / kTerms / kProducts + blocks - 1) / blocks;
  const i64 rows_per_pair = min((kBlock * kBlock + columns - 1) / max(columns, 1), kBlock / 4);
  alignas(64) Parts parts;
  alignas(64) Block<bf16> last;  // for columns that do not fill a pair of panels
  for (i64 first = 0, configured = 0; first < depth; first += kSteps * kTerms) {
    const i64 terms = min(depth - first, kSteps * kTerms), start = first / kTerms * kStep;
    const i64 next = first + terms < depth ? kSteps * kStep : columns / kSide * panel - start;
    for (i64 row = 0; row < rows; row += kBlock) {
      const i64 height = min(rows - row, kBlock), share = row / kBlock * lines * kProducts * kTerms;
      const bool has_lower = height > kSide;
      if (height != configured) configure(configured = height);
      split(parts, left + row * stride + first, stride, height, terms);
      const f32* coming = row + kBlock < rows ? left + (row + kBlock) * stride : left + terms;
      for (i64 column = 0; column < columns; column += kBlock) {
        for (i64 r = 0; r < rows_per_pair; ++r, coming += stride)
          prefetch<kSteps * kTerms>(coming + first);
        const i64 width = min(columns - column, kBlock);
        f32* const place = to + row * row_stride + column;
        f32* const sums = width < kBlock ? last[0] : place;
        const i64 pitch = width < kBlock ? kBlock : row_stride;
        for (i64 r = 0; r < height && first && width < kBlock; ++r)
          store(last[r], load<kBlock>(place + r * row_stride, width), kBlock);
        if (first) load_sums(sums, pitch, has_lower);
        else clear_sums();
        const bf16* weights = panels + column / kSide * panel + start;
        for (i64 k = 0; k * kTerms < terms; ++k, weights += kStep) {
          const bf16 *const own = parts[k][0][0], *const ahead = weights + next + share;
          if (has_lower) split_step<true>(own, weights, panel, ahead, lines);
          else split_step<false>(own, weights, panel, ahead, lines);
        }
        store_sums(sums, pitch, has_lower);
        if (width < kBlock) copy_out<bf16>(place, row_stride, 1, last, height, width);
      }
    }
  }
  asm volatile("tilerelease");
}

SL_INLINE bool has_nan(const f32* row, i64 columns) {
  Vec<bool, kSide> found = false;
  for (i64 c = 0; c < columns; c += kSide) {
    const i64 n = min(columns - c, kSide);
    const auto x = first_or(load<kSide>(row + c, n), n, Vec<f32, kSide>(0.0f));
    found = found | (x != x);
  }
  return any(found);
}
#endif

}  // namespace tiles

// The same for float32 and any number of rows.
SL_OUTLINE void multiply_tiles(f32* to, i64 row_stride, i64 column_stride, const f32* left,
                               i64 stride, const bf16* panels, i64 rows, i64 columns, i64 depth) {
  using namespace tiles;
  if (rows <= 0) return;
#if SL_TILES && SL_AVX512
  if (column_stride == 1 && are_granted()) {
    by_parts(to, row_stride, left, stride, panels, rows, columns, depth);
    // An infinity's lesser parts are NaN, and so is its product with a part that is zero.
    for (i64 row = 0; row < rows; ++row)
      if (SL_UNLIKELY(has_nan(to + row * row_stride, columns)))
        row_by_vectors(to + row * row_stride, 1, left + row * stride, panels, columns, depth);
    return;
  }
#endif
  for (i64 row = 0; row < rows; ++row)
    row_by_vectors(to + row * row_stride, column_stride, left + row * stride, panels, columns, depth);
}

}  // namespace sl
