// Interpolating optical flow under an axis-aligned map, one output row at a time.
#pragma once

#include "cpu/copy.h"
#include "cpu/simd.h"
#include "cpu/warp.h"
#include "pixel/flow.h"

namespace torchaug::cpu::TORCHAUG_ISA {

TORCHAUG_INLINE VecF32 get_column_indices(int x) { return to_floats(lane_indices() + x); }

TORCHAUG_INLINE VecI32 clamp_to_range(Range range, VecF32 indices) {
  return clamp(round_to_ints(indices), splat<VecI32>(range.start), splat<VecI32>(range.end() - 1));
}

TORCHAUG_INLINE void store_flow(const Planes& band, int y, int x, FlowVector<VecF32> vector) {
  store(band.row<float>(0, y) + x, vector.u);
  store(band.row<float>(1, y) + x, vector.v);
}

// Two source rows are first summed into a cell for each column. An output then loads whole cells, as a warp
// does. Where every vector is valid, a cell is just (u, v), so one load holds both of an output's taps.
class FlowInterpolator {
 public:
  // `mask` has no data if there is none.
  FlowInterpolator(const View& source, const View& mask, const Stage& stage)
      : map_(FlowMap::of(stage.fetch)), source_(source), mask_(mask), read_(get_input_region(stage)) {
    are_pairs_ = source.column_stride == 2 * sizeof(float) && source.channel_stride == sizeof(float);
    const bool is_narrow = read_.columns.length < kF32Lanes;  // planes may be read past their end
    if (is_narrow || (!are_pairs_ && source.column_stride != sizeof(float))) {
      source_ = to_planes(source, read_, staged_source_).view();
      are_pairs_ = false;
    }
    if (mask.data && (is_narrow || mask.column_stride != 1)) mask_ = to_planes(mask, read_, staged_mask_).view();
    cells_ = Scratch((read_.columns.length + kF32Lanes) * 4 * sizeof(float));
    make_column_taps(stage.region.columns);
  }

  void fetch(const Planes& band) const {
    for (int y = band.rect.rows.start; y < band.rect.rows.end(); ++y) {
      const VecF32 position = project_row(map_.to_source, 1, VecF32{}, float(y));
      RowTap rows[2];
      for (int tap = 0; tap < 2; ++tap) {
        const FlowTap<VecF32> found = flow_tap(map_, 1, splat<VecF32>(float(y)), position, tap);
        const int row = clamp_to_range(read_.rows, found.index)[0];
        rows[tap] = {(const float*)source_.at(0, row, read_.columns.start),
                     mask_.data ? mask_.at(0, row, read_.columns.start) : nullptr, found.weight[0]};
      }
      // The row that comes next is fetched from memory while this one's cells are summed.
      const int prefetched = clamp_to_range(read_.rows, position + (map_.to_source[4] < 0 ? -2.f : 1.f))[0];
      const uint8_t* next = source_.at(0, prefetched, read_.columns.start);
      if (!mask_.data && rows[0].weight > 0 && sum_valid_rows(rows)) {
        sum_horizontally<true>(band, y, next);
      } else {
        sum_vertically(rows);
        sum_horizontally<false>(band, y, next);
      }
    }
  }

 private:
  // For one vector of outputs. Cells are counted in floats.
  struct ColumnTaps {
    uint32_t cells[2][kF32Lanes];
    float weights[2][kF32Lanes];
    uint32_t pairs[kF32Lanes];
    float fractions[2][kF32Lanes];  // of the two cells in a pair
  };
  struct RowTap {
    const float* vectors;
    const uint8_t* mask;
    float weight;
  };

  void make_column_taps(Range outputs) {
    columns_ = Scratch(size_t(round_up(outputs.length, kF32Lanes) / kF32Lanes) * sizeof(ColumnTaps));
    ColumnTaps* taps = columns_.data<ColumnTaps>();
    for (int x = outputs.start; x < outputs.end(); x += kF32Lanes, ++taps) {
      const VecF32 columns = get_column_indices(x), positions = project_row(map_.to_source, 0, columns, 0);
      VecI32 indices[2];
      VecF32 weights[2];
      for (int tap = 0; tap < 2; ++tap) {
        const FlowTap<VecF32> found = flow_tap(map_, 0, columns, positions, tap);
        indices[tap] = clamp_to_range(read_.columns, found.index) - read_.columns.start;
        store(taps->cells[tap], indices[tap] * 4);
        store(taps->weights[tap], weights[tap] = found.weight);
      }
      const VecF32 other = weights[0] > 0 ? weights[1] / (weights[0] + weights[1]) : VecF32{};
      store(taps->pairs, minimum(indices[0], indices[1]) * 2);
      store(taps->fractions[0], indices[1] < indices[0] ? other : 1 - other);
      store(taps->fractions[1], indices[1] < indices[0] ? 1 - other : other);
    }
  }

