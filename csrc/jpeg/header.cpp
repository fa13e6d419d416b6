#include "jpeg/header.h"

#include <algorithm>

#include "jpeg/markers.h"
#include "jpeg/metadata.h"
#include "records.h"

namespace torchaug::jpeg {
namespace {

using ByteSpan = std::span<const uint8_t>;

constexpr int kTableSlots = 4;
constexpr int kMaxSide = 65500;      // libjpeg's limit
constexpr int kMinBitsPerBlock = 2;  // a DC code and an end-of-block code

int read_uint16(ByteSpan bytes, size_t offset) { return bytes[offset] << 8 | bytes[offset + 1]; }

// Each `parse_` method returns whether its segment is regular and supported.
class HeaderParser {
 public:
  std::optional<Header> parse(ByteSpan rest) {
    if (rest.size() < 2 || rest[0] != kMarkerPrefix || rest[1] != kStartOfImage) return std::nullopt;
    for (rest = rest.subspan(2); rest.size() >= 4 && rest[0] == kMarkerPrefix;) {
      const int marker = rest[1];
      if (marker == kMarkerPrefix) {  // a fill byte
        rest = rest.subspan(1);
        continue;
      }
      const size_t length = read_uint16(rest, 2);
      if (length < 2 || length > rest.size() - 2 || !parse_segment(marker, rest.subspan(4, length - 2))) break;
      rest = rest.subspan(2 + length);
      if (marker != kStartOfScan) continue;
      const size_t block_count = size_t(header_.get_mcu_count()) * header_.get_blocks_per_mcu();
      if (block_count * kMinBitsPerBlock > rest.size() * 8 || !is_gray_or_ycbcr()) break;
      header_.scan = rest;
      header_.orientation = metadata_.get_orientation();
      return header_;
    }
    return std::nullopt;
  }

 private:
  bool parse_segment(int marker, ByteSpan payload) {
    switch (marker) {
      case kBaselineFrame:
      case kExtendedFrame:
        return parse_frame(payload);
      case kHuffmanTables:
        return parse_huffman_tables(payload);
      case kQuantizationTables:
        return parse_quantization_tables(payload);
      case kStartOfScan:
        return parse_scan(payload);
      case kRestartInterval:
        if (payload.size() != 2) return false;
        header_.restart_interval = read_uint16(payload, 0);
        return true;
      default:
        metadata_.add_segment(marker, payload);
        return marker == kComment || (marker >= kApp0 && marker <= kApp15);
    }
  }

  bool parse_frame(ByteSpan payload) {
    if (header_.component_count || payload.size() < 6 || payload[0] != 8) return false;
    const int height = header_.height = read_uint16(payload, 1), width = header_.width = read_uint16(payload, 3);
    if (std::min(height, width) < 1 || std::max(height, width) > kMaxSide) return false;
    const size_t count = header_.component_count = payload[5];
    if (int64_t(height) * width > kMaxPixels || (count != 1 && count != 3) || payload.size() != 6 + 3 * count) {
      return false;
    }
    for (size_t index = 0; index < count; ++index) {
      const ByteSpan fields = payload.subspan(6 + 3 * index, 3);
      const int horizontal = fields[1] >> 4, vertical = fields[1] & 15;
      if (horizontal < 1 || horizontal > 2 || vertical < 1 || vertical > 2 || fields[2] >= kTableSlots) return false;
      identifiers_[index] = fields[0];
      quantization_slots_[index] = fields[2];
      // A scan of one component is not interleaved, so its MCU is one block.
      header_.component_storage[index].horizontal_blocks = count > 1 ? horizontal : 1;
      header_.component_storage[index].vertical_blocks = count > 1 ? vertical : 1;
    }
    if (count == 1) return true;
    const auto& [luma, blue, red] = header_.component_storage;
    return blue.horizontal_blocks == red.horizontal_blocks && blue.vertical_blocks == red.vertical_blocks &&
           blue.horizontal_blocks <= luma.horizontal_blocks && blue.vertical_blocks <= luma.vertical_blocks &&
           header_.get_blocks_per_mcu() <= kMaxMcuBlocks && identifiers_[0] != identifiers_[1] &&
           identifiers_[0] != identifiers_[2] && identifiers_[1] != identifiers_[2];
  }

