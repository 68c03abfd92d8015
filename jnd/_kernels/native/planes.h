// The geometry of sliding windows over channels-first arrays, shared by convolution and pooling.
//
// A block of window positions is copied into "planes": padded, and with strides taken apart, so
// that each tap of the window is a fixed offset and neighbouring positions are neighbours in
// memory. A kernel then runs along the planes by whole vectors, whatever the rank, stride or
// dilation.
#pragma once

#include <array>

#include "moves.h"
#include "runtime.h"

namespace jnd {

// The batch and three spatial axes.
using Extents = std::array<Index, 4>;

struct Tap {
  Index offset;  // Position p reads the source at p * read_step + offset.
  Index weight;  // Its place in the filter, along this axis.
};

// Position p of phase r writes the target at p * write_step + r. A convolution has one phase. Its
// transpose has as many as its stride, each with its own share of the taps.
struct Axis {
  Index source, target, positions, read_step, write_step;
  std::vector<std::vector<Tap>> phases;
};

struct Geometry {
  // `window` has the size, stride, leading padding and dilation of each axis.
  Geometry(const Array& source, const Array& target, const Index* window, bool transposed);

  Index phases() const { return axes[0].write_step * axes[1].write_step * axes[2].write_step; }
  std::array<Index, 3> split_phase(Index phase) const;
  Extents positions() const {
    return {batch, axes[0].positions, axes[1].positions, axes[2].positions};
  }

  Index batch, source_channels, target_channels, source_size, target_size, taps;
  std::array<Axis, 3> axes;
};

struct Block {
  Extents start, size;

  Index count() const { return size[0] * size[1] * size[2] * size[3]; }
  Extents steps() const { return {size[1] * size[2] * size[3], size[2] * size[3], size[3], 1}; }
};

// Cuts the positions into nearly equal blocks of at most about `most`, at multiples of `units`.
class Blocks {
 public:
  Blocks(Extents positions, Index most, Extents units = {1, 1, 1, 1});

  Index count() const { return parts_[0] * parts_[1] * parts_[2] * parts_[3]; }
  Block operator[](Index i) const;

 private:
  Extents positions_, units_, parts_;
};

// Elements that follow each other in scratch memory, and lie a fixed step apart in an array.
struct Run {
  Index scratch, array, length;
};

// Where one channel of a block's results lies in the target array.
class Placement {
 public:
  // `steps` are those between positions in scratch memory.
  Placement(const Geometry& geometry, const Block& block, const Extents& steps, Index phase = 0);

  void write(Floats channel, const float* results) const;
  void read(float* results, Floats channel) const;
  const std::vector<Run>& runs() const { return runs_; }
  Index end() const { return runs_.back().array + runs_.back().length * step_; }

 private:
  std::vector<Run> runs_;
  Index step_;
};

class Planes {
 public:
  // Between its rows a plane has positions that belong to no window, whose results are thrown away.
  // With `dense` there are none, at the price of a plane for each tap of the inner axes.
  Planes(const Geometry& geometry, const Block& block, bool dense = false);

  // The floats that this many channels take.
  Index room(Index channels) const { return channels * pitch + kLanes; }
  // Sets the padding. `pack` leaves that alone, so once is enough.
  void pad(float* planes, Index channels, float value = 0) const;
  void pack(float* planes, Floats source, Index channels) const;
  // The offset of each tap of a phase, for one channel after another.
  std::vector<Index> offsets(Index channels, Index phase = 0) const;

  Extents steps;  // Between positions.
  Index span;     // From the first position to just past the last.
  Index pitch;    // Between channels.

 private:
  struct Layout {
    std::vector<Index> origins;   // The tap offset with which each plane starts, in rising order.
    std::vector<Index> plane_of;  // If taps share planes: by the offset's remainder of the stride.
    Index reach;                  // How far a tap may lie beyond that, in positions.
  };
  static Layout lay_out(const Axis& axis, Index positions, bool plane_per_tap);

  const Geometry& geometry_;
  std::array<Layout, 3> layouts_;
  std::array<Index, 3> plane_steps_;
  std::vector<Run> runs_;
  bool padded_;
  Index first_, length_, samples_;  // The stretch of one channel that is read, in each sample.
};

}  // namespace jnd
