// Arrays of float32, bfloat16 or float16. All arithmetic is in float32, so a kernel converts what
// it reads and writes, a row at a time.
#pragma once

#include "simd.h"

namespace jnd {

enum class Type { kFloat32, kBFloat16, kFloat16, kInt32, kBool, kOther };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

JND_INLINE Bits load_halves(const void* p) {
  Halves halves;
  std::memcpy(&halves, p, sizeof halves);
#if defined(__AVX512F__) && JND_LANES == 16  // GCC would widen each half of the vector apart.
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(__AVX2__) && JND_LANES == 8
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

JND_INLINE void store_halves(void* p, Bits bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  std::memcpy(p, &halves, sizeof halves);
}

// A bfloat16 is the upper half of a float. This rounds to the nearest, and ties to even.
JND_INLINE Bits upper_half(Vec v) {
  const Bits bits = (Bits)v;
  return (v == v ? bits + 0x7fffu + (bits >> 16 & 1) : ~Bits{}) & 0xffff0000u;
}

JND_INLINE Vec load(const BFloat16* p) { return (Vec)(load_halves(p) << 16); }
JND_INLINE void store(BFloat16* p, Vec v) { store_halves(p, upper_half(v) >> 16); }

// No step here meets a subnormal float, which XLA's threads would take for zero.
JND_INLINE Vec load(const Float16* p) {
  const Bits bits = load_halves(p), size = bits & 0x7fffu;
  const Bits normal =
      (size << 13) + (size >= 0x7c00u ? Bits{} + (224u << 23) : Bits{} + (112u << 23));
  const Vec tiny = __builtin_convertvector((Ints)size, Vec) * 0x1p-24f;
  return (Vec)((size < 0x400u ? (Bits)tiny : normal) | (bits ^ size) << 16);
}

JND_INLINE void store(Float16* p, Vec v) {
  const Bits size = (Bits)v & 0x7fffffffu;
  // Beside one half, a float's last bit is worth as much as a subnormal float16's.
  const Bits tiny = (Bits)((Vec)size + 0.5f) - (126u << 23);
  const Bits normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
  Bits bits = size < (113u << 23) ? tiny : normal;
  bits = size >= (143u << 23) ? Bits{} + 0x7c00u : bits;
  store_halves(p, (v == v ? bits : Bits{} + 0x7e00u) | ((Bits)v ^ size) >> 16);
}

// The last piece of a row may fill only part of a vector. Its other lanes read as zero.
struct Whole {
  template <class T>
  JND_INLINE Vec load(const T* p) const {
    return jnd::load(p);
  }
  template <class T>
  JND_INLINE void store(T* p, Vec v) const {
    jnd::store(p, v);
  }
  JND_INLINE Vec keep(Vec v) const { return v; }
};

// The sanitizer does not check masked loads and stores.
#if defined(__AVX512BW__) && defined(__AVX512VL__) && JND_LANES == 16 && \
    !defined(__SANITIZE_ADDRESS__)
constexpr bool kHasMasks = true;

template <class T>
JND_INLINE Vec load_lanes(const T* p, uint32_t lanes) {
  if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(lanes, p);
  } else {
    const __m256i halves = _mm256_maskz_loadu_epi16(lanes, p);
    return load(reinterpret_cast<const T*>(&halves));
  }
}

template <class T>
JND_INLINE void store_lanes(T* p, Vec v, uint32_t lanes) {
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(p, lanes, v);
  } else {
    __m256i halves;
    store(reinterpret_cast<T*>(&halves), v);
    _mm256_mask_storeu_epi16(p, lanes, halves);
  }
}
#else
constexpr bool kHasMasks = false;

// These touch only the elements whose bits are set.
template <class T>
JND_INLINE Vec load_lanes(const T* p, uint32_t lanes) {
#if defined(__AVX2__) && JND_LANES == 8 && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof(T) == 4)
    return _mm256_maskload_ps(p, (__m256i)((Bits{} + lanes) << (Bits)(31 - lane_numbers())));
#endif
  T padded[kLanes];
  JND_UNROLL
  for (int i = 0; i < kLanes; i++) padded[i] = lanes >> i & 1 ? p[i] : T{};
  return load(padded);
}

template <class T>
JND_INLINE void store_lanes(T* p, Vec v, uint32_t lanes) {
  T padded[kLanes];
  store(padded, v);
  JND_UNROLL
  for (int i = 0; i < kLanes; i++) {
    if (lanes >> i & 1) p[i] = padded[i];
  }
}
#endif

struct Part {
  Index count;

  template <class T>
  JND_INLINE Vec load(const T* p) const {
    return load_lanes(p, (1u << count) - 1);
  }
  template <class T>
  JND_INLINE void store(T* p, Vec v) const {
    store_lanes(p, v, (1u << count) - 1);
  }
  JND_INLINE Vec keep(Vec v) const { return lane_numbers() < int32_t(count) ? v : Vec{}; }
};

// Calls f(position, Whole or Part) for each vector of a row.
template <class F>
JND_INLINE void sweep(Index length, F f) {
  Index i = 0;
  for (; i + kLanes <= length; i += kLanes) f(i, Whole{});
  if (i < length) f(i, Part{length - i});
}

// A pointer to floats of any of the three types, or null.
class Floats {
 public:
  Floats(const void* data, Type type)
      : data_(static_cast<char*>(const_cast<void*>(data))), type_(type) {}
  Floats(const float* data = nullptr) : Floats(data, Type::kFloat32) {}

  explicit operator bool() const { return data_; }
  Floats operator+(Index count) const { return {data_ ? data_ + count * bytes() : data_, type_}; }
  Type type() const { return type_; }
  bool is_half() const { return type_ != Type::kFloat32; }
  Index bytes() const { return is_half() ? 2 : 4; }
  // Only float32, or pairs of halves, may be read through this.
  float* words() const { return reinterpret_cast<float*>(data_); }

  // Calls f with a pointer of the elements' own type.
  template <class F>
  JND_INLINE void typed(F f) const {
    if (type_ == Type::kBFloat16) return f(reinterpret_cast<BFloat16*>(data_));
    return is_half() ? f(reinterpret_cast<Float16*>(data_)) : f(words());
  }

  // These take every `step`-th element.
  void read(float* to, Index count, Index step = 1) const;
  void write(const float* from, Index count, Index step = 1) const;

  // The next `count` elements as float32: where they lie, or else converted into `spare`.
  const float* view(float* spare, Index count) const {
    if (!is_half() || !data_) return words();
    read(spare, count);
    return spare;
  }
  // Where to compute results, which `keep` then stores unless they are in place already.
  float* room(float* spare) const { return is_half() ? spare : words(); }
  void keep(const float* results, Index count) const {
    if (results != words()) write(results, count);
  }

 private:
  char* data_;
  Type type_;
};

}  // namespace jnd
