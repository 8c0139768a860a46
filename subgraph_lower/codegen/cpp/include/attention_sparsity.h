// Which scores of a tile exist: first by the lists of blocks, then by the mask inside partial ones.
#pragma once

#include "attention_tile.h"

namespace sl::attention {

template <class T> constexpr T kInfinity = __builtin_huge_val();

// Bit p stands for the p-th panel of a chunk.
using Panels = unsigned;

SL_INLINE int first_of(Panels panels) { return __builtin_ctz(panels); }
SL_INLINE Panels without_first(Panels panels) { return panels & (panels - 1); }

// Removes the first run of consecutive panels, and returns its length.
SL_INLINE int take_run(Panels& panels) {
  const int length = __builtin_ctzll(~(unsigned long long)(panels >> first_of(panels)));
  panels &= panels + (panels & -panels);
  return length;
}

// The mask that hides nothing.
struct NoMask {};
template <class Mask> constexpr bool kHides = !kSame<Mask, NoMask>;

// One row of the block mask, as a byte for each block of keys.
class BlockRow {
 public:
  enum State : unsigned char { kEmpty, kPartial, kFull };

  BlockRow(Heap heap, const BlockMask& mask, i64 keys)
      : mask_(mask),
        count_(ceil_div(keys, mask.key_block)),
        memory_(heap, count_),
        state_(memory_.data) {}

  bool allocated() const { return state_; }
  i64 block() const { return mask_.key_block; }
  State of_key(i64 j) const { return state_[j / block()]; }

  __attribute__((noinline)) int read(const Tile& tile) {
    __builtin_memset(state_, mask_.partial.counts.data ? kEmpty : kPartial, count_);
    return mark(mask_.partial, tile, kPartial) | mark(mask_.full, tile, kFull);
  }

  // The first key from `j` on whose block is not empty, or a key past the end.
  i64 next_listed(i64 j) const {
    i64 at = j / block();
    while (at < count_ && state_[at] == kEmpty) ++at;
    return max(j, at * block());
  }

 private:
  int mark(const BlockList& list, const Tile& tile, State state) {
    if (!list.counts.data) return 0;
    const i64 row = tile.query[0] / mask_.query_block;
    const i64 count = *list.counts.at(tile.batch, tile.head[0], row);
    const i32* indices = list.indices.at(tile.batch, tile.head[0], row);
    if (count < 0 || count > list.capacity) return kBadIndex;
    for (i64 k = 0; k < count; ++k) {
      const i64 at = indices[k * list.indices.column];
      if (at < 0 || at >= count_) return kBadIndex;
      state_[at] = state;
    }
    return 0;
  }

  const BlockMask& mask_;
  i64 count_;
  Scratch<State> memory_;
  State* state_;
};

// A mask in memory. It moves a register at a time: GCC copies a whole Vec in smaller pieces, and
// the next load then waits for them.
template <class T> struct StoredMask {
  PanelMask<T> lanes;

  SL_INLINE void set(const PanelMask<T>& mask) {
    SL_UNROLL for (int k = 0; k < mask.kParts; ++k)
      lanes.part[k] = mask.part[k];
  }
  SL_INLINE PanelMask<T> get() const {
    PanelMask<T> mask;
    SL_UNROLL for (int k = 0; k < mask.kParts; ++k)
      mask.part[k] = lanes.part[k];
    return mask;
  }
};

// Up to kPanels panels of keys, and what one strip sees of them.
template <class T, int kPanels> struct Chunk {
  static_assert(kPanels <= 32);
  static constexpr int N = kPanel<T>;

  i64 start, end;
  i64 next_start, next_length;  // where `advance` will go next
  Panels listed;                // some lane is in a block that is not empty
  Panels partial;               // listed, and some lane may be hidden
  StoredMask<T> in_listed_block[kPanels], in_full_block[kPanels];
  StoredMask<T> visible_lanes[kTallStrip][kPanels];  // for the strip that `look` saw last

  i64 key(int panel) const { return start + panel * N; }
  int lanes(int panel) const { return min(N, end - key(panel)); }
  SL_INLINE PanelMask<T> visible(int r, int panel) const { return visible_lanes[r][panel].get(); }

  // Moves to the first listed keys in [from, limit). No panel straddles `limit` but the last of
  // all.
  __attribute__((noinline)) bool advance(const BlockRow& blocks, i64 from, i64 limit,
                                         bool mask_hides) {
    if (from >= limit || (from = blocks.next_listed(from)) >= limit) return false;
    start = from / N * N;
    end = min(start + kPanels * N, limit);
    next_start = min(blocks.next_listed(end), limit);
    next_length = min(kPanels * N, limit - next_start);
    listed = partial = 0;
    const auto least_full = mask_hides ? BlockRow::kFull : BlockRow::kPartial;
    for (int p = 0; key(p) < end; ++p) {
      Vec<i32, N> state = blocks.of_key(key(p));
      if (lanes(p) < N || key(p) % blocks.block() + N > blocks.block()) {
        i32 of_lane[N];
        for (int l = 0; l < N; ++l) of_lane[l] = l < lanes(p) ? blocks.of_key(key(p) + l) : 0;
        state = load<N>(of_lane, N);
      }
      const PanelMask<T> is_listed = state != BlockRow::kEmpty, is_full = state >= least_full;
      in_listed_block[p].set(is_listed);
      in_full_block[p].set(is_full);
      for (auto& row : visible_lanes) row[p].set(is_full);
      listed |= Panels(any(is_listed)) << p;
      partial |= Panels(!all(is_full)) << p;
    }
    partial &= listed;
    return true;
  }

  // Evaluates the mask for a strip, and returns the panels in which it sees anything.
  template <class Mask>
  SL_INLINE Panels look(const Mask& mask, const Tile& tile, int row, int rows, int& error) {
    if constexpr (!kHides<Mask>) {
      return listed;
    } else {
      if (!partial) return listed;
      Panels live = listed & ~partial;
      for (Panels left = partial; left; left = without_first(left)) {
        const int p = first_of(left);
        const auto keeps = mask(tile.batch, key(p), lanes(p), error);
        const PanelMask<T> is_listed = in_listed_block[p].get(), is_full = in_full_block[p].get();
        PanelMask<T> seen = false;
        for (int r = 0; r < rows; ++r) {
          const PanelMask<T> visible =
              (keeps(tile.head[row + r], tile.query[row + r]) & is_listed) | is_full;
          visible_lanes[r][p].set(visible);
          seen = seen | visible;
        }
        live |= Panels(any(seen)) << p;
      }
      return live;
    }
  }

  // Scales and modifies row `r` of that strip, and hides what it does not see. Returns each lane's
  // highest score, if that is above `top`.
  template <class Modified>
  SL_INLINE Panel<T> modify(const Modified& modified, int r, Panels live, T* scores, T scale,
                            Panel<T> top) const {
    for (; live; live = without_first(live)) {
      const int p = first_of(live);
      const PanelMask<T> seen = visible(r, p);
      const Panel<T> raw = load_panel(scores + p * N) * scale;
      const Panel<T> s =
          where(seen, Panel<T>(modified(raw, key(p), lanes(p), seen)), Panel<T>(-kInfinity<T>));
      store_panel(scores + p * N, s);
      top = where(s > top, s, top);
    }
    return top;
  }
};

}  // namespace sl::attention
