// The CUDA handlers of the elementwise ops.
#include "common/elementwise/decode.h"
#include "common/elementwise/table.h"
#include "cuda/elementwise/launch.h"

namespace jq {
namespace {

ffi::Error map(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results,
               ElementwiseAttributes attributes) {
  return guarded("jaxquant_map", [&] {
    const Map map = decode_map(decode_tensors(args, results, attributes), attributes);
    if (map.count == 0) return;
    // Only here is it known whether the buffers are aligned well enough for the table.
    if (attributes.kernel != "cuda_map_table" || !can_tabulate(map)) return launch_map(map, stream);
    launch_table(map, static_cast<uint8_t*>(workspace(results, 1, kTableSize)), stream);
  });
}

ffi::Error concatenate(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                       ElementwiseAttributes attributes) {
  return guarded("jaxquant_concatenate", [&] {
    const auto tensors = decode_tensors(args, results, attributes);
    for (const Map& map : decode_concatenation(tensors, attributes)) {
      if (map.count) launch_map(map, stream);
    }
  });
}

ffi::Error pool(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                ElementwiseAttributes attributes) {
  return guarded("jaxquant_pool", [&] {
    const Pool pool = decode_pool(decode_tensors(args, results, attributes), attributes);
    if (pool.map.count) launch_pool(pool, stream);
  });
}

ffi::Error quantize_dynamic(cudaStream_t stream, ffi::AnyBuffer x, ffi::RemainingRets results,
                            bool symmetric, std::string_view kernel) {
  return guarded("jaxquant_quantize_dynamic", [&] {
    const DynamicRows rows = decode_dynamic(x, results, symmetric);
    if (rows.rows == 0) return;
    void* partials = nullptr;
    if (kernel == "cuda_dynamic_grid") {
      partials = workspace(results, rows.zeros ? 3 : 2, kMaxPartials * sizeof(Reach));
    }
    launch_dynamic(rows, static_cast<Reach*>(partials), stream);
  });
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs<ElementwiseAttributes>();
}

constexpr auto kCapturable = ffi::Traits::kCmdBufferCompatible;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_map, map, binding(), {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_concatenate, concatenate, binding(), {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_pool, pool, binding(), {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_quantize_dynamic, quantize_dynamic,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingRets()
                                  .Attr<bool>("symmetric")
                                  .Attr<std::string_view>("kernel"),
                              {kCapturable});

}  // namespace jq
