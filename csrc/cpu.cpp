// Runs jobs on torch's CPU threads, in vectorised chunks.
#include <algorithm>
#include <vector>

#include "ops.h"

// A wheel must run on any x86-64, so the loops are built for three levels and chosen at load time.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define RELFAST_VECTORISED __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define RELFAST_VECTORISED
#endif

namespace relfast {
namespace {

// Chunks do not depend on the number of threads, so neither do the results.
constexpr int64_t kChunk = 2048;
constexpr int64_t kElementsPerThread = 32768;

template <class A, class Row>
RELFAST_VECTORISED Sums<A> sum_chunk(const Row row, int64_t begin, int64_t end) {
  A value = 0, slope = 0;
#pragma omp simd reduction(+ : value, slope)
  for (int64_t i = begin; i < end; ++i) {
    value += row(i).value;
    slope += row(i).slope;
  }
  return {value, slope};
}

template <class Row>
RELFAST_VECTORISED void map_chunk(const Row row, int64_t begin, int64_t end) {
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) row.write(i, row(i));
}

// Calls f(chunk, row, begin, end). Chunks are numbered row by row.
template <class Job, class F>
void for_chunks(const Job& job, const F& f) {
  const int64_t per_row = ceil_div(job.longest(), kChunk);
  const int64_t grain = kElementsPerThread / std::min(job.longest(), kChunk);
  torch::stable::parallel_for(0, job.rows * per_row, grain, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) {
      const auto row = job.row(chunk / per_row);
      const int64_t begin = chunk % per_row * kChunk;
      f(chunk, row, begin, std::min(begin + kChunk, row.size));
    }
  });
}

struct Cpu {
  explicit Cpu(const Tensor&) {}

  template <class Job>
  void reduce(const Job& job) const {
    using A = typename Job::A;
    const int64_t per_row = ceil_div(job.longest(), kChunk);
    std::vector<Sums<A>> parts(job.rows * per_row);
    for_chunks(job, [&](int64_t chunk, const auto& row, int64_t begin, int64_t end) {
      parts[chunk] = sum_chunk<A>(row, begin, end);
    });
    double total = 0;
    for (int64_t r = 0; r < job.rows; ++r) {
      Sums<double> sums{};
      for (int64_t chunk = r * per_row; chunk < (r + 1) * per_row; ++chunk) {
        sums = sums + Sums<double>{parts[chunk].value, parts[chunk].slope};
      }
      total += job.row(r).finish({A(sums.value), A(sums.slope)});
    }
    job.finish(A(total));
  }

  template <class Job>
  void map(const Job& job) const {
    for_chunks(job, [](int64_t, const auto& row, int64_t begin, int64_t end) { map_chunk(row, begin, end); });
  }
};

}  // namespace
}  // namespace relfast

STABLE_TORCH_LIBRARY_IMPL(relfast, CPU, library) { relfast::register_ops<relfast::Cpu>(library); }
