// The products against plain loops, with no Python, so that an emulator can run them.
#include <cmath>
#include <cstdio>
#include <random>

#include "dots.h"
#include "product.h"

using namespace jnd;

std::mt19937 draws(0);

// Small integers are exact in every float, so the sums must be too.
bool multiplies(Sizes n, Type type, bool a_transposed, bool b_transposed) {
  std::vector<float> a(n.rows * n.depth), b(n.depth * n.columns), left(a), right(b);
  for (float& x : a) x = int(draws() % 17) - 8;
  for (float& x : b) x = int(draws() % 17) - 8;
  const Matrix first{{left.data(), type}, a_transposed ? n.rows : n.depth, a_transposed};
  const Matrix second{{right.data(), type}, b_transposed ? n.depth : n.columns, b_transposed};
  first.data.write(a.data(), a.size());
  second.data.write(b.data(), b.size());
  const Index pitch = row_pitch(n.columns);
  std::vector<float> c(n.rows * pitch, NAN);
  gemm_by(engine_for(n, Precision::kWhole, type), n, first, second, {c.data(), pitch});
  for (Index at = 0; at < n.rows * n.columns; at++) {
    const Index i = at / n.columns, j = at % n.columns;
    float want = 0;
    for (Index k = 0; k < n.depth; k++) {
      want += a[a_transposed ? k * n.rows + i : i * n.depth + k] *
              b[b_transposed ? j * n.depth + k : k * n.columns + j];
    }
    if (c[i * pitch + j] != want) return false;
  }
  return true;
}

template <int Width>
bool sums_codes() {
  Dots<Width> dots{};
  Ints want{};
  for (int word = 0; word < 8; word++) {
    Bits codes;
    int8_t bytes[4];
    for (int8_t& x : bytes) x = int(draws() % 255) - 127;
    for (Index lane = 0; lane < kLanes; lane++) {
      codes[lane] = (draws() | 0x01010101) & (Width == 4 ? 0x0f0f0f0f : ~0u);
      for (int k = 0; k < 4; k++)
        want[lane] += (int(codes[lane] >> 8 * k & 255) - 128 * dots.kCentred) * bytes[k];
    }
    int32_t four;
    std::memcpy(&four, bytes, 4);
    dots.add(codes, four);
  }
  const Ints got = dots.total();
  return !std::memcmp(&got, &want, sizeof got);
}

int main() {
  int wrong = 0;
  for (int i = 0; i < 240; i++) {
    const Sizes n{Index(1 + draws() % 40), Index(1 + draws() % 70), Index(1 + draws() % 90)};
    wrong +=
        !multiplies(n, Type(i % 3), i / 3 % 2, i / 6 % 2) + !sums_codes<4>() + !sums_codes<8>();
  }
  std::printf("tiles of %d by %d: %d wrong\n", int(kTileRows), int(kTileColumns), wrong);
  return wrong != 0;
}
