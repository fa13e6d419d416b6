// Affine and perspective warps, and remaps. Each output row first gets its input positions, and is then sampled.
#pragma once

#include "cpu/warp_samplers.h"

namespace torchaug::cpu::TORCHAUG_ISA {

class Warper {
 public:
  // `field` is a remap's displacement.
  Warper(const View& source, const View& field, const Stage& stage)
      : record_(stage.fetch),
        map_(WarpMap::from_record(record_)),
        input_(stage.input.format),
        field_(field),
        has_byte_cells_(map_.tap_count == 1 && !input_.is_float() && input_.channels == 1),
        cells_(source, get_input_region(stage), has_byte_cells_),
        row_capacity_(round_up(stage.region.columns.length, kVectorBytes)),
        row_memory_(3 * row_capacity_ * sizeof(float)) {}

  void fetch(const Planes& band) const {
    float* const memory = row_memory_.data<float>();
    const RowPositions positions{memory, memory + row_capacity_, round_up(band.width(), kF32Lanes)};
    uint32_t* const row_cells = row_memory_.data<uint32_t>() + 2 * row_capacity_;
    const int layer_channels = band.is_float ? 1 : kCellChannels;
    for (int first_channel = 0; first_channel < band.channels; first_channel += layer_channels) {
      const int channel_count = std::min(band.channels - first_channel, layer_channels);
      RowSampler sampler{cells_.get_layer(first_channel / layer_channels),
                         cells_.get_rect(),
                         cells_.get_pitch(),
                         float(input_.height),
                         float(input_.width),
                         map_.border,
                         {}};
      for (int channel = 0; channel < channel_count; ++channel) {
        sampler.fills[channel] = float(record_.for_channel(first_channel + channel));
      }
      for (int y = band.rect.rows.start; y < band.rect.rows.end(); ++y) {
        compute_positions(y, band.rect.columns, positions);
        if (band.is_float) {
          const auto sample = map_.tap_count == 1   ? sample_floats<1>
                              : map_.tap_count == 2 ? sample_floats<2>
                                                    : sample_floats<4>;
          sample(sampler, positions, band.row<float>(first_channel, y));
        } else if (has_byte_cells_) {
          sample_nearest(sampler, positions, band.row<uint8_t>(0, y));
        } else {
          select_byte_sampler()(sampler, positions, row_cells);
          split_4_byte_pixels((const uint8_t*)row_cells, band.width(), false, 0, band.row<uint8_t>(first_channel, y),
                              band.plane_stride, channel_count);
        }
      }
    }
  }

 private:
  auto select_byte_sampler() const -> void (*)(RowSampler, RowPositions, uint32_t*) {
    if (map_.tap_count == 1) return sample_nearest<uint32_t>;
    if (map_.tap_count == 4) {
      return map_.is_on_centers(1)   ? sample_bytes<4, 1>
             : map_.is_on_centers(0) ? sample_bytes<1, 4>
                                     : sample_bytes<4, 4>;
    }
    if (std::max(input_.height, input_.width) > kMaxFixedPointSide) return sample_bytes<2, 2>;
    return map_.is_on_centers(1) ? sample_bilinear_bytes<false> : sample_bilinear_bytes<true>;
  }

  void compute_positions(int y, Range columns, RowPositions positions) const {
    float slopes[3], intercepts[3];
    for (int row = 0; row < 3; ++row) {
      slopes[row] = float(map_.matrix[3 * row]);
      intercepts[row] = float(map_.matrix[3 * row + 1] * (y + 0.5) + map_.matrix[3 * row + 2]);
    }
    const bool is_affine = map_.is_affine();
    VecI32 indices = lane_indices() + columns.start;
    for (int x = 0; x < positions.length; x += kF32Lanes, indices += kF32Lanes) {
      const VecF32 centers = to_floats(indices) + 0.5f;
      VecF32 source_x = centers * slopes[0] + intercepts[0], source_y = centers * slopes[1] + intercepts[1];
      if (!is_affine) {
        const VecF32 depth = centers * slopes[2] + intercepts[2];
        source_x /= depth;
        source_y /= depth;
      }
      store(positions.x + x, source_x);
      store(positions.y + x, source_y);
    }
    if (!map_.row_spacing) return;
    const FieldRows rows = FieldRows::locate(y, map_.row_spacing);
    for (int axis = 0; axis < 2; ++axis) {
      const auto* __restrict above = (const float*)field_.at(axis, rows.above, columns.start);
      const auto* __restrict below = (const float*)field_.at(axis, rows.below, columns.start);
      float* __restrict coordinates = axis ? positions.y : positions.x;
      for (int x = 0; x < columns.length; ++x)
        coordinates[x] = displace(coordinates[x], above[x], below[x], rows.fraction);
    }
  }

  Record record_;
  WarpMap map_;
  Format input_;
  View field_;
  bool has_byte_cells_;
  CellImage cells_;
  ptrdiff_t row_capacity_;
  Scratch row_memory_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