  // Returns whether all the vectors were valid. If not, the cells are unspecified.
  [[gnu::noinline]] bool sum_valid_rows(const RowTap (&rows)[2]) const {
    const float *const near_row = rows[0].vectors, *const far_row = rows[1].vectors;
    const float fraction = rows[1].weight / (rows[0].weight + rows[1].weight);
    float* const cells = cells_.data<float>();
    // As integers, the magnitudes of floats keep their order, and NaN is the largest.
    VecI32 largest{};
    const auto blend = [&](ptrdiff_t i) {
      const VecF32 a = load<VecF32>(near_row + i), b = load<VecF32>(far_row + i);
      largest = maximum(largest, maximum((VecI32)a & INT32_MAX, (VecI32)b & INT32_MAX));
      return a + (b - a) * fraction;
    };
    const ptrdiff_t width = read_.columns.length, length = are_pairs_ ? 2 * width : width;
    if (width < kF32Lanes) return false;
    const ptrdiff_t to_v = source_.channel_stride / ptrdiff_t(sizeof(float));
    for (ptrdiff_t next = 0; next < length; next += kF32Lanes) {
      const ptrdiff_t i = std::min(next, length - kF32Lanes);
      const VecF32 first = blend(i);
      if (are_pairs_) {
        store(cells + i, first);
      } else {
        const VecF32 v = blend(i + to_v);
        store_blocks(cells + 2 * i, 8, zip_low<4>(first, v));
        store_blocks(cells + 2 * i + 4, 8, zip_high<4>(first, v));
      }
    }
    cells[2 * width] = cells[2 * width + 1] = 0;
    return all_set(largest < __builtin_bit_cast(int32_t, map_.limit));
  }

  template <int kFirst, size_t... kLanes>
  TORCHAUG_INLINE VecF32 deinterleave(VecF32 low, VecF32 high, std::index_sequence<kLanes...>) {
    return __builtin_shufflevector(low, high, (2 * kLanes + kFirst)...);
  }

  [[gnu::noinline]] void sum_vertically(const RowTap (&rows)[2]) const {
    constexpr auto kLanes = std::make_index_sequence<kF32Lanes>();
    const int width = read_.columns.length, last = std::max(width - kF32Lanes, 0);
    const ptrdiff_t to_v = source_.channel_stride / ptrdiff_t(sizeof(float));
    const bool are_pairs = are_pairs_;
    const float limit = map_.limit;
    float* const cells = cells_.data<float>();
    for (int next = 0; next < width; next += kF32Lanes) {
      const ptrdiff_t x = std::min(next, last);
      FlowSum<VecF32> sum;
#pragma GCC unroll 2
      for (int tap = 0; tap < 2; ++tap) {
        const RowTap& row = rows[tap];
        const VecF32 low = load<VecF32>(row.vectors + (are_pairs ? 2 * x : x));
        const VecF32 high = load<VecF32>(row.vectors + (are_pairs ? 2 * x + kF32Lanes : x + to_v));
        const VecF32 u = are_pairs ? deinterleave<0>(low, high, kLanes) : low;
        const VecF32 v = are_pairs ? deinterleave<1>(low, high, kLanes) : high;
        const VecF32 mask = row.mask ? load_floats(row.mask + x) : splat<VecF32>(1.f);
        add_flow_tap(sum, flow_sample(u, v, mask, limit), splat<VecF32>(row.weight), tap, false);
      }
      VecF32 parts[] = {sum.u, sum.v, sum.weight, sum.anchor};
      transpose_blocks<4, 2>(parts);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) store_blocks(cells + 4 * (x + i), 16, parts[i]);
    }
  }

  template <bool kIsFullyValid>
  [[gnu::noinline]] void sum_horizontally(const Planes band, int y, const uint8_t* next) const {
    const FlowMap map = map_;
    const uint32_t* const cells = cells_.data<uint32_t>();
    const ColumnTaps* taps = columns_.data<ColumnTaps>();
    const ptrdiff_t stride =
        ptrdiff_t(read_.columns.length) * source_.column_stride / ((band.width() - 1) / kF32Lanes + 1);
    const ptrdiff_t to_other = are_pairs_ ? stride / 2 : source_.channel_stride;
    for (int x = 0; x < band.width(); x += kF32Lanes, next += stride, ++taps) {
      __builtin_prefetch(next);
      __builtin_prefetch(next + to_other);
      FlowSum<VecF32> sum;
      VecU8 parts[4];
      if (kIsFullyValid) {
        load_cells(cells, taps->pairs, parts);
        const VecF32 left = load<VecF32>(taps->fractions[0]), right = load<VecF32>(taps->fractions[1]);
        sum.u = (VecF32)parts[0] * left + (VecF32)parts[2] * right;
        sum.v = (VecF32)parts[1] * left + (VecF32)parts[3] * right;
        sum.anchor = load<VecF32>(taps->weights[0]);
      }
#pragma GCC unroll 2
      for (int tap = 0; !kIsFullyValid && tap < 2; ++tap) {
        load_cells(cells, taps->cells[tap], parts);
        const FlowSum<VecF32> part{(VecF32)parts[0], (VecF32)parts[1], (VecF32)parts[2], (VecF32)parts[3]};
        add_flow_tap(sum, part, load<VecF32>(taps->weights[tap]), tap, false);
      }
      store_flow(band, y, x,
                 finish_flow(map, sum, get_column_indices(band.rect.columns.start + x), float(y), kIsFullyValid));
    }
  }

  FlowMap map_;
  View source_, mask_;
  Rect read_;
  bool are_pairs_;  // u and v alternate, as in a .flo file
  Scratch staged_source_, staged_mask_, cells_, columns_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
