// What the kernels that multiply a panel of gathered input by tiles of weights share.
//
// A task is a block of one phase's rows, one group, and some tiles of its channels. Integer sums
// need the sums of the weights, to remove the input's zero point; a row of ones at the top of the
// panel yields those at the cost of one more pixel.
#pragma once

#include "cpu/kernels/gather.h"
#include "cpu/kernels/strip.h"

namespace jq::cpu {
namespace {

inline bool needs_weight_sums(const Problem& p) {
  const Parameter<int32_t>& zeros = p.x_encoding.zeros;
  return is_code(p.x_type) && (zeros.sample_stride || zeros.channel_stride ||
                               p.x_encoding.zero(0, 0) != -code_shift(p.x_type));
}

class PanelPlan : public Job {
 public:
  // A kernel with pixels along its `lanes` takes blocks of whole vectors of them.
  PanelPlan(const Problem& p, int available, int term_bytes, bool has_ones, int lanes = 0)
      : problem(p), phases(p), ones_rows(has_ones) {
    if (p.out_channels == 0 || phases.count() == 0) return;
    groups = p.out_channels / p.group_out;
    for (int group = 0; group < std::min(groups, kSlab); ++group) {
      const int lead = group * p.group_out % kSlab;
      tiles = std::max<int>(tiles, ceil_div<int64_t>(int64_t{lead} + p.group_out, kTileChannels));
    }
    int64_t longest = 0;
    double cycles = 0;
    const double vectors = groups * ceil_div<int64_t>(p.group_out, kWidth);
    layouts.reserve(phases.count());
    for (int64_t i = 0; i < phases.count(); ++i) {
      const int64_t length = layouts.emplace_back(p, phases[i]).length;
      longest = std::max(longest, length);
      // Loading the weights takes as long as a few rows do.
      cycles += (phases[i].rows + 4) * vectors * (length * term_bytes / 8.0 + 4);
    }
    // An odd number of cache lines spreads the rows over the cache's sets.
    pitch = (ceil_div<int64_t>(longest * term_bytes, kCacheLine) | 1) * kCacheLine / term_bytes;
    choose_threads(cycles, available);
    cut_into_tasks(pitch * term_bytes, lanes);
  }

  Problem problem;
  Phases phases;
  std::vector<PanelLayout> layouts;
  int groups = 0, tiles = 0;  // `tiles` is the most that a group has
  int64_t pitch = 0;
  int ones_rows;
  int block_rows = 0, task_tiles = 0;
  int64_t blocks = 0, tile_ranges = 0;

 private:
  void cut_into_tasks(int64_t row_bytes, int lanes) {
    constexpr int64_t kPanelBytes = 320 << 10;  // leaves room in the second-level cache
    const int64_t rows = phases.most_rows(), others = phases.count() * groups;
    const int64_t fitting =
        std::clamp<int64_t>(kPanelBytes / row_bytes, kStripRows, kMostBlockRows);
    blocks = ceil_div(rows, fitting / kMostRows * kMostRows - ones_rows);
    // Threads that share a block each gather it, so cut the rows finer if channels are few.
    const int64_t finest = ceil_div<int64_t>(rows, 2 * kStripRows);
    blocks = std::max(blocks, std::min(finest, ceil_div(wanted_tasks(), others * tiles)));
    if (blocks > 1 && others == 1) blocks = ceil_div<int64_t>(blocks, threads) * threads;
    const int64_t even =
        ceil_div(ceil_div(rows, blocks) + ones_rows, int64_t{kShortRows}) * kShortRows - ones_rows;
    block_rows = std::min(rows, even);
    if (lanes) {
      // Under 64 rows, laying out a tile's weights would take as long as using them.
      const int wanted = std::max<int>(block_rows / lanes * lanes, 64);
      block_rows = std::min<int64_t>(wanted, ceil_div<int64_t>(rows, lanes) * lanes);
    }
    blocks = ceil_div<int64_t>(rows, block_rows);
    task_tiles = ceil_div<int64_t>(tiles, ceil_div(wanted_tasks(), others * blocks));
    tile_ranges = ceil_div(tiles, task_tiles);
    tasks = others * blocks * tile_ranges;
  }
};

template <typename Term>
class PanelWorker : public Worker {
 public:
  explicit PanelWorker(const PanelPlan& plan)
      : plan_(plan), p_(plan.problem), panel_((plan.ones_rows + plan.block_rows) * plan.pitch) {}

  void run(int64_t task) final {
    const int64_t block = task / plan_.tile_ranges;
    if (block != block_) load_block(block);
    const int64_t begin = int64_t{group_} * p_.group_out, end = begin + p_.group_out;
    int64_t tile =
        begin / kSlab * kSlab + task % plan_.tile_ranges * plan_.task_tiles * kTileChannels;
    for (int i = 0; i < plan_.task_tiles && tile < end && rows_; ++i, tile += kTileChannels) {
      start_tile(tile, std::max(tile, begin), std::min(tile + kTileChannels, end));
    }
  }

