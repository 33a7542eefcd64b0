// A pointwise function of one or two broadcast operands, and its definition for one element.
#pragma once

#include "common/elementwise/functions.h"
#include "common/elementwise/vectors.h"
#include "common/epilogue.h"

namespace jq {

constexpr int kMaxRank = 8;

// Each tensor is followed by its scale and its zero point.
enum Slot : int { kA = 0, kB = 3, kResult = 6, kSlots = 9 };
constexpr int kScale = 1, kZero = 2;

// An element's offset in each slot.
struct Offsets {
  int64_t of[kSlots];
};

struct Map {
  void* data[kSlots];  // null for an absent operand, a scale of 1 or a zero point of 0
  DType a_type, b_type, out_type;
  Function function;
  Activation activation;
  int32_t code_lo, code_hi;
  int32_t rank;
  int64_t count;
  int64_t size[kMaxRank + 1];  // a walk may append an axis
  Offsets stride[kMaxRank + 1];

  JQ_INLINE DType type(Slot tensor) const {
    return tensor == kA ? a_type : tensor == kB ? b_type : out_type;
  }

  // Of the element with the row-major `index` among the first `axes` axes.
  JQ_INLINE Offsets locate(int64_t index, int axes) const {
    Offsets offsets{};
    JQ_ROLLED
    for (int axis = axes - 1; axis >= 0; --axis) {
      const int64_t rest = axis ? index / size[axis] : 0;
      offsets = moved(offsets, axis, index - rest * size[axis]);
      index = rest;
    }
    return offsets;
  }

  JQ_INLINE Offsets moved(Offsets offsets, int axis, int64_t distance) const {
    JQ_UNROLLED
    for (int slot = 0; slot < kSlots; ++slot) offsets.of[slot] += distance * stride[axis].of[slot];
    return offsets;
  }

  JQ_INLINE float scale(Slot tensor, const Offsets& at) const {
    const auto* scales = static_cast<const float*>(data[tensor + kScale]);
    return scales ? scales[at.of[tensor + kScale]] : 1;
  }

  JQ_INLINE int zero(Slot tensor, const Offsets& at) const {
    const auto* zeros = static_cast<const int32_t*>(data[tensor + kZero]);
    return zeros ? zeros[at.of[tensor + kZero]] : 0;
  }

  JQ_INLINE float decode(Slot tensor, const Offsets& at, float stored) const {
    return rounded_product(stored - zero(tensor, at), scale(tensor, at));
  }

  JQ_INLINE float value(Slot tensor, const Offsets& at) const {
    return data[tensor] ? decode(tensor, at, load(data[tensor], type(tensor), at.of[tensor])) : 0;
  }

  // The output's bits. A bool is a code with scale 1.
  JQ_INLINE uint32_t encode(const Offsets& at, float value) const {
    if (is_float(out_type)) return float_bits(value, out_type);
    return requantize(value, scale(kResult, at), zero(kResult, at), code_lo, code_hi);
  }

  template <Function kFunction = Function::kAny>
  JQ_INLINE float compute(float a, float b) const {
    return activate(apply(kFunction == Function::kAny ? function : kFunction, a, b), activation);
  }
};

template <Function kFunction = Function::kAny>
JQ_INLINE void map_element(const Map& map, int64_t index) {
  const Offsets at = map.locate(index, map.rank);
  const float result = map.compute<kFunction>(map.value(kA, at), map.value(kB, at));
  store_bits(map.data[kResult], map.out_type, at.of[kResult], map.encode(at, result));
}

}  // namespace jq
