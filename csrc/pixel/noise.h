// Gaussian noise as a hash of (seed, plane, y, x), so that no schedule or device changes it.
// Needs `to_floats(Unsigned)` and `square_root(Lanes)` for the lane types.
#pragma once

#include <cstdint>

#include "pixel/lanes.h"

namespace torchaug {

// Hashes `key` and `counter` with Wellons' "lowbias32" constants.
template <class Unsigned>
TORCHAUG_INLINE Unsigned hash_pair(uint32_t key, Unsigned counter) {
  Unsigned x = counter * 0x9E3779B9u ^ key;
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// The natural logarithm of a positive number, to 1e-6.
template <class Lanes, class Unsigned>
TORCHAUG_INLINE Lanes logarithm(Lanes x) {
  // Splitting at sqrt(1/2) centers the mantissa on 1, where the series is fastest.
  constexpr uint32_t kRootHalf = 0x3F3504F3;
  const Unsigned shifted = __builtin_bit_cast(Unsigned, x) + (0x3F800000 - kRootHalf);
  const Lanes mantissa = __builtin_bit_cast(Lanes, (shifted & 0x7FFFFF) + kRootHalf);
  const Lanes ratio = (mantissa - 1) / (mantissa + 1);
  const Lanes square = ratio * ratio;
  const Lanes series = ((square * (2.f / 7) + 2.f / 5) * square + 2.f / 3) * square + 2;
  return (to_floats(shifted >> 23) - 127) * 0.693147181f + ratio * series;
}

// Box-Muller: 20 bits give the radius, and 12 an angle on the half circle.
template <class Lanes, class Unsigned>
TORCHAUG_INLINE Lanes standard_normal(Unsigned bits) {
  const Lanes uniform = (to_floats(bits >> 12) + 0.5f) * 0x1p-20f;
  const Lanes angle = (to_floats(bits & 0xFFF) + 0.5f) * 0x1p-12f - 0.5f;
  return square_root(logarithm<Lanes, Unsigned>(uniform) * -2) * sin_pi_near_zero(angle);
}

}  // namespace torchaug
