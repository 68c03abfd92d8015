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

// Four channels side by side, so that one read serves them all.
using Four = float __attribute__((vector_size(16)));

void interleave(Four* to, const float* rows, Index count, Index length) {
  const auto at = [=](Index row, Index i) { return row < count ? rows[row * length + i] : 0; };
  for (Index i = 0; i < length; i++) to[i] = Four{rows[i], at(1, i), at(2, i), at(3, i)};
}

void separate(float* rows, const Four* from, Index count, Index length) {
  for (Index row = 0; row < count; row++, rows += length) {
    for (Index i = 0; i < length; i++) rows[i] = reinterpret_cast<const float*>(from + i)[row];
  }
}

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
// (N, taps, points), and an index of -1 reads zero. With dy, y is the gradient of x, and `dweights`
// has a share for each four channels.
JND_KERNEL(sample) {
  const Array &x = call.array("x"), &index = call.array("index");
  const Index channels = x.shape[1], length = x.shape[2], fours = ceil_div(channels, 4);
  const Index points = index.shape[2], all = index.size(1);
  const float *source = x.float32(), *weights = call.array("weights").float32();
  const float* dy = call.array("dy").float32();
  const int32_t* indices = index.int32();
  float *y = call.array("y").float32(), *dweights = call.array("dweights").float32();
  call.threads.run_range(x.shape[0] * fours, 2 * all, [&](Index begin, Index end) {
    const Scratch room(4 * (2 * length + 2 + points));
    Four *plane = reinterpret_cast<Four*>(&room[0]) + 1, *dplane = plane + length + 1;
    Four* sums = dplane + length;
    for (Index job = begin; job < end; job++) {
      const Index sample = job / fours, first = sample * channels + job % fours * 4;
      const Index count = std::min<Index>(4, (sample + 1) * channels - first);
      const int32_t* places = indices + sample * all;
      const float* factors = weights + sample * all;
      plane[-1] = Four{};
      if (!dy || dweights) interleave(plane, source + first * length, count, length);
      if (!dy) {
        std::fill_n(sums, points, Four{});
        for (Index t = 0; t < all; t += points) {
          for (Index p = 0; p < points; p++) sums[p] += factors[t + p] * plane[places[t + p]];
        }
        separate(y + first * points, sums, count, points);
        continue;
      }
      interleave(sums, dy + first * points, count, points);
      std::fill_n(dplane - 1, length + 1, Four{});
      for (Index t = 0; t < all; t += points) {
        for (Index p = 0; p < points; p++) dplane[places[t + p]] += factors[t + p] * sums[p];
        for (Index p = 0; dweights && p < points; p++) {
          const Four terms = sums[p] * plane[places[t + p]];
          dweights[job * all + t + p] = (terms[0] + terms[1]) + (terms[2] + terms[3]);
        }
      }
      separate(y + first * length, dplane, count, length);
    }
  });
}

}  // namespace jnd
