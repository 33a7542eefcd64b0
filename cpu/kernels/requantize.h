// The epilogue of the usual int8 layer, from integer sums straight to codes with no division. Under
// a clamp, all scales fold into one factor and the clamp joins the saturation.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/strip.h"

namespace jq::cpu {
namespace {

inline bool may_requantize(const Problem& p) {
  const Epilogue& e = p.epilogue;
  return is_code(p.x_type) && is_code(e.out_type) && (!e.residual || is_code(e.residual_type)) &&
         p.scale_groups == 1 && !p.w_offset && !e.out_encoding.zeros.channel_stride &&
         !varies_by_sample(p);
}

// For the channels of one tile, if `may_requantize`.
class Requantizer {
 public:
  // Fails for NaN, and for scales so extreme that a result could pass 32 bits or a factor overflow.
  bool prepare(const Problem& p, const Channels& channels) {
    problem_ = &p;
    channels_ = channels;
    const Epilogue& e = p.epilogue;
    const float largest_sum = 65025.f * p.taps() * p.group_in;
    const bool is_clamp = e.activation.kind == ActivationKind::kClamp;
    const float steepest = std::max(1.f, std::fabs(e.activation.slope));
    F32 scales[kColumns];
    I32 is_extreme{};
    for (int i = 0; i < kColumns; ++i) {
      scales[i] = splat(1.f);
      Constants& c = constants_[i] = Constants{};
      if (i >= channels.columns()) continue;
      const Channels column = channels.column(i);
      const I32 is_used = lane_indices() < column.count;
      scales[i] = is_used ? column.parameter(e.out_encoding.scales, 0, 1.f) : scales[i];
      const F32 folded = is_clamp ? scales[i] : splat(1.f);
      c.unfolded = is_clamp ? splat(1.f) : 1 / scales[i];
      c.gain = column.load(p.w_scale) * column.x_scale(p, 0) / folded;
      c.offset = column.bias(e) / folded;
      if (e.residual) {
        c.residual_gain = column.parameter(e.residual_encoding.scales, 0, 1.f) / folded;
        c.residual_zero = column.parameter(e.residual_encoding.zeros, 0, 0);
      }
      const F32 reach =
          magnitude(c.gain) * largest_sum + magnitude(c.offset) + magnitude(c.residual_gain) * 255;
      is_extreme |= is_used & ~(reach * c.unfolded * steepest < 0x1p30f);
      // Within these bounds, a product that underflowed would have changed no code.
      is_extreme |= ~(scales[i] > 0x1p-60f) | (scales[i] > 0x1p60f);
    }
    for (int i = 0; i < kPacks; ++i) {
      packers_[i] = Packer::of(scales + kPacked * i, e.out_encoding.zero(0, 0), e.out_type,
                               e.code_lo, e.code_hi, e.activation);
    }
    int32_t any = 0;
    for (int lane = 0; lane < kWidth; ++lane) any |= is_extreme[lane];
    return !any;
  }

  template <typename Sum>
  void run(const Sum* sums, const I32* excess, const Rows rows) const {
    const bool is_clamp = problem_->epilogue.activation.kind == ActivationKind::kClamp;
    is_clamp ? run_packs<true>(sums, excess, rows) : run_packs<false>(sums, excess, rows);
  }

 private:
  static constexpr int kPacks = kColumns / kPacked;

  struct Constants {
    F32 gain, offset, residual_gain;
    F32 unfolded;  // what is left to multiply by after the activation
    I32 residual_zero;
  };

  template <bool kIsClamp, typename Sum>
  void run_packs(const Sum* sums, const I32* excess, const Rows rows) const {
    const Epilogue& e = problem_->epilogue;
    for (int pack = 0; pack * kPackedLanes < channels_.count; ++pack) {
      if (!e.residual) {
        run_pack<kIsClamp, DType::kF32>(pack, sums, excess, rows);
      } else if (e.residual_type == DType::kS8) {
        run_pack<kIsClamp, DType::kS8>(pack, sums, excess, rows);
      } else {
        run_pack<kIsClamp, DType::kU8>(pack, sums, excess, rows);
      }
    }
  }

  // A float type stands for no residual.
  template <bool kIsClamp, DType kResidual, typename Sum>
  JQ_ALWAYS_INLINE void run_pack(int pack, const Sum* sums, const I32* excess,
                                 const Rows rows) const {
    const int count = channels_.count - pack * kPackedLanes;
    if (count >= kPackedLanes)
      return run_rows<kIsClamp, kResidual, kPacked, true>(pack, sums, excess, rows);
    if (count > 2 * kWidth)
      return run_rows<kIsClamp, kResidual, kPacked, false>(pack, sums, excess, rows);
    if (count > kWidth) return run_rows<kIsClamp, kResidual, 2, false>(pack, sums, excess, rows);
    run_rows<kIsClamp, kResidual, 1, false>(pack, sums, excess, rows);
  }

  template <bool kIsClamp, DType kResidual, int kVectors, bool kIsFull, typename Sum>
  void run_rows(int pack, const Sum* sums, const I32* excess, const Rows rows) const {
    const int64_t pitch = problem_->out_channels, first = channels_.first + pack * kPackedLanes;
    const int count = kIsFull ? kPackedLanes : channels_.count - pack * kPackedLanes;
    const char* residual = static_cast<const char*>(problem_->epilogue.residual);
    char* out = static_cast<char*>(problem_->epilogue.out);
    const Activation activation = problem_->epilogue.activation;
    const Packer& stored = packers_[pack];
    const Packer packer{stored.lo, stored.hi, stored.flip, stored.zero};
    Constants constants[kVectors];  // which no store can alias, so that they stay in registers
    I32 corrections[kVectors];
    JQ_UNROLL_ALL
    for (int v = 0; v < kVectors; ++v) {
      const Constants& c = constants_[pack * kPacked + v];
      constants[v] = {c.gain, c.offset, c.residual_gain, c.unfolded, c.residual_zero};
      corrections[v] = excess[pack * kPacked + v];
    }
    sums += pack * kPackedLanes;
    for (int row = 0; row < rows.count; ++row, sums += kTileChannels) {
      const int64_t index = rows.pixels[row] * pitch + first;
      F32 scaled[kPacked] = {};
      JQ_UNROLL_ALL
      for (int v = 0; v < kVectors; ++v) {
        const Constants& c = constants[v];
        scaled[v] = multiply_add(corrected(sums + v * kWidth, corrections[v]), c.gain, c.offset);
        if constexpr (is_code(kResidual)) {
          if (v * kWidth >= count) continue;
          const I32 codes =
              load_codes<kResidual>(residual, index + v * kWidth, lanes_left(count - v * kWidth));
          scaled[v] = multiply_add(to_float(codes - c.residual_zero), c.residual_gain, scaled[v]);
        }
      }
      if constexpr (!kIsClamp) {
        activate<kVectors>(scaled, activation);
        JQ_UNROLL_ALL
        for (int v = 0; v < kVectors; ++v) scaled[v] *= constants[v].unfolded;
      }
      const Bytes codes = packer.codes(scaled);
      kIsFull ? write(out + index, codes) : store_first(out + index, codes, count);
    }
  }

  Constants constants_[kColumns];
  Packer packers_[kPacks];
  const Problem* problem_;
  Channels channels_;
};

}  // namespace
}  // namespace jq::cpu
