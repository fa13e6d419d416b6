// The primitives that compiler vectors cannot express, for SSE4.2, AVX2 and AVX-512.
#pragma once

#include "cpu/vectors.h"

namespace torchaug::cpu::TORCHAUG_ISA {

#if TORCHAUG_VECTOR_BYTES == 64
#define X86(name) _mm512_##name
#define X86_INTEGER __m512i
#elif TORCHAUG_VECTOR_BYTES == 32
#define X86(name) _mm256_##name
#define X86_INTEGER __m256i
#else
#define X86(name) _mm_##name
#define X86_INTEGER __m128i
#endif
#define X86_BINARY(name, a, b) X86(name)((X86_INTEGER)(a), (X86_INTEGER)(b))

// Alternate kSize-byte elements of `a` and `b`, from the low or the high half of each block.
template <int kSize, class Vector>
TORCHAUG_INLINE Vector zip_low(Vector a, Vector b) {
  if constexpr (kSize == 1) return (Vector)X86_BINARY(unpacklo_epi8, a, b);
  if constexpr (kSize == 2) return (Vector)X86_BINARY(unpacklo_epi16, a, b);
  if constexpr (kSize == 4) return (Vector)X86_BINARY(unpacklo_epi32, a, b);
}

template <int kSize, class Vector>
TORCHAUG_INLINE Vector zip_high(Vector a, Vector b) {
  if constexpr (kSize == 1) return (Vector)X86_BINARY(unpackhi_epi8, a, b);
  if constexpr (kSize == 2) return (Vector)X86_BINARY(unpackhi_epi16, a, b);
  if constexpr (kSize == 4) return (Vector)X86_BINARY(unpackhi_epi32, a, b);
}

// a * b / 2^15, rounded.
TORCHAUG_INLINE VecI16 multiply_high(VecI16 a, VecI16 b) { return (VecI16)X86_BINARY(mulhrs_epi16, a, b); }
TORCHAUG_INLINE VecI16 add_saturated(VecI16 a, VecI16 b) { return (VecI16)X86_BINARY(adds_epi16, a, b); }
TORCHAUG_INLINE VecU8 add_saturated(VecU8 a, VecU8 b) { return (VecU8)X86_BINARY(adds_epu8, a, b); }
TORCHAUG_INLINE VecU8 subtract_saturated(VecU8 a, VecU8 b) { return (VecU8)X86_BINARY(subs_epu8, a, b); }
// In each block, `low`'s words and then `high`'s, saturated to [0, 255].
TORCHAUG_INLINE VecU8 pack(VecI16 low, VecI16 high) { return (VecU8)X86_BINARY(packus_epi16, low, high); }
// In each block, `low`'s integers and then `high`'s, saturated to 16 bits.
TORCHAUG_INLINE VecI16 pack_signed(VecI32 low, VecI32 high) { return (VecI16)X86_BINARY(packs_epi32, low, high); }
// Lane i is a[2i] * b[2i] + a[2i + 1] * b[2i + 1].
TORCHAUG_INLINE VecI32 multiply_add_pairs(VecI16 a, VecI16 b) { return (VecI32)X86_BINARY(madd_epi16, a, b); }
TORCHAUG_INLINE VecU64 sum_eights(VecU8 bytes) { return (VecU64)X86_BINARY(sad_epu8, bytes, VecU8{}); }

// Indices are below 16, or have their top bit set to give 0.
TORCHAUG_INLINE Block shuffle(Block table, Block indices) {
  return (Block)_mm_shuffle_epi8((__m128i)table, (__m128i)indices);
}

// As `shuffle` in each block.
TORCHAUG_INLINE VecU8 shuffle_blocks(VecU8 tables, VecU8 indices) {
  return (VecU8)X86_BINARY(shuffle_epi8, tables, indices);
}

// Fills each block with its own lane kLane.
template <int kLane>
TORCHAUG_INLINE VecI32 broadcast_in_blocks(VecI32 values) {
  constexpr int i = kLane;
#if TORCHAUG_VECTOR_BYTES == 64
  return __builtin_shufflevector(values, values, i, i, i, i, i + 4, i + 4, i + 4, i + 4, i + 8, i + 8, i + 8, i + 8,
                                 i + 12, i + 12, i + 12, i + 12);
#elif TORCHAUG_VECTOR_BYTES == 32
  return __builtin_shufflevector(values, values, i, i, i, i, i + 4, i + 4, i + 4, i + 4);
#else
  return __builtin_shufflevector(values, values, i, i, i, i);
#endif
}

// As `shuffle` in each block, but an index counts from 0x70.
TORCHAUG_INLINE VecU8 shuffle_from_0x70(VecU8 tables, VecU8 indices) { return shuffle_blocks(tables, indices); }

// A table of 256 bytes. Each half is searched in steps of 16 levels: a shuffle gives 0 once its index is negative, and
// each part holds the difference from the part before it.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* entries) {
    for (int part = 0; part < kBlock; ++part) {
      const Block previous = part % 8 ? load<Block>(entries + (part - 1) * kBlock) : Block{};
      const Block difference = load<Block>(entries + part * kBlock) ^ previous;
      for (int block = 0; block < kVectorBytes / kBlock; ++block) store((Block*)&parts_[part] + block, difference);
    }
  }

  [[gnu::always_inline]] VecU8 look_up(VecU8 levels) const {
    VecU8 indices[] = {levels, levels ^ 0x80}, results[2] = {};
#pragma GCC unroll 16
    for (int step = 0; step < kBlock; ++step) {
      results[step % 2] ^= shuffle_blocks(parts_[step % 2 * 8 + step / 2], indices[step % 2]);
      indices[step % 2] = (VecU8)X86_BINARY(subs_epi8, indices[step % 2], splat<VecU8>(uint8_t(kBlock)));
    }
    return results[0] | results[1];
  }

 private:
  VecU8 parts_[kBlock];
};

