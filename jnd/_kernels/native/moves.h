// Copying and transposing. Nothing here touches memory outside the ranges that it is given.
#pragma once

#include "floats.h"

namespace jnd {

template <Index Width>
JND_INLINE void copy_piece(float* to, const float* from) {
  if constexpr (Width == kLanes) {
    store(to, load(from));  // GCC would move the halves of a plain memcpy one by one.
  } else {
    std::memcpy(to, from, 4 * Width);
  }
}

// For the short rows of small images, where a call of memcpy costs more than the copy.
template <Index Width = kLanes>
JND_INLINE void copy(float* to, const float* from, Index length) {
  if (length >= Width) {
    copy_piece<Width>(to, from);
    for (Index i = Width; i < length - Width; i += Width) {
      copy_piece<Width>(to + i, from + i);
      asm("");  // Keeps the compiler from turning the loop back into that call.
    }
    copy_piece<Width>(to + length - Width, from + length - Width);
  } else if constexpr (Width > 1) {
    copy<Width / 2>(to, from, length);
  }
}

// The even or the odd lanes of two vectors.
template <int First>
struct Alternate {
  static constexpr int at(int i) { return 2 * i + First; }
};

// The even lanes of a vector, then the odd lanes of one that begins on its last lane.
struct EveryOther {
  static constexpr int at(int i) { return 2 * i + (2 * i >= kLanes); }
};

JND_INLINE void gather(float* to, const float* from, Index step, Index length) {
  if (step == 1) return copy(to, from, length);
  if (step == 2 && length >= kLanes) {
    auto move = [&](Index i) {
      store(to + i, shuffle<EveryOther>(load(from + 2 * i), load(from + 2 * i + kLanes - 1)));
    };
    for (Index i = 0; i < length - kLanes; i += kLanes) move(i);
    return move(length - kLanes);
  }
  for (Index i = 0; i < length; i++) to[i] = from[i * step];
}

JND_INLINE void scatter(float* to, Index step, const float* from, Index length) {
  if (step == 1) return copy(to, from, length);
  for (Index i = 0; i < length; i++) to[i * step] = from[i];
}

// Asks for memory that will be read soon, in a place that the processor does not foresee.
JND_INLINE void prefetch(const void* from, Index bytes) {
  for (Index i = 0; i < bytes; i += 64)
    __builtin_prefetch(static_cast<const char*>(from) + i, 0, 2);
}

void fill(float* to, Index length, float value);

// to[j * to_pitch + i] = from[i * from_pitch + j], for `rows` values of i and `columns` of j.
void transpose(float* to, Index to_pitch, const float* from, Index from_pitch, Index rows,
               Index columns);

}  // namespace jnd
