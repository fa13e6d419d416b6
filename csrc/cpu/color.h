// Color operations, in place on planes of T. Each has the shared float arithmetic. For bytes, most also
// have a form in 8 or 16 bits, which handles two to four times as many pixels an instruction.
#pragma once

#include "cpu/simd.h"
#include "cpu/statistics.h"
#include "pixel/color.h"
#include "pixel/lab.h"

namespace torchaug::cpu::TORCHAUG_ISA {

template <class T, class Function>
TORCHAUG_INLINE void map_floats(const Planes& planes, int channel, Function function) {
  for (T *pixels = planes.plane<T>(channel), *end = pixels + planes.flat_length(); pixels < end; pixels += kF32Lanes) {
    store_floats(pixels, function(load_floats(pixels)));
  }
}

template <class Function>
TORCHAUG_INLINE void map_bytes(const Planes& planes, int channel, Function function) {
  for (auto *pixels = planes.plane<uint8_t>(channel), *end = pixels + planes.flat_length(); pixels < end;
       pixels += kVectorBytes) {
    store(pixels, function(load<VecU8>(pixels)));
  }
}

// `function` changes the three vectors of red, green and blue that it is given.
template <class T, class Function>
TORCHAUG_INLINE void map_rgb_floats(const Planes& planes, Function function) {
  const ptrdiff_t stride = planes.plane_stride;
  if constexpr (kIsByte<T>) {
    // Results are rounded and saturated, and must be below 2^31.
    for (T *red = planes.plane<T>(0), *end = red + planes.flat_length(); red < end; red += kVectorBytes) {
      VecI32 results[3][4];
#pragma GCC unroll 4
      for (int quarter = 0; quarter < 4; ++quarter) {
        VecF32 rgb[3];
        for (int channel = 0; channel < 3; ++channel)
          rgb[channel] = to_floats(widen_block_quarter(load<VecU8>(red + channel * stride), quarter));
        function(rgb);
        for (int channel = 0; channel < 3; ++channel) results[channel][quarter] = round_to_ints(rgb[channel]);
      }
      for (int channel = 0; channel < 3; ++channel)
        store(red + channel * stride, pack_block_quarters(results[channel]));
    }
    return;
  }
  for (T *red = planes.plane<T>(0), *end = red + planes.flat_length(); red < end; red += kF32Lanes) {
    VecF32 rgb[] = {load_floats(red), load_floats(red + stride), load_floats(red + 2 * stride)};
    function(rgb);
    for (int channel = 0; channel < 3; ++channel) store_floats(red + channel * stride, rgb[channel]);
  }
}

// `function` turns three vectors of centered levels with 8 fraction bits into what `pack_levels` takes.
template <int kOutputs, class Function>
TORCHAUG_INLINE void map_rgb_words(const Planes& planes, Function function) {
  const ptrdiff_t stride = planes.plane_stride;
  for (auto *red = planes.plane<uint8_t>(0), *end = red + planes.flat_length(); red < end; red += kVectorBytes) {
    VecI16 low[3], high[3];
    for (int channel = 0; channel < 3; ++channel) {
      const WidenedBytes widened = widen_centered(load<VecU8>(red + channel * stride));
      low[channel] = widened.low;
      high[channel] = widened.high;
    }
    function(low);
    function(high);
    for (int channel = 0; channel < kOutputs; ++channel)
      store(red + channel * stride, pack_levels(low[channel], high[channel]));
  }
}

// `fraction` of the centered gray, with 6 fraction bits.
struct GrayWords {
  VecI16 weights[3];

