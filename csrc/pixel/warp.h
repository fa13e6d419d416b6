// Where a warp samples, along one axis. Needs `round_down` and `round_nearest` for the lane type.
#pragma once

#include "pixel/lanes.h"
#include "records.h"

namespace torchaug {

// kTaps is 1 for nearest, 2 for bilinear and 4 for bicubic.
template <class Lanes, int kTaps>
struct WarpTaps {
  Lanes first;  // a whole number, perhaps outside the image; the other taps follow it
  Lanes weights[kTaps];
  Lanes coverage;  // the fraction of the result that is image, not fill
};

// Adds the displacement that lies `fraction` of the way from a field's row `above` to its row `below`.
TORCHAUG_INLINE float displace(float position, float above, float below, float fraction) {
  return position + multiply_add(below - above, fraction, above);
}

// Keeps a position, even an infinite one or NaN, where its index fits an int and its taps give the same.
template <class Lanes>
TORCHAUG_INLINE Lanes clamp_near_image(Lanes position, float length) {
  return clamp_nan_to_low(position, splat<Lanes>(-4.f), splat<Lanes>(length + 4));
}

// Moves a position into the image if the border mirrors or tiles it, and otherwise near the image.
template <class Lanes>
TORCHAUG_INLINE Lanes fold_position(Lanes position, float length, Border border) {
  if (border > Border::kEdge) {
    const float start = border == Border::kReflect ? 0.5f : 0.f, span = maximum(length - 2 * start, 0x1p-10f);
    const float period = border == Border::kWrap ? span : 2 * span;
    const Lanes phase = position - start - round_down((position - start) / period) * period;
    position = start + (border == Border::kWrap ? phase : span - magnitude(phase - span));
  }
  return clamp_near_image(position, length);
}

// The taps of an unbounded image.
template <int kTaps, class Lanes>
TORCHAUG_INLINE WarpTaps<Lanes, kTaps> compute_warp_taps(Lanes position, Border border) {
  const Lanes one = splat<Lanes>(1.f);
  WarpTaps<Lanes, kTaps> taps;
  if constexpr (kTaps == 1) {
    // Ties go where they go in Pillow for its border, and in torch for the others.
    taps.first = border == Border::kHard ? round_down(position) : round_nearest(position - 0.5f);
    taps.weights[0] = one;
  } else {
    const Lanes base = round_down(position - 0.5f);
    const Lanes fraction = position - 0.5f - base;
    const Lanes rest = 1 - fraction;
    taps.first = base - float(kTaps / 2 - 1);
    if constexpr (kTaps == 2) {
      taps.weights[0] = rest;
      taps.weights[1] = fraction;
    } else {
      // Keys' cubic with slope -1, as in Pillow, the one library with bicubic warps to match.
      taps.weights[0] = -fraction * rest * rest;
      taps.weights[3] = -fraction * rest * fraction;
      taps.weights[1] = rest - taps.weights[0];
      taps.weights[2] = fraction - taps.weights[3];
    }
  }
  taps.coverage = one;
  return taps;
}

// Takes the weight that lies outside the image from the taps or from the coverage, as the border has it.
template <int kTaps, class Lanes>
TORCHAUG_INLINE void clip_taps(WarpTaps<Lanes, kTaps>& taps, Lanes position, float length, Border border) {
  const Lanes zero{}, one = splat<Lanes>(1.f);
  if (border == Border::kHard) {
    taps.coverage = (position >= 0) & (position < length) ? one : zero;
  } else if (border < Border::kEdge) {
    for (int tap = 0; tap < kTaps; ++tap) {
      const Lanes kept = (taps.first >= float(-tap)) & (taps.first < length - float(tap)) ? taps.weights[tap] : zero;
      taps.coverage -= taps.weights[tap] - kept;
      taps.weights[tap] = kept;
    }
  }
}

template <class Lanes>
TORCHAUG_INLINE Lanes blend_fill(Lanes sampled, Lanes coverage, float fill, Border border) {
  return multiply_add(1 - coverage, fill, border == Border::kBlend ? sampled : sampled * coverage);
}

}  // namespace torchaug
