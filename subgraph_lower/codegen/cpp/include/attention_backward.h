// The backward pass. It recomputes the scores and finds all three gradients in one sweep.
//
// A tile owns the gradient of its queries. The tiles of one head of keys are distributed out to one or
// more shares, each with sums of its own for the keys and values, and shares are added in order.
// No two threads add to the same place, so results do not depend on timing.
#pragma once

#include "attention_forward.h"

namespace sl::attention {

// Below this, float32 holds a logarithm to 2^-18, and a weight is as exact.
constexpr f32 kLargestFineLogarithm = 128;

template <class S, class L> struct BackwardTensors {
  Tensor<const S> out, out_gradient;
  Tensor<const f32> logsumexp;  // null where it is to be found again in any case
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
    SL_OPENMP(omp parallel for num_threads(threads) if (count * copies > 1 << 16))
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

// Adds the lanes that are `wanted` to consecutive places, of which `n` exist.
template <class T, int N>
SL_INLINE void accumulate_along(f64* sums, int n, const Vec<T, N>& value,
                                const Vec<bool, N>& wanted) {
  store(sums, load<N>(sums, n) + cast<f64>(where(wanted, value, Vec<T, N>(T(0)))), n);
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
  NextHead next_head;
  alignas(64) T queries[kRows][kQueryRow], query_sums[kRows][kQueryRow],
      out_gradients[kRows][kOutRow];
  alignas(64) T weights[kRows][kScoreRow], score_gradients[kRows][kScoreRow];
  T shift[kRows], inverse[kRows];  // a weight is exp(score - shift) * inverse
  T mean_gradient[kRows];  // of the weights, under the weights
  Panels live_in_row[kRows];
  Partial<T, 1> recounted[kTileRows];
  alignas(64) T staged[N * round_up(max(kKeyDim, kValueDim), N)];

  // Zeroes the padding that strips overhang, and the gradient of an output that has none.
  void clear() {
    __builtin_memset(queries, 0, sizeof queries);
    __builtin_memset(out_gradients, 0, sizeof out_gradients);
  }

  template <class L> void look_at(const Problem<S>& p, const BackwardTensors<S, L>& t, i64 head) {
    next_head.add(p, p.query, head, p.queries, kKeyDim);
    next_head.add(p, p.key, head, p.keys, kKeyDim);
    next_head.add(p, p.value, head, p.keys, kValueDim);
    next_head.add(p, t.out, head, p.queries, kValueDim);
    next_head.add(p, t.out_gradient, head, p.queries, kValueDim);
    next_head.add(p, t.query_gradient, head, p.queries, kKeyDim);
    next_head.add(p, t.key_gradient, head, p.keys, kKeyDim);
    next_head.add(p, t.value_gradient, head, p.keys, kValueDim);
  }

  // Returns whether every row's saved logsumexp is fine enough to get the weights back from.
  template <class L> bool load_tile(const Problem<S>& p, const BackwardTensors<S, L>& t) {
    bool is_fine = t.logsumexp.data;
    pack_tile<kKeyDim>(queries, p.query, tile, T(p.scale));
    __builtin_memset(query_sums, 0, (tile.rows + kTallStrip) * sizeof *query_sums);
    if (t.out_gradient.data) pack_tile<kValueDim>(out_gradients, t.out_gradient, tile, T(1));
    for (int r = 0; r < tile.rows; ++r) {
      const i64 b = tile.batch, h = tile.head[r], i = tile.query[r];
      alignas(64) T out[kOutRow];
      pack_row<kValueDim>(out, t.out, tile, r);
      Panel<T> dot = T(0);
      for (int at = 0; at < kValueDim; at += N)
        dot = fma(load_panel(out + at), load_panel(out_gradients[r] + at), dot);
      mean_gradient[r] = reduce_add(dot);
      if (t.logsumexp_gradient.data)
        mean_gradient[r] -= *t.logsumexp_gradient.at(b, h, i) * p.log_unit;
      const T saved = t.logsumexp.data ? *t.logsumexp.at(b, h, i) / p.log_unit : 0;
      is_fine &= abs(saved) < kLargestFineLogarithm;
      set_softmax(p, r, saved, 1);
    }
    return is_fine;
  }

  // Finds each row's highest score and the sum of its weights, and keeps the two apart.
  template <class Mask, class Score, class Factor>
  __attribute__((noinline)) int recount(const Problem<S>& p, const BlockRow& blocks,
                                        const Mods<Mask, Score, Factor>& mods) {
    int error = 0;
    for (int r = 0; r < tile.rows; ++r) recounted[r].clear();
    for (i64 from = 0; chunk.advance(blocks, from, p.keys, kHides<Mask>); from = chunk.next_start) {
      key_columns.pack(chunk, p.key, tile);
      for (int row = 0, height; row < tile.rows; row += height) {
        height = strip_height(tile.rows - row);
        const int count = min(height, tile.rows - row);
        const Panels live = chunk.look(mods.mask, tile, row, count, error);
        key_columns.template score<Product, kQueryRow>(height, queries[row], live, weights[0],
                                                       kScoreRow);
        for (int r = 0; r < count; ++r) {
          const i64 h = tile.head[row + r], i = tile.query[row + r];
          const auto modified = mods.score(tile.batch, h, i, error);
          Partial<T, 1>& state = recounted[row + r];
          state.raise_to(reduce_max(chunk.modify(modified, r, live, weights[r], T(1), state.top)));
          state.exponentiate(weights[r], live, [](int) { return T(1); });
        }
      }
    }
    for (int r = 0; r < tile.rows; ++r)
      set_softmax(p, r, recounted[r].top, recounted[r].sum());
    return error;
  }

  template <class Mask, class Score, class Factor, class Joint>
  __attribute__((noinline)) int attend(const Problem<S>& p, const BlockRow& blocks, PanelSums* sums,
                                       f64* captured, const Mods<Mask, Score, Factor>& mods,
                                       const Joint& joint) {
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
        const Panels live = chunk.look(mods.mask, tile, row, count, error);
        for (int r = 0; r < count; ++r) live_in_row[row + r] = live;
        if (!live) continue;
        key_columns.template score<Product, kQueryRow>(height, queries[row], live, weights[row],
                                                       kScoreRow);
        value_columns.template score<Product, kOutRow>(height, out_gradients[row], live,
                                                       score_gradients[row], kScoreRow);
        for (int r = 0; r < count; ++r)
          differentiate(mods.factor, joint, row, r, live, captured, error);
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
    store_transposed<kKeyDim>(t.key_gradient, sums.key[0], b, h, j, n);
    store_transposed<kValueDim>(t.value_gradient, sums.value[0], b, h, j, n);
  }

 private:
  void set_softmax(const Problem<S>& p, int r, T top, T total) {
    const bool is_empty = top == -kInfinity<T> && total == total;
    shift[r] = is_empty ? kInfinity<T> : top;
    inverse[r] = is_empty ? T(p.empty_weight) : 1 / total;
  }

  // Turns row `r` of the strip from raw scores into weights, and from the gradient of the weights
  // into that of the raw scores.
  template <class Factor, class Joint>
  SL_INLINE void differentiate(const Factor& factor, const Joint& joint, int row, int r,
                               Panels live, f64* captured, int& error) {
    row += r;
    next_keys.step(), next_values.step(), next_head.step();
    const auto gradient_of = joint(tile.batch, tile.head[row], tile.query[row], captured, error);
    const auto factor_at = factor(tile.batch, tile.head[row], tile.query[row], error);
    const Panel<T> top = shift[row], share = inverse[row], mean = mean_gradient[row], zero = T(0);
    for (; live; live = without_first(live)) {
      const int p = first_of(live);
      T *const weight = weights[row] + p * N, *const gradient = score_gradients[row] + p * N;
      const PanelMask<T> visible = chunk.visible(r, p);
      const auto softmax = [&](const Panel<T>& modified) __attribute__((always_inline)) {
        const Panel<T> w = where(visible, exp_nonpositive(modified - top) * share, zero);
        const Panel<T> kept(factor_at(chunk.key(p), chunk.lanes(p)));
        store_panel(weight, w * kept);
        return w * (load_panel(gradient) * kept - mean);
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
  void store_transposed(const Tensor<S>& to, const T* sums, i64 b, i64 h, i64 j, int n) {
    if (to.row == 1) {  // as the gradient of `key.T` is laid out
      for (int d = 0; d < kWidth; ++d)
        store(to.at(b, h, j) + d * to.column, load_panel(sums + d * N), n);
      return;
    }
    constexpr int kStagedRow = round_up(kWidth, N);
    pack(staged, kStagedRow, N, Matrix<const T>{sums, 0, 1, N}, N, kWidth);
    for (int l = 0; l < n; ++l)
      unpack_row<kWidth>(to.at(b, h, j + l), to.column, staged + l * kStagedRow, T(1));
  }
};

// Into how many shares to split the tiles of each head of keys, so that all threads stay busy.
inline i64 share_count(i64 key_heads, i64 tiles_per_head, i64 threads) {
  i64 shares = 1;
  const auto idle = [&](i64 tasks) { return round_up(tasks, threads) - tasks; };
  while (shares < tiles_per_head && 8 * idle(key_heads * shares) > key_heads * shares) ++shares;
  return shares;
}

// Distributes tiles back and forth, which evens out work that grows along the queries.
inline i64 distributed_tile(i64 round, i64 share, i64 shares) {
  return round * shares + (round % 2 ? shares - 1 - share : share);
}

// `captured_size` counts the elements of all captured tensors that get a gradient, and
// `write_captured` is called with their sums.
template <int kKeyDim, int kValueDim, bool kRecounts, class S, class L, class AllMods, class Joint,
          class Write>
int backward(const Problem<S>& p, const BackwardTensors<S, L>& t, const AllMods& mods,
             const Joint& joint, i64 captured_size, const Write& write_captured) {
  using Worker = BackwardWorker<S, kKeyDim, kValueDim>;
  using Sums = typename Worker::PanelSums;
  constexpr i64 kCapturedBudget = (i64(1) << 30) / sizeof(f64);

  if (!p.lists_cover_the_queries()) return kBadIndex;
  const Tiling tiling(p, Worker::kTileRows, p.threads);
  const i64 threads = p.worth_threads(3 * (kKeyDim + kValueDim)) ? p.threads : 1;
  const i64 shares = share_count(tiling.key_head_count(), tiling.per_key_head(), threads);
  const i64 tasks = tiling.key_head_count() * shares, panels = ceil_div(p.keys, Worker::N);
  const i64 teams =
      captured_size ? max(1, min(min(threads, tasks), kCapturedBudget / captured_size))
                    : tasks;

  const Scratch<f64> captured_memory(p.heap, teams * captured_size);
  const Scratch<Sums> shared_memory(p.heap, shares > 1 ? tasks * panels : 0);
  const CapturedSums captured{captured_memory.data, captured_size, teams, p.threads};
  Sums* const shared_sums = shared_memory.data;
  if (!captured.data || !shared_sums) return kOutOfMemory;

  const bool looks_ahead = teams == tasks && NextHead::pays(p, tiling, kKeyDim + kValueDim);
  int error = 0;
  i64 next = 0, next_panel = 0;
  SL_OPENMP(omp parallel num_threads(threads) if (teams > 1))
  {
    const Scratch<Worker> memory(p.heap, 1);
    const Scratch<Sums> own_memory(p.heap, shares > 1 ? 0 : panels);
    Worker* const worker = memory.data;
    BlockRow blocks(p.heap, p.blocks, p.keys);
    int faults = worker && own_memory.data && blocks.allocated() ? 0 : kOutOfMemory;
    if (!faults) worker->clear();

    const auto store_sums = [&](const Sums& sums, i64 owner, i64 panel) {
      const i64 j = panel * Worker::N;
      worker->store_panel_sums(t, sums, owner / p.key_heads, owner % p.key_heads, j,
                               min(Worker::N, p.keys - j));
    };
    const auto run_share = [&](i64 task, f64* captured_sums) {
      const i64 owner = task / shares;
      Sums* const sums = shares > 1 ? shared_sums + task * panels : own_memory.data;
      worker->next_head.clear();
      if (looks_ahead) worker->look_at(p, t, task + 1);
      __builtin_memset(sums, 0, panels * sizeof *sums);
      for (i64 round = 0, at;
           (at = distributed_tile(round, task % shares, shares)) < tiling.per_key_head(); ++round) {
        tiling.fill(worker->tile, owner * tiling.per_key_head() + at);
        faults |= blocks.read(worker->tile);
        const bool is_fine = worker->load_tile(p, t);
        if constexpr (kRecounts) faults |= is_fine ? 0 : worker->recount(p, blocks, mods);
        faults |= worker->attend(p, blocks, sums, captured_sums, mods, joint);
        worker->store_tile(p, t.query_gradient);
      }
      for (i64 panel = 0; shares == 1 && panel < panels; ++panel)
        store_sums(sums[panel], owner, panel);
    };

    Runs runs(next, looks_ahead ? max(1, ceil_div(teams, 8 * threads)) : 1);
    for (i64 team; !faults && (team = runs.take()) < teams;) {
      f64* const captured_sums = captured.data + team * captured_size;
      __builtin_memset(captured_sums, 0, captured_size * sizeof(f64));
      for (i64 task = team; task < tasks; task += teams) run_share(task, captured_sums);
    }
    report(error, faults);
    SL_OPENMP(omp barrier)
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
