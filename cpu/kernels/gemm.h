// Any contraction, as products of a panel of gathered input with tiles of the packed weights.
//
// A task is a block of one phase's rows, one group, and some tiles of its channels. Integer sums
// need the sums of the weights, to remove the input's zero point; a row of ones at the top of the
// panel yields those at the cost of one more pixel.
#pragma once

#include "cpu/kernels/gather.h"
#include "cpu/kernels/requantize.h"

namespace jq::cpu {
namespace {

class GemmPlan : public Job {
 public:
  GemmPlan(const Problem& p, int available, int term_bytes) : problem(p), phases(p) {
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
    const Parameter<int32_t>& zeros = p.x_encoding.zeros;
    ones_rows = is_code(p.x_type) && (zeros.sample_stride || zeros.channel_stride ||
                                      p.x_encoding.zero(0, 0) != -code_shift(p.x_type));
    choose_threads(cycles, available);
    cut_into_tasks(pitch * term_bytes);
  }

  Problem problem;
  Phases phases;
  std::vector<PanelLayout> layouts;
  int groups = 0, tiles = 0;  // `tiles` is the most that a group has
  int64_t pitch = 0;
  int ones_rows = 0;
  int block_rows = 0, task_tiles = 0;
  int64_t blocks = 0, tile_ranges = 0;

 private:
  void cut_into_tasks(int64_t row_bytes) {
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
    blocks = ceil_div<int64_t>(rows, block_rows);
    task_tiles = ceil_div<int64_t>(tiles, ceil_div(wanted_tasks(), others * blocks));
    tile_ranges = ceil_div(tiles, task_tiles);
    tasks = others * blocks * tile_ranges;
  }
};

template <typename Term>
class GemmWorker final : public Worker {
 public:
  static constexpr bool kInteger = !std::is_same_v<Term, float>;
  using Sum = std::conditional_t<kInteger, int32_t, float>;

  explicit GemmWorker(const GemmPlan& plan)
      : plan_(plan),
        p_(plan.problem),
        is_affine_(p_.w_zero || p_.w_offset),
        may_requantize_(may_requantize(p_) && !is_affine_),
        panel_((plan.ones_rows + plan.block_rows) * plan.pitch),
        weight_sums_(plan.ones_rows ? int64_t{p_.scale_groups} * kTileChannels : 0),
        input_sums_(kInteger && is_affine_ ? int64_t{p_.scale_groups} * plan.block_rows : 0) {
    std::fill_n(sums_, kStripSize, 0);
  }

  void run(int64_t task) override {
    const int64_t block = task / plan_.tile_ranges;
    if (block != block_) load_block(block);
    const int64_t begin = int64_t{group_} * p_.group_out, end = begin + p_.group_out;
    int64_t tile =
        begin / kSlab * kSlab + task % plan_.tile_ranges * plan_.task_tiles * kTileChannels;
    for (int i = 0; i < plan_.task_tiles && tile < end && rows_; ++i, tile += kTileChannels) {
      run_tile(tile, std::max(tile, begin), std::min(tile + kTileChannels, end));
    }
  }

 private:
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
  }

  void gather(bool is_new_place) {
    const int64_t pitch = plan_.pitch;
    const int height = plan_.ones_rows + rows_;
    const bool interleaves = kInteger && p_.weights.bits == 4;
    const bool is_new_layout = std::exchange(cleared_for_, layout_) != layout_ || interleaves;
    if (is_new_layout && layout_->has_gaps) {
      std::fill_n(panel_.data(), (plan_.ones_rows + plan_.block_rows) * pitch, 0);
    }
    for (const PanelLayout::Piece& piece : layout_->pieces) {
      if (!is_new_layout || !plan_.ones_rows) break;
      std::fill_n(&panel_[piece.position], int64_t{piece.taps} * piece.channels, 1);
    }
    if (is_new_place || interleaves || p_.x_encoding.zeros.channel_stride) {
      gather_.prepare(lines_, line_count_, *layout_, group_ * p_.group_in);
    }
    gather_.copy(group_ * p_.group_in);
    if constexpr (kInteger) {
      for (int row = 0; row < rows_ && is_affine_; ++row) {
        sum_inputs(&panel_[(plan_.ones_rows + row) * pitch], row);
      }
      for (int row = 0; row < height && interleaves; ++row) {
        Term* terms = &panel_[row * pitch];
        for (Term* end = terms + layout_->length; terms < end; terms += block_terms(4)) {
          interleave<block_terms(4)>(terms, terms);
        }
      }
    }
  }

