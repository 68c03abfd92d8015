// Work that goes along each row in order, which XLA does slowly: sorting, sums, distances.
#include "functions.h"
#include "moves.h"
#include "runtime.h"

namespace jnd {
namespace {

// Integers in the floats' order, where NaN is the largest and the two zeros are equal.
JND_INLINE Bits ranks_of(Vec x) {
  const Bits bits = (Bits)x << 1 == 0 ? Bits{} : (Bits)x;
  return (Bits)(x != x) | (bits ^ ((Bits)((Ints)bits >> 31) | 1u << 31));
}

// The least rank of each `kStretch` elements shows whether any of them can be among the first.
constexpr Index kStretch = 4 * kLanes;

JND_INLINE uint32_t least_of(const Bits* ranks) {
  const auto lesser = [](Bits a, Bits b) { return a < b ? a : b; };
  const Bits least = lesser(lesser(ranks[0], ranks[1]), lesser(ranks[2], ranks[3]));
  return largest((Ints)(least ^ ~0u >> 1))[0] ^ ~0u >> 1;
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
  call.threads.run_range(
      x.size() / length, (count > 1 ? 16 : 1) * length, [&](Index begin, Index end) {
        const Scratch widened(source.is_half() * length);
        const Index stretches = ceil_div(length, kStretch);
        std::vector<Bits> ranks(4 * stretches, ~Bits{});
        std::vector<uint32_t> least(stretches), sorted;
        std::vector<uint64_t> keys, spare;
        for (Index row = begin; row < end; row++) {
          const float* values = (source + row * length).view(widened, length);
          sweep(length, [&](Index i, auto lanes) {
            ranks[i / kLanes] = ~(Bits)lanes.keep((Vec) ~(ranks_of(lanes.load(values + i)) ^ flip));
          });
          for (Index s = 0; s < stretches; s++) least[s] = least_of(&ranks[4 * s]);
          uint32_t limit = ~0u;  // At least `count` ranks are no larger.
          if (count <= stretches) {
            sorted = least;
            std::nth_element(sorted.begin(), sorted.begin() + count - 1, sorted.end());
            limit = sorted[count - 1];
          }
          keys.clear();
          for (Index s = 0; s < stretches; s++) {
            const Index end = least[s] <= limit ? std::min(length, (s + 1) * kStretch) : 0;
            for (Index i = s * kStretch; i < end; i++) {
              const uint64_t rank = ranks[i / kLanes][i % kLanes];
              if (rank <= limit) keys.push_back(rank << 32 | i);
            }
          }
          if (keys.size() < 32 || 32 * count < Index(keys.size())) {
            std::partial_sort(keys.begin(), keys.begin() + count, keys.end());
          } else {
            spare.resize(keys.size());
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

// From each row of x to each later one, the sum of the differences' squares or sizes. With dy, y is
// the gradient of x.
JND_KERNEL(pair_sums) {
  const Array& x = call.array("x");
  const Index n = x.shape[0], width = x.shape[1], pitch = row_pitch(n + 4 * kLanes);
  const float* dy = call.array("dy").float32();
  float* y = call.array("y").float32();
  const bool squares = call.integer("squares");
  const auto pair = [n](Index i, Index j) { return i * (2 * n - i - 3) / 2 + j - 1; };
  const Scratch columns(width * pitch);
  fill(columns, width * pitch, 0);
  transpose(columns, pitch, x.float32(), width, n, width);
  call.threads.run_range(n, n * width / kLanes, [&](Index begin, Index end) {
    const Scratch row(pitch);
    for (Index i = begin; i < end; i++) {
      if (dy) {
        for (Index j = 0; j < pitch; j++)
          row[j] = j == i || j >= n ? 0 : dy[j < i ? pair(j, i) : pair(i, j)];
        for (Index k = 0; k < width; k++) {
          const float* column = columns + k * pitch;
          Vec sums[4] = {};
          for (Index j = 0; j < n;) {
            JND_UNROLL
            for (int v = 0; v < 4; v++, j += kLanes) {
              const Vec apart = column[i] - load(column + j);
              sums[v] += load(row + j) * (squares ? apart : sign(apart));
            }
          }
          y[i * width + k] = (1 + squares) * sum(sums[0] + sums[1] + sums[2] + sums[3]);
        }
        continue;
      }
      for (Index j = i + 1; j < n; j += 4 * kLanes) {
        Vec sums[4] = {};
        for (const float* column = columns; column < columns + width * pitch; column += pitch) {
          JND_UNROLL
          for (int v = 0; v < 4; v++) {
            const Vec apart = column[i] - load(column + j + v * kLanes);
            sums[v] += squares ? apart * apart : abs(apart);
          }
        }
        JND_UNROLL
        for (int v = 0; v < 4; v++) store(row + j + v * kLanes, sums[v]);
      }
      copy(y + pair(i, i + 1), row + i + 1, n - i - 1);
    }
  });
}

}  // namespace jnd
