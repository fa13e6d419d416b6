// Marks functions that both the host and the GPU call. constexpr functions need no attribute.
#pragma once

#ifdef __CUDACC__
#define TORCHAUG_SHARED __host__ __device__
#else
#define TORCHAUG_SHARED
#endif
