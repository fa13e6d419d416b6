// Filters that are not separable: sharpness, 2-D kernels and medians. Each reads a copy of its band with a margin.
#pragma once

#include "cpu/copy.h"
#include "cpu/median.h"
#include "cpu/simd.h"
#include "pixel/color.h"

namespace torchaug::cpu::TORCHAUG_ISA {

class WindowFilter {
 public:
  WindowFilter(const View& source, const Stage& stage)
      : record_(stage.fetch),
        window_(Window::from_record(record_)),
        format_(stage.input.format),
        copier_(source, window_.expand(stage.region).columns,
                [this](int x) { return wrap_index(x, format_.width, window_.mode); }) {
    if (record_.op() == Op::kFilter2D) taps_ = list_window_taps(record_);
  }

  void fetch(const Planes& band) const {
    Scratch memory;
    const Planes source = Planes::shaped(band.is_float, band.channels, window_.expand(band.rect)).allocated_in(memory);
    copier_.copy(source, [this](int y) { return wrap_index(y, format_.height, window_.mode); });
    band.is_float ? filter<float>(source, band) : filter<uint8_t>(source, band);
  }

 private:
  template <class T>
  void filter(const Planes& source, const Planes& band) const {
    if (record_.op() == Op::kMedian) return filter_median<T>(source, band, 2 * window_.radius_x + 1);
    record_.op() == Op::kSharpness ? sharpen<T>(source, band) : correlate<T>(source, band);
  }

  // Blends with the image smoothed by Pillow's 3x3 kernel. The image's border keeps its values.
  template <class T>
  void sharpen(const Planes source, const Planes band) const {
    const auto factor = float(record_.as<SharpnessStep>().factor);
    const float white = format_.dtype == DType::kUint16 ? kMaxUint16 : kWhite<T>;
    const int height = format_.height, width = format_.width;
    for (int channel = 0; channel < band.channels; ++channel) {
      // Along a column strip, each row's sum of three serves three outputs.
      for (int x = 0; x < band.width(); x += kF32Lanes) {
        const VecI32 columns = lane_indices() + (band.rect.columns.start + x);
        const VecI32 is_inner = (columns > 0) & (columns < width - 1);
        const T* input = source.plane<T>(channel) + x;
        T* output = band.plane<T>(channel) + x;
        VecF32 above{}, middle{}, center{};
        for (int y = source.rect.rows.start - 1; y < band.rect.rows.end(); ++y, input += source.pitch) {
          const VecF32 next_center = load_floats(input + 1);
          const VecF32 below = load_floats(input) + next_center + load_floats(input + 2);
          if (y >= band.rect.rows.start) {
            const VecF32 smooth = compute_smoothed(above + middle + below, center);
            const VecI32 changes = y > 0 && y < height - 1 ? is_inner : VecI32{};
            store_floats(output, changes ? enhance(center, smooth, factor, white) : center);
            output += band.pitch;
          }
          above = middle;
          middle = below;
          center = next_center;
        }
      }
    }
  }

  // Bytes are converted once, so that a tap costs one multiply-add from memory.
  template <class T>
  void correlate(const Planes source, const Planes band) const {
    constexpr int kUnroll = 4;
    const ptrdiff_t pitch = source.pitch, length = source.flat_length();
    const ptrdiff_t padded_length = length + (kUnroll + 1) * kF32Lanes;
    const Scratch memory(padded_length * sizeof(float));
    float* const values = memory.data<float>();
    std::fill(values + length, values + padded_length, 0.f);
    for (int channel = 0; channel < band.channels; ++channel) {
      for (ptrdiff_t i = 0; i < length; i += kF32Lanes) store(values + i, load_floats(source.plane<T>(channel) + i));
      for (int y = 0; y < band.height(); ++y) {
        const float* const centers = values + (y + window_.radius_y) * pitch + window_.radius_x;
        T* const output = band.plane<T>(channel) + y * band.pitch;
        for (int x = 0; x < band.width(); x += kUnroll * kF32Lanes) {
          VecF32 sums[kUnroll] = {};
          for (const WindowTap& tap : taps_) {
            const float* const inputs = centers + tap.offset_y * pitch + tap.offset_x + x;
            for (int i = 0; i < kUnroll; ++i) sums[i] += load<VecF32>(inputs + i * kF32Lanes) * tap.weight;
          }
          if constexpr (kIsByte<T>) {
            store_floats(output + x, sums);
          } else {
            for (int i = 0; i < kUnroll && x + i * kF32Lanes < band.width(); ++i)
              store(output + x + i * kF32Lanes, sums[i]);
          }
        }
      }
    }
  }

  Record record_;
  Window window_;
  Format format_;
  Copier copier_;
  std::vector<WindowTap> taps_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
