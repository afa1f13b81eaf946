// The jobs behind augmentation and its backward pass, with one row for each image, channels last.
// relfast/ops/plain_augment.py is the reference.
#pragma once

#include "job.h"

namespace relfast {

constexpr int kMostChannels = 4;
constexpr int kUniforms = 7;

// How far an image may move along one axis, and the length of its hole.
struct Axis {
  int length, reach, hole;
};

// What one image drew for one axis.
struct Span {
  int length, shift, hole_start, hole;

  RELFAST_INLINE Span(Axis axis, const float* uniforms)
      : length(axis.length),
        shift(int(uniforms[0] * float(2 * axis.reach + 1)) - axis.reach),
        hole_start(int(uniforms[1] * float(axis.length + 1)) - axis.hole / 2),
        hole(axis.hole) {}
  RELFAST_INLINE bool has(int position) const { return position >= 0 && position < length; }
  RELFAST_INLINE bool cuts(int position) const { return position >= hole_start && position < hole_start + hole; }
};

template <class A>
struct Pixel {
  A channels[kMostChannels];
};

// The backward pass is the forward one's transpose: the opposite shift, and the same mix of the channels.
template <class In, class Out, bool kBackward>
struct Augmentation {
  using A = Wide<Out>;
  int64_t rows;
  Axis down, across;
  int channels;
  bool recolours;
  const In* values;
  const float *uniforms, *flips;  // Both have `stride` numbers for each image. `flips` may be null.
  int64_t stride;
  A* means;

  RELFAST_INLINE int64_t longest() const { return int64_t(down.length) * across.length; }

  RELFAST_INLINE static A read(In value) {
    if constexpr (std::is_same_v<In, uint8_t>) {
      return A(value) / A(127.5) - 1;
    } else {
      return A(value);
    }
  }

  struct Image {
    const In* values;
    int64_t size;
    Span down, across;
    int channels;
    bool flipped;

    // The pixel that pixel i is made from, or null.
    RELFAST_INLINE const In* source(int64_t i) const {
      const int y = unsigned(i) / unsigned(across.length), x = int(i) - y * across.length;
      const int sign = kBackward ? -1 : 1, from_y = y + sign * down.shift, from_x = x + sign * across.shift;
      const bool is_cut = down.cuts(kBackward ? from_y : y) && across.cuts(kBackward ? from_x : x);
      if (is_cut || !down.has(from_y) || !across.has(from_x)) return nullptr;
      return values + (from_y * across.length + (flipped ? across.length - 1 - from_x : from_x)) * channels;
    }
  };

  RELFAST_INLINE Image image(int64_t r) const {
    const float* its = uniforms + r * stride;
    return {values + r * longest() * channels, longest(), Span(down, its + 3), Span(across, its + 5), channels,
            flips != nullptr && flips[r * stride] < 0.5f};
  }
};

// The mean of each image, which its contrast turns about. Backward, the mean of the gradient that reaches it.
template <class In, class Out, bool kBackward>
struct ImageMeans : Augmentation<In, Out, kBackward> {
  using Base = Augmentation<In, Out, kBackward>;
  using A = Wide<Out>;

  struct Row : Base::Image {
    A* mean;

    RELFAST_INLINE Sums<A> operator()(int64_t i) const {
      const In* pixel = kBackward ? this->source(i) : this->values + i * this->channels;
      A sum = 0;
      for (int c = 0; c < kMostChannels; ++c) sum += pixel && c < this->channels ? Base::read(pixel[c]) : A(0);
      return {sum, 0};
    }
    RELFAST_INLINE A finish(Sums<A> sums) const { return *mean = sums.value / A(this->size * this->channels); }
  };

  RELFAST_INLINE Row row(int64_t r) const { return {this->image(r), this->means + r}; }
  RELFAST_INLINE void finish(A) const {}
};

template <class In, class Out, bool kBackward>
struct Augment : Augmentation<In, Out, kBackward> {
  using Base = Augmentation<In, Out, kBackward>;
  using A = Wide<Out>;
  Out* results;

  struct Row : Base::Image {
    A of_value, of_sum, offset;
    Out* results;

    RELFAST_INLINE Pixel<A> operator()(int64_t i) const {
      const In* pixel = this->source(i);
      Pixel<A> result;
      A sum = 0;
      for (int c = 0; c < kMostChannels; ++c) {
        sum += result.channels[c] = pixel && c < this->channels ? Base::read(pixel[c]) : A(0);
      }
      // Every pixel had a part in the mean, so backward even those that were not shown get the offset.
      const A added = of_sum * sum + (kBackward || pixel ? offset : A(0));
      for (int c = 0; c < kMostChannels; ++c) result.channels[c] = of_value * result.channels[c] + added;
      return result;
    }
    RELFAST_INLINE void write(int64_t i, Pixel<A> result) const {
      for (int c = 0; c < kMostChannels; ++c) {
        if (c < this->channels) results[i * this->channels + c] = Out(result.channels[c]);
      }
    }
  };

  RELFAST_INLINE Row row(int64_t r) const {
    Out* its_results = results + r * this->longest() * this->channels;
    if (!this->recolours) return {this->image(r), 1, 0, 0, its_results};
    const float* its = this->uniforms + r * this->stride;
    const A brightness = A(its[0]) - A(0.5), saturation = 2 * A(its[1]), contrast = A(its[2]) + A(0.5);
    const A offset = (1 - contrast) * this->means[r] + (kBackward ? A(0) : brightness);
    return {this->image(r), contrast * saturation, contrast * (1 - saturation) / A(this->channels), offset,
            its_results};
  }
};

}  // namespace relfast
