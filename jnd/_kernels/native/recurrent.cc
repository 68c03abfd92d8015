// The time loop of a recurrent layer. Each thread takes some of the batch through every step.
#include "functions.h"
#include "gemm.h"
#include "moves.h"
#include "runtime.h"

namespace jnd {
namespace {

// In the order of CELLS in recurrent.py.
enum class Cell { kLstm, kGru, kTanh, kRelu };

// A matrix that is used at every step, cut once into panels that are read straight through.
class Panels {
 public:
  static constexpr Index kWidth = 64;

  Panels(const Threads& threads, Strided matrix, Index depth, Index columns)
      : depth_(depth), columns_(columns), data_(depth * round_up(columns, kWidth)) {
    threads.run(ceil_div(columns, kWidth), [&](Index panel) {
      const Index first = panel * kWidth, width = std::min(kWidth, columns - first);
      float* to = data_ + first * depth;
      if (width < kWidth) fill(to, depth * kWidth, 0);
      if (matrix.column_step > 1) {
        transpose(to, kWidth, matrix.data + matrix.column(first), matrix.column_step, width, depth);
      } else {
        for (Index k = 0; k < depth; k++) copy(to + k * kWidth, matrix.row(k) + first, width);
      }
    });
  }

  void multiply(Strided left, Index rows, Target result) const {
    for (Index j = 0; j < columns_; j += kWidth) {
      for (Index k = 0; k < depth_; k += 128) {
        gemm({rows, std::min(kWidth, columns_ - j), std::min<Index>(128, depth_ - k)},
             Strided{left.data + k, left.row_step},
             Strided{data_ + j * depth_ + k * kWidth, kWidth},
             {result.data + j, result.pitch, result.add || k});
      }
    }
  }

 private:
  const Index depth_, columns_;
  const Scratch data_;
};

// Inputs: the input's share of the gates (T, B, gates), the first h and c (B, H), the weight
// (gates, H), and perhaps booleans (T, B) that say which steps count.
// Settings: the cell, and whether time runs backwards.
struct Sequence {
  const float *from_input, *first_h, *first_c;
  const uint8_t* live;
  Index steps, batch, gates, hidden;
  Cell cell;
  bool reverse;

  explicit Sequence(const Call& call)
      : from_input(call.inputs[0].floats()),
        first_h(call.inputs[1].floats()),
        first_c(call.inputs[2].floats()),
        live(static_cast<const uint8_t*>(call.inputs[4].data)),
        steps(call.inputs[0].shape[0]),
        batch(call.inputs[0].shape[1]),
        gates(call.inputs[0].shape[2]),
        hidden(call.inputs[1].shape[1]),
        cell(Cell(call.ints[0])),
        reverse(call.ints[1]) {}

