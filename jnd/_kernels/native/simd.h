// Vectors of floats as wide as the processor has them, in the compiler's own vector extension.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifndef JND_LANES
#if defined(__AVX512F__)
#define JND_LANES 16
#elif defined(__AVX__)
#define JND_LANES 8
#else
#define JND_LANES 4
#endif
#endif

#define JND_INLINE inline __attribute__((always_inline))
#define JND_UNROLL _Pragma("GCC unroll 32")

namespace jnd {

using Index = int64_t;

constexpr Index kLanes = JND_LANES;
#if JND_LANES == 16 || defined(__aarch64__) || defined(JND_ARM_TILES)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
// Rows an odd number of cache lines apart do not compete for the same cache sets.
constexpr Index row_pitch(Index length) { return (ceil_div(length, 16) | 1) * 16; }

JND_INLINE Vec splat(float x) { return x - Vec{}; }

JND_INLINE Vec load(const float* p) {
  Vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

JND_INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

// NaN passes through. In this order, each half is one instruction on x86.
JND_INLINE Vec clamp(Vec x, Vec low, Vec high) {
  x = low > x ? low : x;
  return high < x ? high : x;
}

JND_INLINE Ints lane_numbers() {
  Ints numbers{};
  JND_UNROLL
  for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

// Lane i of the result is lane Pick::at(i) of `a` followed by `b`.
template <class Pick, size_t... I>
JND_INLINE Vec shuffle(Vec a, Vec b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::at(I)...});
#endif
}

template <class Pick>
JND_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes>());
}

template <int Distance>
struct Partners {
  static constexpr int at(int i) { return i ^ Distance; }
};

template <int Distance = kLanes / 2>
JND_INLINE float sum(Vec v) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return sum<Distance / 2>(v + shuffle<Partners<Distance>>(v, v));
  }
}

// The largest lane, in every lane.
template <int Distance = kLanes / 2>
JND_INLINE Ints largest(Ints v) {
  const Ints other = (Ints)shuffle<Partners<Distance>>((Vec)v, (Vec)v);
  v = other > v ? other : v;
  if constexpr (Distance > 1) v = largest<Distance / 2>(v);
  return v;
}

// Takes every other run of Size lanes from each of two vectors.
template <int Size, int Half>
struct Runs {
  static constexpr int at(int i) { return (i & ~Size) + Half * Size + (i & Size ? kLanes : 0); }
};

// Lane i of the result combines all the lanes of v[i], for kLanes vectors. It overwrites them.
template <int Size = kLanes / 2, class F>
JND_INLINE Vec reduce_each(Vec* v, F combine) {
  if constexpr (Size == 0) {
    return v[0];
  } else {
    JND_UNROLL
    for (int i = 0; i < Size; i++) {
      const Vec a = v[i], b = v[i + Size];
      v[i] = combine(shuffle<Runs<Size, 0>>(a, b), shuffle<Runs<Size, 1>>(a, b));
    }
    return reduce_each<Size / 2>(v, combine);
  }
}

}  // namespace jnd
