// Winograd's F(2x2, 3x3) with the sums of the direct convolution, for a `dot` that takes any 16-bit
// numbers. Both transforms fit that width if the weights' is doubled along each axis. The sums wrap
// on the way, and end as four times the true ones.
#pragma once

#include "cpu/kernels/tiles.h"

namespace jq::cpu {
namespace {

// Weights of 16 bits, stored as the vectors that `load_weights` gives.
struct WideProduct : IntegerProduct<8> {
  static constexpr int kBits = 16, kSteps = kBlockSteps / 2;

  static JQ_ALWAYS_INLINE I32 load(const uint8_t* block, int part, int step) {
    return read<I32>(block + (step * kParts + part) * sizeof(I32));
  }
};

class ExactWinogradWorker final : public TileWorker {
 public:
  ExactWinogradWorker(const PanelPlan& plan, const Problem& layer)
      : TileWorker(plan, layer),
        transformed_(kPositions * position_bytes_),
        results_(4 * plan.block_rows * kTileChannels) {
    std::fill_n(results_.data(), 4 * plan.block_rows * kTileChannels, 0);
  }

 private:
  using Halves = Vector<int16_t, 2 * kWidth>;

  void finish_panel() override {
    find_outputs();
    const int64_t span = span_;  // which the stores could alias
    for (int row = 0; row < rows_; ++row) {
      const auto excess = static_cast<int16_t>(4 * input_zero(samples_[row]));
      for (Code *tile = panel_row(row), *end = tile + span; tile < end; tile += 2 * kWidth) {
        Halves d[kPositions];
        JQ_UNROLL_ALL
        for (int x = 0; x < 4; ++x) {
          JQ_UNROLL_ALL
          for (int i = x; i < kPositions; i += 4) d[i] = read<Halves>(tile + i * span);
          transform_line(d[x], d[4 + x], d[8 + x], d[12 + x]);
        }
        JQ_UNROLL_ALL
        for (int i = 0; i < kPositions; i += 4) {
          transform_line(d[i], d[i + 1], d[i + 2], d[i + 3]);
          if (i == 4) d[5] -= excess;  // the zero point cancels at every other position
          JQ_UNROLL_ALL
          for (int x = i; x < i + 4; ++x) write(tile + x * span, d[x]);
        }
      }
    }
  }

  void run_tile() override {
    for (int slab = 0; slab < slabs_; ++slab) {
      transform_weights(weights_ + slab * p_.weights.slab_bytes);
      for (int top = 0; top < rows_; top += kTiles) {
        const int height = std::min(kTiles, rows_ - top);
        multiply_strip(top, height);
        transform_output(slab, top, height);
      }
    }
    epilogue_.prepare(channels_, Sums::kRaw);
    epilogue_.run(results_.data(), {out_pixels_, out_samples_, tiles_[rows_].first});
  }

  static JQ_ALWAYS_INLINE void transform_taps(Halves* to, int stride, Halves a, Halves b,
                                              Halves c) {
    to[0] = a + a;
    to[stride] = a + c + b;
    to[2 * stride] = a + c - b;
    to[3 * stride] = c + c;
  }

  // One slab at a time, which the second-level cache can hold.
  void transform_weights(const uint8_t* slab) {
    const int64_t tap_bytes = p_.weights.tap_pitch * kSlab, position_bytes = position_bytes_;
    uint8_t* to = transformed_.data();
    for (const uint8_t* end = slab + span_ * kSlab; slab < end; slab += kBlockBytes) {
      for (int i = 0; i < kBlockSteps * kParts; ++i, to += sizeof(Halves)) {
        const auto tap = [&](int index) __attribute__((always_inline)) {
          return Halves(load_weights(slab + index * tap_bytes, i % kParts, i / kParts));
        };
        Halves columns[12], line[4];
        JQ_UNROLL_ALL
        for (int x = 0; x < 3; ++x) transform_taps(columns + x, 3, tap(x), tap(3 + x), tap(6 + x));
        JQ_UNROLL_ALL
        for (int y = 0; y < 4; ++y) {
          transform_taps(line, 1, columns[3 * y], columns[3 * y + 1], columns[3 * y + 2]);
          JQ_UNROLL_ALL
          for (int x = 0; x < 4; ++x) write(to + (4 * y + x) * position_bytes, line[x]);
        }
      }
    }
  }

  void multiply_strip(int top, int height) {
    const PanelLayout::Run run{0, span_ / block_terms(16)};
    depth_.runs = &run;
    depth_.runs_end = &run + 1;
    for (int i = 0; i < kPositions; ++i) {
      multiply_rows<WideProduct, 1>(depth_, panel_row(top) + i * span_, height,
                                    &transformed_[i * position_bytes_], nullptr,
                                    sums_[i / 4][0] + i % 4 * kSlab);
    }
  }

  void transform_output(int slab, int top, int height) {
    for (int row = 0; row < height; ++row) {
      const Tile tile = tiles_[top + row];
      for (int lane = 0; lane < kSlab; lane += kWidth) {
        U32 upper[4], lower[4];
        JQ_UNROLL_ALL
        for (int x = 0; x < 4; ++x) {
          const auto sum = [&](int y) __attribute__((always_inline)) {
            return read<U32>(sums_[y][row] + x * kSlab + lane);
          };
          upper[x] = sum(0) + sum(1) + sum(2);
          lower[x] = sum(1) - sum(2) - sum(3);
        }
        emit(tile, upper, lower, &results_[tile.first * kTileChannels + slab * kSlab + lane],
             [&](U32 fourfold) __attribute__((always_inline)) { return I32(fourfold) >> 2; });
      }
    }
  }

  alignas(kCacheLine) int32_t sums_[4][kTiles][kTileChannels];  // a row has a line's four positions
  // The extra cache line keeps the positions' weights out of each other's sets.
  const int64_t position_bytes_ = span_ * kSlab * 2 + kCacheLine;
  Scratch<uint8_t> transformed_;
  Scratch<int32_t> results_;
};

std::unique_ptr<Job> plan_exact_winograd(const Problem& p, int threads) {
  require_winograd_window(p);
  require(is_code(p.x_type) && p.weights.bits == 8 && !p.w_unit && !is_compact(p.group_in) &&
              p.group_in <= INT32_MAX / (4 * 9 * 255 * 128),
          "exact Winograd takes plain int8 weights, and codes with 17 to 1827 channels");
  return std::make_unique<TileJob<ExactWinogradWorker>>(p, threads, false);
}

}  // namespace
}  // namespace jq::cpu
