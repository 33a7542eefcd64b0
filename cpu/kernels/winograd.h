// Winograd's F(2x2, 3x3) on codes; `jaxquant/winograd.py` gives the arithmetic.
//
// The panel's top row is a tile of zeros, whose sums take the zero points out of the others'.
#pragma once

#include "cpu/kernels/segments.h"
#include "cpu/kernels/tiles.h"

namespace jq::cpu {
namespace {

class WinogradWorker final : public TileWorker {
 public:
  WinogradWorker(const PanelPlan& plan, const Problem& layer) : TileWorker(plan, layer) {
    std::fill_n(&sums_[0][0], kPositions * kPositionSize, 0);
    std::fill_n(results_, 4 * kShortRows * kTileChannels, 0);
  }

 private:
  // The extra cache line keeps the positions' sums out of each other's sets.
  static constexpr int kPositionSize = kTiles * kTileChannels + kCacheLine / 4;
  static constexpr int kBias = sizeof(Code) == 2 ? 32768 : 0;  // of `load_terms`

  using Terms = Vector<Code>;

  static JQ_ALWAYS_INLINE I32 load_terms(const Code* from) {
    if constexpr (kBias) {
      return widen(read<U16>(from) ^ uint16_t{kBias});
    } else {
      return widen(read<std::conditional_t<std::is_signed_v<Code>, I8, U8>>(from));
    }
  }

  // To four neighbouring positions.
  static JQ_ALWAYS_INLINE void store_terms(Code* to, int64_t span, const F32* scaled) {
    const Bytes codes = round_to_bytes(scaled, 0) ^ static_cast<int8_t>(kCodeShift);
    const auto terms = __builtin_convertvector(codes, Vector<Code, kPackedLanes>);
    const char* from = reinterpret_cast<const char*>(&terms);
    constexpr int kAtOnce = sizeof(Terms) == kSegmentBytes ? kSegments : 1;
    JQ_UNROLL_ALL
    for (int i = 0; i < kPacked; i += kAtOnce, from += kAtOnce * sizeof(Terms)) {
      if constexpr (kAtOnce > 1) {
        write_segments(to + i * span, span, read<I32>(from));
      } else {
        write(to + i * span, read<Terms>(from));
      }
    }
  }

  void finish_panel() override {
    find_outputs();
    for (int channel = 0; channel < p_.group_in; channel += kWidth) {
      const int lanes = lanes_left(p_.group_in - channel);
      F32 gains[kPositions], zeros[kPositions];
      for (int i = 0; i < kPositions; ++i) {
        const int64_t entry = int64_t{i} * p_.group_in + channel;
        gains[i] = load_lanes<F32>(p_.winograd.x_gain, entry, lanes);
        zeros[i] = load_lanes<F32>(p_.winograd.x_zero, entry, lanes);
      }
      for (int i = 0; i < kPositions; i += 4)
        store_terms(&panel_[i * span_ + channel], span_, zeros + i);
      for (int row = 0; row < rows_; ++row) {
        transform_input(panel_row(row) + channel, input_zero(samples_[row]), gains, zeros);
      }
    }
  }

  JQ_ALWAYS_INLINE void transform_input(Code* tile, int zero, const F32* gains, const F32* zeros) {
    const int64_t span = span_;  // which the stores could alias
    I32 d[kPositions];
    JQ_UNROLL_ALL
    for (int x = 0; x < 4; ++x) {
      JQ_UNROLL_ALL
      for (int i = x; i < kPositions; i += 4) d[i] = load_terms(tile + i * span);
      transform_line(d[x], d[4 + x], d[8 + x], d[12 + x]);
    }
    JQ_UNROLL_ALL
    for (int i = 0; i < kPositions; i += 4) {
      transform_line(d[i], d[i + 1], d[i + 2], d[i + 3]);
      if (i == 4) d[5] -= 4 * (zero + kBias);  // a constant cancels at every other position
      F32 scaled[4];
      JQ_UNROLL_ALL
      for (int x = 0; x < 4; ++x) {
        scaled[x] = multiply_add(to_float(d[i + x]), gains[i + x], zeros[i + x]);
      }
      store_terms(tile + i * span, span, scaled);
    }
  }

