// Attention, a block of queries against a block of keys at a time, with a running softmax.
//
// Scores are held as keys by queries. Vectors then run along the queries, so the softmax needs no
// sums across lanes. A job copies one head of keys and values, and takes a share of its queries.
#include "attention.h"

#include "functions.h"
#include "moves.h"

namespace jnd {
namespace {

constexpr Index kQueries = 64, kKeys = 96;
// With fewer, too much of each vector would be empty.
constexpr Index kLeastQueries = 4;

// One head of keys and values as dense float32, as far as any query sees them.
struct Keys {
  const Index count;
  const Scratch key, value;

  Keys(const Attention& p, Index head)
      : count(p.causal ? std::min(p.key.rows, p.query.rows) : seen(p, head)),
        key(count * p.key.width),
        value(count * p.value.width) {
    p.key.read(key, p.key.width, head, 0, count);
    p.value.read(value, p.value.width, head, 0, count);
  }

  // The end of a cache, or of a padded sequence, is often hidden from all.
  static Index seen(const Attention& p, Index head) {
    if (!p.mask.data || p.mask.shape[1] > 1) return p.key.rows;
    const Scratch bias(p.key.rows);
    Index end = 0;
    for (Index row = p.mask.shape[2] - 1; row >= 0 && end < p.key.rows; row--) {
      Index last = p.key.rows;
      p.read_mask(bias + end, head * p.group, row, end, last - end);
      while (last > end && bias[last - 1] == -kInfinity) last--;
      end = last;
    }
    return end;
  }
};

// Some queries of one head.
class QueryBlock {
 public:
  QueryBlock(const Attention& p, const Keys& keys, Index head, Index block)
      : range(p.query.rows, ceil_div(p.query.rows, kQueries), block, kLanes),
        head(head),
        row(head * p.query.rows + range.begin),
        columns(round_up(range.size, kLanes)),
        seen(p.causal ? std::min(keys.count, range.end()) : keys.count),
        rows(kQueries * row_pitch(p.key.width)),
        p_(p),
        keys_(keys),
        query_(p.key.width * kQueries),
        bias_(p.mask.data ? (kKeys + kQueries) * kKeys : 0) {
    to_columns(query_, p.query, rows);
  }

  // This block's part of an array, as columns. It is left in `rows` too.
  void to_columns(float* to, const Heads& array, float* rows) const {
    const Index pitch = row_pitch(array.width);
    array.read(rows, pitch, head, range.begin, range.size);
    if (range.size < columns) fill(rows + range.size * pitch, (columns - range.size) * pitch, 0);
    transpose(to, kQueries, rows, pitch, columns, array.width);
  }

  void from_columns(const Heads& array, const float* from) const {
    const Index pitch = row_pitch(array.width);
    const Scratch rows(columns * pitch);
    transpose(rows, pitch, from, kQueries, array.width, columns);
    array.write(rows, pitch, head, range.begin, range.size);
  }

  // The products with `count` keys from `first`, not yet scaled. False if the mask hides them all.
  bool products(float* to, Index first, Index count) const {
    if (p_.mask.data && !read_mask(first, count)) return false;
    gemm({count, columns, p_.key.width}, {keys_.key + first * p_.key.width, p_.key.width},
         {query_, kQueries}, {to, kQueries}, p_.precision);
    return true;
  }

  // Turns the products of one vector of queries into masked scores, and returns the largest.
  Vec to_scores(float* products, Index column, Index first, Index count, Vec top) const {
    const Ints latest = lane_numbers() + int32_t(range.begin + column - first);
    const bool cuts = p_.causal && latest[0] < count - 1, adds = p_.mask.data;
    const Vec scale = splat(p_.scale), hidden = splat(-kInfinity);
    Vec other = top;  // So that no comparison waits for the last one.
    for (Index j = 0, at = column; j < count; j++, at += kQueries) {
      Vec score = load(products + at) * scale;
      if (adds) score = load(bias_ + at) == hidden ? hidden : score + load(bias_ + at);
      if (cuts) score = latest < int32_t(j) ? hidden : score;
      store(products + at, score);
      top = std::exchange(other, score > top ? score : top);
    }
    return other > top ? other : top;
  }

  const Range range;
  const Index head, row, columns, seen;
  const Scratch rows;  // The queries, at the pitch of their width.

 private:
  // Fills `bias_` with what the mask adds to the scores.
  bool read_mask(Index first, Index count) const {
    const Index rows = p_.mask.shape[2] > 1 ? range.size : 1;
    float* by_query = bias_ + kKeys * kQueries;
    bool visible = false;
    for (Index i = 0; i < rows; i++) {
      float* to = by_query + i * kKeys;
      p_.read_mask(to, head, range.begin + i, first, count);
      for (Index j = 0; j < count && !visible; j++) visible = to[j] != -kInfinity;
    }
    if (!visible) return false;
    if (p_.mask.shape[2] == 1) {
      for (Index j = 0; j < count; j++) fill(bias_ + j * kQueries, columns, by_query[j]);
    } else {
      if (rows < columns) fill(by_query + rows * kKeys, (columns - rows) * kKeys, 0);
      transpose(bias_, kQueries, by_query, kKeys, columns, count);
    }
    return true;
  }

