// Integer dot products, by the best instruction that the processor has.
#pragma once

#include "simd.h"

#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

namespace jnd {

// In each lane, a sum of up to 32 products of a code of `Width` bits with a signed byte. `add`
// takes four codes in each lane, and the same four bytes for all. Where `kCentred`, a code counts
// as 128 less.
template <int Width>
struct Dots {
  Ints sums;

#if defined(__AVX512VNNI__) && JND_LANES == 16
  static constexpr bool kCentred = false;
  JND_INLINE void add(Bits codes, int32_t bytes) {
    sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, _mm512_set1_epi32(bytes));
  }
#elif defined(__AVXVNNI__) && JND_LANES == 8
  static constexpr bool kCentred = false;
  JND_INLINE void add(Bits codes, int32_t bytes) {
    sums = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, _mm256_set1_epi32(bytes));
  }
#elif defined(__AVX2__) && JND_LANES >= 8
#define JND_SUMS_IN_HALVES
  static constexpr bool kCentred = Width == 8;
  // Calls f on each 256 bits of the vectors.
  template <class F>
  static JND_INLINE Ints by_parts(Ints a, Bits b, F f) {
    __m256i left[kLanes / 8], right[kLanes / 8];
    std::memcpy(left, &a, sizeof a);
    std::memcpy(right, &b, sizeof b);
    JND_UNROLL
    for (int i = 0; i < kLanes / 8; i++) left[i] = f(left[i], right[i]);
    std::memcpy(&a, left, sizeof a);
    return a;
  }
  static JND_INLINE __m256i widened(__m256i halves) {
    return _mm256_madd_epi16(halves, _mm256_set1_epi16(1));
  }
  // The instruction sums pairs in 16 bits, which hold 16 products with codes of 4 bits. They hold
  // two with wider codes only if the signs are moved to the bytes.
  JND_INLINE void add(Bits codes, int32_t bytes) {
    sums = by_parts(sums, codes, [x = _mm256_set1_epi32(bytes)](__m256i sum, __m256i w) {
      if (Width == 8) {
        w = _mm256_xor_si256(w, _mm256_set1_epi8(-128));
        const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
        sum = _mm256_add_epi32(sum, widened(pairs));
      } else {
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(w, x));
      }
      asm("" : "+x"(sum));  // The compiler would put the sums off, and run out of registers.
      return sum;
    });
  }
  JND_INLINE Ints total() const {
    return Width == 8 ? sums
                      : by_parts(sums, Bits{}, [](__m256i x, __m256i) { return widened(x); });
  }
#elif defined(__ARM_FEATURE_DOTPROD) && JND_LANES == 4
  static constexpr bool kCentred = Width == 8;
  JND_INLINE void add(Bits codes, int32_t bytes) {
    const Bits centred = kCentred ? codes ^ 0x80808080u : codes;
    sums = (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)centred, (int8x16_t)vdupq_n_s32(bytes));
  }
#else
  static constexpr bool kCentred = false;
  JND_INLINE void add(Bits codes, int32_t bytes) {
    JND_UNROLL
    for (int i = 0; i < 32; i += 8) sums += (Ints)(codes >> i & 255) * int32_t(int8_t(bytes >> i));
  }
#endif

#ifndef JND_SUMS_IN_HALVES
  JND_INLINE Ints total() const { return sums; }
#endif
};

}  // namespace jnd
