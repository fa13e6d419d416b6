// Evaluates a program for one image and runs its plan, without torch's dispatcher.
#include <cstring>
#include <vector>

#include "cpu/execute.h"
#include "program/evaluate.h"

namespace torchaug::cpu {
namespace {

constexpr int kMaxImageRank = 4;

// The layouts are those of torchaug_ext/_backends/image_call.py.
struct BoundImageCall {
  const int64_t* code;
  int64_t code_length, max_plan_length, buffer_length;
  int64_t rank, input_dtype, output_dtype, output_channels, is_channels_last;
  char isa[16];
};

struct ImageArguments {
  uint64_t key;
  uint8_t *input, *output;
  int64_t output_height, output_width;
  int64_t sizes_then_strides[2 * kMaxImageRank];  // of the input: `rank` of each, with strides in elements
};

TensorView make_view(uint8_t* data, int64_t dtype, int64_t rank, const int64_t* sizes, const int64_t* strides) {
  TensorView array{data, DType(dtype), int(rank), {}, {}};
  for (int dim = 0; dim < rank; ++dim) {
    array.sizes[dim] = sizes[dim];
    array.strides[dim] = strides[dim] * element_size(array.dtype);
  }
  return array;
}

TensorView make_output_view(const BoundImageCall& call, const ImageArguments& arguments) {
  const int64_t channels = call.output_channels, height = arguments.output_height, width = arguments.output_width;
  const int64_t sizes[] = {arguments.sizes_then_strides[0], channels, height, width};
  const int64_t planar[] = {channels * height * width, height * width, width, 1};
  const int64_t interleaved[] = {planar[0], 1, width * channels, channels};
  const int64_t skipped = kMaxImageRank - call.rank;
  return make_view(arguments.output, call.output_dtype, call.rank, sizes + skipped,
                   (call.is_channels_last ? interleaved : planar) + skipped);
}

bool run_image(const BoundImageCall& call, const ImageArguments& arguments) {
  if (!arguments.input) return false;
  const int64_t* const sizes = arguments.sizes_then_strides;
  const TensorView input = make_view(arguments.input, call.input_dtype, call.rank, sizes, sizes + call.rank);
  const TensorView output = make_output_view(call, arguments);
  int64_t output_bytes = element_size(output.dtype);
  for (int dim = 0; dim < output.rank; ++dim) output_bytes *= output.sizes[dim];

  thread_local std::vector<double> buffer;
  if (int64_t(buffer.size()) < call.buffer_length) buffer.resize(call.buffer_length);
  // The key, the image's size, and that the load and the store each bind tensor 0, which is no stack.
  double* const inputs = buffer.data() + call.max_plan_length;
  const double values[] = {double(sizes[call.rank - 2]), double(sizes[call.rank - 1]), 0, 0, 0, 0};
  std::memcpy(inputs, &arguments.key, sizeof arguments.key);
  std::memcpy(inputs + 1, values, sizeof values);
  const int64_t length = torchaug_evaluate(call.code, call.code_length, 1, false, buffer.data(), call.buffer_length);
  if (length < 0) return false;
  execute(lower(buffer, length, {&input, 1}, std::span{&output, 1}), output_bytes, call.isa);
  return true;
}

}  // namespace
}  // namespace torchaug::cpu

// Returns 1 if it filled the output. After any failure the caller repeats the call through the operator, which has the
// error.
extern "C" __attribute__((visibility("default"))) int torchaug_run_image(const void* call,
                                                                         const void* arguments) noexcept {
  using namespace torchaug::cpu;
  try {
    return run_image(*static_cast<const BoundImageCall*>(call), *static_cast<const ImageArguments*>(arguments));
  } catch (...) {
    return 0;
  }
}
