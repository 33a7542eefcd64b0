// The kernels of `jaxquant/kernels/table.py`, found by name.
#pragma once

#include <string_view>

#include "common/kernel_shape.h"
#include "cuda/runtime.h"

namespace jq {

struct TableKernel {
  KernelShape shape;
  const void* function;
  void (*allow_shared_memory)();

  void launch(void* argument, dim3 blocks, dim3 cluster, int threads, size_t shared_bytes,
              cudaStream_t stream) const;
};

// Each generated source file calls this as the module loads.
bool register_kernel(std::string_view name, const TableKernel& kernel);

void launch_kernel(std::string_view name, const Problem& problem, const int32_t* schedule,
                   size_t words, cudaStream_t stream);

}  // namespace jq