  explicit GrayWords(double fraction) {
    for (int channel = 0; channel < 3; ++channel)
      weights[channel] = fixed_point(get_gray_weight(channel) * fraction, 13);
  }
  VecI16 operator()(const VecI16 (&rgb)[3]) const {
    return multiply_high(rgb[0], weights[0]) + multiply_high(rgb[1], weights[1]) + multiply_high(rgb[2], weights[2]);
  }
};

// clamp(scale * x + offset): brightness, contrast, autocontrast and lighting.
template <class T>
inline void scale_and_offset(const Planes& planes, int channel, double scale, double offset) {
  if constexpr (kIsByte<T>) {
    if (scale == 1) {
      const auto amount = splat<VecU8>(uint8_t(clamp_nan_to_low(std::abs(offset), 0.0, 255.0) + 0.5));
      if (offset < 0) return map_bytes(planes, channel, [=](VecU8 x) { return subtract_saturated(x, amount); });
      return map_bytes(planes, channel, [=](VecU8 x) { return add_saturated(x, amount); });
    }
    const double middle = 128 * scale + offset + 0.5;
    if (std::abs(scale) < 3.99 && std::abs(middle) < 511) {
      const VecI16 gain = fixed_point(scale, 13), bias = fixed_point(middle, 6);
      return map_bytes(planes, channel, [=](VecU8 x) {
        const WidenedBytes widened = widen_centered(x);
        return pack_levels(add_saturated(multiply_high(widened.low, gain), bias),
                           add_saturated(multiply_high(widened.high, gain), bias));
      });
    }
  }
  map_floats<T>(planes, channel, [gain = float(scale), bias = float(offset)](VecF32 x) {
    return clamp(x * gain + bias, VecF32{}, splat<VecF32>(kWhite<T>));
  });
}

template <class T>
inline void adjust_saturation(const Planes& planes, float factor) {
  if (kIsByte<T> && factor >= 0 && factor < 2.99f) {
    const VecI16 value_weight = fixed_point(factor, 13);
    const GrayWords compute_weighted_gray(1 - factor);
    return map_rgb_words<3>(planes, [=](VecI16(&rgb)[3]) {
      const VecI16 base = compute_weighted_gray(rgb) + kUncenter;
      for (VecI16& value : rgb) value = add_saturated(multiply_high(value, value_weight), base);
    });
  }
  map_rgb_floats<T>(planes, [=](VecF32(&rgb)[3]) {
    const VecF32 base = to_gray(rgb[0], rgb[1], rgb[2]);
    for (VecF32& value : rgb) value = enhance(value, base, factor, kWhite<T>);
  });
}

// Leaves the result in the first plane.
template <class T>
inline void convert_to_gray(const Planes& planes) {
  if constexpr (kIsByte<T>) {
    map_rgb_words<1>(planes,
                     [compute_gray = GrayWords(1)](VecI16(&rgb)[3]) { rgb[0] = compute_gray(rgb) + kUncenter; });
  } else {
    map_rgb_floats<T>(planes, [=](VecF32(&rgb)[3]) { rgb[0] = to_gray(rgb[0], rgb[1], rgb[2]); });
  }
}

template <class T>
inline void adjust_hue(const Planes& planes, double turns) {
  const HueTurn turn = HueTurn::of(turns);
  if constexpr (kIsByte<T>) {
    const auto get_slack = [factor = fixed_point(std::min(turn.slack(), 0.9999f), 15)](VecU8 chroma) {
      return pack(multiply_high((VecI16)zip_low<1>(chroma, VecU8{}), factor),
                  multiply_high((VecI16)zip_high<1>(chroma, VecU8{}), factor));
    };
    const auto shift_bytes = [=](VecU8 value, VecU8 raising, VecU8 lowering, VecU8 slack) {
      const auto excess = [=](VecU8 a, VecU8 b) { return subtract_saturated(subtract_saturated(a, b), slack); };
      return subtract_saturated(add_saturated(value, excess(raising, lowering)), excess(lowering, raising));
    };
    const ptrdiff_t stride = planes.plane_stride;
    for (auto *red = planes.plane<uint8_t>(0), *end = red + planes.flat_length(); red < end; red += kVectorBytes) {
      VecU8 rgb[] = {load<VecU8>(red), load<VecU8>(red + stride), load<VecU8>(red + 2 * stride)};
      rotate_hue(rgb[0], rgb[1], rgb[2], turn, get_slack, shift_bytes);
      for (int channel = 0; channel < 3; ++channel) store(red + channel * stride, rgb[channel]);
    }
  } else {
    map_rgb_floats<T>(planes, [=](VecF32(&rgb)[3]) { rotate_hue(rgb[0], rgb[1], rgb[2], turn); });
  }
}

template <class T>
inline void posterize(const Planes& planes, int channel, int bits) {
  if constexpr (kIsByte<T>) {
    map_bytes(planes, channel, [kept = uint8_t(0xFF00 >> bits)](VecU8 x) { return x & kept; });
  } else {
    map_floats<T>(planes, channel, [levels = float(1 << bits)](VecF32 x) {
      return posterize_floats(x, levels, [=](VecF32 value) { return round_down(value); });
    });
  }
}

template <class T>
inline void solarize_plane(const Planes& planes, int channel, double threshold) {
  if constexpr (kIsByte<T>) {
    const int level = to_threshold_level(threshold);
    if (level > 255) return;
    map_bytes(planes, channel, [from = splat<VecU8>(uint8_t(level))](VecU8 x) { return solarize(x, from, ~VecU8{}); });
  } else {
    map_floats<T>(planes, channel,
                  [from = splat<VecF32>(float(threshold))](VecF32 x) { return solarize(x, from, splat<VecF32>(1.f)); });
  }
}

template <class T>
inline void solarize_add_plane(const Planes& planes, int channel, SolarizeAddStep step) {
  const auto amount = float(step.amount * kWhite<T>);
  const auto threshold = float(kIsByte<T> ? to_threshold_level(step.threshold) : step.threshold);
  map_floats<T>(planes, channel, [=](VecF32 x) { return solarize_add(x, amount, threshold, kWhite<T>); });
}

template <class T>
inline void look_up(const Planes& planes, int channel, const uint8_t* table) {
  if constexpr (kIsByte<T>) {
    const ByteTable byte_table(table);
    map_bytes(planes, channel, [&](VecU8 levels) { return byte_table.look_up(levels); });
  } else {
    for (float& pixel : std::span(planes.plane<float>(channel), planes.flat_length())) {
      pixel = table[to_histogram_level(pixel)] * float(1.0 / 255);
    }
  }
}

template <class T>
inline void apply_lookup(const Planes& planes, Record record) {
  const std::span<const double> entries = record.list();
  T table[kLookupLength];
  for (int channel = 0; channel < planes.channels; ++channel) {
    for (int level = 0; size_t(channel) * kLookupLength < entries.size() && level < kLookupLength; ++level) {
      const float entry = clamp_nan_to_low(float(entries[channel * kLookupLength + level]), 0.f, 1.f);
      table[level] = kIsByte<T> ? T(entry * 255 + 0.5f) : T(entry);
    }
    if constexpr (kIsByte<T>) {
      look_up<T>(planes, channel, table);
    } else {
      for (float& pixel : std::span(planes.plane<float>(channel), planes.flat_length())) {
        pixel = interpolate_table(pixel * (kLookupLength - 1), [&](int index) { return table[index]; });
      }
    }
  }
}

// For gains without shifts, whose slope is at most their product. That must fit 16 bits with 12 fraction bits.
inline void scale_saturation_and_value(const Planes& planes, float saturation_gain, float value_gain) {
  const ptrdiff_t stride = planes.plane_stride;
  const VecI16 value_factor = fixed_point(value_gain, 12), white = fixed_point(255, 4);
  const auto widen_levels = [=](VecU8 levels, int half) {  // with 7 fraction bits
    return (VecI16)((VecU16)(half ? zip_high<1>(VecU8{}, levels) : zip_low<1>(VecU8{}, levels)) >> 1);
  };
  for (auto *red = planes.plane<uint8_t>(0), *end = red + planes.flat_length(); red < end; red += kVectorBytes) {
    const VecU8 rgb[] = {load<VecU8>(red), load<VecU8>(red + stride), load<VecU8>(red + 2 * stride)};
    const VecU8 high = maximum(rgb[0], maximum(rgb[1], rgb[2]));
    const VecU8 chroma = high - minimum(rgb[0], minimum(rgb[1], rgb[2]));
    VecI32 slopes[4];
#pragma GCC unroll 4
    for (int quarter = 0; quarter < 4; ++quarter) {
      const VecF32 highs = to_floats(widen_block_quarter(high, quarter));
      const VecF32 chromas = to_floats(widen_block_quarter(chroma, quarter));
      // A division by 0 gives NaN, and then any slope, but no channel lies below the largest.
      slopes[quarter] = round_to_ints(minimum(highs * (4096 * value_gain), splat<VecF32>(4096.f * 255)) *
                                      minimum(chromas * saturation_gain, highs) / (highs * chromas));
    }
    VecI16 results[3][2];
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const VecI16 slope = pack_signed(slopes[2 * half], slopes[2 * half + 1]);
      const VecI16 value = minimum(multiply_high(widen_levels(high, half), value_factor), white) + 8;
      for (int channel = 0; channel < 3; ++channel) {
        results[channel][half] = (value - multiply_high(widen_levels(high - rgb[channel], half), slope)) >> 4;
      }
    }
    for (int channel = 0; channel < 3; ++channel)
      store(red + channel * stride, pack(results[channel][0], results[channel][1]));
  }
}