 protected:
  // Readies a panel that was just gathered.
  virtual void finish_panel() = 0;
  virtual void run_tile() = 0;

  // As the panel holds it.
  JQ_ALWAYS_INLINE int32_t input_zero(int64_t sample) const {
    return p_.x_encoding.zero(sample, group_ * p_.group_in) + code_shift(p_.x_type);
  }

  Term* panel_row(int row) const { return &panel_[(plan_.ones_rows + row) * plan_.pitch]; }

  const PanelPlan& plan_;
  const Problem& p_;
  Scratch<Term> panel_;
  bool overwrites_panel_ = false;  // its padding and gaps too, in `finish_panel`

  // The block in the panel.
  const PanelLayout* layout_ = nullptr;
  int group_ = 0, rows_ = 0;
  int64_t pixels_[kMostBlockRows], samples_[kMostBlockRows];

  // The tile at hand, of which only `channels_` are wanted.
  int tile_ = 0, slabs_ = 0;
  Channels channels_{};
  const uint8_t* weights_ = nullptr;
  Depth depth_{plan_.pitch, p_.weights.slab_bytes, nullptr, nullptr, p_.weights.data, 0, 0, 0};

 private:
  void load_block(int64_t block) {
    block_ = block;
    group_ = block % plan_.groups;
    const int64_t place = block / plan_.groups, index = place / plan_.blocks;
    const Phase& phase = plan_.phases[index];
    layout_ = &plan_.layouts[index];
    const bool is_new_place = std::exchange(place_, place) != place;
    if (is_new_place) {
      const int64_t first = place % plan_.blocks * plan_.block_rows;
      rows_ = std::clamp<int64_t>(phase.rows - first, 0, plan_.block_rows);
      line_count_ = plan_.phases.lines(phase, first, rows_, lines_);
      for (int i = 0; i < line_count_; ++i) plan_.phases.output_pixels(phase, lines_[i], pixels_);
      find_samples(p_, pixels_, rows_, samples_);
    }
    gather(is_new_place);
    finish_panel();
  }

  void gather(bool is_new_place) {
    const bool is_new_layout = std::exchange(cleared_for_, layout_) != layout_ || overwrites_panel_;
    if (is_new_layout && layout_->has_gaps) {
      std::fill_n(panel_.data(), (plan_.ones_rows + plan_.block_rows) * plan_.pitch, 0);
    }
    for (const PanelLayout::Piece& piece : layout_->pieces) {
      if (!is_new_layout || !plan_.ones_rows) break;
      std::fill_n(&panel_[piece.position], int64_t{piece.taps} * piece.channels, 1);
    }
    if (is_new_place || overwrites_panel_ || p_.x_encoding.zeros.channel_stride) {
      gather_.prepare(lines_, line_count_, *layout_, group_ * p_.group_in);
    }
    gather_.copy(group_ * p_.group_in);
  }

  void start_tile(int tile, int begin, int end) {
    tile_ = tile;
    slabs_ = ceil_div(end - tile, kSlab);
    channels_ = {begin, end - begin, group_ * p_.group_in};
    weights_ = p_.weights.data + tile / kSlab * p_.weights.slab_bytes;
    plan_prefetch();
    run_tile();
  }

  // Spreads the loads of the next tile's weights over the passes through this one's. A single pass
  // already keeps the memory busy.
  void plan_prefetch() {
    const int64_t tile_bytes = kTileSlabs * p_.weights.slab_bytes;
    const int64_t all_bytes = ceil_div<int64_t>(p_.out_channels, kSlab) * p_.weights.slab_bytes;
    const int passes = ceil_div(plan_.ones_rows + rows_, kShortRows);
    depth_.fetched = weights_ - p_.weights.data + tile_bytes;
    depth_.fetch_end =
        passes > 1 && tile_bytes > 8192 ? std::min(depth_.fetched + tile_bytes, all_bytes) : 0;
    depth_.fetch_bytes = ceil_div(kTileSlabs * kBlockBytes / kCacheLine, passes) * kCacheLine;
  }

  Gather<Term> gather_{p_, plan_.phases, panel_row(0), plan_.pitch};
  // A block's place is its phase and rows, which the groups share.
  int64_t block_ = -1, place_ = -1;
  const PanelLayout* cleared_for_ = nullptr;
  int line_count_ = 0;
  Line lines_[kMostBlockRows];
};

template <typename TypedWorker>
struct PanelJob final : PanelPlan {
  using PanelPlan::PanelPlan;
  std::unique_ptr<Worker> worker() const override { return std::make_unique<TypedWorker>(*this); }
};

}  // namespace
}  // namespace jq::cpu
