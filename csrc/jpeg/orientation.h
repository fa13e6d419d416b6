// Applies an EXIF orientation to planes of bytes.
#pragma once

#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// Returns the stored pixels that `region` of an upright image of this size shows.
inline Rect to_stored_region(Rect region, Orientation orientation, int height, int width) {
  if (orientation.mirrors_rows()) region.rows.start = height - region.rows.end();
  if (orientation.mirrors_columns()) region.columns.start = width - region.columns.end();
  return orientation.transposes() ? Rect{region.columns, region.rows} : region;
}

// Fills one plane of `upright` from all of that plane of `stored`.
inline void orient_plane(const Planes& stored, int channel, Orientation orientation, const Planes& upright) {
  const int height = stored.height(), width = stored.width();
  const auto get_input_row = [&](int y) {
    return stored.plane<uint8_t>(channel) + (orientation.mirrors_stored_rows() ? height - 1 - y : y) * stored.pitch;
  };
  uint8_t* const output = upright.plane<uint8_t>(channel);
  const bool mirrors_columns = orientation.mirrors_stored_columns();
  if (!orientation.transposes()) {
    for (int y = 0; y < height; ++y) {
      const uint8_t* const row = get_input_row(y);
      if (mirrors_columns) {
        std::reverse_copy(row, row + width, output + y * upright.pitch);
      } else {
        std::copy_n(row, width, output + y * upright.pitch);
      }
    }
    return;
  }
  // Tiles of 16 rows. A strip of them fills whole cache lines of the output.
  for (int strip = 0; strip < height; strip += kAlignment) {
    for (int left = 0; left < width; left += kVectorBytes) {
      for (int top = strip; top < std::min(strip + kAlignment, height); top += kBlock) {
        VecU8 tile[kBlock];
        for (int y = 0; y < kBlock; ++y) tile[y] = load<VecU8>(get_input_row(std::min(top + y, height - 1)) + left);
        transpose_blocks<1, 4>(tile);
        for (int x = 0; x < std::min(kVectorBytes, width - left); ++x) {
          const int output_y = mirrors_columns ? width - 1 - left - x : left + x;
          std::memcpy(output + output_y * upright.pitch + top,
                      reinterpret_cast<const uint8_t*>(&tile[x % kBlock]) + x / kBlock * kBlock, kBlock);
        }
      }
    }
  }
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
