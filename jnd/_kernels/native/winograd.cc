// Winograd's F(4, 3) over the last two axes: 36 products for a 4x4 tile, in place of 144.
//
// Vectors run along the channels here. Taps along the first of three axes count as more channels.
// Filters are transformed as they are needed, which costs about as much as reading them
// transformed.
//
// A result's rounding error follows the size of its whole tile, and not that of its own window. So
// the few results that are far smaller than their tile are summed again directly.
#include <atomic>

#include "conv.h"
#include "functions.h"

namespace jnd::winograd {
namespace {

// The output channels that are worked on together, and the inputs whose filters are.
constexpr Index kWidth = std::max<Index>(32, kTileColumns), kChunk = 64;
// Transformed filters of up to this many floats are made once, and shared by all jobs.
constexpr Index kMostShared = 1 << 20;

// The transforms along one axis, for the points 0, 1, -1, 2, -2 and infinity.
struct Input {
  static constexpr int kFrom = 6, kTo = 6;
  static JND_INLINE void apply(const Vec* x, Vec* y) {
    const Vec even = x[4] - 4.0f * x[2], odd = x[3] - 4.0f * x[1];
    const Vec outer_even = x[4] - x[2], outer_odd = x[3] - x[1];
    y[0] = 4.0f * (x[0] - x[2]) + outer_even;
    y[1] = even + odd;
    y[2] = even - odd;
    y[3] = outer_even + 2.0f * outer_odd;
    y[4] = outer_even - 2.0f * outer_odd;
    y[5] = x[5] - x[3] - 4.0f * outer_odd;
  }
};

struct Filter {
  static constexpr int kFrom = 3, kTo = 6;
  static JND_INLINE void apply(const Vec* x, Vec* y) {
    const Vec even = (x[0] + x[2]) * (-1.0f / 6), outer = x[0] * (1.0f / 24) + x[2] * (1.0f / 6);
    y[0] = x[0] * 0.25f;
    y[1] = even - x[1] * (1.0f / 6);
    y[2] = even + x[1] * (1.0f / 6);
    y[3] = outer + x[1] * (1.0f / 12);
    y[4] = outer - x[1] * (1.0f / 12);
    y[5] = x[2];
  }
};

struct Result {
  static constexpr int kFrom = 6, kTo = 4;
  static constexpr float kLargest[] = {1, 1, 1, 8, 8, 1};  // The factor of each point.
  static JND_INLINE void apply(const Vec* x, Vec* y) {
    const Vec even = x[1] + x[2], odd = x[1] - x[2];
    const Vec outer_even = x[3] + x[4], outer_odd = x[3] - x[4];
    y[0] = x[0] + even + outer_even;
    y[1] = odd + 2.0f * outer_odd;
    y[2] = even + 4.0f * outer_even;
    y[3] = odd + 8.0f * outer_odd + x[5];
  }
};

struct ResultTransposed {
  static constexpr int kFrom = 4, kTo = 6;
  static JND_INLINE void apply(const Vec* x, Vec* y) {
    const Vec even = x[0] + x[2], odd = x[1] + x[3];
    const Vec outer_even = x[0] + 4.0f * x[2], outer_odd = x[1] + 4.0f * x[3];
    y[0] = x[0];
    y[1] = even + odd;
    y[2] = even - odd;
    y[3] = outer_even + 2.0f * outer_odd;
    y[4] = outer_even - 2.0f * outer_odd;
    y[5] = x[3];
  }
};

struct FilterTransposed {
  static constexpr int kFrom = 6, kTo = 3;
  static constexpr float kLargest[] = {1.0f / 4, 1.0f / 6, 1.0f / 6, 1.0f / 6, 1.0f / 6, 1};
  static JND_INLINE void apply(const Vec* x, Vec* y) {
    const Vec even = (x[1] + x[2]) * (-1.0f / 6), outer_even = x[3] + x[4];
    y[0] = x[0] * 0.25f + even + outer_even * (1.0f / 24);
    y[1] = (x[2] - x[1]) * (1.0f / 6) + (x[3] - x[4]) * (1.0f / 12);
    y[2] = even + outer_even * (1.0f / 6) + x[5];
  }
};

// A square of vectors in memory.
struct Square {
  float* data;
  Index row_step, column_step;

