// AVX-512 F and BW, with VNNI under USE_VNNI. vectors.h describes the functions.
#pragma once

#include <immintrin.h>

constexpr int LANES = 16;
constexpr int REGISTERS = 32;
constexpr int FP4_OFFSET = 12;  // one side of x86's byte product is unsigned

typedef float Floats __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef int16_t Shorts __attribute__((vector_size(64)));

INLINE bool has_extensions() {
#ifdef USE_VNNI
    return __builtin_cpu_supports("avx512vnni");
#else
    return true;
#endif
}

INLINE Floats widen_bfloat16(const uint8_t *numbers) {
    return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(numbers)), 16);
}

INLINE Floats widen_float16(const uint8_t *numbers) { return _mm512_cvtph_ps(load<__m256i>(numbers)); }

INLINE Floats widen_half(Shorts numbers, int half) {
    const __m512i whole = (__m512i)numbers;
    return _mm512_cvtph_ps(half ? _mm512_extracti64x4_epi64(whole, 1) : _mm512_castsi512_si256(whole));
}

INLINE Floats widen_fp4(const uint8_t *pairs) {
    const Floats values = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const Ints word_of_lane = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    const Ints shifts = {0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
    const __m512i words = _mm512_permutexvar_epi32((__m512i)word_of_lane, _mm512_set1_epi64(load<int64_t>(pairs)));
    return _mm512_permutexvar_ps(_mm512_srlv_epi32(words, (__m512i)shifts), values);
}

INLINE void store_float16(uint8_t *to, Floats values) { store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

INLINE Ints reorder(Ints lanes) { return lanes; }

INLINE void load_pairs(const void *words, Ints &even, Ints &odd) {
    const Ints even_places = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    const __m512i a = load<__m512i>(words);
    const __m512i b = load<__m512i>((const int32_t *)words + LANES);
    even = (Ints)_mm512_permutex2var_epi32(a, (__m512i)even_places, b);
    odd = (Ints)_mm512_permutex2var_epi32(a, (__m512i)(even_places + 1), b);
}

INLINE Shorts load_bytes_times_128(const uint8_t *bytes) {
    return (Shorts)_mm512_slli_epi16(_mm512_cvtepi8_epi16(load<__m256i>(bytes)), 7);
}

INLINE Ints fp4_as_bytes(Ints codes) {
    const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)(codes & 0x0F0F0F0F));
}

INLINE Ints sum_byte_products(const Ints (&weights)[4], const Ints (&inputs)[4]) {
    __m512i sums = _mm512_setzero_si512();
#ifdef USE_VNNI
    UNROLLED for (int i = 0; i < 4; i++) {
        sums = _mm512_dpbusd_epi32(sums, (__m512i)weights[i], (__m512i)inputs[i]);
    }
    return (Ints)sums;
#else
    UNROLLED for (int i = 0; i < 4; i++) {  // at most 8 * 24 * 127, which fits 16 bits
        sums = _mm512_add_epi16(sums, _mm512_maddubs_epi16((__m512i)weights[i], (__m512i)inputs[i]));
    }
    return (Ints)_mm512_madd_epi16(sums, _mm512_set1_epi16(1));
#endif
}
