// Attention, a block of queries against a block of keys at a time, with a running softmax.
//
// Scores are held as keys by queries. Vectors then run along the queries, so the softmax needs no
// sums across lanes, and keys and values are read where they lie.
#include <cmath>

#include "functions.h"
#include "gemm.h"
#include "moves.h"
#include "runtime.h"

namespace jnd {
namespace {

constexpr Index kQueries = 64, kKeys = 96;

// Inputs: query (B, H, L, E), key (B, G, S, E), value (B, G, S, V), and perhaps a mask of booleans
// or floats that broadcasts to (B, H, L, S). The scale is the last input.
// Settings: whether it is causal.
struct Problem {
  const float *query, *key, *value;
  const Array& mask;
  Index batch, heads, key_heads, queries, keys, width, value_width, blocks;
  bool causal;
  float scale;

  explicit Problem(const Call& call)
      : query(call.inputs[0].floats()),
        key(call.inputs[1].floats()),
        value(call.inputs[2].floats()),
        mask(call.inputs[3]),
        batch(call.inputs[0].shape[0]),
        heads(call.inputs[0].shape[1]),
        key_heads(call.inputs[1].shape[1]),
        queries(call.inputs[0].shape[2]),
        keys(call.inputs[1].shape[2]),
        width(call.inputs[0].shape[3]),
        value_width(call.inputs[2].shape[3]),
        blocks(ceil_div(queries, kQueries)),
        causal(call.ints[0]),
        scale(*call.inputs.back().floats()) {}
};

// Some queries of one head.
class QueryBlock {
 public:
  // `head` counts through the batch too.
  QueryBlock(const Problem& p, Index head, Index block)
      : range(p.queries, p.blocks, block, kLanes),
        row(head * p.queries + range.begin),
        columns(round_up(range.size, kLanes)),
        seen(p.causal ? std::min(p.keys, range.end()) : p.keys),
        key(p.key + head / (p.heads / p.key_heads) * p.keys * p.width),
        value(p.value + head / (p.heads / p.key_heads) * p.keys * p.value_width),
        p_(p),
        head_(head),
        scaled_(p.width * kQueries),
        bias_(p.mask.data ? (kKeys + kQueries) * kKeys : 0) {
    to_columns(scaled_, p.query, p.width);
    for (Index i = 0; i < p.width * kQueries; i += kLanes) {
      store(scaled_ + i, load(scaled_ + i) * p.scale);
    }
  }

  // This block's rows of a (B, H, L, width) array, as columns.
  void to_columns(float* to, const float* array, Index width) const {
    if (range.size < kQueries) fill(to, width * kQueries, 0);
    transpose(to, kQueries, array + row * width, width, range.size, width);
  }

  void from_columns(float* array, const float* from, Index width) const {
    transpose(array + row * width, width, from, kQueries, width, range.size);
  }

  // The masked scores of `count` keys from `first`. False if the mask hides them all.
  bool scores(float* to, Index first, Index count) const {
    if (p_.mask.data && !read_mask(first, count)) return false;
    gemm({count, columns, p_.width}, Strided{key + first * p_.width, p_.width},
         Strided{scaled_, kQueries}, {to, kQueries});
    for (Index j = 0; p_.mask.data && j < count; j++) {
      for (Index i = j * kQueries; i < j * kQueries + columns; i += kLanes) {
        const Vec bias = load(bias_ + i);
        store(to + i, p_.mask.element_bytes > 1 ? load(to + i) + bias
                      : bias == 0.0f            ? load(to + i)
                                                : bias);
      }
    }
    for (Index j = std::max<Index>(0, range.begin - first + 1); p_.causal && j < count; j++) {
      fill(to + j * kQueries, std::min(columns, first + j - range.begin), -kInfinity);
    }
    return true;
  }

  const Range range;
  const Index row, columns, seen;
  const float *const key, *const value;