  Vec at(int i, int j) const { return load(data + i * row_step + j * column_step); }
};

// Applies T along both axes.
template <class T>
JND_INLINE void transform(Square from, Square to) {
  Vec half[T::kTo][T::kFrom], x[T::kFrom], y[T::kTo];
  JND_UNROLL
  for (int j = 0; j < T::kFrom; j++, from.data += from.column_step) {
    JND_UNROLL
    for (int i = 0; i < T::kFrom; i++) x[i] = load(from.data + i * from.row_step);
    T::apply(x, y);
    JND_UNROLL
    for (int i = 0; i < T::kTo; i++) half[i][j] = y[i];
  }
  JND_UNROLL
  for (int i = 0; i < T::kTo; i++, to.data += to.row_step) {
    T::apply(half[i], y);
    JND_UNROLL
    for (int j = 0; j < T::kTo; j++) store(to.data + j * to.column_step, y[j]);
  }
}

// A limit for `doubtful` that ordinary results pass about once in 10^8 times.
constexpr float kNoChance = 0x1p-30f;

// One bit for each vector that T made, set where its rounding errors may be large beside it.
//
// Those errors are about 2^-24 of the size of the terms, and an ordinary result is 2^-7 of it. A
// lane that falls short of a threshold between the two may have cancelled by chance, so the
// shortfalls of all lanes are multiplied, and held to `limit`. A NaN or an infinity sets every bit.
template <class T>
JND_INLINE uint32_t doubtful(Square terms, Square results, float limit) {
  Vec size{};
  JND_UNROLL
  for (int i = 0; i < 6; i++) {
    Vec row{};
    JND_UNROLL
    for (int j = 0; j < 6; j++) row += T::kLargest[j] * abs(terms.at(i, j));
    size += T::kLargest[i] * row;
  }
  const Vec one = splat(1), empty = size == 0.0f ? one : Vec{};
  const Vec scale = 256.0f * kLanes / (size + empty);
  Ints bits{};
  JND_UNROLL
  for (int first = 0; first < T::kTo * T::kTo; first += kLanes) {
    Vec ratios[kLanes];
    JND_UNROLL
    for (int lane = 0, i = first; lane < kLanes; lane++, i++) {
      if (i >= T::kTo * T::kTo) {
        ratios[lane] = one;
        continue;
      }
      const Vec ratio = abs(results.at(i / T::kTo, i % T::kTo)) * scale + empty;
      ratios[lane] = one < ratio ? one : ratio;
    }
    const Vec products = reduce_each(ratios, [](Vec a, Vec b) { return a * b; });
    bits |= ~(products >= limit) & (1 << (first + lane_numbers()));
  }
  return uint32_t(sum(__builtin_convertvector(bits, Vec)));
}

// One matrix for each of the 36 points.
struct Matrices {
  Index pitch, step;

