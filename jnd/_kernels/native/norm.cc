// Normalisation. The variance takes a second pass, since E[x^2] - E[x]^2 cancels for a large mean.
#include <cmath>

#include "epilogue.h"
#include "moves.h"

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

struct Statistics {
  float mean, inverse;

  JND_INLINE Statistics(const float* x, Index n, bool centred, float eps)
      : mean(centred ? sum_of(x, n) / n : 0),
        inverse(1 / std::sqrt(float(squares_about(mean, x, n) / n) + eps)) {}
};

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

  // Calls f(row, offset in the array, length) for each piece of each row.
  template <class F>
  JND_INLINE void each_piece(Index set, F f) const {
    for (Index i = 0, row = set * set_step; i < rows; i++, row += row_step) {
      for (Index j = 0; j < length; j += kPiece)
        f(row, row * length + j, std::min(kPiece, length - j));
    }
  }
};

}  // namespace

// Each set's mean and variance are outputs too. With 0 groups it is batch norm.
JND_KERNEL(channel_norm) {
  const Floats x = call.floats("x");
  const Epilogue epilogue(call);
  const Widened weight(call.array("weight")), bias(call.array("bias"));
  float *means = call.array("mean").float32(), *variances = call.array("variance").float32();
  const Sets sets(call.array("x"), call.integer("groups"));
  const float eps = call.real("eps");
  call.threads.run_range(sets.count, sets.size(), [&](Index begin, Index end) {
    const Scratch spare(kPiece), others(2 * kPiece);
    for (Index set = begin; set < end; set++) {
      // Each piece's squares are about its own mean, and are moved to the mean so far.
      double sum = 0, squares = 0, count = 0;
      sets.each_piece(set, [&](Index, Index at, Index n) {
        const float* from = (x + at).view(spare, n);
        const double own = sum_of(from, n) / n, apart = count ? own - sum / count : 0;
        squares += squares_about(own, from, n) + apart * apart * count * n / (count + n);
        sum += own * n, count += n;
      });
      const float mean = means[set] = sum / count, variance = variances[set] = squares / count;
      const float inverse = 1 / std::sqrt(variance + eps);
      sets.each_piece(set, [&](Index row, Index at, Index n) {
        const Index c = row % sets.channels;
        sweep(n, [=, from = (x + at).view(spare, n), to = &spare[0]](Index i, auto lanes) {
          lanes.store(to + i, lanes.load(from + i) - mean);
        });
        (epilogue + at).write(spare, n, {weight[c] * inverse}, {bias[c]}, others);
      });
    }
  });
}

// `dweight` and `dbias` have each sample's share. Any residual comes before the activation.
JND_KERNEL(channel_norm_backward) {
  const Epilogue epilogue(call, "dx");
  const Floats x = call.floats("x"), dy = call.floats("dy"), dx = epilogue.result;
  const Floats dresidual = call.floats("dresidual");
  // The gradient before the activation, which is the residual's too.
  const Floats inner = dresidual ? dresidual : epilogue.is_plain() ? dy : dx;
  const Widened weight(call.array("weight")), bias(call.array("bias"));
  const float *means = call.array("mean").float32(), *variances = call.array("variance").float32();
  float *dweights = call.array("dweight").float32(), *dbiases = call.array("dbias").float32();
  const Sets sets(call.array("x"), call.integer("groups"));
  const float eps = call.real("eps");
  call.threads.run_range(sets.count, sets.size(), [&](Index begin, Index end) {
    const Scratch spare(kPiece), other(kPiece), third(kPiece);
    for (Index set = begin; set < end; set++) {
      const float mean = means[set], inverse = 1 / std::sqrt(variances[set] + eps);
      double along_ones = 0, along_x = 0, dweight = 0, dbias = 0;
      sets.each_piece(set, [&](Index row, Index at, Index n) {
        const Index c = row % sets.channels;
        const float *from = (x + at).view(spare, n), *grad = (dy + at).view(other, n);
        if (!epilogue.is_plain()) {
          const float* residual = (epilogue.residual + at).view(third, n);
          sweep(n, [=, to = &third[0], scale = weight[c] * inverse, shift = bias[c]](Index i,
                                                                                     auto lanes) {
            const Vec y = (lanes.load(from + i) - mean) * scale + shift;
            lanes.store(to + i, residual ? y + lanes.load(residual + i) : y);
          });
          float* to = (inner + at).room(other);
          epilogue.differentiate(to, third, grad, n);
          (inner + at).keep(grad = to, n);
        }
        dweight += inverse * total(n, [=](Index i, auto lanes) {
                     return lanes.load(grad + i) * (lanes.load(from + i) - mean);
                   });
        dbias += sum_of(grad, n);
        if (at + n < (row + 1) * sets.length) return;
        along_x += dweight * weight[c], along_ones += dbias * weight[c];
        dweights[row] = std::exchange(dweight, 0), dbiases[row] = std::exchange(dbias, 0);
      });
      const float tilt = along_x * inverse * inverse / sets.size();
      const float level = along_ones * inverse / sets.size();
      sets.each_piece(set, [&](Index row, Index at, Index n) {
        const float *from = (x + at).view(spare, n), *grad = (inner + at).view(other, n);
        const float scale = weight[row % sets.channels] * inverse;
        float* to = (dx + at).room(spare);
        sweep(n, [=](Index i, auto lanes) {
          const Vec centred = lanes.load(from + i) - mean;
          lanes.store(to + i, lanes.load(grad + i) * scale - centred * tilt - level);
        });
        (dx + at).keep(to, n);
      });
    }
  });
}

