#include "epilogue.h"

#include "functions.h"

namespace jnd {
namespace {

Activation activation_of(const Call& call) {
  return Activation(call.choice("activation", {"none", "relu", "relu6", "leaky_relu", "silu",
                                               "gelu", "gelu_tanh", "hardswish"}));
}

// The approximate GELU is x * sigmoid(kLinear * x + kCubic * x^3).
constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;

// The derivative of x * sigmoid(x * (linear + cubic)), where `cubic` is a multiple of x^2.
JND_INLINE Vec gated_derivative(Vec x, float linear, Vec cubic) {
  const Vec gate = sigmoid(x * (linear + cubic));
  return gate + gate * (1.0f - gate) * x * (linear + 3.0f * cubic);
}

}  // namespace

Epilogue::Epilogue(const Call& call, std::string_view result)
    : result(call.floats(result)),
      gate(call.floats("gate")),
      residual(call.floats("residual")),
      activation(activation_of(call)),
      leak(call.real("leak")),
      late_residual(call.integer("late_residual")) {}

void Epilogue::apply(float* to, const float* sums, Index length, Term scale, Term shift,
                     const float* gate, const float* residual) const {
  const float *early = late_residual ? nullptr : residual,
              *late = late_residual ? residual : nullptr;
  const auto with = [=](auto f) {
    Index done = 0;
    if (!scale.row && !shift.row && !gate && !residual) {  // The usual case has no branches.
      for (; done + kLanes <= length; done += kLanes)
        store(to + done, f(load(sums + done) * scale.value + shift.value));
    }
    sweep(length - done, [=](Index j, auto lanes) __attribute__((always_inline)) {
      const Index i = done + j;
      Vec y = lanes.load(sums + i) * (scale.row ? lanes.load(scale.row + i) : splat(scale.value)) +
              (shift.row ? lanes.load(shift.row + i) : splat(shift.value));
      y = f(early ? y + lanes.load(early + i) : y);
      if (gate) y *= lanes.load(gate + i);
      lanes.store(to + i, late ? y + lanes.load(late + i) : y);
    });
  };
  switch (activation) {
    case Activation::kNone:
    case Activation::kRelu:
    case Activation::kRelu6:
      return with(
          [low = splat(low()), high = splat(high())](Vec x) { return clamp(x, low, high); });
    case Activation::kLeakyRelu:
      return with([leak = leak](Vec x) { return x > 0.0f ? x : x * leak; });
    case Activation::kSilu:
      return with([](Vec x) { return x * sigmoid(x); });
    case Activation::kGelu:
      return with([](Vec x) { return gelu(x); });
    case Activation::kGeluTanh:
      return with([](Vec x) { return x * sigmoid(x * (kLinear + kCubic * x * x)); });
    case Activation::kHardswish:
      return with([](Vec x) { return x * clamp(x + 3.0f, Vec{}, splat(6)) * (1.0f / 6); });
  }
}

void Epilogue::differentiate(float* to, const float* x, const float* gradient, Index length) const {
  const auto with = [=](auto f) {
    sweep(length, [=](Index i, auto lanes) __attribute__((always_inline)) {
      lanes.store(to + i, f(lanes.load(x + i), lanes.load(gradient + i)));
    });
  };
  switch (activation) {
    case Activation::kNone:
      return with([](Vec, Vec g) { return g; });
    case Activation::kRelu:
      return with([](Vec x, Vec g) { return x <= 0.0f ? Vec{} : g; });
    case Activation::kRelu6:
      return with([](Vec x, Vec g) { return ((x <= 0.0f) | (x >= 6.0f)) ? Vec{} : g; });
    case Activation::kLeakyRelu:
      return with([leak = leak](Vec x, Vec g) { return x > 0.0f ? g : g * leak; });
    case Activation::kSilu:
      return with([](Vec x, Vec g) { return g * gated_derivative(x, 1, Vec{}); });
    case Activation::kGelu:
      return with([](Vec x, Vec g) {
        const Vec tail = normal_tail(capped(x)), density = exp2(x * x * -0.72134752f - 1.32574806f);
        return g * ((x > 0.0f ? 1.0f - tail : tail) + x * density);
      });
    case Activation::kGeluTanh:
      return with([](Vec x, Vec g) { return g * gated_derivative(x, kLinear, kCubic * x * x); });
    case Activation::kHardswish:
      return with([](Vec x, Vec g) {
        return x <= -3.0f ? Vec{} : x >= 3.0f ? g : g * (x * (1.0f / 3) + 0.5f);
      });
  }
}

void Epilogue::write(float* sums, Index length, Term scale, Term shift, float* spare) const {
  float* to = result.room(sums);
  apply(to, sums, length, scale, shift, gate.view(spare, length),
        residual.view(spare + length, length));
  result.keep(to, length);
}

// y = activation(x) for a smooth one, or with dy, the gradient of x.
JND_KERNEL(activation) {
  const Floats x = call.floats("x"), dy = call.floats("dy");
  Epilogue epilogue(call.floats("y"));
  epilogue.activation = activation_of(call);
  const Index size = call.array("x").size();
  call.threads.run_range(ceil_div(size, kPiece), 2 * kPiece, [&](Index begin, Index end) {
    const Scratch spare(kPiece), other(kPiece);
    for (Index at = begin * kPiece; at < end * kPiece; at += kPiece) {
      const Index length = std::min(kPiece, size - at);
      const float *from = (x + at).view(spare, length), *grad = (dy + at).view(other, length);
      float* to = (epilogue.result + at).room(spare);
      grad ? epilogue.differentiate(to, from, grad, length)
           : epilogue.apply(to, from, length, {1}, {0}, nullptr, nullptr);
      (epilogue.result + at).keep(to, length);
    }
  });
}

}  // namespace jnd
