// The torch ops: check, allocate, and hand jobs to a Device, which has `reduce` and `map`.
// Their schemas are in relfast/ops/extension.py.
#pragma once

#include <optional>
#include <tuple>

#include "augment.h"
#include "loss.h"
#include "matrices.h"
#include "norm_penalty.h"
#include "tensors.h"

namespace relfast {

using Pair = std::tuple<Tensor, Tensor>;

// A loss as its ops receive it. In the plain form the second batch may be empty.
struct Loss {
  const Tensor &first, &second;
  int64_t family;
  Form form;
  double first_target, second_target, first_weight, second_weight;

  // Calls f(batches, family, paired), whose types choose the kernel.
  template <class F>
  void dispatch(const Tensor& saved, const F& f) const {
    check(first, first, first.scalar_type());
    check(second, first, first.scalar_type());
    STD_TORCH_CHECK(form >= Form::Plain && form <= Form::Detached, "unknown form");
    STD_TORCH_CHECK(first.numel() > 0 && (second.numel() > 0 || form == Form::Plain), "an empty batch");
    STD_TORCH_CHECK(form != Form::Paired || first.numel() == second.numel(), "unequal batches in a pair");
    with_dtype(first, [&](auto zero) {
      using T = decltype(zero);
      using A = Wide<T>;
      const auto batch = [](const Tensor& logits, double target, double weight) {
        return Batch<T>{in<T>(logits), logits.numel(), A(target), A(weight / logits.numel())};
      };
      const int64_t rows = form == Form::Paired || second.numel() == 0 ? 1 : 2;
      const Batches<T> batches{rows, batch(first, first_target, first_weight),
                               batch(second, second_target, second_weight), form, out<A>(saved)};
      const auto with_form = [&](auto function) {
        if (form == Form::Paired) return f(batches, function, std::true_type{});
        return f(batches, function, std::false_type{});
      };
      switch (family) {  // In the order of `FAMILIES` in relfast/ops/losses.py.
        case 0: return with_form(Sgan{});
        case 1: return with_form(Lsgan{});
        case 2: return with_form(Hinge{});
        case 3: return with_form(Wgan{});
        default: STD_TORCH_CHECK(false, "unknown family");
      }
    });
  }
};

template <class Device>
struct LossLauncher {
  Device device;
  const Tensor& loss;

  template <class T, class Family, class Paired>
  void operator()(const Batches<T>& batches, Family, Paired) const {
    if (batches.form >= Form::Average) device.reduce(Means<T>{batches});
    device.reduce(LossForward<T, Family, Paired::value>{batches, out<Wide<T>>(loss)});
  }
};

template <class Device>
struct LossBackwardLauncher {
  Device device;
  const Tensor &upstream, &first, &second;

