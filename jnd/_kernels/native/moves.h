// Copying and transposing. Nothing here touches memory outside the ranges that it is given.
#pragma once

#include <algorithm>

#include "floats.h"

namespace jnd {

template <Index Width>
JND_INLINE void copy_few(float* to, const float* from, Index length) {
  if (length >= Width) {
    std::memcpy(to, from, 4 * Width);
    std::memcpy(to + length - Width, from + length - Width, 4 * Width);
  } else if constexpr (Width > 1) {
    copy_few<Width / 2>(to, from, length);
  }
}

// For the short rows of small images, where a call of memcpy costs more than the copy.
template <class To, class From>
JND_INLINE void copy(To* to, const From* from, Index length) {
  if (length >= kLanes) {
    for (Index i = 0; i < length - kLanes; i += kLanes) {
      store(to + i, load(from + i));
      asm("");  // Keeps the compiler from turning the loop back into that call.
    }
    store(to + length - kLanes, load(from + length - kLanes));
  } else if constexpr (kHasMasks || sizeof(To) != sizeof(From)) {
    Part{length}.store(to, Part{length}.load(from));
  } else {
    copy_few<kLanes / 2>(to, from, length);
  }
}
JND_INLINE void copy(float* to, const float* from, Index length) { copy<>(to, from, length); }

// The even or the odd lanes of two vectors.
template <int First>
struct Alternate {
  static constexpr int at(int i) { return 2 * i + First; }
};

// The even lanes of a vector, then the odd lanes of one that begins on its last lane.
struct EveryOther {
  static constexpr int at(int i) { return 2 * i + (2 * i >= kLanes); }
};

// Each lane of the lower half of a vector, twice.
struct Doubled {
  static constexpr int at(int i) { return i / 2; }
};

template <class T>
JND_INLINE void gather(float* to, const T* from, Index step, Index length) {
  if (step == 1) return copy(to, from, length);
  if (step == 2 && length >= kLanes) {
    auto move = [&](Index i) {
      store(to + i, shuffle<EveryOther>(load(from + 2 * i), load(from + 2 * i + kLanes - 1)));
    };
    for (Index i = 0; i < length - kLanes; i += kLanes) move(i);
    move(length - kLanes);
  } else if (step == 2 && kHasMasks) {
    const uint32_t lanes = (1u << 2 * length) / 3;
    const Vec upper = load_lanes(from + kLanes, lanes >> kLanes);
    Part{length}.store(to, shuffle<Alternate<0>>(load_lanes(from, lanes), upper));
  } else if constexpr (sizeof(T) == 4) {
    for (Index i = 0; i < length; i++) to[i] = from[i * step];
  } else {
    sweep(length, [&](Index i, auto lanes) {
      T picked[kLanes] = {};
      for (Index j = 0; j < std::min(kLanes, length - i); j++) picked[j] = from[(i + j) * step];
      lanes.store(to + i, load(picked));
    });
  }
}

template <class T>
JND_INLINE void scatter(T* to, Index step, const float* from, Index length) {
  if (step == 1) return copy(to, from, length);
  if (step == 2 && kHasMasks) {
    for (Index i = 0; i < length; i += kLanes / 2) {
      const Part some{std::min(kLanes / 2, length - i)};
      store_lanes(to + 2 * i, shuffle<Doubled>(some.load(from + i), Vec{}),
                  (1u << 2 * some.count) / 3);
    }
  } else if constexpr (sizeof(T) == 4) {
    for (Index i = 0; i < length; i++) to[i * step] = from[i];
  } else {
    sweep(length, [&](Index i, auto lanes) {
      T rounded[kLanes];
      store(rounded, lanes.load(from + i));
      for (Index j = 0; j < std::min(kLanes, length - i); j++) to[(i + j) * step] = rounded[j];
    });
  }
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
