// Products with weights of 8 or 4 bits, in the layout that quantized.py describes. The input is
// rounded to 8 bits in the same blocks, so that each block is summed in integers.
#include "dots.h"
#include "moves.h"
#include "product.h"

namespace jnd {
namespace {

constexpr Index kBlock = 32, kVectors = kPanel / kLanes;

// One block of a row of the input.
struct Rounded {
  int32_t words[kBlock / 4];  // Four signed bytes each.
  float scale;
  int32_t excess;  // Their products with the code for zero.
};

// `x` has whole blocks. An infinity or a NaN makes its block's scale NaN.
void round_row(Rounded* to, const float* x, Index blocks, int zero) {
  using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  for (Index b = 0; b < blocks; b++, x += kBlock) {
    Ints sizes{};
    for (Index i = 0; i < kBlock; i += kLanes) {
      const Ints size = (Ints)load(x + i) & 0x7fffffff;
      sizes = size > sizes ? size : sizes;
    }
    const float top = ((Vec)largest(sizes))[0], inverse = top > 1e-35f ? 127 / top : 0;
    Vec totals{};
    for (Index i = 0; i < kBlock; i += kLanes) {
      const Vec shifted = load(x + i) * inverse + 0x1.8p23f;  // Its last bits are the integer.
      // In one step, GCC would move each lane apart.
      const Bytes bytes =
          __builtin_convertvector(__builtin_convertvector((Ints)shifted, Shorts), Bytes);
      std::memcpy(&to[b].words[i / 4], &bytes, sizeof bytes);
      totals += shifted - 0x1.8p23f;
    }
    to[b].scale = top / 127 + (top - top);
    to[b].excess = top < kInfinity ? zero * int32_t(sum(totals)) : 0;
  }
}

template <int Width>
struct Weight {
  // The words of one output in a block, and the code that stands for zero.
  static constexpr int kWords = Width, kZero = 1 << (Width - 1);
  const float* codes;
  const BFloat16* scales;
  Index blocks;

  Weight(const Array& codes, const Array& scales)
      : codes(static_cast<const float*>(codes.data)),
        scales(static_cast<const BFloat16*>(scales.data)),
        blocks(codes.shape[1]) {}

  // Rows of the input by `Count` vectors of a panel, from the output `first`.
  template <int Rows, int Count>
  JND_INLINE void tile(const Rounded* x, Index first, float* to, Index pitch) const {
    const Index at = first / kPanel * blocks;
    const float* words = codes + at * kWords * kPanel + first % kPanel;
    const BFloat16* factors = scales + at * kPanel + first % kPanel;
    Vec sums[Rows][Count] = {};
    for (Index b = 0; b < blocks; b++, words += kWords * kPanel, factors += kPanel) {
      Dots<Width> dots[Rows][Count] = {};
      JND_UNROLL
      for (int k = 0; k < kWords; k++) {
        if (Rows < 4) __builtin_prefetch(words + k * kPanel + 512);
        JND_UNROLL
        for (int j = 0; j < Count; j++) {
          const Bits word = (Bits)load(words + k * kPanel + j * kLanes);
          JND_UNROLL
          for (int i = 0; i < Rows; i++) {
            const int32_t* bytes = x[i * blocks + b].words;
            dots[i][j].add(Width == 4 ? word & 0x0f0f0f0f : word, bytes[k]);
            if (Width == 4) dots[i][j].add(word >> 4 & 0x0f0f0f0f, bytes[k + 4]);
          }
        }
      }
      JND_UNROLL
      for (int j = 0; j < Count; j++) {
        const Vec scale = load(factors + j * kLanes);
        JND_UNROLL
        for (int i = 0; i < Rows; i++) {
          const Rounded& own = x[i * blocks + b];
          const Ints total = dots[i][j].total() - (Dots<Width>::kCentred ? 0 : own.excess);
          sums[i][j] += __builtin_convertvector(total, Vec) * (scale * own.scale);
        }
      }
    }
    JND_UNROLL
    for (int i = 0; i < Rows * Count; i++)
      store(to + i / Count * pitch + i % Count * kLanes, sums[i / Count][i % Count]);
  }

