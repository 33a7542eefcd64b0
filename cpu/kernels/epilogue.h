// Turns a tile's sums into its part of the output, by the quickest way that suits the layer.
#pragma once

#include "cpu/kernels/finish.h"
#include "cpu/kernels/requantize.h"

namespace jq::cpu {
namespace {

class TileEpilogue {
 public:
  explicit TileEpilogue(const Problem& p) : p_(p), may_requantize_(may_requantize(p)) {}

  void prepare(const Channels& channels, Sums sums) {
    channels_ = channels;
    if (p_.epilogue.out_type == DType::kS32) {
      way_ = Way::kStore;
    } else if (sums == Sums::kRaw && may_requantize_ && requantizer_.prepare(p_, channels)) {
      way_ = Way::kRequantize;
    } else {
      way_ = Way::kFinish;
      finisher_.prepare(p_, channels, sums);
    }
    std::fill_n(excess_, kColumns, I32{});
  }

  // What to subtract from a column's integer sums, until the next `prepare`.
  JQ_ALWAYS_INLINE void correct(int column, I32 excess) { excess_[column] = excess; }

  // The rows of `sums` are kTileChannels apart, and start at the first of the channels.
  template <typename Sum>
  void run(const Sum* sums, const Rows rows) {
    if (way_ == Way::kRequantize) return requantizer_.run(sums, excess_, rows);
    if (way_ == Way::kFinish) return finisher_.run(sums, excess_, rows);
    for (int row = 0; row < rows.count; ++row, sums += kTileChannels) {
      for (int i = 0; i < channels_.columns(); ++i) {
        const U32 centered = read<U32>(sums + i * kWidth) - U32(excess_[i]);
        store_sums(p_, channels_.column(i), rows.pixels[row], I32(centered));
      }
    }
  }

 private:
  enum class Way { kStore, kRequantize, kFinish };

  Requantizer requantizer_;
  Finisher finisher_;
  I32 excess_[kColumns];
  const Problem& p_;
  const bool may_requantize_;
  Channels channels_;
  Way way_;
};

}  // namespace
}  // namespace jq::cpu
