// Any processor, in vectors that the compiler maps to what it has. cpu/isa/prelude.h says what
// each definition is for.
#include "cpu/isa/prelude.h"

constexpr int kWidth = 4, kAccumulators = 8;

#include "cpu/kernels/plain_conversions.h"
#include "cpu/kernels/unmasked.h"

namespace jq::cpu {
namespace {

using Code = int16_t;
constexpr int kCodeShift = 0;

using Halves = Vector<int16_t, 2 * kWidth>;

JQ_ALWAYS_INLINE I32 load_weights(const uint8_t* block, int part, int step) {
  const uint8_t* bytes = block + part / 2 * kBlockBytes / 2 + part % 2 * 8 + 16 * step;
  return I32(__builtin_convertvector(read<Vector<int8_t, 2 * kWidth>>(bytes), Halves));
}

// The product of two signed bytes fits 16 bits.
JQ_ALWAYS_INLINE I32 dot(I32 sums, I32 codes, I32 weights) {
  const I32 products = I32(Halves(codes) * Halves(weights));
  return sums + signed_field(products, 0, 16) + (products >> 16);
}

JQ_ALWAYS_INLINE I32 multiply_add(I32 a, I32 low_half, I32 sums) {
  return sums + a * signed_field(low_half, 0, 16);
}

JQ_ALWAYS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
JQ_ALWAYS_INLINE F32 at_least(F32 value, F32 bound) { return value < bound ? bound : value; }
JQ_ALWAYS_INLINE F32 at_most(F32 value, F32 bound) { return value > bound ? bound : value; }
JQ_ALWAYS_INLINE I32 nearest(F32 value) { return I32(value + kRounder) - I32(splat(kRounder)); }

JQ_ALWAYS_INLINE Bytes round_to_bytes(const F32* v, int16_t zero) {
  U8 parts[kPacked];
  for (int i = 0; i < kPacked; ++i) {
    const F32 bounded = at_most(at_least(v[i], splat(-128.f - zero)), splat(127.f - zero));
    parts[i] = narrow_to_bytes(nearest(bounded) + int32_t{zero});
  }
  return read<Bytes>(parts);
}

JQ_ALWAYS_INLINE I32 widen(U16 v) { return __builtin_convertvector(v, I32); }
JQ_ALWAYS_INLINE I32 widen(U8 v) { return widen(__builtin_convertvector(v, U16)); }
JQ_ALWAYS_INLINE I32 widen(I8 v) { return signed_field(widen(U8(v)), 0, 8); }

inline F32 from_float16(U16 v) {
  return F32{from_f16(v[0]), from_f16(v[1]), from_f16(v[2]), from_f16(v[3])};
}

inline U16 to_float16(F32 v) { return U16{to_f16(v[0]), to_f16(v[1]), to_f16(v[2]), to_f16(v[3])}; }

}  // namespace
}  // namespace jq::cpu

#include "cpu/kernels/all.h"

const jq::cpu::InstructionSet jq::cpu::kPortable = JQ_KERNELS("portable", plan_gemm);
