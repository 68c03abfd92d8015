// Normalisation. The variance takes a second pass, since E[x^2] - E[x]^2 cancels for a large mean.
#include <cmath>

#include "moves.h"
#include "runtime.h"

namespace jnd {
namespace {

// The sum of term(position, lanes) over a row. Short sums in floats are added up in a double.
template <class F>
JND_INLINE double total(Index length, F term) {
  double result = 0;
  for (Index i = 0; i < length;) {
    const Index end = std::min(length, i + 256 * kLanes);
    Vec sums[4] = {};
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      JND_UNROLL
      for (int j = 0; j < 4; j++) sums[j] += term(i + j * kLanes, Whole{});
    }
    sweep(end - i, [&](Index j, auto lanes) { sums[0] += lanes.keep(term(i + j, lanes)); });
    result += sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    i = end;
  }
  return result;
}

JND_INLINE double sum_of(const float* x, Index length) {
  return total(length, [&](Index i, auto lanes) { return lanes.load(x + i); });
}

JND_INLINE double squares_about(float mean, const float* x, Index length) {
  return total(length, [&](Index i, auto lanes) {
    const Vec centred = lanes.load(x + i) - mean;
    return centred * centred;
  });
}

// The rows of an NC... array that share statistics: with groups, a group's channels in one
// sample, and without, one channel in every sample.
struct Sets {
  Index channels, length, count, rows, set_step, row_step;

  Sets(const Array& x, Index groups)
      : channels(x.shape[1]),
        length(x.size(2)),
        count(groups ? x.shape[0] * groups : channels),
        rows(groups ? channels / groups : x.shape[0]),
        set_step(groups ? rows : 1),
        row_step(groups ? 1 : channels) {}

  Index size() const { return rows * length; }

  template <class F>
  JND_INLINE void each_row(Index set, F f) const {
    for (Index i = 0; i < rows; i++) f(set * set_step + i * row_step);
  }
};

}  // namespace

// Inputs: x, weight, bias. Outputs: y, and each set's mean and variance.
// Settings: the groups, or 0 for batch norm; epsilon.
void channel_norm(const Call& call) {
  const float *x = call.inputs[0].floats(), *weight = call.inputs[1].floats();
  const float* bias = call.inputs[2].floats();
  const Sets sets(call.inputs[0], call.ints[0]);
  const Index n = sets.length;
  call.threads.run_range(sets.count, sets.size(), [&](Index begin, Index end) {
    for (Index set = begin; set < end; set++) {
      double sum = 0, squares = 0;
      sets.each_row(set, [&](Index row) { sum += sum_of(x + row * n, n); });
      const float mean = call.outputs[1].floats()[set] = sum / sets.size();
      sets.each_row(set, [&](Index row) { squares += squares_about(mean, x + row * n, n); });
      const float variance = call.outputs[2].floats()[set] = squares / sets.size();
      const float inverse = 1 / std::sqrt(variance + call.reals[0]);
      sets.each_row(set, [&](Index row) {
        const float scale = weight[row % sets.channels] * inverse,
                    shift = bias[row % sets.channels];
        const float* from = x + row * n;
        float* to = call.outputs[0].floats() + row * n;
        sweep(n, [=](Index i, auto lanes) {
          lanes.store(to + i, (lanes.load(from + i) - mean) * scale + shift);
        });
      });
    }
  });
}

