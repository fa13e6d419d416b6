// CLAHE on the first plane of a uint8 image.
#pragma once

#include "cpu/histogram.h"
#include "cpu/simd.h"
#include "pixel/tile_equalization.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// A cell is the rectangle between the centers of four tiles. Its table has their four results for a level in one word.
class TileEqualizer {
 public:
  TileEqualizer(const Planes& image, TileGrid grid)
      : grid_(grid), cells_(size_t(grid.row_count + 1) * (grid.column_count + 1) * kLookupLength * sizeof(uint32_t)) {
    const Scratch tables(size_t(grid.get_tile_count()) * kLookupLength);
    for (int tile = 0; tile < grid.get_tile_count(); ++tile) {
      write_table(image, grid.get_tile_rect(tile), tables.data() + tile * kLookupLength);
    }
    const auto get_table = [&](int row, int column) {
      const int tile =
          std::clamp(row, 0, grid.row_count - 1) * grid.column_count + std::clamp(column, 0, grid.column_count - 1);
      return tables.data() + tile * kLookupLength;
    };
    uint32_t* __restrict entry = cells_.data<uint32_t>();
    for (int row = 0; row <= grid.row_count; ++row) {
      for (int column = 0; column <= grid.column_count; ++column) {
        const uint8_t* corners[] = {get_table(row - 1, column - 1), get_table(row - 1, column),
                                    get_table(row, column - 1), get_table(row, column)};
        for (int level = 0; level < kLookupLength; ++level) {
          *entry++ =
              corners[0][level] | corners[1][level] << 8 | corners[2][level] << 16 | uint32_t(corners[3][level]) << 24;
        }
      }
    }
  }

  void apply(const Planes band) const {
    const int width = round_up(band.width(), kF32Lanes);
    const Scratch memory(3 * width * sizeof(float));
    uint32_t *const offsets = memory.data<uint32_t>(), *const entries = offsets + width;
    float* const fractions = memory.data<float>() + 2 * width;
    for (int x = 0; x < width; x += kF32Lanes) {
      const auto position =
          locate_in_tiles(to_floats(lane_indices() + (band.rect.columns.start + x)), grid_.tile_width);
      store(offsets + x, minimum(round_to_ints(position.next), splat<VecI32>(grid_.column_count)) * kLookupLength);
      store(fractions + x, position.fraction);
    }
    for (int y = band.rect.rows.start; y < band.rect.rows.end(); ++y) {
      const auto position = locate_in_tiles(splat<VecF32>(float(y)), grid_.tile_height);
      const int cell_row = std::min(int(position.next[0]), grid_.row_count);
      const uint32_t* const cells = cells_.data<uint32_t>() + cell_row * (grid_.column_count + 1) * kLookupLength;
      uint8_t* const row = band.row<uint8_t>(0, y);
#pragma GCC unroll 4
      for (int x = 0; x < width; ++x) entries[x] = cells[offsets[x] + row[x]];
      for (int x = 0; x < width; x += kF32Lanes) {
        VecF32 results[4];
        for (int corner = 0; corner < 4; ++corner)
          results[corner] = to_floats(load<VecU32>(entries + x) >> 8 * corner & 0xFF);
        store_floats(row + x, interpolate_tiles(results, load<VecF32>(fractions + x), position.fraction[0]));
      }
    }
  }

 private:
  void write_table(const Planes& image, Rect tile, uint8_t* table) const {
    LevelCounter counter;
    const Range inside = tile.columns & image.rect.columns;
    for (int y = tile.rows.start; y < tile.rows.end(); ++y) {
      const uint8_t* const row = image.row<uint8_t>(0, wrap_index(y, image.height(), PadMode::kReflect));
      if (inside.length) counter.add(row + inside.start, inside.length);
      for (int x = tile.columns.start + inside.length; x < tile.columns.end(); ++x) {
        counter.add(row + wrap_index(x, image.width(), PadMode::kReflect), 1);
      }
    }
    uint32_t* const counts = counter.merge_counts();
    for (int level = 0, sum = 0; level < kLookupLength; ++level) {
      counts[level] = sum += std::min(int(counts[level]), grid_.max_level_count);
    }
    for (int level = 0; level < kLookupLength; ++level) {
      table[level] =
          uint8_t(equalize_tile_level(level, counts[level], counts[kLookupLength - 1], grid_.get_tile_area()));
    }
  }

  TileGrid grid_;
  Scratch cells_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
