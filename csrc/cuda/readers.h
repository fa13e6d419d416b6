// Loads pixels from one frame of an image. A pixel's offset is the sum of a row offset and a column offset.
#pragma once

#include "cuda/tile.h"

namespace torchaug::cuda {

template <class Offset>
class FrameAddressing {
 public:
  TORCHAUG_SHARED FrameAddressing(const FrameSequenceView& clip, int frame)
      : data_(clip.frame(frame).data),
        rect_(clip.first.rect),
        row_stride_(Offset(clip.first.row_stride)),
        column_stride_(Offset(clip.first.column_stride)) {}

  // Indices are clamped to the rectangle in memory. It covers every tap with a weight, so this also repeats edges.
  TORCHAUG_SHARED Offset get_row_offset(int y) const { return get_relative_index(y, rect_.rows) * row_stride_; }
  TORCHAUG_SHARED Offset get_column_offset(int x) const {
    return get_relative_index(x, rect_.columns) * column_stride_;
  }
  TORCHAUG_SHARED Offset get_row_stride() const { return row_stride_; }
  TORCHAUG_SHARED const uint8_t* get_address(int y, int x) const {
    return data_ + (get_row_offset(y) + get_column_offset(x));
  }

 protected:
  const uint8_t* data_;

 private:
  TORCHAUG_SHARED static int get_relative_index(int index, Range range) {
    return clamp(index - range.start, 0, range.length - 1);
  }

  Rect rect_;
  Offset row_stride_, column_stride_;
};

// For uint8 frames whose offsets fit 32 bits. kIsWords is for RgbLayout::kWords.
template <int kChannelCount, bool kIsWords>
class ByteReader : public FrameAddressing<uint32_t> {
 public:
  static constexpr int kChannels = kChannelCount;
  static constexpr bool kIsBytes = true;

  TORCHAUG_SHARED ByteReader(const FrameSequenceView& clip, int frame)
      : FrameAddressing(clip, frame), channel_stride_(uint32_t(clip.first.channel_stride)) {}

  TORCHAUG_SHARED Pixel<kChannels> load(uint32_t offset) const {
    if constexpr (kIsWords) return Pixel<kChannels>::unpack_levels(load_pixel_word(data_ + offset));
    Pixel<kChannels> pixel;
    for_each_index<kChannels>(
        [&](int channel) { pixel[channel] = to_level(load_constant(data_ + (offset + channel * channel_stride_))); });
    return pixel;
  }

 private:
  uint32_t channel_stride_;
};

// The extremes of 0 and of the floats that a reader has loaded so far.
struct ValueRange {
  float low = 0, high = 0;

  TORCHAUG_SHARED void add(float value) {
    low = minimum(value, low);
    high = maximum(value, high);
  }
};

// For 3-channel float32 frames whose offsets fit 32 bits.
class FloatReader : public FrameAddressing<int32_t> {
 public:
  static constexpr int kChannels = 3;
  static constexpr bool kIsBytes = false;

  TORCHAUG_SHARED FloatReader(const FrameSequenceView& clip, int frame)
      : FrameAddressing(clip, frame), channel_stride_(int32_t(clip.first.channel_stride)) {}

  TORCHAUG_SHARED Pixel<kChannels> load(int32_t offset) {
    Pixel<kChannels> pixel;
    for_each_index<kChannels>([&](int channel) {
      pixel[channel] = load_constant(reinterpret_cast<const float*>(data_ + (offset + channel * channel_stride_)));
      range.add(pixel[channel]);
    });
    return pixel;
  }

  ValueRange range;

 private:
  int32_t channel_stride_;
};

// For one channel group with any strides. Element is uint8_t, float, or uint16_t for both half-precision types.
template <class Element, int kChannelCount>
class StridedReader : public FrameAddressing<ptrdiff_t> {
 public:
  static constexpr int kChannels = kChannelCount;
  static constexpr bool kIsBytes = sizeof(Element) == 1;

  // Reads the column's group among `channel_count` channels, which `input_channels` maps to the clip's if it is set.
  TORCHAUG_SHARED StridedReader(const FrameSequenceView& clip, const TileColumn& column, int channel_count,
                                const ChannelValues* input_channels)
      : FrameAddressing(clip, column.frame),
        channel_count_(column.count_remaining_channels(channel_count)),
        is_bfloat16_(clip.first.dtype == DType::kBfloat16) {
    for_each_index<kChannels>([&](int channel) {
      const int index = input_channels ? int(load_constant(&input_channels[column.group].values[channel]))
                                       : column.get_first_channel() + channel;
      channel_offsets_[channel] = index * clip.first.channel_stride;
    });
  }

  TORCHAUG_SHARED Pixel<kChannels> load(ptrdiff_t offset) {
    Pixel<kChannels> pixel;
    for_each_index<kChannels>([&](int channel) {
      Element element = 0;
      if (channel < channel_count_) {
        element = load_constant(reinterpret_cast<const Element*>(data_ + offset + channel_offsets_[channel]));
      }
      pixel[channel] = to_float(element);
      if constexpr (!kIsBytes) range.add(pixel[channel]);
    });
    return pixel;
  }

  ValueRange range;

 private:
  TORCHAUG_SHARED float to_float(uint8_t level) const { return to_level(level); }
  TORCHAUG_SHARED float to_float(float value) const { return value; }
  TORCHAUG_SHARED float to_float(uint16_t bits) const {
    return is_bfloat16_ ? bfloat16_value<float>(uint32_t(bits)) : float16_value<float>(uint32_t(bits));
  }

  int channel_count_;
  bool is_bfloat16_;
  ptrdiff_t channel_offsets_[kChannels];
};

// Calls `function(reader)` with the StridedReader for the clip's dtype.
template <int kChannels, class Function>
TORCHAUG_INLINE void visit_strided_reader(const FrameSequenceView& clip, const TileColumn& column, int channel_count,
                                          const ChannelValues* input_channels, Function function) {
  if (clip.first.dtype == DType::kUint8) {
    function(StridedReader<uint8_t, kChannels>(clip, column, channel_count, input_channels));
  } else if (clip.first.dtype == DType::kFloat32) {
    function(StridedReader<float, kChannels>(clip, column, channel_count, input_channels));
  } else {
    function(StridedReader<uint16_t, kChannels>(clip, column, channel_count, input_channels));
  }
}

}  // namespace torchaug::cuda
