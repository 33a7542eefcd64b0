// Loads, stores and conversions of several neighbouring elements at once.
#pragma once

#include <algorithm>

#include "common/types.h"

#ifdef __CUDA_ARCH__
#define JQ_UNROLLED _Pragma("unroll")
#else
#define JQ_UNROLLED
#endif

namespace jq {

// The elements of one quad: as many as there are codes in a word.
constexpr int kLanes = 4;

template <int kCount>
struct Words {
  uint32_t word[kCount];
};

JQ_INLINE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Fills the first kCount words from an address aligned to their size, which no kernel is writing.
template <int kCount, int kRoom>
JQ_INLINE void load_words(Words<kRoom>& to, const void* from) {
  static_assert(kCount <= kRoom);
#ifdef __CUDA_ARCH__
  if constexpr (kCount == 4) {
    const uint4 v = __ldg(static_cast<const uint4*>(from));
    to = {v.x, v.y, v.z, v.w};
  } else if constexpr (kCount == 2) {
    const uint2 v = __ldg(static_cast<const uint2*>(from));
    to.word[0] = v.x;
    to.word[1] = v.y;
  } else {
    to.word[0] = __ldg(static_cast<const uint32_t*>(from));
  }
#else
  memcpy(to.word, from, 4 * kCount);
#endif
}

template <int kCount>
JQ_INLINE void store_words(void* to, const Words<kCount>& from) {
#ifdef __CUDA_ARCH__
  const uint32_t* w = from.word;
  if constexpr (kCount == 4) {
    *static_cast<uint4*>(to) = make_uint4(w[0], w[1], w[2], w[3]);
  } else if constexpr (kCount == 2) {
    *static_cast<uint2*>(to) = make_uint2(w[0], w[1]);
  } else {
    *static_cast<uint32_t*>(to) = w[0];
  }
#else
  memcpy(to, from.word, 4 * kCount);
#endif
}

// Stores four elements of `type`, given as the low bits of `bits`.
JQ_INLINE void store_quad(void* to, DType type, const Words<kLanes>& bits) {
  const uint32_t* b = bits.word;
  if (size_of(type) == 4) {
    store_words(to, bits);
  } else if (size_of(type) == 2) {
    store_words(to, Words<2>{b[0] | b[1] << 16, b[2] | b[3] << 16});
  } else {
    store_words(to, Words<1>{(b[0] & 255) | (b[1] & 255) << 8 | (b[2] & 255) << 16 | b[3] << 24});
  }
}

// Byte i of the result is the byte of `high:low` that digit i of `selector` names.
JQ_INLINE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selector);
#else
  const uint64_t both = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
#endif
}

// Exclusive or with this turns four int8 codes into uint8 codes 128 greater, and back.
constexpr uint32_t kSignBits = 0x80808080u;

// kByteBias plus an unsigned byte of `word`, at a quarter of the cost of a conversion.
constexpr float kByteBias = 0x1p23f;
JQ_INLINE float biased_byte(uint32_t word, int lane) {
  return bit_cast<float>(select_bytes(word, bit_cast<uint32_t>(kByteBias), 0x7440 + lane));
}

template <int kCount>
JQ_INLINE float float_at(const Words<kCount>& words, DType type, int lane) {
  if (type == DType::kF32) return bit_cast<float>(words.word[lane % kCount]);
  const uint32_t pair = words.word[lane / 2];
  if (type == DType::kBF16) return bit_cast<float>(lane % 2 ? pair & 0xffff0000u : pair << 16);
  return from_f16(static_cast<uint16_t>(pair >> 16 * (lane % 2)));
}

// Four integers, saturated to int8.
JQ_INLINE uint32_t pack_saturated(const int (&codes)[kLanes]) {
  uint32_t word = 0;
#ifdef __CUDA_ARCH__
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(codes[3]), "r"(codes[2]));
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(codes[1]), "r"(codes[0]));
#else
  for (int i = 0; i < kLanes; ++i) {
    word |= (std::clamp(codes[i], -128, 127) & 255u) << 8 * i;
  }
#endif
  return word;
}

}  // namespace jq
