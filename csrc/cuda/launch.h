// Enqueues kernels. launch.cu implements it for a GPU, and tests/host_launch.cpp with loops on the host.
#pragma once

#include "cuda/descriptors.h"

namespace torchaug::cuda {

// Enqueues `launch` on a CUDA stream. Throws std::runtime_error if CUDA rejects it.
void enqueue_launch(const Launch& launch, void* stream);

}  // namespace torchaug::cuda
