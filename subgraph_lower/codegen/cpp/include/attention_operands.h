// Three ways for the forward pass to multiply a strip with a chunk of keys and values. Each has
//   load_queries(problem, tile)                     once for a tile
//   load_chunk(problem, tile, chunk)                once for a chunk
//   score(row, height, chunk, live, scores)         scores = queries * keys
//   between_rows()                                  once for a row and a chunk
//   add_values(height, chunk, live, weights, ...)   sums += weights * values
#pragma once

#include "attention_product.h"

// AMD's and Arm's cores multiply pairs of bfloat16 faster than they multiply float32; Intel's do
// not. SL_EMULATE_BF16_DOT takes the same path on any processor, to test it.
#if (SL_AVX512 && defined(__AVX512BF16__) && defined(__SSE4A__)) || \
    (SL_NEON && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)) || defined(SL_EMULATE_BF16_DOT)
#define SL_BF16_DOT 1
#else
#define SL_BF16_DOT 0
#endif

namespace sl::attention {

// Copies each chunk into the order in which the register tile reads it.
template <class S, int kKeyDim, int kValueDim, class Product = PlainProduct<Wide<S>>>
struct PackedOperands {
  using T = Wide<S>;
  static constexpr int kTileRows = kMaxTileRows;
  static constexpr int kPanels = panels_in<T>(128 << 10, kKeyDim + kValueDim, 512);
  static constexpr int kQueryRow = padded<T>(kKeyDim), kScoreRow = padded<T>(kPanels * kPanel<T>);
  static constexpr bool kScaled = true;  // whether `score` applies the scale

  Columns<T, kKeyDim, kPanels> keys;
  Rows<T, kValueDim, kPanels> values;
  alignas(64) T queries[kTileRows + kTallStrip][kQueryRow];
  Lookahead<S, kKeyDim> next_keys;
  Lookahead<S, kValueDim> next_values;

  static constexpr int height_of(int rows_left) { return strip_height(rows_left); }

  void load_queries(const Problem<S>& p, const Tile& tile) {
    pack_tile<kKeyDim>(queries, p.query, tile, T(p.scale));
  }

  void load_chunk(const Problem<S>& p, const Tile& tile, const Chunk<T, kPanels>& chunk) {
    keys.pack(chunk, p.key, tile);
    values.pack(chunk, p.value, tile);
    next_keys.start(p.key, tile, chunk, tile.rows);
    next_values.start(p.value, tile, chunk, tile.rows);
  }

  SL_INLINE void between_rows() { next_keys.step(), next_values.step(); }

  SL_INLINE void score(int row, int height, const Chunk<T, kPanels>&, Panels live, T* scores) {
    keys.template score<Product, kQueryRow>(height, queries[row], live, scores, kScoreRow);
  }

  SL_INLINE void add_values(int height, const Chunk<T, kPanels>&, Panels live, T* weights, T* sums,
                            i64 sums_row) {
    values.template add_weighted<Product, kScoreRow>(height, weights, live, sums, sums_row);
  }
};

// Multiplies pairs of bfloat16. Along the summed axis, place l of each panel is paired with place
// l + half, which needs no shuffle.
struct PairedProduct {
  using Element = i32;
  static constexpr int kPerElement = 2;
  static constexpr int N = kPanel<f32>;

  template <int Lanes>
  SL_INLINE static Vec<i32, Lanes> pair(const Vec<f32, Lanes>& low, const Vec<f32, Lanes>& high) {
    const Vec<i32, Lanes> l = rounded(low), h = rounded(high);
    return (shr(l, Vec<i32, Lanes>(16)) & 0xffff) | (h & -0x10000);
  }

  template <int... K>
  SL_INLINE static Panel<f32> add_product(Vec<f32, N, Seq<K...>> sum, i32 a, Vec<i32, N> b) {
    SL_BY_PART(Panel<f32>, dot(sum.part[K], native::splat<native::I32>(a), b.part[K]));
  }

  // Pairs up places [from, to) of a row, and moves the pairs to [from / 2, to / 2).
  static void pair_along(f32* row, int from, int to) {
    for (int at = from; at < to; at += N) {
      const auto pairs = pair(load<N / 2>(row + at, N / 2), load<N / 2>(row + at + N / 2, N / 2));
      store((i32*)row + at / 2, pairs, N / 2);
    }
  }

  // Pairs up rows that are a panel wide, in the same way.
  static void pair_across(f32* rows, int from, int to) {
    for (int at = from; at < to; at += N)
      for (int l = 0; l < N / 2; ++l) {
        const f32* low = rows + (at + l) * N;
        store((i32*)rows + (at / 2 + l) * N, pair(load_panel(low), load_panel(low + N / 2 * N)), N);
      }
  }

