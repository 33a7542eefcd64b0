// A consumer warpgroup's sum over one tile.
//
// A lone warp pays some 15 cycles for a branch, taken or not, so every choice is made outside the
// loop over chunks.
#pragma once

#include "cuda/core/fragments.cuh"
#include "cuda/core/mma.cuh"
#include "cuda/core/tables.cuh"

namespace jq {

template <typename Kernel>
class Mainloop {
  static constexpr DType kType = Kernel::kType;
  static constexpr int kBits = Kernel::kBits, kSums = Kernel::kPixels / 2;
  static constexpr Sum kSum = Kernel::kSum;
  // With two sets of fragments, one chunk is dequantized while the last one is multiplied.
  static constexpr bool kOverlap = ptx::kHopper && kSum == Sum::kPlain && Kernel::kOverlap;

 public:
  // `slab` is the warp's among the tile's. The result is int32 if `Kernel::kIntegerSums` or the
  // output is, and otherwise float32.
  JQ_DEVICE Mainloop(const Block& block, const Tables& tables, const Tile& tile, const Walk& walk,
                     int slab, Ring& x_ring, Ring& w_ring, uint32_t (&result)[kSums])
      : block_(block),
        plan_(block.plan),
        tables_(tables),
        x_ring_(x_ring),
        w_ring_(w_ring),
        result_(result),
        walk_(walk) {
    const Problem& p = plan_.problem;
    const uint32_t lane = ptx::opaque(block.lane), pair = slab * kSlab + lane / 4 * 2;
    codes_offset_ = slab * plan_.shared.slab_bytes + fragment_offset<kType, kBits>(lane);
    scales_offset_ = plan_.width / kSlab * plan_.shared.slab_bytes + pair * 4;
    if (is_code(kType) ? !p.x_encoding.zeros.data : !p.w_unit) return;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int channel = least(tile.channel + pair + odd, p.out_channels - 1);
      if constexpr (is_code(kType)) {
        x_zero_[odd] = p.x_encoding.zero(0, plan_.group_out.divide(channel));
      } else {
        per_unit_[odd] = p.w_unit[channel];
      }
    }
  }

  // Arrives at the named barrier `handover`, unless that is 0, once the last product is under way.
  JQ_DEVICE Corrections run(int handover) {
    handover_ = handover;
    if (!plan_.streamed()) w_ring_.rewind();
#pragma unroll
    for (float& unit : per_unit_) unit = __uint_as_float(0x7f000000 - __float_as_uint(unit));
    if (walk_.chunks > 0) {
      choose_steps<Kernel::kSteps>();
    } else {
      clear();
      hand_over();
    }
    if constexpr (kSum == Sum::kAffine) {
      if (plan_.problem.scale_groups == 1) flush_affine<int64_t>();
    }
    return Kernel::kIntegerSums && has_x_zero() ? corrections() : Corrections{};
  }

