// From torch's tensors to a program, for both libraries. Only the stable ABI is used.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <stdexcept>
#include <vector>

#include "plan/error.h"
#include "plan/program.h"

namespace torchaug {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// The dtype, the element count and the layout of a rejected argument.
inline std::string describe_tensor(const Tensor& tensor) {
  return join_text(tensor.numel(), tensor.is_contiguous() ? " contiguous" : " strided", " values of ScalarType ",
                   int(tensor.scalar_type()), tensor.is_cpu() ? " on the CPU" : " on a device");
}

inline DType get_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Byte:
      return DType::kUint8;
    case ScalarType::Float:
      return DType::kFloat32;
    case ScalarType::Half:
      return DType::kFloat16;
    case ScalarType::BFloat16:
      return DType::kBfloat16;
    case ScalarType::UInt16:
      return DType::kUint16;
    default:
      throw std::invalid_argument("images must be uint8, float32, float16, bfloat16 or uint16, got " +
                                  describe_tensor(tensor));
  }
}

inline std::vector<TensorView> to_arrays(const std::vector<Tensor>& tensors, bool is_written) {
  std::vector<TensorView> arrays;
  arrays.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    if (sizes.size() > TensorView::kMaxRank) {
      throw std::invalid_argument(
          join_text("images must have at most ", TensorView::kMaxRank, " dimensions, got ", sizes.size()));
    }
    void* data = is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
    if (!data) throw std::invalid_argument("images must have data, got a null pointer for " + describe_tensor(tensor));
    TensorView array{static_cast<uint8_t*>(data), get_dtype(tensor), int(sizes.size()), {}, {}};
    for (int dim = 0; dim < array.rank; ++dim) {
      array.sizes[dim] = sizes[dim];
      array.strides[dim] = strides[dim] * element_size(array.dtype);
    }
    arrays.push_back(array);
  }
  return arrays;
}

// Returns the elements of a uint8 or int64 tensor. Operators return numbers in such arguments, since torch's tracers
// take no other kind of result.
template <class Element>
std::span<Element> get_elements(const Tensor& tensor, size_t min_count) {
  const ScalarType type = sizeof(Element) == 1 ? ScalarType::Byte : ScalarType::Long;
  if (tensor.scalar_type() != type || !tensor.is_contiguous() || size_t(tensor.numel()) < min_count) {
    throw std::invalid_argument(join_text("an array argument must be at least ", min_count, " contiguous ",
                                          sizeof(Element) == 1 ? "uint8" : "int64", " values, got ",
                                          describe_tensor(tensor)));
  }
  return {static_cast<Element*>(const_cast<void*>(tensor.const_data_ptr())), size_t(tensor.numel())};
}

inline Program to_program(const Tensor& numbers, int64_t length, const std::vector<Tensor>& inputs,
                          std::optional<std::span<const TensorView>> outputs) {
  if (!numbers.is_cpu() || numbers.scalar_type() != ScalarType::Double || !numbers.is_contiguous() || length < 0 ||
      length > numbers.numel()) {
    throw std::invalid_argument(join_text("records must be at least length=", length,
                                          " >= 0 contiguous float64 values on the CPU, got ",
                                          describe_tensor(numbers)));
  }
  return lower({static_cast<const double*>(numbers.const_data_ptr()), size_t(numbers.numel())}, length,
               to_arrays(inputs, false), outputs);
}

}  // namespace torchaug
