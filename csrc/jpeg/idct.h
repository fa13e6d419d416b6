// Dequantization and the inverse DCT, with the integer arithmetic of libjpeg's accurate method ("islow").
//
// Each 16-byte block of a vector belongs to another JPEG block. libjpeg's butterflies round only at the end of a pass,
// so a pass equals a product with an integer matrix, which `multiply_add_pairs` computes without 16-bit sums.
#pragma once

#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// The frequencies in the order of a vector's words: two even pairs, then two odd pairs.
inline constexpr int kPairedFrequencies[jpeg::kBlockSide] = {0, 4, 2, 6, 1, 3, 5, 7};

// The weights of those frequencies for the first half of the outputs. The second half mirrors it with the odd weights
// negated. At size 8 they have 13 fraction bits, and each halving adds one. Size 2 stores its DC weight halved.
template <int kSize>
inline constexpr int16_t kIdctWeights[4][jpeg::kBlockSide] = {};
template <>
inline constexpr int16_t kIdctWeights<8>[4][jpeg::kBlockSide] = {
    {8192, 8192, 10703, 4433, 11363, 9633, 6437, 2260},
    {8192, -8192, 4433, -10704, 9633, -2259, -11362, -6436},
    {8192, -8192, -4433, 10704, 6437, -11362, 2261, 9633},
    {8192, 8192, -10703, -4433, 2260, -6436, 9633, -11363}};
template <>
inline constexpr int16_t kIdctWeights<4>[4][jpeg::kBlockSide] = {{16384, 0, 15137, -6270, 20995, 7373, -4926, -4176},
                                                                 {16384, 0, -15137, 6270, 8697, -17799, 11893, -1730}};
template <>
inline constexpr int16_t kIdctWeights<2>[4][jpeg::kBlockSide] = {{16384, 0, 0, 0, 29692, -10426, 6967, -5906}};

// Vector 4 * half + pair of the first pass holds that pair of vertical frequencies for that half of the columns.
// It is the union of the shuffles [vector][source] of the 8 vectors of coefficients in zigzag order.
struct ZigzagShuffles {
  uint8_t indices[8][8][kVectorBytes];
  bool is_used[8][8];
};

inline constexpr ZigzagShuffles kZigzagShuffles = [] {
  int zigzag_indices[8][8] = {};
  for (int diagonal = 0, index = 0; diagonal < 15; ++diagonal) {
    for (int step = 0; step <= diagonal; ++step) {
      const int row = diagonal % 2 ? step : diagonal - step, column = diagonal - row;
      if (row < 8 && column < 8) zigzag_indices[row][column] = index++;
    }
  }
  ZigzagShuffles shuffles{};
  for (int vector = 0; vector < 8; ++vector) {
    for (int byte = 0; byte < kVectorBytes; ++byte) {
      const int word = byte % kBlock / 2;
      const int row = kPairedFrequencies[vector % 4 * 2 + word % 2];
      const int index = zigzag_indices[row][kPairedFrequencies[vector / 4 * 4 + word / 2]];
      for (int source = 0; source < 8; ++source) {
        shuffles.indices[vector][source][byte] = uint8_t(source == index / 8 ? index % 8 * 2 + byte % 2 : 0x80);
      }
      shuffles.is_used[vector][index / 8] = true;
    }
  }
  return shuffles;
}();

class InverseDct {
 public:
  static constexpr int kBlockBatch = kVectorBytes / kBlock;

  InverseDct() = default;
  // `size` is the side of an output block: 8, or 4, 2 or 1 at a reduced scale.
  InverseDct(const jpeg::Component& component, int size) : size_(size) {
    for (int i = 0; i < 8; ++i) quantization_[i] = (VecI16)repeat_block(load<Block>(&component.quantization[8 * i]));
  }

