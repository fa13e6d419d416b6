// Computes each sample's index and filter tables once, so that the pixel kernels contain no filter arithmetic.
#pragma once

#include "cuda/resample.h"
#include "plan/weights.h"

namespace torchaug::cuda {

// The normalized weights of one output's footprint, in the axis' own direction.
class FootprintWeights {
 public:
  TORCHAUG_SHARED FootprintWeights(const AxisSampler& sampler, const AxisTask& task, int index)
      : sampler_(sampler), kernel_(task.kernel), index_(index), footprint_(sampler.footprint(index)) {
    if (!sampler.is_normalized() && !task.is_fixed_point) return;
    double total = 0;  // a float would lose the digits of a long filter
    TORCHAUG_UNROLL(1)
    for (int source = footprint_.start; source < footprint_.end(); ++source) {
      total += sampler.folded_weight(index, source, kernel_);
    }
    scale_ = 1 / float(total);
  }

  TORCHAUG_SHARED Range get_footprint() const { return footprint_; }

  // 0 outside the footprint.
  TORCHAUG_SHARED float get_weight(int source) const {
    if (source < footprint_.start || source >= footprint_.end()) return 0;
    return sampler_.folded_weight(index_, source, kernel_) * scale_;
  }

  // The weight in units of kFixedPointUnit, for increasing values of `source`. Rounding the running sum makes the
  // weights sum to exactly one, so that flat areas stay flat.
  TORCHAUG_SHARED int get_next_fixed_point(int source) {
    const int previous = int(round_nearest(running_sum_ / kFixedPointUnit));
    running_sum_ += get_weight(source);
    return int(round_nearest(running_sum_ / kFixedPointUnit)) - previous;
  }

 private:
  const AxisSampler& sampler_;
  const float* kernel_;
  int index_;
  Range footprint_;
  float scale_ = 1;
  float running_sum_ = 0;
};

TORCHAUG_INLINE int get_output(const AxisTask& task, int entry) {
  return task.outputs.start + minimum(entry, task.outputs.length - 1);
}

TORCHAUG_INLINE void write_row_weights(const AxisSampler& sampler, const AxisTask& task, int entry,
                                       const FootprintWeights& weights) {
  const int tile_row = entry / kTileHeight;
  int min_index = INT32_MAX, max_index = 0;
  TORCHAUG_UNROLL(1)
  for (int row = 0; row < kTileHeight; ++row) {
    const int index = sampler.get_filtered_index(get_output(task, tile_row * kTileHeight + row));
    min_index = minimum(min_index, index);
    max_index = maximum(max_index, index);
  }
  const Range band = sampler.footprint(min_index) | sampler.footprint(max_index);
  if (entry % kTileHeight == 0) {
    static_cast<RowBand*>(task.starts)[tile_row] = {sampler.axis().input_index(band.start), band.length};
  }
  RowWeights* const rows = static_cast<RowWeights*>(task.weights) + ptrdiff_t(tile_row) * task.capacity;
  TORCHAUG_UNROLL(1)
  for (int row = 0; row < band.length; ++row) {
    rows[row].values[entry % kTileHeight] = weights.get_weight(band.start + row);
  }
}

TORCHAUG_INLINE void write_column_weights(const AxisSampler& sampler, const AxisTask& task, int entry,
                                          FootprintWeights& weights) {
  const Range footprint = weights.get_footprint();
  static_cast<int*>(task.starts)[entry] = sampler.axis().input_index(footprint.start);
  float* const taps = static_cast<float*>(task.weights) + entry;
  TORCHAUG_UNROLL(1)
  for (int tap = 0; tap < footprint.length; ++tap) {
    const int source = footprint.start + tap;
    taps[ptrdiff_t(tap) * task.entry_count] = task.is_fixed_point
                                                  ? float(weights.get_next_fixed_point(source)) * kFixedPointUnit
                                                  : weights.get_weight(source);
  }
}

// The groups are shifted left where they would otherwise reach past the columns in memory.
TORCHAUG_INLINE void write_tap_groups(const AxisSampler& sampler, const AxisTask& task, int entry,
                                      FootprintWeights& weights) {
  const Axis& axis = sampler.axis();
  const Range footprint = weights.get_footprint();
  const int tap_count = task.capacity * kTapGroup;
  const int first_input = axis.input_index(footprint.start), last_input = axis.input_index(footprint.end() - 1);
  const int first_column = minimum(minimum(first_input, last_input), task.input_end - tap_count);
  static_cast<int*>(task.starts)[entry] = first_column;
  TapGroupWeights* const groups = static_cast<TapGroupWeights*>(task.weights) + entry;
  uint64_t packed = 0;
  TORCHAUG_UNROLL(1)
  for (int step = 0; step < tap_count; ++step) {
    const int tap = axis.reversed ? tap_count - 1 - step : step;
    const int distance = first_column + tap - first_input;
    const uint64_t weight =
        uint16_t(weights.get_next_fixed_point(footprint.start + (axis.reversed ? -distance : distance)));
    packed = axis.reversed ? packed << 16 | weight : packed >> 16 | weight << 48;
    if (step % kTapGroup == kTapGroup - 1) {
      groups[ptrdiff_t(tap / kTapGroup) * task.entry_count] = {{uint32_t(packed), uint32_t(packed >> 32)}};
    }
  }
}

TORCHAUG_INLINE void write_table_entry(const AxisTask& task, int entry) {
  if (entry >= task.entry_count) return;
  const AxisSampler sampler = task.sampler;  // in registers, since the stores below might alias the task
  if (task.table == AxisTask::Table::kIndices) {
    static_cast<int*>(task.starts)[entry] = sampler.get_input_index(get_output(task, entry));
    return;
  }
  FootprintWeights weights(sampler, task, sampler.get_filtered_index(get_output(task, entry)));
  if (task.table == AxisTask::Table::kRowBands) {
    write_row_weights(sampler, task, entry, weights);
  } else if (task.table == AxisTask::Table::kColumnWeights) {
    write_column_weights(sampler, task, entry, weights);
  } else {
    write_tap_groups(sampler, task, entry, weights);
  }
}

}  // namespace torchaug::cuda
