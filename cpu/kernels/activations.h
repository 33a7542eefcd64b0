// The activations of common/epilogue.h, on a few vectors at a time.
#pragma once

#include "cpu/kernels/types.h"

namespace jq::cpu {
namespace {

// Taking the vectors through each step together overlaps their long chains of latency.
#define JQ_EACH(i) JQ_UNROLL_ALL for (int i = 0; i < kCount; ++i)

// 1 + e^x within three units in the last place. It is infinite from 88.4.
template <int kCount>
JQ_ALWAYS_INLINE void one_plus_exponential(F32* x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kBiased = kRounder + 127;  // leaves the power's exponent field in the lowest bits
  F32 whole[kCount], power[kCount], series[kCount];
  JQ_EACH(i) x[i] = at_most(at_least(x[i], splat(-87.f)), splat(89.f));
  JQ_EACH(i) whole[i] = multiply_add(x[i], splat(kLog2E), splat(kBiased));
  JQ_EACH(i) power[i] = F32(U32(whole[i]) << 23);
  JQ_EACH(i) whole[i] -= kBiased;
  JQ_EACH(i) x[i] = multiply_add(whole[i], splat(-kLn2High), x[i]);
  JQ_EACH(i) x[i] = multiply_add(whole[i], splat(-kLn2Low), x[i]);
  // The quintic through (0, 1) with the least relative error within ln(2) / 2 of there.
  JQ_EACH(i) series[i] = splat(0.00829030853f);
  JQ_UNROLL_ALL
  for (const float term : {0.0418979637f, 0.166676372f, 0.499991506f, 0.999999702f, 1.f}) {
    JQ_EACH(i) series[i] = multiply_add(series[i], x[i], splat(term));
  }
  JQ_EACH(i) x[i] = multiply_add(series[i], power[i], splat(1.f));
}

template <int kCount>
JQ_ALWAYS_INLINE void activate(F32* x, const Activation& a) {
  if (a.kind == ActivationKind::kClamp) {
    JQ_EACH(i) x[i] = at_most(at_least(x[i], splat(a.lo)), splat(a.hi));
  } else if (a.kind == ActivationKind::kLeakyRelu) {
    JQ_EACH(i) x[i] = x[i] >= 0 ? x[i] : x[i] * a.slope;
  } else if (a.kind == ActivationKind::kHardSwish) {
    JQ_EACH(i) x[i] *= at_most(at_least(x[i] + 3, F32{}), splat(6.f)) * (1.f / 6);
  } else {  // as `gated`
    F32 divisor[kCount];
    JQ_EACH(i) divisor[i] = -x[i];
    if (a.kind == ActivationKind::kGelu) {
      JQ_EACH(i) divisor[i] *= 1.5957691216f + 0.0713548163f * x[i] * x[i];
    }
    one_plus_exponential<kCount>(divisor);
    JQ_EACH(i) x[i] /= divisor[i];
  }
}

// In place, on whole packs of vectors.
inline void activate_all(float* values, int packs, const Activation activation) {
  constexpr int kCount = kPacked;
  const bool is_clamp = activation.kind == ActivationKind::kClamp;
  if (is_clamp && activation.lo == -INFINITY && activation.hi == INFINITY) return;
  for (const float* end = values + packs * kPackedLanes; values < end; values += kPackedLanes) {
    F32 pack[kCount];
    JQ_EACH(i) pack[i] = read<F32>(values + i * kWidth);
    activate<kCount>(pack, activation);
    JQ_EACH(i) write(values + i * kWidth, pack[i]);
  }
}

#undef JQ_EACH

}  // namespace
}  // namespace jq::cpu
