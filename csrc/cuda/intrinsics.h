// GPU instructions, each with an equivalent for the host build, and the scalar lane type of csrc/pixel.
#pragma once

#include <math.h>

#include <cstdint>

#include "cuda/descriptors.h"
#include "pixel/halves.h"
#include "pixel/lanes.h"

#ifdef __CUDA_ARCH__
#define TORCHAUG_PRAGMA(text) _Pragma(#text)
#define TORCHAUG_UNROLL(...) TORCHAUG_PRAGMA(unroll __VA_ARGS__)
#else
#define TORCHAUG_UNROLL(...)
#endif

namespace torchaug {

TORCHAUG_INLINE float to_floats(uint32_t value) { return float(value); }
TORCHAUG_INLINE float square_root(float value) { return sqrtf(value); }
TORCHAUG_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
TORCHAUG_INLINE float add_products(float a, float b, float c, float d) { return fmaf(a, b, c * d); }
TORCHAUG_INLINE float round_down(float value) { return floorf(value); }
TORCHAUG_INLINE float round_nearest(float value) { return rintf(value); }

#ifdef __CUDA_ARCH__
// One instruction each, where the templates in pixel/lanes.h compile to a comparison and a selection.
TORCHAUG_INLINE float minimum(float a, float b) { return fminf(a, b); }
TORCHAUG_INLINE float maximum(float a, float b) { return fmaxf(a, b); }
TORCHAUG_INLINE float magnitude(float value) { return fabsf(value); }
TORCHAUG_INLINE float clamp_nan_to_low(float value, float low, float high) { return fminf(fmaxf(value, low), high); }
#if __CUDA_ARCH__ >= 800
TORCHAUG_INLINE float clamp(float value, float low, float high) {
  asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;" : "+f"(value) : "f"(low), "f"(high));
  return value;
}
#endif
#endif

}  // namespace torchaug

namespace torchaug::cuda {

// Adding 1.5 * 2^23 rounds a float to an integer and leaves that in the low mantissa bits. The conversion
// instructions that this replaces have an eighth of the throughput of an addition.
inline constexpr float kRoundingBias = 0x1.8p23f;

TORCHAUG_INLINE float round_level(float value) { return value + kRoundingBias - kRoundingBias; }

// The low byte of the result is `level`.
TORCHAUG_INLINE uint32_t to_level_bits(float level) { return __builtin_bit_cast(uint32_t, level + kRoundingBias); }

// Nibble i of `selector` is the index of the result's byte i among the bytes of `low` and then `high`.
TORCHAUG_INLINE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selector);
#else
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int index = 0; index < 4; ++index)
    result |= uint32_t(bytes >> 8 * (selector >> 4 * index & 7) & 255) << 8 * index;
  return result;
#endif
}

TORCHAUG_INLINE float to_level(uint32_t byte) {
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, kRoundingBias) | byte) - kRoundingBias;
}

TORCHAUG_INLINE float extract_level(uint32_t word, int byte_index) {
  const uint32_t bits = permute_bytes(word, __builtin_bit_cast(uint32_t, kRoundingBias), 0x7650 + byte_index);
  return __builtin_bit_cast(float, bits) - kRoundingBias;
}

// `sum` plus the dot product of the two int16 in `weights` and the low or high two bytes of `bytes`.
template <bool kHigh>
TORCHAUG_INLINE int add_dot_product(int sum, uint32_t weights, uint32_t bytes) {
#ifdef __CUDA_ARCH__
  if constexpr (kHigh) {
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(bytes));
  } else {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(bytes));
  }
  return sum;
#else
  const uint32_t pair = kHigh ? bytes >> 16 : bytes;
  return sum + int16_t(weights) * int(pair & 255) + int16_t(weights >> 16) * int(pair >> 8 & 255);
#endif
}

// The block's warp that `thread` belongs to, in a form that the compiler knows to be uniform.
TORCHAUG_INLINE int get_warp_index(int thread) {
#ifdef __CUDA_ARCH__
  return __shfl_sync(~0u, thread / kTileWidth, 0);
#else
  return thread / kTileWidth;
#endif
}

// Hides `value` from the optimizer, so that it does not compute everything that depends on it ahead of time.
TORCHAUG_INLINE void make_opaque([[maybe_unused]] int& value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(value));
#endif
}

// Loads memory that the running kernel does not write.
template <class T>
TORCHAUG_INLINE T load_constant(const T* address) {
#ifdef __CUDA_ARCH__
  if constexpr (alignof(T) == 16) {
    struct Vectors {
      uint4 parts[sizeof(T) / 16];
    } vectors;
    TORCHAUG_UNROLL()
    for (int part = 0; part < sizeof(T) / 16; ++part) {
      vectors.parts[part] = __ldg(reinterpret_cast<const uint4*>(address) + part);
    }
    return __builtin_bit_cast(T, vectors);
  } else if constexpr (sizeof(T) == 8) {
    return __builtin_bit_cast(T, __ldg(reinterpret_cast<const uint2*>(address)));
  } else {
    return __ldg(address);
  }
#else
  return *address;
#endif
}

