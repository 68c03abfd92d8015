// Convolution and its transpose, as products of filters with planes.
#include "conv.h"

#include <cmath>

namespace jnd {
namespace {

// The terms that one pass sums. A band of filters this long stays in the first cache.
constexpr Index kDepth = 288;
// The floats of planes, and of partial sums, that stay in the second cache together.
Index plane_floats() { return cache_floats(2) / 2; }
Index sum_floats() { return cache_floats(2) * 3 / 8; }

// The transpose's filters: for each phase, a matrix of its outputs by its inputs and taps.
void transpose_filters(const Convolution& conv, const Array& filters, const float* weights,
                       float* to) {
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

struct Blocking {
  Index chunk;         // The input channels of one pass.
  Index most_outputs;  // The output channels of one job.
  Index positions;     // Those of one block.
  bool dense;
  bool tiled;  // Whether a matrix unit does the work, which takes all the outputs at once.
};

Blocking blocking_for(const Convolution& conv) {
  const Geometry& g = conv.geometry;
  const Index inputs = conv.inputs(), outputs = conv.outputs();
  Blocking blocking{};
  blocking.tiled = conv.has_matrix_unit();
  const Index depth = blocking.tiled ? 2 * kDepth : kDepth;
  const Index passes = ceil_div(inputs, std::max<Index>(1, depth * g.phases() / g.taps));
  blocking.chunk = ceil_div(inputs, passes);

  // Work on positions that are thrown away grows with the outputs. Copying more planes does not.
  const Block sample = Blocks(g.positions(), 192)[0];
  const Index wasted = Planes(g, sample).span - sample.count();
  blocking.dense = wasted * outputs > 3 * sample.count() && outputs >= 16;
  const Index copies = ceil_div(Planes(g, sample, blocking.dense).pitch, sample.count());
  blocking.positions = std::clamp<Index>(plane_floats() / (blocking.chunk * copies), 96,
                                         blocking.tiled ? 256 : 2048);
  if (wasted && !blocking.dense) {  // The most is wasted between samples.
    blocking.positions =
        std::min(blocking.positions, g.positions()[1] * g.positions()[2] * g.positions()[3]);
  }
  blocking.most_outputs = outputs;
  if (passes > 1 || blocking.tiled) {  // The sums then wait in memory.
    const Index waiting = std::min<Index>(outputs, 256) * g.phases();
    blocking.positions = std::min(blocking.positions, std::max<Index>(96, sum_floats() / waiting));
    blocking.most_outputs = 256;
  }
  return blocking;
}

// Whether results can go from the registers to the target, a run at a time, with little to spare.
bool writes_directly(const Geometry& g, const Planes& planes, const Placement& placement,
                     const Output& output) {
  Index length = 0;
  for (const Run& run : placement.runs()) {
    if (run.length < 2 * kTileColumns) return false;
    length += round_up(run.length, kLanes);
  }
  return output.epilogue.clamps() && g.phases() == 1 && 16 * length <= 17 * planes.span;
}

// Where results go: to the channels from `first`, at the offset `at` from each one's start.
Clamped destination(const Output& output, Index first, Index at, Target sums) {
  return {sums, output.epilogue + (first * output.channel_size + at), output.channel_size,
          output.scale + first, output.shift + first};
}

// Calls f(begin, columns) for whole vectors that cover a run. The last overlaps the others.
template <class F>
void in_whole_vectors(Index length, F f) {
  f(0, length / kLanes * kLanes);
  if (length % kLanes) f(length - kLanes, kLanes);
}

// Whether a convolution only mixes channels, of images whose rows do not crowd a few cache sets.
bool reads_in_place(const Convolution& conv, const Output& output) {
  const Geometry& g = conv.geometry;
  if (conv.has_matrix_unit() || conv.source.is_half()) return false;
  for (const Axis& axis : g.axes) {
    if (axis.read_step > 1 || axis.source != axis.target || axis.phases[0].size() != 1 ||
        axis.phases[0][0].offset)
      return false;
  }
  return g.phases() == 1 && output.epilogue.clamps() && g.source_size >= 12 * kLanes &&
         g.source_size % 512;
}

// Such a one needs no planes: each sample is a matrix of channels by positions.
void pointwise(const Convolution& conv, const float* weights, const Output& output) {
  const Geometry& g = conv.geometry;
  const Index inputs = conv.inputs(), size = g.source_size, matrices = g.batch * conv.groups;
  const Index chunk = ceil_div(inputs, ceil_div(inputs, kDepth));
  const Index most = std::clamp<Index>(plane_floats() / chunk, 256, chunk < inputs ? 256 : 2048);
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
      const Index depth = std::min(chunk, inputs - c),
                  bands = ceil_div(outputs.size, 2 * kTileRows);
      const Floats channels = conv.source + ((matrix * inputs + c) * size + piece.begin);
      for (Index b = 0; b < bands; b++) {
        const Range band(outputs.size, bands, b, kTileRows),
            share(std::min(chunk, inputs - c - depth), bands, b);
        const Index row = first + band.begin;
        const Matrix filters{weights + row * inputs + c, inputs};
        Ahead ahead(band.size * piece.size * depth);
        if (b + 1 < bands) filters.from(band.size, 0).fetch(ahead, band.size, depth);
        ahead.add(channels + (depth + share.begin) * size, piece.size, share.size, size);
        if (c + depth == inputs && b + 1 < bands)
          (output.epilogue + ((row + band.size) * size + at))
              .fetch(ahead, piece.size, band.size, size);
        in_whole_vectors(piece.size, [&](Index begin, Index columns) {
          const Sizes sizes{band.size, columns, depth};
          const Matrix source{channels + begin, 0, false, rows.data()};
          const Target sums{partial + band.begin * pitch + round_up(begin, kLanes), pitch, c > 0,
                            nullptr, &ahead};
          if (c + chunk < inputs) return gemm_in_place(sizes, filters, source, sums);
          gemm_in_place(sizes, filters, source, destination(output, row, at + begin, sums));
        });
      }
    }
  });
}

