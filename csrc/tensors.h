// How the ops read, check and make tensors.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

namespace relfast {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

template <class F>
void with_dtype(const Tensor& tensor, const F& f) {
  switch (tensor.scalar_type()) {
    case ScalarType::Double: return f(double{});
    case ScalarType::Float: return f(float{});
    case ScalarType::BFloat16: return f(torch::headeronly::BFloat16{});
    case ScalarType::Half: return f(torch::headeronly::Half{});
    default: STD_TORCH_CHECK(false, "relfast takes float64, float32, bfloat16 or float16");
  }
}

inline ScalarType wide_dtype(const Tensor& tensor) {
  return tensor.scalar_type() == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
}

inline Tensor new_wide(const Tensor& like, torch::headeronly::IntHeaderOnlyArrayRef shape) {
  return torch::stable::new_empty(like, shape, wide_dtype(like));
}

template <class T>
const T* in(const Tensor& tensor) { return static_cast<const T*>(tensor.const_data_ptr()); }

template <class T>
T* out(const Tensor& tensor) { return static_cast<T*>(tensor.mutable_data_ptr()); }

inline void check(const Tensor& tensor, const Tensor& beside, ScalarType dtype) {
  STD_TORCH_CHECK(tensor.is_contiguous(), "expected a contiguous tensor");
  STD_TORCH_CHECK(tensor.scalar_type() == dtype && tensor.device() == beside.device(),
                  "the tensors differ in dtype or device");
}

inline void check_wide(const Tensor& tensor, const Tensor& beside, int64_t size) {
  check(tensor, beside, wide_dtype(beside));
  STD_TORCH_CHECK(tensor.numel() == size, "expected ", size, " elements, not ", tensor.numel());
}

}  // namespace relfast
