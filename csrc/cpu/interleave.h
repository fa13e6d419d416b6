// Between planar rows and channels-last.
#pragma once

#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// Block b of the output is the union, over the channels c, of a shuffle of c's block by table[b][c].
template <int kSize, int kChannels>
inline constexpr auto kInterleaveShuffles = [] {
  std::array<std::array<std::array<uint8_t, kBlock>, kChannels>, kChannels> table{};
  for (int byte = 0; byte < kChannels * kBlock; ++byte) {
    const int element = byte / kSize;
    for (int channel = 0; channel < kChannels; ++channel) {
      table[byte / kBlock][channel][byte % kBlock] =
          element % kChannels == channel ? element / kChannels * kSize + byte % kSize : 0x80;
    }
  }
  return table;
}();

// Interleaves the whole blocks of a row, and returns how many bytes of each channel that was.
template <int kSize, int kChannels>
inline ptrdiff_t interleave_blocks(const uint8_t* rows, ptrdiff_t channel_stride, ptrdiff_t length, uint8_t* output) {
  for (ptrdiff_t x = 0; x + kBlock <= length; x += kBlock) {
    Block inputs[kChannels];
    for (int channel = 0; channel < kChannels; ++channel)
      inputs[channel] = load<Block>(rows + channel * channel_stride + x);
    for (int block = 0; block < kChannels; ++block) {
      Block result{};
      for (int channel = 0; channel < kChannels; ++channel) {
        result |= shuffle(inputs[channel], load<Block>(&kInterleaveShuffles<kSize, kChannels>[block][channel]));
      }
      store(output + x * kChannels + block * kBlock, result);
    }
  }
  return length / kBlock * kBlock;
}

// The same for 2^kRounds channels, which take far fewer shuffles as a transposition.
template <int kSize, int kRounds>
inline ptrdiff_t interleave_vectors(const uint8_t* rows, ptrdiff_t channel_stride, ptrdiff_t length, uint8_t* output) {
  constexpr int kChannels = 1 << kRounds;
  // The last vector overlaps the one before.
  for (ptrdiff_t next = 0; next < length; next += kVectorBytes) {
    const ptrdiff_t x = std::min(next, length - kVectorBytes);
    VecU8 parts[kChannels];
    for (int i = 0; i < kChannels; ++i) parts[i] = load<VecU8>(rows + i * channel_stride + x);
    transpose_blocks<kSize, kRounds>(parts);
    for (int i = 0; i < kChannels; ++i) store_blocks(output + kChannels * x + i * kBlock, kChannels * kBlock, parts[i]);
  }
  return length;
}

// `rows` is the first channel's row of `width` elements of kSize bytes.
template <int kSize>
inline void interleave(const uint8_t* rows, ptrdiff_t channel_stride, int channels, ptrdiff_t width, uint8_t* output) {
  const ptrdiff_t length = width * kSize;
  ptrdiff_t x = 0;
  if (channels == 3) x = interleave_blocks<kSize, 3>(rows, channel_stride, length, output);
  if (length >= kVectorBytes) {
    if (channels == 2) x = interleave_vectors<kSize, 1>(rows, channel_stride, length, output);
    if (channels == 4) x = interleave_vectors<kSize, 2>(rows, channel_stride, length, output);
    if (channels == 8) x = interleave_vectors<kSize, 3>(rows, channel_stride, length, output);
  }
  for (; x < length; x += kSize) {
    for (int channel = 0; channel < channels; ++channel) {
      std::memcpy(output + x * channels + channel * kSize, rows + channel * channel_stride + x, kSize);
    }
  }
}

// The functions below split `length` adjacent pixels, in whole vectors, into planes. If `is_reversed`, `pixels` is the
// first of the last 16 pixels, and the planes start with the last one. `prefetch_offset` leads to the next row.

// At each position of a block, one of three consecutive blocks holds a given channel. So two selections gather the
// channel, and one shuffle orders it.
inline void split_3_byte_pixels(const uint8_t* pixels, int length, bool is_reversed, ptrdiff_t prefetch_offset,
                                uint8_t* planes, ptrdiff_t plane_stride) {
  typedef int8_t Mask __attribute__((vector_size(kVectorBytes)));
  const ptrdiff_t advance = is_reversed ? -3 * kBlock : 3 * kBlock;
  const VecU8 positions = repeat_block(Block{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
  const VecU8 starts = 3 * (is_reversed ? 15 - positions : positions);
  const VecU8 residues = repeat_block(Block{0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0});
  const Mask masks[] = {residues == 0, residues == 1, residues == 2};
  const VecU8 orders[] = {starts & 15, (starts + 1) & 15, (starts + 2) & 15};
  for (int x = 0; x < length; x += kVectorBytes, pixels += kVectorBytes / kBlock * advance) {
    VecU8 blocks[3];
    for (int i = 0; i < 3; ++i)
      blocks[i] = join_blocks([&](int block) { return load<Block>(pixels + block * advance + i * kBlock); });
    for (int line = 0; line < 3 * kVectorBytes; line += kAlignment) __builtin_prefetch(pixels + prefetch_offset + line);
#pragma GCC unroll 3
    for (int channel = 0; channel < 3; ++channel) {
      const VecU8 gathered = masks[channel] < 0 ? blocks[0] : masks[(channel + 2) % 3] < 0 ? blocks[1] : blocks[2];
      store(planes + channel * plane_stride + x, shuffle_blocks(gathered, orders[channel]));
    }
  }
}

// Stores the first `channel_count` planes.
inline void split_4_byte_pixels(const uint8_t* pixels, int length, bool is_reversed, ptrdiff_t prefetch_offset,
                                uint8_t* planes, ptrdiff_t plane_stride, int channel_count) {
  const ptrdiff_t advance = is_reversed ? -4 * kBlock : 4 * kBlock;
  const VecU8 order = repeat_block(Block{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}) ^
                      splat<VecU8>(uint8_t(12 * is_reversed));
  for (int x = 0; x < length; x += kVectorBytes, pixels += kVectorBytes / kBlock * advance) {
    VecU8 vectors[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const uint8_t* const first = pixels + (is_reversed ? 3 - i : i) * kBlock;
      vectors[i] = shuffle_blocks(join_blocks([&](int block) { return load<Block>(first + block * advance); }), order);
    }
    for (int line = 0; line < 4 * kVectorBytes; line += kAlignment) __builtin_prefetch(pixels + prefetch_offset + line);
    transpose_blocks<4, 2>(vectors);
#pragma GCC unroll 4
    for (int channel = 0; channel < 4; ++channel) {
      if (channel < channel_count) store(planes + channel * plane_stride + x, vectors[channel]);
    }
  }
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
