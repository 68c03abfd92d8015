// Convolution and its transpose, as products of filters with planes.
#include "conv.h"

#include "functions.h"
#include "gemm.h"

namespace jnd {
namespace {

// The terms that one pass sums. A band of filters this long stays in the first cache.
constexpr Index kDepth = 288;
// The floats of planes, and of partial sums, that stay in the second cache together.
constexpr Index kPlaneFloats = 48 << 10, kSumFloats = 32 << 10;

// The transpose's filters: for each phase, a matrix of its outputs by its inputs and taps.
void transpose_filters(const Convolution& conv, const float* weights, const Index* sizes,
                       float* to) {
  const Geometry& g = conv.geometry;
  const Index inputs = conv.inputs(), outputs = conv.outputs();
  std::vector<std::vector<Index>> taps(g.phases());
  for (Index phase = 0; phase < g.phases(); phase++) {
    const auto at = g.split_phase(phase);
    for (const Tap& z : g.axes[0].phases[at[0]]) {
      for (const Tap& y : g.axes[1].phases[at[1]]) {
        for (const Tap& x : g.axes[2].phases[at[2]]) {
          taps[phase].push_back((z.weight * sizes[3] + y.weight) * sizes[4] + x.weight);
        }
      }
    }
  }
  const Index bands = ceil_div(outputs, 16);
  conv.threads.run_range(conv.groups * bands, 16 * inputs * g.taps, [&](Index begin, Index end) {
    for (Index i = begin; i < end; i++) {
      const Index group = i / bands;
      const Range band(outputs, bands, i % bands);
      const float* from = weights + (group * inputs * outputs + band.begin) * g.taps;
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
  const Index pitch = row_pitch(planes.span), bands = ceil_div(outputs.size, kTileRows);
  const Scratch packed(planes.room(plan.chunk)), spare(pitch);
  const Scratch sums(pitch * (one_pass ? kTileRows : g.phases() * outputs.size));
  planes.pad(packed, plan.chunk);

  for (Index group = groups.begin; group < groups.end(); group++) {
    for (Index c = 0; c < inputs; c += plan.chunk) {
      const Index channels = std::min(plan.chunk, inputs - c);
      planes.pack(packed, conv.source + (group * inputs + c) * g.source_size, channels);
      for (Index b = 0; b < bands; b++) {
        const Range band(outputs.size, bands, b);
        const Index first = group * conv.outputs() + outputs.begin + band.begin;
        const float* matrix = weights;
        for (Index phase = 0; phase < g.phases(); phase++) {
          const Index taps = offsets[phase].size() / plan.chunk;
          float* rows = sums + (one_pass ? 0 : (phase * outputs.size + band.begin) * pitch);
          gemm({band.size, planes.span, channels * taps},
               Strided{matrix + (first * inputs + c) * taps, inputs * taps},
               Listed{packed, offsets[phase].data()}, {rows, pitch, c > 0});
          matrix += g.target_channels * inputs * taps;
          for (Index i = 0; c + channels == inputs && i < band.size; i++) {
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
  const Vec factor = splat(scale ? scale[channel] : 1), term = splat(shift ? shift[channel] : 0);
  const auto apply = [&, adds = residual != nullptr](auto f) {
    for (Index i = 0; i < length; i += kLanes) {
      const Vec x = load(sums + i) * factor + term;
      store(sums + i, f(adds ? x + load(spare + i) : x));
    }
  };
  switch (activation) {
    case Activation::kNone:
      if (scale || shift || residual) apply([](Vec x) { return x; });
      break;
    case Activation::kRelu:
      apply([](Vec x) { return relu(x); });
      break;
    case Activation::kRelu6:
      apply([](Vec x) { return relu6(x); });
      break;
    case Activation::kSilu:
      apply([](Vec x) { return x * sigmoid(x); });
      break;
    case Activation::kGelu:
      apply([](Vec x) { return x * normal_cdf(x); });
      break;
    case Activation::kHardswish:
      apply([](Vec x) { return x * relu6(x + 3.0f) * (1.0f / 6); });
      break;
  }
  placement.write(data + channel * channel_size, sums);
}

// Inputs: source, weights, scale, shift, residual.
// Settings: groups, whether Winograd is allowed, whether to transpose, the activation, the window.
void conv(const Call& call) {
  const auto& in = call.inputs;
  const bool transposed = call.ints[2];
  const Convolution conv{Geometry(in[0], call.outputs[0], call.ints + 4, transposed), call.ints[0],
                         in[0].floats(), call.threads};
  const Geometry& g = conv.geometry;
  const Output output{call.outputs[0].floats(), in[2].floats(),           in[3].floats(),
                      in[4].floats(),           Activation(call.ints[3]), g.target_size};
  const Scratch rearranged(transposed ? g.target_channels * conv.inputs() * g.taps : 0);
  if (transposed) transpose_filters(conv, in[1].floats(), in[1].shape, rearranged);
  const float* weights = transposed ? rearranged : in[1].floats();
  if (call.ints[1] && winograd::suits(conv) && winograd::forward(conv, weights, output)) return;
  direct(conv, weights, output);
}

}  // namespace jnd
