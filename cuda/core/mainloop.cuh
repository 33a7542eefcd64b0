// A consumer warpgroup's sum over one tile.
#pragma once

#include "cuda/core/fragments.cuh"
#include "cuda/core/mma.cuh"
#include "cuda/core/tables.cuh"

namespace jq {

template <typename Kernel>
class Mainloop {
  static constexpr DType kType = Kernel::kType;
  static constexpr int kSums = Kernel::kPixels / 2, kSteps = Kernel::kSteps;
  static constexpr Sum kSum = Kernel::kSum;
  static constexpr int kCodeShift = Kernel::kBits == 4 ? 4 : 0;
  // With two sets of fragments, one chunk is dequantized while the last one is multiplied.
  static constexpr bool kOverlap = ptx::kHopper && kSum == Sum::kPlain && Kernel::kOverlap;
  using Weights = Fragments<kType, Kernel::kBits, kSteps>;

 public:
  // `slab` is the warp's among the tile's. The result is int32 if `Kernel::kIntegerSums` or the
  // output is, and otherwise float32.
  JQ_DEVICE Mainloop(const Block& block, const Tables& tables, const Tile& tile, int slab,
                     Ring& x_ring, Ring& w_ring, uint32_t (&result)[kSums])
      : block_(block),
        plan_(block.plan),
        tables_(tables),
        x_ring_(x_ring),
        w_ring_(w_ring),
        result_(result),
        walk_(block.plan, tile, block.rank()) {
    const Problem& p = plan_.problem;
    const int pair = slab * kSlab + block.lane / 4 * 2;
    rows_offset_ = slab * plan_.shared.slab_bytes + Weights::lane_offset(block.lane);
    scales_offset_ = plan_.width / kSlab * plan_.shared.slab_bytes + pair * 4;
    const int even = least(tile.channel + pair, p.out_channels - 1);
    const int odd = least(even + 1, p.out_channels - 1);
    if constexpr (is_code(kType)) {
      x_zero_[0] = p.x_encoding.zero(0, plan_.group_out.divide(even));
      x_zero_[1] = p.x_encoding.zero(0, plan_.group_out.divide(odd));
    } else if (p.w_unit) {
      per_unit_ = {p.w_unit[even], p.w_unit[odd]};
    }
  }

