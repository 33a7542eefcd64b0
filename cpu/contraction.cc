// The portable CPU handler of the contraction.
#include "common/decode.h"
#include "common/direct.h"
#include "cpu/parallel.h"

namespace jq {
namespace {

ffi::Future contract(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
                     ContractionAttributes attributes) {
  Problem problem;
  ffi::Error error = guarded("jaxquant_contraction", [&] {
    require(attributes.kernel == "cpu_direct", "no kernel is named ", attributes.kernel);
    problem = ContractionDecoder(args, attributes).decode(*out);
  });
  if (error.failure()) return failed(std::move(error));
  return parallel_for(pool, out->element_count(), 256, [problem](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) contract_element(problem, index);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_contraction, contract,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attrs<ContractionAttributes>());

}  // namespace jq
