// Starts a translation unit that compiles the kernels for one instruction set. Define
// TORCHAUG_ISA (a namespace), TORCHAUG_VECTOR_BYTES and, on x86, TORCHAUG_FEATURES first.
//
// Everything that other units share is included before the instruction set is switched on. Otherwise
// the linker could pick this unit's copy of an inline function for a CPU that cannot run it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <new>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/planes.h"
#include "cpu/run.h"
#include "cpu/scratch.h"
#include "jpeg/huffman.h"
#include "jpeg/markers.h"
#include "jpeg/rejection.h"
#include "plan/flow.h"
#include "plan/program.h"
#include "plan/taps.h"

#if defined(TORCHAUG_EMULATE_AVX512)
#include "../tests/emulated_avx512.h"
#elif defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#define TORCHAUG_PRAGMA(text) _Pragma(#text)
#define TORCHAUG_EXPAND_PRAGMA(text) TORCHAUG_PRAGMA(text)

#if defined(TORCHAUG_FEATURES) && !defined(TORCHAUG_EMULATE_AVX512)
#ifdef __clang__
TORCHAUG_EXPAND_PRAGMA(clang attribute push(__attribute__((target(TORCHAUG_FEATURES))), apply_to = function))
#else
TORCHAUG_EXPAND_PRAGMA(GCC target(TORCHAUG_FEATURES))
#endif
#endif

#include "cpu/executor.h"

#if defined(TORCHAUG_FEATURES) && !defined(TORCHAUG_EMULATE_AVX512) && defined(__clang__)
#pragma clang attribute pop
#endif