  bool parse_huffman_tables(ByteSpan payload) {
    while (!payload.empty()) {
      const int is_ac = payload[0] >> 4, slot = payload[0] & 15;
      if (is_ac > 1 || slot >= kTableSlots || payload.size() <= kMaxCodeLength) return false;
      size_t symbol_count = 0;
      for (int length = 1, code = 0; length <= kMaxCodeLength; ++length, code *= 2) {
        symbol_count += payload[length];
        code += payload[length];
        if (code >= 1 << length) return false;  // no code may consist only of 1 bits
      }
      if (symbol_count > 256 || payload.size() < 1 + kMaxCodeLength + symbol_count) return false;
      const HuffmanDefinition definition = payload.subspan(1, kMaxCodeLength + symbol_count);
      const auto is_dc_symbol = [](uint8_t symbol) { return symbol < 16; };
      if (!is_ac && !std::ranges::all_of(definition.subspan(kMaxCodeLength), is_dc_symbol)) return false;
      huffman_tables_[is_ac][slot] = definition;
      payload = payload.subspan(1 + definition.size());
    }
    return true;
  }

  bool parse_quantization_tables(ByteSpan payload) {
    while (!payload.empty()) {
      const size_t value_size = 1 + (payload[0] >> 4), slot = payload[0] & 15;
      if (value_size > 2 || slot >= kTableSlots || payload.size() <= kBlockLength * value_size) return false;
      quantization_tables_[slot] = payload.subspan(1, kBlockLength * value_size);
      payload = payload.subspan(1 + kBlockLength * value_size);
    }
    return true;
  }

  bool parse_scan(ByteSpan payload) {
    const size_t count = header_.component_count;
    constexpr uint8_t kAllCoefficients[] = {0, kBlockLength - 1, 0};
    if (!count || payload.size() != 4 + 2 * count || payload[0] != count) return false;
    for (size_t index = 0; index < count; ++index) {
      const int dc_slot = payload[2 + 2 * index] >> 4, ac_slot = payload[2 + 2 * index] & 15;
      if (payload[1 + 2 * index] != identifiers_[index] || std::max(dc_slot, ac_slot) >= kTableSlots) return false;
      Component& component = header_.component_storage[index];
      component.dc_table = huffman_tables_[0][dc_slot];
      component.ac_table = huffman_tables_[1][ac_slot];
      const ByteSpan values = quantization_tables_[quantization_slots_[index]];
      if (component.dc_table.empty() || component.ac_table.empty() || values.empty()) return false;
      for (int i = 0; i < kBlockLength; ++i) {
        component.quantization[i] = uint16_t(values.size() == kBlockLength ? values[i] : read_uint16(values, 2 * i));
      }
    }
    return std::ranges::equal(payload.last(3), kAllCoefficients);
  }

  // libjpeg's rule for the color space.
  bool is_gray_or_ycbcr() const {
    if (header_.component_count == 1 || metadata_.has_jfif) return true;
    if (metadata_.adobe_transform >= 0) return metadata_.adobe_transform == 1;
    return identifiers_ != std::array<int, kMaxComponents>{'R', 'G', 'B'};
  }

  Header header_{};
  MetadataSummary metadata_;
  std::array<int, kMaxComponents> identifiers_{}, quantization_slots_{};
  HuffmanDefinition huffman_tables_[2][kTableSlots];
  ByteSpan quantization_tables_[kTableSlots];
};

}  // namespace

std::optional<Header> parse_header(std::span<const uint8_t> file) { return HeaderParser().parse(file); }

}  // namespace torchaug::jpeg
