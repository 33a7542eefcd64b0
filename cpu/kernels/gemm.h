// Any contraction, as products of a panel of gathered input with tiles of the packed weights.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/panel.h"

namespace jq::cpu {
namespace {

template <typename Term>
class GemmWorker : public PanelWorker<Term> {
 public:
  static constexpr bool kInteger = !std::is_same_v<Term, float>;
  using Sum = std::conditional_t<kInteger, int32_t, float>;

  explicit GemmWorker(const PanelPlan& plan)
      : Base(plan),
        is_affine_(p_.w_zero || p_.w_offset),
        needs_totals_(p_.scale_groups > 1 || (kInteger && is_affine_) ||
                      p_.x_encoding.zeros.sample_stride),
        weight_sums_(plan.ones_rows ? int64_t{p_.scale_groups} * kTileChannels : 0),
        input_sums_(kInteger && is_affine_ ? int64_t{p_.scale_groups} * plan.block_rows : 0) {
    std::fill_n(sums_, kStripSize, 0);
    this->overwrites_panel_ = interleaves();
  }

 protected:
  using Base = PanelWorker<Term>;
  using Base::channels_, Base::depth_, Base::input_zero, Base::layout_, Base::p_, Base::panel_,
      Base::pixels_, Base::plan_, Base::rows_, Base::samples_, Base::slabs_, Base::tile_,
      Base::weights_;

  void finish_panel() override {
    if constexpr (kInteger) {
      for (int row = 0; row < rows_ && is_affine_; ++row) sum_inputs(this->panel_row(row), row);
      for (int row = 0; row < plan_.ones_rows + rows_ && interleaves(); ++row) {
        Term* terms = &panel_[row * plan_.pitch];
        for (Term* end = terms + layout_->length; terms < end; terms += block_terms(4)) {
          interleave<block_terms(4)>(terms, terms);
        }
      }
    }
  }

  void run_tile() override {
    epilogue_.prepare(channels_, needs_totals_ || is_affine_ ? Sums::kScaled : Sums::kRaw);
    for (int top = 0; top < plan_.ones_rows + rows_; top += kStripRows) run_strip(top);
  }

  // One scale group's sums for some of the panel's rows, kTileChannels to a row.
  virtual const Sum* multiply_strip(int top, int height, int group) {
    const PanelLayout::Sum& sum = layout_->sums[group];
    const PanelLayout::Run* runs = layout_->runs.data() + sum.first_run;
    depth_.runs = runs;
    depth_.runs_end = runs + sum.runs;
    if (!kInteger && is_affine_) load_dequantization(group);
    const Term* x = &panel_[top * plan_.pitch + sum.position];
    if constexpr (kMayDecode) {
      if (rows_ > kDecodedRows && sum.length <= kDecodedTerms) {
        p_.weights.bits == 8 ? decode_and_multiply<8>(x, top, height, sum)
                             : decode_and_multiply<4>(x, top, height, sum);
        return sums_;
      }
    }
    multiply_(depth_, x, height, weights_, slabs_, dequantization_, sums_);
    return sums_;
  }

 private:
  // Short micro-kernels would each decode the same weights, in registers that they cannot spare.
  static constexpr int kDecodedRows = 2 * most_rows(1);
  static constexpr bool kMayDecode = !kInteger && kDecodedRows < kStripRows;
  static constexpr int64_t kDecodedTerms = 4608;  // of a slab, for the second-level cache

  // A block of several strips keeps the whole tile's weights from its first.
  bool keeps_decoded() const { return plan_.block_rows > kStripRows; }

  int64_t decoded_size() const {
    if (!kMayDecode || plan_.block_rows <= kDecodedRows) return 0;
    return keeps_decoded() ? plan_.pitch * kTileChannels
                           : std::min(plan_.pitch, kDecodedTerms) * kSlab;
  }