 private:
  SL_INLINE static native::F32 dot(native::F32 sum, native::I32 a, native::I32 b) {
#if !SL_BF16_DOT || defined(SL_EMULATE_BF16_DOT)
    sum = native::fma(native::F32(a & -0x10000), native::F32(b & -0x10000), sum);
    sum = native::fma(native::F32(a << 16), native::F32(b << 16), sum);
#elif SL_NEON  // Without `volatile`, GCC reorders these until sums spill.
    asm volatile("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
#else
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
  }

  // Adds half of bfloat16's last place. The quiet bit of a NaN lies above the carry.
  template <int Lanes> SL_INLINE static Vec<i32, Lanes> rounded(const Vec<f32, Lanes>& x) {
    const auto bits = bitcast<i32, f32>(x);
    return where(x == x, bits + 0x8000, bits);
  }
};

// The same for bfloat16, with the processor's dot products. The weights are rounded to bfloat16.
template <int kKeyDim, int kValueDim>
struct PairedOperands : PackedOperands<bf16, kKeyDim, kValueDim, PairedProduct> {
  using Base = PackedOperands<bf16, kKeyDim, kValueDim, PairedProduct>;
  using Keys = Chunk<f32, Base::kPanels>;
  static constexpr int N = kPanel<f32>, kDepth = round_up(kKeyDim, N);
  static constexpr bool kScaled = false;  // a scaled query would not fit bfloat16

  void load_queries(const Problem<bf16>& p, const Tile& tile) {
    pack_tile<kKeyDim>(this->queries, p.query, tile, 1.0f);
    for (int r = 0; r < tile.rows; ++r) PairedProduct::pair_along(this->queries[r], 0, kDepth);
  }

  void load_chunk(const Problem<bf16>& p, const Tile& tile, const Keys& chunk) {
    Base::load_chunk(p, tile, chunk);
    for (Panels left = chunk.listed; left; left = without_first(left))
      PairedProduct::pair_across(this->keys.panel[first_of(left)], 0, kDepth);
    for (auto& slice : this->values.slice)
      for (Panels left = chunk.listed; left; left = without_first(left))
        PairedProduct::pair_across(slice, first_of(left) * N, first_of(left) * N + N);
  }

