// The CPU handler of the contraction.
#include "common/decode.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"

namespace jq::cpu {
namespace {

ffi::Future contract(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
                     ContractionAttributes attributes) {
  return handle("jaxquant_contraction", pool, [&](int threads) {
    const Problem problem = ContractionDecoder(args, attributes).decode(*out);
    const KernelName kernel(attributes.kernel);
    if (problem.winograd.gain) {
      require(kernel.family == "winograd" && kernel.set->winograd, attributes.kernel,
              " cannot take Winograd weights");
      return kernel.set->winograd(problem, threads);
    }
    if (kernel.family == "exact_winograd") return kernel.set->exact_winograd(problem, threads);
    if (kernel.family == "blocks") return kernel.set->blocks(problem, threads);
    if (kernel.family == "depthwise") return kernel.set->depthwise(problem, threads);
    if (kernel.family == "narrow") return kernel.set->narrow(problem, threads);
    require(kernel.family == "gemm", "no kernel is named ", attributes.kernel);
    return kernel.set->gemm(problem, threads);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_contraction, contract,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attrs<ContractionAttributes>());

}  // namespace jq::cpu
