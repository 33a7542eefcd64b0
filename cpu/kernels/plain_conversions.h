// Conversions for instruction sets that have no better way than the compiler's.
#pragma once

#include "cpu/kernels/types.h"

namespace jq::cpu {
namespace {

JQ_ALWAYS_INLINE U16 narrow_to_halves(I32 v) { return __builtin_convertvector(v, U16); }
JQ_ALWAYS_INLINE U8 narrow_to_bytes(I32 v) {
  return __builtin_convertvector(narrow_to_halves(v), U8);
}

JQ_ALWAYS_INLINE F32 nibble_to_float(I32 lanes, int first) {
  return to_float(signed_field(lanes, first, 4));
}

// The vectors are one segment wide.
template <typename T>
JQ_ALWAYS_INLINE void write_segments(T* to, int64_t, I32 v) {
  write(to, v);
}

}  // namespace
}  // namespace jq::cpu
