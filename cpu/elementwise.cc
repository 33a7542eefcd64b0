// The CPU handlers of the elementwise ops.
#include "common/elementwise/decode.h"
#include "common/elementwise/table.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"

namespace jq::cpu {
namespace {

// Several independent jobs as one.
class Jobs final : public Job {
 public:
  void add(std::unique_ptr<Job> job) {
    tasks += job->tasks;
    threads = std::max(threads, job->threads);
    ends_.push_back(tasks);
    parts_.push_back(std::move(job));
  }

  std::unique_ptr<Worker> worker() const override { return std::make_unique<Runner>(*this); }

 private:
  struct Runner final : Worker {
    explicit Runner(const Jobs& jobs) : jobs(jobs) {}
    void run(int64_t task) override {
      const auto end = std::upper_bound(jobs.ends_.begin(), jobs.ends_.end(), task);
      const Job& part = *jobs.parts_[end - jobs.ends_.begin()];
      part.worker()->run(task - (*end - part.tasks));
    }
    const Jobs& jobs;
  };

  std::vector<std::unique_ptr<Job>> parts_;
  std::vector<int64_t> ends_;
};

std::unique_ptr<Job> plan_table(const Map& map, uint8_t* table, int threads) {
  for (int index = 0; index < kTableSize; ++index) table[index] = table_entry(map, index);
  const auto look_up_range = [map, table](int64_t begin, int64_t end) {
    const Map own = map;  // which no store can alias
    int64_t i = 16 * begin;
    for (end = std::min(16 * end, own.count); i + 16 <= end; i += 16) {
      Words<4> a, b;
      load_words<4>(a, static_cast<const char*>(own.data[kA]) + i);
      load_words<4>(b, static_cast<const char*>(own.data[kB]) + i);
      store_words(static_cast<char*>(own.data[kResult]) + i, look_up(table, a, b));
    }
    for (; i < end; ++i) look_up_element(table, own, i);
  };
  return range_job(ceil_div<int64_t>(map.count, 16), 2.0 * map.count, threads, look_up_range);
}

ffi::Future map(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                ElementwiseAttributes attributes) {
  return handle("jaxquant_map", pool, [&](int threads) {
    const Map map = decode_map(decode_tensors(args, results, attributes), attributes);
    const KernelName kernel(attributes.kernel);
    if (kernel.family != "map_table" || !can_tabulate(map)) return kernel.set->map(map, threads);
    return plan_table(map, static_cast<uint8_t*>(workspace(results, 1, kTableSize)), threads);
  });
}

ffi::Future concatenate(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                        ElementwiseAttributes attributes) {
  return handle("jaxquant_concatenate", pool, [&](int threads) {
    const auto maps = decode_concatenation(decode_tensors(args, results, attributes), attributes);
    const KernelName kernel(attributes.kernel);
    auto jobs = std::make_unique<Jobs>();
    for (const Map& map : maps) jobs->add(kernel.set->map(map, threads));
    return jobs;
  });
}

ffi::Future pool(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                 ElementwiseAttributes attributes) {
  return handle("jaxquant_pool", pool, [&](int threads) {
    const Pool p = decode_pool(decode_tensors(args, results, attributes), attributes);
    return KernelName(attributes.kernel).set->pool(p, threads);
  });
}

ffi::Future quantize_dynamic(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::RemainingRets results,
                             bool symmetric, std::string_view kernel) {
  return handle("jaxquant_quantize_dynamic", pool, [&](int threads) {
    const DynamicRows p = decode_dynamic(x, results, symmetric);
    return KernelName(kernel).set->dynamic(p, threads);
  });
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs<ElementwiseAttributes>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_map, map, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_concatenate, concatenate, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_pool, pool, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxquant_quantize_dynamic, quantize_dynamic,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingRets()
                                  .Attr<bool>("symmetric")
                                  .Attr<std::string_view>("kernel"));

}  // namespace jq::cpu
