// The core kernel's parameters, and how it is launched.
#pragma once

#include <cuda.h>

#include "common/tiling.h"
#include "cuda/registry.h"

namespace jq {

struct TensorMaps {
  CUtensorMap x, codes;
  CUtensorMap scales[3];  // then zero points and offsets, as far as there are any
};

struct Launch {
  TensorMaps maps;
  Plan plan;
};

static_assert(sizeof(Launch) <= 4096, "kernel parameters are limited to 4 KB");

void launch_core(const TableKernel& kernel, const Problem& problem, const int32_t* schedule,
                 size_t words, cudaStream_t stream);

}  // namespace jq
