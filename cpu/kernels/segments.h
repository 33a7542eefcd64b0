// Shuffles within the 16-byte segments of a vector, which are cheap on every instruction set.
#pragma once

#include "cpu/kernels/types.h"

namespace jq::cpu {
namespace {

constexpr int kSegmentBytes = 16, kSegments = sizeof(I32) / kSegmentBytes;

#ifdef __clang__
#define JQ_SHUFFLE(V, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define JQ_SHUFFLE(V, a, b, ...) __builtin_shuffle(a, b, V{__VA_ARGS__})
#endif

template <typename T, int kHalf, int... kLane>
JQ_ALWAYS_INLINE I32 zip(I32 a, I32 b, std::integer_sequence<int, kLane...>) {
  constexpr int kCount = sizeof...(kLane), kEach = kSegmentBytes / sizeof(T);
  using V = Vector<T, kCount>;
  return I32(JQ_SHUFFLE(
      V, V(a), V(b),
      T(kLane % 2 * kCount + kLane / kEach * kEach + kHalf * kEach / 2 + kLane % kEach / 2)...));
}

// Takes elements of type T from the vectors in turn, segment by segment. If there are as many
// vectors as a segment has elements, that transposes each square.
template <typename T, int kCount>
JQ_ALWAYS_INLINE void zip_all(I32 (&vectors)[kCount]) {
  constexpr auto kLanes = std::make_integer_sequence<int, sizeof(I32) / sizeof(T)>{};
  JQ_UNROLL_ALL
  for (int round = 1; round < kCount; round *= 2) {
    I32 zipped[kCount];
    JQ_UNROLL_ALL
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = zip<T, 0>(vectors[i], vectors[kCount / 2 + i], kLanes);
      zipped[2 * i + 1] = zip<T, 1>(vectors[i], vectors[kCount / 2 + i], kLanes);
    }
    JQ_UNROLL_ALL
    for (int i = 0; i < kCount; ++i) vectors[i] = zipped[i];
  }
}

}  // namespace
}  // namespace jq::cpu
