// Finds the files whose metadata Pillow must read. Pillow decides the orientation of all irregular metadata, so these
// checks only have to be conservative: they pass well-formed EXIF, and XMP that is certainly upright.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace torchaug::jpeg {

class MetadataSummary {
 public:
  // `marker` is that of an application segment.
  void add_segment(int marker, std::span<const uint8_t> payload);

  // From 1 to 8, or 0 if Pillow must read the metadata. XMP counts only if EXIF states no orientation.
  int get_orientation() const { return needs_pillow_ ? 0 : exif_orientation_.value_or(may_rotate_by_xmp_ ? 0 : 1); }

  bool has_jfif = false;
  int adobe_transform = -1;  // -1 without an Adobe segment

 private:
  bool needs_pillow_ = false;
  bool has_exif_ = false;
  bool may_rotate_by_xmp_ = false;
  std::optional<int> exif_orientation_;
};

}  // namespace torchaug::jpeg
