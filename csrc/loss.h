// The jobs behind a loss: a weighted mean of f(y) over each of one or two batches of logits.
//
//   plain    y = x
//   paired   y = x - the other batch's x, for the first batch alone
//   average  y = x - the other batch's mean
#pragma once

#include "families.h"

namespace relfast {

// In the order of `FORMS` in relfast/ops/losses.py. `Detached` is `Average` with constant means.
enum class Form : int64_t { Plain, Paired, Average, Detached };

// The forward pass saves each batch's mean, then each batch's sum of slopes, for the backward pass.
constexpr int64_t kMeans = 0, kSlopes = 2, kSaved = 4;

template <class T>
struct Batch {
  const T* logits;
  int64_t size;
  Wide<T> target;
  Wide<T> scale;  // weight / size
};

template <class T>
struct Batches {
  using A = Wide<T>;
  int64_t rows;
  Batch<T> first, second;
  Form form;
  A* saved;

  RELFAST_INLINE int64_t longest() const { return first.size > second.size ? first.size : second.size; }
  RELFAST_INLINE Batch<T> batch(int64_t r) const { return r == 0 ? first : second; }
};

template <class T>
struct Means : Batches<T> {
  using A = Wide<T>;

  struct Row {
    const T* logits;
    int64_t size;
    A share;
    A* mean;

    RELFAST_INLINE Sums<A> operator()(int64_t i) const { return {A(logits[i]) * share, 0}; }
    RELFAST_INLINE A finish(Sums<A> sums) const { return *mean = sums.value; }
  };

  RELFAST_INLINE Row row(int64_t r) const {
    const Batch<T> batch = this->batch(r);
    return {batch.logits, batch.size, A(1) / A(batch.size), this->saved + kMeans + r};
  }
  RELFAST_INLINE void finish(A) const {}
};

// One batch's terms, for both passes.
template <class T, class Family, bool kPaired>
struct Terms : Batch<T> {
  using A = Wide<T>;
  const T* partners;
  A offset;

  RELFAST_INLINE Terms(const Batches<T>& batches, int64_t r)
      : Batch<T>(batches.batch(r)),
        partners(batches.second.logits),
        offset(batches.form >= Form::Average ? batches.saved[kMeans + 1 - r] : A(0)) {}

  RELFAST_INLINE Sums<A> at(int64_t i) const {
    const A y = A(this->logits[i]) - (kPaired ? A(partners[i]) : offset);
    return Family::at(y, this->target, this->scale);
  }
};

template <class T, class Family, bool kPaired>
struct LossForward : Batches<T> {
  using A = Wide<T>;
  A* loss;

  struct Row : Terms<T, Family, kPaired> {
    A* slopes;

    RELFAST_INLINE Sums<A> operator()(int64_t i) const { return this->at(i); }
    RELFAST_INLINE A finish(Sums<A> sums) const {
      *slopes = sums.slope;
      return sums.value;
    }
  };

  RELFAST_INLINE Row row(int64_t r) const { return {{*this, r}, this->saved + kSlopes + r}; }
  RELFAST_INLINE void finish(A total) const {
    *loss = total;
    // What this form did not save is zeroed, so that equal inputs give equal outputs.
    if (this->form < Form::Average) {
      for (int64_t i = 0; i < kSaved; ++i) this->saved[i] = 0;
    }
  }
};

// Slopes are computed again rather than stored. That moves less memory, and a float16 gradient is
// rounded only after the upstream gradient, which may hold a loss scale, has been applied.
template <class T, class Family, bool kPaired>
struct LossBackward : Batches<T> {
  using A = Wide<T>;
  const A* upstream;
  T *first_gradient, *second_gradient;

  struct Row : Terms<T, Family, kPaired> {
    A upstream, through_mean;
    T *gradient, *partner_gradient;

    RELFAST_INLINE A operator()(int64_t i) const { return (this->at(i).slope - through_mean) * upstream; }
    RELFAST_INLINE void write(int64_t i, A slope) const {
      gradient[i] = T(slope);
      if constexpr (kPaired) partner_gradient[i] = T(-slope);
    }
  };

  RELFAST_INLINE Row row(int64_t r) const {
    const A through_mean =
        this->form == Form::Average ? this->saved[kSlopes + 1 - r] / A(this->batch(r).size) : A(0);
    return {{*this, r}, *upstream, through_mean, r == 0 ? first_gradient : second_gradient, second_gradient};
  }
};

}  // namespace relfast
