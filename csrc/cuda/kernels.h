// The body of each kernel. launch.cu runs them on a GPU, and the tests' host build runs them in loops.
#pragma once

#include "cuda/fetch.h"
#include "cuda/point_ops.h"
#include "cuda/resample.h"
#include "cuda/statistics.h"
#include "cuda/store.h"
#include "cuda/tables.h"

namespace torchaug::cuda {

struct BlockLocation {
  int task_index;
  int block_index;  // within the task
};

TORCHAUG_INLINE BlockLocation locate_block(const Launch& launch, uint32_t block) {
  if (launch.blocks_per_task) return {int(block / launch.blocks_per_task), int(block % launch.blocks_per_task)};
  int low = 0, high = launch.task_count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (load_constant(launch.first_blocks + middle) <= int(block)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return {low, int(block) - load_constant(launch.first_blocks + low)};
}

template <Kernel kKernel, int kChannels>
TORCHAUG_INLINE void fetch_bytes(const PixelTask& task, const TileColumn& column, PixelColumn<kChannels>& pixels) {
  const auto fetch_with = [&](auto reader) {
    if constexpr (kKernel == Kernel::kWarpRgb) {
      fetch_warp(task, column, reader, pixels);
    } else if constexpr (kKernel == Kernel::kSharpenRgb) {
      fetch_sharpened(task, column, reader, pixels);
    } else {
      fetch_copy(task, column, reader, pixels);
    }
  };
  if constexpr (kKernel == Kernel::kResizeRgb) {
    resample_rgb(task, column, pixels);
  } else if (kChannels == 3 && task.input_layout == RgbLayout::kWords) {
    fetch_with(ByteReader<kChannels, true>(task.input, column.frame));
  } else {
    fetch_with(ByteReader<kChannels, false>(task.input, column.frame));
  }
}

TORCHAUG_INLINE void report_range(const PixelTask& task, ValueRange range) {
  if (!task.range_report) return;
  if (range.high > task.range_high) {
    store_streaming(task.range_report, range.high);
  } else if (range.low < task.range_low) {
    store_streaming(task.range_report, range.low);
  }
}

template <Kernel kKernel>
TORCHAUG_INLINE void fetch_floats(const PixelTask& task, const TileColumn& column, PixelColumn<3>& pixels) {
  FloatReader reader(task.input, column.frame);
  if constexpr (kKernel == Kernel::kResizeFloat) {
    resample_strided(task, column, reader, pixels);
  } else {
    fetch_copy(task, column, reader, pixels);
  }
  report_range(task, reader.range);
}

TORCHAUG_INLINE void fetch_general(const PixelTask& task, const TileColumn& column,
                                   PixelColumn<kChannelGroup>& pixels) {
  using Fetch = PixelTask::Fetch;
  if (task.fetch == Fetch::kFlow) return fetch_flow(task, column, pixels);
  visit_strided_reader<kChannelGroup>(task.input, column, task.fetched_channels, task.input_channels, [&](auto reader) {
    if (task.fetch == Fetch::kCopy) {
      fetch_copy(task, column, reader, pixels);
    } else if (task.fetch == Fetch::kFilter) {
      resample_strided(task, column, reader, pixels);
    } else if (task.fetch == Fetch::kWarp) {
      fetch_warp(task, column, reader, pixels);
    } else if (task.fetch == Fetch::kWindow) {
      fetch_window(task, column, reader, pixels);
    } else {
      fetch_sharpened(task, column, reader, pixels);
    }
    report_range(task, reader.range);
  });
}

template <Kernel kKernel>
TORCHAUG_INLINE void compute_pixels(const PixelTask& task, int block_index, int thread) {
  const int tile_index = block_index * kTilesPerBlock + get_warp_index(thread);
  if (tile_index >= task.tile_count) return;
  TileColumn column(task, tile_index, thread % kTileWidth);
  PixelColumn<get_channel_count(kKernel)> pixels{};
  if constexpr (kKernel == Kernel::kGeneral) {
    fetch_general(task, column, pixels);
  } else {
    column.group = 0;  // as it is already, but the compiler now folds it
    if constexpr (kKernel == Kernel::kFlow) {
      fetch_flow(task, column, pixels);
    } else if constexpr (is_float_kernel(kKernel)) {
      fetch_floats<kKernel>(task, column, pixels);
    } else {
      fetch_bytes<kKernel>(task, column, pixels);
    }
  }

  const Instruction* instruction = task.instructions;
  TORCHAUG_UNROLL(1)
  for (int remaining = task.instruction_count; remaining; --remaining) {
    // Otherwise each instruction's per-row coordinates are hoisted out of this loop, and spill.
    make_opaque(column.x);
    make_opaque(column.top);
    make_opaque(column.frame);
    instruction = apply_instruction(instruction, column, pixels);
  }
  store_pixels(task, column, pixels);
  if (task.statistics) accumulate_statistics(task, column, pixels);
}

// For the kernels whose threads are independent.
template <Kernel kKernel>
TORCHAUG_INLINE void run_thread(const Launch& launch, int block, int thread) {
  const auto [task_index, block_index] = locate_block(launch, block);
  if constexpr (kKernel == Kernel::kTables) {
    write_table_entry(static_cast<const AxisTask*>(launch.tasks)[task_index],
                      block_index * get_block_size(kKernel) + thread);
  } else {
    compute_pixels<kKernel>(static_cast<const PixelTask*>(launch.tasks)[task_index], block_index, thread);
  }
}

// For the kernels that use shared memory. statistics.h describes `counts` and `run_phase`.
template <Kernel kKernel, class RunPhase>
TORCHAUG_INLINE void run_block(const Launch& launch, int block, uint32_t* counts, RunPhase run_phase) {
  const auto [task_index, block_index] = locate_block(launch, block);
  using Task = std::conditional_t<kKernel == Kernel::kTileTables, TileTableTask, HistogramTask>;
  const Task task = load_constant(static_cast<const Task*>(launch.tasks) + task_index);
  if constexpr (kKernel == Kernel::kHistogram) {
    count_levels(task, block_index, counts, run_phase);
  } else if constexpr (kKernel == Kernel::kEqualization) {
    write_equalization_table(task, block_index, counts, run_phase);
  } else {
    write_tile_table(task, block_index, counts, run_phase);
  }
}

// Calls `function.template operator()<kernel>()`.
template <int kIndex = 0, class Function>
void dispatch_kernel(Kernel kernel, Function function) {
  if constexpr (kIndex < int(Kernel::kCount)) {
    if (kernel == Kernel(kIndex)) return function.template operator()<Kernel(kIndex)>();
    dispatch_kernel<kIndex + 1>(kernel, function);
  }
}

}  // namespace torchaug::cuda