  // As the panel holds it.
  JQ_ALWAYS_INLINE int32_t input_zero(int64_t sample) const {
    return p_.x_encoding.zero(sample, group_ * p_.group_in) + code_shift(p_.x_type);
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

  // Computes the channels from `begin` to `end` of the tile that starts at `tile`.
  void run_tile(int tile, int begin, int end) {
    tile_ = tile;
    slabs_ = ceil_div(end - tile, kSlab);
    channels_ = {begin, end - begin, group_ * p_.group_in};
    weights_ = p_.weights.data + tile / kSlab * p_.weights.slab_bytes;
    plan_prefetch();
    if constexpr (kInteger) {
      if (may_requantize_ && requantizer_.prepare(p_, channels_)) return requantize_tile();
    }
    for (int top = 0; top < plan_.ones_rows + rows_; top += kStripRows) run_strip(top);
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

  void requantize_tile() {
    const int height = plan_.ones_rows + rows_;
    const Sum* sums = sums_ + (channels_.first - tile_);
    const auto zero = static_cast<uint32_t>(input_zero(0));
    for (int top = 0; top < height; top += kStripRows) {
      const int rows = std::min(kStripRows, height - top), skipped = top ? 0 : plan_.ones_rows;
      multiply_strip(top, rows, 0);
      for (int i = 0; skipped && i < channels_.columns(); ++i) {
        requantizer_.correct(i, I32(read<U32>(sums + i * kWidth) * zero));
      }
      requantizer_.run(sums + skipped * kTileChannels, pixels_ + top + skipped - plan_.ones_rows,
                       rows - skipped);
    }
  }

  void run_strip(int top) {
    const int height = std::min(kStripRows, plan_.ones_rows + rows_ - top);
    const int skipped = top ? 0 : plan_.ones_rows, first = top + skipped - plan_.ones_rows;
    const Rows rows{pixels_ + first, samples_ + first, height - skipped};
    const Sum* sums = sums_ + skipped * kTileChannels + (channels_.first - tile_);
    for (int group = 0; group < p_.scale_groups; ++group) {
      multiply_strip(top, height, group);
      if (skipped) memcpy(&weight_sums_[int64_t{group} * kTileChannels], sums_, 4 * kTileChannels);
      for (int i = 0; i < channels_.columns(); ++i)
        add_group(i, group, sums + i * kWidth, rows, first);
    }
    for (int i = 0; i < channels_.columns() && p_.epilogue.out_type != DType::kS32; ++i) {
      finish_column(p_, channels_.column(i), rows, totals_[i]);
    }
  }

  JQ_ALWAYS_INLINE void multiply_strip(int top, int height, int group) {
    const PanelLayout::Sum& sum = layout_->sums[group];
    const PanelLayout::Run* runs = layout_->runs.data() + sum.first_run;
    depth_.runs = runs;
    depth_.runs_end = runs + sum.runs;
    if (!kInteger && is_affine_) load_dequantization(group);
    multiply_(depth_, &panel_[top * plan_.pitch + sum.position], height, weights_, slabs_,
              dequantization_, sums_);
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
    F32* totals = totals_[index];
    const auto so_far = [&](int row) { return group ? totals[row] : F32{}; };
    if constexpr (!kInteger) {
      const F32 factor = is_affine_ ? splat(1.f) : scale;
      for (int row = 0; row < rows.count; ++row) {
        totals[row] = multiply_add(read<F32>(sums + row * kTileChannels), factor, so_far(row));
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
          totals[row] = multiply_add(to_float(centered(row)), scale, so_far(row));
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
          totals[row] = multiply_add(to_float(inputs), offset, total);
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
  F32 totals_[kColumns][kStripRows];
  Requantizer requantizer_;
  Dequantization dequantization_[kTileSlabs];

  const GemmPlan& plan_;
  const Problem& p_;
  const bool is_affine_, may_requantize_;
  const Multiply multiply_ = p_.weights.bits == 8 ? multiply_for<8>() : multiply_for<4>();
  Scratch<Term> panel_;
  Scratch<int32_t> weight_sums_, input_sums_;
  Gather<Term> gather_{p_, plan_.phases, panel_.data() + plan_.ones_rows * plan_.pitch,
                       plan_.pitch};

  // The block in the panel. Its place is its phase and rows, which the groups share.
  int64_t block_ = -1, place_ = -1;
  const PanelLayout *layout_ = nullptr, *cleared_for_ = nullptr;
  int group_ = 0, rows_ = 0, line_count_ = 0;
  Line lines_[kMostBlockRows];
  int64_t pixels_[kMostBlockRows], samples_[kMostBlockRows];

  // The tile at hand.
  int tile_ = 0, slabs_ = 0;
  Channels channels_{};
  const uint8_t* weights_ = nullptr;
  Depth depth_{plan_.pitch, p_.weights.slab_bytes, nullptr, nullptr, p_.weights.data, 0, 0, 0};
};

template <typename Term>
struct Gemm final : GemmPlan {
  Gemm(const Problem& p, int available) : GemmPlan(p, available, sizeof(Term)) {}
  std::unique_ptr<Worker> worker() const override {
    return std::make_unique<GemmWorker<Term>>(*this);
  }
};

std::unique_ptr<Job> plan_gemm(const Problem& p, int threads) {
  if (is_float(p.x_type)) return std::make_unique<Gemm<float>>(p, threads);
  const int64_t depth = int64_t{p.taps()} * std::min(p.group_size, p.group_in);
  require(depth <= 65536, "a sum of ", depth, " codes could overflow");
  return std::make_unique<Gemm<Code>>(p, threads);
}

}  // namespace
}  // namespace jq::cpu
