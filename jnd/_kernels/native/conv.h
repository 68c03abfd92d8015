// What the forms of convolution share.
#pragma once

#include "planes.h"

namespace jnd {

// In the order of ACTIVATIONS in convolution.py.
enum class Activation { kNone, kRelu, kRelu6, kSilu, kGelu, kHardswish };

// Writes activation(sum * scale + shift + residual). The residual may be null.
struct Output {
  float* data;
  const float *scale, *shift, *residual;
  Activation activation;
  Index channel_size;

  // Whether the activation is no more than a clamp to `low()` and `high()`.
  bool clamps() const { return activation <= Activation::kRelu6; }
  float low() const { return activation == Activation::kNone ? -kInfinity : 0; }
  float high() const { return activation == Activation::kRelu6 ? 6 : kInfinity; }

  // The same, for an array that begins this many channels in.
  Output from(Index channels) const {
    const Index at = channels * channel_size;
    return {data + at, scale, shift, residual ? residual + at : nullptr, activation, channel_size};
  }

  // `sums` is overwritten. It and `spare` have room for `length` rounded up to whole vectors.
  void write(Index channel, const Placement& placement, float* sums, float* spare,
             Index length) const;
};

struct Convolution {
  Geometry geometry;
  Index groups;
  const float* source;
  const Threads& threads;

  // The channels of one group.
  Index inputs() const { return geometry.source_channels / groups; }
  Index outputs() const { return geometry.target_channels / groups; }
};

// One job's share of a weight gradient: some channels, summed over some blocks of positions.
struct Share {
  Range groups, inputs, outputs, blocks;
};

// Reads some channels of the target's gradient over a block, as one row for each position.
void read_by_position(float* to, Index pitch, const Geometry& geometry, const Block& block,
                      const Placement& placement, const float* first, Index channels);

namespace depthwise {

bool suits(const Convolution& conv);
void forward(const Convolution& conv, const float* weights, const Output& output);

}  // namespace depthwise

namespace winograd {

// Whether the form applies and is expected to be faster.
bool suits(const Convolution& conv);
Blocks blocks(const Geometry& geometry, Index tiles);
// These return false where the data do not suit the form, and the direct one has to take over.
bool forward(const Convolution& conv, const float* weights, const Output& output);
bool weight_gradient(const Convolution& conv, const Blocks& blocks, const Share& share,
                     const float* gradient, float* result);

}  // namespace winograd
}  // namespace jnd
