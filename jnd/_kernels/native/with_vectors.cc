// The engine that every processor has: multiply-adds of float32 vectors.
#include "tiles.h"

namespace jnd {
namespace {

// B's bfloat16s are widened in the registers, which halves what is read.
struct Pairs : tiles::Floats32 {
  static constexpr int kTerms = 2, kDepth = 2;
  static JND_INLINE Vec right(Vec words, int term) {
    return (Vec)(term ? (Bits)words & 0xffff0000u : (Bits)words << 16);
  }
};

constexpr Engine kByFloats{Format::kFloats, Format::kFloats, kTileRows, 1,
                           tiles::multiply<tiles::Floats32>};
constexpr Engine kByPairs{Format::kFloats, Format::kPairs, kTileRows, 2, tiles::multiply<Pairs>};

}  // namespace

const Engine* with_vectors(Format right) {
  return right == Format::kPairs ? &kByPairs : &kByFloats;
}

}  // namespace jnd
