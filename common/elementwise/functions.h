// The binary functions, each as its jnp namesake computes it on float32.
#pragma once

#include "common/types.h"

namespace jq {

// In the order of `jaxquant.elementwise_problem.FUNCTIONS`.
enum class Function : int32_t {
  kIdentity,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kDivideNoNan,
  kMinimum,
  kMaximum,
  kFloorDivide,
  kMod,
  kSquaredDifference,
  kPower,
  kArctan2,
  kGreater,
  kGreaterEqual,
  kLess,
  kLessEqual,
  kEqual,
  kNotEqual,
  kLogicalOr,
  kAny,  // as a template argument: read the function at run time
};

constexpr int kFunctions = static_cast<int>(Function::kAny);

// A product that is rounded by itself. Fused into a later sum, it would make x - x differ from 0.
JQ_INLINE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float product = a * b;
  return product;
#endif
}

// Whether a truncated remainder has the wrong sign for a floored one.
JQ_INLINE bool needs_flooring(float remainder, float divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0);
}

JQ_INLINE float floor_mod(float a, float b) {
  const float remainder = fmodf(a, b);
  return needs_flooring(remainder, b) ? remainder + b : remainder;
}

JQ_INLINE float floor_divide(float a, float b) {
  if (b == 0) return a / b;
  const float remainder = fmodf(a, b);
  const float quotient = (a - remainder) / b;
  return roundf(needs_flooring(remainder, b) ? quotient - 1 : quotient);
}

JQ_INLINE float apply(Function function, float a, float b) {
  switch (function) {
    case Function::kAdd:
      return a + b;
    case Function::kSubtract:
      return a - b;
    case Function::kMultiply:
      return a * b;
    case Function::kDivide:
      return a / b;
    case Function::kDivideNoNan:
      return b == 0 ? 0 : a / b;
    case Function::kMinimum:
      return a < b || a != a ? a : b;
    case Function::kMaximum:
      return a > b || a != a ? a : b;
    case Function::kFloorDivide:
      return floor_divide(a, b);
    case Function::kMod:
      return floor_mod(a, b);
    case Function::kSquaredDifference:
      return (a - b) * (a - b);
    case Function::kPower:
      return powf(a, b);
    case Function::kArctan2:
      return atan2f(a, b);
    case Function::kGreater:
      return a > b;
    case Function::kGreaterEqual:
      return a >= b;
    case Function::kLess:
      return a < b;
    case Function::kLessEqual:
      return a <= b;
    case Function::kEqual:
      return a == b;
    case Function::kNotEqual:
      return a != b;
    case Function::kLogicalOr:
      return a != 0 || b != 0;
    default:
      return a;
  }
}

}  // namespace jq
