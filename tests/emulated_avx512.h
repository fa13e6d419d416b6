// AVX-512 intrinsics in portable code, so that the 64-byte kernels can be tested without it.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstring>

// Those that SIMDe 0.7 lacks: each is its 128-bit form, applied to every quarter.
namespace emulated {

template <class Result, class Source, class Function>
Result by_quarters(Source source, Function function) {
  Result result;
  for (int quarter = 0; quarter < 4; ++quarter) {
    simde__m128i part{};
    std::memcpy(&part, (char*)&source + quarter * sizeof source / 4, sizeof source / 4);
    const auto done = function(part);
    std::memcpy((char*)&result + quarter * sizeof result / 4, &done, sizeof result / 4);
  }
  return result;
}

}  // namespace emulated

#define EMULATE(Result, source, expression) \
  emulated::by_quarters<Result>(source, [&](simde__m128i x) { return expression; })

#if SIMDE_VERSION < HEDLEY_VERSION_ENCODE(0, 8, 0)
#define _mm512_stream_si512(address, vector) _mm512_store_si512(address, vector)
#define _mm512_cvtepi32_epi16(a) EMULATE(simde__m256i, a, _mm_shuffle_epi8(x, _mm_set_epi64x(-1, 0x0D0C090805040100)))
#define _mm512_cvtepi32_epi8(a) EMULATE(simde__m128i, a, _mm_shuffle_epi8(x, _mm_set1_epi32(0x0C080400)))
#define _mm512_cvtepu8_epi16(a) EMULATE(simde__m512i, a, _mm_cvtepu8_epi16(x))
#define _mm512_cvtepu8_epi32(a) EMULATE(simde__m512i, a, _mm_cvtepu8_epi32(x))
#define _mm512_cvtph_ps(a) EMULATE(simde__m512, a, _mm_cvtph_ps(x))
#define _mm512_cvtps_epi32(a) EMULATE(simde__m512i, a, _mm_cvtps_epi32((simde__m128)x))
#define _mm512_cvtps_ph(a, rounding) EMULATE(simde__m256i, a, _mm_cvtps_ph((simde__m128)x, rounding))
// Its alias has the parameters of the masked form.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#endif
