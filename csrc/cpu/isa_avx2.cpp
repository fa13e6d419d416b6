#if defined(__x86_64__) && !defined(TORCHAUG_EMULATE_AVX512)
#define TORCHAUG_ISA avx2
#define TORCHAUG_VECTOR_BYTES 32
#define TORCHAUG_FEATURES "avx2,fma,f16c,bmi,bmi2,movbe"
#include "cpu/isa.h"
#endif
