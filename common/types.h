// Element types, and loads and stores whose type is known only at run time.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define JQ_INLINE __host__ __device__ __forceinline__
#else
#define JQ_INLINE inline
#endif

#ifdef __CUDA_ARCH__
#define JQ_ROLLED _Pragma("unroll 1")
#else
#define JQ_ROLLED
#endif

namespace jq {

enum class DType : int32_t { kF32, kBF16, kF16, kS8, kU8, kS32, kBool };

JQ_INLINE constexpr bool is_code(DType type) { return type == DType::kS8 || type == DType::kU8; }

JQ_INLINE constexpr bool is_float(DType type) { return type <= DType::kF16; }

JQ_INLINE constexpr int size_of(DType type) {
  if (type == DType::kF32 || type == DType::kS32) return 4;
  return is_float(type) ? 2 : 1;
}

template <typename T>
JQ_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

JQ_INLINE constexpr int least(int a, int b) { return a < b ? a : b; }
JQ_INLINE constexpr int most(int a, int b) { return a > b ? a : b; }

template <typename To, typename From>
JQ_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

JQ_INLINE float from_bf16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

#ifdef __CUDA_ARCH__

JQ_INLINE float from_f16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
JQ_INLINE uint16_t to_f16(float value) { return __half_as_ushort(__float2half_rn(value)); }
JQ_INLINE uint16_t to_bf16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

#else

inline float from_f16(uint16_t bits) {
  const uint32_t shifted = uint32_t{bits & 0x7fffu} << 13;
  const uint32_t exponent = bits >> 10 & 31;
  // XLA's threads flush float32 subnormals, so none may occur on the way.
  const float magnitude = exponent == 0
                              ? static_cast<float>(bits & 0x3ff) * 0x1p-24f
                              : bit_cast<float>(shifted + ((exponent == 31 ? 224u : 112u) << 23));
  return bits & 0x8000u ? -magnitude : magnitude;
}

inline uint16_t to_f16(float value) {
  if (std::isnan(value)) return 0x7e00;
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000u;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520.f) return sign | 0x7c00u;
  // A significand that rounds up to 2048 carries into the exponent, as it should.
  const int exponent = std::ilogb(std::fmax(magnitude, 0x1p-14f));
  const auto significand = static_cast<uint32_t>(std::rint(std::ldexp(magnitude, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + significand);
}

inline uint16_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = bit_cast<uint32_t>(value);
  return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

#endif

// A float's value, or a code as it stands.
JQ_INLINE float load(const void* data, DType type, int64_t index) {
  switch (type) {
    case DType::kF32:
      return static_cast<const float*>(data)[index];
    case DType::kBF16:
      return from_bf16(static_cast<const uint16_t*>(data)[index]);
    case DType::kF16:
      return from_f16(static_cast<const uint16_t*>(data)[index]);
    case DType::kS8:
      return static_cast<const int8_t*>(data)[index];
    default:
      return static_cast<const uint8_t*>(data)[index];
  }
}

JQ_INLINE int load_code(const void* data, DType type, int64_t index) {
  const uint8_t byte = static_cast<const uint8_t*>(data)[index];
  return type == DType::kS8 ? static_cast<int8_t>(byte) : byte;
}

// Writes the low `size_of(type)` bytes of `bits`.
JQ_INLINE void store_bits(void* data, DType type, int64_t index, uint32_t bits) {
  switch (size_of(type)) {
    case 4:
      static_cast<uint32_t*>(data)[index] = bits;
      break;
    case 2:
      static_cast<uint16_t*>(data)[index] = static_cast<uint16_t>(bits);
      break;
    default:
      static_cast<uint8_t*>(data)[index] = static_cast<uint8_t>(bits);
  }
}

// `value`, rounded to a float type.
JQ_INLINE uint32_t float_bits(float value, DType type) {
  if (type == DType::kF32) return bit_cast<uint32_t>(value);
  return type == DType::kBF16 ? to_bf16(value) : to_f16(value);
}

}  // namespace jq
