// The time loop of a recurrent layer. Threads share out the hidden units, and then the samples.
#include "functions.h"
#include "moves.h"
#include "product.h"

namespace jnd {
namespace {

enum class Cell { kLstm, kGru, kTanh, kRelu };

// The arrays are (steps, batch, ...). `from_input` and `from_hidden` are the two shares of the
// gates, `all_h` and `all_c` the states after each step, and `live` says which steps count.
struct Sequence {
  Floats from_input, from_hidden, first_h, first_c, all_h, all_c, weight;
  const uint8_t* live;
  Index steps, batch, hidden, gates;
  Cell cell;
  bool reverse;
  Precision precision;
  Index unit_parts, sample_parts;

  explicit Sequence(const Call& call)
      : from_input(call.floats("from_input")),
        from_hidden(call.floats("from_hidden")),
        first_h(call.floats("first_h")),
        first_c(call.floats("first_c")),
        all_h(call.floats("h")),
        all_c(call.floats("c")),
        weight(call.floats("weight")),
        live(call.array("live").booleans()),
        steps(call.array("h").shape[0]),
        batch(call.array("h").shape[1]),
        hidden(call.array("h").shape[2]),
        gates(call.array("weight").shape[0] / hidden),
        cell(Cell(call.choice("cell", {"lstm", "gru", "tanh", "relu"}))),
        reverse(call.integer("reverse")),
        precision(precision_for(call, from_input)) {
    // Sharing out the units keeps each thread's weights in its cache, but they wait for each other
    // at every step. That pays for large weights or few samples, if a step has work enough.
    const Index threads = call.threads.count(), weights = gates * hidden * hidden;
    const Index wanted =
        std::max(ceil_div(2 * weights, cache_floats(2)), ceil_div(threads * kTileRows, batch));
    unit_parts = std::max<Index>(
        1, std::min({wanted, threads, hidden / kPanel, weights * (batch + 3) >> 17}));
    sample_parts = std::min(batch, threads / unit_parts);
  }

  Range units(Index part) const { return Range(hidden, unit_parts, part, kPanel); }
  Index row(Index step, Index sample) const {
    return (reverse ? steps - 1 - step : step) * batch + sample;
  }
  // The state with which a step begins.
  Floats before(Floats first, Floats all, Index step, Index sample) const {
    return step ? all + row(step - 1, sample) * hidden : first + sample * hidden;
  }
  // These move some units of each gate, between a row of an array and rows of `pitch`.
  void read_gates(float* to, Index pitch, Floats array, Index row, Range units) const {
    for (Index k = 0; k < gates; k++)
      (array + ((row * gates + k) * hidden + units.begin)).read(to + k * pitch, units.size);
  }
  void write_gates(const float* from, Index pitch, Floats array, Index row, Range units) const {
    for (Index k = 0; k < gates; k++)
      (array + ((row * gates + k) * hidden + units.begin)).write(from + k * pitch, units.size);
  }

  // Lists what a step touches of arrays that have `runs` runs of units for each sample.
  void fetch(Ahead& ahead, std::initializer_list<Floats> arrays, Index runs, Index step,
             Range samples, Range units) const {
    if (step < 0) return;
    for (const Floats array : arrays) {
      ahead.add(array + (row(step, samples.begin) * runs * hidden + units.begin), units.size,
                runs * samples.size, hidden);
    }
  }

  // Calls f(step, part of the units, samples) for all of them, a step at a time.
  template <class F>
  void run(const Threads& threads, Index count, F f) const {
    threads.run(sample_parts, [&](Index i) {
      threads.run_steps(count, unit_parts, [&](Index job) {
        f(job / unit_parts, job % unit_parts, Range(batch, sample_parts, i));
      });
    });
  }
};

// The weight is used at every step, so it is packed once: `blocks` matrices for each part of the
// units.
class Weights {
 public:
  // `matrix(units, block)` has a column for each of the units.
  template <class F>
  Weights(const Threads& threads, const Sequence& s, Index blocks, Index depth, F matrix)
      : s_(s),
        blocks_(blocks),
        depth_(depth),
        engine_(&engine_for({s.batch / s.sample_parts, s.hidden / s.unit_parts, depth}, s.precision,
                            s.weight.type())),
        each_(engine_->right_room(kPanel, depth)),
        room_(blocks * ceil_div(s.hidden, kPanel) * each_),
        packed_(s.unit_parts * blocks) {
    for (Index k = 0; k < s.unit_parts * blocks; k++)
      matrices_.push_back(matrix(s.units(k / blocks), k % blocks));
    threads.run(packed_.size(), [&](Index k) {
      const Range units = s.units(k / blocks);
      const Index panel = k % blocks * ceil_div(s.hidden, kPanel) + units.begin / kPanel;
      packed_[k] = engine_->pack_right(matrices_[k], units.size, depth, room_ + panel * each_);
    });
  }