TORCHAUG_INLINE VecI32 round_to_ints(VecF32 values) { return (VecI32)X86(cvtps_epi32(values)); }
TORCHAUG_INLINE VecF32 square_root(VecF32 values) { return X86(sqrt_ps)(values); }
TORCHAUG_INLINE void finish_streaming() { _mm_sfence(); }

// Stores past the cache, to an aligned address.
template <class Vector>
TORCHAUG_INLINE void stream(void* destination, Vector vector) {
  if constexpr (sizeof vector == 16) {
    _mm_stream_si128((__m128i*)destination, (__m128i)vector);
#if TORCHAUG_VECTOR_BYTES >= 32
  } else if constexpr (sizeof vector == 32) {
    _mm256_stream_si256((__m256i*)destination, (__m256i)vector);
#endif
#if TORCHAUG_VECTOR_BYTES >= 64
  } else if constexpr (sizeof vector == 64) {
    _mm512_stream_si512((__m512i*)destination, (__m512i)vector);
#endif
  } else {
    store(destination, vector);
  }
}

#if TORCHAUG_VECTOR_BYTES == 64

template <int kIndex, class Vector>
TORCHAUG_INLINE Block extract_block(Vector vector) {
  return (Block)_mm512_extracti32x4_epi32((__m512i)vector, kIndex);
}
TORCHAUG_INLINE bool all_set(VecI32 mask) { return _mm512_movepi32_mask((__m512i)mask) == 0xFFFF; }
// Block i of the result is `block_at(i)`.
template <class BlockAt>
TORCHAUG_INLINE VecU8 join_blocks(BlockAt block_at) {
  const __m256i low = _mm256_set_m128i((__m128i)block_at(1), (__m128i)block_at(0));
  const __m256i high = _mm256_set_m128i((__m128i)block_at(3), (__m128i)block_at(2));
  return (VecU8)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}
// The index of the first byte of `mask` that is 0xFF, or kVectorBytes if all are 0.
TORCHAUG_INLINE int find_first_set(VecU8 mask) {
  return std::countr_zero(uint64_t(_mm512_movepi8_mask((__m512i)mask)));
}
// Zero-extends kI16Lanes bytes.
TORCHAUG_INLINE VecI16 load_widened_words(const uint8_t* source) {
  return (VecI16)_mm512_cvtepu8_epi16(load<__m256i>(source));
}
// The first 8 bytes of every block, and then the last 8 bytes of every block.
TORCHAUG_INLINE VecU8 group_block_halves(VecU8 bytes) {
  return (VecU8)__builtin_shufflevector((VecU64)bytes, (VecU64)bytes, 0, 2, 4, 6, 1, 3, 5, 7);
}
TORCHAUG_INLINE VecU8 repeat_block(Block block) { return (VecU8)_mm512_broadcast_i32x4((__m128i)block); }
TORCHAUG_INLINE VecI32 load_widened(const uint8_t* source) {
  return (VecI32)_mm512_cvtepu8_epi32(load<__m128i>(source));
}
// The values are in [0, 255].
TORCHAUG_INLINE void store_narrowed(uint8_t* destination, VecI32 values) {
  store(destination, _mm512_cvtepi32_epi8((__m512i)values));
}
TORCHAUG_INLINE HalfVecU16 narrow(VecU32 values) { return (HalfVecU16)_mm512_cvtepi32_epi16((__m512i)values); }
TORCHAUG_INLINE VecF32 round_down(VecF32 values) { return _mm512_roundscale_ps(values, _MM_FROUND_TO_NEG_INF); }
TORCHAUG_INLINE HalfVecU16 to_float16(VecF32 values) { return (HalfVecU16)_mm512_cvtps_ph(values, 0); }
TORCHAUG_INLINE VecF32 from_float16(HalfVecU16 values) { return _mm512_cvtph_ps((__m256i)values); }
#define TORCHAUG_HAS_FLOAT16

