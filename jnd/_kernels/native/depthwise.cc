// Depthwise convolution of images. It does too little arithmetic to pay for copying planes, so it
// reads the source where it lies and masks what falls outside a row.
#include "conv.h"

namespace jnd::depthwise {
namespace {

// The even lanes of two vectors, in the order that is quickest to make, and the way back.
struct Evens {
  static constexpr int at(int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kLanes; }
};
struct InOrder {
  static constexpr int at(int i) { return i % (kLanes / 2) / 2 * 4 + i / (kLanes / 2) * 2 + i % 2; }
};

template <int Stride>
JND_INLINE Vec read(const float* p) {
  return Stride == 1 ? load(p) : shuffle<Evens>(load(p), load(p + kLanes));
}

// One channel of one sample, and what is the same for all.
struct Image {
  const Axis &down, &across;
  const float *zeros, *masks;  // A row of padding; a vector for each strip and column of taps.
  const float *source, *filter;
  float* target;
  float scale, shift, low, high;
};

// Where strip `i` of a row begins. The last overlaps the one before it.
Index strip_start(Index i, Index length) {
  return std::max<Index>(0, std::min(i * kLanes, length - kLanes));
}

// Works on Rows rows at a time, so that each vector that is read serves several.
template <int Height, int Stride, int Rows>
void filter_image(const Image& image) {
  constexpr int kRead = (Rows - 1) * Stride + Height;
  const Index height = image.down.target, width = image.across.target;
  const Index columns = image.across.phases[0].size(), strips = ceil_div(width, kLanes);
  const Tap* taps = image.across.phases[0].data();
  for (Index band = 0; band < height; band += Rows) {
    const Index top = std::max<Index>(0, std::min(band, height - Rows));
    const float* rows[kRead];
    JND_UNROLL
    for (int i = 0; i < kRead; i++) {
      const Index y = top * Stride + image.down.phases[0][0].offset + i;
      const bool inside = uint64_t(y) < uint64_t(image.down.source);
      rows[i] = inside ? image.source + y * image.across.source : image.zeros;
    }
    for (Index strip = 0; strip < strips; strip++) {
      const Index x = strip_start(strip, width);
      // The processor does not foresee reads that go down the columns, so ask for the next band.
      const Index ahead = (top + Rows) * width + x * Rows;
      JND_UNROLL
      for (int i = 0; i < Rows * kLanes * Stride * Stride; i += 16) {
        __builtin_prefetch(image.source + ahead * Stride * Stride + Height * image.across.source +
                           i);
        if (i < Rows * kLanes) __builtin_prefetch(image.target + ahead + i, 1);
      }
      Vec sums[Rows] = {};
      for (Index column = 0; column < columns; column++) {
        const Ints mask = (Ints)load(image.masks + (strip * columns + column) * kLanes);
        const Index at = x * Stride + taps[column].offset;
        Vec weights[Height];
        JND_UNROLL
        for (int k = 0; k < Height; k++) weights[k] = splat(image.filter[k * columns + column]);
        JND_UNROLL
        for (int i = 0; i < kRead; i++) {
          const Vec value = (Vec)((Ints)read<Stride>(rows[i] + at) & mask);
          JND_UNROLL
          for (int k = i % Stride; k < Height; k += Stride) {
            if (k <= i && i - k < Rows * Stride) sums[(i - k) / Stride] += weights[k] * value;
          }
        }
      }
      const Vec scale = splat(image.scale), shift = splat(image.shift);
      const Vec low = splat(image.low), high = splat(image.high);
      float* to = image.target + top * width + x;
      JND_UNROLL
      for (int r = 0; r < Rows; r++) {
        const Vec sum = Stride == 1 ? sums[r] : shuffle<InOrder>(sums[r], sums[r]);
        sums[r] = clamp(sum * scale + shift, low, high);
      }
      if (width >= kLanes && height >= Rows) {
        JND_UNROLL
        for (int r = 0; r < Rows; r++) store(to + r * width, sums[r]);
      } else {
        float results[Rows][kLanes];
        JND_UNROLL
        for (int r = 0; r < Rows; r++) store(results[r], sums[r]);
        for (Index r = 0; r < std::min<Index>(Rows, height); r++) {
          copy(to + r * width, results[r], std::min(width, kLanes));
        }
      }
    }
  }
}

using Filter = void (*)(const Image&);

template <int Height>
Filter choose(const Axis& down) {
  const bool by_sevens = round_up(down.target, 7) <= round_up(down.target, 6);
  if (down.read_step == 1)
    return by_sevens ? filter_image<Height, 1, 7> : filter_image<Height, 1, 6>;
  return by_sevens ? filter_image<Height, 2, 7> : filter_image<Height, 2, 6>;
}

}  // namespace

bool suits(const Convolution& conv) {
  const Geometry& g = conv.geometry;
  const Axis &slices = g.axes[0], &down = g.axes[1];
  if (conv.inputs() > 1 || conv.outputs() > 1 || g.phases() > 1) return false;
  const Index height = down.phases[0].size();
  return slices.source == 1 && slices.target == 1 && slices.phases[0].size() == 1 &&
         slices.phases[0][0].offset == 0 && (height == 3 || height == 5 || height == 7) &&
         down.phases[0].back().offset - down.phases[0][0].offset == height - 1 &&
         down.read_step <= 2 && down.read_step == g.axes[2].read_step &&
         g.batch * conv.groups >= conv.threads.count();
}

void forward(const Convolution& conv, const float* weights, const Output& output) {
  const Geometry& g = conv.geometry;
  const Axis &down = g.axes[1], &across = g.axes[2];
  const Index height = down.phases[0].size(), stride = down.read_step;
  const Filter filter = (height == 3 ? choose<3> : height == 5 ? choose<5> : choose<7>)(down);

  // How far the reads of a row may stray from it.
  const std::vector<Tap>& taps = across.phases[0];
  const Index margin =
      std::max({-taps[0].offset, Index{0},
                (across.target + kLanes) * stride + taps.back().offset - across.source});
  const Index strips = ceil_div(across.target, kLanes), images = g.batch * conv.groups;
  const Scratch zeros(across.source + 2 * margin), masks(strips * taps.size() * kLanes);
  fill(zeros, across.source + 2 * margin, 0);
  for (Index strip = 0, at = 0; strip < strips; strip++) {
    for (const Tap& tap : taps) {
      float inside[2 * kLanes];
      for (Index i = 0, x = strip_start(strip, across.target) * stride + tap.offset; i < 2 * kLanes;
           i++, x++) {
        inside[i] = x >= 0 && x < across.source;
      }
      store(masks + at++ * kLanes, (Vec)((stride == 1 ? read<1>(inside) : read<2>(inside)) > 0.0f));
    }
  }

  const bool directly = output.epilogue.clamps() && !output.epilogue.residual;
  conv.threads.run_range(
      images, g.target_size * g.taps / kLanes + 100, [&](Index begin, Index end) {
        const Index room = directly ? 0 : round_up(g.target_size, kLanes);
        const Scratch sums(room), spare(2 * room);
        for (Index i = begin, channel = begin % conv.groups; i < end; i++) {
          Image image{down,
                      across,
                      zeros + margin,
                      masks,
                      (conv.source + i * g.source_size).words(),
                      weights + channel * g.taps,
                      sums,
                      1,
                      0,
                      -kInfinity,
                      kInfinity};
          // At either end of the array, stray reads need a copy with room around it.
          const bool copies =
              conv.source.is_half() || std::min(i, images - 1 - i) * g.source_size < margin;
          const Scratch roomy(copies ? g.source_size + 2 * margin : 0);
          if (copies) {
            (conv.source + i * g.source_size).read(roomy + margin, g.source_size);
            image.source = roomy + margin;
          }
          if (directly) {
            image.target = output.epilogue.result.words() + i * g.target_size;
            image.scale = output.scale[channel];
            image.shift = output.shift[channel];
            image.low = output.epilogue.low();
            image.high = output.epilogue.high();
          }
          filter(image);
          if (!directly) {
            (output.epilogue + i * g.target_size)
                .write(sums, g.target_size, {output.scale[channel]}, {output.shift[channel]},
                       spare);
          }
          if (++channel == conv.groups) channel = 0;
        }
      });
}

}  // namespace jnd::depthwise
