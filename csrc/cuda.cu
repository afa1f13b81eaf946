// Runs jobs on torch's current CUDA stream. Nothing here uses atomics or waits for the device, so
// results repeat bit for bit and every op can be captured in a graph.
#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>

#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "ops.h"

namespace relfast {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kElementsPerBlock = 8 * kThreads;
constexpr int64_t kBlocks = 1024;  // About as many as a large GPU holds at once.

// The sum is valid in thread 0.
template <class A>
__device__ Sums<A> block_sum(Sums<A> mine) {
  using Reduce = cub::BlockReduce<Sums<A>, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const Sums<A> sums = Reduce(storage).Sum(mine);
  __syncthreads();  // The next call reuses the storage.
  return sums;
}

// One block's share of a row that `parts` blocks walk together.
template <class A, class Row>
__device__ Sums<A> sum_part(const Row& row, int64_t part, int64_t parts) {
  Sums<A> sums{};
#pragma unroll 4
  for (int64_t i = part * kThreads + threadIdx.x; i < row.size; i += parts * kThreads) sums = sums + row(i);
  return block_sum(sums);
}

// A batch of logits is so small that the launch is the whole cost: one block does everything.
template <class Job, class A = typename Job::A>
__global__ void __launch_bounds__(kThreads) reduce_whole(const Job job) {
  A total = 0;
  for (int64_t r = 0; r < job.rows; ++r) {
    const auto row = job.row(r);
    const Sums<A> sums = sum_part<A>(row, 0, 1);
    if (threadIdx.x == 0) total += row.finish(sums);
  }
  if (threadIdx.x == 0) job.finish(total);
}

// The grid is rows by parts.
template <class Job, class A>
__global__ void __launch_bounds__(kThreads) reduce_parts(const Job job, Sums<A>* parts) {
  const Sums<A> sums = sum_part<A>(job.row(blockIdx.x), blockIdx.y, gridDim.y);
  if (threadIdx.x == 0) parts[int64_t(blockIdx.x) * gridDim.y + blockIdx.y] = sums;
}

template <class Job, class A>
__global__ void __launch_bounds__(kThreads) reduce_rows(const Job job, const Sums<A>* parts, int64_t per_row) {
  Sums<A> total{};
  for (int64_t r = threadIdx.x; r < job.rows; r += kThreads) {
    Sums<A> sums{};
    for (int64_t part = 0; part < per_row; ++part) sums = sums + parts[r * per_row + part];
    total.value += job.row(r).finish(sums);
  }
  total = block_sum(total);
  if (threadIdx.x == 0) job.finish(total.value);
}

template <class Job>
__global__ void __launch_bounds__(kThreads) map_parts(const Job job) {
  const auto row = job.row(blockIdx.x);
  const int64_t stride = int64_t(gridDim.y) * kThreads;
#pragma unroll 4
  for (int64_t i = int64_t(blockIdx.y) * kThreads + threadIdx.x; i < row.size; i += stride) row(i);
}

// The runtime is linked statically, so its errors are not the ones that torch's own checks see.
void check_launch() {
  const cudaError_t error = cudaGetLastError();
  STD_TORCH_CHECK(error == cudaSuccess, "a relfast kernel could not start: ", cudaGetErrorString(error));
}

class Cuda {
 public:
  explicit Cuda(const Tensor& like) : like_(like), guard_(like.get_device_index()) {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(like.get_device_index(), &stream));
    stream_ = static_cast<cudaStream_t>(stream);
  }

  template <class Job>
  void reduce(const Job& job) const {
    using A = typename Job::A;
    if (job.rows <= 2 && job.longest() <= 2 * kElementsPerBlock) {
      reduce_whole<<<1, kThreads, 0, stream_>>>(job);
    } else {
      const dim3 blocks = grid(job);
      // Torch's allocator is ordered by stream, so the scratch may be freed before the kernels run.
      const Tensor scratch = new_wide(like_, {job.rows, int64_t(blocks.y), 2});
      reduce_parts<<<blocks, kThreads, 0, stream_>>>(job, out<Sums<A>>(scratch));
      reduce_rows<<<1, kThreads, 0, stream_>>>(job, in<Sums<A>>(scratch), int64_t(blocks.y));
    }
    check_launch();
  }

  template <class Job>
  void map(const Job& job) const {
    map_parts<<<grid(job), kThreads, 0, stream_>>>(job);
    check_launch();
  }

 private:
  template <class Job>
  static dim3 grid(const Job& job) {
    STD_TORCH_CHECK(job.rows <= INT32_MAX, "too many samples for one launch");
    return dim3(job.rows, std::min(ceil_div(job.longest(), kElementsPerBlock), ceil_div(kBlocks, job.rows)));
  }

  const Tensor& like_;
  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
};

}  // namespace
}  // namespace relfast

STABLE_TORCH_LIBRARY_IMPL(relfast, CUDA, library) { relfast::register_ops<relfast::Cuda>(library); }
