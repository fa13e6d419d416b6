#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"
#include "cuda/launch.h"

namespace torchaug::cuda {
namespace {

// Limits at which no register is spilled.
constexpr int get_max_registers(Kernel kernel) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
  if (kernel == Kernel::kFlow) return 128;
#endif
  if (kernel == Kernel::kResizeFloat || kernel == Kernel::kFlow) return 96;
  return kernel == Kernel::kGeneral ? 168 : 64;
}

constexpr int get_min_resident_blocks(Kernel kernel) {
  constexpr int kRegistersPerMultiprocessor = 1 << 16;
  return kRegistersPerMultiprocessor / get_max_registers(kernel) / get_block_size(kernel);
}

template <Kernel kKernel>
__global__ void __launch_bounds__(get_block_size(kKernel), get_min_resident_blocks(kKernel))
    torchaug_kernel(const __grid_constant__ Launch launch) {
  if constexpr (uses_shared_memory(kKernel)) {
    __shared__ uint32_t counts[kLevelCount];
    run_block<kKernel>(launch, int(blockIdx.x), counts, [](auto function) {
      function(int(threadIdx.x));
      __syncthreads();
    });
  } else {
    run_thread<kKernel>(launch, int(blockIdx.x), int(threadIdx.x));
  }
}

}  // namespace

void enqueue_launch(const Launch& launch, void* stream) {
  dispatch_kernel(launch.kernel, [&]<Kernel kKernel>() {
    torchaug_kernel<kKernel>
        <<<launch.block_count, get_block_size(kKernel), 0, static_cast<cudaStream_t>(stream)>>>(launch);
  });
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("torchaug_ext could not launch a CUDA kernel: ") + cudaGetErrorString(error));
  }
}

}  // namespace torchaug::cuda
