// float16 and bfloat16, held in the low half of 32-bit lanes. Narrowing rounds to nearest, ties to even.
#pragma once

#include "pixel/lanes.h"

namespace torchaug {

template <class Lanes, class Unsigned>
TORCHAUG_INLINE Lanes float16_value(Unsigned bits) {
  const Unsigned unsigned_bits = (bits & 0x7FFF) << 13;
  const auto finite = __builtin_bit_cast(Unsigned, __builtin_bit_cast(Lanes, unsigned_bits) * 0x1p112f);
  return __builtin_bit_cast(Lanes, (unsigned_bits >= 0x0F800000 ? unsigned_bits | 0x7F800000 : finite) | (bits & 0x8000)
                                                                                                             << 16);
}

template <class Unsigned, class Lanes>
TORCHAUG_INLINE Unsigned float16_bits(Lanes value) {
  const auto bits = __builtin_bit_cast(Unsigned, value);
  const Unsigned unsigned_bits = bits & 0x7FFFFFFF;
  const Unsigned normal = (unsigned_bits - 0x38000000 + 0xFFF + (unsigned_bits >> 13 & 1)) >> 13;
  // At 1/2, a float's unit in the last place equals the smallest float16.
  const Unsigned subnormal = __builtin_bit_cast(Unsigned, __builtin_bit_cast(Lanes, unsigned_bits) + 0.5f) - 0x3F000000;
  const Unsigned half = unsigned_bits < 0x38800000 ? subnormal : minimum(normal, splat<Unsigned>(0x7C00u));
  return (unsigned_bits > 0x7F800000 ? splat<Unsigned>(0x7E00u) : half) | (bits >> 16 & 0x8000);
}

template <class Lanes, class Unsigned>
TORCHAUG_INLINE Lanes bfloat16_value(Unsigned bits) {
  return __builtin_bit_cast(Lanes, bits << 16);
}

template <class Unsigned, class Lanes>
TORCHAUG_INLINE Unsigned bfloat16_bits(Lanes value) {
  const auto bits = __builtin_bit_cast(Unsigned, value);
  return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : splat<Unsigned>(0x7FC0u);
}

}  // namespace torchaug
