// Convolution and its transpose, as products of filters with planes.
#include "conv.h"

#include <cmath>

#include "functions.h"
#include "gemm.h"

namespace jnd {
namespace {

// The terms that one pass sums. A band of filters this long stays in the first cache.
constexpr Index kDepth = 288;
// The floats of planes, and of partial sums, that stay in the second cache together.
constexpr Index kPlaneFloats = 64 << 10, kSumFloats = 48 << 10;

// The transpose's filters: for each phase, a matrix of its outputs by its inputs and taps.
void transpose_filters(const Convolution& conv, const Array& filters, float* to) {
  const Geometry& g = conv.geometry;
  const Index inputs = conv.inputs(), outputs = conv.outputs();
  std::vector<std::vector<Index>> taps(g.phases());
  for (Index phase = 0; phase < g.phases(); phase++) {
    const auto at = g.split_phase(phase);
    for (const Tap& z : g.axes[0].phases[at[0]]) {
      for (const Tap& y : g.axes[1].phases[at[1]]) {
        for (const Tap& x : g.axes[2].phases[at[2]]) {
          taps[phase].push_back((z.weight * filters.spatial(1) + y.weight) * filters.spatial(2) +
                                x.weight);
        }
      }
    }
  }
  const Index bands = ceil_div(outputs, 16);
  conv.threads.run_range(conv.groups * bands, 16 * inputs * g.taps, [&](Index begin, Index end) {
    for (Index i = begin; i < end; i++) {
      const Index group = i / bands;
      const Range band(outputs, bands, i % bands);
      const float* from = filters.floats() + (group * inputs * outputs + band.begin) * g.taps;
      const Index first = group * outputs + band.begin;
      if (g.taps == 1) {
        transpose(to + first * inputs, inputs, from, outputs, inputs, band.size);
        continue;
      }
      for (Index near = 0; near < inputs; near += 16) {
        float* matrix = to;
        for (const auto& list : taps) {
          const Index count = list.size();
          for (Index o = 0; o < band.size; o++) {
            float* filter = matrix + ((first + o) * inputs + near) * count;
            for (Index c = near; c < std::min(inputs, near + 16); c++) {
              for (Index tap : list) *filter++ = from[(c * outputs + o) * g.taps + tap];
            }
          }
          matrix += g.target_channels * inputs * count;
        }
      }
    }
  });
}

struct Plan {
  Index chunk;         // The input channels of one pass.
  Index most_outputs;  // The output channels of one job.
  Index positions;     // Those of one block.
  bool dense;
};

Plan plan(const Convolution& conv) {
  const Geometry& g = conv.geometry;
  const Index inputs = conv.inputs(), outputs = conv.outputs();
  Plan plan{};
  const Index passes = ceil_div(inputs, std::max<Index>(1, kDepth * g.phases() / g.taps));
  plan.chunk = ceil_div(inputs, passes);

  // Work on positions that are thrown away grows with the outputs. Copying more planes does not.
  const Block sample = Blocks(g.positions(), 192)[0];
  const Index wasted = Planes(g, sample).span - sample.count();
  plan.dense = wasted * outputs > 3 * sample.count() && outputs >= 16;
  const Index copies = ceil_div(Planes(g, sample, plan.dense).pitch, sample.count());
  plan.positions = std::clamp<Index>(kPlaneFloats / (plan.chunk * copies), 96, 2048);
  if (wasted && !plan.dense) {  // The most is wasted between samples.
    plan.positions =
        std::min(plan.positions, g.positions()[1] * g.positions()[2] * g.positions()[3]);
  }
  plan.most_outputs = outputs;
  if (passes > 1) {  // The sums then wait in memory for the next pass.
    const Index waiting = std::min<Index>(outputs, 256) * g.phases();
    plan.positions = std::min(plan.positions, std::max<Index>(96, kSumFloats / waiting));
    plan.most_outputs = 256;
  }
  return plan;
}

// Whether results can go from the registers to the target, a run at a time, with little to spare.
bool writes_directly(const Geometry& g, const Planes& planes, const Placement& placement,
                     const Output& output) {
  Index length = 0;
  for (const Run& run : placement.runs()) {
    if (run.length < 2 * kTileColumns) return false;
    length += round_up(run.length, kLanes);
  }
  return output.clamps() && g.phases() == 1 && 16 * length <= 17 * planes.span;
}

// Where results go: to the channels from `first`, at the offset `at` from each one's start.
Finished destination(const Output& output, Index first, Index at, Target sums) {
  const Output own = output.from(first);
  return {sums,
          own.data + at,
          own.residual ? own.residual + at : nullptr,
          output.channel_size,
          output.scale + first,
          output.shift + first,
          output.low(),
          output.high()};
}

// Calls f(begin, columns) for whole vectors that cover a run. The last overlaps the others.
template <class F>
void in_whole_vectors(Index length, F f) {
  f(0, length / kLanes * kLanes);
  if (length % kLanes) f(length - kLanes, kLanes);
}

// Whether a convolution only mixes channels, of images whose rows do not crowd a few cache sets.
bool reads_in_place(const Geometry& g, const Output& output) {
  for (const Axis& axis : g.axes) {
    if (axis.read_step > 1 || axis.source != axis.target || axis.phases[0].size() != 1 ||
        axis.phases[0][0].offset)
      return false;
  }
  return g.phases() == 1 && output.clamps() && g.source_size >= 12 * kLanes && g.source_size % 512;
}

// Such a one needs no planes: each sample is a matrix of channels by positions.
void pointwise(const Convolution& conv, const float* weights, const Output& output) {
  const Geometry& g = conv.geometry;
  const Index inputs = conv.inputs(), size = g.source_size, matrices = g.batch * conv.groups;
  const Index chunk = ceil_div(inputs, ceil_div(inputs, kDepth));
  const Index most = std::clamp<Index>(kPlaneFloats / chunk, 256, chunk < inputs ? 256 : 2048);
  const Index pieces = conv.threads.parts(matrices, ceil_div(size, most), size / (12 * kLanes));
  const Index parts =
      conv.threads.parts(matrices * pieces, chunk < inputs ? ceil_div(conv.outputs(), 192) : 1,
                         ceil_div(conv.outputs(), 24));
  std::vector<Index> rows(chunk);
  for (Index c = 0; c < chunk; c++) rows[c] = c * size;
  conv.threads.run(matrices * pieces * parts, [&](Index job) {
    const Index matrix = job / parts / pieces, sample = matrix / conv.groups;
    const Range piece(size, pieces, job / parts % pieces, kTileColumns);
    const Range outputs(conv.outputs(), parts, job % parts, kTileRows);
    const Index first = matrix % conv.groups * conv.outputs() + outputs.begin;
    const Index pitch = row_pitch(piece.size), at = sample * g.target_channels * size + piece.begin;
    const Scratch partial(chunk < inputs ? outputs.size * pitch : 0);
    for (Index c = 0; c < inputs; c += chunk) {
      in_whole_vectors(piece.size, [&](Index begin, Index columns) {
        const Sizes sizes{outputs.size, columns, std::min(chunk, inputs - c)};
        const Strided filters{weights + first * inputs + c, inputs};
        const Listed source{conv.source + (matrix * inputs + c) * size + piece.begin + begin,
                            rows.data()};
        const Target sums{partial + round_up(begin, kLanes), pitch, c > 0};
        if (c + chunk < inputs) return gemm(sizes, filters, source, sums);
        gemm(sizes, filters, source, destination(output, first, at + begin, sums));
      });
    }
  });
}

void direct_job(const Convolution& conv, const Plan& plan, const Block& block, Range groups,
                Range outputs, const float* weights, const Output& output) {
  const Geometry& g = conv.geometry;
  const Index inputs = conv.inputs();
  const Planes planes(g, block, plan.dense);
  std::vector<std::vector<Index>> offsets;
  std::vector<Placement> placements;
  for (Index phase = 0; phase < g.phases(); phase++) {
    offsets.push_back(planes.offsets(plan.chunk, phase));
    placements.emplace_back(g, block, planes.steps, phase);
  }
  const bool one_pass = plan.chunk == inputs;
  const bool directly = writes_directly(g, planes, placements[0], output);
  const Index pitch = row_pitch(planes.span), bands = ceil_div(outputs.size, kTileRows);
  const Scratch packed(planes.room(plan.chunk)), spare(pitch);
  const Scratch sums(pitch * (one_pass ? kTileRows : g.phases() * outputs.size));
  planes.pad(packed, plan.chunk);

  for (Index group = groups.begin; group < groups.end(); group++) {
    for (Index c = 0; c < inputs; c += plan.chunk) {
      const Index channels = std::min(plan.chunk, inputs - c);
      const bool last = c + channels == inputs;
      planes.pack(packed, conv.source + (group * inputs + c) * g.source_size, channels);
      for (Index b = 0; b < bands; b++) {
        const Range band(outputs.size, bands, b);
        const Index first = group * conv.outputs() + outputs.begin + band.begin;
        const float* matrix = weights;
        for (Index phase = 0; phase < g.phases(); phase++) {
          const Index taps = offsets[phase].size() / plan.chunk;
          float* rows = sums + (one_pass ? 0 : (phase * outputs.size + band.begin) * pitch);
          const Sizes sizes{band.size, planes.span, channels * taps};
          const Strided filters{matrix + (first * inputs + c) * taps, inputs * taps};
          const Listed source{packed, offsets[phase].data()};
          matrix += g.target_channels * inputs * taps;
          if (last && directly) {
            for (const Run& run : placements[0].runs()) {
              in_whole_vectors(run.length, [&](Index begin, Index columns) {
                const Index at = run.scratch + begin;
                gemm({sizes.rows, columns, sizes.depth}, filters,
                     Listed{source.data + at, source.rows},
                     destination(output, first, run.array + begin, {rows + at, pitch, c > 0}));
              });
            }
            continue;
          }
          gemm(sizes, filters, source, Target{rows, pitch, c > 0});
          for (Index i = 0; last && i < band.size; i++) {
            output.write(first + i, placements[phase], rows + i * pitch, spare, planes.span);
          }
        }
      }
    }
  }
}

void direct(const Convolution& conv, const float* weights, const Output& output) {
  const Plan chosen = plan(conv);
  const Blocks blocks(conv.geometry.positions(), chosen.positions);
  const Index outputs = conv.outputs(), threads = conv.threads.count();
  const Index bundles = std::min(conv.groups, ceil_div(8 * threads, blocks.count()));
  const Index parts = conv.threads.parts(
      blocks.count() * bundles, ceil_div(outputs, chosen.most_outputs), ceil_div(outputs, 24));
  conv.threads.run(blocks.count() * bundles * parts, [&](Index job) {
    direct_job(conv, chosen, blocks[job / parts / bundles],
               Range(conv.groups, bundles, job / parts % bundles),
               Range(outputs, parts, job % parts, kTileRows), weights, output);
  });
}

}  // namespace

void Output::write(Index channel, const Placement& placement, float* sums, float* spare,
                   Index length) const {
  if (residual) placement.read(spare, residual + channel * channel_size);
  const Vec factor = splat(scale[channel]), term = splat(shift[channel]);
  const auto apply = [&, adds = residual != nullptr](auto f) {
    for (Index i = 0; i < length; i += kLanes) {
      const Vec x = load(sums + i) * factor + term;
      store(sums + i, f(adds ? x + load(spare + i) : x));
    }
  };
  switch (activation) {
    case Activation::kNone:
      if (scale[channel] != 1 || shift[channel] != 0 || residual) apply([](Vec x) { return x; });
      break;
    case Activation::kRelu:
    case Activation::kRelu6:
      apply([high = splat(high())](Vec x) { return clamp(x, Vec{}, high); });
      break;
    case Activation::kSilu:
      apply([](Vec x) { return x * sigmoid(x); });
      break;
    case Activation::kGelu:
      apply([](Vec x) { return x * normal_cdf(x); });
      break;
    case Activation::kHardswish:
      apply([](Vec x) { return x * clamp(x + 3.0f, Vec{}, splat(6)) * (1.0f / 6); });
      break;
  }
  placement.write(data + channel * channel_size, sums);
}

// Inputs: source, weights, bias, residual, and perhaps a norm's mean, variance, weight and bias.
// Settings: groups, whether Winograd is allowed, whether to transpose, the activation, the window;
// the norm's epsilon.
void conv(const Call& call) {
  const auto& in = call.inputs;
  const bool transposed = call.ints[2];
  const Convolution conv{Geometry(in[0], call.outputs[0], call.ints + 4, transposed), call.ints[0],
                         in[0].floats(), call.threads};
  const Geometry& g = conv.geometry;
  const Scratch scale(g.target_channels), shift(g.target_channels);
  for (Index c = 0; c < g.target_channels; c++) {
    scale[c] = 1;
    shift[c] = in[2].data ? in[2].floats()[c] : 0;
    if (in.size() == 4) continue;
    scale[c] = in[6].floats()[c] / std::sqrt(in[5].floats()[c] + call.reals[0]);
    shift[c] = (shift[c] - in[4].floats()[c]) * scale[c] + in[7].floats()[c];
  }
  const Output output{call.outputs[0].floats(), scale,        shift, in[3].floats(),
                      Activation(call.ints[3]), g.target_size};
  const Scratch rearranged(transposed ? g.target_channels * conv.inputs() * g.taps : 0);
  if (transposed) transpose_filters(conv, in[1], rearranged);
  const float* weights = transposed ? rearranged : in[1].floats();
  if (depthwise::suits(conv)) return depthwise::forward(conv, weights, output);
  if (reads_in_place(g, output)) return pointwise(conv, weights, output);
  if (call.ints[1] && winograd::suits(conv) && winograd::forward(conv, weights, output)) return;
  direct(conv, weights, output);
}

}  // namespace jnd