  Matrices(Index rows, Index pitch) : pitch(pitch), step(row_pitch(rows * pitch)) {}
  Index room() const { return 36 * step; }
  Square at(float* data, Index row, Index column) const {
    return {data + row * pitch + column, 6 * step, step};
  }
};

// Where each tile of a block begins, given the steps between positions.
std::vector<Index> corners(const Block& block, const Extents& steps) {
  std::vector<Index> found;
  found.reserve(block.count() / 16);
  for (Index n = 0; n < block.size[0]; n++) {
    for (Index z = 0; z < block.size[1]; z++) {
      for (Index y = 0; y < block.size[2]; y += 4) {
        for (Index x = 0; x < block.size[3]; x += 4) {
          found.push_back(n * steps[0] + z * steps[1] + y * steps[2] + x);
        }
      }
    }
  }
  return found;
}

// The floats that hold `channels` for each tap of the first axis, in whole vectors.
Index input_pitch(const Geometry& g, Index channels) {
  return row_pitch(g.taps / 9 * round_up(channels, kLanes));
}

// Fills matrices of tiles by channels.
void transform_inputs(const Convolution& conv, const Block& block, Range channels, float* to,
                      const Matrices& layout) {
  const Geometry& g = conv.geometry;
  const Planes planes(g, block);
  const std::vector<Index> taps = planes.offsets(1), tiles = corners(block, planes.steps);
  const Scratch packed(planes.room(kLanes)), by_position(planes.pitch * kLanes);
  fill(packed, planes.room(kLanes), 0);
  for (Index c = 0; c < channels.size; c += kLanes) {
    planes.pack(packed, conv.source + (channels.begin + c) * g.source_size,
                std::min(kLanes, channels.size - c));
    transpose(by_position, kLanes, packed, planes.pitch, kLanes, planes.pitch);
    for (Index z = 0; z < g.taps / 9; z++) {
      const Index column = z * round_up(channels.size, kLanes) + c;
      for (size_t t = 0; t < tiles.size(); t++) {
        transform<Input>(
            {by_position + (taps[9 * z] + tiles[t]) * kLanes, planes.steps[2] * kLanes, kLanes},
            layout.at(to, t, column));
      }
    }
  }
}

// Fills matrices of input channels by output channels, for tap `z` of the first axis.
void transform_filters(const Convolution& conv, const float* weights, Index z, Index first,
                       Index channels, Range outputs, float* to, const Matrices& layout) {
  const Index taps = conv.geometry.taps, length = conv.inputs() * taps;
  const Scratch by_tap(channels * taps * kLanes);
  for (Index o = 0; o < outputs.size; o += kLanes) {
    const Index count = std::min(kLanes, outputs.size - o);
    const float* filters = weights + (outputs.begin + o) * length + first * taps;
    // `doubtful` needs many lanes to tell an outlier from chance, so earlier filters fill the rest.
    const Index spare = std::min(kLanes - count, outputs.begin + o);
    if (count + spare < kLanes) fill(by_tap, channels * taps * kLanes, 0);
    transpose(by_tap, kLanes, filters, length, count, channels * taps);
    transpose(by_tap + count, kLanes, filters - spare * length, length, spare, channels * taps);
    for (Index c = 0; c < channels; c++) {
      transform<Filter>({by_tap + (c * taps + 9 * z) * kLanes, 3 * kLanes, kLanes},
                        layout.at(to, c, o));
    }
  }
}

// The plain sums at one position, for up to kLanes output channels.
void sum_directly(const Convolution& conv, const Extents& at, const float* filters, Index outputs,
                  float* to) {
  const Geometry& g = conv.geometry;
  const auto& [slices, down, across] = g.axes;
  const Index length = conv.inputs() * g.taps;
  const Scratch window(length), channels(conv.inputs());
  fill(window, length, 0);
  for (Index tap = 0; tap < g.taps; tap++) {
    const uint64_t z = at[1] * slices.read_step + slices.phases[0][tap / 9].offset;
    const uint64_t y = at[2] + down.phases[0][tap / 3 % 3].offset;
    const uint64_t x = at[3] + across.phases[0][tap % 3].offset;
    if (z >= uint64_t(slices.source) || y >= uint64_t(down.source) || x >= uint64_t(across.source))
      continue;
    const Index first =
        at[0] * g.source_channels * g.source_size + (z * down.source + y) * across.source + x;
    (conv.source + first).read(channels, conv.inputs(), g.source_size);
    scatter(window + tap, g.taps, channels, conv.inputs());
  }
  Vec sums[kLanes] = {};
  sweep(length, [&](Index k, auto lanes) {
    const Vec x = lanes.load(window + k);
    JND_UNROLL
    for (int o = 0; o < kLanes; o++) {
      sums[o] += x * lanes.load(filters + std::min<Index>(o, outputs - 1) * length + k);
    }
  });
  store(to, reduce_each(sums, [](Vec a, Vec b) { return a + b; }));
}

// Turns matrices of tiles by output channels into those channels of the target. Returns how many
// vectors were summed directly.
Index write_results(const Convolution& conv, const float* weights, const Block& block,
                    const Placement& placement, const std::vector<Index>& tiles, Range outputs,
                    float* from, const Matrices& layout, const Output& output) {
  const Index count = block.count(), pitch = row_pitch(count);
  const Extents steps = block.steps();
  const Scratch by_position(count * kLanes), rows((kLanes + 2) * pitch);
  const auto coordinates = [&](Index position) {
    Extents at;
    for (int a = 0; a < 4; a++) at[a] = block.start[a] + position / steps[a] % block.size[a];
    return at;
  };
  // A bit for each position of a tile that is not past the edge.
  std::vector<uint32_t> inside;
  for (Index corner : tiles) {
    const Extents at = coordinates(corner), ends = conv.geometry.positions();
    const auto ones = [&](int a, int each) {
      return (1u << each * std::min<Index>(4, ends[a] - at[a])) - 1;
    };
    inside.push_back(ones(3, 1) * 0x1111 & ones(2, 4));
  }
  Index repeated = 0;
  for (Index o = 0; o < outputs.size; o += kLanes) {
    const Index first = outputs.begin + o, channels = std::min(kLanes, outputs.size - o);
    for (size_t t = 0; t < tiles.size(); t++) {
      const Square terms = layout.at(from, t, o);
      const Square results{by_position + tiles[t] * kLanes, steps[2] * kLanes, kLanes};
      transform<Result>(terms, results);
      // One lane alone passes this limit at 2^-20 of its terms, which is above any rounding.
      uint32_t bits = doubtful<Result>(terms, results, kLanes / 4096.0f) & inside[t];
      // Where chance cannot be the cause, the tile has an outlier, which spoils all of it a little.
      if (bits && doubtful<Result>(terms, results, kNoChance) & inside[t]) bits = inside[t];
      for (; bits; bits &= bits - 1, repeated++) {
        const Index i = __builtin_ctz(bits), position = tiles[t] + i / 4 * steps[2] + i % 4;
        sum_directly(conv, coordinates(position),
                     weights + first * conv.inputs() * conv.geometry.taps, channels,
                     by_position + position * kLanes);
      }
    }
    transpose(rows, pitch, by_position, kLanes, count, kLanes);
    for (Index i = 0; i < channels; i++) {
      output.write(first + i, placement, rows + i * pitch, rows + kLanes * pitch, count);
    }
  }
  return repeated;
}

}  // namespace

Blocks blocks(const Geometry& geometry, Index tiles) {
  return Blocks(geometry.positions(), 16 * tiles, {1, 1, 4, 4});
}

bool suits(const Convolution& conv) {
  const Geometry& g = conv.geometry;
  if (conv.groups > 1 || g.phases() > 1 || conv.precision == Precision::kWhole) return false;
  if (conv.outputs() < std::min<Index>(kLanes, 8)) return false;  // Too few lanes for `doubtful`.
  // Tiles of bfloat16 are quicker than this, and would round its transformed values too coarsely.
  if (conv.precision == Precision::kHalf && conv.has_matrix_unit() && with_amx(Format::kPairs))
    return false;
  for (const Axis* axis : {&g.axes[1], &g.axes[2]}) {
    const auto& taps = axis->phases[0];
    if (axis->read_step > 1 || taps.size() != 3 || taps[2].offset - taps[0].offset > 2)
      return false;
  }
  // Rough cycles, for a processor that does two vector multiply-adds in each.
  const Extents n = g.positions();
  const double tiles = n[0] * n[1] * ceil_div(n[2], 4) * ceil_div(n[3], 4), slices = g.taps / 9;
  const double inputs = conv.inputs() * slices, vectors = ceil_div(conv.outputs(), kLanes);
  const double transforms = 300 * tiles * (slices * ceil_div(conv.inputs(), kLanes) + vectors);
  const double direct = 4.5 * inputs * conv.outputs() * g.batch * g.target_size / kLanes;
  return inputs * vectors * (70 + 6 * kLanes + 20 * tiles) + transforms < direct;
}

bool forward(const Convolution& conv, const float* weights, const Output& output) {
  const Geometry& g = conv.geometry;
  const Index inputs = conv.inputs(), slices = g.taps / 9;
  const Index panels = ceil_div(conv.outputs(), kWidth);
  const auto panel = [&](Index p) { return Range(conv.outputs(), panels, p, kWidth); };

  const Matrices whole(slices * inputs, kWidth);
  const bool shares = panels * whole.room() <= kMostShared && blocks(g, 64).count() > 1;
  const Scratch shared(shares ? panels * whole.room() : 0);
  if (shares) {
    const Index chunks = ceil_div(inputs, kChunk);
    conv.threads.run(panels * slices * chunks, [&](Index job) {
      const Index p = job / chunks / slices, z = job / chunks % slices;
      const Range chunk(inputs, chunks, job % chunks);
      float* to = shared + p * whole.room() + (z * inputs + chunk.begin) * kWidth;
      transform_filters(conv, weights, z, chunk.begin, chunk.size, panel(p), to, whole);
    });
  }

  const Blocks all = blocks(g, shares ? 24 : 64);
  const Index parts = conv.threads.parts(all.count(), 1, panels);
  // Past this many direct sums, the direct form is quicker for the whole.
  std::atomic<Index> budget{g.batch * g.target_size * ceil_div(conv.outputs(), kLanes) / 12};
  conv.threads.run(all.count() * parts, [&](Index job) {
    if (budget < 0) return;
    const Block block = all[job / parts];
    const Placement placement(g, block, block.steps());
    const std::vector<Index> tiles = corners(block, block.steps());
    const Index count = tiles.size(), chunk = shares ? inputs : kChunk;
    const Matrices left(count, input_pitch(g, inputs)), sums(count, kWidth);
    const Matrices right = shares ? whole : Matrices(chunk, kWidth);
    const Scratch transformed(left.room()), own(shares ? 0 : right.room()), products(sums.room());
    transform_inputs(conv, block, Range(inputs, 1, 0), transformed, left);
    const Range mine(panels, parts, job % parts);
    for (Index p = mine.begin; p < mine.end() && budget >= 0; p++) {
      const Range outputs = panel(p);
      for (Index z = 0; z < slices; z++) {
        for (Index c = 0; c < inputs; c += chunk) {
          const Index depth = std::min(chunk, inputs - c);
          if (!shares) transform_filters(conv, weights, z, c, depth, outputs, own, right);
          const float* filters = shares ? shared + p * whole.room() + z * inputs * kWidth : own;
          const float* data = transformed + z * round_up(inputs, kLanes) + c;
          // The products overlap with fetching the next chunk's filters.
          const Index next = (c + depth) % inputs;
          const Range coming = next ? outputs : panel(std::min(p + 1, panels - 1));
          Ahead ahead(36 * count * outputs.size * depth);
          if (!shares)
            ahead.add(weights + (coming.begin * inputs + next) * g.taps,
                      std::min(chunk, inputs - next) * g.taps, coming.size, inputs * g.taps);
          if (!next) output.fetch(ahead, placement, outputs.begin, outputs.size);
          for (Index q = 0; q < 36; q++) {
            gemm_in_place({count, outputs.size, depth}, {data + q * left.step, left.pitch},
                          {filters + q * right.step, kWidth},
                          Target{products + q * sums.step, kWidth, z || c, nullptr, &ahead});
          }
        }
      }
      budget -=
          write_results(conv, weights, block, placement, tiles, outputs, products, sums, output);
    }
  });
  return budget >= 0;
}

bool weight_gradient(const Convolution& conv, const Blocks& blocks, const Share& share,
                     Floats gradient, float* result) {
  const Geometry& g = conv.geometry;
  const Index inputs = share.inputs.size, slices = g.taps / 9, outputs = share.outputs.size;
  const Index pitch = round_up(outputs, kLanes);
  const Matrices sums(slices * inputs, pitch);
  const Scratch products(sums.room());
  for (Index b = share.blocks.begin; b < share.blocks.end(); b++) {
    const Block block = blocks[b];
    const Placement placement(g, block, block.steps());
    const std::vector<Index> tiles = corners(block, block.steps());
    const Index count = tiles.size();
    const Matrices left(count, input_pitch(g, inputs)), right(count, pitch);
    const Scratch transformed(left.room()), gradients(right.room());
    transform_inputs(conv, block, share.inputs, transformed, left);
    const Scratch by_position(block.count() * kLanes);
    for (Index o = 0; o < outputs; o += kLanes) {
      read_by_position(by_position, kLanes, g, block, placement,
                       gradient + (share.outputs.begin + o) * g.target_size,
                       std::min(kLanes, outputs - o));
      for (Index t = 0; t < count; t++) {
        transform<ResultTransposed>(
            {by_position + tiles[t] * kLanes, block.size[3] * kLanes, kLanes},
            right.at(gradients, t, o));
      }
    }
    for (Index q = 0; q < 36; q++) {
      for (Index z = 0; z < slices; z++) {
        gemm_in_place(
            {inputs, outputs, count},
            {transformed + q * left.step + z * round_up(inputs, kLanes), left.pitch, true},
            {gradients + q * right.step, pitch},
            Target{products + q * sums.step + z * inputs * pitch, pitch, b > share.blocks.begin});
      }
    }
  }
  const Index rows = inputs * g.taps, length = conv.inputs() * g.taps;
  const Scratch by_tap(rows * kLanes);
  for (Index o = 0; o < outputs; o += kLanes) {
    for (Index c = 0; c < inputs; c++) {
      for (Index z = 0; z < slices; z++) {
        const Square terms = sums.at(products, z * inputs + c, o);
        const Square results{by_tap + (c * g.taps + 9 * z) * kLanes, 3 * kLanes, kLanes};
        transform<FilterTransposed>(terms, results);
        // These sums are too long to repeat one by one.
        if (doubtful<FilterTransposed>(terms, results, kNoChance)) return false;
      }
    }
    transpose(result + (share.outputs.begin + o) * length + share.inputs.begin * g.taps, length,
              by_tap, kLanes, rows, std::min(kLanes, outputs - o));
  }
  return true;
}

}  // namespace jnd::winograd
