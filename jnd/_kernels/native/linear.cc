// The steps of a linear layer that XLA is slow at. Its products of large matrices are not.
#include "moves.h"
#include "runtime.h"

namespace jnd {
namespace {

constexpr Index kStep = 2 * kLanes;

struct Pair {
  Vec first, second;
};

JND_INLINE Pair load_pair(const float* p) { return {load(p), load(p + kLanes)}; }

// A bfloat16 is the upper half of a float. This gives the even elements, then the odd ones.
JND_INLINE Pair load_pair(const uint16_t* p) {
  Bits bits;
  std::memcpy(&bits, p, sizeof bits);
  return {(Vec)(bits << 16), (Vec)(bits & 0xffff0000u)};
}

template <class Weight>
struct Product {
  const float* x;  // In the order of `load_pair`, with rows padded to whole steps.
  const Weight* weight;
  float* y;
  Index rows, depth, outputs;

  template <int Rows, int Outputs>
  void tile(Index row, Index output) const {
    Vec sums[Rows][Outputs] = {};
    const Index pitch = round_up(depth, kStep);
    const auto step = [&](Index k, const Weight* from, Index distance) {
      JND_UNROLL
      for (int j = 0; j < Outputs; j++) {
        const Pair w = load_pair(from + j * distance);
        JND_UNROLL
        for (int i = 0; i < Rows; i++) {
          const Pair left = load_pair(x + (row + i) * pitch + k);
          sums[i][j] += left.first * w.first;
          sums[i][j] += left.second * w.second;
        }
      }
    };
    const Weight* first = weight + output * depth;
    const bool last = output + 2 * Outputs > outputs;
    const Weight* next = last ? first : first + Outputs * depth;
    Index k = 0;
    for (; k + kStep <= depth; k += kStep) {
      JND_UNROLL
      for (size_t byte = 0; byte < Outputs * kStep * sizeof(Weight); byte += 64) {
        __builtin_prefetch(next + k * Outputs + byte / sizeof(Weight));
      }
      step(k, first + k, depth);
    }
    if (k < depth) {
      Weight ends[Outputs][kStep] = {};
      for (int j = 0; j < Outputs; j++) {
        std::memcpy(ends[j], first + j * depth + k, (depth - k) * sizeof(Weight));
      }
      step(k, ends[0], kStep);
    }
    JND_UNROLL
    for (int i = 0; i < Rows * Outputs; i++) {
      y[(row + i / Outputs) * outputs + output + i % Outputs] = sum(sums[i / Outputs][i % Outputs]);
    }
  }

  template <int Outputs>
  void column(Index output) const {
    Index row = 0;
    for (; row + 2 <= rows; row += 2) tile<2, Outputs>(row, output);
    if (row < rows) tile<1, Outputs>(row, output);
  }

  void run(const Threads& threads) const {
    threads.run_range(ceil_div(outputs, 4), depth * (rows + 1) / 2, [&](Index begin, Index end) {
      Index output = 4 * begin;
      end = std::min(4 * end, outputs);
      for (; output + 4 <= end; output += 4) column<4>(output);
      for (; output < end; output++) column<1>(output);
    });
  }
};

}  // namespace

// x @ weight.T for an x of few rows, as in decoding. The time goes into reading the weights, so
// they are read once, in order, and in the precision in which they are stored. Inputs: x (...,
// depth), and the weight (outputs, depth) in float32 or bfloat16.
void few_rows(const Call& call) {
  const Array &x = call.inputs[0], &weight = call.inputs[1];
  const Index depth = weight.shape[1], rows = x.size() / depth, pitch = round_up(depth, kStep);
  const bool halves = weight.element_bytes == 2;
  const Scratch left(rows * pitch);
  fill(left, rows * pitch, 0);
  for (Index i = 0; i < rows; i++) {
    const float* from = x.floats() + i * depth;
    if (!halves) copy(left + i * pitch, from, depth);
    for (Index k = 0; halves && k < depth; k++) {
      left[i * pitch + k / kStep * kStep + k % 2 * kLanes + k % kStep / 2] = from[k];
    }
  }
  float* y = call.outputs[0].floats();
  if (halves) {
    const auto* data = static_cast<const uint16_t*>(weight.data);
    Product<uint16_t>{left, data, y, rows, depth, weight.shape[0]}.run(call.threads);
  } else {
    Product<float>{left, weight.floats(), y, rows, depth, weight.shape[0]}.run(call.threads);
  }
}

// Inputs: x (..., columns). Outputs: a matrix (columns, rows).
void transposed(const Call& call) {
  const Index columns = call.outputs[0].shape[0], rows = call.outputs[0].shape[1];
  const Index tall = ceil_div(rows, 128), wide = ceil_div(columns, 128), pitch = row_pitch(128);
  call.threads.run_range(tall * wide, 128 * 128, [&](Index begin, Index end) {
    // Both arrays are touched in long runs, and only this square is walked across.
    const Scratch square(128 * pitch);
    for (Index i = begin; i < end; i++) {
      const Range down(rows, tall, i / wide, 16), across(columns, wide, i % wide, 16);
      transpose(square, pitch, call.inputs[0].floats() + down.begin * columns + across.begin,
                columns, down.size, across.size);
      for (Index j = 0; j < across.size; j++) {
        copy(call.outputs[0].floats() + (across.begin + j) * rows + down.begin, square + j * pitch,
             down.size);
      }
    }
  });
}

}  // namespace jnd
