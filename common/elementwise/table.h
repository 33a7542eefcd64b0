// Any function of two codes with per-tensor encodings, as a table of its 65,536 results.
#pragma once

#include "common/elementwise/map.h"

namespace jq {

constexpr int kTableSize = 256 * 256;

inline bool can_tabulate(const Map& map) {
  if (map.rank != 1 || !map.data[kB] || !is_code(map.a_type) || !is_code(map.b_type) ||
      is_float(map.out_type)) {
    return false;
  }
  for (const Slot tensor : {kA, kB, kResult}) {
    const int64_t* stride = map.stride[0].of + tensor;
    if (stride[0] != 1 || stride[kScale] || stride[kZero]) return false;
    if (!is_aligned(map.data[tensor], sizeof(Words<4>))) return false;
  }
  return true;
}

// The result for bytes a and b is at row a, column b ^ shuffle(a). Unshuffled, the bank in shared
// memory would depend on b alone, and real activations crowd around a few codes.
JQ_INLINE uint32_t shuffle(uint32_t a_bytes) { return a_bytes << 2 & 0x7c7c7c7cu; }

JQ_INLINE uint8_t table_entry(const Map& map, int index) {
  const uint8_t a = index >> 8, b = index ^ shuffle(a);
  const Offsets at{};
  const float result = map.compute(map.decode(kA, at, load_code(&a, map.a_type, 0)),
                                   map.decode(kB, at, load_code(&b, map.b_type, 0)));
  return map.encode(at, result);
}

JQ_INLINE Words<4> look_up(const uint8_t* table, const Words<4>& a, const Words<4>& b) {
  Words<4> results;
  JQ_UNROLLED
  for (int i = 0; i < 4; ++i) {
    const uint32_t columns = b.word[i] ^ shuffle(a.word[i]);
    const uint32_t low = select_bytes(columns, a.word[i], 0x5140);
    const uint32_t high = select_bytes(columns, a.word[i], 0x7362);
    results.word[i] = table[low & 0xffff] | table[low >> 16] << 8 | table[high & 0xffff] << 16 |
                      uint32_t{table[high >> 16]} << 24;
  }
  return results;
}

JQ_INLINE void look_up_element(const uint8_t* table, const Map& map, int64_t index) {
  const uint8_t a = static_cast<const uint8_t*>(map.data[kA])[index];
  const uint8_t b = static_cast<const uint8_t*>(map.data[kB])[index];
  static_cast<uint8_t*>(map.data[kResult])[index] = table[a << 8 | (b ^ (shuffle(a) & 255))];
}

}  // namespace jq
