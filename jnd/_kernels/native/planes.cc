#include "planes.h"

namespace jnd {
namespace {

Index modulo(Index a, Index b) { return (a % b + b) % b; }

void append(std::vector<Run>& runs, Run run, Index step) {
  if (run.length <= 0) return;
  if (!runs.empty()) {
    Run& last = runs.back();
    if (last.scratch + last.length == run.scratch && last.array + last.length * step == run.array) {
      last.length += run.length;
      return;
    }
  }
  runs.push_back(run);
}

// Calls f(run, step). The usual steps are constants there, which takes their tests out of the loop.
template <class F>
JND_INLINE void each_run(const std::vector<Run>& runs, Index step, F f) {
  if (step == 1) {
    for (const Run run : runs) f(run, 1);
  } else if (step == 2) {
    for (const Run run : runs) f(run, 2);
  } else {
    for (const Run run : runs) f(run, step);
  }
}

void read_runs(float* scratch, Floats array, const std::vector<Run>& runs, Index step) {
  array.typed([&](const auto* from) {
    each_run(runs, step, [=](Run run, Index step) __attribute__((always_inline)) {
      gather(scratch + run.scratch, from + run.array, step, run.length);
    });
  });
}

// Those i below `count` for which first + i * step lies within an axis.
struct Inside {
  Index begin, end;

