// From a stage of packed weights to the tensor cores' A fragments.
//
// A fragment is four registers: the thread's even channel and its odd channel in the low half of
// the instruction's depth, then both in the high half.
#pragma once

#include "cuda/core/pipeline.cuh"

namespace jq {

// The scale, zero point and offset of the thread's two channels.
struct GroupScales {
  float2 scale = {1, 1}, offset = {0, 0};
  int2 zero = {0, 0};

  // `address` is that of the pair's scales in the stage.
  JQ_DEVICE void load(const Plan& plan, uint32_t address) {
    scale = ptx::shared<float2>(address);
    if (plan.problem.w_zero) zero = ptx::shared<int2>(address += plan.shared.scale_array_bytes);
    if (plan.problem.w_offset)
      offset = ptx::shared<float2>(address + plan.shared.scale_array_bytes);
  }
};

// Pairs of 16-bit floats. Below `kMagic`, the lowest bit of the significand counts ones.
template <DType kType>
struct Pair;

template <>
struct Pair<DType::kBF16> {
  using Type = __nv_bfloat162;
  static constexpr uint32_t kMagic = 0x43004300;
  static constexpr int kMagicValue = 128;
  static JQ_DEVICE Type both(float value) { return __float2bfloat162_rn(value); }
};

template <>
struct Pair<DType::kF16> {
  using Type = __half2;
  static constexpr uint32_t kMagic = 0x64006400;
  static constexpr int kMagicValue = 1024;
  static JQ_DEVICE Type both(float value) { return __float2half2_rn(value); }
};

template <DType kType, int kBits, int kSteps>
struct Fragments {
  static constexpr int kPerStep = size_of(kType);  // an instruction is 32 bytes deep
  uint32_t a[kSteps * kPerStep][4];

  // The offset from the warp's slab at which this lane points ldmatrix.
  static JQ_DEVICE uint32_t lane_offset(int lane) {
    const int matrix = lane / 8, row = lane % 8;
    if (kType == DType::kF32) return 0;
    if (is_code(kType) && kBits == 4) {
      return matrix / 2 * 128 + (row / 2 % 2 * 4 + matrix % 2 * 2 + row % 2) * 16;
    }
    const bool interleave = !is_code(kType) && kBits == 8;
    return matrix * 128 + (interleave ? row / 2 + row % 2 * 4 : row) * 16;
  }

