#include "moves.h"

namespace jnd {
namespace {

// Interleaves one half of every four lanes of two vectors.
template <int Half>
struct Interleave {
  static constexpr int at(int i) { return i / 4 * 4 + 2 * Half + i % 4 / 2 + i % 2 * kLanes; }
};

template <int Size>
JND_INLINE void exchange_runs(Vec* rows) {
  if constexpr (Size < kLanes) {
    JND_UNROLL
    for (int i = 0; i < kLanes; i++) {
      if (i & Size) continue;
      const Vec a = rows[i], b = rows[i + Size];
      rows[i] = shuffle<Runs<Size, 0>>(a, b);
      rows[i + Size] = shuffle<Runs<Size, 1>>(a, b);
    }
    exchange_runs<2 * Size>(rows);
  }
}

JND_INLINE void transpose_square(float* to, Index to_pitch, const float* from, Index from_pitch) {
  Vec rows[kLanes];
  JND_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    const Vec a = load(from + i * from_pitch), b = load(from + (i + 1) * from_pitch);
    rows[i] = shuffle<Interleave<0>>(a, b);
    rows[i + 1] = shuffle<Interleave<1>>(a, b);
  }
  exchange_runs<2>(rows);
  JND_UNROLL
  for (int i = 0; i < kLanes; i++) {
    // Interleaving has swapped the middle two of every four rows.
    store(to + i * to_pitch, rows[i / 4 * 4 + i % 2 * 2 + i % 4 / 2]);
  }
}

}  // namespace

void Floats::read(float* to, Index count, Index step) const {
  typed([&](const auto* from) { gather(to, from, step, count); });
}

void Floats::write(const float* from, Index count, Index step) const {
  typed([&](auto* to) { scatter(to, step, from, count); });
}

void fill(float* to, Index length, float value) {
  sweep(length, [&](Index i, auto lanes) { lanes.store(to + i, splat(value)); });
}

void transpose(float* to, Index to_pitch, const float* from, Index from_pitch, Index rows,
               Index columns) {
  if (rows < kLanes || columns < kLanes) {
    for (Index i = 0; i < rows; i++) {
      for (Index j = 0; j < columns; j++) to[j * to_pitch + i] = from[i * from_pitch + j];
    }
    return;
  }
  // The last square of each side overlaps the one before it.
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      const Index i = std::min(row, rows - kLanes), j = std::min(column, columns - kLanes);
      transpose_square(to + j * to_pitch + i, to_pitch, from + i * from_pitch + j, from_pitch);
    }
  }
}

}  // namespace jnd