  template <int kBits>
  void decode_and_multiply(const float* x, int top, int height, const PanelLayout::Sum& sum) {
    const auto decode_slab =
        is_affine_ ? decode<FloatProduct<kBits, true>> : decode<FloatProduct<kBits, false>>;
    for (int slab = 0; slab < slabs_; ++slab) {
      float* decoded =
          &decoded_[keeps_decoded() ? (sum.position * kTileSlabs + slab * sum.length) * kSlab : 0];
      if (top == 0)
        decode_slab(depth_, weights_ + slab * depth_.slab_bytes, dequantization_ + slab, decoded);
      multiply_decoded<kBits>(depth_, x, height, decoded, sum.length, sums_ + slab * kSlab);
    }
  }

  bool interleaves() const { return kInteger && p_.weights.bits == 4; }

  using Multiply = void (*)(Depth&, const Term*, int, const uint8_t*, int, const Dequantization*,
                            Sum*);

  template <int kBits>
  Multiply multiply_for() const {
    if constexpr (kInteger) {
      return multiply<IntegerProduct<kBits>>;
    } else {
      return is_affine_ ? multiply<FloatProduct<kBits, true>>
                        : multiply<FloatProduct<kBits, false>>;
    }
  }

  void sum_inputs(const Term* terms, int row) {
    for (int group = 0; group < p_.scale_groups; ++group) {
      const PanelLayout::Sum& sum = layout_->sums[group];
      int32_t total = 0;
      for (int64_t i = 0; i < sum.length; ++i) total += terms[sum.position + i];
      input_sums_[int64_t{group} * plan_.block_rows + row] =
          total - sum.terms * input_zero(samples_[row]);
    }
  }

  void run_strip(int top) {
    const int height = std::min(kStripRows, plan_.ones_rows + rows_ - top);
    const int skipped = top ? 0 : plan_.ones_rows, first = top + skipped - plan_.ones_rows;
    const Rows rows{pixels_ + first, samples_ + first, height - skipped};
    if (!needs_totals_) {
      const Sum* sums = multiply_strip(top, height, 0) + (channels_.first - tile_);
      for (int i = 0; skipped && i < channels_.columns(); ++i) {
        epilogue_.correct(i,
                          I32(read<U32>(sums + i * kWidth) * static_cast<uint32_t>(input_zero(0))));
      }
      return epilogue_.run(sums + skipped * kTileChannels, rows);
    }
    for (int group = 0; group < p_.scale_groups; ++group) {
      const Sum* sums = multiply_strip(top, height, group);
      if (skipped) memcpy(&weight_sums_[int64_t{group} * kTileChannels], sums, 4 * kTileChannels);
      sums += skipped * kTileChannels + (channels_.first - tile_);
      for (int i = 0; i < channels_.columns(); ++i)
        add_group(i, group, sums + i * kWidth, rows, first);
    }
    if (p_.epilogue.out_type != DType::kS32) epilogue_.run(totals_, rows);
  }

  void load_dequantization(int group) {
    for (int i = 0; i < slabs_ * kParts; ++i) {
      const int lanes = std::max(lanes_left(int64_t{p_.out_channels} - tile_ - i * kWidth), 0);
      const int64_t entry = int64_t{group} * p_.out_channels + tile_ + (lanes ? i * kWidth : 0);
      const F32 zero = to_float(load_parameter(p_.w_zero, entry, 1, lanes, 0));
      const F32 scale = load_parameter(p_.w_scale, entry, 1, lanes, 0.f);
      const F32 offset = load_parameter(p_.w_offset, entry, 1, lanes, 0.f);
      Dequantization& slab = dequantization_[i / kParts];
      for (int lane = 0; lane < kWidth; ++lane) {
        const int place = lane_of(i % kParts * kWidth + lane);
        slab.zero[place] = zero[lane];
        slab.scale[place] = scale[lane];
        slab.offset[place] = offset[lane];
      }
    }
  }

