// The engine for AVX512-BF16, whose multiply-add takes a pair of bfloat16s in each lane.
#include "tiles.h"

namespace jnd {

#if (defined(__AVX512BF16__) || defined(JND_EMULATED)) && JND_LANES == 16
namespace {

struct Dots {
  static constexpr int kTerms = 1, kDepth = 2;
  static JND_INLINE Vec left(const float* p) {
    uint32_t pair;
    std::memcpy(&pair, p, sizeof pair);
    return (Vec)(Bits{} | pair);
  }
  static JND_INLINE Vec right(Vec words, int) { return words; }
  static JND_INLINE Vec add(Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};

constexpr Engine kDots{Format::kPairs, Format::kPairs, kTileRows, 2, tiles::multiply<Dots>};

}  // namespace

const Engine* with_avx512_bf16() { return &kDots; }
#else
const Engine* with_avx512_bf16() { return nullptr; }
#endif

}  // namespace jnd