TORCHAUG_INLINE void prefetch([[maybe_unused]] const uint8_t* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Loads the aligned word at `address`. Of its bytes, the caller needs those among the `needed_count` at `needed`, and
// the others may lie outside the tensor. That is safe on a GPU if at least one byte is needed, which the host build
// checks.
TORCHAUG_INLINE uint32_t load_word(uintptr_t address, [[maybe_unused]] const uint8_t* needed,
                                   [[maybe_unused]] int needed_count) {
#ifdef __CUDA_ARCH__
  return __ldg(reinterpret_cast<const uint32_t*>(address));
#else
  const auto first = ptrdiff_t(address - reinterpret_cast<uintptr_t>(needed));
  if (address % 4 || first <= -4 || first >= needed_count) __builtin_trap();
  uint32_t word = 0;
  for (ptrdiff_t index = first + 3; index >= first; --index) {
    word = word << 8 | (index >= 0 && index < needed_count ? needed[index] : 0xA5);
  }
  return word;
#endif
}

// The 32 bits of `high` and `low` that start at bit `shift` modulo 32.
TORCHAUG_INLINE uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t shift) {
#ifdef __CUDA_ARCH__
  return __funnelshift_r(low, high, shift);
#else
  return uint32_t((uint64_t(high) << 32 | low) >> shift % 32);
#endif
}

// Loads a pixel of RgbLayout::kWords. The high byte is unspecified.
TORCHAUG_INLINE uint32_t load_pixel_word(const uint8_t* address) {
  return load_word(reinterpret_cast<uintptr_t>(address), address, 3);
}

// Loads `words` from any address.
template <int kCount>
TORCHAUG_INLINE void load_unaligned(const uint8_t* bytes, uint32_t (&words)[kCount]) {
  const auto address = reinterpret_cast<uintptr_t>(bytes);
  const auto load_aligned = [&](int index) {
    return load_word((address & ~uintptr_t(3)) + 4 * index, bytes, 4 * kCount);
  };
  uint32_t previous = load_aligned(0);
  TORCHAUG_UNROLL()
  for (int index = 0; index < kCount; ++index) {
    const uint32_t next = index + 1 < kCount || uint32_t(address) % 4 ? load_aligned(index + 1) : 0;
    words[index] = funnel_shift(previous, next, 8 * uint32_t(address));
    previous = next;
  }
}

// Stores a result that no later kernel of the plan reads, so that it evicts no intermediate from the L2 cache.
template <class T>
TORCHAUG_INLINE void store_streaming(T* address, T value) {
#ifdef __CUDA_ARCH__
  __stcs(address, value);
#else
  *address = value;
#endif
}

TORCHAUG_INLINE uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return uint16_t(float16_bits<uint32_t>(value));
#endif
}

TORCHAUG_INLINE uint16_t to_bfloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return uint16_t(bfloat16_bits<uint32_t>(value));
#endif
}

TORCHAUG_INLINE void add_atomically(uint32_t* total, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicAdd(total, value);
#else
  *total += value;
#endif
}

// All threads of a warp must call the `_across_warp` functions together, with the same `result`. A GPU reduces their
// values and issues one atomic operation.

#ifdef __CUDA_ARCH__
template <class T, class Combine>
__device__ __forceinline__ T reduce_by_shuffles(T value, Combine combine) {
  TORCHAUG_UNROLL()
  for (int distance = kTileWidth / 2; distance; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}
#endif

// The warp's sum must fit `Integer`, which is int32_t or int64_t.
template <class Integer>
TORCHAUG_INLINE void reduce_warp_sum(int64_t* result, Integer value) {
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ >= 800 && sizeof(Integer) == 4) {
    value = __reduce_add_sync(~0u, value);
  } else {
    value = reduce_by_shuffles(value, [](Integer a, Integer b) { return a + b; });
  }
  if (threadIdx.x % kTileWidth == 0) asm volatile("red.global.add.u64 [%0], %1;" ::"l"(result), "l"(int64_t(value)));
#else
  *result += value;
#endif
}

TORCHAUG_INLINE void reduce_warp_extremes(ChannelStatistics* result, int32_t low, int32_t high) {
#ifdef __CUDA_ARCH__
  low = reduce_by_shuffles(low, [](int32_t a, int32_t b) { return min(a, b); });
  high = reduce_by_shuffles(high, [](int32_t a, int32_t b) { return max(a, b); });
  if (threadIdx.x % kTileWidth == 0) {
    asm volatile("red.global.min.s32 [%0], %1;" ::"l"(&result->low), "r"(low));
    asm volatile("red.global.max.s32 [%0], %1;" ::"l"(&result->high), "r"(high));
  }
#else
  result->low = minimum(result->low, low);
  result->high = maximum(result->high, high);
#endif
}

}  // namespace torchaug::cuda
