// Sums, differences and products of codes with per-tensor encodings, in one pass. They give the
// same codes as the general way in map.h.
#pragma once

#include "cpu/kernels/values.h"

namespace jq::cpu {
namespace {

inline bool is_plain_arithmetic(const Map& map) {
  const Function f = map.function;
  if (f != Function::kAdd && f != Function::kSubtract && f != Function::kMultiply) return false;
  if (map.rank != 1 || map.count == 0 || map.activation.kind != ActivationKind::kClamp)
    return false;
  for (const Slot tensor : {kA, kB, kResult}) {
    const int64_t* stride = map.stride[0].of + tensor;
    if (!is_code(map.type(tensor)) || stride[0] != 1 || stride[kScale] || stride[kZero])
      return false;
  }
  // No result may be NaN or pass 32 bits.
  const float a = 255 * std::fabs(map.scale(kA, {})), b = 255 * std::fabs(map.scale(kB, {}));
  const float out = map.scale(kResult, {});
  return out > 0 && (f == Function::kMultiply ? a * b : a + b) / out < 0x1p30f;
}

template <DType kAType, DType kBType, bool kMultiplies>
void arithmetic(const Map& map, int64_t begin, int64_t end) {
  const float sign = map.function == Function::kSubtract ? -1 : 1;
  const F32 a_scale = splat(map.scale(kA, {})), b_scale = splat(sign * map.scale(kB, {}));
  const I32 a_zero = splat(map.zero(kA, {})), b_zero = splat(map.zero(kB, {}));
  const F32 scale = splat(map.scale(kResult, {})), scales[] = {scale, scale, scale, scale};
  const Packer packer = Packer::of(scales, map.zero(kResult, {}), map.out_type, map.code_lo,
                                   map.code_hi, map.activation);
  F32 values[kPacked];
  const auto compute = [&](const void* a, const void* b) __attribute__((always_inline)) {
    JQ_UNROLL_ALL
    for (int v = 0; v < kPacked; ++v) {
      const F32 x = to_float(load_codes<kAType>(a, v * kWidth, kWidth) - a_zero) * a_scale;
      const F32 y = to_float(load_codes<kBType>(b, v * kWidth, kWidth) - b_zero) * b_scale;
      values[v] = kMultiplies ? x * y : x + y;
    }
  };
  const auto codes = [&]() __attribute__((always_inline)) {
    F32 scaled[kPacked];
    JQ_UNROLL_ALL
    for (int v = 0; v < kPacked; ++v) scaled[v] = values[v] / scale;
    return packer.codes(scaled);
  };
  const char *a = static_cast<const char*>(map.data[kA]),
             *b = static_cast<const char*>(map.data[kB]);
  char* out = static_cast<char*>(map.data[kResult]);
  int64_t i = begin;
  if (i + kPackedLanes <= end) {
    // Values are computed a turn before they are divided: one long chain would fill the scheduler.
    compute(a + i, b + i);
    for (i += kPackedLanes; i + kPackedLanes <= end; i += kPackedLanes) {
      const Bytes before = codes();
      compute(a + i, b + i);
      write(out + i - kPackedLanes, before);
    }
    write(out + i - kPackedLanes, codes());
  }
  if (const int rest = end - i) {
    const Bytes last_a = load_first<Bytes>(a + i, rest), last_b = load_first<Bytes>(b + i, rest);
    compute(&last_a, &last_b);
    store_first(out + i, codes(), rest);
  }
}

template <DType kAType, DType kBType>
auto arithmetic_for(const Map& map) {
  return map.function == Function::kMultiply ? arithmetic<kAType, kBType, true>
                                             : arithmetic<kAType, kBType, false>;
}

inline std::unique_ptr<Job> plan_arithmetic(const Map& map, int threads) {
  constexpr DType kS8 = DType::kS8, kU8 = DType::kU8;
  const auto run =
      map.a_type == kS8
          ? (map.b_type == kS8 ? arithmetic_for<kS8, kS8>(map) : arithmetic_for<kS8, kU8>(map))
          : (map.b_type == kS8 ? arithmetic_for<kU8, kS8>(map) : arithmetic_for<kU8, kU8>(map));
  return range_job(ceil_div<int64_t>(map.count, kCacheLine), 4.0 * map.count / kWidth, threads,
                   [map, run](int64_t begin, int64_t end) {
                     run(map, begin * kCacheLine, std::min(end * kCacheLine, map.count));
                   });
}

}  // namespace
}  // namespace jq::cpu