  // Codes as int8. Those of four bits come out times 16.
  JQ_DEVICE void load_codes(uint32_t rows, int lane) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t r[4];
      ptx::load_matrices_transposed(r, rows + step * step_bytes(kBits));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kBits == 8) {
          a[step][i] = r[i];
        } else {
          const uint32_t bytes =
              __byte_perm(r[i % 2 * 2], r[i % 2 * 2 + 1], i / 2 ? 0x7531 : 0x6420);
          a[step][i] = bytes * (lane & 2 ? 1 : 16) & 0xf0f0f0f0;
        }
      }
    }
  }

  // Dequantized weights, in units of 1 / `per_unit`; without scales in the stage, the codes.
  JQ_DEVICE void load_floats(const Plan& plan, uint32_t rows, uint32_t scales, float2 per_unit,
                             int lane) {
    uint32_t raw[ceil_div(kSteps * kBits, 8)][4];
    if constexpr (kType != DType::kF32) {
#pragma unroll
      for (int i = 0; i < kSteps * kBits / 8; ++i) {
        ptx::load_matrices_transposed(raw[i], rows + i * 512);
      }
    }
    GroupScales group;
    const auto load_group = [&](int step) {
      group.load(plan, scales + (step >> plan.scale_step_shift) * plan.width * 4);
    };
    const auto convert = [&](int step, auto form) {
      if constexpr (kType == DType::kF32) {
        to_tf32(step, rows, group, per_unit, lane);
      } else {
        to_16_bits<decltype(form)::value>(step, &raw[0][0] + step * kBits / 2, group, per_unit);
      }
    };
    const auto convert_all = [&](auto form) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) convert(step, form);
    };
    if (plan.shared.scale_rows == 0) {
      convert_all(Constant<Form::kCodes>{});
    } else if (plan.shared.scale_rows == 1 && !plan.problem.w_zero && !plan.problem.w_offset) {
      group.scale = ptx::shared<float2>(scales);
      convert_all(Constant<Form::kScaled>{});
    } else {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        load_group(step);
        convert(step, Constant<Form::kAffine>{});
      }
    }
  }

 private:
  enum class Form { kCodes, kScaled, kAffine };
  template <Form kForm>
  using Constant = std::integral_constant<Form, kForm>;

  template <Form kForm>
  JQ_DEVICE void to_16_bits(int step, const uint32_t* raw, const GroupScales& group,
                            float2 per_unit) {
    using P = Pair<kType>;
    using T = typename P::Type;
    // bfloat16 has no room for eight bits, so there the sign bit is subtracted separately.
    constexpr bool kSignApart = kBits == 8 && kType == DType::kBF16;
    constexpr int kBias = kSignApart ? 0 : P::kMagicValue + (1 << (kBits - 1));
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float unit = odd ? per_unit.y : per_unit.x;
      const T scale = P::both((odd ? group.scale.y : group.scale.x) * unit);
      const T offset = P::both((odd ? group.offset.y : group.offset.x) * unit);
      const T zero = P::both(kBias + (kForm != Form::kAffine ? 0
                                      : odd                  ? group.zero.y
                                                             : group.zero.x));
#pragma unroll
      for (int eighth = 0; eighth < 4; ++eighth) {
        T w;
        if constexpr (kBits == 4) {
          w = bit_cast<T>(
              ptx::mask_and_flip(raw[odd] >> 4 * eighth, 0x000f000f, P::kMagic | 0x00080008));
        } else {
          const uint32_t word = raw[eighth / 2 * 2 + odd], pick = eighth % 2 ? 0x4342 : 0x4140;
          if constexpr (kSignApart) {
            w = __hsub2(bit_cast<T>(__byte_perm(word & 0x7f7f7f7f, 0x43, pick)),
                        bit_cast<T>(__byte_perm(word & 0x80808080, 0x43, pick)));
          } else {
            w = bit_cast<T>(__byte_perm(word ^ 0x80808080, 0x64, pick));
          }
        }
        if (!kSignApart || kForm == Form::kAffine) w = __hsub2(w, zero);
        if (kForm == Form::kScaled) w = __hmul2(w, scale);
        if (kForm == Form::kAffine) w = __hfma2(w, scale, offset);
        a[step * 2 + eighth / 2][eighth % 2 * 2 + odd] = bit_cast<uint32_t>(w);
      }
    }
  }

  JQ_DEVICE void to_tf32(int step, uint32_t slab, const GroupScales& group, float2 per_unit,
                         int lane) {
    const uint32_t own = slab + bit_in_slab(kBits, lane / 4 * 2, lane % 4) / 8;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float unit = odd ? per_unit.y : per_unit.x;
      const float scale = (odd ? group.scale.y : group.scale.x) * unit;
      const float offset = (odd ? group.offset.y : group.offset.x) * unit;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int bit = bit_in_slab(kBits, odd, step * kStep + 4 * i);
        const uint32_t unit_bits =
            kBits == 8 ? ptx::load_byte(own + bit / 8) : ptx::shared<uint16_t>(own + bit / 16 * 2);
        const int code = static_cast<int>(unit_bits << (32 - kBits - bit % 16)) >> (32 - kBits);
        const float centered = code - (odd ? group.zero.y : group.zero.x);
        a[step * 4 + i / 2][i % 2 * 2 + odd] = ptx::round_to_tf32(centered * scale + offset);
      }
    }
  }
};

}  // namespace jq
