// Runs the CUDA kernels' grids as loops on the host, so that they can be tested and sanitized without a GPU.
#include <algorithm>
#include <cstdlib>

#include "cuda/kernels.h"
#include "cuda/launch.h"

namespace torchaug::cuda {

void enqueue_launch(const Launch& launch, void*) {
  // For benchmarks/gpu_host.py, which times everything but the kernels.
  static const bool is_empty = std::getenv("TORCHAUG_EXT_EMPTY_LAUNCH");
  if (is_empty) return;
  dispatch_kernel(launch.kernel, [&]<Kernel kKernel>() {
    // In reverse, since no block may depend on an earlier one.
    for (int block = launch.block_count - 1; block >= 0; --block) {
      // Alternating the order of the threads exposes most missing barriers.
      const auto for_each_thread = [&](auto function) {
        constexpr int kCount = get_block_size(kKernel);
        for (int index = 0; index < kCount; ++index) function(block % 2 ? index : kCount - 1 - index);
      };
      if constexpr (uses_shared_memory(kKernel)) {
        uint32_t counts[kLevelCount];
        std::ranges::fill(counts, 0xFFFFFFFF);
        run_block<kKernel>(launch, block, counts, for_each_thread);
      } else {
        for_each_thread([&](int thread) { run_thread<kKernel>(launch, block, thread); });
      }
    }
  });
}

}  // namespace torchaug::cuda
