// Integer sums that skip the blocks of weights that are 0.
//
// Each list of blocks names terms of its own, so pixels go along the lanes: the panel is transposed
// into chunks in which a term is one vector. The gather and the epilogue are the GEMM's.
#pragma once

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/segments.h"

namespace jq::cpu {
namespace {

constexpr int kChunkRows = sizeof(I32) / sizeof(Code), kSegmentRows = kChunkRows / kSegments;
constexpr int kQuad = 4;    // entries whose codes lie together, channel after channel
constexpr int kSlack = 64;  // entries at the end that are never used, so that copies may overshoot

// The weights' side of `dot`.
using WideCode = std::make_signed_t<Code>;

template <int kHeight>
class BlocksWorker final : public GemmWorker<Code> {
 public:
  explicit BlocksWorker(const PanelPlan& plan)
      : GemmWorker(plan),
        chunks_(plan.block_rows / kChunkRows * plan.pitch),
        offsets_(kLists * plan.pitch + kSlack),
        codes_((kLists * plan.pitch + kSlack) * kHeight),
        block_sums_(sums_size()) {
    std::fill_n(block_sums_.data(), sums_size(), 0);
  }

 private:
  static constexpr int kLists = kTileChannels / kHeight;

  // A pass takes an equal share of each list. Lists are in order, so those shares name about the
  // same terms, which stay in the first-level cache. The second level is quick enough for vectors
  // that fill a cache line and serve four channels.
  static constexpr int kPassBytes = 16 << 10;
  static constexpr int kMostPasses = sizeof(I32) == kCacheLine && kHeight == 4 ? 1 : 32;

  // With the sums of the weights first, and a last row as in kStripSize.
  int sums_size() const { return (plan_.ones_rows + plan_.block_rows + 1) * kTileChannels; }

  void finish_panel() override {
    const int64_t pitch = plan_.pitch, length = layout_->length;
    const int rows = ceil_div(rows_, kChunkRows) * kChunkRows;
    std::fill(panel_row(rows_), panel_row(rows), 0);
    for (int row = 0; row < rows; row += kSegmentRows) {
      const Code* from = panel_row(row);
      Code* to = reinterpret_cast<Code*>(&chunks_[row / kChunkRows * pitch]) + row % kChunkRows;
      for (int64_t term = 0; term < length; term += kChunkRows) {
        I32 square[kSegmentRows];
        JQ_UNROLL_ALL
        for (int i = 0; i < kSegmentRows; ++i) square[i] = read<I32>(from + i * pitch + term);
        zip_all<Code>(square);
        JQ_UNROLL_ALL
        for (int i = 0; i < kSegmentRows; ++i) {
          write_segments(to + (term + i) * kChunkRows, kSegmentRows * kChunkRows, square[i]);
        }
      }
    }
  }

  void run_tile() override {
    const int first = (channels_.first - tile_) / 4 * 4;
    const int end = ceil_div(channels_.first + channels_.count - tile_, 4) * 4;
    const int64_t chunk_bytes = layout_->length * sizeof(I32);
    passes_ = std::clamp<int64_t>(ceil_div<int64_t>(chunk_bytes, kPassBytes), 1, kMostPasses);
    starts_[first / kHeight][0] = 0;
    for (int list = first / kHeight; list < end / kHeight; ++list) load_list(list);
    for (int row = 0; row < rows_; row += kChunkRows) {
      const I32* chunk = &chunks_[row / kChunkRows * plan_.pitch];
      int32_t* sums = &block_sums_[(plan_.ones_rows + row) * kTileChannels];
      for (int pass = 0; pass < passes_; ++pass) {
        for (int channel = first; channel < end; channel += 4) {
          multiply_four(reinterpret_cast<const char*>(chunk), channel, pass, sums + channel);
        }
      }
    }
    GemmWorker::run_tile();
  }

  const int32_t* multiply_strip(int top, int, int) override {
    return &block_sums_[top * kTileChannels];
  }

  // Copies the entries of this phase's taps, with each term as its offset in a chunk. The index is
  // a leaf that callers can replace, so nothing in it is trusted as an address.
  void load_list(int list) {
    constexpr int kFields = 1 + kHeight;
    const Blocks& blocks = p_.blocks;
    const int32_t* table =
        blocks.table + (int64_t{tile_} / kHeight + list) * (p_.taps() + 1) * kFields;
    const int block = block_terms(p_.weights.bits), tap_pitch = p_.weights.tap_pitch;
    const int usable = blocks.capacity - kSlack;
    uint32_t weight_sums[kHeight] = {};
    int position = 0, next = starts_[list][0];
    for (const PanelLayout::Run& run : layout_->runs) {
      const int term = run.begin * block, terms = (run.end - run.begin) * block;
      const int32_t* begin = table + term / tap_pitch * kFields;
      const int32_t* end = table + ceil_div(term + terms, tap_pitch) * kFields;
      const int first = std::clamp(begin[0], 0, usable);
      const int count = std::min(std::clamp(end[0], first, usable) - first, terms) / kQuad * kQuad;
      copy_entries(first, count, next, position - term);
      for (int i = 0; i < kHeight; ++i) weight_sums[i] += uint32_t(end[1 + i]) - begin[1 + i];
      position += terms;
      next += count;
    }
    const int start = starts_[list][0], share = (next - start) / kQuad * 256 / passes_;
    for (int pass = 1; pass < passes_; ++pass)
      starts_[list][pass] = start + pass * share / 256 * kQuad;
    starts_[list][passes_] = starts_[list + 1][0] = next;
    if (plan_.ones_rows) memcpy(&block_sums_[list * kHeight], weight_sums, sizeof(weight_sums));
  }

