// Matrix products of blocks that fit in cache: C = A B, or with `add`, C += A B.
//
// A is read one number at a time, so it may lie anywhere. B and C are read by whole vectors: their
// rows must have room for the columns rounded up to kLanes.
#pragma once

#include "simd.h"

namespace jnd {

// The product works on this many rows at once, by this many columns.
constexpr Index kTileRows = 6;
constexpr Index kTileColumns = (kRegisters - 1) / (kTileRows + 1) * kLanes;

struct Sizes {
  Index rows, columns, depth;
};

struct Strided {
  const float* data;
  Index row_step, column_step = 1;

  const float* row(Index i) const { return data + i * row_step; }
  Index column(Index j) const { return j * column_step; }
};

// A matrix whose rows, and for A also whose columns, are at listed offsets.
struct Listed {
  const float* data;
  const Index* rows;
  const Index* columns = nullptr;

  const float* row(Index i) const { return data + rows[i]; }
  Index column(Index j) const { return columns[j]; }
};

// Calls f(vector, its place in memory, its row) over a tile.
template <class T, int Rows, int Vectors, class F>
JND_INLINE void each(T* at, Index pitch, Vec (&tile)[Rows][Vectors], F f) {
  JND_UNROLL
  for (int i = 0; i < Rows; i++, at += pitch) {
    JND_UNROLL
    for (int j = 0; j < Vectors; j++) f(tile[i][j], at + j * kLanes, i);
  }
}

struct Target {
  float* data;
  Index pitch;
  bool add = false;

  template <int Rows, int Vectors>
  JND_INLINE void complete(Index row, Index column, Vec (&sums)[Rows][Vectors]) const {
    if (add)
      each(data + row * pitch + column, pitch, sums, [](Vec& y, float* p, int) { y += load(p); });
  }

  template <int Rows, int Vectors>
  JND_INLINE void put(Index row, Index column, Vec (&sums)[Rows][Vectors]) const {
    complete(row, column, sums);
    each(data + row * pitch + column, pitch, sums, [](Vec& y, float* p, int) { store(p, y); });
  }
};

// Writes clamp(C * scale + shift + residual) to another array, straight from the registers.
struct Finished {
  Target sums;  // Only read.
  float* data;
  const float* residual;  // Laid out like `data`, or null.
  Index pitch;
  const float *scale, *shift;  // One for each row.
  float low, high;

  template <int Rows, int Vectors>
  JND_INLINE void put(Index row, Index column, Vec (&tile)[Rows][Vectors]) const {
    const Index at = row * pitch + column;
    sums.complete(row, column, tile);
    each(data + at, pitch, tile,
         [&](Vec& y, float*, int i) { y = y * scale[row + i] + shift[row + i]; });
    if (residual)
      each(residual + at, pitch, tile, [](Vec& y, const float* p, int) { y += load(p); });
    each(data + at, pitch, tile, [low = splat(low), high = splat(high)](Vec& y, float* p, int) {
      __builtin_prefetch(p + 64, 1);
      store(p, clamp(y, low, high));
    });
  }
};

void gemm(Sizes sizes, Strided a, Strided b, Target c);
void gemm(Sizes sizes, Strided a, Listed b, Target c);
void gemm(Sizes sizes, Strided a, Listed b, const Finished& c);
void gemm(Sizes sizes, Listed a, Strided b, Target c);

}  // namespace jnd