  // Calls `issued` once the last product is under way.
  template <typename Callback>
  JQ_DEVICE void run(Callback issued) {
    if (!plan_.streamed()) w_ring_.rewind();
    if constexpr (!is_code(kType)) per_unit_ = {invert(per_unit_.x), invert(per_unit_.y)};
#pragma unroll
    for (int i = 0; i < kSums; ++i) result_[i] = 0;
    if constexpr (kSum != Sum::kPlain) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) products_[i] = x_sums_[i] = 0;
    }
    begin_stage();
    Weights first, second;
    while (walk_.left > 0) {
      chunk(first);
      if constexpr (kOverlap) {
        if (walk_.left == 0) break;
        chunk(second);
      }
    }
    issued();
    if constexpr (kOverlap) {
      ptx::wgmma_wait<0>();
      ptx::pin(result_);
      if (finished_stage_) block_.arrive(finished_stage_);
    }
    if constexpr (kSum == Sum::kAffine) {
      if (plan_.problem.scale_groups == 1) flush<int64_t>();
    } else if constexpr (Kernel::kIntegerSums) {
      // Wrapping on the way is harmless, because the corrected sum fits.
      const int2 correction = corrections();
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        result_[i] =
            static_cast<int>(result_[i] - (i & 2 ? correction.y : correction.x)) >> kCodeShift;
      }
    }
  }

 private:
  static JQ_DEVICE float invert(float power_of_two) {
    return __uint_as_float(0x7f000000 - __float_as_uint(power_of_two));
  }

  JQ_DEVICE void begin_stage() {
    tap_ = plan_.pass(walk_.pass).first;
    tap_end_ = plan_.pass(walk_.pass + 1).first;
    steps_ = walk_.steps(plan_);
    stage_is_new_ = true;
  }

  // One tap of one stage.
  JQ_DEVICE void chunk(Weights& weights) {
    const uint32_t w_stage = block_.w_stage(w_ring_);
    const uint32_t rows = block_.x_stage(x_ring_) + plan_.taps[tap_].row * plan_.shared.row_bytes;
    w_ring_.wait_until_full();
    // All steps are converted, which keeps this free of branches; those past `steps_` go unused.
    if constexpr (is_code(kType)) {
      weights.load_codes(w_stage + rows_offset_, block_.lane);
      if (kSum != Sum::kPlain && plan_.shared.scale_rows) {
        group_.load(plan_, w_stage + scales_offset_);
      }
    } else {
      weights.load_floats(plan_, w_stage + rows_offset_, w_stage + scales_offset_, per_unit_,
                          block_.lane);
    }
    if (stage_is_new_) {
      x_ring_.wait_until_full();
      if (ptx::kHopper && plan_.schedule.loader != Loader::kTma) ptx::fence_async_proxy();
      stage_is_new_ = false;
    }
    issue<kSteps>(weights, rows);
    if (plan_.streamed()) block_.arrive(w_ring_.empty());
    w_ring_.advance();
    terms_ += walk_.elements(plan_);

    uint32_t finishing = 0;
    if (++tap_ == tap_end_) {
      finishing = x_ring_.empty();
      x_ring_.advance();
      walk_.next();
      begin_stage();
    }
    if constexpr (ptx::kHopper) ptx::wgmma_wait<kOverlap ? 1 : 0>();
    const uint32_t finished = kOverlap ? finished_stage_ : finishing;
    if (finished) block_.arrive(finished);
    finished_stage_ = finishing;
    if constexpr (kSum != Sum::kPlain) {
      ptx::pin(products_);
      if constexpr (kSum == Sum::kAffine) ptx::pin(x_sums_);
      if (kSum == Sum::kGrouped || plan_.problem.scale_groups > 1) flush<int32_t>();
    }
  }

  template <int kCount>
  JQ_DEVICE void issue(Weights& weights, uint32_t rows) {
    uint32_t (&sums)[kSums] = kSum == Sum::kPlain ? result_ : products_;
    uint32_t ones[4] = {0x01010101, 0x01010101, 0x01010101, 0x01010101};
    if constexpr (ptx::kHopper) {
#pragma unroll
      for (int i = 0; i < kCount * Weights::kPerStep; ++i) ptx::pin(weights.a[i]);
      if constexpr (kSum == Sum::kAffine) ptx::pin(ones);
    }
    const bool continues = kSum == Sum::kPlain || (kSum == Sum::kAffine && terms_ > 0);
    // Each count has a whole group of its own: a branch inside a group would serialize it.
    if constexpr (kCount > 1) {
      if (steps_ < kCount) return issue<kCount - 1>(weights, rows);
    }
    if constexpr (is_code(kType)) {
      if (kSum == Sum::kAffine || plan_.problem.x_encoding.zeros.data) {
#pragma unroll
        for (int i = 0; i < kCount * 4; ++i) {
          w_sums_[i % 4] =
              __dp4a(static_cast<int>(weights.a[i / 4][i % 4]), 0x01010101, w_sums_[i % 4]);
        }
      }
    }
    if constexpr (ptx::kHopper) ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kCount * Weights::kPerStep; ++i) {
      multiply<Kernel>(block_, sums, weights.a[i], rows, i, continues || i > 0);
      if constexpr (kSum == Sum::kAffine) {
        multiply<Kernel>(block_, x_sums_, ones, rows, i, continues || i > 0);
      }
    }
    if constexpr (ptx::kHopper) ptx::wgmma_commit();
  }

  JQ_DEVICE int channel_sum(int odd) const {
    const int own = w_sums_[odd] + w_sums_[odd + 2];
    const int pair = own + __shfl_xor_sync(kAllLanes, own, 1);
    return pair + __shfl_xor_sync(kAllLanes, pair, 2);
  }

  // What x's zero point adds to each sum of the thread's two channels.
  JQ_DEVICE int2 corrections() const {
    if (!plan_.problem.x_encoding.zeros.data) return {0, 0};
    return {x_zero_[0] * channel_sum(0), x_zero_[1] * channel_sum(1)};
  }

  // Scales the integer sums since the last flush and adds them to the result.
  template <typename Wide>
  JQ_DEVICE void flush() {
    if constexpr (kSum == Sum::kGrouped) {
      constexpr float kUnit = 1.f / (1 << kCodeShift);
      const float2 scale = {group_.scale.x * kUnit, group_.scale.y * kUnit};
      if (plan_.problem.x_encoding.zeros.data) {
        const int2 correction = corrections();
#pragma unroll
        for (int i = 0; i < kSums; ++i) products_[i] -= i & 2 ? correction.y : correction.x;
      }
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const float sum = static_cast<int>(products_[i]);
        result_[i] =
            __float_as_uint(fmaf(sum, i & 2 ? scale.y : scale.x, __uint_as_float(result_[i])));
      }
    } else {
      const int w_sum[2] = {channel_sum(0), channel_sum(1)};
      const bool by_sample = plan_.problem.x_encoding.zeros.sample_stride;
      const bool raw = sizeof(Wide) == 8 && plan_.problem.epilogue.out_type == DType::kS32;
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const int odd = i / 2 % 2, column = i / 4 * 8 + block_.lane % 4 * 2 + i % 2;
        const int x_zero = by_sample ? tables_.x_zero(column) : x_zero_[odd];
        const int x_sum = x_sums_[i] - x_zero * terms_;
        const int product = static_cast<int>(products_[i] - x_zero * w_sum[odd]) >> kCodeShift;
        const Wide sum = product - Wide{odd ? group_.zero.y : group_.zero.x} * x_sum;
        float total = fmaf(sum, odd ? group_.scale.y : group_.scale.x, __uint_as_float(result_[i]));
        total = fmaf(x_sum, odd ? group_.offset.y : group_.offset.x, total);
        result_[i] = raw ? static_cast<uint32_t>(sum) : __float_as_uint(total);
      }
    }
    w_sums_[0] = w_sums_[1] = w_sums_[2] = w_sums_[3] = terms_ = 0;
  }

  const Block& block_;
  const Plan& plan_;
  const Tables& tables_;
  Ring &x_ring_, &w_ring_;
  uint32_t (&result_)[kSums];
  Walk walk_;
  int tap_, tap_end_, steps_;
  bool stage_is_new_;
  uint32_t rows_offset_, scales_offset_;
  uint32_t finished_stage_ = 0;  // the barrier of a stage of x that only pending products read
  float2 per_unit_ = {1, 1};
  GroupScales group_;
  int x_zero_[2], w_sums_[4] = {}, terms_ = 0;
  uint32_t products_[kSums], x_sums_[kSums];
};

}  // namespace jq
