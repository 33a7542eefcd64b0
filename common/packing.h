// Single elements of the packed weights. `jaxquant/packing.py` describes the layout.
#pragma once

#include "common/types.h"

namespace jq {

constexpr int kSlab = 16;  // output channels
constexpr int kStep = 32;  // elements along the sum

JQ_INLINE constexpr int step_bytes(int bits) { return kSlab * kStep * bits / 8; }

JQ_INLINE constexpr bool is_compact(int in_channels) { return in_channels <= kStep / 2; }

// Where element `k` of a channel lies in its slab, in bits. `k` counts padding too.
JQ_INLINE constexpr int64_t bit_in_slab(int bits, int channel, int64_t k) {
  const int pair = channel % kSlab / 2, parity = channel % 2, i = static_cast<int>(k % kStep);
  const int element = bits == 8 ? (i / 16 * 2 + parity) * 128 + i % 16 / 2 * 16 + pair * 2 + i % 2
                                : parity * 256 + i % 8 * 32 + pair * 4 + i / 8;
  return (k / kStep * kSlab * kStep + element) * bits;
}

struct PackedWeights {
  const uint8_t* data;
  int64_t slab_bytes;
  int32_t bits;
  int32_t tap_pitch;  // elements from one tap to the next

  JQ_INLINE int code(int channel, int64_t k) const {
    const int64_t bit = bit_in_slab(bits, channel, k);
    const int byte = data[channel / kSlab * slab_bytes + bit / 8];
    return static_cast<int8_t>(byte << (8 - bits - bit % 8)) >> (8 - bits);
  }
};

}  // namespace jq
