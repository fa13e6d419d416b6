// Packing the part of a host image that a program reads, for the upload.
#pragma once

#include <cstring>

#include "plan/view.h"

namespace torchaug::cuda {

class Transfer {
 public:
  Transfer() = default;
  Transfer(const FrameSequenceView& source, int frames, Rect region)
      : source_(source), frames_(frames), packed_(source) {
    View& view = packed_.first;
    const ptrdiff_t size = element_size(view.dtype), width = region.columns.length, height = region.rows.length;
    // Interleaved pixels travel as they lie, even with Pillow's unused fourth byte: a copy is faster than a shuffle.
    is_interleaved_ = view.channel_stride == size && view.column_stride >= size * view.channels &&
                      view.column_stride <= size * (view.channels + 1);
    view.rect = region;
    if (!is_interleaved_) view.column_stride = size;
    view.row_stride = width * view.column_stride;
    if (!is_interleaved_) view.channel_stride = height * view.row_stride;
    packed_.frame_stride = height * view.row_stride * (is_interleaved_ ? 1 : view.channels);
  }

  size_t bytes() const { return frames_ * packed_.frame_stride; }

  FrameSequenceView packed_at(uint8_t* address) const {
    FrameSequenceView clip = packed_;
    clip.first.data = address;
    return clip;
  }

  void copy_to(uint8_t* address) const {
    for (int frame = 0; frame < frames_; ++frame) {
      const View from = source_.frame(frame), to = packed_at(address).frame(frame);
      for (int channel = 0; channel < (is_interleaved_ ? 1 : to.channels); ++channel) {
        for (int y = to.rect.rows.start; y < to.rect.rows.end(); ++y) copy_row(from, to, channel, y);
      }
    }
  }

 private:
  void copy_row(const View& from, const View& to, int channel, int y) const {
    const Range columns = to.rect.columns;
    const int size = element_size(to.dtype);
    if (from.column_stride == to.column_stride) {
      const size_t length = (columns.length - 1) * to.column_stride + size * (is_interleaved_ ? to.channels : 1);
      std::memcpy(to.at(channel, y, columns.start), from.at(channel, y, columns.start), length);
      return;
    }
    for (int x = columns.start; x < columns.end(); ++x) std::memcpy(to.at(channel, y, x), from.at(channel, y, x), size);
  }

  FrameSequenceView source_;
  int frames_ = 0;
  FrameSequenceView packed_;
  bool is_interleaved_ = false;
};

}  // namespace torchaug::cuda