  const Attention& p_;
  const Keys& keys_;
  const Scratch query_, bias_;
};

// The blocks of queries that read one head of keys are dealt out in turn to `shares` jobs.
struct Jobs {
  Index heads, blocks, units, shares;

  Jobs(const Attention& p, Index wanted)
      : heads(p.batch * p.key.heads),
        blocks(ceil_div(p.query.rows, kQueries)),
        units(p.group * blocks),
        shares(std::min(ceil_div(wanted, heads), units)) {}

  template <class F>
  void each_block(const Attention& p, const Keys& keys, Index head, Index share, F f) const {
    for (Index unit = share; unit < units; unit += shares) {
      f(QueryBlock(p, keys, head * p.group + unit / blocks, unit % blocks));
    }
  }
};

// A query that has seen nothing subtracts zero, which keeps its weights zero rather than NaN.
JND_INLINE Vec finite_or_zero(Vec top) { return top == -kInfinity ? Vec{} : top; }

void scale_column(float* data, Index rows, Vec factor) {
  for (Index j = 0; j < rows; j++) store(data + j * kQueries, load(data + j * kQueries) * factor);
}

void attend(const Attention& p, const Keys& keys, const QueryBlock& block) {
  const Index width = p.value.width;
  const Scratch weights(kKeys * kQueries), result(width * kQueries);
  float tops[kQueries], totals[kQueries] = {};
  fill(tops, kQueries, -kInfinity);
  bool begun = false;
  for (Index first = 0; first < block.seen; first += kKeys) {
    const Index count = std::min(kKeys, block.seen - first);
    if (!block.products(weights, first, count)) continue;
    for (Index i = 0; i < block.columns; i += kLanes) {
      const Vec before = load(tops + i), top = block.to_scores(weights, i, first, count, before);
      const Vec base = finite_or_zero(top), shrink = exp(before - base);
      Vec total{};
      for (float* at = weights + i; at < weights + count * kQueries; at += kQueries) {
        const Vec weight = exp(load(at) - base);
        store(at, weight);
        total += weight;
      }
      store(tops + i, top);
      store(totals + i, load(totals + i) * shrink + total);
      if (begun) scale_column(result + i, width, shrink);
    }
    gemm({width, block.columns, count}, {keys.value + first * width, width, true},
         {weights, kQueries}, {result, kQueries, begun}, p.precision);
    begun = true;
  }
  if (!begun) fill(result, width * kQueries, 0);
  for (Index i = 0; i < block.columns; i += kLanes) {
    const Vec total = load(totals + i);
    scale_column(result + i, width, total == 0.0f ? Vec{} : 1.0f / total);
  }
  block.from_columns(p.result, result);
  copy(p.tops + block.row, tops, block.range.size);
  copy(p.totals + block.row, totals, block.range.size);
}

// Writes the block's `dquery`, and adds to the gradients of the keys and the values.
void attend_backward(const Attention& p, const Keys& keys, const QueryBlock& block, const Heads& dy,
                     const Heads& dquery, Target dkey, Target dvalue) {
  const Index size = block.range.size, width = p.key.width, value_width = p.value.width;
  const Index pitch = row_pitch(value_width);
  const Scratch weights(kKeys * kQueries), dscores(kKeys * kQueries), dq(width * kQueries);
  const Scratch dy_rows(kQueries * pitch), dy_columns(value_width * kQueries), spare(value_width);
  block.to_columns(dy_columns, dy, dy_rows);
  float tops[kQueries] = {}, inverses[kQueries] = {}, means[kQueries] = {};
  for (Index i = 0; i < size; i++) {
    const float* y = p.result.at(block.head, block.range.begin + i).view(spare, value_width);
    Vec products{};
    sweep(value_width, [&](Index j, auto lanes) {
      products += lanes.load(y + j) * lanes.load(dy_rows + i * pitch + j);
    });
    means[i] = sum(products);
    tops[i] = p.tops[block.row + i];
    inverses[i] = p.totals[block.row + i] == 0 ? 0 : 1 / p.totals[block.row + i];
  }
  fill(dq, width * kQueries, 0);
  for (Index first = 0; first < block.seen; first += kKeys) {
    const Index count = std::min(kKeys, block.seen - first);
    if (!block.products(weights, first, count)) continue;
    gemm({count, block.columns, value_width}, {keys.value + first * value_width, value_width},
         {dy_columns, kQueries}, {dscores, kQueries}, p.precision);
    for (Index i = 0; i < block.columns; i += kLanes) {
      block.to_scores(weights, i, first, count, Vec{});
      const Vec base = finite_or_zero(load(tops + i)), inverse = load(inverses + i);
      const Vec mean = load(means + i), scale = splat(p.scale);
      for (Index at = i; at < count * kQueries; at += kQueries) {
        const Vec weight = exp(load(weights + at) - base) * inverse;
        store(weights + at, weight);
        store(dscores + at, weight * (load(dscores + at) - mean) * scale);
      }
    }
    gemm({count, value_width, size}, {weights, kQueries}, {dy_rows, pitch},
         {dvalue.data + first * dvalue.pitch, dvalue.pitch, true}, p.precision);
    gemm({count, width, size}, {dscores, kQueries}, {block.rows, row_pitch(width)},
         {dkey.data + first * dkey.pitch, dkey.pitch, true}, p.precision);
    gemm({width, block.columns, count}, {keys.key + first * width, width, true},
         {dscores, kQueries}, {dq, kQueries, true}, p.precision);
  }
  block.from_columns(dquery, dq);
}

}  // namespace

void Attention::read_mask(float* to, Index head, Index row, Index first, Index count) const {
  if (!mask.data) return fill(to, count, 0);
  const Index* shape = mask.shape;
  const Index matrix = head / query.heads % shape[0] * shape[1] + head % query.heads % shape[1];
  const Index step = shape[3] > 1,
              at = (matrix * shape[2] + row % shape[2]) * shape[3] + first * step;
  if (mask.type != Type::kBool) return (Floats(mask.data, mask.type) + at).read(to, count, step);
  using Flags = uint8_t __attribute__((vector_size(kLanes)));
  const auto* from = static_cast<const uint8_t*>(mask.data) + at;
  Index j = 0;
  for (Flags flags; step && j + kLanes <= count; j += kLanes) {
    std::memcpy(&flags, from + j, sizeof flags);
    const Halves wider = __builtin_convertvector(flags, Halves);
    store(to + j, load_halves(&wider) != 0 ? Vec{} : splat(-kInfinity));
  }
  for (; j < count; j++) to[j] = from[j * step] ? 0 : -kInfinity;
}

JND_KERNEL(attention) {
  const Attention p(call);
  if (p.query.rows < kLeastQueries) return attend_by_rows(call.threads, p);
  const Jobs jobs(p, 4 * call.threads.count());
  const Index cost = p.group * p.query.rows * p.key.rows * p.key.width / jobs.shares / 4;
  call.threads.run_range(jobs.heads * jobs.shares, cost, [&](Index begin, Index end) {
    for (Index job = begin; job < end; job++) {
      const Keys keys(p, job / jobs.shares);
      jobs.each_block(p, keys, job / jobs.shares, job % jobs.shares,
                      [&](const QueryBlock& block) { attend(p, keys, block); });
    }
  });
}

JND_KERNEL(attention_backward) {
  const Attention p(call);
  const bool by_head = call.integer("keys_by_head");
  const Heads dy(call.array("dy")), dquery(call.array("dquery"));
  const Heads dkey(call.array("dkey"), by_head), dvalue(call.array("dvalue"), by_head);
  const Jobs jobs(p, 2 * call.threads.count());
  // A row of sums has a key's gradient and then its value's.
  const Index apart = round_up(p.key.width, kLanes), pitch = row_pitch(apart + p.value.width);
  const Index size = p.key.rows * pitch;
  const auto write = [&](const float* sums, Index head, Range rows) {
    dkey.write(sums + rows.begin * pitch, pitch, head, rows.begin, rows.size);
    dvalue.write(sums + rows.begin * pitch + apart, pitch, head, rows.begin, rows.size);
  };
  const bool shared = jobs.shares > 1;
  const Scratch shares(shared ? jobs.shares * jobs.heads * size : 0);
  call.threads.run(jobs.heads * jobs.shares, [&](Index job) {
    const Index head = job % jobs.heads;
    const Keys keys(p, head);
    const Scratch own(shared ? 0 : size);
    float* sums = shared ? shares + job * size : own;
    fill(sums, size, 0);
    jobs.each_block(p, keys, head, job / jobs.heads, [&](const QueryBlock& block) {
      attend_backward(p, keys, block, dy, dquery, {sums, pitch}, {sums + apart, pitch});
    });
    if (!shared) write(sums, head, Range(p.key.rows, 1, 0));
  });
  if (!shared) return;
  add_shares(call.threads, shares, shares, jobs.shares, jobs.heads * size);
  const Index parts = std::min(jobs.shares, p.key.rows);
  call.threads.run(jobs.heads * parts, [&](Index job) {
    write(shares + job / parts * size, job / parts, Range(p.key.rows, parts, job % parts));
  });
}

}  // namespace jnd
