// Elementary functions of vectors, to about float32's precision. NaN passes through each.
#pragma once

#include "simd.h"

namespace jnd {

// Zero below -87, and the value at 88 from there on.
JND_INLINE Vec exp(Vec given) {
  const Vec x = given > 88.0f ? splat(88.0f) : given;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  const Vec shifted = x * 1.44269504f + 12582912.0f;
  const Vec power = shifted - 12582912.0f;
  const Vec r = x - power * 0.693359375f + power * 2.12194440e-4f;  // log(2), in two parts.
  Vec series = r * (1.0f / 720) + 1.0f / 120;
  series = (((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
  const Vec result = (series * r + 1.0f) * (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.0f ? Vec{} : result;
}

JND_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

JND_INLINE Vec relu(Vec x) { return x <= 0.0f ? Vec{} : x; }

JND_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

JND_INLINE Vec tanh(Vec x) {
  // Near zero the quotient cancels, and the series does not.
  const Vec s = x * x;
  const Vec series = (((s * (62.0f / 2835) - 17.0f / 315) * s + 2.0f / 15) * s - 1.0f / 3) * s;
  return s < 0.0625f ? x + x * series : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
JND_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1.0f / (1.0f + abs(x) * (0.3275911f * 0.70710678f));
  const Vec high = (t * 1.061405429f - 1.453152027f) * t + 1.421413741f;
  const Vec tail = ((high * t - 0.284496736f) * t + 0.254829592f) * t * 0.5f * exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

}  // namespace jnd
