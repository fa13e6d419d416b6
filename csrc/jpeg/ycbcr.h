// Chroma upsampling and the conversion to RGB, one row at a time, with libjpeg's rounding.
#pragma once

#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// In the functions below, every input row can be read, and every temporary row written, a vector past its end.

// Returns 3 * near + far, the vertical triangle filter with 2 fraction bits.
TORCHAUG_INLINE VecI16 blend_rows(const uint8_t* near, const uint8_t* far) {
  const VecI16 near_words = load_widened_words(near);
  return near_words + near_words + near_words + load_widened_words(far);
}

inline void upsample_vertically(const uint8_t* near, const uint8_t* far, int length, bool is_lower_row,
                                uint8_t* output) {
  const auto rounding = splat<VecI16>(int16_t(is_lower_row ? 2 : 1));
  const auto blend = [&](int x) { return (blend_rows(near + x, far + x) + rounding) >> 2; };
  for (int x = 0; x < length; x += kVectorBytes) store(output + x, pack_in_order(blend(x), blend(x + kI16Lanes)));
}

// Doubles the row's length with the triangle filter, which repeats both ends. With `near == far` it acts only
// horizontally. `sums` is temporary, with room for one value before it.
inline void upsample_horizontally(const uint8_t* near, const uint8_t* far, int length, bool is_two_dimensional,
                                  int16_t* sums, uint8_t* output) {
  for (int x = 0; x < length; x += kI16Lanes) store(sums + x, blend_rows(near + x, far + x));
  sums[-1] = sums[0];
  sums[length] = sums[length - 1];
  const auto left_rounding = splat<VecI16>(int16_t(is_two_dimensional ? 8 : 4));
  const auto right_rounding = splat<VecI16>(int16_t(is_two_dimensional ? 7 : 8));
  for (int x = 0; x < length; x += kI16Lanes) {
    const auto center = load<VecU16>(sums + x), tripled = center + center + center;
    const VecU16 left = (tripled + load<VecU16>(sums + x - 1) + (VecU16)left_rounding) >> 4;
    const VecU16 right = (tripled + load<VecU16>(sums + x + 1) + (VecU16)right_rounding) >> 4;
    store(output + 2 * x, left | right << 8);
  }
}

inline void repeat_horizontally(const uint8_t* input, int length, uint8_t* output) {
  for (int x = 0; x < length; x += kI16Lanes) store(output + 2 * x, (VecU16)load_widened_words(input + x) * 0x101);
}

// Converts kVectorBytes pixels. libjpeg's factors have 16 fraction bits, and these round alike for every input.
TORCHAUG_INLINE void convert_vector_to_rgb(VecU8 luma, VecU8 blue, VecU8 red, uint8_t* output,
                                           ptrdiff_t channel_stride) {
  constexpr int16_t kRedFraction = 13173, kBlueFraction = 25297;  // 0.402 and 0.772
  constexpr int16_t kGreenFromBlue = -11277, kGreenFromRed = -23401;
  const auto green_weights = (VecI16)splat<VecU32>(uint32_t(uint16_t(kGreenFromRed)) << 16 | uint16_t(kGreenFromBlue));
  VecI16 rgb[2][3];
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    const auto widen = [=](VecU8 bytes) {
      return (VecI16)(half ? zip_high<1>(bytes, VecU8{}) : zip_low<1>(bytes, VecU8{}));
    };
    const VecI16 y = widen(luma), cb = widen(blue) - 128, cr = widen(red) - 128;
    const auto to_green = [&](VecI16 pairs) { return (multiply_add_pairs(pairs, green_weights) + (1 << 14)) >> 15; };
    rgb[half][0] = y + cr + multiply_high(cr, splat<VecI16>(kRedFraction));
    rgb[half][1] = y + pack_signed(to_green(zip_low<2>(cb, cr)), to_green(zip_high<2>(cb, cr)));
    rgb[half][2] = y + cb + multiply_high(cb, splat<VecI16>(kBlueFraction));
  }
#pragma GCC unroll 3
  for (int channel = 0; channel < 3; ++channel)
    store(output + channel * channel_stride, pack(rgb[0][channel], rgb[1][channel]));
}

// Writes exactly `length` pixels to each of three planes.
inline void convert_row_to_rgb(const uint8_t* luma, const uint8_t* blue, const uint8_t* red, int length,
                               uint8_t* output, ptrdiff_t channel_stride) {
  if (length < kVectorBytes) {
    uint8_t planes[3][kVectorBytes];
    convert_vector_to_rgb(load<VecU8>(luma), load<VecU8>(blue), load<VecU8>(red), planes[0], kVectorBytes);
    for (int channel = 0; channel < 3; ++channel)
      std::memcpy(output + channel * channel_stride, planes[channel], length);
    return;
  }
  for (int next = 0; next < length; next += kVectorBytes) {
    const int x = std::min(next, length - kVectorBytes);  // the last vector overlaps the one before
    convert_vector_to_rgb(load<VecU8>(luma + x), load<VecU8>(blue + x), load<VecU8>(red + x), output + x,
                          channel_stride);
  }
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
