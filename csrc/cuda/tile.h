// One thread's part of a task: a column of a tile, and its pixels in registers.
#pragma once

#include "cuda/intrinsics.h"

namespace torchaug::cuda {

// Threads past the region's edge repeat its last row or column, so that whole warps stay converged, and store nothing.
struct TileColumn {
  int frame;
  int group;     // of channels
  int tile_row;  // counted from the region's top
  int entry;     // the column, counted from the region's left and not clamped
  int x, top, last_row;
  int stored_rows;

  TORCHAUG_SHARED TileColumn(const PixelTask& task, int tile_index, int lane) : frame(0), group(0) {
    uint32_t index = tile_index;
    if (tile_index >= task.tiles_per_plane) {
      const uint32_t plane = index / task.tiles_per_plane;
      index -= plane * task.tiles_per_plane;
      frame = plane / task.group_count;
      group = plane - frame * task.group_count;
    }
    const Rect region = task.output.first.rect;
    tile_row = index / task.tile_columns;
    entry = (index - tile_row * task.tile_columns) * kTileWidth + lane;
    x = region.columns.start + minimum(entry, region.columns.length - 1);
    top = region.rows.start + tile_row * kTileHeight;
    last_row = region.rows.end() - 1;
    stored_rows = entry < region.columns.length ? minimum(last_row + 1 - top, +kTileHeight) : 0;
  }

  TORCHAUG_SHARED int get_y(int row) const { return minimum(top + row, last_row); }
  TORCHAUG_SHARED int get_first_channel() const { return group * kChannelGroup; }
  // How many of an image's `channel_count` channels belong to this group or a later one.
  TORCHAUG_SHARED int count_remaining_channels(int channel_count) const { return channel_count - get_first_channel(); }

  // Bit i is set if row i is stored and lies inside `rect`.
  TORCHAUG_SHARED uint32_t get_row_mask(const Rect& rect) const {
    if (uint32_t(x - rect.columns.start) >= uint32_t(rect.columns.length)) return 0;
    const int begin = clamp(rect.rows.start - top, 0, stored_rows), end = clamp(rect.rows.end() - top, 0, stored_rows);
    return (1u << end) - (1u << begin);
  }
};

// Calls `function(index)` for each index below kCount. It is unrolled, so that the arrays it indexes stay in registers.
template <int kCount, class Function>
TORCHAUG_INLINE void for_each_index(Function function) {
  TORCHAUG_UNROLL()
  for (int index = 0; index < kCount; ++index) function(index);
}

// uint8 values are held as integer levels from 0 to 255. Channels that the image lacks hold unspecified values.
template <int kChannels>
struct Pixel {
  float values[kChannels];

  TORCHAUG_SHARED float& operator[](int channel) { return values[channel]; }
  TORCHAUG_SHARED float operator[](int channel) const { return values[channel]; }

  // Rounds values in [0, 255]. Byte i of the result is channel i.
  TORCHAUG_SHARED uint32_t pack_levels() const {
    uint32_t word = to_level_bits(values[0]);
    for_each_index<kChannels - 1>([&](int index) {
      word = permute_bytes(word, to_level_bits(values[index + 1]), index == 0 ? 0x40 : index == 1 ? 0x410 : 0x4210);
    });
    return word;
  }
  TORCHAUG_SHARED static Pixel unpack_levels(uint32_t word) {
    Pixel pixel;
    for_each_index<kChannels>([&](int channel) { pixel[channel] = extract_level(word, channel); });
    return pixel;
  }

  TORCHAUG_SHARED void add_scaled(const Pixel& other, float weight) {
    for_each_index<kChannels>(
        [&](int channel) { values[channel] = multiply_add(other[channel], weight, values[channel]); });
  }
};

template <int kChannels>
struct PixelColumn {
  Pixel<kChannels> rows[kTileHeight];

  // Replaces each value by `function(value, channel)`.
  template <class Function>
  TORCHAUG_SHARED void map_values(Function function) {
    for_each_index<kTileHeight>([&](int row) {
      for_each_index<kChannels>([&](int channel) { rows[row][channel] = function(rows[row][channel], channel); });
    });
  }

  // Calls `function(pixel, row)` for each row, with kUnrolled copies of its code. Registers cannot be indexed at run
  // time, so a rolled loop always updates the first rows, and then rotates the column.
  template <int kUnrolled = kTileHeight, class Function>
  TORCHAUG_SHARED void update_rows(Function function) {
    TORCHAUG_UNROLL(1)
    for (int first_row = 0; first_row < kTileHeight; first_row += kUnrolled) {
      for_each_index<kUnrolled>([&](int row) { function(rows[row], first_row + row); });
      const PixelColumn previous = *this;
      for_each_index<kTileHeight>([&](int row) { rows[row] = previous.rows[(row + kUnrolled) % kTileHeight]; });
    }
  }

  // Sets each row to `function(row)`, in a rolled loop. With kIsBytes, the results are rounded to levels, and are held
  // as one word a row until the loop ends, which leaves its body more registers.
  template <bool kIsBytes, class Function>
  TORCHAUG_SHARED void generate_rows(Function function) {
    if constexpr (kIsBytes) {
      uint32_t words[kTileHeight] = {};
      TORCHAUG_UNROLL(1)
      for (int row = 0; row < kTileHeight; ++row) {
        Pixel<kChannels> pixel = function(row);
        for_each_index<kChannels>([&](int channel) { pixel[channel] = clamp_nan_to_low(pixel[channel], 0.f, 255.f); });
        for_each_index<kTileHeight - 1>([&](int index) { words[index] = words[index + 1]; });
        words[kTileHeight - 1] = pixel.pack_levels();
      }
      update_rows([&](auto& pixel, int row) { pixel = Pixel<kChannels>::unpack_levels(words[row]); });
    } else {
      update_rows<1>([&](auto& pixel, int row) { pixel = function(row); });
    }
  }

  TORCHAUG_SHARED void round_levels(Rounding rounding) {
    if (rounding == Rounding::kNone) return;
    if (rounding == Rounding::kClampAndRound) {
      map_values([](float value, int) { return clamp_nan_to_low(value, 0.f, 255.f); });
    }
    map_values([](float value, int) { return round_level(value); });
  }
};

}  // namespace torchaug::cuda
