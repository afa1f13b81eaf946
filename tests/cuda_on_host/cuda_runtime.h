// As much of CUDA as csrc/cuda.cu uses, for a CPU. Blocks run one after another. Within a block each
// thread has a stack of its own, and runs until it reaches a barrier or returns.
#pragma once

#include <ucontext.h>

#include <array>
#include <cstdint>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
  dim3(unsigned across = 1, unsigned down = 1) : x(across), y(down) {}
  unsigned x, y;
};
inline dim3 gridDim, blockIdx, threadIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, kBadLaunch, kBarrierNotReachedByAll };

// A test sets this to switch on one of the faults that it has planted.
extern "C" {
__attribute__((visibility("default"))) int planted_fault = 0;
}

namespace host {

struct Thread {
  ucontext_t context;
  bool returned;
  alignas(16) char stack[1 << 15];
};

inline std::array<Thread, 1024> threads;
inline ucontext_t block;
inline std::function<void()> kernel;
inline cudaError_t error = cudaSuccess;

inline void start_thread() {
  kernel();
  threads[threadIdx.x].returned = true;
}

inline void run_block(unsigned size) {
  for (unsigned t = 0; t < size; ++t) {
    Thread& thread = threads[t];
    thread.returned = false;
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack;
    thread.context.uc_stack.ss_size = sizeof thread.stack;
    thread.context.uc_link = &block;
    makecontext(&thread.context, start_thread, 0);
  }
  unsigned waiting = size;
  while (waiting == size) {
    waiting = 0;
    // Thread 0 goes last, so the others overwrite what it has yet to read if a barrier is missing.
    for (unsigned t = size; t-- > 0;) {
      threadIdx = t;
      swapcontext(&block, &threads[t].context);
      if (!threads[t].returned) ++waiting;
    }
  }
  if (waiting > 0) error = kBarrierNotReachedByAll;
}

// Stands for `kernel<<<grid, size, bytes, stream>>>(...)`. The limits are those of every CUDA device.
inline void launch(dim3 grid, unsigned size, int, cudaStream_t, std::function<void()> call) {
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y < 1 || grid.y > 65535 || size > threads.size()) {
    error = kBadLaunch;
    return;
  }
  gridDim = grid;
  kernel = std::move(call);
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) run_block(size);
  }
}

struct DeviceGuard {
  explicit DeviceGuard(int) {}
};

}  // namespace host

inline void __syncthreads() { swapcontext(&host::threads[threadIdx.x].context, &host::block); }

inline cudaError_t cudaGetLastError() { return std::exchange(host::error, cudaSuccess); }

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == kBadLaunch ? "the launch is out of bounds" : "only some threads reached a barrier";
}

inline int aoti_torch_get_current_cuda_stream(int, void**) { return 0; }
