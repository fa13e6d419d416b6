// Parses the segments of a JPEG file up to its scan.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

namespace torchaug::jpeg {

inline constexpr int kBlockSide = 8;
inline constexpr int kBlockLength = kBlockSide * kBlockSide;
inline constexpr int kMaxComponents = 3;
inline constexpr int kMaxMcuBlocks = 10;
inline constexpr int kMaxCodeLength = 16;

constexpr int divide_rounding_up(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

// A DHT table: the number of codes of each length, followed by their symbols. The codes form a prefix code.
using HuffmanDefinition = std::span<const uint8_t>;

struct Component {
  int horizontal_blocks, vertical_blocks;           // in one MCU (minimum coded unit): 1 or 2
  std::array<uint16_t, kBlockLength> quantization;  // in zigzag order
  HuffmanDefinition dc_table, ac_table;

  int get_block_count() const { return horizontal_blocks * vertical_blocks; }
};

// A sequential, Huffman-coded, 8-bit file with one scan, in gray or YCbCr. No chroma component has more blocks than
// the luma component, and both have the same sampling.
struct Header {
  int height, width;  // as stored, before any orientation
  int component_count;
  std::array<Component, kMaxComponents> component_storage;
  int restart_interval;           // in MCUs, or 0
  std::span<const uint8_t> scan;  // from the first entropy-coded byte to the end of the file
  int orientation;                // from 1 to 8, or 0 if Pillow must read the metadata

  std::span<const Component> get_components() const { return {component_storage.data(), size_t(component_count)}; }
  const Component& get_luma() const { return component_storage[0]; }
  int get_mcus_per_row() const { return divide_rounding_up(width, kBlockSide * get_luma().horizontal_blocks); }
  int get_mcu_count() const {
    return get_mcus_per_row() * divide_rounding_up(height, kBlockSide * get_luma().vertical_blocks);
  }
  int get_blocks_per_mcu() const {
    return get_luma().get_block_count() + (component_count > 1 ? 2 * component_storage[1].get_block_count() : 0);
  }
};

// Returns nothing for any other file, and for any irregular header. Pillow decodes or rejects those.
std::optional<Header> parse_header(std::span<const uint8_t> file);

}  // namespace torchaug::jpeg
