// out = alpha * a * b + beta * bias, for a batch of matrices with any strides.
//
// A task is one block of `out`. Its sums stay in the thread's own memory, in the type that is
// computed in, until the last term is added. Terms are added in an order that depends on the sizes
// and strides alone, so results do not depend on the threads.
#pragma once

#include "pack.h"

namespace sl::matmul {

// As `runtime/matmul.py` packs it.
template <class S> struct Problem {
  i64 threads, batches, rows, columns, depth;
  Matrix<const S> a, b, bias;  // bias.data may be null
  Matrix<S> out;
  f64 alpha, beta;

  Problem transposed() const {
    return {threads,        batches,           columns,          rows,  depth, b.transposed(),
            a.transposed(), bias.transposed(), out.transposed(), alpha, beta};
  }
};

// Asks for a block's cache lines a few at a time, so that they arrive during other work.
class Fetcher {
 public:
  template <class S> Fetcher(Matrix<const S> block, i64 rows, i64 columns, i64 steps) {
    const bool by_row = block.column == 1;
    run_ = reinterpret_cast<const char*>(block.data);
    stride_ = (by_row ? block.row : block.column) * sizeof(S);
    runs_ = by_row ? rows : block.row == 1 ? columns : 0;
    bytes_ = (by_row ? columns : rows) * sizeof(S);
    runs_per_step_ = ceil_div(runs_, steps);
  }

  SL_INLINE void step() {
    for (i64 left = min(runs_per_step_, runs_); left > 0; --left, --runs_, run_ += stride_)
      for (i64 at = 0; at < bytes_; at += 64) __builtin_prefetch(run_ + at, 0, 2);
  }