  Index row(Index step, Index sample) const {
    return (reverse ? steps - 1 - step : step) * batch + sample;
  }
  // The state with which a step begins.
  const float* before(const float* first, const float* all, Index step, Index sample) const {
    return step ? all + row(step - 1, sample) * hidden : first + sample * hidden;
  }
};

}  // namespace

// A further input: the bias. Outputs: h and c after each step, and the state's share of the gates.
void recurrence(const Call& call) {
  const Sequence s(call);
  const Index n = s.hidden, pitch = row_pitch(s.gates);
  const float* bias = call.inputs[5].floats();
  float *all_h = call.outputs[0].floats(), *all_c = call.outputs[1].floats();
  const Panels weight(call.threads, {call.inputs[3].floats(), 1, n}, n, s.gates);
  const Index jobs = std::min(s.batch, call.threads.count());
  call.threads.run(jobs, [&](Index job) {
    const Range samples(s.batch, jobs, job);
    const Scratch products(samples.size * pitch);
    for (Index step = 0; step < s.steps; step++) {
      weight.multiply({s.before(s.first_h, all_h, step, samples.begin), n}, samples.size,
                      {products, pitch});
      for (Index b = samples.begin; b < samples.end(); b++) {
        const Index row = s.row(step, b);
        const float *x = s.from_input + row * s.gates, *old_h = s.before(s.first_h, all_h, step, b);
        const float* old_c = all_c ? s.before(s.first_c, all_c, step, b) : nullptr;
        float *h = all_h + row * n, *c = all_c ? all_c + row * n : nullptr;
        float* own = call.outputs[2].floats() + row * s.gates;
        sweep(s.gates, [&, from = products + (b - samples.begin) * pitch](Index i, auto lanes) {
          lanes.store(own + i, lanes.load(from + i) + lanes.load(bias + i));
        });
        if (s.live && !s.live[row]) {
          copy(h, old_h, n);
          if (c) copy(c, old_c, n);
          continue;
        }
        sweep(n, [&](Index i, auto lanes) {
          const auto gate = [&](Index k) {
            return lanes.load(x + k * n + i) + lanes.load(own + k * n + i);
          };
          if (s.cell == Cell::kLstm) {
            const Vec kept = sigmoid(gate(1)) * lanes.load(old_c + i);
            const Vec cell = kept + sigmoid(gate(0)) * tanh(gate(2));
            lanes.store(c + i, cell);
            lanes.store(h + i, sigmoid(gate(3)) * tanh(cell));
          } else if (s.cell == Cell::kGru) {
            const Vec recalled = sigmoid(gate(0)) * lanes.load(own + 2 * n + i);
            const Vec fresh = tanh(lanes.load(x + 2 * n + i) + recalled);
            lanes.store(h + i, fresh + sigmoid(gate(1)) * (lanes.load(old_h + i) - fresh));
          } else {
            lanes.store(h + i, s.cell == Cell::kTanh ? tanh(gate(0)) : relu(gate(0)));
          }
        });
      }
    }
  });
}

// Further inputs: the three outputs of `recurrence`, and the gradients of h and perhaps c.
// Outputs: the gradients of the input's share of the gates, of the state's share where that
// differs, and of the first h and c.
void recurrence_backward(const Call& call) {
  const Sequence s(call);
  const Index n = s.hidden, pitch = row_pitch(n);
  const float *all_h = call.inputs[5].floats(), *all_c = call.inputs[6].floats();
  const float* all_dc = call.inputs[9].floats();
  float* all_dx = call.outputs[0].floats();
  float* all_down = s.cell == Cell::kGru ? call.outputs[1].floats() : all_dx;
  const Panels weight(call.threads, {call.inputs[3].floats(), n, 1}, s.gates, n);
  const Index jobs = std::min(s.batch, call.threads.count());
  call.threads.run(jobs, [&](Index job) {
    const Range samples(s.batch, jobs, job);
    const Scratch carried_h(samples.size * pitch), carried_c(samples.size * pitch);
    fill(carried_h, samples.size * pitch, 0);
    fill(carried_c, samples.size * pitch, 0);
    for (Index step = s.steps - 1; step >= 0; step--) {
      for (Index b = samples.begin; b < samples.end(); b++) {
        const Index row = s.row(step, b);
        const float *x = s.from_input + row * s.gates,
                    *own = call.inputs[7].floats() + row * s.gates;
        float *dx = all_dx + row * s.gates, *down = all_down + row * s.gates;
        float* next_h = carried_h + (b - samples.begin) * pitch;
        float* next_c = carried_c + (b - samples.begin) * pitch;
        const bool live = !s.live || s.live[row];
        if (!live) {
          fill(dx, s.gates, 0);
          fill(down, s.gates, 0);
        }
        sweep(n, [&](Index i, auto lanes) {
          const auto gate = [&](Index k) {
            return lanes.load(x + k * n + i) + lanes.load(own + k * n + i);
          };
          const auto set = [&](Index k, Vec slope) {
            lanes.store(dx + k * n + i, slope);
            lanes.store(down + k * n + i, slope);
          };
          Vec dh = load(next_h + i) + lanes.load(call.inputs[8].floats() + row * n + i);
          Vec dc = load(next_c + i) + (all_dc ? lanes.load(all_dc + row * n + i) : Vec{});
          if (!live) {
            // The state passed through unchanged, and so do its gradients.
          } else if (s.cell == Cell::kLstm) {
            const Vec in = sigmoid(gate(0)), keep = sigmoid(gate(1)), fresh = tanh(gate(2));
            const Vec out = sigmoid(gate(3)), shown = tanh(lanes.load(all_c + row * n + i));
            dc += dh * out * (1.0f - shown * shown);
            set(0, dc * fresh * in * (1.0f - in));
            set(1, dc * lanes.load(s.before(s.first_c, all_c, step, b) + i) * keep * (1.0f - keep));
            set(2, dc * in * (1.0f - fresh * fresh));
            set(3, dh * shown * out * (1.0f - out));
            dc *= keep;
            dh = Vec{};
          } else if (s.cell == Cell::kGru) {
            const Vec reset = sigmoid(gate(0)), keep = sigmoid(gate(1));
            const Vec recalled = lanes.load(own + 2 * n + i);
            const Vec fresh = tanh(lanes.load(x + 2 * n + i) + reset * recalled);
            const Vec old = lanes.load(s.before(s.first_h, all_h, step, b) + i);
            const Vec slope = dh * (1.0f - keep) * (1.0f - fresh * fresh);
            set(0, slope * recalled * reset * (1.0f - reset));
            set(1, dh * (old - fresh) * keep * (1.0f - keep));
            lanes.store(dx + 2 * n + i, slope);
            lanes.store(down + 2 * n + i, slope * reset);
            dh *= keep;
          } else {
            const Vec h = lanes.load(all_h + row * n + i);
            set(0, s.cell == Cell::kTanh ? dh * (1.0f - h * h) : h <= 0.0f ? Vec{} : dh);
            dh = Vec{};
          }
          store(next_h + i, dh);
          store(next_c + i, dc);
        });
      }
      weight.multiply({all_down + s.row(step, samples.begin) * s.gates, s.gates}, samples.size,
                      {carried_h, pitch, true});
    }
    for (Index i = 0, b = samples.begin; i < samples.size; i++, b++) {
      copy(call.outputs[2].floats() + b * n, carried_h + i * pitch, n);
      if (all_c) copy(call.outputs[3].floats() + b * n, carried_c + i * pitch, n);
    }
  });
}

}  // namespace jnd
