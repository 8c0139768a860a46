// The backward pass. It recomputes the scores and finds all three gradients in one sweep.
//
// A tile owns the gradient of its queries. The tiles of one head of keys are dealt out to one or
// more shares, each with sums of its own for the keys and values, and shares are added in order.
// No two threads add to the same place, so results do not depend on timing.
#pragma once

#include "attention_forward.h"

namespace sl::attention {

template <class S, class L> struct BackwardTensors {
  Tensor<const S> out, out_gradient;
  Tensor<const f32> logsumexp;  // to base 2
  Tensor<const L> logsumexp_gradient;
  Tensor<S> query_gradient, key_gradient, value_gradient;
};

// The gradients of captured tensors are summed in float64, end to end in one array. Each of a fixed
// number of teams has a copy, and takes a fixed set of shares.
struct CapturedSums {
  f64* data;
  i64 size, copies, threads;

  // Writes the sums from `first` on into a gradient of `count` contiguous elements.
  template <class S> void write(S* to, i64 first, i64 count) const {
#pragma omp parallel for num_threads(threads) if (count * copies > 1 << 16)
    for (i64 at = 0; at < count; at += kLanes) {
      const int n = min(kLanes, count - at);
      Vec<f64, kLanes> sum = 0.0;
      for (i64 copy = 0; copy < copies; ++copy)
        sum = sum + load<kLanes>(data + copy * size + first + at, n);
      store(to + at, cast<Wide<S>>(sum), n);
    }
  }
};

// Adds the lanes that are `wanted` to one place.
template <class T, int N>
SL_INLINE void accumulate(f64* sums, i64 offset, const Vec<T, N>& value,
                          const Vec<bool, N>& wanted) {
  if (any(wanted)) sums[offset] += reduce_add(where(wanted, value, Vec<T, N>(T(0))));
}

// Adds each lane that is `wanted` to a place of its own. Lanes may share places.
template <class I, class T, int N>
SL_INLINE void accumulate(f64* sums, const Vec<I, N>& offsets, const Vec<T, N>& value,
                          const Vec<bool, N>& wanted) {
  I at[N];
  T addend[N];
  store(at, where(wanted, offsets, Vec<I, N>(I(-1))), N);
  store(addend, value, N);
  // Adding to one place lane after lane would wait for each store.
  if (at[0] >= 0 && all(offsets == Vec<I, N>(at[0]))) return accumulate(sums, at[0], value, wanted);
  for (int l = 0; l < N; ++l)
    if (at[l] >= 0) sums[at[l]] += addend[l];
}

// One thread's memory for the backward pass.
template <class S, int kKeyDim, int kValueDim> struct BackwardWorker {
  using T = Wide<S>;
  using Product = PlainProduct<T>;
  static constexpr int N = kPanel<T>;
  static constexpr int kTileRows = 128, kRows = kTileRows + kTallStrip;
  static constexpr int kPanels = panels_in<T>(96 << 10, 2 * kKeyDim + kValueDim, 128);
  static constexpr int kScoreRow = padded<T>(kPanels * N);
  // The products that sum over queries take strips of the head dimension, which may overhang it.
  static constexpr int kKeySpan = round_up(kKeyDim + 3, kLanes),
                       kValueSpan = round_up(kValueDim + 3, kLanes);
  static constexpr int kQueryRow = padded<T>(kKeyDim + 3), kOutRow = padded<T>(kValueDim + 3);

  // The gradients of one panel of keys and of their values, transposed.
  struct PanelSums {
    alignas(64) T key[kKeySpan][N], value[kValueSpan][N];

    void add(const PanelSums& other) {
      for (int d = 0; d < kKeyDim; ++d)
        store_panel(key[d], load_panel(key[d]) + load_panel(other.key[d]));
      for (int d = 0; d < kValueDim; ++d)
        store_panel(value[d], load_panel(value[d]) + load_panel(other.value[d]));
    }
  };

  Tile tile;
  Chunk<T, kPanels> chunk;
  Columns<T, kKeyDim, kPanels> key_columns;
  Columns<T, kValueDim, kPanels> value_columns;
  Rows<T, kKeyDim, kPanels> key_rows;
  Lookahead<S, kKeyDim> next_keys;
  Lookahead<S, kValueDim> next_values;
  alignas(64) T queries[kRows][kQueryRow], query_sums[kRows][kQueryRow],
      out_gradients[kRows][kOutRow];
  alignas(64) T weights[kRows][kScoreRow], score_gradients[kRows][kScoreRow];
  T logsumexp[kRows];
  T mean_gradient[kRows];  // of the weights, under the weights
  Panels live_in_row[kRows];

  // Zeroes the padding that strips overhang, and the gradient of an output that has none.
  void clear() {
    __builtin_memset(queries, 0, sizeof queries);
    __builtin_memset(out_gradients, 0, sizeof out_gradients);
  }

  template <class L> void load_tile(const Problem<S>& p, const BackwardTensors<S, L>& t) {
    pack_tile<kKeyDim>(queries, p.query, tile, T(p.scale));
    __builtin_memset(query_sums, 0, (tile.rows + kTallStrip) * sizeof *query_sums);
    if (t.out_gradient.data) pack_tile<kValueDim>(out_gradients, t.out_gradient, tile, T(1));
    for (int r = 0; r < tile.rows; ++r) {
      const i64 b = tile.batch, h = tile.head[r], i = tile.query[r];
      alignas(64) T out[kOutRow];
      pack_rows<kValueDim>(out, 0, N, t.out.at(b, h, i), 0, t.out.column, 1, T(1));
      Panel<T> dot = T(0);
      for (int at = 0; at < kValueDim; at += N)
        dot = fma(load_panel(out + at), load_panel(out_gradients[r] + at), dot);
      mean_gradient[r] = reduce_add(dot);
      if (t.logsumexp_gradient.data) mean_gradient[r] -= *t.logsumexp_gradient.at(b, h, i) * kLog2E;
      set_logsumexp(r, *t.logsumexp.at(b, h, i) / kLog2E);
    }
  }

  // Under a logsumexp of plus infinity, a row without scores gets weights of zero.
  void set_logsumexp(int r, f64 value) {
    logsumexp[r] = value == -kInfinity<f64> ? kInfinity<T> : T(value);
  }

  // Finds the logsumexp again, in the precision of the scores.
  template <class Counter, class Mask, class Score>
  int recount(Counter& counter, const Problem<S>& p, const BlockRow& blocks, const Mask& mask,
              const Score& score) {
    counter.tile = tile;
    const int error = counter.attend(p, blocks, 0, p.keys, mask, score);
    for (int r = 0; r < tile.rows; ++r)
      set_logsumexp(r, counter.rows[r].top + __builtin_log(counter.rows[r].sum()));
    return error;
  }

  template <class Mask, class Joint>
  __attribute__((noinline)) int attend(const Problem<S>& p, const BlockRow& blocks, PanelSums* sums,
                                       f64* captured, const Mask& mask, const Joint& joint) {
    int error = 0;
    for (i64 from = 0; chunk.advance(blocks, from, p.keys, kHides<Mask>); from = chunk.next_start) {
      key_columns.pack(chunk, p.key, tile);
      key_rows.pack(chunk, p.key, tile);
      value_columns.pack(chunk, p.value, tile);
      next_keys.start(p.key, tile, chunk, tile.rows);
      next_values.start(p.value, tile, chunk, tile.rows);
      for (int row = 0, height; row < tile.rows; row += height) {
        height = strip_height(tile.rows - row);
        const int count = min(height, tile.rows - row);
        const Panels live = chunk.look(mask, tile, row, count, error);
        for (int r = 0; r < count; ++r) live_in_row[row + r] = live;
        if (!live) continue;
        key_columns.template score<Product, kQueryRow>(height, queries[row], live, weights[row],
                                                       kScoreRow);
        value_columns.template score<Product, kOutRow>(height, out_gradients[row], live,
                                                       score_gradients[row], kScoreRow);
        for (int r = 0; r < count; ++r) differentiate(joint, row, r, live, captured, error);
        key_rows.template add_weighted<Product, kScoreRow>(height, score_gradients[row], live,
                                                           query_sums[row], kQueryRow);
      }
      add_to_keys(sums + chunk.start / N);
    }
    return error;
  }

  void store_tile(const Problem<S>& p, const Tensor<S>& to) const {
    for (int r = 0; r < tile.rows; ++r)
      unpack_row<kKeyDim>(to.at(tile.batch, tile.head[r], tile.query[r]), to.column, query_sums[r],
                          T(p.scale));
  }

  // Writes the gradients of the panel that starts at key `j`.
  template <class L>
  void store_panel_sums(const BackwardTensors<S, L>& t, const PanelSums& sums, i64 b, i64 h, i64 j,
                        int n) {
    store_transposed<kKeyDim>(t.key_gradient, sums.key[0], key_columns.staged, b, h, j, n);
    store_transposed<kValueDim>(t.value_gradient, sums.value[0], value_columns.staged, b, h, j, n);
  }

 private:
  // Turns row `r` of the strip from raw scores into weights, and from the gradient of the weights
  // into that of the raw scores.
  template <class Joint>
  SL_INLINE void differentiate(const Joint& joint, int row, int r, Panels live, f64* captured,
                               int& error) {
    row += r;
    next_keys.step(), next_values.step();
    const auto gradient_of = joint(tile.batch, tile.head[row], tile.query[row], captured, error);
    const Panel<T> shift = logsumexp[row], mean = mean_gradient[row], zero = T(0);
    for (; live; live = without_first(live)) {
      const int p = first_of(live);
      T *const weight = weights[row] + p * N, *const gradient = score_gradients[row] + p * N;
      const PanelMask<T> visible = chunk.visible(r, p);
      const auto softmax = [&](const Panel<T>& modified) __attribute__((always_inline)) {
        const Panel<T> w = where(visible, exp_nonpositive(modified - shift), zero);
        store_panel(weight, w);
        return w * (load_panel(gradient) - mean);
      };
      const Panel<T> result =
          gradient_of(load_panel(weight), chunk.key(p), chunk.lanes(p), visible, softmax);
      store_panel(gradient, where(visible, result, zero));
    }
  }

  __attribute__((noinline)) void add_to_keys(PanelSums* sums) {
    for (Panels left = chunk.listed; left; left = without_first(left)) {
      const int p = first_of(left);
      for (int row = 0, end; row < tile.rows; row = end + 1) {
        for (end = row; end < tile.rows && live_in_row[end] >> p & 1;) ++end;
        if (end == row) continue;
        add_over_rows<kValueDim, kOutRow>(out_gradients[row], weights[row] + p * N, end - row,
                                          sums[p].value[0]);
        add_over_rows<kKeyDim, kQueryRow>(queries[row], score_gradients[row] + p * N, end - row,
                                          sums[p].key[0]);
      }
    }
  }

  // sums[d][:] += left[rows][d] * right[rows][:]
  template <int kWidth, int kLeftRow>
  SL_INLINE static void add_over_rows(const T* left, const T* right, int rows, T* sums) {
    constexpr int kTall = ceil_div(max(kWidth - 8, 0), kTallStrip), kRest = kTall * kTallStrip;
    multiply<Product, 1, kLeftRow, kScoreRow, true>(kTallStrip, left, right, sums, N, rows,
                                                    {kTallStrip, 0, kTallStrip * N, kTall});
    multiply<Product, 1, kLeftRow, kScoreRow, true>(
        kShortStrip, left + kRest, right, sums + kRest * N, N, rows,
        {kShortStrip, 0, kShortStrip * N, int(ceil_div(kWidth - kRest, kShortStrip))});
  }

  template <int kWidth>
  static void store_transposed(const Tensor<S>& to, const T* sums, T* staged, i64 b, i64 h, i64 j,
                               int n) {
    constexpr int kStagedRow = round_up(kWidth, N);
    transpose_rows(staged, kStagedRow, sums, N, round_up(kWidth, kLanes), N);
    for (int l = 0; l < n; ++l)
      unpack_row<kWidth>(to.at(b, h, j + l), to.column, staged + l * kStagedRow, T(1));
  }
};

// Into how many shares to deal the tiles of each head of keys, so that all threads stay busy.
inline i64 share_count(i64 key_heads, i64 tiles_per_head, i64 threads) {
  i64 shares = 1;
  const auto idle = [&](i64 tasks) { return round_up(tasks, threads) - tasks; };
  while (shares < tiles_per_head && 8 * idle(key_heads * shares) > key_heads * shares) ++shares;
  return shares;
}

// Deals out tiles back and forth, which evens out work that grows along the queries.
inline i64 dealt_tile(i64 round, i64 share, i64 shares) {
  return round * shares + (round % 2 ? shares - 1 - share : share);
}

// `captured_size` counts the elements of all captured tensors that get a gradient, and
// `write_captured` is called with their sums.
template <int kKeyDim, int kValueDim, class S, class L, class Mask, class Score, class Joint,
          class Write>
int backward(const Problem<S>& p, const BackwardTensors<S, L>& t, const Mask& mask,
             const Score& score, const Joint& joint, i64 captured_size,
             const Write& write_captured) {
  using Worker = BackwardWorker<S, kKeyDim, kValueDim>;
  using Sums = typename Worker::PanelSums;
  // The saved logsumexp is float32, which is too coarse for float64.
  constexpr bool kRecount = kSame<S, f64>;
  using Counter = ForwardWorker<S, 0, PackedOperands<S, kKeyDim, 0>>;
  constexpr i64 kCapturedBudget = (i64(1) << 30) / sizeof(f64);

  if (!p.lists_cover_the_queries()) return kBadIndex;
  const Tiling tiling(p, Worker::kTileRows, p.threads);
  const i64 threads = p.worth_threads(3 * (kKeyDim + kValueDim)) ? p.threads : 1;
  const i64 shares = share_count(tiling.key_head_count(), tiling.per_key_head(), threads);
  const i64 tasks = tiling.key_head_count() * shares, panels = ceil_div(p.keys, Worker::N);
  const i64 teams =
      captured_size ? max(1, min(min(threads, tasks), kCapturedBudget / captured_size))
                    : tasks;

  const Scratch<f64> captured_memory(teams * captured_size);
  const Scratch<Sums> shared_memory(shares > 1 ? tasks * panels : 0);
  const CapturedSums captured{captured_memory.data, captured_size, teams, p.threads};
  Sums* const shared_sums = shared_memory.data;
  if (!captured.data || !shared_sums) return kOutOfMemory;

  int error = 0;
  i64 next = 0, next_panel = 0;
#pragma omp parallel num_threads(threads) if (teams > 1)
  {
    const Scratch<Worker> memory(1);
    const Scratch<Counter> counter_memory(kRecount);
    const Scratch<Sums> own_memory(shares > 1 ? 0 : panels);
    Worker* const worker = memory.data;
    BlockRow blocks(p.blocks, p.keys);
    int faults =
        worker && counter_memory.data && own_memory.data && blocks.allocated() ? 0 : kOutOfMemory;
    if (!faults) worker->clear();

    const auto store_sums = [&](const Sums& sums, i64 owner, i64 panel) {
      const i64 j = panel * Worker::N;
      worker->store_panel_sums(t, sums, owner / p.key_heads, owner % p.key_heads, j,
                               min(Worker::N, p.keys - j));
    };
    const auto run_share = [&](i64 task, f64* captured_sums) {
      const i64 owner = task / shares;
      Sums* const sums = shares > 1 ? shared_sums + task * panels : own_memory.data;
      __builtin_memset(sums, 0, panels * sizeof *sums);
      for (i64 round = 0, at;
           (at = dealt_tile(round, task % shares, shares)) < tiling.per_key_head(); ++round) {
        tiling.fill(worker->tile, owner * tiling.per_key_head() + at);
        faults |= blocks.read(worker->tile);
        worker->load_tile(p, t);
        if constexpr (kRecount)
          faults |= worker->recount(*counter_memory.data, p, blocks, mask, score);
        faults |= worker->attend(p, blocks, sums, captured_sums, mask, joint);
        worker->store_tile(p, t.query_gradient);
      }
      for (i64 panel = 0; shares == 1 && panel < panels; ++panel)
        store_sums(sums[panel], owner, panel);
    };

    for (i64 team; !faults && (team = take_next(next)) < teams;) {
      f64* const captured_sums = captured.data + team * captured_size;
      __builtin_memset(captured_sums, 0, captured_size * sizeof(f64));
      for (i64 task = team; task < tasks; task += teams) run_share(task, captured_sums);
    }
    __atomic_fetch_or(&error, faults, __ATOMIC_RELAXED);
#pragma omp barrier
    for (i64 at;
         shares > 1 && !error && (at = take_next(next_panel)) < tiling.key_head_count() * panels;) {
      Sums* const sums = shared_sums + at / panels * shares * panels + at % panels;
      for (i64 share = 1; share < shares; ++share) sums->add(sums[share * panels]);
      store_sums(*sums, at / panels, at % panels);
    }
  }
  if (!error) write_captured(captured);
  return error;
}

}  // namespace sl::attention
