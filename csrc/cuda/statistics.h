// Sums and extremes, which the task that writes an image accumulates, and histograms, which have their own kernels.
#pragma once

#include "cuda/tile.h"
#include "pixel/color.h"
#include "pixel/tile_equalization.h"

namespace torchaug::cuda {

// Maps a float's bits to an integer that compares as the float does. It is its own inverse.
TORCHAUG_INLINE int32_t to_ordered_bits(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
TORCHAUG_INLINE float from_ordered_bits(int32_t bits) { return __builtin_bit_cast(float, to_ordered_bits(bits)); }

template <int kChannels>
TORCHAUG_INLINE void accumulate_statistics(const PixelTask& task, const TileColumn& column,
                                           const PixelColumn<kChannels>& pixels) {
  const View& output = task.output.first;
  ChannelStatistics* const entries =
      task.statistics + ptrdiff_t(column.frame) * output.channels + column.get_first_channel();
  for_each_index<kChannels>([&](int channel) {
    if (channel >= column.count_remaining_channels(output.channels)) return;
    const auto for_each_value = [&](auto function) {
      for_each_index<kTileHeight>([&](int row) {
        if (row < column.stored_rows) function(pixels.rows[row][channel]);
      });
    };
    if (output.dtype == DType::kUint8) {
      float sum = 0;
      for_each_value([&](float level) { sum += level; });
      reduce_warp_sum(&entries[channel].sum, int32_t(sum));
    } else {
      int64_t sum = 0;
      for_each_value([&](float value) { sum += llrintf(clamp_nan_to_low(value, -0x1p17f, 0x1p17f) / kSumUnit); });
      reduce_warp_sum(&entries[channel].sum, sum);
    }
    if (!task.tracks_extremes) return;
    int32_t low = INT32_MAX, high = INT32_MIN;
    for_each_value([&](float value) {
      const int32_t bits = to_ordered_bits(__builtin_bit_cast(int32_t, value));
      low = minimum(low, bits);
      high = maximum(high, bits);
    });
    reduce_warp_extremes(entries + channel, low, high);
  });
}

// The histogram kernels have a thread for each level, and `counts` in shared memory. `run_phase(function)` calls
// `function(thread)` on every thread of the block and then waits for all of them.

template <class RunPhase>
TORCHAUG_INLINE void count_levels(const HistogramTask& task, int block, uint32_t* counts, RunPhase run_phase) {
  const View& view = task.image.first;
  const int plane = block / task.blocks_per_plane;
  const int begin = block % task.blocks_per_plane * HistogramTask::kPixelsPerBlock;
  const int end = minimum(begin + HistogramTask::kPixelsPerBlock, task.pixel_count);
  const uint8_t* const data =
      task.image.frame(plane / view.channels).data + plane % view.channels * view.channel_stride;
  const auto count_elements = [&](int thread, const auto* elements, int stride) {
    TORCHAUG_UNROLL(8)
    for (int index = begin + thread; index < end; index += kLevelCount) {
      add_atomically(counts + to_histogram_level(load_constant(elements + index * stride)), 1);
    }
  };

  run_phase([&](int thread) { counts[thread] = 0; });
  run_phase([&](int thread) {
    if (view.dtype == DType::kUint8) {
      count_elements(thread, data, int(view.column_stride));
    } else {
      count_elements(thread, reinterpret_cast<const float*>(data), 1);
    }
  });
  run_phase([&](int thread) {
    uint32_t* const histogram = task.histograms + ptrdiff_t(plane) * kLevelCount;
    if (counts[thread]) add_atomically(histogram + thread, counts[thread]);
  });
}

template <class RunPhase>
TORCHAUG_INLINE void write_equalization_table(const HistogramTask& task, int plane, uint32_t* counts,
                                              RunPhase run_phase) {
  const ptrdiff_t first_entry = ptrdiff_t(plane) * kLevelCount;
  run_phase([&](int level) { counts[level] = load_constant(task.histograms + first_entry + level); });
  run_phase([&](int level) {
    uint32_t darker_count = 0;
    TORCHAUG_UNROLL(16)
    for (int darker = 0; darker < kLevelCount; ++darker) darker_count += darker < level ? counts[darker] : 0;
    task.tables[first_entry + level] = uint8_t(equalize_level(level, darker_count, compute_equalization_step(counts)));
  });
}

template <class RunPhase>
TORCHAUG_INLINE void write_tile_table(const TileTableTask& task, int block, uint32_t* counts, RunPhase run_phase) {
  const TileGrid& grid = task.grid;
  const View view = task.image.frame(block / grid.get_tile_count());
  const Rect tile = grid.get_tile_rect(block % grid.get_tile_count());
  run_phase([&](int thread) { counts[thread] = 0; });
  run_phase([&](int thread) {
    for (int index = thread; index < grid.get_tile_area(); index += kLevelCount) {
      const int y = wrap_index(tile.rows.start + index / grid.tile_width, view.rect.rows.length, PadMode::kReflect);
      const int x =
          wrap_index(tile.columns.start + index % grid.tile_width, view.rect.columns.length, PadMode::kReflect);
      add_atomically(counts + load_constant(view.at(0, y, x)), 1);
    }
  });
  run_phase([&](int level) {
    int clipped_up_to = 0, clipped_total = 0;
    TORCHAUG_UNROLL(16)
    for (int other = 0; other < kLevelCount; ++other) {
      clipped_total += minimum(int(counts[other]), grid.max_level_count);
      if (other == level) clipped_up_to = clipped_total;
    }
    task.tables[ptrdiff_t(block) * kLevelCount + level] =
        uint8_t(equalize_tile_level(level, clipped_up_to, clipped_total, grid.get_tile_area()));
  });
}

}  // namespace torchaug::cuda
