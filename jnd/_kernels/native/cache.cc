// A key-value cache, which XLA would copy or transpose whole for every token that is decoded.
#include "functions.h"
#include "moves.h"
#include "runtime.h"

namespace jnd {
namespace {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

JND_INLINE Vec widened(const float* p) { return load(p); }

// A bfloat16 is the upper half of a float.
JND_INLINE Vec widened(const uint16_t* p) {
  Halves halves;
  std::memcpy(&halves, p, sizeof halves);
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
}

template <class Stored>
JND_INLINE Vec piece(const Stored* p, Whole) {
  return widened(p);
}

template <class Stored>
JND_INLINE Vec piece(const Stored* p, Part part) {
  Stored padded[kLanes] = {};
  std::memcpy(padded, p, part.count * sizeof(Stored));
  return widened(padded);
}

template <class Stored>
void attend(const Call& call) {
  const Array& keys = call.inputs[1];
  const Index groups = keys.shape[1], slots = keys.shape[2], width = keys.shape[3];
  const Index sharing = call.inputs[0].shape[2], queries = keys.shape[0] * groups * sharing;
  const float scale = *call.inputs[3].floats();
  call.threads.run_range(queries, slots * width / 4, [&](Index first, Index last) {
    const Scratch weights(round_up(slots, kLanes));
    for (Index i = first; i < last; i++) {
      const Index head = i / sharing;
      const auto* seen = static_cast<const uint8_t*>(call.inputs[4].data) + head / groups * slots;
      const auto* key = static_cast<const Stored*>(keys.data) + head * slots * width;
      const auto* value = static_cast<const Stored*>(call.inputs[2].data) + head * slots * width;
      const float* query = call.inputs[0].floats() + i * width;
      Index begin = 0, end = slots;
      while (end > 0 && !seen[end - 1]) end--;
      while (begin < end && !seen[begin]) begin++;

      const Index count = end - begin;
      float top = -kInfinity;
      fill(weights, round_up(count, kLanes), -kInfinity);
      for (Index j = begin; j < end; j++) {
        if (!seen[j]) continue;
        Vec dot{};
        sweep(width, [&](Index k, auto part) {
          dot += part.load(query + k) * piece(key + j * width + k, part);
        });
        weights[j - begin] = sum(dot) * scale;
        top = std::max(top, weights[j - begin]);
      }
      Vec totals{};
      for (Index j = 0; j < count; j += kLanes) {
        store(weights + j, exp(load(weights + j) - (top == -kInfinity ? 0 : top)));
        totals += load(weights + j);
      }
      const float total = sum(totals);
      sweep(width, [&](Index k, auto part) {
        const auto term = [&](Index j) {
          return weights[j] * piece(value + (begin + j) * width + k, part);
        };
        Vec sums[4] = {};  // Several, so that no addition waits for the last one.
        Index j = 0;
        for (; j + 4 <= count; j += 4) {
          JND_UNROLL
          for (int n = 0; n < 4; n++) sums[n] += term(j + n);
        }
        for (; j < count; j++) sums[0] += term(j);
        part.store(call.outputs[0].floats() + i * width + k,
                   (sums[0] + sums[1] + sums[2] + sums[3]) / (total == 0 ? 1 : total));
      });
      call.outputs[1].floats()[i] = top;
      call.outputs[2].floats()[i] = total;
    }
  });
}

}  // namespace

// Attention for one new token, which reads only the slots that it sees. Inputs: the queries that
// share each head of keys (N, G, R, E), keys and values (N, G, S, E) in float32 or bfloat16, the
// scale, and booleans (N, S). Outputs: those of `attention`.
void cache_attention(const Call& call) {
  call.inputs[1].element_bytes == 2 ? attend<uint16_t>(call) : attend<float>(call);
}

// Inputs: the cache (N, G, S, E), whose memory is the output's too, positions (N, T), and the new
// rows (N, G, T, E) in the cache's dtype. A position outside the cache writes nothing.
void cache_write(const Call& call) {
  const Array &cache = call.outputs[0], &rows = call.inputs[2];
  const Index groups = cache.shape[1], slots = cache.shape[2], tokens = rows.shape[2];
  const Index bytes = cache.shape[3] * cache.element_bytes;
  for (Index i = 0; i < cache.shape[0] * groups * tokens; i++) {
    const Index head = i / tokens;
    const Index at =
        static_cast<int32_t*>(call.inputs[1].data)[head / groups * tokens + i % tokens];
    if (at < 0 || at >= slots) continue;
    std::memcpy(static_cast<char*>(cache.data) + (head * slots + at) * bytes,
                static_cast<const char*>(rows.data) + i * bytes, bytes);
  }
}

}  // namespace jnd
