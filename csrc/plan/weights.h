// The weight of one tap. It is separate from taps.h, which the CPU kernels include before their instruction set is
// enabled.
#pragma once

#include "pixel/filters.h"
#include "plan/taps.h"

namespace torchaug {

template <class Real>
TORCHAUG_SHARED float AxisSampler::compute_tap_weight(int index, int position, const Real* kernel) const {
  if (method_ == Method::kConvolve) return float(kernel[position - get_tap_positions(index).start]);
  if (method_ != Method::kInterpolate) return 1;
  // In double, since a box's edges often fall exactly on a pixel's center.
  const double distance = (position - get_center(index) + 0.5) * shrink_;
  switch (filter_) {
    case Filter::kBilinear:
      return filter_weight<Filter::kBilinear>(float(distance));
    case Filter::kBicubic:
      return antialias_ ? filter_weight<Filter::kBicubic>(float(distance)) : cubic(float(distance), -0.75f);
    case Filter::kHamming:
      return filter_weight<Filter::kHamming>(float(distance));
    case Filter::kLanczos:
      return filter_weight<Filter::kLanczos>(float(distance));
    case Filter::kNearest:
    case Filter::kNearestExact:
    case Filter::kBox:
    case Filter::kCount:
      break;
  }
  // The small weight resolves a tie that rounding assigned to neither side.
  return float(filter_weight<Filter::kBox>(distance)) + (position == get_tap_positions(index).start ? 1e-20f : 0.f);
}

template <class Real>
TORCHAUG_SHARED float AxisSampler::folded_weight(int index, int source_index, const Real* kernel) const {
  if (!folds()) return compute_tap_weight(index, source_index, kernel);
  float sum = 0;
  for_each_wrapped_position(source_index, get_tap_positions(index), axis_.source.length, kernel_mode_,
                            [&](int position) { sum += compute_tap_weight(index, position, kernel); });
  return sum;
}

}  // namespace torchaug
