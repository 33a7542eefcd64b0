// AVX-512 with VNNI. cpu/isa/prelude.h says what each definition is for.
#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/isa/prelude.h"

JQ_BEGIN_TARGET("avx2,fma,f16c,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

constexpr int kWidth = 16, kAccumulators = 24;

#include "cpu/kernels/types.h"

namespace jq::cpu {
namespace {

using Code = uint8_t;
constexpr int kCodeShift = 128;

// Takes the even channels from 32 bytes, and the odd ones from either half of a cache line. With
// the intrinsics, GCC shuffles registers and reloads the order for every vector.
JQ_ALWAYS_INLINE I32 load_weights(const uint8_t* block, int, int step) {
  using Units = Vector<uint16_t, 32>;
  constexpr Units kFirstHalf = {0, 8,  32, 40, 1, 9,  33, 41, 2, 10, 34, 42, 3, 11, 35, 43,
                                4, 12, 36, 44, 5, 13, 37, 45, 6, 14, 38, 46, 7, 15, 39, 47};
  const Units order = step % 2 ? kFirstHalf + (kFirstHalf & 32) / 2 : kFirstHalf;
  const auto* even = reinterpret_cast<const uint8_t (*)[32]>(block) + step;
  const auto* odd = reinterpret_cast<const uint8_t (*)[64]>(block + kBlockBytes / 2) + step / 2;
  I32 weights;
  asm("vmovdqu8 %1, %t0\n vpermt2w %2, %3, %0"
      : "=&v"(weights)
      : "m"(*even), "m"(*odd), "v"(order));
  return weights;
}

// With the intrinsic, GCC copies every sum to another register and back.
JQ_ALWAYS_INLINE I32 dot(I32 sums, I32 codes, I32 weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
  return sums;
}

JQ_ALWAYS_INLINE I32 multiply_add(I32 a, I32 low_half, I32 sums) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(low_half));
  return sums;
}

JQ_ALWAYS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
JQ_ALWAYS_INLINE F32 at_least(F32 value, F32 bound) { return _mm512_max_ps(bound, value); }
JQ_ALWAYS_INLINE F32 at_most(F32 value, F32 bound) { return _mm512_min_ps(bound, value); }
JQ_ALWAYS_INLINE I32 nearest(F32 value) { return I32(_mm512_cvtps_epi32(value)); }

JQ_ALWAYS_INLINE __m512i round_to_halves(const F32* v, int16_t zero) {
  const __m512i halves = _mm512_packs_epi32(_mm512_cvtps_epi32(v[0]), _mm512_cvtps_epi32(v[1]));
  return _mm512_adds_epi16(halves, _mm512_set1_epi16(zero));
}

JQ_ALWAYS_INLINE Bytes round_to_bytes(const F32* v, int16_t zero) {
  constexpr I32 kOrder = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m512i mixed = _mm512_packs_epi16(round_to_halves(v, zero), round_to_halves(v + 2, zero));
  return Bytes(_mm512_permutexvar_epi32(__m512i(kOrder), mixed));
}

JQ_ALWAYS_INLINE I32 widen(I8 v) { return I32(_mm512_cvtepi8_epi32(__m128i(v))); }
JQ_ALWAYS_INLINE I32 widen(U8 v) { return I32(_mm512_cvtepu8_epi32(__m128i(v))); }
JQ_ALWAYS_INLINE I32 widen(U16 v) { return I32(_mm512_cvtepu16_epi32(__m256i(v))); }
JQ_ALWAYS_INLINE U8 narrow_to_bytes(I32 v) { return U8(_mm512_cvtepi32_epi8(__m512i(v))); }
JQ_ALWAYS_INLINE U16 narrow_to_halves(I32 v) { return U16(_mm512_cvtepi32_epi16(__m512i(v))); }
JQ_ALWAYS_INLINE F32 from_float16(U16 v) { return _mm512_cvtph_ps(__m256i(v)); }
JQ_ALWAYS_INLINE U16 to_float16(F32 v) {
  return U16(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

JQ_ALWAYS_INLINE F32 nibble_to_float(I32 lanes, int first) {
  constexpr F32 kValues = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  return _mm512_permutexvar_ps(__m512i(lanes >> first), kValues);
}

template <typename T>
JQ_ALWAYS_INLINE void write_segments(T* to, int64_t stride, I32 v) {
  write(to, _mm512_castsi512_si128(__m512i(v)));
  write(to + stride, _mm512_extracti32x4_epi32(__m512i(v), 1));
  write(to + 2 * stride, _mm512_extracti32x4_epi32(__m512i(v), 2));
  write(to + 3 * stride, _mm512_extracti32x4_epi32(__m512i(v), 3));
}

template <typename V>
JQ_ALWAYS_INLINE V load_first(const void* from, int bytes) {
  const uint64_t mask = _bzhi_u64(~uint64_t{0}, bytes);
  if constexpr (sizeof(V) == 16) return V(_mm_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(mask, from));
}

template <typename V>
JQ_ALWAYS_INLINE void store_first(void* to, V vector, int bytes) {
  const uint64_t mask = _bzhi_u64(~uint64_t{0}, bytes);
  if constexpr (sizeof(V) == 16) _mm_mask_storeu_epi8(to, mask, __m128i(vector));
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi8(to, mask, __m256i(vector));
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_epi8(to, mask, __m512i(vector));
}

}  // namespace
}  // namespace jq::cpu

#include "cpu/kernels/all.h"

JQ_END_TARGET

const jq::cpu::InstructionSet jq::cpu::kAvx512 = JQ_KERNELS("avx512", plan_gemm);

#endif
