// The jobs on either side of Muon's products, with one row for each span of a network's flat buffer.
// relfast/ops/matrices.py has the reference, and makes the table.
#pragma once

#include <cmath>

#include "job.h"

namespace relfast {

// One line of the table. The first is for the entries that Muon does not take, and has no slot.
struct Matrix {
  int64_t start, rows, columns, slot, row_stride, column_stride;

  RELFAST_INLINE int64_t size() const { return rows * columns; }

  // Without padding there is no division, and the CPU's loops vectorise.
  template <bool kPadded>
  RELFAST_INLINE int64_t place(int64_t i) const {
    if constexpr (kPadded) {
      const int64_t row = uint32_t(i) / uint32_t(columns);
      return slot + row * row_stride + (i - row * columns) * column_stride;
    } else {
      return slot + i;
    }
  }
};

constexpr int64_t kMatrixFields = sizeof(Matrix) / sizeof(int64_t);
constexpr double kSmallestNorm = 1e-7;

struct Table {
  int64_t rows, largest;
  const Matrix* matrices;

  RELFAST_INLINE int64_t longest() const { return largest; }
  RELFAST_INLINE Table slotted() const { return {rows - 1, largest, matrices + 1}; }
};

// One pass gives each span's norm, and with those whether the whole gradient is finite.
template <class T>
struct GradientNorms : Table {
  using A = T;
  const A* gradient;
  A* norms;
  float* skipped;

  struct Row {
    int64_t size;
    const A* values;
    A* norm;

    RELFAST_INLINE Sums<A> operator()(int64_t i) const { return {values[i] * values[i], 0}; }
    RELFAST_INLINE A finish(Sums<A> sums) const {
      *norm = std::sqrt(sums.value);
      return sums.value < A(INFINITY) ? 0 : 1;  // NaN counts too.
    }
  };

  RELFAST_INLINE Row row(int64_t r) const { return {matrices[r].size(), gradient + matrices[r].start, norms + r}; }
  RELFAST_INLINE void finish(A bad_spans) const { *skipped = bad_spans > 0 ? 1.0f : 0.0f; }
};

template <class T, bool kPadded>
struct Gather : Table {
  using A = Wide<T>;
  const A *gradient, *norms;
  const float* skipped;
  T* slots;

  struct Row {
    int64_t size;
    Matrix matrix;
    const A* values;
    A scale;
    bool is_skipped;
    T* slots;

    RELFAST_INLINE A operator()(int64_t i) const {
      const A scaled = values[i] * scale;
      return is_skipped ? A(0) : scaled;
    }
    RELFAST_INLINE void write(int64_t i, A value) const { slots[matrix.place<kPadded>(i)] = T(value); }
  };

  RELFAST_INLINE Row row(int64_t r) const {
    const A norm = norms[r] > A(kSmallestNorm) ? norms[r] : A(kSmallestNorm);
    return {matrices[r].size(), matrices[r], gradient + matrices[r].start, 1 / norm, *skipped != 0, slots};
  }
};

template <class T, bool kPadded>
struct Descend : Table {
  using A = Wide<T>;
  const T* slots;
  const float* lr;
  A* weights;

  struct Row {
    int64_t size;
    Matrix matrix;
    const T* slots;
    A rate;
    A* values;

    RELFAST_INLINE A operator()(int64_t i) const { return values[i] - rate * A(slots[matrix.place<kPadded>(i)]); }
    RELFAST_INLINE void write(int64_t i, A value) const { values[i] = value; }
  };

  RELFAST_INLINE Row row(int64_t r) const {
    const Matrix m = matrices[r];
    const A rate = A(*lr) * std::sqrt(A(m.rows > m.columns ? m.rows : m.columns));
    return {m.size(), m, slots, rate, weights + m.start};
  }
};

}  // namespace relfast