 private:
  // Fills `bias_` with what the mask adds to the scores.
  bool read_mask(Index first, Index count) const {
    const Index* shape = p_.mask.shape;
    const Index matrix = head_ / p_.heads % shape[0] * shape[1] + head_ % p_.heads % shape[1];
    const Index rows = shape[2] > 1 ? range.size : 1, step = shape[3] > 1;
    float* by_query = bias_ + kKeys * kQueries;
    bool visible = false;
    for (Index i = 0; i < rows; i++) {
      const Index at = (matrix * shape[2] + (range.begin + i) % shape[2]) * shape[3] + first * step;
      float* to = by_query + i * kKeys;
      if (p_.mask.element_bytes > 1) {
        gather(to, p_.mask.floats() + at, step, count);
      } else {
        constexpr float kBias[] = {-kInfinity, 0};
        const auto* from = static_cast<const uint8_t*>(p_.mask.data) + at;
        for (Index j = 0; j < count; j++) to[j] = kBias[from[j * step] != 0];
      }
      for (Index j = 0; j < count && !visible; j++) visible = to[j] != -kInfinity;
    }
    if (!visible) return false;
    if (shape[2] == 1) {
      for (Index j = 0; j < count; j++) fill(bias_ + j * kQueries, columns, by_query[j]);
    } else {
      if (rows < columns) fill(bias_, count * kQueries, 0);
      transpose(bias_, kQueries, by_query, kKeys, rows, count);
    }
    return true;
  }

