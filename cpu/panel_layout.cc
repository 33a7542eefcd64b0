#include "cpu/panel_layout.h"

namespace jq::cpu {

PanelLayout::PanelLayout(const Problem& p, const Phase& phase) {
  sums.reserve(p.scale_groups);
  pieces.reserve(p.scale_groups * phase.taps.size());
  for (int group = 0; group < p.scale_groups; ++group) {
    const int channel = group * p.group_size;
    const int channels = std::min(p.group_size, p.group_in - channel);
    Sum sum{static_cast<int64_t>(runs.size()), 0, length, 0, 0};
    for (const Tap& tap : phase.taps) {
      if (channels == 0) break;
      const int64_t position = place(sum, tap.weight * p.weights.tap_pitch + channel, channels,
                                     block_terms(p.weights.bits));
      add_piece({tap, 1, channel, channels, position}, p.in_channels);
    }
    sum.length = length - sum.position;
    has_gaps |= sum.terms != sum.length;
    sums.push_back(sum);
  }
}

// Extends the row by the blocks that some terms touch, and returns the position of the first term.
int64_t PanelLayout::place(Sum& sum, int64_t first_term, int terms, int block) {
  const int64_t begin = first_term / block, end = ceil_div<int64_t>(first_term + terms, block);
  if (sum.runs == 0 || begin > runs.back().end) {
    runs.push_back({begin, begin});
    ++sum.runs;
  }
  length += (end - runs.back().end) * block;
  runs.back().end = end;
  sum.terms += terms;
  return length - (end * block - first_term);
}

// Taps with few channels are joined, since a copy of a few bytes costs as much as one of a vector.
void PanelLayout::add_piece(const Piece& piece, int pixel_channels) {
  constexpr int kFewChannels = 32;
  if (!pieces.empty() && piece.channels == pixel_channels && piece.channels <= kFewChannels) {
    Piece& last = pieces.back();
    const int64_t *from = last.tap.offset, *to = piece.tap.offset;
    if (to[0] == from[0] && to[1] == from[1] && to[2] == from[2] + last.taps &&
        piece.position == last.position + int64_t{last.taps} * last.channels) {
      ++last.taps;
      last.tap.end = piece.tap.end;
      return;
    }
  }
  pieces.push_back(piece);
}

}  // namespace jq::cpu