#elif TORCHAUG_VECTOR_BYTES == 32

template <int kIndex, class Vector>
TORCHAUG_INLINE Block extract_block(Vector vector) {
  return (Block)(kIndex ? _mm256_extracti128_si256((__m256i)vector, 1) : _mm256_castsi256_si128((__m256i)vector));
}
template <class BlockAt>
TORCHAUG_INLINE VecU8 join_blocks(BlockAt block_at) {
  return (VecU8)_mm256_set_m128i((__m128i)block_at(1), (__m128i)block_at(0));
}
TORCHAUG_INLINE bool all_set(VecI32 mask) { return _mm256_movemask_ps((__m256)mask) == 0xFF; }
TORCHAUG_INLINE int find_first_set(VecU8 mask) {
  return std::countr_zero(uint32_t(_mm256_movemask_epi8((__m256i)mask)));
}
TORCHAUG_INLINE VecI16 load_widened_words(const uint8_t* source) {
  return (VecI16)_mm256_cvtepu8_epi16(load<__m128i>(source));
}
TORCHAUG_INLINE VecU8 group_block_halves(VecU8 bytes) {
  return (VecU8)__builtin_shufflevector((VecU64)bytes, (VecU64)bytes, 0, 2, 1, 3);
}
TORCHAUG_INLINE VecU8 repeat_block(Block block) { return (VecU8)_mm256_broadcastsi128_si256((__m128i)block); }
TORCHAUG_INLINE VecI32 load_widened(const uint8_t* source) {
  return (VecI32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source)));
}
TORCHAUG_INLINE HalfVecU16 narrow(VecU32 values) {
  return (HalfVecU16)_mm_packus_epi32((__m128i)extract_block<0>(values), (__m128i)extract_block<1>(values));
}
TORCHAUG_INLINE void store_narrowed(uint8_t* destination, VecI32 values) {
  const auto words = (__m128i)narrow((VecU32)values);
  store(destination, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
}
TORCHAUG_INLINE VecF32 round_down(VecF32 values) { return _mm256_floor_ps(values); }
TORCHAUG_INLINE HalfVecU16 to_float16(VecF32 values) { return (HalfVecU16)_mm256_cvtps_ph(values, 0); }
TORCHAUG_INLINE VecF32 from_float16(HalfVecU16 values) { return _mm256_cvtph_ps((__m128i)values); }
#define TORCHAUG_HAS_FLOAT16

#else

TORCHAUG_INLINE int find_first_set(VecU8 mask) { return std::countr_zero(uint16_t(_mm_movemask_epi8((__m128i)mask))); }
TORCHAUG_INLINE VecI16 load_widened_words(const uint8_t* source) {
  return (VecI16)_mm_cvtepu8_epi16(_mm_cvtsi64_si128(load<int64_t>(source)));
}
TORCHAUG_INLINE bool all_set(VecI32 mask) { return _mm_movemask_ps((__m128)mask) == 0xF; }
TORCHAUG_INLINE VecI32 load_widened(const uint8_t* source) {
  return (VecI32)_mm_cvtepu8_epi32(_mm_cvtsi32_si128(load<int32_t>(source)));
}
TORCHAUG_INLINE HalfVecU16 narrow(VecU32 values) {
  return (HalfVecU16)_mm_cvtsi128_si64(_mm_packus_epi32((__m128i)values, (__m128i)values));
}
TORCHAUG_INLINE void store_narrowed(uint8_t* destination, VecI32 values) {
  const __m128i words = _mm_packus_epi32((__m128i)values, (__m128i)values);
  store(destination, _mm_cvtsi128_si32(_mm_packus_epi16(words, words)));
}
TORCHAUG_INLINE VecF32 round_down(VecF32 values) { return _mm_floor_ps(values); }

#endif

#undef X86
#undef X86_INTEGER
#undef X86_BINARY

}  // namespace torchaug::cpu::TORCHAUG_ISA
