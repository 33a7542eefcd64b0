// Loading, quantizing and storing vectors: common/epilogue.h, many lanes at a time.
#pragma once

#include "cpu/kernels/types.h"

namespace jq::cpu {
namespace {

template <DType kType>
using TypeTag = std::integral_constant<DType, kType>;

// Lifts the choice of type out of the loop in `visit`. A bool counts as a uint8.
template <typename Visit>
JQ_ALWAYS_INLINE void with_type(DType type, Visit visit) {
  switch (type) {
    case DType::kF32:
      return visit(TypeTag<DType::kF32>{});
    case DType::kBF16:
      return visit(TypeTag<DType::kBF16>{});
    case DType::kF16:
      return visit(TypeTag<DType::kF16>{});
    case DType::kS8:
      return visit(TypeTag<DType::kS8>{});
    default:
      return visit(TypeTag<DType::kU8>{});
  }
}

JQ_ALWAYS_INLINE int lanes_left(int64_t count) { return count < kWidth ? count : kWidth; }

// The first `lanes` lanes; the others read as 0.
template <typename V>
JQ_ALWAYS_INLINE V load_lanes(const void* data, int64_t index, int lanes) {
  constexpr int kSize = sizeof(V) / kWidth;
  const char* from = static_cast<const char*>(data) + index * kSize;
  return __builtin_expect(lanes == kWidth, 1) ? read<V>(from) : load_first<V>(from, lanes * kSize);
}

template <typename V>
JQ_ALWAYS_INLINE void store_lanes(void* data, int64_t index, int lanes, V vector) {
  constexpr int kSize = sizeof(V) / kWidth;
  char* to = static_cast<char*>(data) + index * kSize;
  __builtin_expect(lanes == kWidth, 1) ? write(to, vector) : store_first(to, vector, lanes * kSize);
}

template <DType kType>
JQ_ALWAYS_INLINE I32 load_codes(const void* data, int64_t index, int lanes) {
  return widen(load_lanes<std::conditional_t<kType == DType::kS8, I8, U8>>(data, index, lanes));
}

// What is added to the input's codes, to make them the terms that `dot` takes.
constexpr int code_shift(DType type) { return kCodeShift - (type == DType::kU8 ? 128 : 0); }

template <int kCount>
JQ_ALWAYS_INLINE Vector<Code, kCount> codes_as_terms(const char* codes, int shift) {
  using Chunk = Vector<int8_t, kCount>;
  return __builtin_convertvector(read<Chunk>(codes) ^ (Chunk{} + static_cast<int8_t>(shift)),
                                 Vector<Code, kCount>);
}

// Floats' values, or codes as they stand.
template <DType kType>
JQ_ALWAYS_INLINE F32 load_values(const void* data, int64_t index, int lanes) {
  if constexpr (kType == DType::kF32) {
    return load_lanes<F32>(data, index, lanes);
  } else if constexpr (kType == DType::kBF16) {
    return F32(U32(widen(load_lanes<U16>(data, index, lanes))) << 16);
  } else if constexpr (kType == DType::kF16) {
    return from_float16(load_lanes<U16>(data, index, lanes));
  } else {
    return to_float(load_codes<kType>(data, index, lanes));
  }
}

template <DType kType>
JQ_ALWAYS_INLINE void store_floats(void* data, int64_t index, int lanes, F32 values) {
  if constexpr (kType == DType::kF32) {
    store_lanes(data, index, lanes, values);
  } else if constexpr (kType == DType::kF16) {
    store_lanes(data, index, lanes, to_float16(values));
  } else {
    const U32 bits = U32(values);
    const I32 rounded = I32((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    store_lanes(data, index, lanes, narrow_to_halves(values == values ? rounded : splat(0x7fc0)));
  }
}

// A scale or zero point whose `stride` from lane to lane is 0 or 1.
template <typename T>
JQ_ALWAYS_INLINE Vector<T> load_parameter(const T* data, int64_t index, int64_t stride, int lanes,
                                          T absent) {
  if (!data) return splat(absent);
  return stride ? load_lanes<Vector<T>>(data, index, lanes) : splat(data[index]);
}

struct Quantizer {
  F32 scale, lo, hi;  // the bounds are codes less the zero point
  I32 zero;

  static JQ_ALWAYS_INLINE Quantizer of(F32 scale, I32 zero, int code_lo, int code_hi) {
    const F32 offset = to_float(zero);
    return {scale, static_cast<float>(code_lo) - offset, static_cast<float>(code_hi) - offset,
            zero};
  }

  JQ_ALWAYS_INLINE U8 codes(F32 values) const {
    const F32 scaled = values / scale;
    const F32 bounded = at_most(at_least(scaled == scaled ? scaled : F32{}, lo), hi);
    return narrow_to_bytes(I32(U32(nearest(bounded)) + U32(zero)));
  }
};

// Floats have no use for the quantizer.
template <DType kType>
JQ_ALWAYS_INLINE void store_values(void* data, int64_t index, int lanes, F32 values,
                                   const Quantizer& quantizer) {
  if constexpr (is_float(kType)) {
    store_floats<kType>(data, index, lanes, values);
  } else {
    store_lanes(data, index, lanes, quantizer.codes(values));
  }
}

// The quicker way for values that are already divided by their scale, are not NaN and fit 32 bits.
// Rounding keeps order, so a clamp can wait until they are bytes.
struct Packer {
  Bytes lo, hi, flip;
  int16_t zero;  // like the bounds, as if the codes were int8

  static JQ_ALWAYS_INLINE Packer of(const F32* scales, int zero, DType type, int code_lo,
                                    int code_hi, const Activation& clamp) {
    const int shift = type == DType::kS8 ? 0 : -128;
    const F32 least = splat(1.f * code_lo - zero), most = splat(1.f * code_hi - zero);
    F32 lo[kPacked], hi[kPacked];
    for (int i = 0; i < kPacked; ++i) {
      lo[i] = at_most(at_least(clamp.lo / scales[i], least), most);
      hi[i] = at_most(at_least(clamp.hi / scales[i], least), most);
    }
    const int16_t shifted = zero + shift;
    return {round_to_bytes(lo, shifted), round_to_bytes(hi, shifted),
            Bytes{} + static_cast<int8_t>(shift), shifted};
  }

  JQ_ALWAYS_INLINE Bytes codes(const F32* scaled) const {
    Bytes codes = round_to_bytes(scaled, zero);
    codes = codes < lo ? lo : codes;
    return (codes > hi ? hi : codes) ^ flip;
  }
};

}  // namespace
}  // namespace jq::cpu
