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
constexpr int kAhead = 8;
constexpr int64_t kElementsPerBlock = kAhead * kThreads;
constexpr int64_t kBlocks = 1024;  // About as many as a large GPU holds at once.
constexpr int64_t kFewRows = 2;    // As a loss has. Each of them gets the whole of a block.

// The sum is valid in thread 0.
template <class A>
__device__ Sums<A> block_sum(Sums<A> mine) {
  using Reduce = cub::BlockReduce<Sums<A>, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const Sums<A> sums = Reduce(storage).Sum(mine);
  __syncthreads();  // The next call reuses the storage.
  return sums;
}

// Calls use(i, row(i)) over one block's share of a row that `parts` blocks walk together. The reads come
// in groups, ahead of any write, so that they need not wait for one another.
template <class Row, class Use>
__device__ void walk(const Row& row, int64_t part, int64_t parts, const Use& use) {
  const int64_t stride = parts * kThreads;
  for (int64_t i = part * kThreads + threadIdx.x; i < row.size; i += kAhead * stride) {
    decltype(row(i)) results[kAhead];
#pragma unroll
    for (int k = 0; k < kAhead; ++k) results[k] = row(i + k * stride < row.size ? i + k * stride : i);
#pragma unroll
    for (int k = 0; k < kAhead; ++k) {
      if (i + k * stride < row.size) use(i + k * stride, results[k]);
    }
  }
}

template <class A, class Row>
__device__ Sums<A> sum_part(const Row& row, int64_t part, int64_t parts) {
  Sums<A> sums{};
  walk(row, part, parts, [&](int64_t, Sums<A> term) { sums = sums + term; });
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
  const int lanes = job.rows <= kFewRows ? kThreads : 1, lane = threadIdx.x % lanes;
  Sums<A> total{};
  for (int64_t r = threadIdx.x / lanes; r < job.rows; r += kThreads / lanes) {
    Sums<A> sums{};
    for (int64_t part = lane; part < per_row; part += lanes) sums = sums + parts[r * per_row + part];
    if (lanes > 1) sums = block_sum(sums);  // Every thread is then on the same row, so all come here.
    if (lane == 0) total.value += job.row(r).finish(sums);
  }
  total = block_sum(total);
  if (threadIdx.x == 0) job.finish(total.value);
}

template <class Job>
__global__ void __launch_bounds__(kThreads) map_parts(const Job job) {
  const auto row = job.row(blockIdx.x);
  walk(row, blockIdx.y, gridDim.y, [&](int64_t i, auto result) { row.write(i, result); });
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
    if (job.rows <= kFewRows && job.longest() <= 2 * kElementsPerBlock) {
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
