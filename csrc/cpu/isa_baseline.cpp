#ifndef TORCHAUG_EMULATE_AVX512
#define TORCHAUG_ISA baseline
#define TORCHAUG_VECTOR_BYTES 16
#ifdef __x86_64__
// The floor of NumPy's wheels too, and the first level with a byte shuffle.
#define TORCHAUG_FEATURES "sse4.2"
#endif
#include "cpu/isa.h"
#endif