// With a residual, it normalises the sum of that and x, which is an output too.
JND_KERNEL(row_norm) {
  const Floats x = call.floats("x"), y = call.floats("y");
  const Floats residual = call.floats("residual"), sum = call.floats("sum");
  const Widened weight(call.array("weight")), bias(call.array("bias"));
  const Index n = call.array("weight").size();
  const bool centred = call.integer("centred");
  const float eps = call.real("eps");
  call.threads.run_range(call.array("x").size() / n, n, [&](Index begin, Index end) {
    const Scratch spare(n), other(n);
    for (Index at = begin * n; at < end * n; at += n) {
      const float* row = (x + at).view(spare, n);
      if (residual) {
        float* both = (sum + at).room(spare);
        sweep(n, [=, more = (residual + at).view(other, n)](Index i, auto lanes) {
          lanes.store(both + i, lanes.load(row + i) + lanes.load(more + i));
        });
        (sum + at).keep(both, n);
        row = both;
      }
      const Statistics s(row, n, centred, eps);
      float* to = (y + at).room(spare);
      sweep(n, [=, weight = &weight[0], bias = &bias[0]](Index i, auto lanes) {
        const Vec unit = (lanes.load(row + i) - s.mean) * s.inverse;
        lanes.store(to + i, unit * lanes.load(weight + i) + lanes.load(bias + i));
      });
      (y + at).keep(to, n);
    }
  });
}

JND_KERNEL(row_norm_backward) {
  const Floats xs = call.floats("x"), dys = call.floats("dy"), dxs = call.floats("dx");
  const Widened widened(call.array("weight"));
  const float* weight = widened;
  const Index n = call.array("weight").size(), count = call.array("x").size() / n;
  const bool centred = call.integer("centred");
  const float eps = call.real("eps");
  // Each job sums a share of the weight's and the bias's gradients.
  const Index shares = std::min(ceil_div(count, 32), 8 * call.threads.count());
  const Scratch dweights(shares * n), dbiases(shares * n);
  call.threads.run(shares, [&](Index share) {
    const Scratch spare(n), other(n), dweight(n), dbias(n);
    fill(dweight, n, 0);
    fill(dbias, n, 0);
    const Range rows(count, shares, share);
    for (Index at = rows.begin * n; at < rows.end() * n; at += n) {
      const float *x = (xs + at).view(spare, n), *dy = (dys + at).view(other, n);
      float* dx = (dxs + at).room(spare);
      const Statistics s(x, n, centred, eps);
      const auto unit = [=](Index i, auto lanes) {
        return (lanes.load(x + i) - s.mean) * s.inverse;
      };
      const auto grad = [=](Index i, auto lanes) {
        return lanes.load(dy + i) * lanes.load(weight + i);
      };
      const float level = centred ? total(n, grad) / n : 0;
      const float tilt =
          total(n, [=](Index i, auto lanes) { return grad(i, lanes) * unit(i, lanes); }) / n;
      sweep(n, [=, dweight = &dweight[0], dbias = &dbias[0]](Index i, auto lanes) {
        const Vec u = unit(i, lanes), g = lanes.load(dy + i);
        lanes.store(dx + i, (grad(i, lanes) - u * tilt - level) * s.inverse);
        lanes.store(dweight + i, lanes.load(dweight + i) + g * u);
        lanes.store(dbias + i, lanes.load(dbias + i) + g);
      });
      (dxs + at).keep(dx, n);
    }
    copy(dweights + share * n, dweight, n);
    copy(dbiases + share * n, dbias, n);
  });
  add_shares(call.threads, call.floats("dweight"), dweights, shares, n);
  add_shares(call.threads, call.floats("dbias"), dbiases, shares, n);
}

}  // namespace jnd
