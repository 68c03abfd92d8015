// What the two forms of attention share.
#pragma once

#include "product.h"

namespace jnd {

// An array (B, rows, heads, width), as projections leave it, or (B, heads, rows, width), as a
// cache.
struct Heads {
  Floats data;
  Index heads, rows, width, head_step, row_step;

  Heads(const Array& x, bool by_head = false)
      : data(x.floats()),
        heads(x.shape[by_head ? 1 : 2]),
        rows(x.shape[by_head ? 2 : 1]),
        width(x.shape[3]),
        head_step(by_head ? rows * width : width),
        row_step(by_head ? width : heads * width) {}

  // `head` counts through the batch too.
  Floats at(Index head, Index row) const {
    return data + (head / heads * heads * rows * width + head % heads * head_step + row * row_step);
  }
  void read(float* to, Index pitch, Index head, Index first, Index count) const {
    const Floats from = at(head, first);
    for (Index i = 0; i < count; i++) (from + i * row_step).read(to + i * pitch, width);
  }
  void write(const float* from, Index pitch, Index head, Index first, Index count) const {
    const Floats to = at(head, first);
    for (Index i = 0; i < count; i++) (to + i * row_step).write(from + i * pitch, width);
  }
};

// The mask has booleans or floats and broadcasts to (B, heads, queries, keys), or is absent. `tops`
// and `totals`, (B, heads, queries), are each query's largest score and its sum of weights.
struct Attention {
  Heads query, key, value, result;
  const Array& mask;
  float *tops, *totals;
  Index batch, group;  // `group` heads of queries share one of keys.
  bool causal;
  float scale;
  Precision precision;

  explicit Attention(const Call& call)
      : query(call.array("query")),
        key(call.array("key"), call.integer("keys_by_head")),
        value(call.array("value"), call.integer("keys_by_head")),
        result(call.array("y")),
        mask(call.array("mask")),
        tops(call.array("top").float32()),
        totals(call.array("total").float32()),
        batch(call.array("query").shape[0]),
        group(query.heads / key.heads),
        causal(call.integer("causal")),
        scale(*call.array("scale").float32()),
        precision(precision_for(call, query.data)) {}

  // What the mask adds to `count` scores of one query, from the key `first`.
  void read_mask(float* to, Index head, Index row, Index first, Index count) const;
};

// For a few queries, as in decoding: vectors run along the width.
void attend_by_rows(const Threads& threads, const Attention& p);

}  // namespace jnd
