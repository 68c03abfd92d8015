#include "gemm.h"

#include <algorithm>

namespace jnd {
namespace {

// Rows by Vectors sums, held in registers.
template <int Rows, int Vectors, class A, class B, class C>
JND_INLINE void tile(Index depth, A a, Index row, B b, Index column, const C& c) {
  const float* from[Rows];
  JND_UNROLL
  for (int i = 0; i < Rows; i++) from[i] = a.row(row + i);
  b.data += column;
  Vec sums[Rows][Vectors] = {};
#pragma GCC unroll 4
  for (Index k = 0; k < depth; k++) {
    Vec right[Vectors];
    JND_UNROLL
    for (int j = 0; j < Vectors; j++) right[j] = load(b.row(k) + j * kLanes);
    JND_UNROLL
    for (int i = 0; i < Rows; i++) {
      const Vec left = splat(from[i][a.column(k)]);
      JND_UNROLL
      for (int j = 0; j < Vectors; j++) sums[i][j] += left * right[j];
    }
  }
  c.put(row, column, sums);
}

// The fewer the rows, the more vectors fit beside them.
constexpr int widest(int rows) { return std::min(rows > 1 ? 4 : 8, (kRegisters - 1) / (rows + 1)); }

template <int Rows, int Vectors, class A, class B, class C>
__attribute__((noinline)) void tiles(const Sizes& sizes, const A& a, Index row, const B& b,
                                     Index column, const C& c) {
  for (; sizes.columns - column > (Vectors - 1) * kLanes; column += Vectors * kLanes) {
    // Two narrower tiles are quicker than this one and a last of a single vector.
    if (Vectors > 2 && ceil_div(sizes.columns - column, kLanes) == Vectors + 1) break;
    tile<Rows, Vectors>(sizes.depth, a, row, b, column, c);
  }
  if constexpr (Vectors > 1) {
    if (column < sizes.columns) tiles<Rows, Vectors - 1>(sizes, a, row, b, column, c);
  }
}

template <int Rows = kTileRows, class A, class B, class C>
JND_INLINE void band(Index rows, const Sizes& sizes, const A& a, Index row, const B& b,
                     const C& c) {
  if (rows == Rows) return tiles<Rows, widest(Rows)>(sizes, a, row, b, 0, c);
  if constexpr (Rows > 1) band<Rows - 1>(rows, sizes, a, row, b, c);
}

template <class A, class B, class C>
void product(const Sizes& sizes, const A& a, const B& b, const C& c) {
  for (Index row = 0, rows; row < sizes.rows; row += rows) {
    // The last two bands share their rows, since a thin one cannot keep the processor busy.
    const Index left = sizes.rows - row;
    rows = left <= kTileRows ? left : left < kTileRows + 4 ? (left + 1) / 2 : kTileRows;
    band(rows, sizes, a, row, b, c);
  }
}

}  // namespace

void gemm(Sizes sizes, Strided a, Strided b, Target c) { product(sizes, a, b, c); }
void gemm(Sizes sizes, Strided a, Listed b, Target c) { product(sizes, a, b, c); }
void gemm(Sizes sizes, Strided a, Listed b, const Finished& c) { product(sizes, a, b, c); }
void gemm(Sizes sizes, Listed a, Strided b, Target c) { product(sizes, a, b, c); }

}  // namespace jnd