  // The blocks' results lie `apart` floats from each other.
  void multiply(Index part, const Matrix& a, Index rows, Target c, Index apart) const {
    const Scratch room(engine_->left_room(rows, depth_));
    const Words left = engine_->pack_left(a, rows, depth_, room);
    const Index columns = s_.units(part).size;
    for (Index k = part * blocks_; k < (part + 1) * blocks_; k++, c.data += apart) {
      if (!left.data ||
          !packed_[k].data) {  // There is an infinity or a NaN, which cannot be split.
        gemm_by(*with_vectors(Format::kFloats), {rows, columns, depth_}, a, matrices_[k], c);
        continue;
      }
      for (Index j = 0; j < columns;
           j += 4 * kPanel) {  // Each block then serves all rows from cache.
        Words right = packed_[k];
        right.data += j / kPanel * right.step;
        engine_->multiply({rows, std::min(4 * kPanel, columns - j), depth_}, left, right,
                          {c.data + j, c.pitch, c.add, nullptr, c.ahead});
      }
    }
  }

 private:
  const Sequence& s_;
  const Index blocks_, depth_;
  const Engine* engine_;
  const Index each_;  // The room for a panel.
  const Scratch room_;
  std::vector<Matrix> matrices_;
  std::vector<Words> packed_;
};

}  // namespace

JND_KERNEL(recurrence) {
  const Sequence s(call);
  const Index n = s.hidden, pitch = row_pitch(n);
  const Widened bias(call.array("bias"));
  const Weights weights(call.threads, s, s.gates, n, [&](Range units, Index gate) {
    return Matrix{s.weight + (gate * n + units.begin) * n, n, true};
  });
  // The states stay in float32 from step to step. Each step reads one h and writes the other.
  const Scratch states(3 * s.batch * pitch);
  fill(states, 3 * s.batch * pitch, 0);
  const auto state = [&](Index which, Index sample) {
    return states + (which * s.batch + sample) * pitch;
  };
  for (Index b = 0; b < s.batch; b++) {
    (s.first_h + b * n).read(state(0, b), n);
    if (s.first_c) (s.first_c + b * n).read(state(2, b), n);
  }
  s.run(call.threads, s.steps, [&](Index step, Index part, Range samples) {
    const Range units = s.units(part);
    const Index width = round_up(units.size, kPanel), apart = row_pitch(s.gates * width);
    const Scratch products(samples.size * apart), given(s.gates * width);
    if (units.size < width) fill(given, s.gates * width, 0);
    Ahead ahead(samples.size * s.gates * units.size * n);
    s.fetch(ahead, {s.from_input, s.from_hidden}, s.gates, step, samples, units);
    s.fetch(ahead, {s.all_h, s.all_c}, 1, step, samples, units);
    weights.multiply(part, {state(step % 2, samples.begin), pitch}, samples.size,
                     {products, apart, false, nullptr, &ahead}, width);
    for (Index b = samples.begin; b < samples.end(); b++) {
      const Index row = s.row(step, b);
      const float *x = given, *old = state(step % 2, b) + units.begin;
      float *own = products + (b - samples.begin) * apart,
            *h = state(1 - step % 2, b) + units.begin;
      float* c = state(2, b) + units.begin;
      for (Index k = 0; k < s.gates; k++) {
        sweep(units.size,
              [to = own + k * width, from = bias + k * n + units.begin](Index i, auto lanes) {
                store(to + i, load(to + i) + lanes.load(from + i));
              });
      }
      if (s.from_hidden) s.write_gates(own, width, s.from_hidden, row, units);
      s.read_gates(given, width, s.from_input, row, units);
      for (Index i = 0; i < units.size; i += kLanes) {
        const auto gate = [&](Index k) {
          return load(x + k * width + i) + load(own + k * width + i);
        };
        if (!s.live[row]) {
          store(h + i, load(old + i));
        } else if (s.cell == Cell::kLstm) {
          const Vec cell = sigmoid(gate(1)) * load(c + i) + sigmoid(gate(0)) * tanh(gate(2));
          store(c + i, cell);
          store(h + i, sigmoid(gate(3)) * tanh(cell));
        } else if (s.cell == Cell::kGru) {
          const Vec fresh =
              tanh(load(x + 2 * width + i) + sigmoid(gate(0)) * load(own + 2 * width + i));
          store(h + i, fresh + sigmoid(gate(1)) * (load(old + i) - fresh));
        } else {
          store(h + i, s.cell == Cell::kTanh ? tanh(gate(0)) : relu(gate(0)));
        }
      }
      (s.all_h + (row * n + units.begin)).write(h, units.size);
      if (s.all_c) (s.all_c + (row * n + units.begin)).write(c, units.size);
    }
  });
}

// `dfrom_hidden` is absent where it equals `dfrom_input`, which is for all cells but the GRU.
JND_KERNEL(recurrence_backward) {
  const Sequence s(call);
  const Index n = s.hidden, pitch = row_pitch(n), depth = s.gates * n,
              gate_pitch = row_pitch(depth);
  const Floats all_dh = call.floats("dh"), all_dc = call.floats("dc");
  const Floats dinput = call.floats("dfrom_input"), dhidden = call.floats("dfrom_hidden");
  const Floats dfirst_h = call.floats("dfirst_h"), dfirst_c = call.floats("dfirst_c");
  const Weights weights(call.threads, s, 1, depth,
                        [&](Range units, Index) { return Matrix{s.weight + units.begin, n}; });
  // The gradients of h and c, and those of the state's share of the gates in two steps running.
  const Scratch carried(2 * s.batch * pitch), passed(2 * s.batch * gate_pitch);
  fill(carried, 2 * s.batch * pitch, 0);
  s.run(call.threads, s.steps + 1, [&](Index turn, Index part, Range samples) {
    const Range units = s.units(part);
    const Index step = s.steps - 1 - turn, width = round_up(units.size, kPanel);
    const auto passing = [&](Index turn, Index b) {
      return passed + (turn % 2 * s.batch + b) * gate_pitch;
    };
    if (turn) {
      Ahead ahead(samples.size * units.size * depth);
      s.fetch(ahead, {s.from_input, s.from_hidden, dinput, dhidden}, s.gates, step, samples, units);
      s.fetch(ahead, {all_dh, all_dc}, 1, step, samples, units);
      s.fetch(ahead, {s.all_c ? s.all_c : s.all_h}, 1, step - 1, samples, units);
      weights.multiply(
          part, {passing(turn - 1, samples.begin), gate_pitch}, samples.size,
          {carried + samples.begin * pitch + units.begin, pitch, true, nullptr, &ahead}, 0);
    }
    // The gates' two shares, which become their gradients, and then four more rows.
    const Scratch rows(12 * width);
    fill(rows, 12 * width, 0);
    float *x = rows, *own = x + 4 * width, *given_h = own + 4 * width, *given_c = given_h + width;
    float *before = given_c + width, *after = before + width;
    for (Index b = samples.begin; b < samples.end(); b++) {
      float *next_h = carried + b * pitch + units.begin, *next_c = next_h + s.batch * pitch;
      if (step < 0) {
        (dfirst_h + (b * n + units.begin)).write(next_h, units.size);
        if (dfirst_c) (dfirst_c + (b * n + units.begin)).write(next_c, units.size);
        continue;
      }
      const Index row = s.row(step, b), at = row * n + units.begin;
      const Floats first = s.all_c ? s.first_c : s.first_h, all = s.all_c ? s.all_c : s.all_h;
      s.read_gates(x, width, s.from_input, row, units);
      s.read_gates(own, width, s.from_hidden, row, units);
      (all_dh + at).read(given_h, units.size);
      if (all_dc) (all_dc + at).read(given_c, units.size);
      (s.before(first, all, step, b) + units.begin).read(before, units.size);
      (all + at).read(after, units.size);
      for (Index i = 0; i < units.size; i += kLanes) {
        const auto gate = [&](Index k) {
          return load(x + k * width + i) + load(own + k * width + i);
        };
        const auto set = [&](Index k, Vec grad) {
          store(x + k * width + i, grad);
          store(own + k * width + i, grad);
        };
        Vec dh = load(next_h + i) + load(given_h + i), dc = load(next_c + i) + load(given_c + i);
        if (!s.live[row]) {  // The state passed through unchanged, and so do its gradients.
          for (Index k = 0; k < s.gates; k++) set(k, Vec{});
        } else if (s.cell == Cell::kLstm) {
          const Vec in = sigmoid(gate(0)), keep = sigmoid(gate(1)), fresh = tanh(gate(2));
          const Vec out = sigmoid(gate(3)), shown = tanh(load(after + i));
          dc += dh * out * (1.0f - shown * shown);
          set(0, dc * fresh * in * (1.0f - in));
          set(1, dc * load(before + i) * keep * (1.0f - keep));
          set(2, dc * in * (1.0f - fresh * fresh));
          set(3, dh * shown * out * (1.0f - out));
          dc *= keep;
          dh = Vec{};
        } else if (s.cell == Cell::kGru) {
          const Vec reset = sigmoid(gate(0)), keep = sigmoid(gate(1)),
                    recalled = load(own + 2 * width + i);
          const Vec fresh = tanh(load(x + 2 * width + i) + reset * recalled);
          const Vec grad = dh * (1.0f - keep) * (1.0f - fresh * fresh);
          set(0, grad * recalled * reset * (1.0f - reset));
          set(1, dh * (load(before + i) - fresh) * keep * (1.0f - keep));
          set(2, grad);
          store(own + 2 * width + i, grad * reset);
          dh *= keep;
        } else {
          const Vec h = load(after + i);
          set(0, s.cell == Cell::kTanh ? dh * (1.0f - h * h) : h <= 0.0f ? Vec{} : dh);
          dh = Vec{};
        }
        store(next_h + i, dh);
        store(next_c + i, dc);
      }
      s.write_gates(x, width, dinput, row, units);
      if (dhidden) s.write_gates(own, width, dhidden, row, units);
      s.write_gates(own, width, passing(turn, b), 0, units);
    }
  });
}

}  // namespace jnd
