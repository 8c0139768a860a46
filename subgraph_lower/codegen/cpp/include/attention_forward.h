// The forward pass.
#pragma once

#include "attention_operands.h"
#include "vmath.h"

namespace sl::attention {

#ifdef SL_LIBRARY
template <class T> SL_INLINE T natural_log(T x) { return log(x); }
#else  // libm's takes no time to compile.
SL_INLINE f32 natural_log(f32 x) { return __builtin_logf(x); }
SL_INLINE f64 natural_log(f64 x) { return __builtin_log(x); }
#endif

template <class S> struct ForwardResults {
  Tensor<S> out;
  Tensor<Wide<S>> logsumexp, max_score;
};

// The score mod that changes nothing.
struct NoScoreMod {
  SL_INLINE auto operator()(i64, i64, i64, int&) const {
    return [](auto scores, i64, int, auto) { return scores; };
  }
};

// The factor that is 1 for every weight.
struct NoFactor {
  SL_INLINE auto operator()(i64, i64, i64, int&) const {
    return [](i64, int) { return 1.0f; };
  }
};

template <class Mask, class Score, class Factor> struct Mods {
  Mask mask;
  Score score;
  Factor factor;
};
template <class M, class S, class F> Mods(M, S, F) -> Mods<M, S, F>;

// The softmax of one row over some of the keys.
template <class T, int kValueDim> struct Partial {
  alignas(64) T weighted[round_up(kValueDim, kPanel<T>)];  // the values, times exp(score - top)
  T total[kPanel<T>];                                      // those factors, still apart by lane
  T top;

  void clear() {
    __builtin_memset(this, 0, sizeof *this);
    top = -kInfinity<T>;
  }

  // Refers the sums to a new top, which is no lower than the old one.
  SL_INLINE void raise_to(T new_top) {
    const T old_top = top;
    top = new_top;
    if (old_top == new_top || old_top == -kInfinity<T>) return;  // in the second case all is zero
    const Panel<T> factor = exp_nonpositive(Panel<T>(old_top - new_top));
    for (int at = 0; at < kValueDim; at += kPanel<T>)
      store_panel(weighted + at, load_panel(weighted + at) * factor);
    store_panel(total, load_panel(total) * factor);
  }

  // Turns scores that are no higher than `top` into weights, adds those to the total, and then
  // multiplies each panel by `factor(panel)`.
  template <class Factor>
  SL_INLINE void exponentiate(T* scores, Panels live, const Factor& factor) {
    // Where every score is minus infinity, any finite shift gives weights of zero.
    const Panel<T> shift = top == -kInfinity<T> ? T(0) : top;
    Panel<T> added = T(0);
    for (; live; live = without_first(live)) {
      T* const at = scores + first_of(live) * kPanel<T>;
      const Panel<T> weights = exp_nonpositive(load_panel(at) - shift);
      store_panel(at, weights * Panel<T>(factor(first_of(live))));
      added = added + weights;
    }
    store_panel(total, load_panel(total) + added);
  }

  void absorb(Partial& other) {
    Partial& lower = other.top > top ? *this : other;
    lower.raise_to(other.top > top ? other.top : top);
    for (int at = 0; at < kValueDim; ++at) weighted[at] += other.weighted[at];
    for (int l = 0; l < kPanel<T>; ++l) total[l] += other.total[l];
  }

  T sum() const { return reduce_add(load_panel(total)); }

  template <class S>
  __attribute__((noinline)) void finish(const Problem<S>& p, const ForwardResults<S>& to,
                                        const Tile& tile, int row) const {
    const i64 b = tile.batch, h = tile.head[row], i = tile.query[row];
    const T all = sum();
    unpack_row<kValueDim>(to.out.at(b, h, i), to.out.column, weighted,
                          all == 0 ? T(p.empty_weight) : 1 / all);
    // The running maximum ignores NaN, which shows in the sum. So does a top of plus infinity.
    const f64 max_score = all == all || top == kInfinity<T> ? top : all;
    if (to.max_score.data) *to.max_score.at(b, h, i) = max_score * p.log_unit;
    if (!to.logsumexp.data) return;
    *to.logsumexp.at(b, h, i) = (max_score + (all == all ? natural_log(all) : 0)) * p.log_unit;
  }
};

// One thread's memory for the forward pass.
template <class S, int kValueDim, class Operands> struct ForwardWorker {
  using T = Wide<S>;
  using Row = Partial<T, kValueDim>;
  static constexpr int N = kPanel<T>;

  Tile tile;
  Chunk<T, Operands::kPanels> chunk;
  Operands operands;
  NextHead next_head;
  alignas(64) T scores[kTallStrip][Operands::kScoreRow];
  Row rows[Operands::kTileRows + kTallStrip];

  // Leaves in `rows` the softmax of `tile` over the keys in [from, limit).
  template <class Mask, class Score, class Factor>
  __attribute__((noinline)) int attend(const Problem<S>& p, const BlockRow& blocks, i64 from,
                                       i64 limit, const Mods<Mask, Score, Factor>& mods) {
    operands.load_queries(p, tile);
    for (int r = 0; r < tile.rows + kTallStrip; ++r) rows[r].clear();
    int error = 0;
    for (; chunk.advance(blocks, from, limit, kHides<Mask>); from = chunk.next_start) {
      operands.load_chunk(p, tile, chunk);
      for (int row = 0, height; row < tile.rows; row += height) {
        height = Operands::height_of(tile.rows - row);
        const int count = min(height, tile.rows - row);
        const Panels live = chunk.look(mods.mask, tile, row, count, error);
        if (!live) continue;
        operands.score(row, height, chunk, live, scores[0]);
        T tops[kTallStrip];
        for (int r = 0; r < count; ++r)
          tops[r] = modify(mods.score, row, r, live, T(p.scale), error);
        exponentiate(mods.factor, row, count, live, tops, error);
        operands.add_values(height, chunk, live, scores[0], rows[row].weighted,
                            sizeof(Row) / sizeof(T));
      }
    }
    return error;
  }

 private:
  // Applies both mods to row `r` of the strip, and returns the highest score that it has seen.
  template <class Score>
  SL_INLINE T modify(const Score& score, int row, int r, Panels live, T scale, int& error) {
    const auto modified = score(tile.batch, tile.head[row + r], tile.query[row + r], error);
    Panel<T> top = rows[row + r].top;
    if constexpr (kSame<Score, NoScoreMod> && Operands::kScaled) {
      for (Panels left = live & ~chunk.partial; left; left = without_first(left)) {
        const Panel<T> s = load_panel(scores[r] + first_of(left) * N);
        top = where(s > top, s, top);
      }
      live &= chunk.partial;
    }
    scale = Operands::kScaled ? 1 : scale;
    return reduce_max(chunk.modify(modified, r, live, scores[r], scale, top));
  }

  template <class Factor>
  __attribute__((noinline)) void exponentiate(const Factor& factor, int row, int count, Panels live,
                                              const T* tops, int& error) {
    for (int r = 0; r < count; ++r) {
      const auto factor_at = factor(tile.batch, tile.head[row + r], tile.query[row + r], error);
      operands.between_rows(), next_head.step();
      rows[row + r].raise_to(tops[r]);
      rows[row + r].exponentiate(scores[r], live, [&](int p) __attribute__((always_inline)) {
        return factor_at(chunk.key(p), chunk.lanes(p));
      });
    }
  }
};

// Into how many parts to cut the keys when there are too few tiles for the threads, as in decoding.
inline i64 key_parts(i64 tiles, i64 keys, i64 threads) {
  if (tiles >= 4 * threads || tiles % threads == 0) return 1;
  return max(1, min(ceil_div(4 * threads, tiles), keys / 256));
}

// No less than `forward` takes from the heap. Keys come in parts only for under 4 tiles a thread.
template <template <class, int, int> class Operands, int kKeyDim, int kValueDim, class S>
Demand forward_demand(i64 threads, i64 rows, i64 keys) {
  using Worker = ForwardWorker<S, kValueDim, Operands<S, kKeyDim, kValueDim>>;
  const i64 own = bytes_for<Worker>(1) + bytes_for<char>(keys);
  const i64 tasks = threads > 1 ? 8 * threads : 0;
  const i64 partials = bytes_for<typename Worker::Row>(tasks * min(rows, kMaxTileRows));
  return {partials + bytes_for<i64>(tasks) + own, own};
}

template <template <class, int, int> class Operands, int kKeyDim, int kValueDim, class S,
          class AllMods>
int forward(const Problem<S>& p, const ForwardResults<S>& results, const AllMods& mods) {
  using Worker = ForwardWorker<S, kValueDim, Operands<S, kKeyDim, kValueDim>>;
  if (p.batches * p.heads * p.queries == 0) return 0;
  if (!p.lists_cover_the_queries()) return kBadIndex;
  const Tiling tiling(p, Operands<S, kKeyDim, kValueDim>::kTileRows,
                      p.threads == 1 ? 1 : 4 * p.threads);
  const i64 parts = key_parts(tiling.count(), p.keys, p.threads), tasks = tiling.count() * parts;
  const i64 part_keys = round_up(ceil_div(p.keys, parts), Worker::N), part_rows = tiling.max_rows();
  const Scratch<typename Worker::Row> partial_memory(p.heap, parts > 1 ? tasks * part_rows : 0);
  const Scratch<i64> done_memory(p.heap, parts > 1 ? tiling.count() : 0);
  auto* const partials = partial_memory.data;
  i64* const parts_done = done_memory.data;
  if (!partials || !parts_done) return kOutOfMemory;
  if (parts > 1) __builtin_memset(parts_done, 0, tiling.count() * sizeof(i64));

  const bool looks_ahead = parts == 1 && NextHead::pays(p, tiling, kKeyDim + kValueDim);
  int error = 0;
  i64 next = 0;
  SL_OPENMP(omp parallel num_threads(p.threads)
                if (tasks > 1 && p.worth_threads(kKeyDim + kValueDim)))
  {
    const Scratch<Worker> memory(p.heap, 1);
    Worker* const worker = memory.data;
    BlockRow blocks(p.heap, p.blocks, p.keys);
    int faults = worker && blocks.allocated() ? 0 : kOutOfMemory;
    Runs runs(next, looks_ahead ? ceil_div(tasks, 8 * p.threads) : 1);
    for (i64 task; !faults && (task = runs.take()) < tasks;) {
      NextHead& ahead = worker->next_head;
      ahead.clear();
      if (looks_ahead) {
        ahead.add(p, p.query, task + 1, p.queries, kKeyDim);
        ahead.add(p, p.key, task + 1, p.keys, kKeyDim);
        ahead.add(p, p.value, task + 1, p.keys, kValueDim);
        ahead.add(p, results.out, task + 1, p.queries, kValueDim);
      }
      const i64 number = task / parts, from = task % parts * part_keys;
      const Tile& tile = worker->tile;
      tiling.fill(worker->tile, number);
      faults = blocks.read(tile);
      faults |= worker->attend(p, blocks, from, min(from + part_keys, p.keys), mods);
      auto* rows = worker->rows;
      if (parts > 1) {
        // Whoever finishes a tile's last part merges all of them, always in the same order.
        __builtin_memcpy(partials + task * part_rows, rows, tile.rows * sizeof *rows);
        if (take_next(parts_done[number]) + 1 < parts) continue;
        rows = partials + number * parts * part_rows;
        for (i64 part = 1; part < parts; ++part)
          for (int r = 0; r < tile.rows; ++r) rows[r].absorb(rows[part * part_rows + r]);
      }
      for (int r = 0; r < tile.rows; ++r) rows[r].finish(p, results, tile, r);
    }
    report(error, faults);
  }
  return error;
}

}  // namespace sl::attention