template <class T>
inline void adjust_saturation_and_value(const Planes& planes, SaturationValueStep step) {
  if (planes.channels == 1) return scale_and_offset<T>(planes, 0, step.value_gain, step.value_shift * kWhite<T>);
  const SaturationValueMap map{float(step.saturation_gain), float(step.saturation_shift), float(step.value_gain),
                               float(step.value_shift * kWhite<T>)};
  const bool has_small_gains =
      map.saturation_gain >= 0 && map.value_gain >= 0 && map.value_gain * std::max(map.saturation_gain, 1.f) < 7.99f;
  if (kIsByte<T> && has_small_gains && !map.saturation_shift && !map.value_shift) {
    return scale_saturation_and_value(planes, map.saturation_gain, map.value_gain);
  }
  map_rgb_floats<T>(planes, [=](VecF32(&rgb)[3]) { map_saturation_and_value(rgb[0], rgb[1], rgb[2], map, kWhite<T>); });
}

inline void convert_lab(const Planes& planes, bool is_inverse) {
  if (is_inverse)
    return map_rgb_floats<uint8_t>(planes, [=](VecF32(&lab)[3]) { convert_lab_to_rgb(lab[0], lab[1], lab[2]); });
  map_rgb_floats<uint8_t>(planes, [=](VecF32(&rgb)[3]) { convert_rgb_to_lab(rgb[0], rgb[1], rgb[2]); });
}