 private:
  const char* run_;
  i64 stride_, runs_, bytes_, runs_per_step_;
};

// Finishes rows of a block, whose problem `p` starts at the block's corner.
template <class S, class T>
__attribute__((noinline)) void write_rows(const Problem<S>& p, i64 first, i64 count, const T* sums,
                                          i64 sums_row, bool streams) {
  constexpr int N = kPanel<T>;
  const T alpha = p.alpha, beta = p.beta;
  const i64 columns = p.columns, out_column = p.out.column, bias_column = p.bias.column;
  const i64 whole = out_column == 1 && bias_column == 1 ? columns / N * N : 0;
  for (i64 r = first; r < first + count; ++r, sums += sums_row) {
    S* const out = p.out.from(0, r, 0).data;
    const S* const bias = p.bias.data ? p.bias.from(0, r, 0).data : nullptr;
    i64 c = 0;
    for (; c < whole; c += N) {
      Panel<T> x = load_panel(sums + c) * alpha;
      if (bias) x = x + load<N>(bias + c, N) * beta;
      streams ? store_streaming(out + c, x, N) : store(out + c, x, N);
    }
    for (; c < columns; c += N) {
      const int n = min(N, columns - c);
      Panel<T> x = load_panel(sums + c) * alpha;
      if (bias) x = x + load_strided<N>(bias + c * bias_column, bias_column, n) * beta;
      store_strided(out + c * out_column, out_column, x, n);
    }
  }
}

// Packs both operands. A layer of `b` stays in the second cache while strips of `a` pass it.
template <class S> struct PackingWorker {
  using T = Wide<S>;
  static constexpr int N = kPanel<T>;
  static constexpr int kGroup = 4 * kTallStrip;  // rows of `a` that are packed at once
  static constexpr int kRows = 384 / kGroup * kGroup, kColumns = 1024 / sizeof(T), kLayer = 192;
  static constexpr int kLeftRow = padded<T>(kLayer), kSumsRow = padded<T>(kColumns);
  static constexpr int kRightPanel = (kLayer + 1) * N;  // the spare row spreads them over the cache

  alignas(64) T left[kGroup + kLanes + kTallStrip][kLeftRow];
  alignas(64) T right[kColumns / N][kRightPanel];
  alignas(64) T sums[kRows + kTallStrip][kSumsRow];

  // `next` is the block that this thread will probably take next.
  void run(const Problem<S>& p, const Problem<S>& next, bool streams) {
    const i64 layer = round_up(ceil_div(p.depth, ceil_div(p.depth, kLayer)), kLanes);
    const int panels = ceil_div(p.columns, N);
    for (i64 k = 0; k < p.depth; k += layer) {
      const int depth = min(layer, p.depth - k);
      const bool is_last = k + depth == p.depth;
      const Problem<S>& coming = is_last ? next : p;
      const i64 coming_k = is_last ? 0 : k + layer, coming_depth = min(layer, p.depth - coming_k);
      pack(right[0], N, kRightPanel, p.b.from(0, k, 0), depth, p.columns);
      Fetcher ahead(coming.b.from(0, coming_k, 0), coming_depth, coming.columns,
                          ceil_div(p.rows, kTallStrip) * panels);
      for (i64 group = 0; group < p.rows; group += kGroup) {
        const int rows = min(kGroup, p.rows - group);
        pack(left[0], kLeftRow, N, p.a.from(0, group, k), rows, depth);
        // The last strip may overhang, and what was left there could be slow to multiply.
        if (rows < kGroup) __builtin_memset(left[rows], 0, kTallStrip * sizeof *left);
        for (int r = 0, height; r < rows; r += height) {
          height = strip_height(rows - r);
          T* const strip = sums[layer < p.depth ? group + r : 0];
          for (int q = 0; q < panels; ++q) {
            ahead.step();
            if (k == 0) add<false>(height, left[r], right[q], strip + q * N, depth);
            else add<true>(height, left[r], right[q], strip + q * N, depth);
          }
          if (is_last) write_rows(p, group + r, min(height, rows - r), strip, kSumsRow, streams);
        }
      }
    }
  }

  template <bool kAdd>
  SL_INLINE static void add(int height, const T* a, const T* b, T* c, int depth) {
    multiply<PlainProduct<T>, kLeftRow, 1, N, kAdd>(height, a, b, c, kSumsRow, depth, {0, 0, 0, 1});
  }
};

// Reads `b` where it lies, which needs one of its strides to be 1. With a few rows, as in decoding,
// the wait for `b` is all that counts.
template <class S> struct DirectWorker {
  using T = Wide<S>;
  static constexpr int N = kPanel<T>;
  static constexpr int kRows = 4, kColumns = 2048, kLayer = 2048, kStreams = 4;

  alignas(64) T left[kRows + kLanes][padded<T>(kLayer)];
  alignas(64) T sums[kRows][padded<T>(kColumns)];

  void run(const Problem<S>& p, const Problem<S>&, bool) {
    for (i64 r = 0; r < p.rows; ++r)
      __builtin_memset(sums[r], 0, round_up(p.columns, N) * sizeof(T));
    for (i64 k = 0; k < p.depth; k += kLayer) {
      const i64 depth = min(kLayer, p.depth - k);
      pack(left[0], padded<T>(kLayer), N, p.a.from(0, 0, k), p.rows, depth);
      const Matrix<const S> b = p.b.from(0, k, 0);
      i64 at = 0;
      if (b.column == 1) {
        for (; at + kStreams <= depth; at += kStreams) add_rows<kStreams>(p, b, at);
        for (; at < depth; ++at) add_rows<1>(p, b, at);
      } else {
        for (; at + kStreams <= p.columns; at += kStreams) add_dots<kStreams>(p, b, at, depth);
        for (; at < p.columns; ++at) add_dots<1>(p, b, at, depth);
      }
    }
    write_rows(p, 0, p.rows, sums[0], padded<T>(kColumns), false);
  }

  // Adds multiples of rows k, k + 1, ... of `b` to the sums.
  template <int kCount> SL_INLINE void add_rows(const Problem<S>& p, Matrix<const S> b, i64 k) {
    const i64 rows = p.rows;
    in_vectors(p.columns, [&](i64 c, int n) __attribute__((always_inline)) {
      Vec<T, kLanes> parts[kCount];
      SL_UNROLL for (int l = 0; l < kCount; ++l) {
        const S* const at = b.data + (k + l) * b.row + c;
        prefetch<1>(at + kCount * b.row);
        parts[l] = load<kLanes>(at, n);
      }
      for (i64 r = 0; r < rows; ++r) {
        Vec<T, kLanes> sum = parts[0] * left[r][k];
        SL_UNROLL for (int l = 1; l < kCount; ++l)
          sum = fma(Vec<T, kLanes>(left[r][k + l]), parts[l], sum);
        store(sums[r] + c, load_whole<kLanes>(sums[r] + c) + sum, kLanes);
      }
    });
  }

  // Adds the dot products with columns c, c + 1, ... of `b` to the sums.
  template <int kCount>
  SL_INLINE void add_dots(const Problem<S>& p, Matrix<const S> b, i64 c, i64 depth) {
    for (i64 r = 0; r < p.rows; ++r) {
      Vec<T, kLanes> dots[kCount];
      SL_UNROLL for (int l = 0; l < kCount; ++l)
        dots[l] = T(0);
      in_vectors(depth, [&](i64 k, int n) __attribute__((always_inline)) {
        const Vec<T, kLanes> x = load_whole<kLanes>(left[r] + k);
        SL_UNROLL for (int l = 0; l < kCount; ++l) {
          const S* const at = b.data + (c + l) * b.column + k;
          prefetch<1>(at + kCount * b.column);
          dots[l] = fma(x, load<kLanes>(at, n), dots[l]);
        }
      });
      SL_UNROLL for (int l = 0; l < kCount; ++l)
        sums[r][c + l] += reduce_add(dots[l]);
    }
  }

  template <class Step> SL_INLINE static void in_vectors(i64 length, Step step) {
    i64 at = 0;
    for (; at + kLanes <= length; at += kLanes) step(at, kLanes);
    if (at < length) step(at, length - at);
  }
};

// Cuts `out` into blocks of nearly one size, in a number that the threads can share evenly.
template <class S> class Blocks {
 public:
  Blocks(const Problem<S>& whole, i64 most_rows, i64 most_columns, i64 threads) : whole_(whole) {
    i64 down = ceil_div(whole.rows, most_rows), across = ceil_div(whole.columns, most_columns);
    for (;; rows_ > columns_ ? ++down : ++across) {
      rows_ = min(round_up(ceil_div(whole.rows, down), kTallStrip), most_rows);
      columns_ = round_up(ceil_div(whole.columns, across), kPanel<Wide<S>>);
      down_ = ceil_div(whole.rows, rows_), across_ = ceil_div(whole.columns, columns_);
      const bool is_even = 16 * (round_up(count(), threads) - count()) <= count();
      if (is_even || max(rows_, columns_) <= kSmallest) break;
    }
  }

  i64 count() const { return whole_.batches * down_ * across_; }

  Problem<S> operator[](i64 number) const {
    const i64 b = number / (down_ * across_), i = number % down_ * rows_;
    const i64 j = number / down_ % across_ * columns_;
    Problem<S> block = whole_;
    block.rows = min(rows_, whole_.rows - i), block.columns = min(columns_, whole_.columns - j);
    block.a = whole_.a.from(b, i, 0), block.b = whole_.b.from(b, 0, j);
    block.out = whole_.out.from(b, i, j);
    if (whole_.bias.data) block.bias = whole_.bias.from(b, i, j);
    return block;
  }

 private:
  static constexpr i64 kSmallest = 48;  // at least a strip and a panel
  const Problem<S>& whole_;
  i64 rows_, columns_, down_, across_;
};

template <class Worker, class S> int run_blocks(const Problem<S>& p) {
  constexpr f64 kWorkPerThread = 1 << 17, kBeyondCacheBytes = 32 << 20;
  const bool streams = f64(p.batches) * p.rows * p.columns * sizeof(S) > kBeyondCacheBytes &&
                       p.out.row * sizeof(S) % 64 == 0;
  const f64 work = f64(p.batches) * (p.rows + kTallStrip) * p.columns * p.depth;
  const i64 threads = work < kWorkPerThread * p.threads ? max(work / kWorkPerThread, 1) : p.threads;
  const Blocks<S> blocks(p, Worker::kRows, Worker::kColumns, threads);
  const i64 count = blocks.count(), chunks = min(threads, count);
  return parallel(chunks, [&](i64 chunk) {
    const Scratch<Worker> worker(1);
    if (!worker.data) return kOutOfMemory;
    const i64 last = share(count, chunk + 1, chunks) - 1;
    for (i64 at = share(count, chunk, chunks); at <= last; ++at)
      worker.data->run(blocks[at], blocks[min(at + 1, last)], streams);
    finish_streaming();
    return 0;
  });
}

// No size may be zero.
template <class S> int run(const Problem<S>& given) {
  const bool is_narrow = given.columns < kPanel<Wide<S>> && given.rows > given.columns;
  const Problem<S> p = is_narrow ? given.transposed() : given;
  if (p.rows <= DirectWorker<S>::kRows && (p.b.column == 1 || p.b.row == 1))
    return run_blocks<DirectWorker<S>>(p);
  return run_blocks<PackingWorker<S>>(p);
}

}  // namespace sl::matmul
