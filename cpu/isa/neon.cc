// NEON with the dot product of Armv8.2. cpu/isa/prelude.h says what each definition is for.
#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/isa/prelude.h"

#ifdef __clang__
JQ_BEGIN_TARGET("dotprod")
#else
JQ_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

constexpr int kWidth = 4, kAccumulators = 24;

#include "cpu/kernels/plain_conversions.h"
#include "cpu/kernels/unmasked.h"

namespace jq::cpu {
namespace {

using Code = int8_t;
constexpr int kCodeShift = 0;

JQ_ALWAYS_INLINE I32 load_weights(const uint8_t* block, int part, int step) {
  const uint8_t* rows = block + part / 2 * kBlockBytes / 2 + 32 * step;
  const auto first = read<int16x8_t>(rows), second = read<int16x8_t>(rows + 16);
  return I32(part % 2 ? vzip2q_s16(first, second) : vzip1q_s16(first, second));
}

// Older compilers declare the intrinsic only if the whole file is built for it.
JQ_ALWAYS_INLINE I32 dot(I32 sums, I32 codes, I32 weights) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(weights));
  return sums;
}

JQ_ALWAYS_INLINE I32 multiply_add(I32 a, I32 low_half, I32 sums) {
  return I32(vmlal_s16(int32x4_t(sums), vmovn_s32(int32x4_t(a)), vmovn_s32(int32x4_t(low_half))));
}

JQ_ALWAYS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
JQ_ALWAYS_INLINE F32 at_least(F32 value, F32 bound) { return vmaxq_f32(value, bound); }
JQ_ALWAYS_INLINE F32 at_most(F32 value, F32 bound) { return vminq_f32(value, bound); }
JQ_ALWAYS_INLINE I32 nearest(F32 value) { return I32(vcvtnq_s32_f32(value)); }

JQ_ALWAYS_INLINE int16x8_t round_to_halves(const F32* v, int16_t zero) {
  const int16x8_t halves = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(v[0])), vcvtnq_s32_f32(v[1]));
  return vqaddq_s16(halves, vdupq_n_s16(zero));
}

JQ_ALWAYS_INLINE Bytes round_to_bytes(const F32* v, int16_t zero) {
  return Bytes(vqmovn_high_s16(vqmovn_s16(round_to_halves(v, zero)), round_to_halves(v + 2, zero)));
}

JQ_ALWAYS_INLINE I32 widen(I8 v) {
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(read<int32_t>(&v)));
  return I32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

JQ_ALWAYS_INLINE I32 widen(U8 v) { return widen(I8(v)) & 0xff; }
JQ_ALWAYS_INLINE I32 widen(U16 v) { return I32(vmovl_u16(uint16x4_t(v))); }
JQ_ALWAYS_INLINE F32 from_float16(U16 v) { return vcvt_f32_f16(float16x4_t(v)); }
JQ_ALWAYS_INLINE U16 to_float16(F32 v) { return U16(vcvt_f16_f32(v)); }

}  // namespace
}  // namespace jq::cpu

#include "cpu/kernels/all.h"

JQ_END_TARGET

const jq::cpu::InstructionSet jq::cpu::kNeon = JQ_KERNELS("neon", plan_gemm);

#endif
