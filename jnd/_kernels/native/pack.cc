// Bringing operands into an engine's format. What fills up a word, a panel or the depth is zero.
#include "moves.h"
#include "product.h"

namespace jnd {
namespace {

// A vector of the elements from `at`, of a run that has `length`.
template <class T>
JND_INLINE Vec piece(const T* run, Index at, Index length) {
  if (at + kLanes <= length) return load(run + at);
  return at < length ? Part{length - at}.load(run + at) : Vec{};
}

// Writes words of pairs, and keeps note of what a split cannot hold.
struct Pairing {
  Index second;  // 0 unless it splits.
  Vec rests{};

  template <class T>
  JND_INLINE void put(float* to, Vec even, Vec odd) {
    const auto join = [](Bits a, Bits b) { return (Vec)(a >> 16 | (b & 0xffff0000u)); };
    if (!second) {
      if constexpr (std::is_same_v<T, BFloat16>) return store(to, join((Bits)even, (Bits)odd));
#if defined(__AVX512BF16__) && JND_LANES == 16 && !defined(JND_EMULATED)
      const Bits places = (Bits)lane_numbers() * 0x10001u + (16u << 16);
      const auto halves = (__m512i)_mm512_cvtne2ps_pbh(odd, even);
      return store(to, (Vec)_mm512_permutexvar_epi16((__m512i)places, halves));
#else
      return store(to, join(upper_half(even), upper_half(odd)));
#endif
    }
    const Bits a = ((Bits)even + 0x8000u) & 0xffff0000u, b = ((Bits)odd + 0x8000u) & 0xffff0000u;
    const Vec rest_a = even - (Vec)a, rest_b = odd - (Vec)b;
    rests += (rest_a + rest_b) * 0.0f;
    store(to, join(a, b));
    store(to + second, join((Bits)rest_a + 0x8000u, (Bits)rest_b + 0x8000u));
  }
  bool is_finite() const { return sum(rests) == 0; }
};

// Both packers see an operand as `lines` (A's rows or B's columns) of some depth, in `words`.
struct Packing {
  Format format;
  Index depth, words, second;

  // Whether runs along the depth are such words as they lie.
  bool fits(const Matrix& m) const {
    const Type own = format == Format::kFloats ? Type::kFloat32 : Type::kBFloat16;
    return format != Format::kSplit && m.data.type() == own && !m.starts &&
           words * 4 == depth * m.data.bytes() && m.step * m.data.bytes() % 4 == 0 &&
           reinterpret_cast<uintptr_t>(m.data.words()) % 4 == 0;
  }

  // From runs along the depth, to a row of words for each line. The pitch is of whole vectors.
  bool to_rows(float* to, Index pitch, const Matrix& m, Index first, Index lines) const {
    Pairing pairing{second};
    for (Index i = first; i < first + lines; i++, to += pitch) {
      if (format == Format::kFloats) {
        m.run(i).read(to, depth);
        if (words > depth) fill(to + depth, words - depth, 0);
        continue;
      }
      m.run(i).typed([&](const auto* from) {
        using T = std::decay_t<decltype(*from)>;
        Index k = 0;
        if constexpr (std::is_same_v<T, BFloat16>) {
          for (; !second && k + 2 * kLanes <= depth; k += 2 * kLanes)
            store(to + k / 2, load(reinterpret_cast<const float*>(from + k)));
        }
        for (; k < 2 * words; k += 2 * kLanes) {
          const Vec a = piece(from, k, depth), b = piece(from, k + kLanes, depth);
          pairing.put<T>(to + k / 2, shuffle<Alternate<0>>(a, b), shuffle<Alternate<1>>(a, b));
        }
      });
    }
    return pairing.is_finite();
  }

