// Symmetric separable blurs of uint8. Unlike a resize, they need no transposition: the horizontal taps are unaligned
// loads, and two taps share each multiplication.
#pragma once

#include "cpu/copy.h"
#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

class Blur {
 public:
  // It depends on the kernels alone, so that fusing a crop or a flip changes no pixel.
  static bool supports(const Stage& stage) {
    return stage.fetches(Op::kConvolve) && !stage.input.format.is_float() &&
           is_symmetric_mean(AxisSampler::for_rows(stage).kernel()) &&
           is_symmetric_mean(AxisSampler::for_columns(stage).kernel());
  }

  Blur(const View& source, const Stage& stage)
      : stage_(stage),
        vertical_(AxisSampler::for_rows(stage).kernel()),
        horizontal_(AxisSampler::for_columns(stage).kernel()),
        window_{vertical_.radius, horizontal_.radius, to_enum<PadMode>(stage.fetch.as<ConvolveStep>().mode)},
        copier_(source, window_.expand(stage.region).columns,
                [this](int x) { return get_input_index(stage_.columns, x); }) {}

  void fetch(const Planes& band) const {
    Scratch memory;
    const Planes source = Planes::shaped(false, band.channels, window_.expand(band.rect)).allocated_in(memory);
    copier_.copy(source, [this](int y) { return get_input_index(stage_.rows, y); });
    const ptrdiff_t pitch = source.pitch, length = source.flat_length();
    const Scratch word_memory((length + pitch + 4 * kVectorBytes) * sizeof(int16_t));
    int16_t *const levels = word_memory.data<int16_t>(), *const row_sums = levels + length + 2 * kVectorBytes;
    for (int channel = 0; channel < band.channels; ++channel) {
      const uint8_t* const bytes = source.plane<uint8_t>(channel);
      for (ptrdiff_t i = 0; i < length; i += kI16Lanes)
        store(levels + i, load_widened_words(bytes + i) << kFractionBits);
      for (int y = 0; y < band.height(); ++y) {
        vertical_.apply(levels + (y + vertical_.radius) * pitch, pitch, source.width(),
                        [=](int x, VecI16 low, VecI16 high) {
                          store(row_sums + x, low);
                          store(row_sums + x + kI16Lanes, high);
                        });
        uint8_t* const output = band.plane<uint8_t>(channel) + y * band.pitch;
        horizontal_.apply(row_sums + horizontal_.radius, 1, band.width(), [=](int x, VecI16 low, VecI16 high) {
          const auto round = [=](VecI16 sum) {
            return multiply_high(sum, splat<VecI16>(int16_t(1 << (15 - kFractionBits))));
          };
          store(output + x, pack_in_order(round(low), round(high)));
        });
      }
    }
  }

 private:
  static constexpr int kFractionBits = 6;  // of a level, so that the sum of two fits a word
  static constexpr int kMaxRadius = 15;    // each pair of taps adds a rounding error of up to 1/128 level

  struct HalfKernel {
    int radius;
    // With 15 fraction bits, in both words. The center counts as a pair of equal taps, and takes the rounding error.
    int32_t weights[kMaxRadius + 1];

    explicit HalfKernel(std::span<const double> kernel) : radius(int(kernel.size() / 2)) {
      double tail = 0;
      for (int distance = radius, assigned = 0; distance >= 0; --distance) {
        tail = distance ? tail + kernel[radius + distance] : 0.5;
        const int rounded = int(std::min(tail, 0.5) * 32768 + 0.5);
        weights[distance] = (rounded - std::exchange(assigned, rounded)) * 0x10001;
      }
    }

    // Calls `emit(x, low, high)` with the sums for two vectors of words at a time.
    template <class Emit>
    [[gnu::always_inline]] void apply(const int16_t* centers, ptrdiff_t stride, int length, Emit emit) const {
      if (radius == 1) return apply_radius<1>(centers, stride, length, emit);
      if (radius == 2) return apply_radius<2>(centers, stride, length, emit);
      if (radius == 3) return apply_radius<3>(centers, stride, length, emit);
      if (radius == 4) return apply_radius<4>(centers, stride, length, emit);
      apply_radius<0>(centers, stride, length, emit);
    }

    // kRadius is 0 for any radius.
    template <int kRadius, class Emit>
    [[gnu::noinline]] void apply_radius(const int16_t* centers, ptrdiff_t stride, int length, Emit emit) const {
      const int last = kRadius ? kRadius : radius;
      VecI16 vectors[(kRadius ? kRadius : kMaxRadius) + 1];
      for (int distance = 0; distance <= last; ++distance) vectors[distance] = (VecI16)splat<VecI32>(weights[distance]);
      for (int x = 0; x < length; x += 2 * kI16Lanes) {
        VecU16 sums[2] = {};
        const int16_t *before = centers + x, *after = before;
#pragma GCC unroll 5
        for (int distance = 0; distance <= last; ++distance, before -= stride, after += stride) {
          for (int i = 0; i < 2; ++i) {
            const VecU16 pair = load<VecU16>(before + i * kI16Lanes) + load<VecU16>(after + i * kI16Lanes);
            sums[i] += (VecU16)multiply_high((VecI16)pair, vectors[distance]);
          }
        }
        emit(x, (VecI16)sums[0], (VecI16)sums[1]);
      }
    }
  };

  static bool is_symmetric_mean(std::span<const double> kernel) {
    if (kernel.size() > 2 * kMaxRadius + 1) return false;
    double sum = 0;
    for (size_t i = 0; i < kernel.size(); sum += kernel[i++]) {
      if (!(kernel[i] >= 0 && std::abs(kernel[i] - kernel[kernel.size() - 1 - i]) < 1e-9)) return false;
    }
    return std::abs(sum - 1) < 1e-5;
  }

  // The lowering puts no padding after a convolution, so outputs continue linearly into the margin.
  int get_input_index(const Axis& axis, int output) const {
    return axis.input_index(
        wrap_index(axis.window.start + axis.offset + axis.step * output, axis.source.length, window_.mode));
  }

  const Stage& stage_;
  HalfKernel vertical_, horizontal_;
  Window window_;
  Copier copier_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
