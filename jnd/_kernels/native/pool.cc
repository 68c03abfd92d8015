// Max pooling. As in torch, the first of equal values wins, and the last NaN beats them all.
#include "planes.h"

namespace jnd {
namespace {

// Each channel of each sample is a sample of its own, of one channel.
Geometry pooling(const Array& source, const Array& target, const Index* window) {
  Geometry g(source, target, window, false);
  g.batch = g.source_channels = g.target_channels = 1;
  return g;
}

}  // namespace

JND_KERNEL(max_pool) {
  const Array &x = call.array("x"), &y = call.array("y");
  const Floats source = x.floats(), target = y.floats();
  const Geometry g = pooling(x, y, call.integers("window"));
  const Blocks blocks(g.positions(), 2048);
  const Index images = x.shape[0] * x.shape[1];
  call.threads.run_range(images, g.source_size, [&](Index begin, Index end) {
    for (Index b = 0; b < blocks.count(); b++) {
      const Planes planes(g, blocks[b]);
      const Placement placement(g, blocks[b], planes.steps);
      const std::vector<Index> offsets = planes.offsets(1);
      const Scratch packed(planes.room(1)), largest(round_up(planes.span, kLanes));
      planes.pad(packed, 1, -kInfinity);
      for (Index image = begin; image < end; image++) {
        planes.pack(packed, source + image * g.source_size, 1);
        for (Index p = 0; p < planes.span; p += kLanes) {
          Vec best = splat(-kInfinity);
          Ints not_a_number{};
          for (Index offset : offsets) {
            const Vec value = load(packed + offset + p);
            best = value > best ? value : best;
            not_a_number |= value != value;
          }
          store(largest + p, (Vec)((Ints)best | not_a_number));  // All bits set is a NaN.
        }
        placement.write(target + image * g.target_size, largest);
      }
    }
  });
}

// An image of x has under 2^31 elements.
JND_KERNEL(max_pool_backward) {
  const Array &x = call.array("x"), &dy = call.array("dy");
  const Floats source = x.floats(), gradient = dy.floats(), result = call.floats("dx");
  const Geometry g = pooling(x, dy, call.integers("window"));
  // Half precision is rounded once, so each image is one block.
  const Blocks blocks(g.positions(), result.is_half() ? g.target_size : 2048);
  // Each element's number from 1, which packed like an image tells where each tap reads.
  const Scratch numbers(g.source_size);
  for (int32_t i = 1; i <= g.source_size; i++) std::memcpy(numbers + (i - 1), &i, 4);
  call.threads.run_range(x.shape[0] * x.shape[1], g.source_size, [&](Index begin, Index end) {
    const Scratch spare(result.is_half() ? g.source_size : 0);
    for (Index b = 0; b < blocks.count(); b++) {
      const Planes planes(g, blocks[b]);
      const Placement placement(g, blocks[b], planes.steps);
      const std::vector<Index> offsets = planes.offsets(1);
      const Scratch packed(planes.room(1)), places(planes.room(1)), grads(planes.span);
      std::vector<int32_t> winners(round_up(planes.span, kLanes));
      planes.pad(packed, 1, -kInfinity);
      planes.pad(places, 1);
      planes.pack(places, numbers, 1);
      for (Index image = begin; image < end; image++) {
        planes.pack(packed, source + image * g.source_size, 1);
        for (Index p = 0; p < planes.span; p += kLanes) {
          Vec best = splat(-kInfinity);
          Ints winner{};
          for (Index offset : offsets) {
            const Vec value = load(packed + offset + p);
            const Ints wins = (value > best) | (value != value) | (winner == 0);
            best = wins ? value : best;
            winner = wins ? (Ints)load(places + offset + p) : winner;
          }
          std::memcpy(&winners[p], &winner, sizeof winner);
        }
        const Floats own = result + image * g.source_size;
        float* dx = own.room(spare);
        if (b == 0) fill(dx, g.source_size, 0);
        placement.read(grads, gradient + image * g.target_size);
        for (const Run run : placement.runs()) {
          for (Index i = run.scratch; i < run.scratch + run.length; i++) {
            if (winners[i]) dx[winners[i] - 1] += grads[i];
          }
        }
        own.keep(dx, g.source_size);
      }
    }
  });
}

}  // namespace jnd
