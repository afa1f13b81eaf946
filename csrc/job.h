// A job is a kernel's maths with no loop around it. cpu.cpp and cuda.cu supply the loops.
//
// Every job has `rows`, `longest()` and `row(r)`. A row has `size` and a call operator for element i.
//   map:    the call returns element i's result, and `row.write(i, result)` stores it.
//   reduce: the call returns element i's Sums. `row.finish(sums)` takes the row's total and returns
//           the row's share of the job's one scalar, which goes to `job.finish(total)`.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__CUDACC__)
#define RELFAST_INLINE __host__ __device__ __forceinline__
#elif defined(__GNUC__)
#define RELFAST_INLINE inline __attribute__((always_inline))
#else
#define RELFAST_INLINE inline
#endif

namespace relfast {

// Half precision is read as it is and computed on in float32.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class A>
struct Sums {
  A value;
  A slope;

  RELFAST_INLINE Sums operator+(const Sums& other) const {
    return {value + other.value, slope + other.slope};
  }
};

RELFAST_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace relfast
