#include <nanobind/nanobind.h>

#include "common/handlers.h"
#include "cuda/runtime.h"

NB_MODULE(_cuda, module) {
  jq::export_handlers(module);

  module.def("describe_device", [](int device) {
    const auto get = [device](cudaDeviceAttr attribute) {
      int value;
      jq::check(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
      return value;
    };
    return nanobind::make_tuple(
        get(cudaDevAttrComputeCapabilityMajor) * 10 + get(cudaDevAttrComputeCapabilityMinor),
        get(cudaDevAttrMultiProcessorCount), get(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  });
}
