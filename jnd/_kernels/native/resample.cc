// Resampling, where each new position is made of a few old ones.
#include "moves.h"
#include "runtime.h"

namespace jnd {
namespace {

enum class Gives { kSums, kGradient, kWinners };

// A row of indices may end with negative ones, which read nothing.
struct Taps {
  const int32_t* index;
  const float* weight;
  Index positions, count;
  Gives gives;

  // Each position of `from` and `to` is a row of `width`.
  JND_INLINE void apply(float* to, Index length, const float* from, Index width) const {
    if (gives == Gives::kGradient) fill(to, length * width, 0);
    for (Index p = 0; p < positions; p++) {
      const int32_t* places = index + p * count;
      Index taps = count;
      while (taps && places[taps - 1] < 0) taps--;
      sweep(width, [=, gives = gives, weights = weight, first = p * count](Index i, auto lanes) {
        if (gives == Gives::kGradient) {
          const Vec gradient = lanes.load(from + p * width + i);
          for (Index t = 0; t < taps; t++) {
            float* at = to + places[t] * width + i;
            lanes.store(at, lanes.load(at) + weights[first + t] * gradient);
          }
        } else if (gives == Gives::kSums) {
          Vec total{};
          for (Index t = 0; t < taps; t++)
            total += weights[first + t] * lanes.load(from + places[t] * width + i);
          lanes.store(to + p * width + i, total);
        } else {
          Vec best = splat(-kInfinity);
          Ints winner = Ints{} + places[0];
          for (Index t = 0; t < taps; t++) {
            const Vec value = lanes.load(from + places[t] * width + i);
            const Ints wins = (value > best) | (value != value);
            best = wins ? value : best;
            winner = wins ? Ints{} + places[t] : winner;
          }
          lanes.store(to + p * width + i, (Vec)winner);
        }
      });
    }
  }
};

}  // namespace

// Along one axis. `index` and `weights` have a row for each new position. Winners are the bits of
// int32s.
JND_KERNEL(resample) {
  const Array &x = call.array("x"), &y = call.array("y"), &index = call.array("index");
  const Widened weights(call.array("weights"));
  const Taps taps{index.int32(), weights, index.shape[0], index.shape[1],
                  Gives(call.choice("gives", {"sums", "gradient", "winners"}))};
  const Index axis = call.integer("axis"), before = x.shape[axis], after = y.shape[axis];
  const Index inner = x.size(axis + 1), outer = x.size() / x.size(axis);
  const Floats source = x.floats(), target = y.floats();
  // Along the last axis, a vector takes one element from each of several rows.
  const Index width = inner > 1 ? inner : kLanes, rows = width / inner;
  call.threads.run_range(
      ceil_div(outer, rows), (before + after) * width, [&](Index begin, Index end) {
        const Scratch widened(source.is_half() * before * width),
            results(target.is_half() * after * width);
        const Scratch from(inner > 1 ? 0 : before * width), to(inner > 1 ? 0 : after * width);
        for (Index row = begin * rows; row < end * rows; row += rows) {
          const Index count = std::min(rows, outer - row);
          const float* given =
              (source + row * before * inner).view(widened, count * before * inner);
          const Floats place = target + row * after * inner;
          float* made = place.room(results);
          if (inner > 1) {
            taps.apply(made, after, given, inner);
          } else {
            transpose(from, kLanes, given, before, count, before);
            taps.apply(to, after, from, kLanes);
            transpose(made, after, to, kLanes, after, count);
          }
          place.keep(made, count * after * inner);
        }
      });
}

// Sampling planes, (N, C, length), at points of each sample's own. `index` and `weights` are
// (N, taps, points), and an index of -1 reads zero. With `transposed` it spreads `x` instead.
JND_KERNEL(sample) {
  const Array &x = call.array("x"), &y = call.array("y"), &index = call.array("index");
  const bool transposed = call.integer("transposed");
  const Index points = index.shape[2], length = (transposed ? y : x).shape[2], all = index.size(1);
  const float *source = x.float32(), *weights = call.array("weights").float32();
  const int32_t* indices = index.int32();
  float* target = y.float32();
  call.threads.run_range(x.shape[0] * x.shape[1], 2 * all, [&](Index begin, Index end) {
    const Scratch padded(length + 1);
    float* plane = padded + 1;
    for (Index i = begin; i < end; i++) {
      const int32_t* places = indices + i / x.shape[1] * all;
      const float* factors = weights + i / x.shape[1] * all;
      fill(padded, transposed ? length + 1 : 1, 0);
      if (!transposed) copy(plane, source + i * length, length);
      for (Index t = 0; t < all; t += points) {
        if (transposed) {
          for (Index p = 0; p < points; p++)
            plane[places[t + p]] += factors[t + p] * source[i * points + p];
          continue;
        }
        float* __restrict sums = target + i * points;
        for (Index p = 0; p < points; p++)
          sums[p] = (t ? sums[p] : 0) + factors[t + p] * plane[places[t + p]];
      }
      if (transposed) copy(target + i * length, plane, length);
    }
  });
}

JND_KERNEL(sample_weight_gradient) {
  const Array &x = call.array("x"), &index = call.array("index");
  const Index channels = x.shape[1], length = x.shape[2], points = index.shape[2];
  const float *source = x.float32(), *dy = call.array("dy").float32();
  const int32_t* indices = index.int32();
  float* target = call.array("dweights").float32();
  call.threads.run_range(
      x.shape[0] * index.shape[1], channels * points, [&](Index begin, Index end) {
        for (Index row = begin; row < end; row++) {
          const int32_t* places = indices + row * points;
          float* __restrict sums = target + row * points;
          fill(sums, points, 0);
          for (Index c = row / index.shape[1] * channels, last = c + channels; c < last; c++) {
            for (Index p = 0; p < points; p++)
              sums[p] += dy[c * points + p] * source[c * length + std::max(places[p], 0)];
          }
          for (Index p = 0; p < points; p++) sums[p] = places[p] < 0 ? 0 : sums[p];
        }
      });
}

}  // namespace jnd
