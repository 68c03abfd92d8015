// What becomes of a product's sums on their way to the result.
#pragma once

#include "ahead.h"
#include "runtime.h"

namespace jnd {

// Several passes over this many floats stay in the first cache.
constexpr Index kPiece = 1024;

enum class Activation { kNone, kRelu, kRelu6, kLeakyRelu, kSilu, kGelu, kGeluTanh, kHardswish };

// The same number for each element of a row, or a row of numbers.
struct Term {
  float value;
  const float* row = nullptr;
};

// result = activation(sum * scale + shift + residual) * gate. A late residual is added last
// instead. The gate and the residual are laid out like the result, or null.
struct Epilogue {
  Floats result, gate, residual;
  Activation activation = Activation::kNone;
  float leak = 0;
  bool late_residual = false;

  explicit Epilogue(Floats result) : result(result) {}
  explicit Epilogue(const Call& call, std::string_view result = "y");

  // The same, for arrays that begin this many elements in.
  Epilogue operator+(Index count) const {
    Epilogue moved = *this;
    moved.result = result + count, moved.gate = gate + count, moved.residual = residual + count;
    return moved;
  }

  bool is_plain() const { return activation == Activation::kNone && !gate && !residual; }
  // Whether it only adds any residual, clamps to `low()` and `high()`, and stores float32.
  bool clamps() const {
    return activation <= Activation::kRelu6 && !gate && !late_residual && !result.is_half();
  }
  float low() const { return activation == Activation::kNone ? -kInfinity : 0; }
  float high() const { return activation == Activation::kRelu6 ? 6 : kInfinity; }

  // Lists what writing some runs of results will touch.
  void fetch(Ahead& ahead, Index length, Index runs, Index step) const {
    for (const Floats each : {gate, residual, result}) ahead.add(each, length, runs, step);
  }
  // The arithmetic, on rows of float32. `to` may be `sums`.
  void apply(float* to, const float* sums, Index length, Term scale, Term shift, const float* gate,
             const float* residual) const;
  // The gradient of the activation's input x, from that of its output. `to` may be either.
  void differentiate(float* to, const float* x, const float* gradient, Index length) const;
  // Writes the first `length` results. It may overwrite `sums`, and twice as much of `spare`.
  void write(float* sums, Index length, Term scale, Term shift, float* spare) const;
};

}  // namespace jnd
