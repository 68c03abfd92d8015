// Elementary functions of vectors, to about float32's precision. NaN passes through each. The
// polynomials that are no series are fitted for the least largest error.
#pragma once

#include "simd.h"

namespace jnd {

// Zero from -126.5 down, and 2^127 from there up.
JND_INLINE Vec exp2(Vec given) {
  const Vec x = clamp(given, splat(-127), splat(127));
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits, here with its bias.
  const Vec shifted = x + 12583039.0f, r = x - (shifted - 12583039.0f), s = r * r;
  const Vec high = (r * 0.00132647423f + 0.00967151798f) * s + (r * 0.0555073376f + 0.24022242f);
  return (high * s + (r * 0.693146978f + 1.0f)) * (Vec)((Bits)shifted << 23);
}

JND_INLINE Vec exp(Vec x) { return exp2(x * 1.44269504f); }

JND_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

JND_INLINE Vec sign(Vec x) { return x > 0.0f ? splat(1) : x < 0.0f ? splat(-1) : x; }

JND_INLINE Vec relu(Vec x) { return 0.0f > x ? Vec{} : x; }

JND_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp2(x * -1.44269504f)); }

JND_INLINE Vec tanh(Vec x) {
  // Near zero the quotient cancels, and the series does not.
  const Vec s = x * x;
  const Vec series = (((s * (62.0f / 2835) - 17.0f / 315) * s + 2.0f / 15) * s - 1.0f / 3) * s;
  return s < 0.0625f ? x + x * series : 1.0f - 2.0f / (exp2(x * 2.88539008f) + 1.0f);
}

// The size of x, up to where the normal distribution's tail is zero.
JND_INLINE Vec capped(Vec x) { return 16.0f < abs(x) ? splat(16) : abs(x); }

// The share of that distribution above a `capped` size, by a polynomial for its logarithm.
JND_INLINE Vec normal_tail(Vec a) {
  const Vec s = a * a, high = s * 2.38614945e-05f + (a * -0.000689340198f + 0.00782349996f);
  return exp2((high * s + (a * -0.0530276587f - 0.459041521f)) * s + (a * -1.15112184f - 1.0f));
}

JND_INLINE Vec gelu(Vec x) { return relu(x) - capped(x) * normal_tail(capped(x)); }

}  // namespace jnd
