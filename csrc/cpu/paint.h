// Setting rectangles to a value: fills and erasing.
#pragma once

#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

template <class T>
inline void paint_plane(const Planes& planes, int channel, Rect rect, T value) {
  typedef T Elements __attribute__((vector_size(kBlock)));
  constexpr int kCount = kBlock / sizeof(T);
  constexpr Block kByteIndices = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto paint = (Block)splat<Elements>(value);
  const Range columns{rect.columns.start - planes.rect.columns.start, rect.columns.length};
  const ptrdiff_t pitch = planes.pitch;
  T* const top = planes.row<T>(channel, rect.rows.start);
  // Narrow strips go down their blocks, and the middle of a wide one along its rows.
  const Range middle = Range::between(round_up(columns.start, kCount), columns.end() / kCount * kCount);
  const bool is_wide = middle.length >= 8 * kCount;
  for (int y = 0; is_wide && y < rect.rows.length; ++y) {
    for (T *block = top + y * pitch + middle.start, *end = block + middle.length; block != end; block += kCount)
      store(block, paint);
  }
  for (int x = columns.start / kCount * kCount; x < columns.end(); x += kCount) {
    if (is_wide && x == middle.start && (x = middle.end()) == columns.end()) break;
    const Range part = columns & Range{x, kCount};
    const auto inside = Block(kByteIndices - uint8_t((part.start - x) * sizeof(T)) < uint8_t(part.length * sizeof(T)));
    for (T *block = top + x, *end = block + rect.rows.length * pitch; block != end; block += pitch) {
      store(block, (load<Block>(block) & ~inside) | (paint & inside));
    }
  }
}

// Sets the part of `rect` that the planes hold to `values.for_channel(channel)`.
template <class Values>
inline void paint(const Planes& planes, Rect rect, const Values& values) {
  rect = rect & planes.rect;
  if (rect.empty()) return;
  for (int channel = 0; channel < planes.channels; ++channel) {
    const double value = values.for_channel(channel);
    planes.is_float ? paint_plane(planes, channel, rect, float(value))
                    : paint_plane(planes, channel, rect, uint8_t(clamp_nan_to_low(value, 0.0, 255.0) + 0.5));
  }
}

inline void paint_outside(const Planes& planes, Rect kept, Record values) {
  const Rect& all = planes.rect;
  paint(planes, {Range::between(all.rows.start, kept.rows.start), all.columns}, values);
  paint(planes, {Range::between(kept.rows.end(), all.rows.end()), all.columns}, values);
  paint(planes, {kept.rows, Range::between(all.columns.start, kept.columns.start)}, values);
  paint(planes, {kept.rows, Range::between(kept.columns.end(), all.columns.end())}, values);
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
