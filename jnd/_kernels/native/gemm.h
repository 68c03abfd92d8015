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

struct Target {
  float* data;
  Index pitch;
  bool add = false;
};

void gemm(Sizes sizes, Strided a, Strided b, Target c);
void gemm(Sizes sizes, Strided a, Listed b, Target c);
void gemm(Sizes sizes, Listed a, Strided b, Target c);

}  // namespace jnd
