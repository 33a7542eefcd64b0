// AVX2 with FMA. cpu/isa/prelude.h says what each definition is for.
#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/isa/prelude.h"

JQ_BEGIN_TARGET("avx2,fma,f16c")

constexpr int kWidth = 8, kAccumulators = 12;

#include "cpu/kernels/unmasked.h"

namespace jq::cpu {
namespace {

// The instruction that multiplies bytes saturates at 16 bits, so codes are widened first.
using Code = int16_t;
constexpr int kCodeShift = 0;

JQ_ALWAYS_INLINE I32 load_weights(const uint8_t* block, int part, int step) {
  return I32(_mm256_cvtepi8_epi16(read<__m128i>(block + part * kBlockBytes / 2 + 16 * step)));
}

// The empty statement keeps GCC from putting off the additions until the products spill.
JQ_ALWAYS_INLINE I32 dot(I32 sums, I32 codes, I32 weights) {
  sums = I32(U32(sums) + U32(_mm256_madd_epi16(__m256i(codes), __m256i(weights))));
  asm("" : "+x"(sums));
  return sums;
}

JQ_ALWAYS_INLINE I32 multiply_add(I32 a, I32 low_half, I32 sums) { return dot(sums, a, low_half); }
JQ_ALWAYS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
JQ_ALWAYS_INLINE F32 at_least(F32 value, F32 bound) { return _mm256_max_ps(bound, value); }
JQ_ALWAYS_INLINE F32 at_most(F32 value, F32 bound) { return _mm256_min_ps(bound, value); }
JQ_ALWAYS_INLINE I32 nearest(F32 value) { return I32(_mm256_cvtps_epi32(value)); }

JQ_ALWAYS_INLINE __m256i round_to_halves(const F32* v, int16_t zero) {
  const __m256i halves = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
  return _mm256_adds_epi16(halves, _mm256_set1_epi16(zero));
}

JQ_ALWAYS_INLINE Bytes round_to_bytes(const F32* v, int16_t zero) {
  constexpr I32 kOrder = {0, 4, 1, 5, 2, 6, 3, 7};
  const __m256i mixed = _mm256_packs_epi16(round_to_halves(v, zero), round_to_halves(v + 2, zero));
  return Bytes(_mm256_permutevar8x32_epi32(mixed, __m256i(kOrder)));
}

JQ_ALWAYS_INLINE I32 widen(I8 v) { return I32(_mm256_cvtepi8_epi32(_mm_loadu_si64(&v))); }
JQ_ALWAYS_INLINE I32 widen(U8 v) { return I32(_mm256_cvtepu8_epi32(_mm_loadu_si64(&v))); }
JQ_ALWAYS_INLINE I32 widen(U16 v) { return I32(_mm256_cvtepu16_epi32(__m128i(v))); }

JQ_ALWAYS_INLINE U16 narrow_to_halves(I32 v) {
  const __m256i low = __m256i(v & 0xffff);
  return U16(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

JQ_ALWAYS_INLINE U8 narrow_to_bytes(I32 v) {
  const __m128i halves = __m128i(narrow_to_halves(v & 0xff));
  return U8(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}

template <typename T>
JQ_ALWAYS_INLINE void write_segments(T* to, int64_t stride, I32 v) {
  write(to, _mm256_castsi256_si128(__m256i(v)));
  write(to + stride, _mm256_extracti128_si256(__m256i(v), 1));
}

JQ_ALWAYS_INLINE F32 from_float16(U16 v) { return _mm256_cvtph_ps(__m128i(v)); }
JQ_ALWAYS_INLINE U16 to_float16(F32 v) {
  return U16(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

JQ_ALWAYS_INLINE F32 nibble_to_float(I32 lanes, int first) {
  return to_float(signed_field(lanes, first, 4));
}

}  // namespace
}  // namespace jq::cpu

#include "cpu/kernels/all.h"
#include "cpu/kernels/exact_winograd.h"

JQ_END_TARGET

const jq::cpu::InstructionSet jq::cpu::kAvx2 = JQ_KERNELS("avx2", plan_exact_winograd);

#endif
