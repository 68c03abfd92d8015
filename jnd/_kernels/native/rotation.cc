// Rotary embeddings, for which XLA would transpose the heads twice and repeat each sine.
#include "runtime.h"

namespace jnd {

// x and y are (N, T, heads, E). cos and sin are (N or 1, 1, T, pairs).
JND_KERNEL(rotate) {
  const Array &x = call.array("x"), &cos = call.array("cos");
  const Index tokens = x.shape[1], heads = x.shape[2], width = x.shape[3], pairs = cos.shape[3];
  const float *cosines = cos.float32(), *sines = call.array("sin").float32();
  const Floats y = call.floats("y");
  x.floats().typed([&](auto* source) {
    auto* target = reinterpret_cast<decltype(source)>(y.words());
    call.threads.run_range(x.shape[0] * tokens, heads * width / 2, [&](Index begin, Index end) {
      for (Index row = begin * heads; row < end * heads; row++) {
        const Index angles = row / heads % (cos.shape[0] * tokens) * pairs;
        const auto* from = source + row * width;
        auto* to = target + row * width;
        sweep(pairs, [&](Index i, auto lanes) {
          const Vec a = lanes.load(from + i), b = lanes.load(from + pairs + i);
          const Vec c = lanes.load(cosines + angles + i), s = lanes.load(sines + angles + i);
          lanes.store(to + i, a * c - b * s);
          lanes.store(to + pairs + i, a * s + b * c);
        });
        std::copy(from + 2 * pairs, from + width, to + 2 * pairs);
      }
    });
  });
}

}  // namespace jnd
