// Between sRGB and OpenCV's 8-bit CIE Lab, in levels. Needs `round_nearest` and `square_root` for the lane type.
#pragma once

#include "pixel/lanes.h"

namespace torchaug {

// The coefficients start with that of the highest power.
template <class Lanes, class... Coefficients>
TORCHAUG_INLINE Lanes evaluate_polynomial(Lanes x, float leading, Coefficients... coefficients) {
  Lanes sum = splat<Lanes>(leading);
  ((sum = multiply_add(sum, x, coefficients)), ...);
  return sum;
}

// OpenCV rounds the linear values and XYZ to integers up to kLinearWhite. That decides which levels of L occur, and
// so a histogram of L, which is why they are rounded here too. The polynomials are least-squares fits of the powers.
template <class Lanes>
TORCHAUG_INLINE void convert_rgb_to_lab(Lanes& red, Lanes& green, Lanes& blue) {
  constexpr float kLinearWhite = 2040;
  const auto linearize = [=](Lanes level) {
    const Lanes power = evaluate_polynomial(level * (1.f / 255), -98.8810045f, 419.759419f, -830.724747f, 1427.50857f,
                                            1054.29749f, 66.091255f, 1.93284453f);
    return round_nearest(level < 10.5f ? level * (kLinearWhite / 255 / 12.92f) : power);
  };
  const Lanes r = linearize(red), g = linearize(green), b = linearize(blue);
  const auto compress = [&](float red_weight, float green_weight, float blue_weight, bool is_refined) {
    const Lanes sum = multiply_add(b, blue_weight, add_products(r, red_weight, g, green_weight));
    const Lanes t = round_nearest(multiply_add(sum, 0x1p-12f, 0x1p-13f)) * (1 / kLinearWhite);
    Lanes cube_root = evaluate_polynomial(square_root(t), -1.106058f, 4.2903392f, -6.8576488f, 5.9378727f, -3.223786f,
                                          1.9074956f, 0.051701082f);
    if (is_refined) cube_root = multiply_add(cube_root, 2.f, t / (cube_root * cube_root)) * (1.f / 3);  // Newton's step
    return t < 0.008856f ? multiply_add(t, 7.787f, 16.f / 116) : cube_root;
  };
  const Lanes x = compress(1777, 1541, 778, false), y = compress(871, 2929, 296, true),
              z = compress(73, 448, 3575, false);
  red = multiply_add(round_nearest(y * 0x1p15f), 296 * 0x1p-15f, -40.79998f);
  green = multiply_add(x - y, 500.f, 128.f);
  blue = multiply_add(y - z, 200.f, 128.f);
}

template <class Lanes>
TORCHAUG_INLINE void convert_lab_to_rgb(Lanes& lightness, Lanes& a, Lanes& b) {
  const auto expand = [=](Lanes root) {
    return root < 0.206893f ? (root - 16.f / 116) * (1 / 7.787f) : root * root * root;
  };
  const Lanes root_y = multiply_add(lightness, 1 / 295.8f, 16.f / 116), y = expand(root_y);
  const Lanes x = expand(multiply_add(a - 128, 1 / 500.f, root_y)),
              z = expand(multiply_add(128 - b, 1 / 200.f, root_y));
  const auto encode = [&](float x_weight, float y_weight, float z_weight) {
    const Lanes linear =
        clamp(multiply_add(z, z_weight, add_products(x, x_weight, y, y_weight)), Lanes{}, splat<Lanes>(1.f));
    const Lanes power = evaluate_polynomial(square_root(linear), 106.04025f, -345.60899f, 452.86121f, -330.83355f,
                                            382.59789f, -10.011706f);
    return linear < 0.0031308f ? linear * (255 * 12.92f) : power;
  };
  lightness = encode(3.07993494f, -1.53715152f, -0.54278342f);
  a = encode(-0.92123418f, 1.87599f, 0.04524418f);
  b = encode(0.05288968f, -0.20404134f, 1.15115166f);
}

}  // namespace torchaug
