// Products of whole arrays: a linear layer, its two gradients, and batches of matrices.
#include "moves.h"
#include "product.h"

namespace jnd {
namespace {

constexpr Index kFewRows = 5, kStep = 2 * kLanes;

struct Pair {
  Vec first, second;
};

JND_INLINE Pair load_pair(const float* p) { return {load(p), load(p + kLanes)}; }

// This gives the even elements, then the odd ones.
JND_INLINE Pair load_pair(const BFloat16* p) {
  Bits bits;
  std::memcpy(&bits, p, sizeof bits);
  return {(Vec)(bits << 16), (Vec)(bits & 0xffff0000u)};
}

// x @ weight.T for an x of few rows, as in decoding. The time goes into reading the weights, so
// they are read once, in order and where they lie, with vectors along the depth.
template <class Weight>
struct FewRows {
  const Problem& p;
  const float* x;  // In the order of `load_pair`, with rows padded to whole steps.

  template <int Rows, int Outputs>
  void tile(Index row, Index output, float* to, Index to_pitch) const {
    Vec sums[Rows][Outputs] = {};
    const Index depth = p.sizes.depth, pitch = round_up(depth, kStep);
    const auto step = [&](Index k, const Weight* from, Index distance) {
      JND_UNROLL
      for (int j = 0; j < Outputs; j++) {
        const Pair w = load_pair(from + j * distance);
        JND_UNROLL
        for (int i = 0; i < Rows; i++) {
          const Pair left = load_pair(x + (row + i) * pitch + k);
          sums[i][j] += left.first * w.first;
          sums[i][j] += left.second * w.second;
        }
      }
    };
    const Weight* first = reinterpret_cast<const Weight*>(p.b.data.words()) + output * depth;
    const Weight* next = output + 2 * Outputs > p.sizes.columns ? first : first + Outputs * depth;
    Index k = 0;
    for (; k + kStep <= depth; k += kStep) {
      JND_UNROLL
      for (size_t byte = 0; byte < Outputs * kStep * sizeof(Weight); byte += 64) {
        __builtin_prefetch(next + k * Outputs + byte / sizeof(Weight));
      }
      step(k, first + k, depth);
    }
    if (k < depth) {
      Weight ends[Outputs][kStep] = {};
      for (int j = 0; j < Outputs; j++) {
        std::memcpy(ends[j], first + j * depth + k, (depth - k) * sizeof(Weight));
      }
      step(k, ends[0], kStep);
    }
    JND_UNROLL
    for (int i = 0; i < Rows * Outputs; i++) {
      to[(row + i / Outputs) * to_pitch + i % Outputs] = sum(sums[i / Outputs][i % Outputs]);
    }
  }

  template <int Outputs>
  void column(Index output, float* to, Index pitch) const {
    Index row = 0;
    for (; row + 2 <= p.sizes.rows; row += 2) tile<2, Outputs>(row, output, to, pitch);
    if (row < p.sizes.rows) tile<1, Outputs>(row, output, to, pitch);
  }

  void run(const Threads& threads) const {
    const Sizes& all = p.sizes;
    threads.run_range(
        ceil_div(all.columns, 4), all.depth * (all.rows + 1) / 2, [&](Index begin, Index end) {
          const Index first = 4 * begin, count = std::min(4 * end, all.columns) - first;
          const Scratch sums(all.rows * count), spare(2 * count);
          Index j = 0;
          for (; j + 4 <= count; j += 4) column<4>(first + j, sums + j, count);
          for (; j < count; j++) column<1>(first + j, sums + j, count);
          for (Index i = 0; i < all.rows; i++) p.write(i, first, sums + i * count, count, spare);
        });
  }
};

void few_rows(const Threads& threads, const Problem& p) {
  const Index depth = p.sizes.depth, pitch = round_up(depth, kStep);
  const Scratch x(p.sizes.rows * pitch);
  fill(x, p.sizes.rows * pitch, 0);
  for (Index i = 0; i < p.sizes.rows; i++) p.a.run(i).read(x + i * pitch, depth);
  if (!p.b.data.is_half()) return FewRows<float>{p, x}.run(threads);
  for (Index k = 0; k < p.sizes.rows * pitch; k += kStep) {
    const Vec a = load(x + k), b = load(x + k + kLanes);
    store(x + k, shuffle<Alternate<0>>(a, b));
    store(x + k + kLanes, shuffle<Alternate<1>>(a, b));
  }
  FewRows<BFloat16>{p, x}.run(threads);
}

}  // namespace

// y (batch, rows, columns) = a (batch, rows, depth) @ b (batch, depth, columns), either of which
// may be stored transposed. A b of rank 4 is a packed weight: (panels, words, kPanel, 1 or 2).
JND_KERNEL(product) {
  const Array &a = call.array("a"), &b = call.array("b"), &y = call.array("y");
  const bool a_transposed = call.integer("a_transposed"),
             b_transposed = call.integer("b_transposed");
  const Columns columns(call, y.shape[2]);
  const Problem p{{y.shape[1], y.shape[2], a.shape[a_transposed ? 1 : 2]},
                  y.shape[0],
                  {a.floats(), a.shape[2], a_transposed},
                  {b.floats(), b.shape[2], b_transposed},
                  b.rank == 4,
                  precision_for(call, a.floats()),
                  Epilogue(call),
                  columns.scale,
                  columns.shift};
  const bool is_linear = p.batch == 1 && !a_transposed && b_transposed && !p.packed;
  if (is_linear && p.sizes.rows <= kFewRows && b.type != Type::kFloat16)
    return few_rows(call.threads, p);
  multiply(call.threads, p);
}

// y (columns) = the sum of the rows of x (rows, columns), which is the gradient of a bias.
JND_KERNEL(column_sums) {
  const Array& x = call.array("x");
  const Index rows = x.shape[0], columns = x.shape[1],
              shares = std::min(ceil_div(rows, 64), 4 * call.threads.count());
  const Scratch sums(shares * columns);
  fill(sums, shares * columns, 0);
  x.floats().typed([&](const auto* data) {
    call.threads.run(shares, [&](Index share) {
      const Range some(rows, shares, share);
      for (Index row = some.begin; row < some.end(); row++) {
        sweep(columns,
              [to = sums + share * columns, from = data + row * columns](Index i, auto lanes) {
                lanes.store(to + i, lanes.load(to + i) + lanes.load(from + i));
              });
      }
    });
  });
  add_shares(call.threads, call.floats("y"), sums, shares, columns);
}

}  // namespace jnd
