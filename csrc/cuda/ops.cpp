// The CUDA library's torch operator. With TORCHAUG_CUDA_ON_HOST, for tests, its "device" is the CPU.
#ifndef TORCHAUG_CUDA_ON_HOST
#define USE_CUDA
#endif
#include <torch/csrc/stable/accelerator.h>

#include <optional>
#include <stdexcept>
#include <vector>

#include "binding/arrays.h"
#include "binding/status.h"
#include "cuda/launch.h"
#include "cuda/tasks.h"

namespace torchaug::cuda {
namespace {

#ifdef TORCHAUG_CUDA_ON_HOST
#define LIBRARY torchaug_ext_cuda_on_host
#define DISPATCH_KEY CPU

struct Device {
  static constexpr bool kPins = false;
  void* stream = nullptr;

  explicit Device(const Tensor&) {}
  static bool holds(const Tensor& tensor, int32_t) { return tensor.is_cpu(); }
};
#else
#define LIBRARY torchaug_ext_cuda
#define DISPATCH_KEY CUDA

// A tensor's GPU, made current, and its current stream.
struct Device {
  static constexpr bool kPins = true;
  int32_t index;
  torch::stable::accelerator::DeviceGuard guard;
  void* stream = nullptr;

  explicit Device(const Tensor& tensor) : index(tensor.get_device_index()), guard(index) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
  }
  static bool holds(const Tensor& tensor, int32_t index) {
    return tensor.is_cuda() && tensor.get_device_index() == index;
  }
};
#endif

uint8_t* get_bytes(const Tensor& tensor) { return static_cast<uint8_t*>(tensor.mutable_data_ptr()); }

// The elements of an optional contiguous CPU tensor.
template <class Element>
std::span<Element> get_host_elements(const std::optional<Tensor>& tensor, ScalarType dtype, const char* requirement) {
  if (!tensor) return {};
  if (!tensor->is_cpu() || tensor->scalar_type() != dtype || !tensor->is_contiguous()) {
    throw std::invalid_argument(join_text(requirement, ", got ", describe_tensor(*tensor)));
  }
  return {static_cast<Element*>(tensor->mutable_data_ptr()), size_t(tensor->numel())};
}

void pack_inputs(const Schedule& schedule, uint8_t* host) {
  constexpr int64_t kMinViewsPerThread = 16;
  torch::stable::parallel_for(
      0, int64_t(schedule.transfers.size()), kMinViewsPerThread, [&](int64_t begin, int64_t end) {
        for (const auto& [transfer, offset] : std::span(schedule.transfers).subspan(begin, end - begin)) {
          transfer.copy_to(host + offset);
        }
      });
}

// The layout of Usage in torchaug_ext/_backends/cuda.py.
using Usage = std::array<int64_t, 4>;

// Nothing here waits for the GPU. torch's allocators reuse a freed device block only behind the work that the stream
// already holds, and a pinned block only once its copy has completed.
Usage enqueue_program(const Program& program, const Tensor& output, bool transfers_inputs,
                      std::span<float> range_report) {
  const Device device(output);
  const Schedule schedule(program, transfers_inputs);
  const auto max_upload_bytes = int64_t(schedule.max_upload_bytes), scratch_bytes = int64_t(schedule.scratch_bytes);
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  Tensor host_block = torch::stable::empty({max_upload_bytes}, ScalarType::Byte, std::nullopt, cpu, Device::kPins);
  Tensor device_block = torch::stable::new_empty(output, {scratch_bytes + max_upload_bytes}, ScalarType::Byte);

  Upload upload(schedule, get_bytes(host_block), get_bytes(device_block) + scratch_bytes, get_bytes(device_block));
  const std::vector<Launch> launches = write_tasks(upload, range_report);
  if (transfers_inputs) pack_inputs(schedule, upload.host);
  const auto upload_bytes = int64_t(upload.get_size());
  Tensor destination = torch::stable::narrow(device_block, 0, scratch_bytes, upload_bytes);
  torch::stable::copy_(destination, torch::stable::narrow(host_block, 0, 0, upload_bytes), /*non_blocking=*/true);

  int64_t kernel_mask = 0;
  for (const Launch& launch : launches) {
    enqueue_launch(launch, device.stream);
    kernel_mask |= 1 << int(launch.kernel);
  }
  return {int64_t(launches.size()), kernel_mask, upload_bytes, scratch_bytes};
}

// `range_report` must be pinned, and stay allocated until the kernels have completed. Results are written to `usage`,
// since torch cannot trace an operator that both mutates its arguments and returns numbers.
void run(const Tensor& numbers, int64_t length, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
         bool transfers_inputs, const std::optional<Tensor>& range_report, const std::optional<Tensor>& usage,
         const Tensor& status) {
  report_status(status, [&] {
    constexpr const char* kUsageRequirement = "usage must be 4 contiguous int64 values on the CPU";
    const auto usage_values = get_host_elements<int64_t>(usage, ScalarType::Long, kUsageRequirement);
    if (usage && usage_values.size() != std::tuple_size_v<Usage>) {
      throw std::invalid_argument(join_text(kUsageRequirement, ", got ", describe_tensor(*usage)));
    }
    const auto report = get_host_elements<float>(range_report, ScalarType::Float,
                                                 "range_report must be a contiguous float32 tensor in pinned memory");
    if (outputs.empty()) throw std::invalid_argument("outputs must hold at least one tensor, got none");
    const int32_t device_index = outputs[0].get_device_index();
    const auto is_on_device = [&](const Tensor& tensor) { return Device::holds(tensor, device_index); };
    const auto is_valid_input = [&](const Tensor& tensor) {
      return transfers_inputs ? tensor.is_cpu() : is_on_device(tensor);
    };
    if (const auto found = std::ranges::find_if_not(outputs, is_on_device); found != outputs.end()) {
      throw std::invalid_argument(join_text("outputs must be on one GPU, got output ", found - outputs.begin(),
                                            " on device ", found->get_device_index(), " and output 0 on device ",
                                            device_index));
    }
    if (const auto found = std::ranges::find_if_not(inputs, is_valid_input); found != inputs.end()) {
      throw std::invalid_argument(
          join_text("inputs must be on ", transfers_inputs ? "the CPU to be transferred" : "the outputs' GPU",
                    ", got input ", found - inputs.begin(), " on device ", found->get_device_index()));
    }

    const Program program = to_program(numbers, length, inputs, to_arrays(outputs, true));
    for (const Stage& stage : program.stages) {
      if (stage.input.format.dtype == DType::kUint16 || stage.format.dtype == DType::kUint16) {
        throw std::invalid_argument("images on a GPU must be uint8, float32, float16 or bfloat16, got uint16");
      }
    }
    const Usage measured = enqueue_program(program, outputs[0], transfers_inputs, report);
    if (usage) std::ranges::copy(measured, usage_values.begin());
  });
}

}  // namespace

// Through one more macro, so that the names are expanded first.
#define REGISTER(name, key)                                                                              \
  STABLE_TORCH_LIBRARY(name, library) {                                                                  \
    library.def(                                                                                         \
        "run(Tensor numbers, int length, Tensor[] inputs, Tensor(a!)[] outputs, bool transfers_inputs, " \
        "Tensor(b!)? range_report, Tensor(c!)? usage, Tensor(d!) status) -> ()");                        \
  }                                                                                                      \
  STABLE_TORCH_LIBRARY_IMPL(name, key, library) { library.impl("run", TORCH_BOX(&run)); }

REGISTER(LIBRARY, DISPATCH_KEY)

}  // namespace torchaug::cuda
