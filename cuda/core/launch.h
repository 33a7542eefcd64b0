// The tensor-core kernels, found by name.
#pragma once

#include <cuda.h>

#include <string_view>

#include "common/tiling.h"
#include "cuda/runtime.h"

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

struct CoreKernel {
  KernelShape shape;
  const void* function;
  void (*allow_shared_memory)();
};

// Each generated source file calls this as the module loads.
bool register_core_kernel(std::string_view name, const CoreKernel& kernel);

void launch_core(std::string_view name, const Problem& problem, const int32_t* schedule,
                 size_t words, cudaStream_t stream);

}  // namespace jq
