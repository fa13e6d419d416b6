// Whole-image statistics for contrast, autocontrast, equalization and erasing with the mean.
#pragma once

#include "cpu/histogram.h"
#include "cpu/simd.h"
#include "cpu/tile_equalization.h"
#include "pixel/color.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// Calls `visit(pixels, length)` on runs that cover a plane and none of its padding.
template <class T, class Visit>
inline void for_each_run(const Planes& planes, int channel, Visit visit) {
  if (planes.pitch == planes.width()) return visit(planes.plane<T>(channel), planes.flat_length());
  for (int y = planes.rect.rows.start; y < planes.rect.rows.end(); ++y)
    visit(planes.row<T>(channel, y), planes.width());
}

inline double compute_sum(const uint8_t* pixels, ptrdiff_t length) {
  VecU64 sums{};
  ptrdiff_t i = 0;
  for (; i + kVectorBytes <= length; i += kVectorBytes) sums += sum_eights(load<VecU8>(pixels + i));
  uint64_t sum = 0;
  for (; i < length; ++i) sum += pixels[i];
  for (int lane = 0; lane < kVectorBytes / 8; ++lane) sum += sums[lane];
  return double(sum);
}

inline double compute_sum(const float* pixels, ptrdiff_t length) {
  constexpr ptrdiff_t kMaxFloatSumLength = 64 * kF32Lanes;  // longer ones would lose digits
  double sum = 0;
  ptrdiff_t i = 0;
  while (i + kF32Lanes <= length) {
    VecF32 sums{};
    for (const ptrdiff_t end = std::min(i + kMaxFloatSumLength, length); i + kF32Lanes <= end; i += kF32Lanes) {
      sums += load<VecF32>(pixels + i);
    }
    for (int lane = 0; lane < kF32Lanes; ++lane) sum += sums[lane];
  }
  for (; i < length; ++i) sum += pixels[i];
  return sum;
}

struct Statistics {
  struct Channel {
    float low, high, mean;
    uint8_t table[256];
  };

  double mean_gray = 0;
  Scratch memory;
  std::optional<TileEqualizer> tile_equalizer;

  Channel& of(int channel) const { return memory.data<Channel>()[channel]; }
  double for_channel(int channel) const { return of(channel).mean; }

  template <class T>
  void measure(const Planes& planes, Op op) {
    if (op != Op::kContrast) memory = Scratch(planes.channels * sizeof(Channel));
    for (int channel = 0; channel < planes.channels; ++channel) {
      if (op == Op::kContrast)
        mean_gray += (planes.channels == 3 ? get_gray_weight(channel) : 1) * compute_mean<T>(planes, channel);
      if (op == Op::kEraseWithMean) of(channel).mean = float(compute_mean<T>(planes, channel));
      if (op == Op::kAutocontrast) find_range<T>(planes, channel);
      if (op == Op::kEqualize) make_table<T>(planes, channel, [](T pixel) { return to_histogram_level(pixel); });
    }
  }

  // The results that color operations use refer to [0, 1], and the histogram counts the high bytes.
  void measure_uint16(const Planes& planes, Op op) {
    if (op == Op::kEqualize) memory = Scratch(planes.channels * sizeof(Channel));
    if (op != Op::kEqualize) measure<float>(planes, op);
    mean_gray *= kUint16ToUnit;
    for (int channel = 0; channel < planes.channels; ++channel) {
      if (op == Op::kEqualize) make_table<float>(planes, channel, [](float level) { return int(level) >> 8 & 255; });
      if (op == Op::kAutocontrast) {
        of(channel).low *= kUint16ToUnit;
        of(channel).high *= kUint16ToUnit;
      }
    }
  }

 private:
  template <class T>
  static double compute_mean(const Planes& planes, int channel) {
    double sum = 0;
    for_each_run<T>(planes, channel, [&](const T* pixels, ptrdiff_t length) { sum += compute_sum(pixels, length); });
    return sum / planes.height() / planes.width();
  }

  template <class T>
  void find_range(const Planes& planes, int channel) {
    using Vector = std::conditional_t<std::is_same_v<T, float>, VecF32, VecU8>;
    constexpr int kLanes = kVectorBytes / sizeof(T);
    T low = *planes.plane<T>(channel), high = low;
    Vector lows = splat<Vector>(low), highs = lows;
    for_each_run<T>(planes, channel, [&](const T* pixels, ptrdiff_t length) {
      Vector run_lows = lows, run_highs = highs;
      for (ptrdiff_t i = 0; i < length; i += kLanes) {
        // The last vector overlaps the one before, and a run shorter than one goes lane by lane.
        Vector values = splat<Vector>(pixels[0]);
        if (length >= kLanes) values = load<Vector>(pixels + std::min(i, length - kLanes));
        for (int lane = 0; length < kLanes && lane < length; ++lane) values[lane] = pixels[lane];
        run_lows = minimum(values, run_lows);
        run_highs = maximum(values, run_highs);
      }
      lows = run_lows;
      highs = run_highs;
    });
    for (int lane = 0; lane < kLanes; ++lane) {
      low = minimum<T>(lows[lane], low);
      high = maximum<T>(highs[lane], high);
    }
    of(channel).low = low;
    of(channel).high = high;
  }

  template <class T, class GetBin>
  void make_table(const Planes& planes, int channel, GetBin get_bin) {
    LevelCounter counter;
    for_each_run<T>(planes, channel, [&](const T* pixels, ptrdiff_t length) { counter.add(pixels, length, get_bin); });
    write_equalization_levels(counter.merge_counts(), of(channel).table);
  }
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
