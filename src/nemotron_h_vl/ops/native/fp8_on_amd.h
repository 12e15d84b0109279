// FP8 for AMD's CPUs with AVX2. Their conversion from float16 is slow, but unlike Intel's they multiply subnormal
// numbers at full speed. So the codes go straight to float32, which takes a third less time.
#pragma once

#include "formats.h"

#ifdef USE_AVX2

// seeeemmm -> s0000eee emmm0000 00000000 00000000 is the value over 2^120. Part i takes byte i of each lane.
struct Fp8OnAmd : Exact<8> {
    // The input makes up for half of that factor, so magnitudes from 1e-20 to 1e20 lose nothing.
    static constexpr float UNIT = 0x1p60f;

    // Undoes `torch.set_flush_denormal` while a thread multiplies.
    struct Scope {
        const unsigned saved = _mm_getcsr();
        Scope() { _mm_setcsr(saved & ~(_MM_DENORMALS_ZERO_MASK | _MM_FLUSH_ZERO_MASK)); }
        ~Scope() { _mm_setcsr(saved); }
    };

    static INLINE Weights decode(const uint8_t *codes, const uint8_t *, int part) {
        const __m256i pairs = load<__m256i>(codes);
        const __m256i low_times_16 = _mm256_maddubs_epi16(_mm256_set1_epi16(16), pairs);
        const __m256i times_16 = part % 2 ? _mm256_srai_epi16(pairs, 4) : low_times_16;
        const __m256i on_top = part / 2 ? times_16 : _mm256_slli_epi32(times_16, 16);
        return (Floats)(on_top & _mm256_set1_epi32(0x87F00000));
    }

    static INLINE void prepare(Floats *x, Input *inputs) {
        transpose<PARTS>(x);
        for (int part = 0; part < PARTS; part++) inputs[part] = x[part] * UNIT;
    }
};

#else
typedef Fp8 Fp8OnAmd;
#endif
