// What an instruction set's file includes before it switches the compiler's target.
//
// Shared inline functions must be declared outside that region: the linker keeps one copy of each,
// which every processor has to be able to run. For the same reason all of cpu/kernels/ is in an
// unnamed namespace, and includes no header from outside its folder.
//
// The file then defines these, and includes cpu/kernels/all.h:
//   kWidth            32-bit lanes in a vector
//   kAccumulators     vectors of sums that a micro-kernel can keep in registers
//   Code, kCodeShift  the type in which `dot` takes input, and what it adds to an int8 code
//   load_weights      of the block's `step`th 32 bits of terms, one vector: the signed bytes of one
//                     channel in each lane, widened as Code is. If a slab takes several vectors,
//                     its even channels come first.
//   dot               adds to each lane the products of its codes and weights
//   multiply_add      on floats, and on whole numbers that fit 16 bits
//   at_least, at_most bounds that let NaN through
//   nearest           rounds half to even, for results that fit 22 bits
//   round_to_bytes    rounds kPacked vectors that fit 32 bits, adds a number and saturates to int8
//   nibble_to_float   the signed four bits from a given one on
//   widen, narrow_to_bytes, narrow_to_halves, from_float16, to_float16
//   write_segments    stores each 16 bytes of a vector so many elements after those before
//   load_first, store_first   the first bytes of a vector, touching no other memory
#pragma once

#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "common/require.h"
#include "cpu/instruction_sets.h"
#include "cpu/panel_layout.h"

#define JQ_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define JQ_UNROLL_ALL JQ_PRAGMA(GCC unroll 16)
#define JQ_ALWAYS_INLINE inline __attribute__((always_inline))

#ifdef __clang__
#define JQ_BEGIN_TARGET(features) \
  JQ_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JQ_END_TARGET JQ_PRAGMA(clang attribute pop)
#else
#define JQ_BEGIN_TARGET(features) JQ_PRAGMA(GCC push_options) JQ_PRAGMA(GCC target(features))
#define JQ_END_TARGET JQ_PRAGMA(GCC pop_options)
#endif