  JQ_ALWAYS_INLINE void copy_entries(int64_t first, int count, int next, int shift) {
    const uint8_t* terms = p_.blocks.entries + 2 * first;
    const uint8_t* codes = p_.blocks.entries + 2 * int64_t{p_.blocks.capacity} + first * kHeight;
    const U32 last = U32(splat(static_cast<int32_t>(layout_->length - 1)));
    int32_t* offsets = &offsets_[next];
    WideCode* wide = &codes_[int64_t{next} * kHeight];
    for (int i = 0; i < count; i += kWidth) {
      const U32 place = U32(widen(read<U16>(terms + 2 * i)) + shift);
      write(offsets + i, (place < last ? place : last) * uint32_t{sizeof(I32)});
    }
    for (int i = 0; i < count * kHeight; i += kChunkRows) {
      const auto narrow = read<Vector<int8_t, kChunkRows>>(codes + i);
      write(wide + i, __builtin_convertvector(narrow, Vector<WideCode, kChunkRows>));
    }
  }

  // Adds one list's products to `sums[pixels][channel]`, from `channel` on.
  JQ_ALWAYS_INLINE void add_list(const char* chunk, const int* range, int channel,
                                 I32 (&sums)[kLaneTerms][4]) const {
    const int32_t *offsets = &offsets_[range[0]], *end = &offsets_[range[1]];
    const WideCode* codes = &codes_[int64_t{range[0]} * kHeight];
    for (; offsets != end; offsets += kQuad, codes += kQuad * kHeight) {
      JQ_UNROLL_ALL
      for (int step = 0; step < kQuad; step += kLaneTerms) {
        I32 x[kLaneTerms];
        JQ_UNROLL_ALL
        for (int i = 0; i < kLaneTerms; ++i) x[i] = read<I32>(chunk + offsets[step + i]);
        zip_all<Code>(x);
        JQ_UNROLL_ALL
        for (int c = 0; c < kHeight; ++c) {
          const I32 weights = splat(read<int32_t>(codes + c * kQuad + step));
          JQ_UNROLL_ALL
          for (int i = 0; i < kLaneTerms; ++i) {
            sums[i][channel + c] = dot(sums[i][channel + c], x[i], weights);
          }
        }
      }
    }
  }

  // Four channels of a chunk, which the last pass writes as rows of kTileChannels.
  __attribute__((noinline)) void multiply_four(const char* chunk, int channel, int pass,
                                               int32_t* out) {
    I32* partial = &partial_sums_[channel * kLaneTerms];
    I32 sums[kLaneTerms][4];
    JQ_UNROLL_ALL
    for (int i = 0; i < 4 * kLaneTerms; ++i) sums[i / 4][i % 4] = pass ? partial[i] : I32{};
    JQ_UNROLL_ALL
    for (int i = 0; i < 4 / kHeight; ++i)
      add_list(chunk, &starts_[channel / kHeight + i][pass], i, sums);
    if (pass + 1 < passes_) {
      JQ_UNROLL_ALL
      for (int i = 0; i < 4 * kLaneTerms; ++i) partial[i] = sums[i / 4][i % 4];
      return;
    }
    JQ_UNROLL_ALL
    for (int i = 0; i < kLaneTerms; ++i) {
      zip_all<int32_t>(sums[i]);
      JQ_UNROLL_ALL
      for (int row = 0; row < 4; ++row) {
        write_segments(out + (4 * i + row) * kTileChannels, kSegmentRows * kTileChannels,
                       sums[i][row]);
      }
    }
  }

  I32 partial_sums_[kTileChannels * kLaneTerms];
  Scratch<I32> chunks_;  // [chunk, pitch]
  // The tile's lists.
  int passes_ = 1, starts_[kLists + 1][kMostPasses + 1];
  Scratch<int32_t> offsets_;
  Scratch<WideCode> codes_;
  Scratch<int32_t> block_sums_;
};

template <int kHeight>
std::unique_ptr<Job> plan_blocks_of(const Problem& p, int threads) {
  return std::make_unique<PanelJob<BlocksWorker<kHeight>>>(p, threads, sizeof(Code),
                                                           needs_weight_sums(p), kChunkRows);
}

std::unique_ptr<Job> plan_blocks(const Problem& p, int threads) {
  require(p.blocks.table && p.blocks.capacity >= kSlack && !is_compact(p.group_in),
          "these weights have no index of blocks");
  require(is_code(p.x_type) && !p.w_unit, "skipping blocks takes codes and one plain scale");
  require_exact_sums(p);
  return p.blocks.height == 4 ? plan_blocks_of<4>(p, threads) : plan_blocks_of<1>(p, threads);
}

}  // namespace
}  // namespace jq::cpu