  void run_tile() override {
    epilogue_.prepare(channels_, Sums::kRaw);
    for (int i = 0; i < channels_.columns(); ++i) {
      for (int position = 0; position < kPositions; ++position) {
        gains_[i][position] =
            channels_.column(i).load(p_.winograd.gain, int64_t{position} * p_.out_channels);
      }
    }
    for (int top = -1; top < rows_; top += kTiles) {
      const int end = std::min(top + kTiles, rows_);
      multiply_strip(top, end - top);
      for (int row = std::max(top, 0); row < end; row += kShortRows) {
        const int last = std::min(row + kShortRows, end), first = tiles_[row].first;
        for (int i = 0; i < channels_.columns(); ++i) transform_output(i, top, row, last);
        const Rows rows{out_pixels_ + first, out_samples_ + first, tiles_[last].first - first};
        epilogue_.run(results_, rows);
      }
    }
  }

  void multiply_strip(int top, int height) {
    constexpr int kTerms = block_terms(8);
    for (int position = 0; position < kPositions; ++position) {
      const int64_t begin = int64_t{position} * p_.weights.tap_pitch / kTerms;
      const PanelLayout::Run run{begin, begin + span_ / kTerms};
      depth_.runs = &run;
      depth_.runs_end = &run + 1;
      multiply<IntegerProduct<8>>(depth_, panel_row(top) + position * span_, height, weights_,
                                  slabs_, unused_, sums_[position]);
      for (int i = 0; i < kColumns && top < 0; ++i) {
        excess_[i][position] = read<U32>(sums_[position] + i * kWidth);
      }
    }
  }

  JQ_ALWAYS_INLINE void transform_output(int column, int top, int begin, int end) {
    const F32* gains = gains_[column];
    const U32* excess = excess_[column];
    for (int row = begin; row < end; ++row) {
      const int place = (row - top) * kTileChannels + column * kWidth;
      const auto sum = [&](int i) __attribute__((always_inline)) {
        return to_float(I32(read<U32>(sums_[i] + place) - excess[i]));
      };
      F32 upper[4], lower[4];
      JQ_UNROLL_ALL
      for (int x = 0; x < 4; ++x) {
        const F32 b = sum(4 + x) * gains[4 + x], c = sum(8 + x) * gains[8 + x];
        upper[x] = multiply_add(sum(x), gains[x], b + c);
        lower[x] = multiply_add(sum(12 + x), -gains[12 + x], b - c);
      }
      const int first = tiles_[row].first - tiles_[begin].first;
      emit(tiles_[row], upper, lower, results_ + first * kTileChannels + column * kWidth,
           [&](F32 value) __attribute__((always_inline)) { return value; });
    }
  }

  alignas(kCacheLine) int32_t sums_[kPositions][kPositionSize];
  alignas(kCacheLine) float results_[4 * kShortRows * kTileChannels];
  F32 gains_[kColumns][kPositions];
  U32 excess_[kColumns][kPositions];
  Dequantization unused_[kTileSlabs];
};

std::unique_ptr<Job> plan_winograd(const Problem& p, int threads) {
  require_winograd_window(p);
  require(
      is_code(p.x_type) && p.weights.bits == 8 && !p.w_unit && !is_compact(p.group_in) &&
          p.epilogue.out_type != DType::kS32,
      "Winograd takes codes with over 16 channels and plain int8 weights, and has no bare sums");
  require_exact_sums(p);
  return std::make_unique<TileJob<WinogradWorker>>(p, threads, true);
}

}  // namespace
}  // namespace jq::cpu
