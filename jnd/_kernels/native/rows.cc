// Work that goes along each row in order, which XLA does slowly: sorting and running sums.
#include "runtime.h"

namespace jnd {
namespace {

// An integer in the float's order, where NaN is the largest and the two zeros are equal.
JND_INLINE uint32_t rank_of(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return x != x ? ~0u : !(bits << 1) ? 1u << 31 : bits >> 31 ? ~bits : bits | 1u << 31;
}

// By their upper halves, a byte at a time. Equal ones keep their order.
void sort_by_digits(std::vector<uint64_t>& keys, std::vector<uint64_t>& spare) {
  for (int shift = 32; shift < 64; shift += 8) {
    uint32_t starts[257] = {};
    for (uint64_t key : keys) starts[(key >> shift & 255) + 1]++;
    for (int i = 0; i < 256; i++) starts[i + 1] += starts[i];
    for (uint64_t key : keys) spare[starts[key >> shift & 255]++] = key;
    keys.swap(spare);
  }
}

}  // namespace

// The first of the indices that sort each row: as many as a row of `order` has.
JND_KERNEL(order) {
  const Array &x = call.array("x"), &order = call.array("order");
  const Index length = x.shape[x.rank - 1], count = order.shape[x.rank - 1];
  const uint32_t flip = call.integer("descending") ? ~0u : 0;
  const Floats source = x.floats();
  int32_t* target = order.int32();
  call.threads.run_range(x.size() / length, 16 * length, [&](Index begin, Index end) {
    const Scratch widened(source.is_half() * length);
    std::vector<uint64_t> keys(length), spare(length);
    for (Index row = begin; row < end; row++) {
      const float* values = (source + row * length).view(widened, length);
      for (Index i = 0; i < length; i++) keys[i] = uint64_t(rank_of(values[i]) ^ flip) << 32 | i;
      if (length < 32 || 32 * count < length) {
        std::partial_sort(keys.begin(), keys.begin() + count, keys.end());
      } else {
        sort_by_digits(keys, spare);
      }
      for (Index i = 0; i < count; i++) target[row * count + i] = uint32_t(keys[i]);
    }
  });
}

// The total is a double, as in torch.
JND_KERNEL(running_sum) {
  const Array& x = call.array("x");
  const Index length = x.shape[x.rank - 1], step = call.integer("reverse") ? -1 : 1;
  const float* source = x.float32();
  float* target = call.array("y").float32();
  call.threads.run_range(x.size() / length, 4 * length, [&](Index begin, Index end) {
    for (Index row = begin; row < end; row++) {
      double total = 0;
      for (Index n = 0, i = row * length + (step < 0) * (length - 1); n < length; n++, i += step)
        target[i] = total += source[i];
    }
  });
}

}  // namespace jnd
