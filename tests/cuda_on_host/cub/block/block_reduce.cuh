// CUB's block-wide sum, promising no more than CUB does: only thread 0 gets the result, and the
// storage may not be used again before a barrier.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

namespace cub {

template <class T, int kSize>
class BlockReduce {
 public:
  struct TempStorage {
    T terms[kSize];
  };

  explicit BlockReduce(TempStorage& storage) : terms_(storage.terms) {}

  T Sum(T term) {
    terms_[threadIdx.x] = term;
    __syncthreads();
    if (threadIdx.x == 0) return sum(0, kSize);
    std::memset(&term, 0xff, sizeof term);  // NaN.
    return term;
  }

 private:
  T sum(int first, int count) const {
    return count == 1 ? terms_[first] : sum(first, count / 2) + sum(first + count / 2, count - count / 2);
  }

  T* terms_;
};

}  // namespace cub
