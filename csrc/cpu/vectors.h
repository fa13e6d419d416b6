// The vector types of this unit's instruction set. A "block" is 16 bytes of one: shuffles stay inside blocks.
#pragma once

#include "pixel/lanes.h"

namespace torchaug::cpu::TORCHAUG_ISA {

inline constexpr int kVectorBytes = TORCHAUG_VECTOR_BYTES;
inline constexpr int kI16Lanes = kVectorBytes / 2;
inline constexpr int kF32Lanes = kVectorBytes / 4;
inline constexpr int kBlock = 16;

typedef uint8_t VecU8 __attribute__((vector_size(kVectorBytes)));
typedef int16_t VecI16 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t VecU16 __attribute__((vector_size(kVectorBytes)));
typedef int32_t VecI32 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t VecU32 __attribute__((vector_size(kVectorBytes)));
typedef uint64_t VecU64 __attribute__((vector_size(kVectorBytes)));
typedef float VecF32 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t HalfVecU16 __attribute__((vector_size(kVectorBytes / 2)));  // as many as VecF32
typedef uint8_t Block __attribute__((vector_size(kBlock)));

template <class Vector>
TORCHAUG_INLINE Vector load(const void* source) {
  Vector vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
TORCHAUG_INLINE void store(void* destination, Vector vector) {
  __builtin_memcpy(destination, &vector, sizeof vector);
}

#if TORCHAUG_VECTOR_BYTES == 16
// A vector is one block. Wider instruction sets have these among their primitives.
template <int kIndex, class Vector>
TORCHAUG_INLINE Block extract_block(Vector vector) {
  return (Block)vector;
}
template <class BlockAt>
TORCHAUG_INLINE VecU8 join_blocks(BlockAt block_at) {
  return block_at(0);
}
TORCHAUG_INLINE VecU8 repeat_block(Block block) { return block; }
TORCHAUG_INLINE VecU8 group_block_halves(VecU8 bytes) { return bytes; }
#endif

}  // namespace torchaug::cpu::TORCHAUG_ISA