  template <class T, class Family, class Paired>
  void operator()(const Batches<T>& batches, Family, Paired) const {
    using Job = LossBackward<T, Family, Paired::value>;
    device.map(Job{batches, in<Wide<T>>(upstream), out<T>(first), out<T>(second)});
  }
};

template <class Device>
Pair loss(const Tensor& first, const Tensor& second, int64_t family, int64_t form, double first_target,
          double second_target, double first_weight, double second_weight) {
  const Tensor value = new_wide(first, {}), saved = new_wide(first, {kSaved});
  Loss{first, second, family, Form(form), first_target, second_target, first_weight, second_weight}
      .dispatch(saved, LossLauncher<Device>{Device(first), value});
  return {value, saved};
}

template <class Device>
Pair loss_backward(const Tensor& upstream, const Tensor& saved, const Tensor& first, const Tensor& second,
                   int64_t family, int64_t form, double first_target, double second_target,
                   double first_weight, double second_weight) {
  check_wide(upstream, first, 1);
  check_wide(saved, first, kSaved);
  const Tensor of_first = torch::stable::empty_like(first), of_second = torch::stable::empty_like(second);
  Loss{first, second, family, Form(form), first_target, second_target, first_weight, second_weight}
      .dispatch(saved, LossBackwardLauncher<Device>{Device(first), upstream, of_first, of_second});
  return {of_first, of_second};
}

template <class T>
Samples<T> samples(const Tensor& values, double target) {
  STD_TORCH_CHECK(values.is_contiguous() && values.numel() > 0, "expected a contiguous, non-empty tensor");
  return {values.size(0), values.numel() / values.size(0), in<T>(values), Wide<T>(target)};
}

template <class Device>
Pair norm_penalty(const Tensor& values, double target) {
  const Tensor penalty = new_wide(values, {}), norms = new_wide(values, {values.size(0)});
  with_dtype(values, [&](auto zero) {
    using T = decltype(zero);
    using A = Wide<T>;
    Device(values).reduce(PenaltyForward<T>{samples<T>(values, target), out<A>(norms), out<A>(penalty)});
  });
  return {penalty, norms};
}

template <class Device>
Tensor norm_penalty_backward(const Tensor& upstream, const Tensor& norms, const Tensor& values, double target) {
  check_wide(upstream, values, 1);
  check_wide(norms, values, values.size(0));
  const Tensor gradient = torch::stable::empty_like(values);
  with_dtype(values, [&](auto zero) {
    using T = decltype(zero);
    using A = Wide<T>;
    Device(values).map(
        PenaltyBackward<T>{samples<T>(values, target), in<A>(norms), in<A>(upstream), out<T>(gradient)});
  });
  return gradient;
}

template <class Device, class In, class Out, bool kBackward>
void run_augment(const Device& device, const Augmentation<In, Out, kBackward>& job, Out* results) {
  if (job.recolours) device.reduce(ImageMeans<In, Out, kBackward>{job});
  device.map(Augment<In, Out, kBackward>{job, results});
}

template <class Device>
Tensor augment(const Tensor& pixels, const Tensor& uniforms, ScalarType dtype, bool backward, int64_t first,
               bool flips, bool recolours, int64_t reach_down, int64_t hole_down, int64_t reach_across,
               int64_t hole_across) {
  const bool is_bytes = pixels.scalar_type() == ScalarType::Byte && !backward;
  check(pixels, pixels, is_bytes ? ScalarType::Byte : dtype);
  check(uniforms, pixels, ScalarType::Float);
  STD_TORCH_CHECK(pixels.dim() == 4 && pixels.numel() > 0 && pixels.size(3) <= kMostChannels &&
                      pixels.numel() / pixels.size(0) <= INT32_MAX,
                  "expected images with up to four channels, which come last");
  STD_TORCH_CHECK(uniforms.dim() == 2 && uniforms.size(0) == pixels.size(0) && first >= 0 &&
                      first + kUniforms <= uniforms.size(1),
                  "too few uniform numbers");
  STD_TORCH_CHECK(is_bytes || !flips, "only uint8 images are flipped");
  const Tensor results = torch::stable::new_empty(pixels, pixels.sizes(), dtype);
  const Tensor means = new_wide(results, {pixels.size(0)});
  const Axis down{int(pixels.size(1)), int(reach_down), int(hole_down)};
  const Axis across{int(pixels.size(2)), int(reach_across), int(hole_across)};
  const int64_t stride = uniforms.size(1);
  const float* numbers = in<float>(uniforms);
  const Device device(results);  // Its scratch has their precision.
  with_dtype(results, [&](auto zero) {
    using Out = decltype(zero);
    const auto run = [&](auto value, auto is_backward) {
      using In = decltype(value);
      const Augmentation<In, Out, decltype(is_backward)::value> job{
          pixels.size(0), down, across, int(pixels.size(3)), recolours, in<In>(pixels), numbers + first,
          flips ? numbers + stride - 1 : nullptr, stride, out<Wide<Out>>(means)};
      run_augment(device, job, out<Out>(results));
    };
    if (is_bytes) return run(uint8_t{}, std::false_type{});
    if (backward) return run(zero, std::true_type{});
    return run(zero, std::false_type{});
  });
  return results;
}

// Calls f(table, zero of the slots' type, padded). The table's offsets are trusted, as it is on the device.
template <class F>
void with_matrices(const Tensor& flat, const Tensor& slots, const Tensor& scalar, const Tensor& table,
                   int64_t longest, bool padded, const F& f) {
  check(slots, flat, slots.scalar_type());
  check(flat, slots, wide_dtype(slots));
  check(scalar, flat, ScalarType::Float);
  check(table, flat, ScalarType::Long);
  STD_TORCH_CHECK(scalar.numel() == 1, "expected one number");
  STD_TORCH_CHECK(table.dim() == 2 && table.size(0) > 0 && table.size(1) == kMatrixFields && longest > 0 &&
                      (!padded || longest <= UINT32_MAX),
                  "expected a table of matrices");
  const Table spans{table.size(0), longest, in<Matrix>(table)};
  with_dtype(slots, [&](auto zero) {
    if (padded) return f(spans, zero, std::true_type{});
    return f(spans, zero, std::false_type{});
  });
}

template <class Device>
struct GatherLauncher {
  Device device;
  const Tensor &gradient, &slots, &skipped;

  template <class T, class Padded>
  void operator()(const Table& table, T, Padded) const {
    using A = Wide<T>;
    const Tensor norms = new_wide(gradient, {table.rows});
    device.reduce(GradientNorms<A>{table, in<A>(gradient), out<A>(norms), out<float>(skipped)});
    if (table.rows == 1) return;
    device.map(Gather<T, Padded::value>{table.slotted(), in<A>(gradient), in<A>(norms) + 1, in<float>(skipped),
                                        out<T>(slots)});
  }
};

template <class Device>
struct DescendLauncher {
  Device device;
  const Tensor &weights, &slots, &lr;

  template <class T, class Padded>
  void operator()(const Table& table, T, Padded) const {
    if (table.rows == 1) return;
    device.map(Descend<T, Padded::value>{table.slotted(), in<T>(slots), in<float>(lr), out<Wide<T>>(weights)});
  }
};

template <class Device>
void gather_matrices(const Tensor& gradient, const Tensor& slots, const Tensor& skipped, const Tensor& table,
                     int64_t longest, bool padded) {
  with_matrices(gradient, slots, skipped, table, longest, padded,
                GatherLauncher<Device>{Device(gradient), gradient, slots, skipped});
}

template <class Device>
void descend_matrices(const Tensor& weights, const Tensor& slots, const Tensor& lr, const Tensor& table,
                      int64_t longest, bool padded) {
  with_matrices(weights, slots, lr, table, longest, padded,
                DescendLauncher<Device>{Device(weights), weights, slots, lr});
}

template <class Device, class Library>
void register_ops(Library& library) {
  library.impl("augment", TORCH_BOX(&augment<Device>));
  library.impl("descend_matrices", TORCH_BOX(&descend_matrices<Device>));
  library.impl("gather_matrices", TORCH_BOX(&gather_matrices<Device>));
  library.impl("loss", TORCH_BOX(&loss<Device>));
  library.impl("loss_backward", TORCH_BOX(&loss_backward<Device>));
  library.impl("norm_penalty", TORCH_BOX(&norm_penalty<Device>));
  library.impl("norm_penalty_backward", TORCH_BOX(&norm_penalty_backward<Device>));
}

}  // namespace relfast
