// Operations that depend on where a pixel is: noise, and joining a second image.
#pragma once

#include "cpu/color.h"
#include "cpu/copy.h"
#include "cpu/simd.h"

#include "pixel/noise.h"

namespace torchaug::cpu::TORCHAUG_ISA {

template <class T>
inline void add_noise(const Planes planes, int frame, NoiseStep step) {
  const Rect rect = Rect::of(step) & planes.rect;
  const auto mean = float(step.mean * kWhite<T>), sigma = float(step.sigma * kWhite<T>);
  const int first_x = (rect.columns.start - planes.rect.columns.start) / kF32Lanes * kF32Lanes;
  for (int channel = 0; channel < planes.channels; ++channel) {
    const uint32_t plane = (step.per_channel ? channel : 0) + (step.add ? uint32_t(frame) * planes.channels : 0);
    const uint32_t plane_key = hash_pair(uint32_t(step.seed), plane);
    for (int y = rect.rows.start; y < rect.rows.end(); ++y) {
      const uint32_t row_key = hash_pair(plane_key, uint32_t(y));
      T* const row = planes.row<T>(channel, y);
      for (int x = first_x; planes.rect.columns.start + x < rect.columns.end(); x += kF32Lanes) {
        const VecI32 columns = lane_indices() + (planes.rect.columns.start + x);
        const VecF32 before = load_floats(row + x);
        VecF32 after = standard_normal<VecF32>(hash_pair(row_key, (VecU32)columns)) * sigma + mean;
        if (step.add) after += before;
        if (step.clip) after = clamp(after, VecF32{}, splat<VecF32>(kWhite<T>));
        store_floats(row + x, (columns >= rect.columns.start) & (columns < rect.columns.end()) ? after : before);
      }
    }
  }
}

// Both planes cover the same rectangle.
template <class T, class Other>
inline void blend_planes(const Planes& planes, const Planes& other, float weight) {
  for (int channel = 0; channel < planes.channels; ++channel) {
    const Other* next = other.plane<Other>(channel);
    map_floats<T>(planes, channel, [&](VecF32 x) {
      return x * (1 - weight) + load_floats(std::exchange(next, next + kF32Lanes)) * weight;
    });
  }
}

template <class T>
inline void blend(const Planes& planes, const View& source, float weight) {
  Scratch memory;
  const Planes other = to_planes(source, planes.rect, memory);
  other.is_float ? blend_planes<T, float>(planes, other, weight) : blend_planes<T, uint8_t>(planes, other, weight);
}

inline void paste(const Planes& planes, const View& source, Rect rect) {
  rect = rect & planes.rect;
  if (rect.empty()) return;
  Scratch memory;
  const View to = planes.view();
  const bool is_planar = source.dtype == to.dtype && source.column_stride == to.column_stride;
  const View from = is_planar ? source : to_planes(source, rect, memory).view();
  for (int channel = 0; channel < planes.channels; ++channel) {
    for (int y = rect.rows.start; y < rect.rows.end(); ++y) {
      std::memcpy(to.at(channel, y, rect.columns.start), from.at(channel, y, rect.columns.start),
                  rect.columns.length * to.column_stride);
    }
  }
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
