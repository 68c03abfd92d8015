// The engine for AMX, which multiplies tiles of 16 rows by 32 bfloat16s.
//
// Tiles 0 to 3 hold a square of 32 by 32 sums, 4 and 5 its rows of A, and 6 and 7 its panels of B.
#include "moves.h"
#include "product.h"

#if defined(JND_EMULATED) || (defined(__AMX_BF16__) && defined(__linux__) && JND_LANES == 16)
#include <sys/syscall.h>
#include <unistd.h>

namespace jnd {
namespace {

constexpr Index kSide = 16;

// GCC does not know that the tile instructions touch memory.
JND_INLINE void memory_is_used(const void* p) { asm volatile("" ::"r"(p) : "memory"); }

template <bool Tall, bool Wide>
JND_INLINE void add_products() {
  _tile_dpbf16ps(0, 4, 6);
  if (Wide) _tile_dpbf16ps(1, 4, 7);
  if (Tall) _tile_dpbf16ps(2, 5, 6);
  if (Tall && Wide) _tile_dpbf16ps(3, 5, 7);
}

// A square of two tiles or one, each way.
template <bool Tall, bool Wide>
void square(Index words, const float* a, const Words& left, const float* b, const Words& right,
            Target c) {
  const auto load_left = [&](const float* from) __attribute__((always_inline)) {
    _tile_loadd(4, from, 4 * left.step);
    if (Tall) _tile_loadd(5, from + kSide * left.step, 4 * left.step);
  };
  const auto load_right = [&](const float* from) __attribute__((always_inline)) {
    _tile_loadd(6, from, 4 * kPanel);
    if (Wide) _tile_loadd(7, from + right.step, 4 * kPanel);
  };
  float* lower = c.data + Tall * kSide * c.pitch;
  memory_is_used(c.data);
  if (const float* first = c.add ? c.data : c.bias) {
    const Index pitch = c.add * c.pitch;
    _tile_loadd(0, first, 4 * pitch);
    if (Wide) _tile_loadd(1, first + kSide, 4 * pitch);
    if (Tall) _tile_loadd(2, first + kSide * pitch, 4 * pitch);
    if (Tall && Wide) _tile_loadd(3, first + kSide * pitch + kSide, 4 * pitch);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (Index k = 0; k < words; k += kSide, a += kSide, b += kSide * kPanel) {
    if (c.ahead) c.ahead->fetch((1 + Tall) * (1 + Wide) * 2 * kSide * kSide * kSide);
    load_right(b);
    if (left.second) {  // Of the split's four products, that of the two small parts is left out.
      load_left(a + left.second);
      add_products<Tall, Wide>();
    }
    load_left(a);
    add_products<Tall, Wide>();
    if (right.second) {
      load_right(b + right.second);
      add_products<Tall, Wide>();
    }
  }
  _tile_stored(0, c.data, 4 * c.pitch);
  if (Wide) _tile_stored(1, c.data + kSide, 4 * c.pitch);
  if (Tall) _tile_stored(2, lower, 4 * c.pitch);
  if (Tall && Wide) _tile_stored(3, lower + kSide, 4 * c.pitch);
  memory_is_used(c.data);
}

void by_tiles(Sizes sizes, const Words& a, const Words& b, Target c) {
  // Other libraries use the tiles on these threads too, so their shapes are set each time.
  alignas(64) uint8_t shapes[64] = {1};
  for (int tile = 0; tile < 8; tile++) shapes[16 + 2 * tile] = 64, shapes[48 + tile] = kSide;
  memory_is_used(shapes);
  _tile_loadconfig(shapes);
  for (Index row = 0; row < sizes.rows; row += 2 * kSide) {
    const Index rows = std::min(2 * kSide, sizes.rows - row);
    for (Index column = 0; column < sizes.columns; column += 2 * kSide) {
      const bool tall = rows > kSide, wide = sizes.columns - column > kSide;
      float* to = c.data + row * c.pitch + column;
      // C has no room for the rows that fill up a tile.
      alignas(64) float spare[4 * kSide * kSide];
      const float* bias = c.bias ? c.bias + column : nullptr;
      const Target sums = rows % kSide ? Target{spare, 2 * kSide, false, bias, c.ahead}
                                       : Target{to, c.pitch, c.add, bias, c.ahead};
      const auto run = tall ? (wide ? square<true, true> : square<true, false>)
                            : (wide ? square<false, true> : square<false, false>);
      run(ceil_div(sizes.depth, 2), a.data + row * a.step, a, b.data + column / kPanel * b.step, b,
          sums);
      for (Index i = 0; rows % kSide && i < rows; i++) {
        for (Index j = 0; j < (1 + wide) * kSide; j += kLanes) {
          float* p = to + i * c.pitch + j;
          store(p, load(spare + 2 * kSide * i + j) + (c.add ? load(p) : Vec{}));
        }
      }
    }
  }
  _tile_release();
}

constexpr Engine kPairs{Format::kPairs, Format::kPairs, 2 * kSide, 2 * kSide, by_tiles};
constexpr Engine kSplit{Format::kSplit, Format::kSplit, 2 * kSide, 2 * kSide, by_tiles};

bool is_permitted() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

const Engine* with_amx(Format both) {
  static const bool permitted = is_permitted();
  return !permitted ? nullptr : both == Format::kSplit ? &kSplit : &kPairs;
}

}  // namespace jnd
#else
const jnd::Engine* jnd::with_amx(Format) { return nullptr; }
#endif
