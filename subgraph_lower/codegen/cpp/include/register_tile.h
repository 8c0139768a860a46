// The innermost step of a matrix product: a strip of rows times a panel of columns, summed in
// registers. Attention packs its operands for it.
#pragma once

#include "kernel.h"

namespace sl {

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// The register tile fills up to three quarters of the registers with sums. NEON's vectors are
// short, so it takes more of them, and it keeps a number of each row in a register too.
constexpr bool kNarrowRegisters = kRegisters >= 32 && kLanes == 4;
constexpr int kPanelVectors = kNarrowRegisters ? 4 : 2;
constexpr int kTallStrip = kNarrowRegisters ? 5 : kRegisters * 3 / 8;
constexpr int kShortStrip = 4;

template <class T> constexpr int kPanel = kPanelVectors * kLanes * 4 / sizeof(T);
template <class T> using Panel = Vec<T, kPanel<T>>;
template <class T> using PanelMask = Vec<bool, kPanel<T>>;

// The height that wastes the fewest rows at the end.
constexpr int strip_height(int rows_left) {
  const int in_short_strips = round_up(rows_left, kShortStrip);
  const bool is_short = rows_left <= 8 && in_short_strips < round_up(rows_left, kTallStrip);
  return is_short ? kShortStrip : kTallStrip;
}

// Accesses to scratch memory, which has whole vectors of the type that is computed in.
template <int N, class T> SL_INLINE Vec<T, N> load_whole(const T* from) { return load<N>(from, N); }

template <class T> SL_INLINE Panel<T> load_panel(const T* from) {
  return load_whole<kPanel<T>>(from);
}

template <class T> SL_INLINE void store_panel(T* to, const Panel<T>& value) {
  store(to, value, kPanel<T>);
}

// A row length with room for whole panels, at which a column does not crowd into few cache sets.
template <class T> constexpr int padded(int length) {
  constexpr int line = 64 / sizeof(T);
  return (ceil_div(round_up(length, kPanel<T>), line) | 1) * line;
}

// Multiplies numbers of type T, one for each lane.
template <class T> struct PlainProduct {
  using Element = T;
  static constexpr int kPerElement = 1;

  SL_INLINE static Panel<T> add_product(const Panel<T>& sum, T a, const Panel<T>& b) {
    return fma(Panel<T>(a), b, sum);
  }
};

// How far the operands and the result move from one register tile to the next, and how many tiles.
struct TileSteps {
  i64 a, b, c;
  int tiles;
};

// For each tile, c[r][:] is set to, or with kAdd increased by, the sum over k < depth of
// a[r * kARow + k * kAStep] * b[k * kBStep][:].
template <class Product, int kRows, int kARow, int kAStep, int kBStep, bool kAdd, class T,
          class Element>
SL_OUTLINE void multiply_rows(const Element* a_tile, const Element* b_tile, T* c_tile, i64 c_row,
                              int depth, const TileSteps& steps) {
  constexpr int N = kPanel<T>;
  for (int left = steps.tiles; left > 0;
       --left, a_tile += steps.a, b_tile += steps.b, c_tile += steps.c) {
    Panel<T> sums[kRows];
    SL_UNROLL for (int r = 0; r < kRows; ++r)
      sums[r] = T(0);
    const Element *a = a_tile, *b = b_tile, *const a_end = a + depth * kAStep;
    const auto step = [&]() __attribute__((always_inline)) {
      const Vec<Element, N> column = held_in_registers(load_whole<N>(b));
      SL_UNROLL for (int r = 0; r < kRows; ++r)
        sums[r] = Product::add_product(sums[r], a[r * kARow], column);
      a += kAStep, b += kBStep;
    };
    if (depth % 2) step();
    while (a != a_end) step(), step();
    T* c = c_tile;
    SL_UNROLL for (int r = 0; r < kRows; ++r, c += c_row)
      store_panel(c, kAdd ? sums[r] + load_panel(c) : sums[r]);
  }
}

template <class Product, int kARow, int kAStep, int kBStep, bool kAdd, class T>
SL_INLINE void multiply(int height, const T* a, const T* b, T* c, i64 c_row, int depth,
                        const TileSteps& steps) {
  using Element = typename Product::Element;
  const auto kernel =
      height == kTallStrip
          ? multiply_rows<Product, kTallStrip, kARow, kAStep, kBStep, kAdd, T, Element>
          : multiply_rows<Product, kShortStrip, kARow, kAStep, kBStep, kAdd, T, Element>;
  kernel((const Element*)a, (const Element*)b, c, c_row, depth / Product::kPerElement, steps);
}

}  // namespace sl
