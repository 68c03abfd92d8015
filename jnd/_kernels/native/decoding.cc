// A key-value cache, which XLA would copy or transpose whole for every token that is decoded.
#include "attention.h"
#include "functions.h"
#include "moves.h"

namespace jnd {
namespace {

// The queries that read a head of keys together.
constexpr int kMost = 4;

// The scores of `Count` queries against the keys from `begin` to `end`, added to `weights`.
template <int Count, class T>
void add_scores(const Attention& p, const T* key, const float* queries, float* weights, Index pitch,
                Index begin, Index end) {
  const Index width = p.key.width, step = p.key.row_step;
  for (Index first = begin; first < end; first += kLanes) {
    Vec dots[Count][kLanes];
    for (Index j = 0; j < kLanes; j++) {
      const T* row = key + std::min(first + j, end - 1) * step;
      Vec sums[Count] = {};
      sweep(width, [&](Index k, auto lanes) __attribute__((always_inline)) {
        const Vec x = lanes.load(row + k);
        JND_UNROLL
        for (int i = 0; i < Count; i++) sums[i] += x * load(queries + i * row_pitch(width) + k);
      });
      JND_UNROLL
      for (int i = 0; i < Count; i++) dots[i][j] = sums[i];
    }
    for (int i = 0; i < Count; i++) {
      const Vec score = reduce_each(dots[i], [](Vec a, Vec b) { return a + b; }) * p.scale;
      float* to = weights + i * pitch + first;
      const Vec bias = load(to);
      store(to, bias == -kInfinity ? bias : bias + score);
    }
  }
}

template <int Count, class T>
void add_values(const Attention& p, const T* value, const float* weights, Index pitch,
                float* results, Index begin, Index end) {
  const Index width = p.value.width, step = p.value.row_step;
  // A few rows at a time, so that memory is read in order and no addition waits for the last one.
  for (Index first = begin; first < end; first += 16) {
    const Index last = std::min(end, first + 16);
    sweep(width, [&](Index k, auto lanes) __attribute__((always_inline)) {
      Vec sums[Count] = {};
      for (Index j = first; j < last; j++) {
        const Vec x = lanes.load(value + j * step + k);
        JND_UNROLL
        for (int i = 0; i < Count; i++) sums[i] += weights[i * pitch + j] * x;
      }
      JND_UNROLL
      for (int i = 0; i < Count; i++) {
        float* to = results + i * row_pitch(width) + k;
        store(to, load(to) + sums[i]);
      }
    });
  }
}

// `first` numbers the queries of all heads, one head after another.
template <int Count = kMost>
void attend(const Attention& p, Index first, Index count) {
  if constexpr (Count > 1) {
    if (count < Count) return attend<Count - 1>(p, first, count);
  }
  const Index keys = p.key.rows, rows = p.query.rows, pitch = row_pitch(keys + kLanes);
  const Index query_pitch = row_pitch(p.key.width), result_pitch = row_pitch(p.value.width);
  const Scratch weights(Count * pitch), queries(Count * query_pitch), results(Count * result_pitch);
  fill(queries, Count * query_pitch, 0);
  fill(results, Count * result_pitch, 0);
  // Only the slots between the first and the last that a query sees are read.
  Index begin = keys, end = 0;
  for (Index i = 0, at = first; i < Count; i++, at++) {
    float* bias = weights + i * pitch;
    Index low = 0, high = p.causal ? std::min(keys, at % rows + 1) : keys;
    p.read_mask(bias, at / rows, at % rows, 0, high);
    fill(bias + high, pitch - high, -kInfinity);
    while (high > 0 && bias[high - 1] == -kInfinity) high--;
    while (low < high && bias[low] == -kInfinity) low++;
    if (low < high) begin = std::min(begin, low), end = std::max(end, high);
    p.query.read(queries + i * query_pitch, 0, at / rows, at % rows, 1);
  }
  const Index head = first / rows / p.group;
  p.key.at(head, 0).typed(
      [&](const auto* key) { add_scores<Count>(p, key, queries, weights, pitch, begin, end); });
  for (Index i = 0; i < Count; i++) {
    float* scores = weights + i * pitch;
    Vec tops = splat(-kInfinity), totals{};
    for (Index j = begin; j < end; j += kLanes)
      tops = load(scores + j) > tops ? load(scores + j) : tops;
    float top = -kInfinity;
    for (int lane = 0; lane < kLanes; lane++) top = std::max(top, +tops[lane]);
    for (Index j = begin; j < end; j += kLanes) {
      store(scores + j, exp(load(scores + j) - (top == -kInfinity ? 0 : top)));
      totals += load(scores + j);
    }
    p.tops[first + i] = top;
    p.totals[first + i] = sum(totals);
  }
  p.value.at(head, 0).typed(
      [&](const auto* value) { add_values<Count>(p, value, weights, pitch, results, begin, end); });
  for (Index i = 0, at = first; i < Count; i++, at++) {
    float* result = results + i * result_pitch;
    const float inverse = p.totals[at] == 0 ? 0 : 1 / p.totals[at];
    for (Index k = 0; k < p.value.width; k += kLanes) store(result + k, load(result + k) * inverse);
    p.result.write(result, 0, at / rows, at % rows, 1);
  }
}

}  // namespace

void attend_by_rows(const Threads& threads, const Attention& p) {
  const Index sharing = p.group * p.query.rows, heads = p.batch * p.key.heads;
  const Index parts =
      threads.parts(heads, ceil_div(sharing, kMost), heads < threads.count() ? sharing : 1);
  threads.run_range(heads * parts, p.key.rows * p.key.width * sharing / parts,
                    [&](Index begin, Index end) {
                      for (Index job = begin; job < end; job++) {
                        const Range some(sharing, parts, job % parts);
                        attend(p, job / parts * sharing + some.begin, some.size);
                      }
                    });
}

// The cache (N, G, S, E) is changed in place. It gets the rows (N, T, G, E) at the positions
// (N, T). A position outside the cache writes nothing.
JND_KERNEL(cache_write) {
  const Array &cache = call.array("y"), &rows = call.array("rows");
  if (call.array("cache").data != cache.data) fail("does not alias", "cache");
  const int32_t* positions = call.array("positions").int32();
  const Index groups = cache.shape[1], slots = cache.shape[2], tokens = rows.shape[1];
  const Index bytes = cache.shape[3] * cache.element_bytes;
  for (Index i = 0; i < cache.shape[0] * groups * tokens; i++) {
    const Index head = i / groups / tokens * groups + i % groups, at = positions[i / groups];
    if (at < 0 || at >= slots) continue;
    std::memcpy(static_cast<char*>(cache.data) + (head * slots + at) * bytes,
                static_cast<const char*>(rows.data) + i * bytes, bytes);
  }
}

}  // namespace jnd
