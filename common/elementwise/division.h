// Correctly rounded division without the range checks that make `/` cost a dozen instructions.
// The checks are made once for each scale instead; a scale that fails them takes the plain `/`.
#pragma once

#include "common/types.h"

namespace jq {

// Division by a positive number that is known in advance. One correction by the exact remainder
// makes the product with the rounded reciprocal the correctly rounded quotient.
struct Divisor {
  float value, reciprocal;

  // Whether the remainder of every quotient that can affect a code is representable.
  static JQ_INLINE bool suits(float value) { return value >= 0x1p-90f && value <= 0x1p90f; }

  static JQ_INLINE Divisor of(float value) { return {value, 1 / value}; }

  // An infinite dividend gives NaN.
  JQ_INLINE float divide(float dividend) const {
    const float estimate = dividend * reciprocal;
    return fmaf(fmaf(-estimate, value, dividend), reciprocal, estimate);
  }
};

// Whether multiples of `scale` up to 255 may be operands of `moderate_quotient`.
JQ_INLINE bool is_moderate(float scale) {
  return scale == 0 || (fabsf(scale) >= 0x1p-40f && fabsf(scale) <= 0x1p40f);
}

// a / b, but for the sign of a zero quotient.
JQ_INLINE float moderate_quotient(float a, float b) {
  float rough;
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(b));
#else
  rough = 1 / b;
#endif
  const float quotient = Divisor{b, fmaf(fmaf(-b, rough, 1), rough, rough)}.divide(a);
  return b == 0 ? a * rough : quotient;
}

// Rounds half to even; NaN gives 0. The result must fit.
JQ_INLINE int round_to_int(float value) {
#ifdef __CUDA_ARCH__
  return __float2int_rn(value);
#else
  return value == value ? static_cast<int>(rintf(value)) : 0;
#endif
}

}  // namespace jq
