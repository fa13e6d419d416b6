// The headers in this directory hold per-pixel arithmetic as templates over a lane type: a scalar, or a
// compiler vector. They use only operators, `?:` and the helpers here.
#pragma once

#include "plan/shared.h"

// Internal linkage keeps the linker from merging copies that were compiled for different CPUs.
#define TORCHAUG_INLINE TORCHAUG_SHARED static inline __attribute__((always_inline))

namespace torchaug {

template <class Lanes, class Scalar>
TORCHAUG_INLINE Lanes splat(Scalar value) {
  return value - Lanes{};
}

// CPU compilers fuse these two where they can. The CUDA kernels fuse nothing else, so that all of them round alike.
template <class A, class B, class C>
TORCHAUG_INLINE auto multiply_add(A a, B b, C c) {
  return a * b + c;
}

template <class A, class B, class C, class D>
TORCHAUG_INLINE auto add_products(A a, B b, C c, D d) {
  return a * b + c * d;
}

// Both give `b` if `a` is NaN.
template <class Lanes>
TORCHAUG_INLINE Lanes minimum(Lanes a, Lanes b) {
  return a < b ? a : b;
}

template <class Lanes>
TORCHAUG_INLINE Lanes maximum(Lanes a, Lanes b) {
  return a > b ? a : b;
}

// Keeps NaN, as torch does.
template <class Lanes>
TORCHAUG_INLINE Lanes clamp(Lanes value, Lanes low, Lanes high) {
  return minimum(high, maximum(low, value));
}

// Turns NaN into `low`, for values that become indices or integers.
template <class Lanes>
TORCHAUG_INLINE Lanes clamp_nan_to_low(Lanes value, Lanes low, Lanes high) {
  return minimum(maximum(value, low), high);
}

template <class Lanes>
TORCHAUG_INLINE Lanes magnitude(Lanes value) {
  return maximum(value, -value);
}

// sin(pi x) for |x| <= 1/2: the Taylor series, good to 6e-8.
template <class Lanes>
TORCHAUG_INLINE Lanes sin_pi_near_zero(Lanes x) {
  const Lanes square = x * x;
  Lanes sum = square * -7.37043095e-3f + 8.21458866e-2f;
  sum = sum * square - 5.99264529e-1f;
  sum = sum * square + 2.55016404f;
  sum = sum * square - 5.16771278f;
  return (sum * square + 3.14159265f) * x;
}

}  // namespace torchaug
