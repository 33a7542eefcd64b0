// Host-side helpers for launching kernels.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "common/require.h"

namespace jq {

inline void check(cudaError_t status, const char* what) {
  require(status == cudaSuccess, what, ": ", cudaGetErrorString(status));
}

// Of the device that XLA has made current.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

// Lets a kernel use all of the current device's shared memory. It costs a driver call only once
// for each device; two threads that race here set the same value.
template <auto Kernel>
void allow_all_shared_memory() {
  static std::atomic<uint64_t> devices_done{0};
  int device;
  check(cudaGetDevice(&device), "cudaGetDevice");
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (devices_done.load() & bit) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, Kernel), "cudaFuncGetAttributes");
  const int bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                    static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "cudaFuncSetAttribute");
  devices_done |= bit;
}

}  // namespace jq
