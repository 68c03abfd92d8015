// Products in float32 vectors, of operands that are read where they lie.
#include "tiles.h"

namespace jnd {
namespace {

using tiles::Dense, tiles::Floats32, tiles::product, tiles::Strided;

// A matrix whose rows lie at listed offsets.
struct Listed {
  const float* data;
  const Index* rows;

  const float* row(Index i) const { return data + rows[i]; }
  static Index column(Index j) { return j; }
};

// One whose columns do too.
struct Scattered : Listed {
  const Index* columns;

  Index column(Index j) const { return columns[j]; }
};

}  // namespace

void gemm_in_place(Sizes sizes, const Matrix& a, const Matrix& b, Target c) {
  const float *left = a.data.words(), *right = b.data.words();
  if (a.starts)
    return product<Floats32>(sizes, Scattered{{left, a.starts}, a.places}, Dense{right, b.step}, c);
  if (b.starts) return product<Floats32>(sizes, Dense{left, a.step}, Listed{right, b.starts}, c);
  product<Floats32>(sizes, a.transposed ? Strided{left, 1, a.step} : Strided{left, a.step},
                    Dense{right, b.step}, c);
}

void gemm_in_place(Sizes sizes, const Matrix& a, const Matrix& b, const Clamped& c) {
  product<Floats32>(sizes, Dense{a.data.words(), a.step}, Listed{b.data.words(), b.starts}, c);
}

}  // namespace jnd
