// Parts of vectors, for instruction sets that cannot mask bytes.
#pragma once

#include "cpu/kernels/types.h"

namespace jq::cpu {
namespace {

// Copies fewer than 2 * kStep bytes without calling memcpy, which would spill every vector.
template <int kStep>
JQ_ALWAYS_INLINE void copy_few(char* to, const char* from, int bytes) {
  if (bytes >= kStep) {
    memcpy(to, from, kStep);
    memcpy(to + bytes - kStep, from + bytes - kStep, kStep);
  } else if constexpr (kStep > 1) {
    copy_few<kStep / 2>(to, from, bytes);
  }
}

template <typename V>
JQ_ALWAYS_INLINE V load_first(const void* from, int bytes) {
  char buffer[sizeof(V)] = {};
  copy_few<sizeof(V) / 2>(buffer, static_cast<const char*>(from), bytes);
  return read<V>(buffer);
}

template <typename V>
JQ_ALWAYS_INLINE void store_first(void* to, V vector, int bytes) {
  char buffer[sizeof(V)];
  write(buffer, vector);
  copy_few<sizeof(V) / 2>(static_cast<char*>(to), buffer, bytes);
}

}  // namespace
}  // namespace jq::cpu
