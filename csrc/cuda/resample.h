// Separable filters from tables: resizes and convolutions at any scale, without shared memory or a barrier.
//
// A thread filters each input row of its band horizontally, and adds the result to all its output rows. For uint8,
// the horizontal sums are exact and the rows are visited in the axis' own direction, so neither the kernel, the
// memory layout nor a fused flip changes a byte.
#pragma once

#include "cuda/readers.h"

namespace torchaug::cuda {

inline constexpr float kFixedPointUnit = 1.f / (1 << Taps::kFractionBits);

// One tile's entries of a FilterFetch's tables.
struct FilterTables {
  RowBand band;
  const RowWeights* row_weights;
  int first_column;
  int entry_count;

  TORCHAUG_SHARED FilterTables(const PixelTask& task, const TileColumn& column)
      : band(load_constant(task.filter.row_bands + column.tile_row)),
        row_weights(task.filter.row_weights + ptrdiff_t(column.tile_row) * task.filter.row_capacity),
        first_column(load_constant(task.filter.first_columns + column.entry)),
        entry_count(task.tile_columns * kTileWidth) {}
};

constexpr int get_column_stride(RgbLayout layout) {
  return layout == RgbLayout::kPlanar ? 1 : layout == RgbLayout::kInterleaved ? 3 : 4;
}

// Adds the weighted sum of the pixels of kGroups tap groups at `address` to `sums`.
template <RgbLayout kLayout, int kGroups>
TORCHAUG_INLINE void add_tap_groups(const uint8_t* address, uint32_t channel_stride,
                                    const TapGroupWeights (&weights)[kGroups], int (&sums)[3]) {
  // The bytes of `red_and_green` are two red values and then two green ones.
  const auto add_pair = [&](uint32_t pair_weights, uint32_t red_and_green, uint32_t blue) {
    sums[0] = add_dot_product<false>(sums[0], pair_weights, red_and_green);
    sums[1] = add_dot_product<true>(sums[1], pair_weights, red_and_green);
    sums[2] = add_dot_product<false>(sums[2], pair_weights, blue);
  };

  if constexpr (kLayout == RgbLayout::kPlanar) {
    for_each_index<3>([&](int channel) {
      uint32_t words[kGroups];
      load_unaligned(address + channel * channel_stride, words);
      for_each_index<kGroups>([&](int group) {
        sums[channel] = add_dot_product<false>(sums[channel], weights[group].pairs[0], words[group]);
        sums[channel] = add_dot_product<true>(sums[channel], weights[group].pairs[1], words[group]);
      });
    });
  } else if constexpr (kLayout == RgbLayout::kInterleaved) {
    uint32_t words[3 * kGroups];
    load_unaligned(address, words);
    for_each_index<kGroups>([&](int group) {
      const uint32_t rgbr = words[3 * group], gbrg = words[3 * group + 1], brgb = words[3 * group + 2];
      add_pair(weights[group].pairs[0], permute_bytes(rgbr, gbrg, 0x4130), permute_bytes(rgbr, gbrg, 0x52));
      add_pair(weights[group].pairs[1], permute_bytes(gbrg, brgb, 0x6352), permute_bytes(brgb, 0, 0x30));
    });
  } else {
    for_each_index<2 * kGroups>([&](int pair) {
      const uint32_t left = load_pixel_word(address + 8 * pair), right = load_pixel_word(address + 8 * pair + 4);
      add_pair(weights[pair / 2].pairs[pair % 2], permute_bytes(left, right, 0x5140), permute_bytes(left, right, 0x62));
    });
  }
}

// The row loop keeps few loads in flight, so all rows are requested up front. Adjacent threads read nearly the same
// bytes, and take turns.
template <RgbLayout kLayout>
TORCHAUG_INLINE void prefetch_band(const uint8_t* origin, int row_stride, uint32_t channel_stride, int row_count,
                                   int lane) {
  constexpr int kRowStep = kLayout == RgbLayout::kPlanar ? 8 : 4;
  TORCHAUG_UNROLL(1)
  for (int row = lane % kRowStep; row < row_count; row += kRowStep) {
    for_each_index<kLayout == RgbLayout::kPlanar ? 3 : 1>(
        [&](int channel) { prefetch(origin + ptrdiff_t(row) * row_stride + channel * channel_stride); });
  }
}

// The weights of kGroups tap groups stay in registers. With 0, any number of groups is loaded for each row.
template <RgbLayout kLayout, int kGroups>
TORCHAUG_INLINE void resample_rgb_groups(const PixelTask& task, const TileColumn& column, PixelColumn<3>& pixels) {
  const FilterTables tables(task, column);
  const auto* const column_weights = static_cast<const TapGroupWeights*>(task.filter.column_weights) + column.entry;
  TapGroupWeights weights[kGroups ? kGroups : 1];
  for_each_index<kGroups>(
      [&](int group) { weights[group] = load_constant(column_weights + group * tables.entry_count); });

  const uint8_t* address =
      FrameAddressing<uint32_t>(task.input, column.frame).get_address(tables.band.first_row, tables.first_column);
  const int row_stride = int(task.input.first.row_stride) * task.filter.row_step;
  const auto channel_stride = uint32_t(task.input.first.channel_stride);
  const int group_count = task.filter.column_capacity;
  prefetch_band<kLayout>(address, row_stride, channel_stride, tables.band.row_count, column.entry);

  const RowWeights* row_weights = tables.row_weights;
  TORCHAUG_UNROLL(1)
  for (int remaining = tables.band.row_count; remaining; --remaining, ++row_weights, address += row_stride) {
    int sums[3] = {};
    if constexpr (kGroups) {
      add_tap_groups<kLayout>(address, channel_stride, weights, sums);
    } else {
      TORCHAUG_UNROLL(1)
      for (int group = 0; group < group_count; ++group) {
        weights[0] = load_constant(column_weights + ptrdiff_t(group) * tables.entry_count);
        add_tap_groups<kLayout>(address + group * kTapGroup * get_column_stride(kLayout), channel_stride, weights,
                                sums);
      }
    }
    const Pixel<3> filtered{{float(sums[0]), float(sums[1]), float(sums[2])}};
    const RowWeights outputs = load_constant(row_weights);
    for_each_index<kTileHeight>([&](int row) { pixels.rows[row].add_scaled(filtered, outputs.values[row]); });
  }
}

template <RgbLayout kLayout>
TORCHAUG_INLINE void resample_rgb_layout(const PixelTask& task, const TileColumn& column, PixelColumn<3>& pixels) {
  if (task.filter.column_capacity == 1) {
    resample_rgb_groups<kLayout, 1>(task, column, pixels);
  } else if (task.filter.column_capacity == 2) {
    resample_rgb_groups<kLayout, 2>(task, column, pixels);
  } else {
    resample_rgb_groups<kLayout, 0>(task, column, pixels);
  }
}

// For AxisTask::Table::kTapGroups, and any layout but RgbLayout::kStrided. `pixels` is initially 0.
TORCHAUG_INLINE void resample_rgb(const PixelTask& task, const TileColumn& column, PixelColumn<3>& pixels) {
  if (task.input_layout == RgbLayout::kPlanar) {
    resample_rgb_layout<RgbLayout::kPlanar>(task, column, pixels);
  } else if (task.input_layout == RgbLayout::kInterleaved) {
    resample_rgb_layout<RgbLayout::kInterleaved>(task, column, pixels);
  } else {
    resample_rgb_layout<RgbLayout::kWords>(task, column, pixels);
  }
  pixels.map_values([](float sum, int) { return sum * kFixedPointUnit; });
  pixels.round_levels(Rounding::kClampAndRound);
}

// For AxisTask::Table::kColumnWeights. `pixels` is initially 0.
template <class Reader>
TORCHAUG_INLINE void resample_strided(const PixelTask& task, const TileColumn& column, Reader& reader,
                                      PixelColumn<Reader::kChannels>& pixels) {
  const FilterTables tables(task, column);
  const float* const column_weights = static_cast<const float*>(task.filter.column_weights) + column.entry;
  auto offset = reader.get_row_offset(tables.band.first_row) + reader.get_column_offset(tables.first_column);
  using Offset = decltype(offset);
  const auto row_stride = Offset(task.input.first.row_stride * task.filter.row_step);
  const auto tap_stride = Offset(task.input.first.column_stride * task.filter.column_step);
  const int tap_count = task.filter.column_capacity;

  TORCHAUG_UNROLL(1)
  for (int row = 0; row < tables.band.row_count; ++row, offset += row_stride) {
    Pixel<Reader::kChannels> filtered{};
    TORCHAUG_UNROLL(4)
    for (int tap = 0; tap < tap_count; ++tap) {
      filtered.add_scaled(reader.load(offset + tap * tap_stride),
                          load_constant(column_weights + ptrdiff_t(tap) * tables.entry_count));
    }
    const RowWeights weights = load_constant(tables.row_weights + row);
    for_each_index<kTileHeight>([&](int output) {
      // A NaN or an infinity must not spread to the tile's rows that do not read it.
      if (weights.values[output] != 0) pixels.rows[output].add_scaled(filtered, weights.values[output]);
    });
  }
  if constexpr (Reader::kIsBytes) pixels.round_levels(Rounding::kClampAndRound);
}

}  // namespace torchaug::cuda
