// Which scores of a tile exist: first by the lists of blocks, then by the mask inside partial ones.
#pragma once

#include "attention_tile.h"

namespace sl::attention {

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
template <class Mask>
constexpr bool kHides = !kSame<Mask, NoMask>;

// One row of the block mask, as a byte for each block of keys.
class BlockRow {
 public:
  enum State : unsigned char { kEmpty, kPartial, kFull };

  BlockRow(const BlockMask& mask, i64 keys)
      : mask_(mask), count_(ceil_div(keys, mask.key_block)), memory_(count_), state_(memory_.get()) {}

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
    return greater(j, at * block());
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

// Up to kPanels panels of keys, and what one strip sees of them.
template <class T, int kPanels>
struct Chunk {
  static_assert(kPanels <= 32);
  static constexpr int N = kPanel<T>;

  i64 start, end;
  Panels listed;   // some lane is in a block that is not empty
  Panels partial;  // listed, and some lane may be hidden
  PanelMask<T> in_listed_block[kPanels], in_full_block[kPanels];  // set for partial panels
  PanelMask<T> visible_lanes[kTallStrip][kPanels];                // likewise

  i64 key(int panel) const { return start + panel * N; }
  int lanes(int panel) const { return lesser(N, end - key(panel)); }

  // For row `r` of the strip that `look` saw last.
  SL_INLINE PanelMask<T> visible(int r, int panel) const {
    return partial >> panel & 1 ? visible_lanes[r][panel] : PanelMask<T>(true);
  }

  // Moves to the first listed keys in [from, limit). `from` is a multiple of the panel.
  __attribute__((noinline)) bool advance(const BlockRow& blocks, i64 from, i64 limit, bool mask_hides) {
    if (from >= limit || (from = blocks.next_listed(from)) >= limit) return false;
    start = from / N * N;
    end = lesser(start + kPanels * N, limit);
    listed = partial = 0;
    const auto least_full = mask_hides ? BlockRow::kFull : BlockRow::kPartial;
    for (int p = 0; key(p) < end; ++p) {
      Vec<i32, N> state = blocks.of_key(key(p));
      if (lanes(p) < N || key(p) % blocks.block() + N > blocks.block()) {
        i32 of_lane[N];
        for (int l = 0; l < N; ++l) of_lane[l] = l < lanes(p) ? blocks.of_key(key(p) + l) : 0;
        state = load<N>(of_lane, N);
      }
      in_listed_block[p] = state != Vec<i32, N>(BlockRow::kEmpty);
      in_full_block[p] = state >= Vec<i32, N>(least_full);
      listed |= Panels(any(in_listed_block[p])) << p;
      partial |= Panels(!all(in_full_block[p])) << p;
    }
    partial &= listed;
    return true;
  }

  // Evaluates the mask for a strip, and returns the panels in which it sees anything.
  template <class Mask>
  SL_INLINE Panels look(const Mask& mask, const Tile& tile, int row, int rows, int& error) {
    if (!partial) return listed;
    PanelMask<T> seen[kPanels];
    for (Panels left = partial; left; left = without_first(left)) seen[first_of(left)] = false;
    for (int r = 0; r < rows; ++r) {
      const auto keeps = of_row(mask, tile, row + r, error);
      for (Panels left = partial; left; left = without_first(left)) {
        const int p = first_of(left);
        const PanelMask<T> visible =
            (PanelMask<T>(keeps(key(p), lanes(p))) & in_listed_block[p]) | in_full_block[p];
        visible_lanes[r][p] = visible;
        seen[p] = seen[p] | visible;
      }
    }
    Panels live = listed & ~partial;
    for (Panels left = partial; left; left = without_first(left))
      live |= Panels(any(seen[first_of(left)])) << first_of(left);
    return live;
  }

 private:
  template <class Mask>
  SL_INLINE static auto of_row(const Mask& mask, const Tile& tile, int row, int& error) {
    if constexpr (kHides<Mask>)
      return mask(tile.batch, tile.head[row], tile.query[row], error);
    else
      return [](i64, int) { return true; };
  }
};

}  // namespace sl::attention