  void add_values(int height, const Keys& chunk, Panels live, f32* weights, f32* sums,
                  i64 sums_row) {
    for (int r = 0; r < height; ++r)
      for (Panels left = live; left; left = without_first(left))
        PairedProduct::pair_along(weights + r * Base::kScoreRow, first_of(left) * N,
                                  first_of(left) * N + N);
    Base::add_values(height, chunk, live, weights, sums, sums_row);
  }
};

// Reads keys and values where they lie, which needs a last stride of 1. With a few rows, as in
// decoding, a copy would cost more than the products, and the wait for memory more than both: so
// chunks are short, and the products fetch the next one while they work.
template <class S, int kKeyDim, int kValueDim, int kStrip> struct InPlaceOperands {
  using T = Wide<S>;
  static constexpr int N = kPanel<T>, W = kLanes;
  static constexpr int kTileRows = 16;
  static constexpr int kPanels = max(1, 32 / N);
  static constexpr int kQueryRow = padded<T>(kKeyDim), kScoreRow = kPanels * N;
  static constexpr int kSlices = kShortStrip / kStrip;  // panels of a value that are summed at once
  static constexpr bool kScaled = true;
  using Keys = Chunk<T, kPanels>;

  alignas(64) T queries[kTileRows + kTallStrip][kQueryRow];
  const S *keys, *values;
  i64 key_row, value_row;
  Lookahead<S, kKeyDim, 3> next_keys;
  Lookahead<S, kValueDim, 3> next_values;

  static constexpr int height_of(int) { return kStrip; }

  void load_queries(const Problem<S>& p, const Tile& tile) {
    pack_tile<kKeyDim>(queries, p.query, tile, T(p.scale));
    key_row = p.key.row, value_row = p.value.row;
  }

  void load_chunk(const Problem<S>& p, const Tile& tile, const Keys& chunk) {
    keys = p.key.at(tile.key_batch, tile.key_head, chunk.start);
    values = p.value.at(tile.key_batch, tile.key_head, chunk.start);
    const int strips = ceil_div(tile.rows, kStrip);
    next_keys.start(p.key, tile, chunk, strips * kPanels * N / 2);
    next_values.start(p.value, tile, chunk, strips * ceil_div(kValueDim, N));
  }

  SL_INLINE void between_rows() {}

  __attribute__((noinline)) void score(int row, int, const Keys& chunk, Panels live, T* scores) {
    const i64 last = chunk.end - chunk.start - 1;  // stands in for the keys past the end
    for (; live; live = without_first(live))
      for (int first = first_of(live) * N, j = first; j < first + N; j += W) {
        Vec<T, W> by_lane[kStrip][W];
        for (int l = 0; l < W; l += 2)
          dot_two_keys(queries[row], keys + min(j + l, last) * key_row,
                       keys + min(j + l + 1, last) * key_row, by_lane, l);
        for (int r = 0; r < kStrip; ++r)
          store(scores + r * kScoreRow + j, sum_each(by_lane[r]), W);
      }
  }

  __attribute__((noinline)) void add_values(int, const Keys& chunk, Panels live, T* weights,
                                            T* sums, i64 sums_row) {
    while (live) {
      const int first = first_of(live) * N;
      const int end = min(first + take_run(live) * N, chunk.end - chunk.start);
      int d = 0;
      for (; d + kSlices * N <= kValueDim; d += kSlices * N)
        add_slices<kSlices>(weights, first, end, d, N, sums, sums_row);
      if constexpr (constexpr int rest = kValueDim % (kSlices * N); rest > 0)
        add_slices<ceil_div(rest, N)>(weights, first, end, d, (rest - 1) % N + 1, sums, sums_row);
    }
  }

 private:
  SL_INLINE void dot_two_keys(const T* rows, const S* one, const S* other, Vec<T, W> (*to)[W],
                              int l) {
    next_keys.step();
    Vec<T, W> sums[kStrip][2];
    SL_UNROLL for (int r = 0; r < kStrip; ++r)
      sums[r][0] = sums[r][1] = T(0);
    const auto step = [&](i64 d, int n) __attribute__((always_inline)) {
      const Vec<T, W> a = held_in_registers(load<W>(one + d, n));
      const Vec<T, W> b = held_in_registers(load<W>(other + d, n));
      SL_UNROLL for (int r = 0; r < kStrip; ++r) {
        const Vec<T, W> query = held_in_registers(load_whole<W>(rows + r * kQueryRow + d));
        sums[r][0] = fma(query, a, sums[r][0]);
        sums[r][1] = fma(query, b, sums[r][1]);
      }
    };
    for (i64 d = 0; d < kKeyDim / W * W; d += W) step(d, W);
    if constexpr (kKeyDim % W) step(kKeyDim / W * W, kKeyDim % W);
    SL_UNROLL for (int r = 0; r < kStrip; ++r)
      to[r][l] = sums[r][0], to[r][l + 1] = sums[r][1];
  }

  // Lane l of the result is the sum of the lanes of vectors[l].
  SL_INLINE static Vec<T, W> sum_each(Vec<T, W> (&vectors)[W]) {
    Vec<T, W> block[W];
    SL_UNROLL for (int l = 0; l < W; ++l)
      block[l] = vectors[l];
    transpose(block);
    SL_UNROLL for (int l = W - 1; l > 0; --l)
      block[(l - 1) / 2] = block[(l - 1) / 2] + block[l];
    return block[0];
  }

  // The last slice has `n` lanes.
  template <int kCount>
  SL_INLINE void add_slices(const T* weights, int first, int end, int d, int n, T* to, i64 to_row) {
    Panel<T> sums[kCount][kStrip];
    SL_UNROLL for (int s = 0; s < kCount; ++s) {
      next_values.step();
      SL_UNROLL for (int r = 0; r < kStrip; ++r)
        sums[s][r] = load_panel(to + r * to_row + d + s * N);
    }
    const S* value = values + first * value_row + d;
    for (i64 j = first; j < end; ++j, value += value_row)
      SL_UNROLL for (int s = 0; s < kCount; ++s) {
        const Panel<T> slice = held_in_registers(load<N>(value + s * N, s < kCount - 1 ? N : n));
        SL_UNROLL for (int r = 0; r < kStrip; ++r)
          sums[s][r] = fma(Panel<T>(weights[r * kScoreRow + j]), slice, sums[s][r]);
      }
    SL_UNROLL for (int s = 0; s < kCount; ++s)
      SL_UNROLL for (int r = 0; r < kStrip; ++r)
        store_panel(to + r * to_row + d + s * N, sums[s][r]);
  }
};
template <class S, int kKeyDim, int kValueDim>
using DirectOperands = InPlaceOperands<S, kKeyDim, kValueDim, kShortStrip>;
template <class S, int kKeyDim, int kValueDim>
using OneRowOperands = InPlaceOperands<S, kKeyDim, kValueDim, 1>;

// The operands for tiles of many rows.
template <class S, int kKeyDim, int kValueDim>
struct TileOperands : PackedOperands<S, kKeyDim, kValueDim> {};
#if SL_BF16_DOT
template <int kKeyDim, int kValueDim>
struct TileOperands<bf16, kKeyDim, kValueDim> : PairedOperands<kKeyDim, kValueDim> {};
#endif

}  // namespace sl::attention
