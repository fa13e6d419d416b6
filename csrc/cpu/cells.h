// The layout that warps sample: 32-bit cells that each hold one float, or up to four byte channels.
#pragma once

#include "cpu/copy.h"
#include "cpu/interleave.h"
#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

inline constexpr int kCellChannels = 4;

// Part of an image, with a margin that repeats its edge. One block then holds all of a pixel's taps in a row, so no
// gather instruction is needed.
class CellImage {
 public:
  static constexpr int kMargin = 3;

  // With `has_byte_cells`, a cell is the one channel of a uint8 image instead.
  CellImage(const View& source, Rect region, bool has_byte_cells)
      : rect_{add_margin(region.rows), add_margin(region.columns)} {
    const bool is_float = source.dtype != DType::kUint8;
    const Copier copier(source, rect_.columns, Clamped{region.columns});
    if (is_float || has_byte_cells) {
      const Planes planes = Planes::shaped(is_float, source.channels, rect_).allocated_in(memory_);
      copier.copy(planes, Clamped{region.rows});
      pitch_ = int(planes.pitch);
      layer_length_ = planes.plane_stride;
      return;
    }
    const int layer_count = round_up(source.channels, kCellChannels) / kCellChannels;
    pitch_ = rect_.columns.length;
    layer_length_ = ptrdiff_t(rect_.rows.length) * pitch_;
    memory_ = Scratch(layer_count * layer_length_ * sizeof(uint32_t));
    Scratch row_memory;
    Planes rows =
        Planes::shaped(false, layer_count * kCellChannels, {{0, kRowBatch}, rect_.columns}).allocated_in(row_memory);
    rows.channels = source.channels;
    for (int top = rect_.rows.start; top < rect_.rows.end(); top += kRowBatch) {
      rows.rect.rows = Range{top, kRowBatch} & rect_.rows;
      copier.copy(rows, Clamped{region.rows});
      for (int layer = 0; layer < layer_count; ++layer) {
        for (int y = top; y < rows.rect.rows.end(); ++y) {
          interleave<1>(rows.row<uint8_t>(layer * kCellChannels, y), rows.plane_stride, kCellChannels, pitch_,
                        (uint8_t*)(get_layer(layer) + ptrdiff_t(y - rect_.rows.start) * pitch_));
        }
      }
    }
  }

  uint32_t* get_layer(int layer) const { return memory_.data<uint32_t>() + layer * layer_length_; }
  Rect get_rect() const { return rect_; }
  int get_pitch() const { return pitch_; }

 private:
  static constexpr int kRowBatch = 8;

  static Range add_margin(Range range) { return {range.start - kMargin, range.length + 2 * kMargin}; }

  Rect rect_;
  int pitch_;
  ptrdiff_t layer_length_;
  Scratch memory_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
