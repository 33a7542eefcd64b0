#include <nanobind/nanobind.h>

#include "cuda/runtime.h"
#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_contraction);

NB_MODULE(_cuda, module) {
  const auto add = [&](const char* name, XLA_FFI_Handler* handler) {
    module.attr(name) = nanobind::capsule(reinterpret_cast<void*>(handler));
  };
  add("jaxquant_contraction", jaxquant_contraction);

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
