// The primitives of simd_x86.h, which describes them, for 64-bit Arm.
#pragma once

#include "cpu/vectors.h"

namespace torchaug::cpu::TORCHAUG_ISA {

template <int kSize, class Vector>
TORCHAUG_INLINE Vector zip_low(Vector a, Vector b) {
  if constexpr (kSize == 1) return (Vector)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b);
  if constexpr (kSize == 2) return (Vector)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
  if constexpr (kSize == 4) return (Vector)vzip1q_u32((uint32x4_t)a, (uint32x4_t)b);
}

template <int kSize, class Vector>
TORCHAUG_INLINE Vector zip_high(Vector a, Vector b) {
  if constexpr (kSize == 1) return (Vector)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b);
  if constexpr (kSize == 2) return (Vector)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
  if constexpr (kSize == 4) return (Vector)vzip2q_u32((uint32x4_t)a, (uint32x4_t)b);
}

TORCHAUG_INLINE VecI16 multiply_high(VecI16 a, VecI16 b) { return vqrdmulhq_s16(a, b); }
TORCHAUG_INLINE VecI16 add_saturated(VecI16 a, VecI16 b) { return vqaddq_s16(a, b); }
TORCHAUG_INLINE VecU8 add_saturated(VecU8 a, VecU8 b) { return vqaddq_u8(a, b); }
TORCHAUG_INLINE VecU8 subtract_saturated(VecU8 a, VecU8 b) { return vqsubq_u8(a, b); }
TORCHAUG_INLINE VecU8 pack(VecI16 low, VecI16 high) { return vqmovun_high_s16(vqmovun_s16(low), high); }
TORCHAUG_INLINE VecI16 pack_signed(VecI32 low, VecI32 high) { return vqmovn_high_s32(vqmovn_s32(low), high); }
TORCHAUG_INLINE VecI32 multiply_add_pairs(VecI16 a, VecI16 b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
TORCHAUG_INLINE VecU8 shuffle_blocks(VecU8 tables, VecU8 indices) { return vqtbl1q_u8(tables, indices); }
template <int kLane>
TORCHAUG_INLINE VecI32 broadcast_in_blocks(VecI32 values) {
  return vdupq_laneq_s32(values, kLane);
}
TORCHAUG_INLINE int find_first_set(VecU8 mask) {
  return std::countr_zero(vget_lane_u64((uint64x1_t)vshrn_n_u16((uint16x8_t)mask, 4), 0)) / 4;
}
TORCHAUG_INLINE VecI16 load_widened_words(const uint8_t* source) { return (VecI16)vmovl_u8(vld1_u8(source)); }
TORCHAUG_INLINE VecU64 sum_eights(VecU8 bytes) { return (VecU64)vpaddlq_u32(vpaddlq_u16(vpaddlq_u8(bytes))); }
TORCHAUG_INLINE Block shuffle(Block table, Block indices) { return vqtbl1q_u8(table, indices); }
TORCHAUG_INLINE VecU8 shuffle_from_0x70(VecU8 tables, VecU8 indices) { return vqtbl1q_u8(tables, indices - 0x70); }
TORCHAUG_INLINE VecI32 round_to_ints(VecF32 values) { return vcvtnq_s32_f32(values); }
TORCHAUG_INLINE VecF32 square_root(VecF32 values) { return vsqrtq_f32(values); }
TORCHAUG_INLINE VecF32 round_down(VecF32 values) { return vrndmq_f32(values); }

class ByteTable {
 public:
  explicit ByteTable(const uint8_t* entries) {
    for (int part = 0; part < 4; ++part) parts_[part] = vld1q_u8_x4(entries + 64 * part);
  }

  VecU8 look_up(VecU8 levels) const {
    VecU8 result = vqtbl4q_u8(parts_[0], levels);
    for (int part = 1; part < 4; ++part) result = vqtbx4q_u8(result, parts_[part], levels - uint8_t(64 * part));
    return result;
  }

 private:
  uint8x16x4_t parts_[4];
};

// Arm cores notice by themselves when whole lines are being written.
template <class Vector>
TORCHAUG_INLINE void stream(void* destination, Vector vector) {
  store(destination, vector);
}
TORCHAUG_INLINE void finish_streaming() {}

TORCHAUG_INLINE bool all_set(VecI32 mask) { return vminvq_u32((uint32x4_t)mask) != 0; }
TORCHAUG_INLINE VecI32 load_widened(const uint8_t* source) {
  return (VecI32)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(source)))));
}
TORCHAUG_INLINE HalfVecU16 narrow(VecU32 values) { return vmovn_u32(values); }
TORCHAUG_INLINE void store_narrowed(uint8_t* destination, VecI32 values) {
  const uint16x4_t words = narrow((VecU32)values);
  store(destination, vget_lane_u32((uint32x2_t)vmovn_u16(vcombine_u16(words, words)), 0));
}
TORCHAUG_INLINE HalfVecU16 to_float16(VecF32 values) { return (HalfVecU16)vcvt_f16_f32(values); }
TORCHAUG_INLINE VecF32 from_float16(HalfVecU16 values) { return vcvt_f32_f16((float16x4_t)values); }
#define TORCHAUG_HAS_FLOAT16

}  // namespace torchaug::cpu::TORCHAUG_ISA
