// Vector operations that every instruction set builds from its primitives.
#pragma once

#if defined(__x86_64__)
#include "cpu/simd_x86.h"
#else
#include "cpu/simd_neon.h"
#endif
#include "pixel/halves.h"

namespace torchaug::cpu::TORCHAUG_ISA {

TORCHAUG_INLINE VecF32 to_floats(VecI32 values) { return __builtin_convertvector(values, VecF32); }
// The values are below 2^31.
TORCHAUG_INLINE VecF32 to_floats(VecU32 values) { return to_floats((VecI32)values); }
TORCHAUG_INLINE VecF32 round_nearest(VecF32 values) { return to_floats(round_to_ints(values)); }

TORCHAUG_INLINE VecI32 lane_indices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<VecI32>(kIndices);
}

// Block i of the vector goes to `destination + i * stride` elements.
template <class T, class Vector>
TORCHAUG_INLINE void store_blocks(T* destination, ptrdiff_t stride, Vector vector) {
  store(destination, extract_block<0>(vector));
  if constexpr (kVectorBytes >= 32) store(destination + stride, extract_block<kVectorBytes >= 32 ? 1 : 0>(vector));
  if constexpr (kVectorBytes >= 64) {
    store(destination + 2 * stride, extract_block<kVectorBytes >= 64 ? 2 : 0>(vector));
    store(destination + 3 * stride, extract_block<kVectorBytes >= 64 ? 3 : 0>(vector));
  }
}

// Stores the first 8 bytes of every block to `first`, and the last 8 bytes of every block to `second`.
TORCHAUG_INLINE void store_block_halves(VecU8 bytes, uint8_t* first, uint8_t* second) {
  const VecU8 grouped = group_block_halves(bytes);
  store(first, load<HalfVecU16>(&grouped));
  store(second, load<HalfVecU16>(reinterpret_cast<const uint8_t*>(&grouped) + kVectorBytes / 2));
}

