// Color arithmetic. `white` is the top of the range: 255 or 1.
#pragma once

#include <cmath>
#include <cstdint>

#include "pixel/lanes.h"
#include "records.h"

namespace torchaug {

TORCHAUG_INLINE float get_gray_weight(int channel) { return channel == 0 ? 0.2989f : channel == 1 ? 0.587f : 0.114f; }

template <class Lanes>
TORCHAUG_INLINE Lanes to_gray(Lanes red, Lanes green, Lanes blue) {
  return multiply_add(blue, get_gray_weight(2), add_products(red, get_gray_weight(0), green, get_gray_weight(1)));
}

// Moves `value` away from `base` by `factor`: the form of saturation and sharpness.
template <class Lanes>
TORCHAUG_INLINE Lanes enhance(Lanes value, Lanes base, float factor, float white) {
  return clamp(add_products(value, factor, base, 1 - factor), Lanes{}, splat<Lanes>(white));
}

// A turn of the hue: whole thirds, which only exchange the channels, and at most a sixth either way.
struct HueTurn {
  int thirds;
  float sixths;

  static HueTurn of(double turns) {
    const double forwards = 3 * (turns - std::floor(turns)), thirds = std::nearbyint(forwards);
    return {int(thirds) % 3, float(2 * (forwards - thirds))};
  }
  // The fraction of the chroma by which a channel's neighbors must differ before it moves.
  constexpr float slack() const { return 1 - (sixths < 0 ? -sixths : sixths); }
};

// `value` plus the part of `raising - lowering` that lies beyond `slack`, either way.
template <class Lanes>
TORCHAUG_INLINE Lanes shift_channel(Lanes value, Lanes raising, Lanes lowering, Lanes slack) {
  return value + (raising - lowering - clamp(raising - lowering, -slack, slack));
}

// Rotates the hue in HSV. That keeps the largest and smallest channel, and walks the others along the edges
// of the color hexagon, so it needs no division. `apply_shift(value, raising, lowering, slack)` is `shift_channel`.
template <class Lanes, class GetSlack, class ApplyShift>
TORCHAUG_INLINE void rotate_hue(Lanes& red, Lanes& green, Lanes& blue, HueTurn turn, GetSlack get_slack,
                                ApplyShift apply_shift) {
  const Lanes high = maximum(red, maximum(green, blue)), low = minimum(red, minimum(green, blue));
  const Lanes slack = get_slack(high - low);
  const auto moved = [&](Lanes before, Lanes value, Lanes after) {
    return clamp(turn.sixths < 0 ? apply_shift(value, after, before, slack) : apply_shift(value, before, after, slack),
                 low, high);
  };
  const Lanes r = moved(blue, red, green), g = moved(red, green, blue), b = moved(green, blue, red);
  red = turn.thirds == 0 ? r : turn.thirds == 1 ? b : g;
  green = turn.thirds == 0 ? g : turn.thirds == 1 ? r : b;
  blue = turn.thirds == 0 ? b : turn.thirds == 1 ? g : r;
}

template <class Lanes>
TORCHAUG_INLINE void rotate_hue(Lanes& red, Lanes& green, Lanes& blue, HueTurn turn) {
  rotate_hue(
      red, green, blue, turn, [=](Lanes chroma) { return chroma * turn.slack(); },
      [=](Lanes value, Lanes raising, Lanes lowering, Lanes slack) {
        return shift_channel(value, raising, lowering, slack);
      });
}

// `gain * x + shift` for the saturation, which is a fraction, and for the value, which is in the image's units.
struct SaturationValueMap {
  float saturation_gain, saturation_shift, value_gain, value_shift;
};

// Each channel keeps its position between the largest and the smallest, which keeps the hue.
template <class Lanes>
TORCHAUG_INLINE void map_saturation_and_value(Lanes& red, Lanes& green, Lanes& blue, SaturationValueMap map,
                                              float white) {
  const Lanes high = maximum(red, maximum(green, blue)), chroma = high - minimum(red, minimum(green, blue));
  const Lanes value = clamp(multiply_add(high, map.value_gain, map.value_shift), Lanes{}, splat<Lanes>(white));
  const Lanes new_chroma =
      clamp(add_products(chroma, map.saturation_gain, high, map.saturation_shift), Lanes{}, maximum(high, Lanes{}));
  const Lanes slope = value * new_chroma / maximum(high * chroma, splat<Lanes>(1e-12f));
  red = maximum(multiply_add(red - high, slope, value), Lanes{});
  green = maximum(multiply_add(green - high, slope, value), Lanes{});
  blue = maximum(multiply_add(blue - high, slope, value), Lanes{});
}

// Interpolates a table of kLookupLength values at `position`, which is clamped to its indices.
template <class GetEntry>
TORCHAUG_INLINE float interpolate_table(float position, GetEntry get_entry) {
  position = clamp_nan_to_low(position, 0.f, kLookupLength - 1.f);
  const int index = minimum(int(position), kLookupLength - 2);
  return add_products(get_entry(index), index + 1 - position, get_entry(index + 1), position - index);
}

// The mean of Pillow's 3x3 smoothing kernel, from the sum of all nine pixels and the middle one.
template <class Lanes>
TORCHAUG_INLINE Lanes compute_smoothed(Lanes sum, Lanes center) {
  return multiply_add(center, 4.f, sum) * (1.f / 13);
}

template <class Lanes>
TORCHAUG_INLINE Lanes solarize(Lanes value, Lanes threshold, Lanes white) {
  return value >= threshold ? white - value : value;
}

template <class Lanes>
TORCHAUG_INLINE Lanes solarize_add(Lanes value, float amount, float threshold, float white) {
  return value < threshold ? clamp(value + amount, Lanes{}, splat<Lanes>(white)) : value;
}

// torchvision's map from floats to the 256 levels that it equalizes.
TORCHAUG_INLINE int to_histogram_level(float value) { return int(clamp_nan_to_low(value * 255.999f, 0.f, 255.f)); }
TORCHAUG_INLINE int to_histogram_level(uint8_t value) { return value; }

// The first level that is not below `fraction` of white, from 0 to 256. The margin keeps k / 255 at k.
TORCHAUG_INLINE int to_threshold_level(double fraction) {
  return 256 - int(256 - clamp_nan_to_low(fraction * 255 - 1e-4, 0.0, 256.0));
}

template <class Lanes, class RoundDown>
TORCHAUG_INLINE Lanes posterize_floats(Lanes value, float levels, RoundDown round_down) {
  return clamp(round_down(value * levels), Lanes{}, splat<Lanes>(levels - 1)) * (1 / levels);
}

// The number of pixels that Pillow's equalization assigns to each level, from the counts of a channel's 256 levels.
template <class Count>
TORCHAUG_INLINE Count compute_equalization_step(const Count* counts) {
  Count total = 0, brightest = 0;
  for (int level = 0; level < 256; ++level) {
    total += counts[level];
    if (counts[level]) brightest = counts[level];
  }
  return (total - brightest) / 255;
}

// `darker_count` is the number of pixels below `level`.
template <class Count>
TORCHAUG_INLINE int equalize_level(int level, Count darker_count, Count step) {
  return step ? int(minimum<Count>((darker_count + step / 2) / step, 255)) : level;
}

template <class Count, class Level>
TORCHAUG_INLINE void write_equalization_levels(const Count* counts, Level* table) {
  const Count step = compute_equalization_step(counts);
  Count darker_count = 0;
  for (int level = 0; level < 256; ++level) {
    table[level] = Level(equalize_level(level, darker_count, step));
    darker_count += counts[level];
  }
}

}  // namespace torchaug
