// Vectors of the instruction set's width, in the compilers' portable notation. Needs kWidth.
#pragma once

namespace jq::cpu {
namespace {

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <typename T, int kCount = kWidth>
using Vector = typename VectorOf<T, kCount>::Type;

using F32 = Vector<float>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;
using U16 = Vector<uint16_t>;
using I8 = Vector<int8_t>;
using U8 = Vector<uint8_t>;

// A whole vector of codes comes from this many vectors of floats.
constexpr int kPacked = 4, kPackedLanes = kPacked * kWidth;
using Bytes = Vector<int8_t, kPackedLanes>;

template <typename V>
JQ_ALWAYS_INLINE V read(const void* from) {
  V vector;
  memcpy(&vector, from, sizeof(V));
  return vector;
}

template <typename V>
JQ_ALWAYS_INLINE void write(void* to, V vector) {
  memcpy(to, &vector, sizeof(V));
}

// Subtracting zero keeps the sign of -0.
JQ_ALWAYS_INLINE F32 splat(float value) { return value - F32{}; }
JQ_ALWAYS_INLINE I32 splat(int32_t value) { return value - I32{}; }

JQ_ALWAYS_INLINE I32 lane_indices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<I32>(kIndices);
}

JQ_ALWAYS_INLINE F32 magnitude(F32 values) { return F32(I32(values) & INT32_MAX); }
JQ_ALWAYS_INLINE F32 to_float(I32 whole) { return __builtin_convertvector(whole, F32); }

// The `bits` bits from `first` on in each lane, as a signed number.
JQ_ALWAYS_INLINE I32 signed_field(I32 lanes, int first, int bits) {
  return I32(U32(lanes) << (32 - bits - first)) >> (32 - bits);
}

}  // namespace
}  // namespace jq::cpu
