// The code in common/ that the CUDA kernels are made of, one GPU thread after another. It is slow,
// and lets that code be tested without a GPU.
#include "common/direct.h"
#include "common/elementwise/walk.h"
#include "cpu/instruction_sets.h"

namespace jq::cpu {
namespace {

template <typename Item>
std::unique_ptr<Job> one_by_one(int64_t count, double cycles_each, int threads, Item item) {
  return range_job(count, count * cycles_each, threads, [item](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) item(index);
  });
}

std::unique_ptr<Job> plan_contraction(const Problem& p, int threads) {
  return one_by_one(p.out_pixels() * p.out_channels, 100 + 10.0 * p.taps() * p.group_in, threads,
                    [p](int64_t index) { contract_element(p, index); });
}

std::unique_ptr<Job> plan_map(const Map& map, int threads) {
  // Few steps keep what neighbouring threads share in the cache.
  constexpr int kSteps = 10;
  const auto walk = map.count ? plan_walk(map, INT64_MAX, kSteps) : std::nullopt;
  if (!walk) return one_by_one(map.count, 100, threads, [map](int64_t i) { map_element(map, i); });
  void (*run)(const Walk&, int64_t) = nullptr;
  with_walker(*walk, [&](auto walker) { run = decltype(walker)::run; });
  return one_by_one(walk->slabs * walk->threads, 1000, threads,
                    [run, walk = *walk](int64_t thread) { run(walk, thread); });
}

std::unique_ptr<Job> plan_pool(const Pool& p, int threads) {
  std::unique_ptr<Job> job;
  with_window(p, [&](auto empty) {
    job = one_by_one(p.map.count / empty.kChannels, 30.0 * p.taps(), threads,
                     [p, empty](int64_t group) {
                       auto window = empty;
                       window.gather(p, group * window.kChannels, 0, 1);
                       window.store(p, group * window.kChannels);
                     });
  });
  return job;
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

std::unique_ptr<Job> plan_dynamic(const DynamicRows& p, int threads) {
  void (*run)(const DynamicRows&, int64_t) = nullptr;
  with_float_type(p.x_type, [&](auto type) { run = quantize_row<decltype(type)::value>; });
  return one_by_one(p.rows, 10.0 * p.length, threads, [p, run](int64_t row) { run(p, row); });
}

}  // namespace

const InstructionSet kScalar{"scalar",         plan_contraction, plan_contraction, plan_contraction,
                             plan_contraction, nullptr,          plan_contraction, plan_map,
                             plan_pool,        plan_dynamic};

}  // namespace jq::cpu
