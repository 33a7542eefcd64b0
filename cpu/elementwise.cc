// The portable CPU handlers of the elementwise ops. They run the CUDA kernels' threads one by one.
#include <functional>

#include "common/elementwise/decode.h"
#include "common/elementwise/table.h"
#include "common/elementwise/walk.h"
#include "cpu/parallel.h"

namespace jq {
namespace {

// Independent tasks, numbered from 0.
struct Work {
  int64_t tasks = 0, grain = 1;
  std::function<void(int64_t)> run;
};

template <typename Plan>
ffi::Future schedule(const char* handler, ffi::ThreadPool& pool, Plan plan) {
  Work work;
  ffi::Error error = guarded(handler, [&] { work = plan(); });
  if (error.failure()) return failed(std::move(error));
  return parallel_for(pool, work.tasks, work.grain, [work](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) work.run(task);
  });
}

Work map_work(const Map& map) {
  if (map.count == 0) return {};
  // Few steps keep what neighbouring threads share in the cache.
  constexpr int kSteps = 10;
  const auto walk = plan_walk(map, INT64_MAX, kSteps);
  if (!walk) return {map.count, 4096, [map](int64_t index) { map_element(map, index); }};
  Work work{walk->slabs * walk->threads, 256};
  with_walker(*walk, [&](auto walker) {
    work.run = [walk = *walk](int64_t thread) { decltype(walker)::run(walk, thread); };
  });
  return work;
}

Work table_work(const Map& map, uint8_t* table) {
  for (int index = 0; index < kTableSize; ++index) table[index] = table_entry(map, index);
  return {ceil_div<int64_t>(map.count, 16), 4096, [map, table](int64_t vector) {
            const int64_t first = 16 * vector;
            if (first + 16 > map.count) {
              for (int64_t i = first; i < map.count; ++i) look_up_element(table, map, i);
              return;
            }
            Words<4> a, b;
            load_words<4>(a, static_cast<const char*>(map.data[kA]) + first);
            load_words<4>(b, static_cast<const char*>(map.data[kB]) + first);
            store_words(static_cast<char*>(map.data[kResult]) + first, look_up(table, a, b));
          }};
}

template <DType kType>
void quantize_row(const DynamicRows& p, int64_t row) {
  const RowChunks<kType> chunks(p, row);
  Reach reach{};
  for (int64_t i = 0; i < p.length; ++i) reach.include(load(p.x, kType, chunks.begin + i));
  const RowEncoding encoding(reach, p.symmetric, p.code_type);
  encoding.store(p, row);
  for (int64_t chunk = 0; chunk < chunks.count && encoding.is_usual(); ++chunk) {
    chunks.write(p, chunk, chunks.read(p, chunk), encoding);
  }
  chunks.write_rest(p, 0, 1, encoding);
}

ffi::Future map(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                ElementwiseAttributes attributes) {
  return schedule("jaxquant_map", pool, [&] {
    const Map map = decode_map(decode_tensors(args, results, attributes), attributes);
    if (attributes.kernel != "cpu_map_table" || !can_tabulate(map)) return map_work(map);
    return table_work(map, static_cast<uint8_t*>(workspace(results, 1, kTableSize)));
  });
}

ffi::Future concatenate(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                        ElementwiseAttributes attributes) {
  return schedule("jaxquant_concatenate", pool, [&] {
    const auto maps = decode_concatenation(decode_tensors(args, results, attributes), attributes);
    return Work{static_cast<int64_t>(maps.size()), 1, [maps](int64_t input) {
                  const Work work = map_work(maps[input]);
                  for (int64_t task = 0; task < work.tasks; ++task) work.run(task);
                }};
  });
}

ffi::Future pool(ffi::ThreadPool threads, ffi::RemainingArgs args, ffi::RemainingRets results,
                 ElementwiseAttributes attributes) {
  return schedule("jaxquant_pool", threads, [&] {
    const Pool p = decode_pool(decode_tensors(args, results, attributes), attributes);
    Work work;
    with_window(p, [&](auto empty) {
      work = {p.map.count / empty.kChannels, 256, [p, empty](int64_t group) {
                auto window = empty;
                window.gather(p, group * window.kChannels, 0, 1);
                window.store(p, group * window.kChannels);
              }};
    });
    return work;
  });
}

ffi::Future quantize_dynamic(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::RemainingRets results,
                             bool symmetric, std::string_view) {
  return schedule("jaxquant_quantize_dynamic", pool, [&] {
    const DynamicRows p = decode_dynamic(x, results, symmetric);
    Work work{p.rows, 1 + 16384 / (p.length + 1)};
    with_float_type(p.x_type, [&](auto type) {
      work.run = [p](int64_t row) { quantize_row<decltype(type)::value>(p, row); };
    });
    return work;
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

}  // namespace jq
