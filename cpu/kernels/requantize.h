// The epilogue of the usual int8 layer, from integer sums straight to codes: all scales fold into
// one factor, and a clamping activation joins the saturation.
#pragma once

#include "cpu/kernels/finish.h"

namespace jq::cpu {
namespace {

inline bool may_requantize(const Problem& p) {
  const Epilogue& e = p.epilogue;
  return is_code(p.x_type) && is_code(e.out_type) && (!e.residual || is_code(e.residual_type)) &&
         e.activation.kind == ActivationKind::kClamp && p.scale_groups == 1 && !p.w_offset &&
         !e.out_encoding.zeros.channel_stride && !varies_by_sample(p);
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
    F32 scales[kColumns];
    I32 is_extreme{};
    for (int i = 0; i < kColumns; ++i) {
      scales[i] = splat(1.f);
      Constants& c = constants_[i] = Constants{};
      if (i >= channels.columns()) continue;
      const Channels column = channels.column(i);
      const I32 is_used = lane_indices() < column.count;
      scales[i] = is_used ? column.parameter(e.out_encoding.scales, 0, 1.f) : scales[i];
      c.gain = column.load(p.w_scale) * column.x_scale(p, 0) / scales[i];
      c.offset = column.bias(e) / scales[i];
      if (e.residual) {
        c.residual_gain = column.parameter(e.residual_encoding.scales, 0, 1.f) / scales[i];
        c.residual_zero = column.parameter(e.residual_encoding.zeros, 0, 0);
      }
      const F32 reach =
          magnitude(c.gain) * largest_sum + magnitude(c.offset) + magnitude(c.residual_gain) * 255;
      // Under the second bound, a product that underflowed would have changed no code.
      is_extreme |= reach < 0x1p30f ? (scales[i] > 0x1p-60f ? I32{} : is_used) : is_used;
    }
    for (int i = 0; i < kPacks; ++i) {
      packers_[i] = Packer::of(scales + kPacked * i, e.out_encoding.zero(0, 0), e.out_type,
                               e.code_lo, e.code_hi, e.activation);
    }
    int32_t any = 0;
    for (int lane = 0; lane < kWidth; ++lane) any |= is_extreme[lane];
    return !any;
  }

  // What to subtract from a column's sums.
  JQ_ALWAYS_INLINE void correct(int column, I32 excess) { constants_[column].excess = excess; }

  // Float sums have had their correction.
  template <typename Sum>
  void run(const Sum* sums, const int64_t* pixels, int rows) const {
    const Epilogue& e = problem_->epilogue;
    for (int pack = 0; pack * kPackedLanes < channels_.count; ++pack) {
      if (!e.residual) {
        run_pack<DType::kF32>(pack, sums, pixels, rows);
      } else if (e.residual_type == DType::kS8) {
        run_pack<DType::kS8>(pack, sums, pixels, rows);
      } else {
        run_pack<DType::kU8>(pack, sums, pixels, rows);
      }
    }
  }

 private:
  static constexpr int kPacks = kColumns / kPacked;

  struct Constants {
    F32 gain, offset, residual_gain;
    I32 excess, residual_zero;
  };

  static JQ_ALWAYS_INLINE F32 corrected(const float* sums, const Constants&) {
    return read<F32>(sums);
  }
  static JQ_ALWAYS_INLINE F32 corrected(const int32_t* sums, const Constants& c) {
    return to_float(I32(read<U32>(sums) - U32(c.excess)));
  }

  // A float type stands for no residual.
  template <DType kResidual, typename Sum>
  JQ_ALWAYS_INLINE void run_pack(int pack, const Sum* sums, const int64_t* pixels, int rows) const {
    const int count = channels_.count - pack * kPackedLanes;
    if (count >= kPackedLanes) return run_rows<kResidual, kPacked, true>(pack, sums, pixels, rows);
    if (count > 2 * kWidth) return run_rows<kResidual, kPacked, false>(pack, sums, pixels, rows);
    if (count > kWidth) return run_rows<kResidual, 2, false>(pack, sums, pixels, rows);
    run_rows<kResidual, 1, false>(pack, sums, pixels, rows);
  }

  template <DType kResidual, int kVectors, bool kIsFull, typename Sum>
  void run_rows(int pack, const Sum* sums, const int64_t* pixels, int rows) const {
    const int64_t pitch = problem_->out_channels, first = channels_.first + pack * kPackedLanes;
    const int count = kIsFull ? kPackedLanes : channels_.count - pack * kPackedLanes;
    const char* residual = static_cast<const char*>(problem_->epilogue.residual);
    char* out = static_cast<char*>(problem_->epilogue.out);
    const Packer& stored = packers_[pack];
    const Packer packer{stored.lo, stored.hi, stored.flip, stored.zero};
    Constants constants[kVectors];  // which no store can alias, so that they stay in registers
    JQ_UNROLL_ALL
    for (int v = 0; v < kVectors; ++v) {
      const Constants& c = constants_[pack * kPacked + v];
      constants[v] = {c.gain, c.offset, c.residual_gain, c.excess, c.residual_zero};
    }
    sums += pack * kPackedLanes;
    for (int row = 0; row < rows; ++row, sums += kTileChannels) {
      const int64_t index = pixels[row] * pitch + first;
      F32 scaled[kPacked] = {};
      JQ_UNROLL_ALL
      for (int v = 0; v < kVectors; ++v) {
        const Constants& c = constants[v];
        scaled[v] = multiply_add(corrected(sums + v * kWidth, c), c.gain, c.offset);
        if constexpr (is_code(kResidual)) {
          if (v * kWidth >= count) continue;
          const I32 codes =
              load_codes<kResidual>(residual, index + v * kWidth, lanes_left(count - v * kWidth));
          scaled[v] = multiply_add(to_float(codes - c.residual_zero), c.residual_gain, scaled[v]);
        }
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
