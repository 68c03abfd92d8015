// JAX's random bits. XLA makes a loop of each draw, and those are most of what it takes to compile
// a model with dropout.
#include "runtime.h"

namespace jnd {
namespace {

// Threefry-2x32 with 20 rounds, of the counters (a, b).
JND_INLINE void encrypt(const int32_t* key, Bits& a, Bits& b) {
  constexpr int kTurns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[3] = {uint32_t(key[0]), uint32_t(key[1]),
                            uint32_t(key[0] ^ key[1] ^ 0x1bd11bda)};
  a += keys[0], b += keys[1];
  JND_UNROLL
  for (uint32_t round = 1; round <= 20; round++) {
    const int turn = kTurns[(round - 1) % 8];
    a += b;
    b = (b << turn | b >> (32 - turn)) ^ a;
    if (round % 4 == 0) a += keys[round / 4 % 3], b += keys[(round / 4 + 1) % 3] + round / 4;
  }
}

}  // namespace

JND_KERNEL(fold_in) {
  Bits a{}, b = a + uint32_t(*call.array("number").int32());
  encrypt(call.array("key").int32(), a, b);
  int32_t* folded = call.array("folded").int32();
  folded[0] = a[0], folded[1] = b[0];
}

// y (rows, width) is `scale` where an element's 16 bits are at least `dropped`, and else zero.
JND_KERNEL(dropout_mask) {
  const Array& y = call.array("y");
  const int32_t* key = call.array("key").int32();
  const int32_t dropped = call.integer("dropped");
  const Vec scale = splat(call.real("scale"));
  const Index width = y.shape[1], words = ceil_div(width, 2), runs = ceil_div(words, kLanes);
  float* target = y.float32();
  call.threads.run_range(y.shape[0] * runs, 64, [&](Index begin, Index end) {
    for (Index i = begin, row = i / runs, run = i % runs; i < end; i++) {
      Bits a{}, b;
      for (Index j = 0; j < kLanes; j++) b[j] = j;
      b += uint32_t(row * words + run * kLanes);
      encrypt(key, a, b);
      using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
      Halves halves[2];
      a ^= b;
      std::memcpy(halves, &a, sizeof a);
      Vec factors[2];
      for (int j = 0; j < 2; j++)
        factors[j] = __builtin_convertvector(halves[j], Ints) >= dropped ? scale : Vec{};
      float* to = target + row * width + 2 * run * kLanes;
      if (++run < runs) {
        std::memcpy(to, factors, sizeof factors);
      } else {
        std::memcpy(to, factors, 4 * (width - 2 * (runs - 1) * kLanes));
        row++, run = 0;
      }
    }
  });
}

}  // namespace jnd