// Applies a step of TORCHAUG_COLOR_OPS.
template <class T>
inline void apply_color(Record record, const Planes& planes, const Statistics& statistics) {
  if (record.op() == Op::kLab) return convert_lab(planes, record.as<LabStep>().inverse);
  if (record.op() == Op::kEqualizeTiles) return statistics.tile_equalizer->apply(planes);
  if (record.op() == Op::kLookup) return apply_lookup<T>(planes, record);
  if (record.op() == Op::kSaturationValue) {
    return adjust_saturation_and_value<T>(planes, record.as<SaturationValueStep>());
  }
  if (record.op() == Op::kSaturation || record.op() == Op::kHue) {
    if (planes.channels == 1) return;
    if (record.op() == Op::kHue) return adjust_hue<T>(planes, record.as<HueStep>().turns);
    return adjust_saturation<T>(planes, float(record.as<SaturationStep>().factor));
  }
  for (int channel = 0; channel < planes.channels; ++channel) {
    switch (record.op()) {
      case Op::kBrightness:
        scale_and_offset<T>(planes, channel, record.as<BrightnessStep>().factor, 0);
        break;
      case Op::kContrast: {
        const double factor = record.as<ContrastStep>().factor;
        scale_and_offset<T>(planes, channel, factor, (1 - factor) * statistics.mean_gray);
        break;
      }
      case Op::kOffset:
        scale_and_offset<T>(planes, channel, 1, record.for_channel(channel) * kWhite<T>);
        break;
      case Op::kAutocontrast: {
        // Subtracting first keeps a narrow range from losing its digits to a large scale.
        const float low = statistics.of(channel).low, range = statistics.of(channel).high - low;
        if (!(range > 0)) break;
        if (kIsByte<T>) {
          scale_and_offset<T>(planes, channel, 255.0 / range, -255.0 * low / range);
        } else {
          map_floats<T>(planes, channel, [=](VecF32 x) { return (x - low) / range; });
        }
        break;
      }
      case Op::kInvert:
        if (kIsByte<T>) {
          map_bytes(planes, channel, [=](VecU8 x) { return ~x; });
        } else {
          map_floats<T>(planes, channel, [=](VecF32 x) { return 1 - x; });
        }
        break;
      case Op::kPosterize:
        posterize<T>(planes, channel, int(record.as<PosterizeStep>().bits));
        break;
      case Op::kSolarize:
        solarize_plane<T>(planes, channel, record.as<SolarizeStep>().threshold);
        break;
      case Op::kSolarizeAdd:
        solarize_add_plane<T>(planes, channel, record.as<SolarizeAddStep>());
        break;
      case Op::kEqualize:
        look_up<T>(planes, channel, statistics.of(channel).table);
        break;
      case TORCHAUG_BINDING_OPS:
      case TORCHAUG_FETCH_OPS:
      case TORCHAUG_FORMAT_OPS:
      case TORCHAUG_REGION_OPS:
      case Op::kSaturation:
      case Op::kHue:
      case Op::kLookup:
      case Op::kSaturationValue:
      case Op::kLab:
      case Op::kEqualizeTiles:
        break;
    }
  }
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
