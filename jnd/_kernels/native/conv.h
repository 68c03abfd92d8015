// What the forms of convolution share.
#pragma once

#include "planes.h"
#include "product.h"

namespace jnd {

// The epilogue of an NC... result, with a scale and a shift for each channel.
struct Output {
  Epilogue epilogue;
  const float *scale, *shift;
  Index channel_size, sample_size;

  // Lists the memory that writing a block of these channels will touch.
  void fetch(Ahead& ahead, const Placement& placement, Index first, Index channels) const;
  // `sums` is overwritten. `spare` has room for twice `length`.
  void write(Index channel, const Placement& placement, float* sums, float* spare,
             Index length) const;
};

struct Convolution {
  Geometry geometry;
  Index groups;
  Floats source;
  Precision precision;
  const Threads& threads;

  // The channels of one group.
  Index inputs() const { return geometry.source_channels / groups; }
  Index outputs() const { return geometry.target_channels / groups; }
  bool has_matrix_unit() const {
    const Index positions = geometry.batch * geometry.target_size / geometry.phases();
    return jnd::has_matrix_unit(
        {outputs(), positions, inputs() * geometry.taps / geometry.phases()}, precision);
  }
};

// One job's share of a weight gradient: some channels, summed over some blocks of positions.
struct Share {
  Range groups, inputs, outputs, blocks;
};

// Reads some channels of the target's gradient over a block, as one row for each position.
void read_by_position(float* to, Index pitch, const Geometry& geometry, const Block& block,
                      const Placement& placement, Floats first, Index channels);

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
                     Floats gradient, float* result);

}  // namespace winograd
}  // namespace jnd
