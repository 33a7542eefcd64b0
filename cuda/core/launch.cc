#include "cuda/core/launch.h"

#include <cudaTypedefs.h>

#include <unordered_map>

#include "common/make_plan.h"

namespace jq {
namespace {

auto& registry() {
  static std::unordered_map<std::string_view, CoreKernel> kernels;
  return kernels;
}

// Looked up at run time, so that the module imports where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  static const auto encoder = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "looking up cuTensorMapEncodeTiled");
    require(function, "the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  return encoder;
}

void describe_x(Launch& launch) {
  const Problem& p = launch.plan.problem;
  const cuuint32_t size = size_of(p.x_type), row_bytes = launch.plan.shared.row_bytes;
  const cuuint64_t shape[] = {static_cast<cuuint64_t>(p.in_channels),
                              static_cast<cuuint64_t>(p.in_pixels())};
  const cuuint64_t stride = shape[0] * size;
  const cuuint32_t box[] = {row_bytes / size, static_cast<cuuint32_t>(launch.plan.pixels)};
  const cuuint32_t steps[] = {1, 1};
  const auto type = size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const auto swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                         : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUresult status =
      tensor_map_encoder()(&launch.x_map, type, 2, const_cast<void*>(p.x), shape, &stride, box,
                           steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with error ", status);
}

}  // namespace

bool register_core_kernel(std::string_view name, const CoreKernel& kernel) {
  return registry().emplace(name, kernel).second;
}

void launch_core(std::string_view name, const Problem& problem, const int32_t* schedule,
                 size_t words, cudaStream_t stream) {
  const auto found = registry().find(name);
  require(found != registry().end(), "this build has no kernel named ", name);
  const CoreKernel& kernel = found->second;
  Launch launch{};
  PlanBuilder(launch.plan, problem, kernel.shape).build(schedule, words);
  const Plan& plan = launch.plan;
  if (plan.schedule.loader == Loader::kTma) describe_x(launch);
  kernel.allow_shared_memory();

  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(plan.schedule.split), 1, 1};
  const cudaLaunchConfig_t config{dim3(plan.blocks),
                                  dim3((kernel.shape.consumers + 1) * 128),
                                  static_cast<size_t>(plan.shared.total),
                                  stream,
                                  &cluster,
                                  plan.schedule.split > 1};
  void* arguments[] = {&launch};
  check(cudaLaunchKernelExC(&config, kernel.function, arguments), "launching the kernel");
}

}  // namespace jq