// Inputs: x, weight, mean, variance, y's gradient.
// Outputs: x's gradient, and each sample's share of the weight's and the bias's.
void channel_norm_backward(const Call& call) {
  const float *x = call.inputs[0].floats(), *weight = call.inputs[1].floats();
  const float* dy = call.inputs[4].floats();
  const Sets sets(call.inputs[0], call.ints[0]);
  const Index n = sets.length;
  call.threads.run_range(sets.count, sets.size(), [&](Index begin, Index end) {
    for (Index set = begin; set < end; set++) {
      const float mean = call.inputs[2].floats()[set];
      const float inverse = 1 / std::sqrt(call.inputs[3].floats()[set] + call.reals[0]);
      double along_ones = 0, along_x = 0;
      sets.each_row(set, [&](Index row) {
        const float *from = x + row * n, *slope = dy + row * n;
        const double dweight = inverse * total(n, [=](Index i, auto lanes) {
                                 return lanes.load(slope + i) * (lanes.load(from + i) - mean);
                               });
        const double dbias = sum_of(slope, n);
        call.outputs[1].floats()[row] = dweight;
        call.outputs[2].floats()[row] = dbias;
        along_x += dweight * weight[row % sets.channels];
        along_ones += dbias * weight[row % sets.channels];
      });
      const float tilt = along_x * inverse * inverse / sets.size();
      const float level = along_ones * inverse / sets.size();
      sets.each_row(set, [&](Index row) {
        const float *from = x + row * n, *slope = dy + row * n;
        const float scale = weight[row % sets.channels] * inverse;
        float* to = call.outputs[0].floats() + row * n;
        sweep(n, [=](Index i, auto lanes) {
          const Vec centred = lanes.load(from + i) - mean;
          lanes.store(to + i, lanes.load(slope + i) * scale - centred * tilt - level);
        });
      });
    }
  });
}

namespace {

struct Statistics {
  float mean, inverse;

  JND_INLINE Statistics(const Call& call, const float* x, Index n)
      : mean(call.ints[0] ? sum_of(x, n) / n : 0),
        inverse(1 / std::sqrt(float(squares_about(mean, x, n) / n) + call.reals[0])) {}
};

}  // namespace

// Inputs: x, weight, bias. Settings: whether to subtract the mean; epsilon.
void row_norm(const Call& call) {
  const float *weight = call.inputs[1].floats(), *bias = call.inputs[2].floats();
  const Index n = call.inputs[1].size();
  call.threads.run_range(call.inputs[0].size() / n, n, [&](Index begin, Index end) {
    for (Index row = begin; row < end; row++) {
      const float* x = call.inputs[0].floats() + row * n;
      float* y = call.outputs[0].floats() + row * n;
      const Statistics s(call, x, n);
      sweep(n, [=](Index i, auto lanes) {
        const Vec unit = (lanes.load(x + i) - s.mean) * s.inverse;
        lanes.store(y + i, unit * lanes.load(weight + i) + lanes.load(bias + i));
      });
    }
  });
}

// Inputs: x, weight, y's gradient.
// Outputs: x's gradient, and shares of the weight's and the bias's, one for each run of rows.
void row_norm_backward(const Call& call) {
  const float* weight = call.inputs[1].floats();
  const Index n = call.inputs[1].size(), shares = call.outputs[1].shape[0];
  call.threads.run(shares, [&](Index share) {
    const Scratch sums(2 * n);
    float *dweight = sums, *dbias = sums + n;
    fill(sums, 2 * n, 0);
    const Range rows(call.inputs[0].size() / n, shares, share);
    for (Index row = rows.begin; row < rows.end(); row++) {
      const float *x = call.inputs[0].floats() + row * n, *dy = call.inputs[2].floats() + row * n;
      float* dx = call.outputs[0].floats() + row * n;
      const Statistics s(call, x, n);
      const auto unit = [=](Index i, auto lanes) {
        return (lanes.load(x + i) - s.mean) * s.inverse;
      };
      const auto slope = [=](Index i, auto lanes) {
        return lanes.load(dy + i) * lanes.load(weight + i);
      };
      const float level = call.ints[0] ? total(n, slope) / n : 0;
      const float tilt =
          total(n, [=](Index i, auto lanes) { return slope(i, lanes) * unit(i, lanes); }) / n;
      sweep(n, [=](Index i, auto lanes) {
        const Vec u = unit(i, lanes), g = lanes.load(dy + i);
        lanes.store(dx + i, (slope(i, lanes) - u * tilt - level) * s.inverse);
        lanes.store(dweight + i, lanes.load(dweight + i) + g * u);
        lanes.store(dbias + i, lanes.load(dbias + i) + g);
      });
    }
    copy(call.outputs[1].floats() + share * n, dweight, n);
    copy(call.outputs[2].floats() + share * n, dbias, n);
  });
}

}  // namespace jnd