  // Writes `count` adjacent blocks, whose coefficients start at `base + offsets[i]`. `offsets` and each output row must
  // have room for `count` rounded up to a multiple of kBlockBatch, and the extra blocks' output is arbitrary.
  void transform(const int16_t* base, const int32_t* offsets, int count, uint8_t* output, ptrdiff_t pitch) const {
    const bool is_exact = size_ == 8   ? transform_blocks<8>(base, offsets, count, output, pitch)
                          : size_ == 4 ? transform_blocks<4>(base, offsets, count, output, pitch)
                          : size_ == 2 ? transform_blocks<2>(base, offsets, count, output, pitch)
                                       : transform_dc(base, offsets, count, output);
    // There libjpeg's results depend on how its implementation for the CPU overflows.
    if (!is_exact) jpeg::reject_unsupported_file("a coefficient is out of range");
  }

 private:
  static constexpr int kWeightBits = 13, kExtraBits = 2;
  // Added to a row's DC term between the passes, this rounds the pixels and centers them on 128.
  static constexpr int kDcOffset = (2 * 128 + 1) << (kExtraBits + 2);
  // The first pass must give values in [-kMaxIntermediate, kMaxIntermediate). Pixels in range give a quarter of it.
  static constexpr int kMaxIntermediate = 1 << 14;

  template <int kSize>
  static constexpr int kShift = kWeightBits + (kSize == 8   ? 0
                                               : kSize == 4 ? 1
                                                            : 2);

  template <int kSize>
  struct Constants {
    // [output][pair], for a column in each 32-bit lane.
    static constexpr auto kColumnWeights = [] {
      std::array<std::array<int16_t, kI16Lanes>, 16> weights{};
      for (int i = 0; i < 16 * kI16Lanes; ++i) {
        weights[i / kI16Lanes][i % kI16Lanes] = kIdctWeights<kSize>[i / kI16Lanes / 4][i / kI16Lanes % 4 * 2 + i % 2];
      }
      return weights;
    }();
    // [pair], for an output in each 32-bit lane.
    static constexpr auto kRowWeights = [] {
      std::array<std::array<int16_t, kI16Lanes>, 4> weights{};
      for (int i = 0; i < 4 * kI16Lanes; ++i) {
        weights[i / kI16Lanes][i % kI16Lanes] = kIdctWeights<kSize>[i % 8 / 2][i / kI16Lanes * 2 + i % 2];
      }
      return weights;
    }();
    // Reorders two rows, each of 4 outputs and then their 4 mirror images.
    static constexpr auto kOutputOrder = [] {
      std::array<uint8_t, kVectorBytes> order{};
      for (int i = 0; i < kVectorBytes; ++i)
        order[i] = (i & 8) + (i % kSize < kSize / 2 ? i % kSize : 4 + kSize - 1 - i % kSize);
      return order;
    }();
  };

  // Transforms 4 columns. `rounding` is added before the shift.
  template <int kSize>
  [[gnu::always_inline]] static void transform_columns(const VecI16* pairs, VecI32 rounding, VecI32 (&rows)[kSize]) {
    const auto multiply = [&](int row, int pair) __attribute__((always_inline)) {
      return multiply_add_pairs(pairs[pair], load<VecI16>(&Constants<kSize>::kColumnWeights[4 * row + pair]));
    };
    const auto set_rows = [&](int row, VecI32 even) __attribute__((always_inline)) {
      const VecI32 odd = multiply(row, 2) + multiply(row, 3);
      rows[row] = add_wrapping(even, odd) >> (kShift<kSize> - kExtraBits);
      rows[kSize - 1 - row] = subtract_wrapping(even, odd) >> (kShift<kSize> - kExtraBits);
    };
    if constexpr (kSize == 2) set_rows(0, 2 * multiply(0, 0) + rounding);
#pragma GCC unroll 2
    for (int row = 0; row < kSize / 4; ++row) {
      const VecI32 low = multiply(row, 0) + rounding, high = multiply(row, 1);
      set_rows(row, low + high);
      set_rows(kSize / 2 - 1 - row, low - high);
    }
  }

  template <int kSize>
  [[gnu::always_inline]] static VecI16 transform_row(VecI16 row) {
    const auto multiply = [&]<int kPair>() __attribute__((always_inline)) {
      return multiply_add_pairs((VecI16)broadcast_in_blocks<kPair>((VecI32)row),
                                load<VecI16>(&Constants<kSize>::kRowWeights[kPair]));
    };
    const VecI32 low = multiply.template operator()<0>();
    const VecI32 even = low + (kSize == 2 ? low : multiply.template operator()<1>());
    const VecI32 odd = multiply.template operator()<2>() + multiply.template operator()<3>();
    constexpr int kRowShift = kShift<kSize> + kExtraBits + 3;
    return pack_signed(add_wrapping(even, odd) >> kRowShift, subtract_wrapping(even, odd) >> kRowShift);
  }