// The first 4 bytes of every block, then the second 4 bytes of every block, and so on.
TORCHAUG_INLINE VecU8 transpose_block_quarters(VecU8 bytes) {
  const auto quarters = (VecI32)bytes;
#if TORCHAUG_VECTOR_BYTES == 64
  return (VecU8)__builtin_shufflevector(quarters, quarters, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
#elif TORCHAUG_VECTOR_BYTES == 32
  return (VecU8)__builtin_shufflevector(quarters, quarters, 0, 4, 1, 5, 2, 6, 3, 7);
#else
  return (VecU8)quarters;
#endif
}

// Zero-extends the 4 bytes number `quarter` of every block.
TORCHAUG_INLINE VecI32 widen_block_quarter(VecU8 bytes, int quarter) {
  typedef uint32_t Indices __attribute__((vector_size(kBlock)));
  return (VecI32)shuffle_blocks(bytes, repeat_block((Block)(Indices{0, 1, 2, 3} + (0x80808000u + 4 * quarter))));
}

// The inverse of that, with saturation.
TORCHAUG_INLINE VecU8 pack_block_quarters(const VecI32 (&quarters)[4]) {
  return pack(pack_signed(quarters[0], quarters[1]), pack_signed(quarters[2], quarters[3]));
}

// All of `low`'s words and then all of `high`'s, saturated to [0, 255].
TORCHAUG_INLINE VecU8 pack_in_order(VecI16 low, VecI16 high) { return group_block_halves(pack(low, high)); }

// Take block i of all the vectors as one array of kSize-byte elements. A round of zips is a perfect
// shuffle of it, which rotates the bits of each element's index by one; so a few make a transpose.
template <int kSize, int kRounds, class Vector, int kCount>
TORCHAUG_INLINE void transpose_blocks(Vector (&vectors)[kCount]) {
#pragma GCC unroll 4
  for (int round = 0; round < kRounds; ++round) {
    Vector zipped[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = zip_low<kSize>(vectors[i], vectors[i + kCount / 2]);
      zipped[2 * i + 1] = zip_high<kSize>(vectors[i], vectors[i + kCount / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) vectors[i] = zipped[i];
  }
}

// For each lane, the four 32-bit cells from its index on.
TORCHAUG_INLINE void load_cells(const uint32_t* cells, const uint32_t* indices, VecU8 (&loaded)[4]) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    loaded[i] = join_blocks([=](int block) { return load<Block>(cells + indices[4 * block + i]); });
  }
  transpose_blocks<4, 2>(loaded);
}

TORCHAUG_INLINE VecU32 widen(HalfVecU16 values) { return __builtin_convertvector(values, VecU32); }
#ifndef TORCHAUG_HAS_FLOAT16
TORCHAUG_INLINE VecF32 from_float16(HalfVecU16 values) { return float16_value<VecF32>(widen(values)); }
TORCHAUG_INLINE HalfVecU16 to_float16(VecF32 values) { return narrow(float16_bits<VecU32>(values)); }
#endif
TORCHAUG_INLINE VecF32 from_bfloat16(HalfVecU16 values) { return bfloat16_value<VecF32>(widen(values)); }
TORCHAUG_INLINE HalfVecU16 to_bfloat16(VecF32 values) { return narrow(bfloat16_bits<VecU32>(values)); }

template <class T>
inline constexpr bool kIsByte = std::is_same_v<T, uint8_t>;
template <class T>
inline constexpr float kWhite = kIsByte<T> ? 255 : 1;

inline constexpr float kMaxUint16 = 65535, kUint16ToUnit = float(1.0 / 65535);

TORCHAUG_INLINE VecI32 round_to_uint16(VecF32 values) {
  return round_to_ints(clamp_nan_to_low(values, VecF32{}, splat<VecF32>(kMaxUint16)));
}

TORCHAUG_INLINE VecI32 round_to_levels(VecF32 values) {
  return round_to_ints(clamp_nan_to_low(values, VecF32{}, splat<VecF32>(255.f)));
}

// Loads and stores floats with planes of either type. Bytes are rounded and saturated.
TORCHAUG_INLINE VecF32 load_floats(const float* source) { return load<VecF32>(source); }
TORCHAUG_INLINE VecF32 load_floats(const uint8_t* source) { return to_floats(load_widened(source)); }
TORCHAUG_INLINE void store_floats(float* destination, VecF32 values) { store(destination, values); }
TORCHAUG_INLINE void store_floats(uint8_t* destination, VecF32 values) {
  store_narrowed(destination, round_to_levels(values));
}

// Stores four consecutive vectors at once, which takes fewer shuffles.
TORCHAUG_INLINE void store_floats(uint8_t* destination, const VecF32 (&vectors)[4]) {
  VecI32 integers[4];
  for (int i = 0; i < 4; ++i) integers[i] = round_to_ints(minimum(splat<VecF32>(255.f), vectors[i]));
  store(destination, transpose_block_quarters(pack_block_quarters(integers)));
}

// Levels in 16-bit fixed point are centered on 128, which gains one bit of headroom. Widened, they have 8 fraction
// bits.
struct WidenedBytes {
  VecI16 low, high;
};

TORCHAUG_INLINE WidenedBytes widen_centered(VecU8 levels) {
  const VecU8 centered = levels ^ 0x80;
  return {(VecI16)zip_low<1>(VecU8{}, centered), (VecI16)zip_high<1>(VecU8{}, centered)};
}

// Added to a centered level with 6 fraction bits, this makes `pack_levels` uncenter and round it.
inline constexpr int16_t kUncenter = 128 * 64 + 32;

TORCHAUG_INLINE VecU8 pack_levels(VecI16 low, VecI16 high) { return pack(low >> 6, high >> 6); }

TORCHAUG_INLINE VecI16 fixed_point(double value, int fraction_bits) {
  const double scaled = value * (1 << fraction_bits);
  return splat<VecI16>(int16_t(scaled + (scaled < 0 ? -0.5 : 0.5)));
}

}  // namespace torchaug::cpu::TORCHAUG_ISA

// The primitives that the templates in pixel/ call.
namespace torchaug {
using cpu::TORCHAUG_ISA::round_down;
using cpu::TORCHAUG_ISA::round_nearest;
using cpu::TORCHAUG_ISA::square_root;
using cpu::TORCHAUG_ISA::to_floats;
}  // namespace torchaug