  Inside(Index first, Index step, Index count, Index length)
      : begin(std::min(count, ceil_div(std::max<Index>(-first, 0), step))),
        end(std::clamp(ceil_div(std::max<Index>(length - first, 0), step), begin, count)) {}
};

// Lists the rows of a box, in each sample of a block, that lie within an array.
void list_runs(std::vector<Run>& runs, const Block& block, Index scratch, const Extents& steps,
               Index channels, const Index* lengths, const Index* first, const Index* step,
               const Index* count) {
  const Inside z(first[0], step[0], count[0], lengths[0]);
  const Inside y(first[1], step[1], count[1], lengths[1]);
  const Inside x(first[2], step[2], count[2], lengths[2]);
  for (Index n = 0; n < block.size[0]; n++) {
    for (Index i = z.begin; i < z.end; i++) {
      const Index slice = (block.start[0] + n) * channels * lengths[0] + first[0] + i * step[0];
      for (Index j = y.begin; j < y.end; j++) {
        const Index row = slice * lengths[1] + first[1] + j * step[1];
        append(runs,
               {scratch + n * steps[0] + i * steps[1] + j * steps[2] + x.begin,
                row * lengths[2] + first[2] + x.begin * step[2], x.end - x.begin},
               step[2]);
      }
    }
  }
}

}  // namespace

Geometry::Geometry(const Array& source, const Array& target, const Index* window, bool transposed)
    : batch(source.shape[0]),
      source_channels(source.shape[1]),
      target_channels(target.shape[1]),
      source_size(1),
      target_size(1),
      taps(1) {
  for (int a = 0; a < 3; a++, window += 4) {
    const Index size = window[0], stride = window[1], padding = window[2], dilation = window[3];
    Axis& axis = axes[a];
    axis.source = source.spatial(a);
    axis.target = target.spatial(a);
    axis.read_step = transposed ? 1 : stride;
    axis.write_step = transposed ? stride : 1;
    axis.positions = ceil_div(axis.target, axis.write_step);
    axis.phases.resize(axis.write_step);
    // Either way, the offsets of a phase come out in rising order.
    for (Index i = 0; i < size; i++) {
      const Index weight = transposed ? size - 1 - i : i, place = weight * dilation - padding;
      const Index phase = modulo(place, axis.write_step);
      axis.phases[phase].push_back({transposed ? (phase - place) / stride : place, weight});
    }
    source_size *= axis.source;
    target_size *= axis.target;
    taps *= size;
  }
}

std::array<Index, 3> Geometry::split_phase(Index phase) const {
  const Index rows = axes[1].write_step, columns = axes[2].write_step;
  return {phase / columns / rows, phase / columns % rows, phase % columns};
}

Blocks::Blocks(Extents positions, Index most, Extents units)
    : positions_(positions), units_(units) {
  Index room = most / (units[0] * units[1] * units[2] * units[3]);
  for (int a = 3; a >= 0; a--) {
    const Index length = ceil_div(positions[a], units[a]);
    // A block may be a quarter too large, rather than be cut into two that are far too small.
    parts_[a] = 4 * length <= 5 * room ? 1 : ceil_div(length, std::max<Index>(room, 1));
    room = parts_[a] > 1 ? 0 : room / length;
  }
}

Block Blocks::operator[](Index i) const {
  Block block;
  for (int a = 3; a >= 0; i /= parts_[a--]) {
    const Range range(positions_[a], parts_[a], i % parts_[a], units_[a]);
    block.start[a] = range.begin;
    block.size[a] = round_up(range.size, units_[a]);
  }
  return block;
}

Placement::Placement(const Geometry& geometry, const Block& block, const Extents& steps,
                     Index phase)
    : step_(geometry.axes[2].write_step) {
  Index lengths[3], first[3], step[3];
  for (int a = 0; a < 3; a++) {
    lengths[a] = geometry.axes[a].target;
    step[a] = geometry.axes[a].write_step;
    first[a] = block.start[a + 1] * step[a] + geometry.split_phase(phase)[a];
  }
  list_runs(runs_, block, 0, steps, geometry.target_channels, lengths, first, step, &block.size[1]);
}

void Placement::write(Floats channel, const float* results) const {
  channel.typed([&](auto* to) {
    each_run(runs_, step_, [=](Run run, Index step) __attribute__((always_inline)) {
      scatter(to + run.array, step, results + run.scratch, run.length);
    });
  });
}

void Placement::read(float* results, Floats channel) const {
  read_runs(results, channel, runs_, step_);
}

Planes::Layout Planes::lay_out(const Axis& axis, Index positions, bool plane_per_tap) {
  Layout separate{{}, {}, 0}, shared{{}, {}, 0};
  for (const auto& phase : axis.phases) {
    for (const Tap& tap : phase) separate.origins.push_back(tap.offset);
  }
  auto& offsets = separate.origins;
  std::sort(offsets.begin(), offsets.end());
  offsets.erase(std::unique(offsets.begin(), offsets.end()), offsets.end());
  // Taps that are a whole number of strides apart can share a plane.
  const Index step = std::min(axis.read_step, offsets.back() - offsets[0] + 1);
  shared.plane_of.assign(step, -1);
  for (Index offset : offsets) {
    Index& plane = shared.plane_of[(offset - offsets[0]) % step];
    if (plane < 0) {
      plane = shared.origins.size();
      shared.origins.push_back(offset);
    }
    shared.reach = std::max(shared.reach, (offset - shared.origins[plane]) / step);
  }
  const bool smaller =
      offsets.size() * positions < shared.origins.size() * (positions + shared.reach);
  return plane_per_tap || smaller ? separate : shared;
}

Planes::Planes(const Geometry& geometry, const Block& block, bool dense) : geometry_(geometry) {
  Index lengths[3], step[3], count[3], outer = block.size[0];
  for (int a = 0; a < 3; a++) {
    layouts_[a] = lay_out(geometry.axes[a], block.size[a + 1], dense && outer > 1);
    outer *= block.size[a + 1];
    lengths[a] = geometry.axes[a].source;
    step[a] = geometry.axes[a].read_step;
    count[a] = block.size[a + 1] + layouts_[a].reach;
  }
  // The padding that ends one row can also begin the next.
  Index overlap = layouts_[2].reach;
  for (Index origin : layouts_[2].origins) {
    const Inside x(block.start[3] * step[2] + origin, step[2], count[2], lengths[2]);
    overlap = std::min({overlap, x.begin, count[2] - x.end});
  }
  const Index row = count[2] - overlap;
  steps = {count[0] * count[1] * row, count[1] * row, row, 1};
  span = 1;
  for (int a = 0; a < 4; a++) span += (block.size[a] - 1) * steps[a];
  Index size = block.size[0] * steps[0];
  for (int a = 2; a >= 0; a--) {
    plane_steps_[a] = size;
    size *= layouts_[a].origins.size();
  }
  pitch = row_pitch(size + overlap);

  Index plane = 0;
  for (Index z : layouts_[0].origins) {
    for (Index y : layouts_[1].origins) {
      for (Index x : layouts_[2].origins) {
        const Index first[] = {block.start[1] * step[0] + z, block.start[2] * step[1] + y,
                               block.start[3] * step[2] + x};
        list_runs(runs_, block, plane++ * plane_steps_[2], steps, geometry.source_channels, lengths,
                  first, step, count);
      }
    }
  }
  for (const Run& run : runs_) size -= run.length;
  padded_ = size > 0;

  // The block's whole slices, or whole rows of one, or a piece of one row.
  Index first = 0, last = 0;
  for (int a = 0; a < 3; a++) {
    const Index start = block.start[a + 1] * step[a];
    const Index end = start + layouts_[a].origins.back() + (count[a] - 1) * step[a];
    first =
        first * lengths[a] + std::clamp<Index>(start + layouts_[a].origins[0], 0, lengths[a] - 1);
    last = last * lengths[a] + std::clamp<Index>(end, 0, lengths[a] - 1);
  }
  first_ = block.start[0] * geometry.source_channels * geometry.source_size + first;
  length_ = last + 1 - first, samples_ = block.size[0];
}

void Planes::pad(float* planes, Index channels, float value) const {
  if (padded_) fill(planes, room(channels), value);
}

void Planes::pack(float* planes, Floats source, Index channels) const {
  const Geometry& g = geometry_;
  for (Index c = 0; c < channels; c++) {
    // The processor does not foresee the jump to the next channel.
    for (Index n = 0; c + 2 < channels && length_ < 2048 && n < samples_; n++) {
      const Floats next = source + (first_ + (n * g.source_channels + c + 2) * g.source_size);
      prefetch(next.words(), length_ * source.bytes());
    }
    read_runs(planes + c * pitch, source + c * g.source_size, runs_, g.axes[2].read_step);
  }
}

std::vector<Index> Planes::offsets(Index channels, Index phase) const {
  std::vector<Index> along[3], all;
  for (int a = 0; a < 3; a++) {
    const Axis& axis = geometry_.axes[a];
    const Layout& layout = layouts_[a];
    for (const Tap& tap : axis.phases[geometry_.split_phase(phase)[a]]) {
      const auto& origins = layout.origins;
      const Index plane =
          layout.plane_of.empty()
              ? std::lower_bound(origins.begin(), origins.end(), tap.offset) - origins.begin()
              : layout.plane_of[(tap.offset - origins[0]) % layout.plane_of.size()];
      const Index shift = tap.offset - origins[plane];
      along[a].push_back(plane * plane_steps_[a] + shift / axis.read_step * steps[a + 1]);
    }
  }
  all.reserve(channels * along[0].size() * along[1].size() * along[2].size());
  for (Index c = 0; c < channels; c++) {
    for (Index z : along[0]) {
      for (Index y : along[1]) {
        for (Index x : along[2]) all.push_back(c * pitch + z + y + x);
      }
    }
  }
  return all;
}

}  // namespace jnd
