// The scalar function of each loss family, and its derivative. `target` says which side is meant.
#pragma once

#include <cmath>
#include <cstring>

#include "job.h"

namespace relfast {

// exp(-a) for a >= 0, and log(1 + e) for e in [0, 1]. A call to libm would keep a CPU loop from
// vectorising, so float32 uses series, cut where the next term is below half an ulp.
RELFAST_INLINE double exp_minus(double a) { return ::exp(-a); }
RELFAST_INLINE double log_one_plus(double e) { return ::log1p(e); }

RELFAST_INLINE float exp_minus(float a) {
  constexpr float kRound = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits.
  constexpr float kSmallest = 87.f;     // exp(-87) is about the smallest normal number.
  const float x = a > kSmallest ? 0.f : -a;
  const float rounded = x * 1.44269504f + kRound;
  const float n = rounded - kRound;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts.
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)));
  uint32_t bits;
  memcpy(&bits, &rounded, sizeof bits);
  bits = (bits + 127) << 23;
  float power;
  memcpy(&power, &bits, sizeof power);
  return a > kSmallest ? 0.f : series * power;
}

RELFAST_INLINE float log_one_plus(float e) {
  const float s = e / (2 + e);  // log(1 + e) = 2 atanh(s)
  const float q = s * s;
  const float tail = 1.f / 7 + q * (1.f / 9 + q * (1.f / 11 + q * (1.f / 13)));
  return 2 * s * (1 + q * (1.f / 3 + q * (1.f / 5 + q * tail)));
}

// Each family returns scale * f(y) and scale * f'(y). Scaling each term before the sum keeps a mean
// finite wherever its true value is.

// Cross-entropy of sigmoid(y) against the label `target`.
struct Sgan {
  template <class A>
  static RELFAST_INLINE Sums<A> at(A y, A target, A scale) {
    const A e = exp_minus(y > 0 ? y : -y);
    const A tail = e / (1 + e);
    const A asymptote = (y > 0 ? A(1) : A(0)) - target;
    const A linear = asymptote == 0 ? A(0) : asymptote * y;  // An infinite y on its own side costs nothing.
    return {scale * (linear + log_one_plus(e)), scale * (asymptote + (y > 0 ? -tail : tail))};
  }
};

struct Lsgan {
  template <class A>
  static RELFAST_INLINE Sums<A> at(A y, A target, A scale) {
    const A scaled = scale * (y - target);
    return {scaled * (y - target), 2 * scaled};
  }
};

struct Hinge {
  template <class A>
  static RELFAST_INLINE Sums<A> at(A y, A target, A scale) {
    const A margin = 1 - target * y;
    return {margin <= 0 ? A(0) : scale * margin, margin <= 0 ? A(0) : -target * scale};
  }
};

struct Wgan {
  template <class A>
  static RELFAST_INLINE Sums<A> at(A y, A target, A scale) {
    return {-target * scale * y, -target * scale};
  }
};

}  // namespace relfast