  // Each block of `pixels` holds two rows of one JPEG block, at bytes 0 and 8.
  template <int kSize>
  [[gnu::always_inline]] static void store_rows(VecU8 pixels, uint8_t* output, ptrdiff_t pitch) {
    if constexpr (kSize == 8) return store_block_halves(pixels, output, output + pitch);
    for (int i = 0; i < 2 * kBlockBatch; ++i) {
      const uint64_t row = ((VecU64)pixels)[i];
      std::memcpy(output + i % 2 * pitch + i / 2 * kSize, &row, kSize);
    }
  }

  static VecI32 add_wrapping(VecI32 a, VecI32 b) { return (VecI32)((VecU32)a + (VecU32)b); }
  static VecI32 subtract_wrapping(VecI32 a, VecI32 b) { return (VecI32)((VecU32)a - (VecU32)b); }

  template <int kSize>
  [[gnu::noinline]] bool transform_blocks(const int16_t* base, const int32_t* offsets, int count, uint8_t* output,
                                          ptrdiff_t pitch) const {
    constexpr int kColumnShift = kShift<kSize> - kExtraBits;
    const VecI32 rounding = splat<VecI32>(1 << (kColumnShift - 1));
    const VecI32 first_rounding = rounding + ((lane_indices() % 4 == 0) & kDcOffset << kColumnShift);
    const auto range_offset =
        (VecU16)(splat<VecI16>(int16_t(kMaxIntermediate)) - (VecI16)((lane_indices() % 4 == 0) & kDcOffset));
    VecU16 range_flags{};
    for (int first = 0; first < count; first += kBlockBatch, output += kBlockBatch * kSize) {
      const int16_t* blocks[kBlockBatch];
      for (int i = 0; i < kBlockBatch; ++i) blocks[i] = base + offsets[std::min(first + i, count - 1)];
      VecI16 pairs[8] = {};
#pragma GCC unroll 8
      for (int source = 0; source < 8; ++source) {
        const auto quantized = (VecU16)join_blocks([&](int i) { return load<Block>(blocks[i] + 8 * source); });
        const auto coefficients = (VecU8)(quantized * (VecU16)quantization_[source]);
#pragma GCC unroll 8
        for (int vector = 0; vector < 8; ++vector) {
          if (!kZigzagShuffles.is_used[vector][source]) continue;
          pairs[vector] |= (VecI16)shuffle_blocks(coefficients, load<VecU8>(kZigzagShuffles.indices[vector][source]));
        }
      }
      VecI32 even_columns[kSize], odd_columns[kSize];
      transform_columns<kSize>(pairs, first_rounding, even_columns);
      transform_columns<kSize>(pairs + 4, rounding, odd_columns);
#pragma GCC unroll 4
      for (int y = 0; y < kSize; y += 2) {
        const VecI16 upper = pack_signed(even_columns[y], odd_columns[y]);
        const VecI16 lower = pack_signed(even_columns[y + 1], odd_columns[y + 1]);
        range_flags |= ((VecU16)upper + range_offset) | ((VecU16)lower + range_offset);
        const VecU8 pixels = pack(transform_row<kSize>(upper), transform_row<kSize>(lower));
        store_rows<kSize>(shuffle_blocks(pixels, load<VecU8>(&Constants<kSize>::kOutputOrder)), output + y * pitch,
                          pitch);
      }
    }
    return find_first_set((VecU8)((VecI16)range_flags < 0)) == kVectorBytes;
  }

  bool transform_dc(const int16_t* base, const int32_t* offsets, int count, uint8_t* output) const {
    for (int index = 0; index < count; ++index) {
      const int level = (base[offsets[index]] * quantization_[0][0] + 4) >> 3;
      if (level < -512 || level >= 512) return false;
      output[index] = uint8_t(std::clamp(level + 128, 0, 255));
    }
    return true;
  }

  VecI16 quantization_[8];
  int size_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
