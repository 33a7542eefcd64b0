// What both forms of Winograd's F(2x2, 3x3) share.
//
// A row of the panel is a 4x4 tile of the input, gathered as a window with stride 2 and transformed
// where it lies. Each of its positions is a product for the GEMM's micro-kernels.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/panel.h"

namespace jq::cpu {
namespace {

constexpr int kPositions = Winograd::kPositions;

// The convolution whose windows are the tiles.
inline Problem as_tiles(Problem p) {
  for (Axis* axis : {&p.axes[1], &p.axes[2]}) {
    axis->out = ceil_div(axis->out, 2);
    axis->taps = 4;
    axis->stride = 2;
  }
  return p;
}

inline void require_winograd_window(const Problem& p) {
  const auto is_plain = [](const Axis& a, int taps) {
    return a.taps == taps && a.stride == 1 && a.dilation == 1 && a.input_dilation == 1 && !a.flip;
  };
  require(p.axes[0].in == 1 && p.axes[0].out == 1 && is_plain(p.axes[0], 1) &&
              is_plain(p.axes[1], 3) && is_plain(p.axes[2], 3) && p.group_in == p.in_channels,
          "Winograd takes a 3x3 window with no stride, dilation or groups");
}

class TileWorker : public PanelWorker<Code> {
 protected:
  static constexpr int kTiles = 2 * kShortRows;  // of a strip

  struct Tile {
    int first;  // of its pixels in `out_pixels_`
    bool is_wide, is_tall;
  };

  TileWorker(const PanelPlan& plan, const Problem& layer) : PanelWorker(plan), layer_(layer) {
    overwrites_panel_ = true;
  }

  template <typename V>
  static JQ_ALWAYS_INLINE void transform_line(V& a, V& b, V& c, V& d) {
    const V sum = b + c;
    a -= c;
    d = b - d;
    c -= b;
    b = sum;
  }

  // Lists the output pixels of the block's tiles. An odd size cuts off half of the last tile.
  void find_outputs() {
    const int64_t height = layer_.axes[1].out, width = layer_.axes[2].out;
    const int64_t down = p_.axes[1].out, across = p_.axes[2].out;
    int count = 0;
    for (int row = 0; row < rows_; ++row) {
      const int64_t line = pixels_[row] / across, sample = line / down;
      const int64_t y = line % down * 2, x = pixels_[row] % across * 2;
      tiles_[row] = {count, x + 1 < width, y + 1 < height};
      for (int64_t i = y; i < std::min(y + 2, height); ++i) {
        for (int64_t j = x; j < std::min(x + 2, width); ++j) {
          out_pixels_[count] = (sample * height + i) * width + j;
          out_samples_[count++] = samples_[row];
        }
      }
    }
    tiles_[rows_].first = count;
  }

  // Ends the output's transform, along the two lines of a tile, and writes the pixels that exist.
  template <typename V, typename Sum, typename Convert>
  static JQ_ALWAYS_INLINE void emit(Tile tile, const V* upper, const V* lower, Sum* out,
                                    Convert convert) {
    const auto emit_line = [&](const V* line) __attribute__((always_inline)) {
      write(out, convert(line[0] + line[1] + line[2]));
      if (tile.is_wide) write(out += kTileChannels, convert(line[1] - line[2] - line[3]));
      out += kTileChannels;
    };
    emit_line(upper);
    if (tile.is_tall) emit_line(lower);
  }

  const Problem& layer_;
  TileEpilogue epilogue_{layer_};
  const int64_t span_ = plan_.layouts[0].length / kPositions;  // of a position, in a row
  Tile tiles_[kMostBlockRows + 1];
  int64_t out_pixels_[4 * kMostBlockRows], out_samples_[4 * kMostBlockRows];
};

template <typename TypedWorker>
struct TileJob final : PanelPlan {
  TileJob(const Problem& p, int available, bool has_top_row)
      : PanelPlan(as_tiles(p), available, sizeof(Code), has_top_row), layer(p) {}
  std::unique_ptr<Worker> worker() const override {
    return std::make_unique<TypedWorker>(*this, layer);
  }

  Problem layer;
};

}  // namespace
}  // namespace jq::cpu