  // Adds one scale group's sums to a column's totals, or stores them if the output is int32.
  JQ_ALWAYS_INLINE void add_group(int index, int group, const Sum* sums, const Rows rows,
                                  int first) {
    const Channels column = channels_.column(index);
    const int64_t table_row = int64_t{group} * p_.out_channels;
    const F32 scale = column.load(p_.w_scale, table_row);
    float* totals = totals_ + index * kWidth;
    const auto so_far = [&](int row) {
      return group ? read<F32>(totals + row * kTileChannels) : F32{};
    };
    const auto keep = [&](int row, F32 total) { write(totals + row * kTileChannels, total); };
    if constexpr (!kInteger) {
      const F32 factor = is_affine_ ? splat(1.f) : scale;
      for (int row = 0; row < rows.count; ++row) {
        keep(row, multiply_add(read<F32>(sums + row * kTileChannels), factor, so_far(row)));
      }
    } else {
      U32 weight_sums{};
      if (plan_.ones_rows) {
        const int64_t place = int64_t{group} * kTileChannels + column.first - tile_;
        weight_sums = load_lanes<U32>(weight_sums_.data(), place, column.count);
      }
      const U32 shared = weight_sums * static_cast<uint32_t>(input_zero(0));
      const bool by_sample = p_.x_encoding.zeros.sample_stride;
      const auto centered = [&](int row) {
        const U32 correction =
            by_sample ? weight_sums * static_cast<uint32_t>(input_zero(rows.samples[row])) : shared;
        return I32(read<U32>(sums + row * kTileChannels) - correction);
      };
      const bool is_exact = p_.epilogue.out_type == DType::kS32;
      if (!is_affine_ && !is_exact) {
        for (int row = 0; row < rows.count; ++row) {
          keep(row, multiply_add(to_float(centered(row)), scale, so_far(row)));
        }
        return;
      }
      const I32 zero = column.load(p_.w_zero, table_row);
      const F32 offset = column.load(p_.w_offset, table_row);
      for (int row = 0; row < rows.count; ++row) {
        const int64_t place = int64_t{group} * plan_.block_rows + first + row;
        const I32 inputs = splat(is_affine_ ? input_sums_[place] : 0);
        const I32 sum = centered(row), excess = I32(U32(zero) * U32(inputs));
        if (is_exact) {
          store_sums(p_, column, rows.pixels[row], I32(U32(sum) - U32(excess)));
        } else {
          const F32 total = multiply_add(difference(sum, excess), scale, so_far(row));
          keep(row, multiply_add(to_float(inputs), offset, total));
        }
      }
    }
  }

  // The float nearest to a - b, which may not fit 32 bits: both parts convert exactly.
  static JQ_ALWAYS_INLINE F32 difference(I32 a, I32 b) {
    const F32 high = to_float((a >> 12) - (b >> 12)), low = to_float((a & 4095) - (b & 4095));
    return multiply_add(high, splat(4096.f), low);
  }

  alignas(kCacheLine) Sum sums_[kStripSize];
  alignas(kCacheLine) float totals_[kStripSize];
  TileEpilogue epilogue_{p_};
  Dequantization dequantization_[kTileSlabs];

  const bool is_affine_;
  const bool needs_totals_;  // since the epilogue takes one scale and one correction for a channel
  const Multiply multiply_ = p_.weights.bits == 8 ? multiply_for<8>() : multiply_for<4>();
  Scratch<int32_t> weight_sums_, input_sums_;
  Scratch<float> decoded_{decoded_size()};
};

std::unique_ptr<Job> plan_gemm(const Problem& p, int threads) {
  if (is_float(p.x_type)) {
    return std::make_unique<PanelJob<GemmWorker<float>>>(p, threads, sizeof(float), false);
  }
  require_exact_sums(p);
  return std::make_unique<PanelJob<GemmWorker<Code>>>(p, threads, sizeof(Code),
                                                      needs_weight_sums(p));
}

}  // namespace
}  // namespace jq::cpu