 private:
  JQ_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kSums; ++i) result_[i] = products_[i] = x_sums_[i] = 0;
  }

  JQ_DEVICE void hand_over() const {
    if (Kernel::kConsumers == 2 && handover_) ptx::named_arrive(handover_, 2 * kWarpgroup);
  }

  JQ_DEVICE bool has_x_zero() const { return plan_.problem.x_encoding.zeros.data; }

  template <int kSteps>
  JQ_DEVICE void choose_steps() {
    if constexpr (kSteps > 1) {
      if (plan_.schedule.steps < kSteps) return choose_steps<kSteps / 2>();
    }
    const Problem& p = plan_.problem;
    if constexpr (is_code(kType)) {
      // Under codes, kAffine stands for keeping the sums of the weights.
      if (kSum == Sum::kAffine || has_x_zero()) return loop<kSteps, Form::kAffine>();
      return loop<kSteps, Form::kCodes>();
    } else {
      if (plan_.shared.scale_rows == 0) return loop<kSteps, Form::kCodes>();
      if (plan_.shared.scale_rows == 1 && !p.w_zero && !p.w_offset)
        return loop<kSteps, Form::kScaled>();
      return loop<kSteps, Form::kAffine>();
    }
  }

  template <int kSteps, Form kForm>
  JQ_DEVICE void loop() {
    Fragments<kType, kBits, kSteps> first, second = {};
    clear();
    tap_ = plan_.taps[walk_.tap];
    must_fence_ = is_gathered();
#pragma unroll 1
    do {
      chunk<kForm>(first);
      if constexpr (kOverlap) {
        if (walk_.chunks == 0) break;
        chunk<kForm>(second);
      }
    } while (walk_.chunks > 0);
    hand_over();
    if constexpr (kOverlap) {
      ptx::wgmma_wait<0>();
      ptx::pin(result_);
      ptx::barrier_arrive(finished_stage_, finished_stage_);
      // Never stored. Without a use, ptxas finds `second` undefined at the first wait, keeps its
      // registers from the start of the kernel, and runs out of them.
#pragma unroll
      for (const auto& a : second.a)
        ptx::store_if(plan_.tiles < 0, nullptr, {a[0], a[1], a[2], a[3]});
    }
  }

  JQ_DEVICE bool is_gathered() const {
    return ptx::kHopper && plan_.schedule.loader != Loader::kTma;
  }

  template <Form kForm, int kSteps>
  JQ_DEVICE void chunk(Fragments<kType, kBits, kSteps>& weights) {
    constexpr int kRowBytes = least(kSteps * kStep * size_of(kType), 128);
    const uint32_t w_stage = block_.w_stage(w_ring_);
    const uint32_t rows = block_.x_stage(x_ring_) + tap_.row * kRowBytes;
    w_ring_.wait_until_full_with(x_ring_);
    if constexpr (ptx::kHopper) {
      if (must_fence_) ptx::fence_async_proxy();
    }
    if constexpr (is_code(kType)) {
      weights.load_codes(w_stage + codes_offset_, block_.lane);
      if (kSum == Sum::kGrouped) load_group<Form::kScaled>(group_, plan_, w_stage + scales_offset_);
      if (kSum == Sum::kAffine && plan_.shared.scale_rows) {
        load_group<Form::kAffine>(group_, plan_, w_stage + scales_offset_);
      }
#pragma unroll
      for (int i = 0; i < (kForm == Form::kAffine ? kSteps * 4 : 0); ++i) {
        w_sums_[i % 4] =
            __dp4a(static_cast<int>(weights.a[i / 4][i % 4]), 0x01010101, w_sums_[i % 4]);
      }
    } else {
      weights.template load_floats<kForm>(plan_, w_stage + codes_offset_, w_stage + scales_offset_,
                                          per_unit_);
    }
    issue<kRowBytes>(weights.a, rows);
    ptx::barrier_arrive(w_ring_.empty(), plan_.streamed());
    w_ring_.advance();
    terms_ += walk_.elements(plan_);

    const uint32_t finishing = tap_.ends_pass ? x_ring_.empty() : 0;
    must_fence_ = tap_.ends_pass && is_gathered();
    x_ring_.advance(tap_.ends_pass);
    walk_.next_chunk();
    tap_ = plan_.taps[walk_.tap];
    if constexpr (ptx::kHopper) ptx::wgmma_wait<kOverlap ? 1 : 0>();
    const uint32_t finished = kOverlap ? finished_stage_ : finishing;
    ptx::barrier_arrive(finished, finished);
    finished_stage_ = finishing;
    if constexpr (kSum != Sum::kPlain) ptx::pin(products_);
    if constexpr (kSum == Sum::kGrouped) flush_grouped<kForm == Form::kAffine>();
    if constexpr (kSum == Sum::kAffine) {
      ptx::pin(x_sums_);
      if (plan_.problem.scale_groups > 1) flush_affine<int32_t>();
    }
  }

  template <int kRowBytes, int kCount>
  JQ_DEVICE void issue(uint32_t (&fragments)[kCount][4], uint32_t rows) {
    uint32_t (&sums)[kSums] = kSum == Sum::kPlain ? result_ : products_;
    uint32_t ones[4] = {0x01010101, 0x01010101, 0x01010101, 0x01010101};
    if constexpr (ptx::kHopper) {
#pragma unroll
      for (auto& fragment : fragments) ptx::pin(fragment);
      if constexpr (kSum == Sum::kAffine) ptx::pin(ones);
      ptx::wgmma_fence();
    }
    const bool continues = kSum == Sum::kPlain || (kSum == Sum::kAffine && terms_ > 0);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      multiply<Kernel, kRowBytes>(block_, sums, fragments[i], rows, i, continues || i > 0);
      if constexpr (kSum == Sum::kAffine) {
        multiply<Kernel, kRowBytes>(block_, x_sums_, ones, rows, i, continues || i > 0);
      }
    }
    if constexpr (ptx::kHopper) ptx::wgmma_commit();
  }

  // The sum of a channel's weights since the last call.
  JQ_DEVICE uint32_t take_channel_sum(int odd) {
    const int own = w_sums_[odd] + w_sums_[odd + 2];
    w_sums_[odd] = w_sums_[odd + 2] = 0;
    const int pair = own + __shfl_xor_sync(kAllLanes, own, 1);
    return pair + __shfl_xor_sync(kAllLanes, pair, 2);
  }

  JQ_DEVICE Corrections corrections() {
    return {{x_zero_[0] * take_channel_sum(0), x_zero_[1] * take_channel_sum(1)}};
  }

  // Scales the integer sums since the last flush and adds them to the result.
  template <bool kHasZero>
  JQ_DEVICE void flush_grouped() {
    constexpr float kUnit = kBits == 4 ? 1.f / 16 : 1;
    const Corrections correction = kHasZero ? corrections() : Corrections{};
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float sum = static_cast<int>(products_[i] - correction.of[i / 2 % 2]);
      result_[i] =
          __float_as_uint(fmaf(sum, group_[i / 2 % 2].scale * kUnit, __uint_as_float(result_[i])));
    }
  }

  template <typename Wide>
  JQ_DEVICE void flush_affine() {
    const uint32_t w_sum[2] = {take_channel_sum(0), take_channel_sum(1)};
    const bool by_sample = plan_.problem.x_encoding.zeros.sample_stride;
    const bool raw = sizeof(Wide) == 8 && plan_.problem.epilogue.out_type == DType::kS32;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int odd = i / 2 % 2, column = i / 4 * 8 + block_.lane % 4 * 2 + i % 2;
      const int x_zero = by_sample ? tables_.x_zero(column) : x_zero_[odd];
      const int x_sum = x_sums_[i] - x_zero * terms_;
      const int product = static_cast<int>(products_[i] - x_zero * w_sum[odd]) >> (8 - kBits);
      const Wide sum = product - Wide{group_[odd].zero} * x_sum;
      const float total = fmaf(x_sum, group_[odd].offset,
                               fmaf(sum, group_[odd].scale, __uint_as_float(result_[i])));
      result_[i] = raw ? static_cast<uint32_t>(sum) : __float_as_uint(total);
    }
    terms_ = 0;
  }

  const Block& block_;
  const Plan& plan_;
  const Tables& tables_;
  Ring &x_ring_, &w_ring_;
  uint32_t (&result_)[kSums];
  Walk walk_;
  Tap tap_;
  bool must_fence_;
  int handover_;
  uint32_t codes_offset_, scales_offset_;
  uint32_t finished_stage_ = 0;  // the barrier of a stage of x that only pending products read
  float per_unit_[2] = {1, 1};   // holds the units, which are powers of two, until `run`
  GroupScale group_[2];
  int x_zero_[2] = {}, w_sums_[4] = {}, terms_ = 0;
  uint32_t products_[kSums], x_sums_[kSums];
};

}  // namespace jq
