// Rectangles, and strided views of pixels that they do not own.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "records.h"

namespace torchaug {

// The indices from `start` up to, but without, `end()`.
struct Range {
  int start = 0;
  int length = 0;

  static constexpr Range between(int start, int end) { return {start, std::max(end - start, 0)}; }
  constexpr int end() const { return start + length; }
  constexpr Range operator&(Range other) const {
    return between(std::max(start, other.start), std::min(end(), other.end()));
  }
  constexpr Range operator|(Range other) const {
    return between(std::min(start, other.start), std::max(end(), other.end()));
  }
  bool operator==(const Range&) const = default;
};

struct Rect {
  Range rows;
  Range columns;

  template <class Step>
  static constexpr Rect of(const Step& step) {
    return {{int(step.top), int(step.height)}, {int(step.left), int(step.width)}};
  }
  // From top, left, height and width.
  template <class Number>
  static constexpr Rect listed(const Number* numbers) {
    return {{int(numbers[0]), int(numbers[2])}, {int(numbers[1]), int(numbers[3])}};
  }
  constexpr bool empty() const { return rows.length == 0 || columns.length == 0; }
  constexpr Rect operator&(Rect other) const { return {rows & other.rows, columns & other.columns}; }
  constexpr Rect operator|(Rect other) const {
    return empty() ? other : Rect{rows | other.rows, columns | other.columns};
  }
  bool operator==(const Rect&) const = default;
};

struct Format {
  DType dtype = DType::kUint8;
  int frames = 1;
  int channels = 0;
  int height = 0;
  int width = 0;

  // Whether kernels compute it in floats, which includes uint16.
  constexpr bool is_float() const { return dtype != DType::kUint8; }
  constexpr Rect rect() const { return {{0, height}, {0, width}}; }
  bool operator==(const Format&) const = default;
};

constexpr int element_size(DType dtype) { return dtype == DType::kUint8 ? 1 : dtype == DType::kFloat32 ? 4 : 2; }

// One frame, or the part `rect` of one. `data` is the part's first pixel, and strides count bytes.
struct View {
  uint8_t* data = nullptr;
  DType dtype = DType::kUint8;
  int channels = 0;
  Rect rect;
  ptrdiff_t channel_stride = 0;
  ptrdiff_t row_stride = 0;
  ptrdiff_t column_stride = 0;

  constexpr uint8_t* at(int channel, int y, int x) const {
    return data + channel * channel_stride + (y - rect.rows.start) * row_stride +
           (x - rect.columns.start) * column_stride;
  }
};

// A tensor as the binding passes it, with strides in bytes.
struct TensorView {
  static constexpr int kMaxRank = 5;

  uint8_t* data;
  DType dtype;
  int rank;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];
};

// All the frames of one sample in an TensorView.
struct FrameSequenceView {
  View first;
  ptrdiff_t frame_stride = 0;

  constexpr View frame(int index) const {
    View view = first;
    view.data += index * frame_stride;
    return view;
  }
};

}  // namespace torchaug
