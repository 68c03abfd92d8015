// The gradient of a convolution with respect to its weights.
#include <atomic>

#include "conv.h"

namespace jnd {
namespace {

// With many outputs in a group, vectors run along those, and the input is read tap by tap.
void wide_share(const Convolution& conv, const Blocks& blocks, const Share& share, Floats gradient,
                float* result) {
  const Geometry& g = conv.geometry;
  const Index rows = share.inputs.size * g.taps, pitch = row_pitch(share.outputs.size);
  const Scratch sums(share.groups.size * rows * pitch);
  for (Index b = share.blocks.begin; b < share.blocks.end(); b++) {
    const Block block = blocks[b];
    const Sizes sizes{rows, share.outputs.size, block.count()};
    // A matrix unit needs each tap's positions side by side.
    const bool dense = has_matrix_unit(sizes, conv.precision);
    const Planes planes(g, block, dense);
    const Placement placement(g, block, block.steps());
    const std::vector<Index> offsets = planes.offsets(share.inputs.size);
    std::vector<Index> positions;
    positions.reserve(block.count());
    const Placement in_planes(g, block, planes.steps);
    for (const Run& run : in_planes.runs()) {
      for (Index i = 0; i < run.length; i++) positions.push_back(run.scratch + i);
    }
    const Scratch packed(planes.room(share.inputs.size)), by_position(block.count() * pitch);
    planes.pad(packed, share.inputs.size);
    for (Index i = 0; i < share.groups.size; i++) {
      const Index input = (share.groups.begin + i) * conv.inputs() + share.inputs.begin;
      const Index output = (share.groups.begin + i) * conv.outputs() + share.outputs.begin;
      planes.pack(packed, conv.source + input * g.source_size, share.inputs.size);
      read_by_position(by_position, pitch, g, block, placement, gradient + output * g.target_size,
                       share.outputs.size);
      gemm(sizes, {packed, 0, false, offsets.data(), dense ? nullptr : positions.data()},
           {by_position, pitch}, {sums + i * rows * pitch, pitch, b > share.blocks.begin},
           conv.precision);
    }
  }
  for (Index i = 0; i < share.groups.size; i++) {
    const Index output = (share.groups.begin + i) * conv.outputs() + share.outputs.begin;
    transpose(result + (output * conv.inputs() + share.inputs.begin) * g.taps,
              conv.inputs() * g.taps, sums + i * rows * pitch, pitch, rows, share.outputs.size);
  }
}

// Rows of the gradient against the planes at each of `count` offsets.
struct Dots {
  const float *rows, *real, *planes;  // `real` is 1 at the positions that belong to a window.
  Index pitch, span;
  const Index* offsets;
  Index count;
  float* sums;  // A vector for each row and offset.
};

template <int Rows, int Taps>
void add_dots(const Dots& d, Index first = 0) {
  for (; first + Taps <= d.count; first += Taps) {
    Vec sums[Rows][Taps] = {};
    const float* from[Taps];
    JND_UNROLL
    for (int t = 0; t < Taps; t++) from[t] = d.planes + d.offsets[first + t];
    for (Index p = 0; p < d.span; p += kLanes) {
      // The gradient is zero elsewhere, but zero times a NaN that lies there would not be.
      const Ints real = load(d.real + p) > 0.0f;
      JND_UNROLL
      for (int t = 0; t < Taps; t++) {
        const Vec x = (Vec)((Ints)load(from[t] + p) & real);
        JND_UNROLL
        for (int i = 0; i < Rows; i++) sums[i][t] += load(d.rows + i * d.pitch + p) * x;
      }
    }
    JND_UNROLL
    for (int i = 0; i < Rows * Taps; i++) {
      float* to = d.sums + (i / Taps * d.count + first + i % Taps) * kLanes;
      store(to, load(to) + sums[i / Taps][i % Taps]);
    }
  }
  if constexpr (Taps > 1) {
    if (first < d.count) add_dots<Rows, Taps - 1>(d, first);
  }
}

// With few outputs in a group, as in a depthwise convolution, vectors run along the positions.
void thin_share(const Convolution& conv, const Blocks& blocks, const Share& share, Floats gradient,
                float* result) {
  const Geometry& g = conv.geometry;
  const Index count = share.inputs.size * g.taps, outputs = conv.outputs();
  const Index filters = share.groups.size * outputs, first = share.groups.begin * outputs;
  const Scratch sums(filters * count * kLanes);
  fill(sums, filters * count * kLanes, 0);
  for (Index b = share.blocks.begin; b < share.blocks.end(); b++) {
    const Planes planes(g, blocks[b]);
    const Placement placement(g, blocks[b], planes.steps);
    const std::vector<Index> offsets = planes.offsets(share.inputs.size);
    const Index pitch = row_pitch(planes.span);
    const Scratch packed(planes.room(share.inputs.size)), rows(3 * pitch);
    planes.pad(packed, share.inputs.size);
    fill(rows, 3 * pitch, 0);
    float* real = rows + 2 * pitch;
    for (const Run& run : placement.runs()) fill(real + run.scratch, run.length, 1);
    for (Index i = 0; i < share.groups.size; i++) {
      const Index input = (share.groups.begin + i) * conv.inputs() + share.inputs.begin;
      planes.pack(packed, conv.source + input * g.source_size, share.inputs.size);
      for (Index o = i * outputs, end = o + outputs; o < end; o += 2) {
        const Dots dots{rows,        real,           packed, pitch,
                        planes.span, offsets.data(), count,  sums + o * count * kLanes};
        placement.read(rows, gradient + (first + o) * g.target_size);
        if (o + 1 == end) {
          add_dots<1, 9>(dots);
        } else {
          placement.read(rows + pitch, gradient + (first + o + 1) * g.target_size);
          add_dots<2, 5>(dots);
        }
      }
    }
  }
  for (Index o = 0; o < filters; o++) {
    float* to = result + ((first + o) * conv.inputs() + share.inputs.begin) * g.taps;
    for (Index k = 0; k < count; k++) to[k] = sum(load(sums + (o * count + k) * kLanes));
  }
}

// Cuts the gradient into shares of at most these channels, and calls compute(share, result).
template <class F>
void in_shares(const Convolution& conv, const Blocks& blocks, Index inputs, Index outputs,
               Index groups, Floats result, F compute) {
  const Index size = conv.geometry.target_channels * conv.inputs() * conv.geometry.taps;
  const Index bundles = ceil_div(conv.groups, groups), tall = ceil_div(conv.outputs(), outputs);
  Index wide = ceil_div(conv.inputs(), inputs);
  // If that leaves threads idle, the positions are cut too, and the slices are added in order.
  const Index slices = conv.threads.parts(bundles * tall * wide, 1, blocks.count());
  wide = conv.threads.parts(bundles * tall * slices, wide, ceil_div(conv.inputs(), kLanes));
  const bool directly = slices == 1 && !result.is_half();
  const Scratch sums(directly ? 0 : slices * size);
  conv.threads.run(bundles * tall * wide * slices, [&](Index job) {
    const Index slice = job % slices, unit = job / slices;
    compute(Share{Range(conv.groups, bundles, unit / wide / tall),
                  Range(conv.inputs(), wide, unit % wide),
                  Range(conv.outputs(), tall, unit / wide % tall, kTileColumns),
                  Range(blocks.count(), slices, slice)},
            directly ? result.words() : sums + slice * size);
  });
  if (!directly) add_shares(conv.threads, result, sums, slices, size);
}

}  // namespace

void read_by_position(float* to, Index pitch, const Geometry& geometry, const Block& block,
                      const Placement& placement, Floats first, Index channels) {
  const Index count = block.count(), row = row_pitch(count);
  const Scratch rows(kLanes * row);
  fill(rows, kLanes * row, 0);
  for (Index c = 0; c < channels; c += kLanes) {
    for (Index i = 0; i < std::min(kLanes, channels - c); i++) {
      placement.read(rows + i * row, first + (c + i) * geometry.target_size);
    }
    transpose(to + c, pitch, rows, row, kLanes, count);
  }
}

JND_KERNEL(conv_weight_gradient) {
  const Array &x = call.array("x"), &dy = call.array("dy");
  const Convolution conv{Geometry(x, dy, call.integers("window"), false), call.integer("groups"),
                         x.floats(), precision_for(call, x.floats()), call.threads};
  const Geometry& g = conv.geometry;
  const Floats gradient = dy.floats(), result = call.floats("dweight");
  if (winograd::suits(conv)) {
    const Blocks blocks = winograd::blocks(g, 32);
    const Index inputs = std::max<Index>(16, 64 * 9 / g.taps);
    std::atomic<bool> suited{true};
    in_shares(conv, blocks, inputs, 64, 1, result, [&](const Share& share, float* to) {
      if (!winograd::weight_gradient(conv, blocks, share, gradient, to)) suited = false;
    });
    if (suited) return;
  }
  const bool thin = conv.outputs() < std::max<Index>(8, kLanes * 3 / 4);
  const Index inputs = std::clamp<Index>((thin ? 72 : 288) / g.taps, 1, conv.inputs());
  const Index floats = inputs * g.taps * (thin ? kLanes * conv.outputs() : conv.outputs());
  const Index groups = std::max<Index>(1, (8 << 10) / floats);
  const Index sample = g.target_size, most = std::max<Index>(256, 4096 / inputs);
  const Blocks blocks(g.positions(), !thin ? 192 : g.taps > 1 ? std::min(sample, most) : most);
  in_shares(conv, blocks, inputs, 128, groups, result, [&](const Share& share, float* to) {
    (thin ? thin_share : wide_share)(conv, blocks, share, gradient, to);
  });
}

}  // namespace jnd
