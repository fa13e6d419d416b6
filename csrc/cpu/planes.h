// The layout that kernels work in: one plane a channel, of bytes or floats, with padded rows.
#pragma once

#include "cpu/scratch.h"
#include "plan/view.h"

namespace torchaug::cpu {

template <class Integer>
constexpr Integer round_up(Integer value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Kernels may read and write whole vectors from any pixel on: the padding belongs to the planes,
// and holds unspecified values.
struct Planes {
  static constexpr int kRowMultiple = 16;

  uint8_t* data = nullptr;
  bool is_float = false;
  int channels = 0;
  Rect rect;
  ptrdiff_t pitch = 0;         // in elements
  ptrdiff_t plane_stride = 0;  // in elements

  // Planes without memory yet. They have room for a multiple of `row_multiple` rows.
  static Planes shaped(bool is_float, int channels, Rect rect, int row_multiple = 1) {
    const ptrdiff_t pitch = round_up(rect.columns.length, kRowMultiple);
    const ptrdiff_t rows = round_up(rect.rows.length, row_multiple);
    return {nullptr, is_float, channels, rect, pitch, round_up(rows * pitch, kAlignment) + kAlignment};
  }
  Planes allocated_in(Scratch& memory) const {
    memory = Scratch(size_t(channels) * plane_stride * element_size());
    Planes planes = *this;
    planes.data = memory.data();
    return planes;
  }

  int element_size() const { return is_float ? 4 : 1; }
  int width() const { return rect.columns.length; }
  int height() const { return rect.rows.length; }
  // The elements of one plane, taken as a flat array.
  ptrdiff_t flat_length() const { return height() * pitch; }

  template <class T>
  T* plane(int channel) const {
    return reinterpret_cast<T*>(data) + channel * plane_stride;
  }
  template <class T>
  T* row(int channel, int y) const {
    return plane<T>(channel) + (y - rect.rows.start) * pitch;
  }

  Planes with_rows(Range rows) const {
    Planes part = *this;
    part.data += (rows.start - rect.rows.start) * pitch * element_size();
    part.rect.rows = rows;
    return part;
  }
  // Its rows are no flat array, since the pitch stays.
  Planes part(Rect inner) const {
    Planes part = with_rows(inner.rows);
    part.data += (inner.columns.start - rect.columns.start) * element_size();
    part.rect.columns = inner.columns;
    return part;
  }
  View view() const {
    const ptrdiff_t size = element_size();
    return {data, is_float ? DType::kFloat32 : DType::kUint8, channels, rect, plane_stride * size, pitch * size, size};
  }
};

}  // namespace torchaug::cpu