  void panel(const Rounded* x, Index rows, Index first, float* to, Index pitch) const {
    constexpr int kRows = kRegisters / 4;
    Index i = 0;
    for (; i + kRows <= rows; i += kRows) {
      for (Index j = 0; j < kPanel; j += kLanes)
        tile<kRows, 1>(x + i * blocks, first + j, to + i * pitch + j, pitch);
    }
    for (; i < rows; i++) tile<1, kVectors>(x + i * blocks, first, to + i * pitch, pitch);
  }

  void multiply(const Threads& threads, const Problem& p) const {
    const Sizes& all = p.sizes;
    const Scratch room(all.rows * blocks * sizeof(Rounded) / 4);
    auto* x = reinterpret_cast<Rounded*>(&room[0]);
    threads.run_range(all.rows, all.depth, [&](Index begin, Index end) {
      const Scratch row(blocks * kBlock);
      fill(row + (blocks - 1) * kBlock, kBlock, 0);
      for (Index i = begin; i < end; i++) {
        p.a.run(i).read(row, all.depth);
        round_row(x + i * blocks, row, blocks, kZero);
      }
    });
    const Index tall = ceil_div(all.rows, 64), panels = ceil_div(all.columns, kPanel);
    const Index cost = (all.rows / tall + 2) * all.depth;
    threads.run_range(tall * panels, cost, [&](Index begin, Index end) {
      constexpr Index kPitch = 16 * kPanel;
      const Scratch sums(64 * kPitch), spare(2 * kPitch);
      for (Index count; begin < end; begin += count) {
        const Range rows(all.rows, tall, begin / panels, 8);
        const Index first = begin % panels * kPanel;
        count = std::min({kPitch / kPanel, end - begin, panels - begin % panels});
        for (Index j = 0; j < count * kPanel; j += kPanel)
          panel(x + rows.begin * blocks, rows.size, first + j, sums + j, kPitch);
        const Index length = std::min(count * kPanel, all.columns - first);
        for (Index i = 0; i < rows.size; i++)
          p.write(rows.begin + i, first, sums + i * kPitch, length, spare);
      }
    });
  }

  // Writes the weight's transpose, whose rows and columns are whole blocks and panels.
  void widen(const Threads& threads, float* to, Index panels) const {
    threads.run_range(blocks, panels * kPanel * kBlock / 2, [&](Index begin, Index end) {
      for (Index i = begin * panels * kVectors; i < end * panels * kVectors; i++) {
        const Index b = i / kVectors / panels, output = i * kLanes % (panels * kPanel);
        const Index at = output / kPanel * blocks + b, lane = output % kPanel;
        const Vec scale = load(scales + at * kPanel + lane);
        JND_UNROLL
        for (int k = 0; k < kBlock; k++) {
          const Bits word = (Bits)load(codes + (at * kWords + k / 4 % kWords) * kPanel + lane);
          const Ints code = (Ints)(word >> (k % 4 * 8 + k / 4 / kWords * 4) & ((1 << Width) - 1));
          store(to + (b * kBlock + k) * panels * kPanel + output,
                __builtin_convertvector(code - kZero, Vec) * scale);
        }
      }
    });
  }
};

template <class F>
void with_weight(const Call& call, F f) {
  const Array &codes = call.array("codes"), &scales = call.array("scales");
  if (call.integer("bits") == 4) return f(Weight<4>(codes, scales));
  f(Weight<8>(codes, scales));
}

}  // namespace

// y (rows, outputs) = x (rows, inputs) @ weight.T
JND_KERNEL(quantized_product) {
  const Array &x = call.array("x"), &y = call.array("y");
  const Columns columns(call, y.shape[1]);
  const Problem p{{y.shape[0], y.shape[1], x.shape[1]},
                  1,
                  {x.floats(), x.shape[1]},
                  {},
                  true,
                  Precision::kWhole,
                  Epilogue(call),
                  columns.scale,
                  columns.shift};
  with_weight(call, [&](const auto& weight) { weight.multiply(call.threads, p); });
}

JND_KERNEL(widen) {
  const Array& y = call.array("y");
  float* to = y.float32();
  call.array("after");  // It only keeps XLA from doing this early.
  with_weight(call,
              [&](const auto& weight) { weight.widen(call.threads, to, y.shape[1] / kPanel); });
}

}  // namespace jnd
