// What an attention kernel is given, and how its queries are cut into tiles.
#pragma once

#include "register_tile.h"

namespace sl::attention {

constexpr i64 kAll = i64(1) << 60;  // more than any size
constexpr int kMaxTileRows = 256;

// Hands out 0, 1, 2, ... to whichever thread asks first, and joins the threads' faults.
#ifdef _OPENMP
SL_INLINE i64 take_next(i64& counter) { return __atomic_fetch_add(&counter, 1, __ATOMIC_ACQ_REL); }
SL_INLINE void report(int& all, int faults) { __atomic_fetch_or(&all, faults, __ATOMIC_RELAXED); }
#else  // On Arm an atomic operation is a call of the compiler's runtime.
SL_INLINE i64 take_next(i64& counter) { return counter++; }
SL_INLINE void report(int& all, int faults) { all |= faults; }
#endif

// The same in runs, so that a thread knows which task it will do next.
class Runs {
 public:
  Runs(i64& counter, i64 length) : counter_(counter), length_(length) {}
  i64 take() { return ++task_ % length_ ? task_ : task_ = take_next(counter_) * length_; }

 private:
  i64 &counter_, length_, task_ = -1;
};

// A tensor of up to four dimensions. A dimension that is broadcast has stride 0.
template <class S> struct Tensor {
  S* data;  // null for a result that nobody reads, or a gradient that is zero
  i64 batch, head, row, column;

  S* at(i64 b, i64 h, i64 i) const { return data + b * batch + h * head + i * row; }
};

// For each row of blocks, how many blocks are listed, and which.
struct BlockList {
  Tensor<const i32> counts, indices;
  i64 batches, heads, rows, capacity;  // how far they reach
};

struct BlockMask {
  i64 query_block, key_block;
  BlockList partial, full;  // with no lists, every block is partial
};

template <class S> struct Problem {
  Heap heap;
  i64 threads;
  i64 batches, heads, key_batches, key_heads, queries, keys;
  f64 scale, log_unit, empty_weight;  // as in `Attention`
  Tensor<const S> query, key, value;
  BlockMask blocks;

  // Whether the products, at `width` steps for each score, outlast waking the threads.
  bool worth_threads(i64 width) const {
    return f64(batches * heads) * f64(queries) * f64(keys) * f64(width) > 5e5;
  }

  bool lists_cover_the_queries() const {
    const auto covers = [&](const BlockList& list) {
      return !list.counts.data || (list.batches >= batches && list.heads >= heads &&
                                   list.rows >= ceil_div(queries, blocks.query_block));
    };
    return blocks.query_block > 0 && blocks.key_block > 0 && covers(blocks.partial) &&
           covers(blocks.full);
  }
};

// The rows of a tile, which all read one head of keys.
struct Tile {
  i64 batch, key_batch, key_head;
  int rows;
  i64 head[kMaxTileRows], query[kMaxTileRows];
};

// Numbers the tiles so that those of one head of keys are consecutive, with the last queries
// first: under a causal mask they are the most work.
class Tiling {
 public:
  // Tiles shrink from `rows` until there are `wanted` of them or packing would cost too much.
  template <class S>
  Tiling(const Problem<S>& p, i64 rows, i64 wanted)
      : key_heads_(p.key_heads), key_head_count_(p.key_batches * p.key_heads), queries_(p.queries) {
    if (p.batches * p.heads * p.queries == 0) return;
    batch_group_ = p.batches / p.key_batches;
    head_group_ = p.heads / p.key_heads;
    block_ = min(p.blocks.query_block, p.queries);
    const bool lists_differ = p.blocks.partial.counts.head || p.blocks.partial.indices.head ||
                              p.blocks.full.counts.head || p.blocks.full.indices.head;
    for (;; rows /= 2) {
      tiles_per_block_ = ceil_div(block_, rows);
      tile_queries_ = ceil_div(block_, tiles_per_block_);
      head_tiles_ = ceil_div(head_group_, lists_differ ? 1 : rows / tile_queries_);
      tile_heads_ = ceil_div(head_group_, head_tiles_);
      query_tiles_ =
          queries_ / block_ * tiles_per_block_ + ceil_div(queries_ % block_, tile_queries_);
      if (count() >= wanted || rows <= 64) break;
    }
  }

  i64 key_head_count() const { return key_head_count_; }
  i64 per_key_head() const { return batch_group_ * head_tiles_ * query_tiles_; }
  i64 count() const { return key_head_count_ * per_key_head(); }
  i64 max_rows() const { return tile_heads_ * tile_queries_; }

  void fill(Tile& tile, i64 number) const {
    const i64 owner = number / per_key_head(), within = number % per_key_head();
    const i64 copies = batch_group_ * head_tiles_, copy = within % copies;
    const i64 query_tile = query_tiles_ - 1 - within / copies;
    const i64 block_start = query_tile / tiles_per_block_ * block_;
    const i64 first = block_start + query_tile % tiles_per_block_ * tile_queries_;
    const i64 last = min(first + tile_queries_, min(block_start + block_, queries_));
    const i64 first_head = copy % head_tiles_ * tile_heads_;
    const i64 last_head = min(first_head + tile_heads_, head_group_);
    tile.key_batch = owner / key_heads_;
    tile.key_head = owner % key_heads_;
    tile.batch = tile.key_batch + copy / head_tiles_;
    tile.rows = 0;
    for (i64 i = first; i < last; ++i)
      for (i64 h = first_head; h < last_head; ++h, ++tile.rows) {
        tile.head[tile.rows] = tile.key_head * head_group_ + h;
        tile.query[tile.rows] = i;
      }
  }

 private:
  i64 key_heads_, key_head_count_, queries_;
  i64 batch_group_ = 0, head_group_ = 0, block_ = 0;
  i64 tile_queries_ = 0, tile_heads_ = 0, tiles_per_block_ = 0, query_tiles_ = 0, head_tiles_ = 0;
};

}  // namespace sl::attention
