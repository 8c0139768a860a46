// Packs attention's keys, values and queries for the register tile.
#pragma once

#include "attention_sparsity.h"
#include "pack.h"

namespace sl::attention {

// The rows of one head of a tensor, from row `i` on.
template <class S> Matrix<S> rows_from(const Tensor<S>& tensor, i64 b, i64 h, i64 i) {
  return {tensor.at(b, h, i), 0, tensor.row, tensor.column};
}

// Widens one row of kWidth numbers, and fills its last panel up with zeros.
template <int kWidth, class T, class S>
void pack_row(T* to, const Tensor<const S>& from, const Tile& tile, int r) {
  const Matrix<const S> row{from.at(tile.batch, tile.head[r], tile.query[r]), 0, 0, from.column};
  pack(to, 0, kPanel<T>, row, 1, kWidth);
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

// The keys or values of a chunk with a panel of keys in each row: the right operand of a product
// that sums over the head dimension.
template <class T, int kWidth, int kPanels> struct Columns {
  static constexpr int N = kPanel<T>;
  static constexpr int kDepth = round_up(kWidth, N);

  alignas(64) T panel[kPanels][kDepth * N];

  template <class S>
  void pack(const Chunk<T, kPanels>& chunk, const Tensor<const S>& from, const Tile& tile) {
    for (Panels left = chunk.listed; left; left = without_first(left)) {
      const int p = first_of(left);
      const auto rows = rows_from(from, tile.key_batch, tile.key_head, chunk.key(p));
      sl::pack(panel[p], N, 0, rows.transposed(), kWidth, chunk.lanes(p));
      __builtin_memset(panel[p] + kWidth * N, 0, (kDepth - kWidth) * N * sizeof(T));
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
      const auto rows = rows_from(from, tile.key_batch, tile.key_head, chunk.key(p));
      sl::pack(slice[0] + p * N * N, N, kSlice, rows, n, kWidth);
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

// Asks for the rows of the next head while this one is worked on. A short head is over before the
// processor has noticed a pattern in it.
class NextHead {
 public:
  // Whether each task is one whole head, small enough for two to be in the cache.
  template <class S> static bool pays(const Problem<S>& p, const Tiling& tiling, i64 width) {
    return tiling.per_key_head() == 1 && p.heads == p.key_heads && p.batches == p.key_batches &&
           (p.queries + p.keys) * width * sizeof(S) <= (128 << 10) && p.keys <= 8 * p.queries;
  }

  void clear() { count_ = 0; }

  // The rows are spread over one `step` for each query.
  template <class S, class P>
  void add(const P& p, const Tensor<S>& from, i64 head, i64 rows, i64 width) {
    if (!from.data || from.column != 1 || head >= p.batches * p.heads) return;
    const auto* first = reinterpret_cast<const char*>(from.at(head / p.heads, head % p.heads, 0));
    const i64 size = sizeof(S);
    streams_[count_++] = {first, from.row * size, width * size, rows, ceil_div(rows, p.queries)};
  }

  SL_INLINE void step() {
    for (Stream* s = streams_; s != streams_ + count_; ++s)
      for (i64 n = min(s->per_step, s->rows); n > 0; --n, --s->rows, s->next += s->stride)
        for (i64 at = 0; at < s->bytes; at += 64) __builtin_prefetch(s->next + at, 0, 2);
  }

 private:
  struct Stream {
    const char* next;
    i64 stride, bytes, rows, per_step;
  } streams_[8];
  int count_;
};

// As many panels as keep a chunk's packed operands, `width` numbers for each key, within `bytes`.
template <class T> constexpr int panels_in(int bytes, int width, int most_keys) {
  return max(2, min(32, min(most_keys, bytes / (width * sizeof(T))) / kPanel<T>));
}

// Packs the rows of a tile, and zeroes those that the last strip has beyond them.
template <int kWidth, int kRow, class T, class S>
void pack_tile(T (*to)[kRow], const Tensor<const S>& from, const Tile& tile, T scale) {
  for (int r = 0; r < tile.rows; ++r) {
    pack_row<kWidth>(to[r], from, tile, r);
    for (int at = 0; scale != 1 && at < kWidth; at += kPanel<T>)
      store_panel(to[r] + at, load_panel(to[r] + at) * scale);
  }
  __builtin_memset(to[tile.rows], 0, kTallStrip * sizeof *to);
}

}  // namespace sl::attention
