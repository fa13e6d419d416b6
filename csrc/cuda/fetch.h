// The fetches that need no filter table: copies, warps, window filters and flow. Each is written once for all readers.
#pragma once

#include "cuda/readers.h"
#include "pixel/color.h"
#include "pixel/flow.h"
#include "pixel/median.h"
#include "pixel/warp.h"
#include "plan/warp.h"

namespace torchaug::cuda {

// `entry` is `output` counted from the region's start.
TORCHAUG_INLINE int map_index(const IndexMap& map, int output, int entry) {
  return map.table ? load_constant(map.table + entry) : clamp(map.origin + map.step * output, map.low, map.high);
}

template <class Reader>
TORCHAUG_INLINE void fetch_copy(const PixelTask& task, const TileColumn& column, Reader& reader,
                                PixelColumn<Reader::kChannels>& pixels) {
  const CopyFetch copy = task.copy;
  const auto column_offset = reader.get_column_offset(map_index(copy.columns, column.x, column.entry));
  pixels.update_rows([&](auto& pixel, int row) {
    const int y = map_index(copy.rows, column.top + row, column.tile_row * kTileHeight + row);
    pixel = reader.load(reader.get_row_offset(y) + column_offset);
  });
}

// Interpolates the input at (x, y).
template <int kTaps, class Reader>
TORCHAUG_INLINE Pixel<Reader::kChannels> sample_pixel(const PixelTask& task, int group, Reader& reader, float x,
                                                      float y) {
  const Border border = task.warp.border;
  const float width = float(task.input_width), height = float(task.input_height);
  x = fold_position(x, width, border);
  y = fold_position(y, height, border);
  auto taps_x = compute_warp_taps<kTaps>(x, border), taps_y = compute_warp_taps<kTaps>(y, border);
  const bool is_at_edge =
      minimum(taps_x.first, taps_y.first) < 0 || taps_x.first > width - kTaps || taps_y.first > height - kTaps;
  if (is_at_edge) {
    clip_taps(taps_x, x, width, border);
    clip_taps(taps_y, y, height, border);
  }

  Pixel<Reader::kChannels> pixel{};
  // The loads of all four rows would not fit the registers, so that loop stays rolled, and shifts the weights.
  TORCHAUG_UNROLL(kTaps == 4 ? 1 : kTaps)
  for (int tap_y = 0; tap_y < kTaps; ++tap_y) {
    const auto row_offset = reader.get_row_offset(int(taps_y.first) + tap_y);
    Pixel<Reader::kChannels> row_sum{};
    for_each_index<kTaps>([&](int tap_x) {
      row_sum.add_scaled(reader.load(row_offset + reader.get_column_offset(int(taps_x.first) + tap_x)),
                         taps_x.weights[tap_x]);
    });
    pixel.add_scaled(row_sum, taps_y.weights[0]);
    for_each_index<kTaps - 1>([&](int tap) { taps_y.weights[tap] = taps_y.weights[(tap + 1) % kTaps]; });
  }
  if (is_at_edge) {
    const ChannelValues fill = load_constant(task.warp.fill + group);
    for_each_index<Reader::kChannels>([&](int channel) {
      pixel[channel] = blend_fill(pixel[channel], taps_x.coverage * taps_y.coverage, fill.values[channel], border);
    });
  }
  return pixel;
}

template <int kTaps, class Reader>
TORCHAUG_INLINE void warp_with_taps(const PixelTask& task, const TileColumn& column, Reader& reader,
                                    PixelColumn<Reader::kChannels>& pixels) {
  pixels.template generate_rows<Reader::kIsBytes>([&](int row) {
    const auto project = [&](int index) {
      return project_row(task.warp.matrix, index, float(column.x), float(column.top + row));
    };
    float x = project(0), y = project(1);
    if (!task.warp.is_affine) {
      const float depth = project(2);
      x /= depth;
      y /= depth;
    } else if (Reader::kChannels == kChannelGroup && task.warp.row_spacing) {  // only the general kernel remaps
      const FieldRows rows = FieldRows::locate(column.get_y(row), task.warp.row_spacing);
      const float* const above = task.warp.field + rows.above * task.warp.field_row_stride + column.x;
      const float* const below = task.warp.field + rows.below * task.warp.field_row_stride + column.x;
      const int plane = task.warp.field_plane_stride;
      x = displace(x, load_constant(above), load_constant(below), rows.fraction);
      y = displace(y, load_constant(above + plane), load_constant(below + plane), rows.fraction);
    }
    return sample_pixel<kTaps>(task, column.group, reader, x, y);
  });
}

template <class Reader>
TORCHAUG_INLINE void fetch_warp(const PixelTask& task, const TileColumn& column, Reader& reader,
                                PixelColumn<Reader::kChannels>& pixels) {
  if (task.warp.tap_count == 1) {
    warp_with_taps<1>(task, column, reader, pixels);
  } else if (task.warp.tap_count == 2) {
    warp_with_taps<2>(task, column, reader, pixels);
  } else {
    warp_with_taps<4>(task, column, reader, pixels);
  }
}

// Slides a 3x3 window down the column. Pixels on the image's border keep their values.
template <class Reader>
TORCHAUG_INLINE void fetch_sharpened(const PixelTask& task, const TileColumn& column, Reader& reader,
                                     PixelColumn<Reader::kChannels>& pixels) {
  struct WindowRow {
    Pixel<Reader::kChannels> center, sum;
  };
  const auto load_window_row = [&](int y) {
    const auto load_pixel = [&](int x) { return reader.load(reader.get_row_offset(y) + reader.get_column_offset(x)); };
    WindowRow row{load_pixel(column.x), load_pixel(column.x - 1)};
    row.sum.add_scaled(row.center, 1);
    row.sum.add_scaled(load_pixel(column.x + 1), 1);
    return row;
  };
  const bool is_inner_column = column.x > 0 && column.x < task.input_width - 1;
  WindowRow above = load_window_row(column.top - 1), middle = load_window_row(column.top);
  pixels.template generate_rows<Reader::kIsBytes>([&](int row) {
    Pixel<Reader::kChannels> pixel;
    const int y = column.top + row;
    const WindowRow below = load_window_row(y + 1);
    const bool is_inner = is_inner_column && y > 0 && y < task.input_height - 1;
    for_each_index<Reader::kChannels>([&](int channel) {
      const float value = middle.center[channel], sum = above.sum[channel] + middle.sum[channel] + below.sum[channel];
      pixel[channel] =
          is_inner ? enhance(value, compute_smoothed(sum, value), task.sharpness, Reader::kIsBytes ? 255.f : 1.f)
                   : value;
    });
    above = middle;
    middle = below;
    return pixel;
  });
}

template <class Key, class LoadKey>
TORCHAUG_INLINE uint32_t select_median(int radius, LoadKey load_key) {
  return select_by_rank<Key, uint32_t>(Key(2 * radius * (radius + 1)), [&](uint32_t threshold) {
    uint32_t count = 0;
    TORCHAUG_UNROLL(1)
    for (int offset_y = -radius; offset_y <= radius; ++offset_y) {
      TORCHAUG_UNROLL(1)
      for (int offset_x = -radius; offset_x <= radius; ++offset_x) count += load_key(offset_y, offset_x) < threshold;
    }
    return count;
  });
}

template <class Reader>
TORCHAUG_INLINE void fetch_window(const PixelTask& task, const TileColumn& column, Reader& reader,
                                  PixelColumn<Reader::kChannels>& pixels) {
  const WindowFetch fetch = task.window;
  pixels.template generate_rows<Reader::kIsBytes>([&](int row) {
    const auto load_neighbor = [&](int offset_y, int offset_x) {
      const int y = wrap_index(column.get_y(row) + offset_y, task.input_height, fetch.window.mode);
      const int x = wrap_index(column.x + offset_x, task.input_width, fetch.window.mode);
      return reader.load(reader.get_row_offset(y) + reader.get_column_offset(x));
    };
    Pixel<Reader::kChannels> pixel{};
    if (fetch.taps) {
      TORCHAUG_UNROLL(1)
      for (int index = 0; index < fetch.tap_count; ++index) {
        const WindowTap tap = load_constant(fetch.taps + index);
        pixel.add_scaled(load_neighbor(tap.offset_y, tap.offset_x), tap.weight);
      }
      return pixel;
    }
    for_each_index<Reader::kChannels>([&](int channel) {
      if (channel >= column.count_remaining_channels(task.fetched_channels)) return;
      if constexpr (Reader::kIsBytes) {
        pixel[channel] = float(select_median<uint8_t>(fetch.window.radius_x, [&](int offset_y, int offset_x) {
          return uint32_t(load_neighbor(offset_y, offset_x)[channel]);
        }));
      } else {
        const uint32_t key = select_median<uint32_t>(fetch.window.radius_x, [&](int offset_y, int offset_x) {
          const float value = load_neighbor(offset_y, offset_x)[channel];
          return to_sort_key(__builtin_bit_cast(uint32_t, value));
        });
        pixel[channel] = __builtin_bit_cast(float, from_sort_key(key));
      }
    });
    return pixel;
  });
}

// The input is two channels of float32.
template <int kChannels>
TORCHAUG_INLINE void fetch_flow(const PixelTask& task, const TileColumn& column, PixelColumn<kChannels>& pixels) {
  using Offset = std::conditional_t<kChannels == kChannelGroup, ptrdiff_t, int32_t>;
  const FlowMap& map = *task.flow.map;
  const bool has_mask = task.flow.mask;
  const FrameAddressing<Offset> vectors(task.input, column.frame);
  const FrameAddressing<ptrdiff_t> mask(has_mask ? *task.flow.mask : task.input, column.frame);
  const auto load_sample = [&](float y, float x) {
    const uint8_t* address = vectors.get_address(int(y), int(x));
    const float u = load_constant(reinterpret_cast<const float*>(address));
    const float v = load_constant(reinterpret_cast<const float*>(address + task.input.first.channel_stride));
    const bool is_valid = !has_mask || load_constant(mask.get_address(int(y), int(x)));
    return flow_sample(u, v, is_valid ? 1.f : 0.f, map.limit);
  };
  const ChannelValues components = kChannels == kChannelGroup && task.input_channels
                                       ? load_constant(task.input_channels + column.group)
                                       : ChannelValues{{0, 1}};
  pixels.template generate_rows<false>([&](int row) {
    Pixel<kChannels> pixel;
    const FlowVector<float> vector = flow_at(map, float(column.x), float(column.get_y(row)), load_sample);
    for_each_index<kChannels>([&](int channel) { pixel[channel] = components.values[channel] ? vector.v : vector.u; });
    return pixel;
  });
}

}  // namespace torchaug::cuda
