// Interpolation filters, as weights of the distance in pixels.
#pragma once

#include "pixel/lanes.h"
#include "records.h"

namespace torchaug {

// Keys' cubic. `slope` is its derivative at distance 1.
template <class Lanes, class Scalar>
TORCHAUG_INLINE Lanes cubic(Lanes distance, Scalar slope) {
  const Lanes x = magnitude(distance);
  const Lanes inner = ((slope + 2) * x - (slope + 3)) * x * x + 1;
  const Lanes outer = (((x - 5) * x + 8) * x - 4) * slope;
  return x < 1 ? inner : x < 2 ? outer : Lanes{};
}

// sin(pi x) / (pi x) for 0 <= x <= 3.5.
template <class Real>
TORCHAUG_INLINE Real sinc(Real x) {
  const int turns = int(x + Real(0.5));
  const Real sine = sin_pi_near_zero(turns % 2 ? turns - x : x - turns);
  return x > 0 ? sine / (x * 3.14159265f) : 1;
}

template <Filter kFilter, class Real>
TORCHAUG_INLINE Real filter_weight(Real distance) {
  const Real x = magnitude(distance);
  if constexpr (kFilter == Filter::kBox) return distance > Real(-0.5) && distance <= Real(0.5);
  if constexpr (kFilter == Filter::kBilinear) return maximum(1 - x, Real{});
  if constexpr (kFilter == Filter::kBicubic) return cubic(x, -0.5f);
  if constexpr (kFilter == Filter::kLanczos) return x < 3 ? sinc(x) * sinc(x / 3) : 0;
  if constexpr (kFilter == Filter::kHamming) {
    return x < 1 ? sinc(x) * (Real(0.54) + Real(0.46) * sin_pi_near_zero(Real(0.5) - x)) : 0;
  }
}

}  // namespace torchaug
