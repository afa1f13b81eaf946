// The jobs behind mean (|g| - target)^2, with one row for each sample.
#pragma once

#include <cmath>

#include "job.h"

namespace relfast {

template <class T>
struct Samples {
  int64_t rows, size;
  const T* values;
  Wide<T> target;

  RELFAST_INLINE int64_t longest() const { return size; }
};

template <class T>
struct PenaltyForward : Samples<T> {
  using A = Wide<T>;
  A *norms, *penalty;

  struct Row {
    const T* values;
    int64_t size;
    A target, share;
    A* norm;

    RELFAST_INLINE Sums<A> operator()(int64_t i) const { return {A(values[i]) * A(values[i]), 0}; }
    RELFAST_INLINE A finish(Sums<A> sums) const {
      const A length = *norm = std::sqrt(sums.value);
      return share * (length - target) * (length - target);
    }
  };

  RELFAST_INLINE Row row(int64_t r) const {
    return {this->values + r * this->size, this->size, this->target, A(1) / A(this->rows), norms + r};
  }
  RELFAST_INLINE void finish(A total) const { *penalty = total; }
};

template <class T>
struct PenaltyBackward : Samples<T> {
  using A = Wide<T>;
  const A *norms, *upstream;
  T* gradient;

  struct Row {
    const T* values;
    int64_t size;
    A factor;
    T* gradient;

    RELFAST_INLINE A operator()(int64_t i) const { return factor * A(values[i]); }
    RELFAST_INLINE void write(int64_t i, A result) const { gradient[i] = T(result); }
  };

  RELFAST_INLINE Row row(int64_t r) const {
    // A zero vector has no direction, so its gradient is 0 and not NaN.
    const A excess = norms[r] == 0 ? A(this->target == 0) : (norms[r] - this->target) / norms[r];
    const int64_t start = r * this->size;
    return {this->values + start, this->size, 2 * excess * *upstream / A(this->rows), gradient + start};
  }
};

}  // namespace relfast
