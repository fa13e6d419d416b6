#include "jpeg/metadata.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "jpeg/markers.h"

namespace torchaug::jpeg {
namespace {

using namespace std::string_view_literals;

// `bytes` holds at most 4 bytes.
size_t parse_integer(std::string_view bytes, bool is_big_endian = true) {
  size_t value = 0;
  for (size_t i = 0; i < bytes.size(); ++i)
    value = value << 8 | uint8_t(bytes[is_big_endian ? i : bytes.size() - 1 - i]);
  return value;
}

// Whether the first directory is complete and its values do not overlap. Sets `orientation` if it states one.
bool parse_regular_exif(std::string_view tiff, std::optional<int>& orientation) {
  constexpr size_t kHeaderBytes = 8, kEntryBytes = 12, kShortType = 3, kRationalType = 5;
  constexpr size_t kOrientationTag = 0x112, kResolutionTag = 0x11A, kResolutionUnitTag = 0x128;
  constexpr uint8_t kTypeSizes[] = {0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4};
  const bool is_big_endian = tiff.starts_with("MM\0*"sv);
  if (tiff.size() < kHeaderBytes || !(is_big_endian || tiff.starts_with("II*\0"sv))) return false;
  const auto read = [&](size_t offset, size_t length) {
    return parse_integer(tiff.substr(offset, length), is_big_endian);
  };
  const size_t directory = read(4, 4);
  if (directory + 2 > tiff.size()) return false;
  const size_t end = directory + 2 + read(directory, 2) * kEntryBytes;
  if (end > tiff.size()) return false;
  std::vector<std::pair<size_t, size_t>> ranges{{0, end}};
  for (size_t entry = directory + 2; entry < end; entry += kEntryBytes) {
    const size_t tag = read(entry, 2), type = read(entry + 2, 2), count = read(entry + 4, 4);
    if (type >= std::size(kTypeSizes)) return false;
    if (const size_t size = count * kTypeSizes[type]; size > 4) {
      const size_t offset = read(entry + 8, 4);
      if (offset + size > tiff.size()) return false;
      ranges.emplace_back(offset, offset + size);
    }
    // Pillow reads the resolution when it opens a file, and can fail there.
    if (tag == kResolutionTag && (type != kRationalType || count != 1)) return false;
    if ((tag == kOrientationTag || tag == kResolutionUnitTag) && (type != kShortType || count != 1)) return false;
    if (tag == kOrientationTag) {
      if (orientation) return false;  // Pillow's versions differ in which duplicate counts
      const size_t value = read(entry + 8, 2);
      orientation = value >= 1 && value <= 8 ? int(value) : 1;
    }
  }
  std::ranges::sort(ranges);
  const auto overlap = [](const auto& first, const auto& second) { return second.first < first.second; };
  return std::ranges::adjacent_find(ranges, overlap) == ranges.end();
}

bool is_upright_xmp(std::string_view xmp) {
  constexpr std::string_view kName = "tiff:Orientation";
  for (size_t offset; (offset = xmp.find(kName)) != xmp.npos;) {
    xmp.remove_prefix(offset + kName.size());
    if (!xmp.starts_with("=\"1") && !xmp.starts_with(">1") && !xmp.starts_with(">\n") && !xmp.starts_with("><")) {
      return false;
    }
  }
  return true;
}

// Whether each image resource block has a complete header.
bool has_complete_photoshop_blocks(std::string_view blocks) {
  const auto round_up_to_even = [](size_t value) { return value + value % 2; };
  while (blocks.starts_with("8BIM")) {
    constexpr size_t kNameOffset = 6;
    if (blocks.size() <= kNameOffset) return false;
    const size_t size_offset = round_up_to_even(kNameOffset + 1 + uint8_t(blocks[kNameOffset]));
    if (size_offset + 4 > blocks.size()) return false;
    const size_t block_size = size_offset + 4 + round_up_to_even(parse_integer(blocks.substr(size_offset, 4)));
    blocks.remove_prefix(std::min(block_size, blocks.size()));
  }
  return true;
}

}  // namespace

void MetadataSummary::add_segment(int marker, std::span<const uint8_t> payload) {
  std::string_view text(reinterpret_cast<const char*>(payload.data()), payload.size());
  const auto consume = [&](int expected_marker, std::string_view signature) {
    const bool matches = marker == expected_marker && text.starts_with(signature);
    if (matches) text.remove_prefix(signature.size());
    return matches;
  };
  if (consume(kApp0, "JFIF")) {
    const bool is_complete = text.size() >= 10 && text[0] == 0;
    has_jfif |= is_complete;
    needs_pillow_ |= !is_complete;
  } else if (consume(kApp1, "Exif\0\0"sv)) {
    needs_pillow_ |= has_exif_ || !parse_regular_exif(text, exif_orientation_);
    has_exif_ = true;
  } else if (consume(kApp1, "http://ns.adobe.com/xap/1.0/\0"sv)) {
    may_rotate_by_xmp_ |= !is_upright_xmp(text);
  } else if (consume(kApp2, "ICC_PROFILE\0"sv)) {
    needs_pillow_ |= text.size() < 2;
  } else if (consume(kApp2, "MPF\0"sv)) {
    needs_pillow_ = true;
  } else if (consume(kApp13, "Photoshop 3.0\0"sv)) {
    needs_pillow_ |= !has_complete_photoshop_blocks(text);
  } else if (consume(kApp14, "Adobe")) {
    if (text.size() >= 7) adobe_transform = uint8_t(text[6]);
    needs_pillow_ |= text.size() < 7;
  }
}

}  // namespace torchaug::jpeg