// The sums at one position, for a band of filters. Vectors run along the depth.
void sum_one_position(Sizes sizes, const Matrix& filters, const float* window, Target c) {
  Vec sums[kTileRows] = {};
  sweep(sizes.depth, [&](Index k, auto lanes) __attribute__((always_inline)) {
    JND_UNROLL
    for (Index i = 0; i < kTileRows; i++) {
      const float* filter = filters.data.words() + std::min(i, sizes.rows - 1) * filters.step;
      sums[i] += lanes.load(filter + k) * lanes.load(window + k);
    }
  });
  JND_UNROLL
  for (Index i = 0; i < kTileRows; i++) {
    if (i < sizes.rows) c.data[i * c.pitch] = sum(sums[i]) + (c.add ? c.data[i * c.pitch] : 0);
  }
}

void direct_job(const Convolution& conv, const Blocking& blocking, const Block& block, Range groups,
                Range outputs, Floats weights, const Output& output) {
  const Geometry& g = conv.geometry;
  const Index inputs = conv.inputs();
  const Planes planes(g, block, blocking.dense);
  std::vector<std::vector<Index>> offsets;
  std::vector<Placement> placements;
  for (Index phase = 0; phase < g.phases(); phase++) {
    offsets.push_back(planes.offsets(blocking.chunk, phase));
    placements.emplace_back(g, block, planes.steps, phase);
  }
  const bool one_pass = blocking.chunk == inputs;
  const bool directly = !blocking.tiled && writes_directly(g, planes, placements[0], output);
  const Index pitch = row_pitch(planes.span), most = blocking.tiled ? outputs.size : kTileRows;
  const Index bands = ceil_div(outputs.size, most);
  const Scratch packed(planes.room(blocking.chunk)), spare(2 * pitch);
  const Scratch sums(pitch * (one_pass ? most : g.phases() * outputs.size));
  // A 7x7 image is whole vectors and one position more, which is not worth a vector of its own.
  const bool has_odd_one = !blocking.tiled && !directly && g.phases() == 1 &&
                           planes.span % kLanes == 1 && planes.span > 1;
  const Scratch window(has_odd_one * offsets[0].size());
  planes.pad(packed, blocking.chunk);

  for (Index group = groups.begin; group < groups.end(); group++) {
    for (Index c = 0; c < inputs; c += blocking.chunk) {
      const Index channels = std::min(blocking.chunk, inputs - c);
      const bool last = c + channels == inputs;
      planes.pack(packed, conv.source + (group * inputs + c) * g.source_size, channels);
      for (Index k = 0; has_odd_one && k < channels * g.taps; k++)
        window[k] = packed[offsets[0][k] + planes.span - 1];
      for (Index b = 0; b < bands; b++) {
        const Range band(outputs.size, bands, b);
        const Index first = group * conv.outputs() + outputs.begin + band.begin;
        Floats matrix = weights;
        Ahead ahead(band.size * planes.span * channels * g.taps);
        if (last) output.fetch(ahead, placements[0], first + directly * band.size, band.size);
        for (Index phase = 0; phase < g.phases(); phase++) {
          const Index taps = offsets[phase].size() / blocking.chunk;
          float* rows = sums + (one_pass ? 0 : (phase * outputs.size + band.begin) * pitch);
          const Sizes sizes{band.size, planes.span - has_odd_one, channels * taps};
          const Matrix filters{matrix + (first * inputs + c) * taps, inputs * taps};
          const Matrix source{packed, 0, false, offsets[phase].data()};
          matrix = matrix + g.target_channels * inputs * taps;
          if (last && directly) {
            for (const Run& run : placements[0].runs()) {
              in_whole_vectors(run.length, [&](Index begin, Index columns) {
                const Index at = run.scratch + begin;
                gemm_in_place({sizes.rows, columns, sizes.depth}, filters, source.from(0, at),
                              destination(output, first, run.array + begin,
                                          {rows + at, pitch, c > 0, nullptr, &ahead}));
              });
            }
            continue;
          }
          gemm(sizes, filters, source, {rows, pitch, c > 0, nullptr, &ahead},
               blocking.tiled ? conv.precision : Precision::kWhole);
          if (has_odd_one)
            sum_one_position(sizes, filters, window, {rows + sizes.columns, pitch, c > 0});
          for (Index i = 0; last && i < band.size; i++) {
            output.write(first + i, placements[phase], rows + i * pitch, spare, planes.span);
          }
        }
      }
    }
  }
}

