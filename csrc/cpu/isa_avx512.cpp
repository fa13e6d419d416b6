#ifdef __x86_64__
#define TORCHAUG_ISA avx512
#define TORCHAUG_VECTOR_BYTES 64
#define TORCHAUG_FEATURES "avx2,fma,f16c,bmi,bmi2,movbe,avx512f,avx512bw,avx512dq,avx512vl"
#include "cpu/isa.h"
#endif