  // From runs across the lines, to panels.
  bool to_panels(float* to, const Matrix& m, Index first, Index lines) const {
    Pairing pairing{second};
    const Index terms = format == Format::kFloats ? 1 : 2, step = words * kPanel;
    m.data.typed([&](const auto* data) {
      using T = std::decay_t<decltype(*data)>;
      const auto run = [&](Index k) {
        return data + first + (m.starts ? m.starts[k] : k * m.step);
      };
      for (Index w = 0, k = 0; w < words; w++, k += terms) {
        const T *even = run(std::min(k, depth - 1)), *odd = run(std::min(k + 1, depth - 1));
        const Index evens = k < depth ? lines : 0, odds = k + 1 < depth ? lines : 0;
        // The processor does not foresee the jump from one run to the next.
        for (Index ahead = k + 8; !m.starts && ahead < std::min(k + 8 + terms, depth); ahead++) {
          for (Index j = 0; j < lines; j += 64 / sizeof(T)) __builtin_prefetch(run(ahead) + j);
        }
        float* line = to + w * kPanel;
        for (Index panel = 0; panel < lines; panel += kPanel, line += step) {
          JND_UNROLL
          for (Index j = 0; j < kPanel; j += kLanes) {
            const Vec a = piece(even, panel + j, evens);
            terms == 1 ? store(line + j, a)
                       : pairing.put<T>(line + j, a, piece(odd, panel + j, odds));
          }
        }
      }
    });
    return pairing.is_finite();
  }
};

}  // namespace

Words Engine::pack_left(const Matrix& a, Index count, Index depth, float* room) const {
  const Index length = words(left, depth), pitch = row_pitch(length);
  const Index second = parts() > 1 ? round_up(count, rows) * pitch : 0;
  const Packing whole{left, depth, length, second};
  // Tiles are read in whole cache lines, which an operand where it lies may not have.
  if (rows == kTileRows && !a.transposed && whole.fits(a))
    return {a.data.words(), a.step * a.data.bytes() / 4};
  if (!a.transposed)
    return {whole.to_rows(room, pitch, a, 0, count) ? room : nullptr, pitch, second};

  constexpr Index kAtOnce = 4 * kPanel;
  const Scratch panels(parts() * kAtOnce * length);
  const Packing some{left, depth, length, second ? kAtOnce * length : 0};
  for (Index first = 0; first < count; first += kAtOnce) {
    const Index lines = std::min(kAtOnce, count - first);
    if (!some.to_panels(panels, a, first, lines)) return {nullptr, 0};
    for (Index part = 0; part < parts(); part++) {
      for (Index i = 0; i < lines; i += kPanel) {
        transpose(room + part * second + (first + i) * pitch, pitch,
                  panels + part * some.second + i * length, kPanel, length,
                  std::min(kPanel, lines - i));
      }
    }
  }
  return {room, pitch, second};
}

Words Engine::pack_right(const Matrix& b, Index columns, Index depth, float* room) const {
  const Index length = words(right, depth), step = length * kPanel, pitch = row_pitch(length);
  const Index second = parts() > 1 ? round_up(columns, kPanel) * length : 0;
  const Packing whole{right, depth, length, second};
  if (!b.transposed) return {whole.to_panels(room, b, 0, columns) ? room : nullptr, step, second};

  const Scratch rows(parts() * kPanel * pitch);
  const Packing some{right, depth, length, second ? kPanel * pitch : 0};
  for (Index first = 0; first < columns; first += kPanel) {
    const Index lines = std::min(kPanel, columns - first);
    if (lines == kPanel && whole.fits(b)) {
      transpose(room + first * length, kPanel, b.run(first).words(), b.step * b.data.bytes() / 4,
                kPanel, length);
      continue;
    }
    if (lines < kPanel) fill(rows, parts() * kPanel * pitch, 0);
    if (!some.to_rows(rows, pitch, b, first, lines)) return {nullptr, 0};
    for (Index part = 0; part < parts(); part++) {
      transpose(room + part * second + first * length, kPanel, rows + part * some.second, pitch,
                kPanel, length);
    }
  }
  return {room, step, second};
}

}  // namespace jnd
