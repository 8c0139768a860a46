// Copies an operand with any strides into the order in which the register tile reads it.
#pragma once

#include "register_tile.h"

namespace sl {

template <class S> struct Matrix {
  S* data;
  i64 batch, row, column;  // strides

  Matrix from(i64 b, i64 i, i64 j) const {
    return {data + b * batch + i * row + j * column, batch, row, column};
  }
  Matrix transposed() const { return {data, batch, column, row}; }
};

// Widens a block into rows of `to`, and fills each row's last panel up with zeros. Panel q of row r
// goes to `to + r * to_row + q * to_panel`. It may overwrite kLanes - 1 rows past the last.
template <class T, class S>
__attribute__((noinline)) void pack(T* to, i64 to_row, i64 to_panel, Matrix<const S> from, i64 rows,
                                    i64 columns) {
  constexpr int N = kPanel<T>, W = kLanes;
  if (from.column == 1 || from.row != 1) {
    const i64 whole = from.column == 1 ? columns / N : 0;
    for (i64 r = 0; r < rows; ++r, to += to_row, from.data += from.row) {
      i64 q = 0;
      for (; q < whole; ++q) store_panel(to + q * to_panel, load<N>(from.data + q * N, N));
      for (; q * N < columns; ++q)
        store_panel(to + q * to_panel, load_strided<N>(from.data + q * N * from.column, from.column,
                                                       min(N, columns - q * N)));
    }
    return;
  }
  for (i64 c = 0; c < round_up(columns, N); c += W) {
    T* const corner = to + c / N * to_panel + c % N;
    const S* const source = from.data + c * from.column;
    for (i64 r = 0; r < rows; r += W) {
      Vec<T, W> square[W];
      if (SL_LIKELY(c + W <= columns && r + W <= rows)) {
        SL_UNROLL for (int l = 0; l < W; ++l)
          square[l] = load<W>(source + l * from.column + r, W);
      } else {
        alignas(64) T edge[W][W] = {};
        for (i64 l = 0; l < min(W, columns - c); ++l)
          store(edge[l], load<W>(source + l * from.column + r, min(W, rows - r)), W);
        SL_UNROLL for (int l = 0; l < W; ++l)
          square[l] = load_whole<W>(edge[l]);
      }
      transpose(square);
      SL_UNROLL for (int l = 0; l < W; ++l)
        store(corner + (r + l) * to_row, square[l], W);
    }
  }
}

}  // namespace sl
