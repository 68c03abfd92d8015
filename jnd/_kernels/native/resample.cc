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

// Pads images of `rows` rows. `down` and `across` give the old place of each new row and column,
// and the old columns begin at `left`. With `transposed`, x is the padded one and is summed back.
JND_KERNEL(border) {
  const Array &x = call.array("x"), &y = call.array("y");
  const bool transposed = call.integer("transposed");
  const int32_t *down = call.array("down").int32(), *across = call.array("across").int32();
  const Array& old = transposed ? y : x;
  const Index rows = call.integer("rows"), width = old.shape[old.rank - 1], size = rows * width;
  const Index tall = call.array("down").size(), wide = call.array("across").size();
  const Index left = call.integer("left");
  const Floats source = x.floats(), target = y.floats();
  call.threads.run_range(old.size() / size, tall * wide / 2, [&](Index begin, Index end) {
    const Scratch spare(source.is_half() * size), line(wide);
    for (Index image = begin; image < end; image++) {
      float* sums = transposed ? (target + image * size).room(spare) : nullptr;
      if (transposed) fill(sums, size, 0);
      for (Index i = 0, at = image * tall * wide; i < tall; i++, at += wide) {
        if (!transposed) {
          (source + (image * size + down[i] * width)).typed([&](auto* from) {
            auto* to = reinterpret_cast<decltype(from)>(target.words()) + at;
            std::copy_n(from, width, to + left);
            for (Index j = 0; j < left; j++) to[j] = from[across[j]];
            for (Index j = left + width; j < wide; j++) to[j] = from[across[j]];
          });
          continue;
        }
        const float* from = (source + at).view(line, wide);
        float* to = sums + down[i] * width;
        sweep(width, [=](Index j, auto lanes) {
          lanes.store(to + j, lanes.load(to + j) + lanes.load(from + left + j));
        });
        for (Index j = 0; j < left; j++) to[across[j]] += from[j];
        for (Index j = left + width; j < wide; j++) to[across[j]] += from[j];
      }
      if (transposed) (target + image * size).keep(sums, size);
    }
  });
}

// y[to[i]] += weights[i] * x[source[i]]. Each job keeps to its own rows of y.
JND_KERNEL(add_rows) {
  const Array& y = call.array("y");
  const int32_t *source = call.array("source").int32(), *to = call.array("to").int32();
  const float* weights = call.array("weights").float32();
  const Index count = call.array("to").size(), width = y.shape[1], jobs = call.threads.count();
  float* target = y.float32();
  call.floats("x").typed([&](const auto* x) {
    call.threads.run(jobs, [&](Index job) {
      const Range own(y.shape[0], jobs, job);
      fill(target + own.begin * width, own.size * width, 0);
      for (Index i = 0; i < count; i++) {
        if (to[i] < own.begin || to[i] >= own.end()) continue;
        prefetch(x + source[std::min(i + 8, count - 1)] * width, width * sizeof *x);
        sweep(width, [row = x + source[i] * width, sums = target + to[i] * width,
                      weight = weights[i]](Index k, auto lanes) {
          lanes.store(sums + k, lanes.load(sums + k) + weight * lanes.load(row + k));
        });
      }
    });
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