void direct(const Convolution& conv, Floats weights, const Output& output) {
  const Blocking chosen = blocking_for(conv);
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

void Output::fetch(Ahead& ahead, const Placement& placement, Index first, Index channels) const {
  if (placement.runs().empty()) return;
  const Index begin = placement.runs()[0].array, length = placement.end() - begin;
  const Epilogue own = epilogue + (first * channel_size + begin);
  if (length <= channel_size) return own.fetch(ahead, length, channels, channel_size);
  own.fetch(ahead, channels * channel_size, ceil_div(length, sample_size), sample_size);
}

void Output::write(Index channel, const Placement& placement, float* sums, float* spare,
                   Index length) const {
  const Epilogue own = epilogue + channel * channel_size;
  if (own.gate) placement.read(spare, own.gate);
  if (own.residual) placement.read(spare + length, own.residual);
  if (!own.is_plain() || scale[channel] != 1 || shift[channel] != 0) {
    own.apply(sums, sums, length, {scale[channel]}, {shift[channel]}, own.gate ? spare : nullptr,
              own.residual ? spare + length : nullptr);
  }
  placement.write(own.result, sums);
}

// A convolution of x, or its transpose. A batch norm by stored statistics may follow the bias.
JND_KERNEL(conv) {
  const Array &x = call.array("x"), &filters = call.array("weight");
  const bool transposed = call.integer("transposed");
  const Convolution conv{Geometry(x, call.array("y"), call.integers("window"), transposed),
                         call.integer("groups"), x.floats(), precision_for(call, x.floats()),
                         call.threads};
  const Geometry& g = conv.geometry;
  const Widened bias(call.array("bias")), mean(call.array("mean")),
      variance(call.array("variance"));
  const Widened norm_weight(call.array("norm_weight")), norm_bias(call.array("norm_bias"));
  const float eps = call.real("eps");
  const Scratch scale(g.target_channels), shift(g.target_channels);
  for (Index c = 0; c < g.target_channels; c++) {
    scale[c] = mean ? norm_weight[c] / std::sqrt(variance[c] + eps) : 1;
    shift[c] = bias ? bias[c] : 0;
    if (mean) shift[c] = (shift[c] - mean[c]) * scale[c] + norm_bias[c];
  }
  const Output output{Epilogue(call), scale, shift, g.target_size,
                      g.target_channels * g.target_size};
  const bool by_winograd = winograd::suits(conv);
  if (conv.has_matrix_unit() && !transposed && !by_winograd)
    return direct(conv, filters.floats(), output);

  const Scratch widened(filters.floats().is_half() ? filters.size() : 0);
  const Scratch rearranged(transposed ? filters.size() : 0);
  const float* weights = filters.floats().room(widened);
  if (filters.floats().is_half()) {
    call.threads.run_range(filters.size(), 1, [&, from = filters.floats()](Index begin, Index end) {
      (from + begin).read(widened + begin, end - begin);
    });
  }
  if (transposed) {
    transpose_filters(conv, filters, weights, rearranged);
    weights = rearranged;
  }
  if (depthwise::suits(conv)) return depthwise::forward(conv, weights, output);
  if (reads_in_place(conv, output)) return pointwise(conv, weights, output);
  if (!by_winograd || !winograd::forward(conv, weights, output)) direct(conv, weights, output);
}

}  // namespace jnd
