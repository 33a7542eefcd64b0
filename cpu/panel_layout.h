// Where a phase's terms lie in a row of the panel, the tile of input that the GEMM reads.
//
// The packed weights come in blocks of 256 bytes: a slab's 16 channels by 16 terms, or by 32 terms
// of four bits. A row mirrors the blocks that each scale group touches. Terms of those blocks that
// belong to another tap or group, or to none, are gaps, and hold 0.
#pragma once

#include "cpu/phases.h"

namespace jq::cpu {

constexpr int kBlockBytes = 256;

constexpr int block_terms(int bits) { return kBlockBytes * 8 / (kSlab * bits); }

struct PanelLayout {
  // Terms that are neighbours both in the input and in the row.
  struct Piece {
    Tap tap;       // the first, with the `end` of the last
    int taps;      // along the last axis
    int channel;   // within the convolution's group
    int channels;  // of each tap
    int64_t position;
  };

  // Blocks that are neighbours in a slab.
  struct Run {
    int64_t begin, end;
  };

  // The terms under one weight scale.
  struct Sum {
    int64_t first_run, runs;
    int64_t position, length;
    int64_t terms;  // without the gaps
  };

  PanelLayout(const Problem& problem, const Phase& phase);

  std::vector<Piece> pieces;
  std::vector<Run> runs;
  std::vector<Sum> sums;
  int64_t length = 0;
  bool has_gaps = false;

 private:
  int64_t place(Sum& sum, int64_t first_term, int terms, int block);
  void add_piece(const Piece& piece, int pixel_channels);
};

}  // namespace jq::cpu
