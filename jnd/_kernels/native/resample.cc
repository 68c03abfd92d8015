// Resampling one axis, where each new position is a weighted sum of a few old ones.
#include "moves.h"
#include "runtime.h"

namespace jnd {
namespace {

struct Taps {
  const int32_t* index;
  const float* weight;
  Index positions, count;
  bool transposed;

  // Each position of `from` and `to` is a row of `width`.
  JND_INLINE void apply(float* to, Index length, const float* from, Index width) const {
    if (transposed) fill(to, length * width, 0);
    for (Index p = 0; p < positions; p++) {
      const int32_t* places = index + p * count;
      const float* weights = weight + p * count;
      sweep(width, [=, count = count, transposed = transposed](Index i, auto lanes) {
        if (transposed) {
          const Vec slope = lanes.load(from + p * width + i);
          for (Index t = 0; t < count; t++) {
            float* at = to + places[t] * width + i;
            lanes.store(at, lanes.load(at) + weights[t] * slope);
          }
        } else {
          Vec total{};
          for (Index t = 0; t < count; t++) {
            total += weights[t] * lanes.load(from + places[t] * width + i);
          }
          lanes.store(to + p * width + i, total);
        }
      });
    }
  }
};

}  // namespace

// Inputs: x, and each new position's indices and weights.
// Settings: whether to apply the transpose, and the axis.
void resample(const Call& call) {
  const Array &x = call.inputs[0], &y = call.outputs[0], &index = call.inputs[1];
  const Taps taps{static_cast<const int32_t*>(index.data), call.inputs[2].floats(), index.shape[0],
                  index.shape[1], call.ints[0] != 0};
  const Index axis = call.ints[1], before = x.shape[axis], after = y.shape[axis];
  const Index inner = x.size(axis + 1), outer = x.size() / x.size(axis);
  if (inner > 1) {
    call.threads.run_range(outer, (before + after) * inner, [&](Index begin, Index end) {
      for (Index i = begin; i < end; i++) {
        taps.apply(y.floats() + i * after * inner, after, x.floats() + i * before * inner, inner);
      }
    });
    return;
  }
  // Along the last axis, a vector takes one element from each of several rows.
  const Index bands = ceil_div(outer, kLanes);
  call.threads.run_range(bands, (before + after) * kLanes, [&](Index begin, Index end) {
    const Scratch from(before * kLanes), to(after * kLanes);
    for (Index row = begin * kLanes; row < end * kLanes; row += kLanes) {
      const Index rows = std::min(kLanes, outer - row);
      transpose(from, kLanes, x.floats() + row * before, before, rows, before);
      taps.apply(to, after, from, kLanes);
      transpose(y.floats() + row * after, after, to, kLanes, after, rows);
    }
  });
}

}  // namespace jnd
