// Packs attention's keys, values and queries for the register tile.
#pragma once

#include "attention_sparsity.h"

namespace sl::attention {

// Widens and scales `rows` rows of kWidth numbers. Panel q of row r goes to
// `to + r * to_row + q * to_panel`, with zeros past the width.
template <int kWidth, class T, class S>
__attribute__((noinline)) void pack_rows(T* to, i64 to_row, i64 to_panel, const S* from,
                                         i64 from_row, i64 from_column, int rows, T scale) {
  constexpr int N = kPanel<T>;
  for (int r = 0; r < rows; ++r, to += to_row, from += from_row) {
    int q = 0;
    if (from_column == 1)
#pragma GCC unroll 4
      for (; q < kWidth / N; ++q) store_panel(to + q * to_panel, load<N>(from + q * N, N) * scale);
    for (; q * N < kWidth; ++q) {
      const int n = min(N, kWidth - q * N);
      store_panel(to + q * to_panel,
                  load_strided<N>(from + q * N * from_column, from_column, n) * scale);
    }
  }
}

// Scales a row of kWidth numbers, and rounds it into a tensor.
template <int kWidth, class T, class S>
__attribute__((noinline)) void unpack_row(S* to, i64 to_column, const T* from, T scale) {
  constexpr int N = kPanel<T>;
  int at = 0;
  if (to_column == 1)
    for (; at + N <= kWidth; at += N) store(to + at, load_panel(from + at) * scale, N);
  for (; at < kWidth; at += N)
    store_strided(to + at * to_column, to_column, load_panel(from + at) * scale,
                  min(N, kWidth - at));
}

// Transposes `rows` by `columns` numbers. Both are multiples of kLanes.
template <class T>
__attribute__((noinline)) void transpose_rows(T* to, i64 to_row, const T* from, i64 from_row,
                                              int rows, int columns) {
  for (int r = 0; r < rows; r += kLanes)
    for (int c = 0; c < columns; c += kLanes) {
      Vec<T, kLanes> block[kLanes];
#pragma GCC unroll 16
      for (int l = 0; l < kLanes; ++l)
        block[l] = load<kLanes>(from + (r + l) * from_row + c, kLanes);
      transpose(block);
#pragma GCC unroll 16
      for (int l = 0; l < kLanes; ++l) store(to + (c + l) * to_row + r, block[l], kLanes);
    }
}

// The keys or values of a chunk with a panel of keys in each row: the right operand of a product
// that sums over the head dimension.
template <class T, int kWidth, int kPanels> struct Columns {
  static constexpr int N = kPanel<T>;
  static constexpr int kDepth = round_up(kWidth, N);

  alignas(64) T panel[kPanels][kDepth * N];
  alignas(64) T staged[N * kDepth];

  template <class S>
  void pack(const Chunk<T, kPanels>& chunk, const Tensor<const S>& from, const Tile& tile) {
    for (Panels left = chunk.listed; left; left = without_first(left)) {
      const int p = first_of(left), n = chunk.lanes(p);
      const S* rows = from.at(tile.key_batch, tile.key_head, chunk.key(p));
      if (kSame<S, T> && kWidth == kDepth && from.column == 1 && n == N) {
        transpose_rows(panel[p], N, (const T*)rows, from.row, N, kDepth);
        continue;
      }
      pack_rows<kWidth>(staged, kDepth, N, rows, from.row, from.column, n, T(1));
      if (n < N) __builtin_memset(staged + n * kDepth, 0, (N - n) * kDepth * sizeof(T));
      transpose_rows(panel[p], N, staged, kDepth, N, kDepth);
    }
  }

  // scores[r][keys] = rows[r][:] * columns[:][keys], for the keys of the `live` panels.
  template <class Product, int kRow>
  SL_INLINE void score(int height, const T* rows, Panels live, T* scores, i64 scores_row) const {
    while (live) {
      const int p = first_of(live);
      multiply<Product, kRow, 1, N, false>(height, rows, panel[p], scores + p * N, scores_row,
                                           Product::kPerElement == 1 ? kWidth : kDepth,
                                           {0, kDepth * N, N, take_run(live)});
    }
  }
};

// The same with a panel of the head dimension in each row: the right operand of a product that
// sums over keys.
template <class T, int kWidth, int kPanels> struct Rows {
  static constexpr int N = kPanel<T>;
  static constexpr int kSlices = ceil_div(kWidth, N);
  static constexpr int kSlice =
      (kPanels * N + 1) * N;  // the spare row spreads slices over the cache

  alignas(64) T slice[kSlices][kSlice];
  int keys;

  template <class S>
  void pack(const Chunk<T, kPanels>& chunk, const Tensor<const S>& from, const Tile& tile) {
    keys = chunk.end - chunk.start;
    for (Panels left = chunk.listed; left; left = without_first(left)) {
      const int p = first_of(left), n = chunk.lanes(p);
      pack_rows<kWidth>(slice[0] + p * N * N, N, kSlice,
                        from.at(tile.key_batch, tile.key_head, chunk.key(p)), from.row, from.column,
                        n, T(1));
      for (int s = 0; n < N && s < kSlices; ++s)
        __builtin_memset(slice[s] + (p * N + n) * N, 0, (N - n) * N * sizeof(T));
    }
  }

  // sums[r][:] += weights[r][keys] * rows[keys][:], over the keys of the `live` panels.
  template <class Product, int kWeightRow>
  SL_INLINE void add_weighted(int height, const T* weights, Panels live, T* sums,
                              i64 sums_row) const {
    while (live) {
      const int first = first_of(live) * N / Product::kPerElement, run = take_run(live) * N;
      const int depth = Product::kPerElement == 1 ? min(run, keys - first) : run;
      multiply<Product, kWeightRow, 1, N, true>(height, weights + first, slice[0] + first * N, sums,
                                                sums_row, depth, {0, kSlice, N, kSlices});
    }
  }
};

// Asks for the keys or values of the next chunk in order, spread evenly over `steps` calls of
// `step`, so that they arrive while this chunk is multiplied. kLocality is 3 for the first cache.
template <class S, int kWidth, int kLocality = 2> class Lookahead {
 public:
  template <class Keys>
  void start(const Tensor<const S>& from, const Tile& tile, const Keys& chunk, int steps) {
    next_ = from.at(tile.key_batch, tile.key_head, chunk.next_start), stride_ = from.row;
    rows_ = chunk.next_length, steps_ = steps, credit_ = 0;
  }

  SL_INLINE void step() {
    for (credit_ += rows_; credit_ >= steps_; credit_ -= steps_, next_ += stride_) {
      SL_UNROLL for (int at = 0; at < kWidth; at += 64 / sizeof(S))
        __builtin_prefetch(next_ + at, 0, kLocality);
    }
  }

 private:
  const S* next_;
  i64 stride_;
  int rows_, steps_, credit_;
};

// As many panels as keep a chunk's packed operands, `width` numbers for each key, within `bytes`.
template <class T> constexpr int panels_in(int bytes, int width, int most_keys) {
  return max(2, min(32, min(most_keys, bytes / (width * sizeof(T))) / kPanel<T>));
}

// Packs the rows of a tile, and zeroes those that the last strip has beyond them.
template <int kWidth, int kRow, class T, class S>
void pack_tile(T (*to)[kRow], const Tensor<const S>& from, const Tile& tile, T scale) {
  for (int r = 0; r < tile.rows; ++r)
    pack_rows<kWidth>(to[r], 0, kPanel<T>, from.at(tile.batch, tile.head[r], tile.query[r]), 0,
                      from.column, 1, scale);
  __builtin_memset(to[tile.rows], 0, kTallStrip * sizeof *to);
}

}  // namespace sl::attention
