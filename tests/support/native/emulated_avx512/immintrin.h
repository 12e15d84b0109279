// Stands in for the compiler's header on a CPU that has only AVX2. SIMDe computes what each AVX-512 intrinsic would.
#pragma once

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/extract.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/setzero.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/slli.h>
#include <simde/x86/avx512/srlv.h>

// SIMDe 0.7.4 gives this alias the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// It lacks three conversions. Each is AVX2's, on both halves.
template <class Whole, class Half>
union Halves {
    Whole whole;
    Half half[2];
};

template <class Result, class ResultHalf, class Half, class Whole, class Convert>
Result on_both_halves(Whole whole, Convert convert) {
    const Halves<Whole, Half> from = {whole};
    Halves<Result, ResultHalf> to;
    for (int i = 0; i < 2; i++) to.half[i] = convert(from.half[i]);
    return to.whole;
}

#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtepu16_epi32(x) \
    (on_both_halves<__m512i, __m256i, __m128i>(x, [](__m128i half) { return _mm256_cvtepu16_epi32(half); }))
#define _mm512_cvtph_ps(x) \
    (on_both_halves<__m512, __m256, __m128i>(x, [](__m128i half) { return _mm256_cvtph_ps(half); }))
#define _mm512_cvtps_ph(x, mode) \
    (on_both_halves<__m256i, __m128i, __m256>(x, [](__m256 half) { return _mm256_cvtps_ph(half, mode); }))
