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

// Inputs: the source. Settings: the window.
void max_pool(const Call& call) {
  const Array &x = call.inputs[0], &y = call.outputs[0];
  const Geometry g = pooling(x, y, call.ints);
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
        planes.pack(packed, x.floats() + image * g.source_size, 1);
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
        placement.write(y.floats() + image * g.target_size, largest);
      }
    }
  });
}

// Inputs: the source, whose images have under 2^31 elements, and the target's gradient.
void max_pool_backward(const Call& call) {
  const Array &x = call.inputs[0], &dy = call.inputs[1];
  const Geometry g = pooling(x, dy, call.ints);
  const Blocks blocks(g.positions(), 2048);
  // Each element's number from 1, which packed like an image tells where each tap reads.
  const Scratch numbers(g.source_size);
  for (int32_t i = 1; i <= g.source_size; i++) std::memcpy(numbers + (i - 1), &i, 4);
  call.threads.run_range(x.shape[0] * x.shape[1], g.source_size, [&](Index begin, Index end) {
    for (Index b = 0; b < blocks.count(); b++) {
      const Planes planes(g, blocks[b]);
      const Placement placement(g, blocks[b], planes.steps);
      const std::vector<Index> offsets = planes.offsets(1);
      const Scratch packed(planes.room(1)), places(planes.room(1));
      std::vector<int32_t> winners(round_up(planes.span, kLanes));
      planes.pad(packed, 1, -kInfinity);
      planes.pad(places, 1);
      planes.pack(places, numbers, 1);
      for (Index image = begin; image < end; image++) {
        planes.pack(packed, x.floats() + image * g.source_size, 1);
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
        float* dx = call.outputs[0].floats() + image * g.source_size;
        const float* slopes = dy.floats() + image * g.target_size;
        if (b == 0) fill(dx, g.source_size, 0);
        for (const Run run : placement.runs()) {
          for (Index i = 0; i < run.length; i++) {
            if (const int32_t winner = winners[run.scratch + i]) {
              dx[winner - 1] += slopes[run.array + i];
            }
          }
        }
      }
    }
  });
}

}  // namespace jnd
