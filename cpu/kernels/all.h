// Every vectorised kernel, compiled once for each instruction set; see cpu/isa/prelude.h.
#pragma once

#include "cpu/kernels/blocks.h"
#include "cpu/kernels/depthwise.h"
#include "cpu/kernels/dynamic.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/map.h"
#include "cpu/kernels/narrow.h"
#include "cpu/kernels/pool.h"
#include "cpu/kernels/winograd.h"

// A program that was exported on AVX2 can name `exact_winograd` on any set; the others pass the
// GEMM, whose results are the same.
#define JQ_KERNELS(name, exact_winograd)                                    \
  {name,          plan_gemm,      plan_depthwise, plan_narrow, plan_blocks, \
   plan_winograd, exact_winograd, plan_map,       plan_pool,   plan_dynamic}