  const Problem& p_;
  const Index head_;
  const Scratch scaled_, bias_;
};

// A query that has seen nothing subtracts zero, which keeps its weights zero rather than NaN.
JND_INLINE Vec finite_or_zero(Vec top) { return top == -kInfinity ? Vec{} : top; }

void scale_column(float* data, Index rows, Vec factor) {
  for (Index j = 0; j < rows; j++) store(data + j * kQueries, load(data + j * kQueries) * factor);
}

}  // namespace

// Outputs: the result, and each query's largest score and sum of weights.
void attention(const Call& call) {
  const Problem p(call);
  call.threads.run(p.batch * p.heads * p.blocks, [&](Index job) {
    // Later queries see more keys, so they start first.
    const QueryBlock block(p, job / p.blocks, p.blocks - 1 - job % p.blocks);
    const Scratch weights(kKeys * kQueries), result(p.value_width * kQueries);
    float tops[kQueries], totals[kQueries] = {};
    fill(tops, kQueries, -kInfinity);
    fill(result, p.value_width * kQueries, 0);
    for (Index first = 0; first < block.seen; first += kKeys) {
      const Index count = std::min(kKeys, block.seen - first);
      if (!block.scores(weights, first, count)) continue;
      for (Index i = 0; i < block.columns; i += kLanes) {
        float* column = weights + i;
        const Vec before = load(tops + i);
        Vec top = before, total{};
        for (Index j = 0; j < count; j++) {
          const Vec score = load(column + j * kQueries);
          top = score > top ? score : top;
        }
        const Vec base = finite_or_zero(top), shrink = exp(before - base);
        for (Index j = 0; j < count; j++) {
          const Vec weight = exp(load(column + j * kQueries) - base);
          store(column + j * kQueries, weight);
          total += weight;
        }
        store(tops + i, top);
        store(totals + i, load(totals + i) * shrink + total);
        if (first) scale_column(result + i, p.value_width, shrink);
      }
      gemm({p.value_width, block.columns, count},
           Strided{block.value + first * p.value_width, 1, p.value_width},
           Strided{weights, kQueries}, {result, kQueries, true});
    }
    for (Index i = 0; i < block.columns; i += kLanes) {
      const Vec total = load(totals + i);
      scale_column(result + i, p.value_width, total == 0.0f ? Vec{} : 1.0f / total);
    }
    block.from_columns(call.outputs[0].floats(), result, p.value_width);
    copy(call.outputs[1].floats() + block.row, tops, block.range.size);
    copy(call.outputs[2].floats() + block.row, totals, block.range.size);
  });
}

// Further inputs: the three outputs of `attention`, and the result's gradient.
// Outputs: the query's gradient, and shares of the key's and the value's along a new first axis.
void attention_backward(const Call& call) {
  const Problem p(call);
  const float* dy = call.inputs[7].floats();
  const Index shares = call.outputs[1].shape[0], group = p.heads / p.key_heads;
  const Index key_pitch = round_up(p.width, kLanes), value_pitch = round_up(p.value_width, kLanes);
  call.threads.run(shares * p.batch * p.key_heads, [&](Index job) {
    const Index share = job / (p.batch * p.key_heads), key_head = job % (p.batch * p.key_heads);
    const Scratch dk(p.keys * key_pitch), dv(p.keys * value_pitch), dq(p.width * kQueries);
    const Scratch weights(kKeys * kQueries), slopes(kKeys * kQueries);
    const Scratch query_rows(kQueries * key_pitch), dy_rows(kQueries * value_pitch);
    const Scratch dy_columns(p.value_width * kQueries);
    fill(dk, p.keys * key_pitch, 0);
    fill(dv, p.keys * value_pitch, 0);
    for (Index unit = share; unit < group * p.blocks; unit += shares) {
      const QueryBlock block(p, key_head * group + unit / p.blocks, unit % p.blocks);
      const Index size = block.range.size;
      float tops[kQueries] = {}, inverses[kQueries] = {}, means[kQueries] = {};
      for (Index i = 0, row = block.row; i < size; i++, row++) {
        const float* y = call.inputs[4].floats() + row * p.value_width;
        const float *slope = dy + row * p.value_width, total = call.inputs[6].floats()[row];
        Vec products{};
        sweep(p.value_width,
              [&](Index j, auto lanes) { products += lanes.load(y + j) * lanes.load(slope + j); });
        means[i] = sum(products);
        tops[i] = call.inputs[5].floats()[row];
        inverses[i] = total == 0 ? 0 : 1 / total;
        copy(query_rows + i * key_pitch, p.query + row * p.width, p.width);
        copy(dy_rows + i * value_pitch, slope, p.value_width);
      }
      block.to_columns(dy_columns, dy, p.value_width);
      fill(dq, p.width * kQueries, 0);
      for (Index first = 0; first < block.seen; first += kKeys) {
        const Index count = std::min(kKeys, block.seen - first);
        if (!block.scores(weights, first, count)) continue;
        gemm({count, block.columns, p.value_width},
             Strided{block.value + first * p.value_width, p.value_width},
             Strided{dy_columns, kQueries}, {slopes, kQueries});
        for (Index i = 0; i < block.columns; i += kLanes) {
          const Vec base = finite_or_zero(load(tops + i)), inverse = load(inverses + i);
          const Vec mean = load(means + i), scale = splat(p.scale);
          for (Index at = i; at < count * kQueries; at += kQueries) {
            const Vec weight = exp(load(weights + at) - base) * inverse;
            store(weights + at, weight);
            store(slopes + at, weight * (load(slopes + at) - mean) * scale);
          }
        }
        gemm({count, p.value_width, size}, Strided{weights, kQueries},
             Strided{dy_rows, value_pitch}, {dv + first * value_pitch, value_pitch, true});
        gemm({count, p.width, size}, Strided{slopes, kQueries}, Strided{query_rows, key_pitch},
             {dk + first * key_pitch, key_pitch, true});
        gemm({p.width, block.columns, count}, Strided{block.key + first * p.width, 1, p.width},
             Strided{slopes, kQueries}, {dq, kQueries, true});
      }
      block.from_columns(call.outputs[0].floats(), dq, p.width);
    }
    for (Index j = 0, row = job * p.keys; j < p.keys; j++, row++) {
      copy(call.outputs[1].floats() + row * p.width, dk + j * key_pitch, p.width);
      copy(call.outputs[2].floats() + row * p.value_width, dv + j * value_pitch, p.value_width);
    }
  });
}

}  // namespace jnd
