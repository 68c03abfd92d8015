// The loops of a product in vector registers. A is read one word at a time, so it may lie anywhere.
#pragma once

#include "product.h"

namespace jnd::tiles {

struct Strided {
  const float* data;
  Index row_step, column_step = 1;

  const float* row(Index i) const { return data + i * row_step; }
  Index column(Index j) const { return j * column_step; }
};

struct Dense {
  const float* data;
  Index row_step;

  const float* row(Index i) const { return data + i * row_step; }
  static Index column(Index j) { return j; }
};

struct Panels {
  const float* data;
  Index step;

  const float* row(Index i) const { return data + i * kPanel; }
  Index column(size_t j) const { return j / kPanel * step + j % kPanel; }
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

template <int Rows, int Vectors>
JND_INLINE void complete(const Target& c, Index row, Index column, Vec (&sums)[Rows][Vectors]) {
  if (c.add)
    each(c.data + row * c.pitch + column, c.pitch, sums,
         [](Vec& y, float* p, int) { y += load(p); });
}

template <int Rows, int Vectors>
JND_INLINE void put(const Target& c, Index row, Index column, Vec (&sums)[Rows][Vectors]) {
  complete(c, row, column, sums);
  if (c.bias) each(c.bias + column, 0, sums, [](Vec& y, const float* p, int) { y += load(p); });
  each(c.data + row * c.pitch + column, c.pitch, sums, [](Vec& y, float* p, int) { store(p, y); });
}

template <int Rows, int Vectors>
JND_INLINE void put(const Clamped& c, Index row, Index column, Vec (&tile)[Rows][Vectors]) {
  const Index at = row * c.pitch + column;
  float* to = c.epilogue.result.words() + at;
  complete(c.sums, row, column, tile);
  each(to, c.pitch, tile,
       [&](Vec& y, float*, int i) { y = y * c.scale[row + i] + c.shift[row + i]; });
  if (const float* residual = c.epilogue.residual.words())
    each(residual + at, c.pitch, tile, [](Vec& y, const float* p, int) { y += load(p); });
  each(to, c.pitch, tile,
       [low = splat(c.epilogue.low()), high = splat(c.epilogue.high())](Vec& y, float* p, int) {
         __builtin_prefetch(p + 64, 1);
         store(p, clamp(y, low, high));
       });
}

JND_INLINE Ahead* ahead_of(const Target& c) { return c.ahead; }
JND_INLINE Ahead* ahead_of(const Clamped& c) { return c.sums.ahead; }

// Rows by Vectors sums, held in registers. `Step` multiplies: a word of B holds `kDepth` of the
// depth, and meets `kTerms` words of A.
template <class Step, int Rows, int Vectors, class A, class B, class C>
JND_INLINE void tile(Index words, A a, Index row, const B& b, Index column, const C& c) {
  constexpr bool kPacked = std::is_same_v<B, Panels>;
  const float* from[Rows];
  JND_UNROLL
  for (int i = 0; i < Rows; i++) from[i] = a.row(row + i);
  // Panels lie apart, but other columns follow each other.
  B parts[Vectors] = {};
  JND_UNROLL
  for (int j = 0; j < Vectors; j++) {
    parts[j] = b;
    parts[j].data += kPacked ? b.column(column + j * kLanes) : column;
  }
  Vec sums[Rows][Vectors] = {};
  if constexpr (kPacked) {
    each(c.data + row * c.pitch + column, c.pitch, sums,
         [](Vec&, float* p, int) { __builtin_prefetch(p, 1); });
  }
  const auto step = [&](Index k) __attribute__((always_inline)) {
    JND_UNROLL
    for (int term = 0; term < Step::kTerms; term++) {
      Vec right[Vectors];
      JND_UNROLL
      for (int j = 0; j < Vectors; j++)
        right[j] = Step::right(load(parts[j].row(k) + !kPacked * j * kLanes), term);
      JND_UNROLL
      for (int i = 0; i < Rows; i++) {
        const Vec left = Step::left(from[i] + a.column(k * Step::kTerms + term));
        JND_UNROLL
        for (int j = 0; j < Vectors; j++) sums[i][j] = Step::add(sums[i][j], left, right[j]);
      }
    }
  };
  constexpr Index kSteps = 8, kWork = Rows * Vectors * kLanes * Step::kDepth;
  Ahead* const ahead = ahead_of(c);
  Index k = 0;
  for (; k + kSteps <= words; k += kSteps) {
    if (ahead) ahead->fetch(kSteps * kWork);
#pragma GCC unroll 2
    for (Index i = 0; i < kSteps; i++) step(k + i);
  }
  if (ahead) ahead->fetch((words - k) * kWork);
#pragma GCC unroll 1
  for (; k < words; k++) step(k);
  put(c, row, column, sums);
}

// The fewer the rows, the more vectors fit beside them.
constexpr int widest(int rows) { return std::min(rows > 1 ? 4 : 8, (kRegisters - 1) / (rows + 1)); }

template <class Step, int Rows, int Vectors, class A, class B, class C>
__attribute__((noinline)) void band(const Sizes& sizes, const A& a, Index row, const B& b,
                                    Index column, const C& c) {
  for (; sizes.columns - column > (Vectors - 1) * kLanes; column += Vectors * kLanes) {
    // Two narrower tiles are quicker than this one and a last of a single vector.
    if (Vectors > 2 && ceil_div(sizes.columns - column, kLanes) == Vectors + 1) break;
    tile<Step, Rows, Vectors>(sizes.depth, a, row, b, column, c);
  }
  if constexpr (Vectors > 1) {
    if (column < sizes.columns)
      band<Step, Rows, Vectors == 8 ? 4 : Vectors - 1>(sizes, a, row, b, column, c);
  }
}

template <class Step, int Rows = kTileRows, class A, class B, class C>
JND_INLINE void band_of(Index rows, const Sizes& sizes, const A& a, Index row, const B& b,
                        const C& c) {
  if (rows == Rows) return band<Step, Rows, widest(Rows)>(sizes, a, row, b, 0, c);
  if constexpr (Rows > 1) band_of<Step, Rows - 1>(rows, sizes, a, row, b, c);
}

// The depth counts the words of B.
template <class Step, class A, class B, class C>
void product(const Sizes& sizes, const A& a, const B& b, const C& c) {
  for (Index row = 0, rows; row < sizes.rows; row += rows) {
    // The last two bands share their rows, since a thin one cannot keep the processor busy.
    const Index left = sizes.rows - row;
    rows = left <= kTileRows ? left : left < kTileRows + 4 ? (left + 1) / 2 : kTileRows;
    band_of<Step>(rows, sizes, a, row, b, c);
  }
}

// As an engine's `multiply`.
template <class Step>
void multiply(Sizes sizes, const Words& a, const Words& b, Target c) {
  sizes.depth = ceil_div(sizes.depth, Step::kDepth);
  product<Step>(sizes, Dense{a.data, a.step}, Panels{b.data, b.step}, c);
}

struct Floats32 {
  static constexpr int kTerms = 1, kDepth = 1;
  static JND_INLINE Vec left(const float* p) { return splat(*p); }
  static JND_INLINE Vec right(Vec words, int) { return words; }
  static JND_INLINE Vec add(Vec sum, Vec a, Vec b) { return sum + a * b; }
};

}  // namespace jnd::tiles
