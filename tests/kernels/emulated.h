// AMX and AVX512-BF16 in plain C++, after Intel's manual, so that any machine can test their engines.
// `make test-native` includes it before each source. With NO_AMX set, the system refuses the tiles.
#pragma once

#if __has_include(<immintrin.h>) && defined(__x86_64__)
#include <immintrin.h>
#endif
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

using Line = uint32_t __attribute__((vector_size(64)));
using Sums = float __attribute__((vector_size(64)));

inline thread_local Line tiles[8][16];
inline thread_local bool configured = false;

inline Sums dot(Sums sums, Line a, Line b) {
  return sums + (Sums)(a & 0xffff0000u) * (Sums)(b & 0xffff0000u) + (Sums)(a << 16) * (Sums)(b << 16);
}

inline Line* tile(int i) { return configured ? tiles[i] : (std::abort(), nullptr); }

// Palette 1, and eight tiles of 16 rows by 64 bytes. All else is reserved, and must be zero.
inline void configure(const uint8_t* bytes) {
  for (int i = 0; i < 64; i++) {
    const int wanted = i == 0 ? 1 : i >= 16 && i < 32 && i % 2 == 0 ? 64 : i >= 48 && i < 56 ? 16 : 0;
    if (bytes[i] != wanted) std::abort();
  }
  configured = true;
}

inline void load(int t, const void* from, long stride) {
  for (int i = 0; i < 16; i++) std::memcpy(tile(t) + i, (const char*)from + i * stride, 64);
}

inline void store(int t, void* to, long stride) {
  for (int i = 0; i < 16; i++) std::memcpy((char*)to + i * stride, tile(t) + i, 64);
}

inline void multiply(int c, int a, int b) {
  for (int i = 0; i < 16; i++) {
    for (int k = 0; k < 16; k++) tile(c)[i] = (Line)dot((Sums)tile(c)[i], Line{} | tile(a)[i][k], tile(b)[k]);
  }
}

}  // namespace emulated

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define JND_EMULATED
#define _tile_loadconfig emulated::configure
#define _tile_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_dpbf16ps emulated::multiply
#define _tile_zero(t) std::memset(emulated::tile(t), 0, 1024)
#define _tile_release() (emulated::configured = false)
#define _mm512_dpbf16_ps emulated::dot
#define __m512bh emulated::Line
#define syscall(...) ([](auto...) { return std::getenv("NO_AMX") ? -1 : 0; }(0, kRequestPermission, kTileData))
