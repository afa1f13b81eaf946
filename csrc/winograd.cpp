// The ops of winograd.h, on torch's CPU threads. They are built for x86-64 alone, with AVX2 and with AVX-512.
// They need GCC, whose `flatten` brings every inner function under the same target.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#include "winograd.h"

#include <atomic>
#include <memory>
#include <optional>

#include "job.h"
#include "tensors.h"

namespace relfast::winograd {
namespace {

constexpr int64_t kSlabTiles = 128, kEnoughParts = 16;  // For `weight_gradient`.

template <int kPoints, Pass kPass>
__attribute__((target("avx512f,fma"), flatten)) void with_avx512(const Product& product, Scratch& scratch) {
  compute<16, kPoints, kPass>(product, scratch);
}

template <int kPoints, Pass kPass>
__attribute__((target("avx2,fma"), flatten)) void with_avx2(const Product& product, Scratch& scratch) {
  compute<8, kPoints, kPass>(product, scratch);
}

Scratch& scratch() {
  thread_local const auto memory = std::make_unique<Scratch>();
  return *memory;
}

// The product's parts do not depend on the number of threads, so neither do the results. Each of the `slabs`
// sums its share of the depth into a copy of c, and these lie one after another.
template <Pass kPass>
void run(const Maps& a, const Maps& b, const Maps& c, float* bias, int64_t slabs, int64_t stride, bool wide) {
  STD_TORCH_CHECK(wide ? __builtin_cpu_supports("avx512f") : __builtin_cpu_supports("avx2"),
                  "this CPU lacks those vectors");
  const auto kernel = stride == 1 ? (wide ? with_avx512<6, kPass> : with_avx2<6, kPass>)
                                  : (wide ? with_avx512<5, kPass> : with_avx2<5, kPass>);
  // Tiles overlap, so an image belongs to one thread. A weight's rows are a's channels, read in whole vectors.
  const int64_t height = kPass == Pass::Weight ? kRows : ceil_div(c.images, ceil_div(c.rows(), kRows)) * c.tiles();
  const int64_t depth = ceil_div(b.rows(), slabs);
  const int64_t down = ceil_div(c.rows(), height), across = ceil_div(c.columns(), kColumns);
  const auto range = [](int64_t number, int64_t size, int64_t end) {
    return Range{number * size, std::min(size, end - number * size)};
  };
  const int64_t parts = slabs * down * across;
  std::atomic<int64_t> next = 0;  // Cores differ in speed, so each takes a part when it is free.
  torch::stable::parallel_for(0, parts, 1, [&](int64_t, int64_t) {
    for (int64_t part = next++; part < parts; part = next++) {
      const int64_t slab = part / across / down;
      Product product{a, b, c, bias, range(part / across % down, height, c.rows()),
                      range(part % across, kColumns, c.columns()), range(slab, depth, b.rows())};
      product.c.values += slab * c.images * c.height * c.width * c.channels;
      kernel(product, scratch());
    }
  });
}

Maps maps(const Tensor& tensor, int64_t stride, int64_t padding, int64_t down, int64_t across) {
  check(tensor, tensor, ScalarType::Float);
  STD_TORCH_CHECK(tensor.dim() == 4 && tensor.numel() > 0 && tensor.size(3) % 16 == 0 &&
                      stride * stride * tensor.size(3) % 32 == 0,
                  "expected channels that come last, in whole blocks");
  return {const_cast<float*>(in<float>(tensor)), tensor.size(0), tensor.size(1), tensor.size(2), tensor.size(3),
          stride, padding, down, across};
}

Maps of_input(const Tensor& x, int64_t stride) {
  STD_TORCH_CHECK((stride == 1 || stride == 2) && x.size(1) % stride == 0 && x.size(2) % stride == 0,
                  "expected a stride of 1 or 2 that divides the size");
  return maps(x, stride, 1, ceil_div(x.size(1), kTile * stride), ceil_div(x.size(2), kTile * stride));
}

Maps of_result(const Tensor& y) { return maps(y, 1, 0, ceil_div(y.size(1), kTile), ceil_div(y.size(2), kTile)); }

Maps of_weight(const Tensor& weight, int64_t stride) {
  STD_TORCH_CHECK(weight.size(1) == stride + 2 && weight.size(2) == stride + 2, "the kernel does not suit the stride");
  return maps(weight, stride, 0, 1, 1);
}

// Writes the weight with a row for each phase and input channel, and the outputs as its channels.
void transpose(const Maps w, const Maps to) {
  constexpr int64_t kAtOnce = 8;  // More rows than this might not fit one set of the cache.
  const int64_t taps = w.height * w.width;
  torch::stable::parallel_for(0, taps, 1, [&](int64_t first, int64_t last) {
    for (int64_t tap = first; tap < last; ++tap) {
      const int64_t y = tap / w.width, x = tap % w.width, row_size = to.height * to.width * to.channels;
      const int64_t phase = y % w.stride * w.stride + x % w.stride, place = y / w.stride * to.width + x / w.stride;
      const float* from = w.values + tap * w.channels;
      float* rows = to.values + phase * w.channels * row_size + place * to.channels;
      for (int64_t output = 0; output < w.images; output += kAtOnce) {
        for (int64_t input = 0; input < w.channels; ++input) {
          for (int64_t o = output; o < output + kAtOnce; ++o) {
            rows[input * row_size + o] = from[o * taps * w.channels + input];
          }
        }
      }
    }
  });
}

float* of_bias(const std::optional<Tensor>& bias, const Tensor& result) {
  if (bias) check_wide(*bias, result, result.size(3));
  return bias ? const_cast<float*>(in<float>(*bias)) : nullptr;
}

Tensor forward(const Tensor& x, const Tensor& weight, std::optional<Tensor> bias, int64_t stride, bool wide) {
  const Maps input = of_input(x, stride), w = of_weight(weight, stride);
  STD_TORCH_CHECK(w.channels == input.channels, "the weight does not fit the input");
  const Tensor turned = new_wide(x, {w.columns(), w.height / stride, w.width / stride, w.images});
  const Maps factor = maps(turned, 1, 0, 1, 1);
  transpose(w, factor);
  const Tensor y = new_wide(x, {input.images, input.height / stride, input.width / stride, w.images});
  run<Pass::Forward>(input, factor, of_result(y), of_bias(bias, y), 1, stride, wide);
  return y;
}

Tensor transposed(const Tensor& y, const Tensor& weight, std::optional<Tensor> bias, int64_t stride, bool wide) {
  const Maps result = of_result(y), factor = of_weight(weight, stride);
  STD_TORCH_CHECK(factor.images == result.channels, "the weight does not fit the result");
  const Tensor x = new_wide(y, {result.images, result.height * stride, result.width * stride, factor.channels});
  run<Pass::Input>(result, factor, of_input(x, stride), of_bias(bias, x), 1, stride, wide);
  return x;
}

Tensor weight_gradient(const Tensor& y, const Tensor& x, int64_t stride, bool wide) {
  const Maps result = of_result(y), input = of_input(x, stride);
  STD_TORCH_CHECK(input.images == result.images && input.height == stride * result.height &&
                      input.width == stride * result.width,
                  "the input does not fit the result");
  // A small weight has too few blocks for the threads.
  const int64_t blocks = ceil_div(result.columns(), kRows) * ceil_div(input.columns(), kColumns);
  const int64_t slabs = std::clamp<int64_t>(result.rows() / kSlabTiles, 1, ceil_div(kEnoughParts, blocks));
  const int64_t side = stride + 2;
  const Tensor sums = new_wide(x, {slabs, result.channels, side, side, input.channels});
  const Tensor first = torch::stable::select(sums, 0, 0);
  run<Pass::Weight>(result, input, of_weight(first, stride), nullptr, slabs, stride, wide);
  const int64_t over[] = {0};
  return slabs == 1 ? first : torch::stable::sum(sums, torch::headeronly::IntHeaderOnlyArrayRef(over));
}

}  // namespace
}  // namespace relfast::winograd

STABLE_TORCH_LIBRARY_IMPL(relfast, CPU, library) {
  library.impl("winograd", TORCH_BOX(&relfast::winograd::forward));
  library.impl("winograd_transposed", TORCH_BOX(&relfast::winograd::transposed));
  library.impl("winograd_weight_gradient", TORCH_BOX(&relfast::winograd::weight_gradient));
}
#endif
