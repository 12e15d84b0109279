// AVX2, with FMA and F16C. vectors.h describes the functions.
#pragma once

#include <immintrin.h>

constexpr int LANES = 8;
constexpr int REGISTERS = 16;
constexpr int FP4_OFFSET = 12;  // one side of x86's byte product is unsigned

typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef int16_t Shorts __attribute__((vector_size(32)));

INLINE bool has_extensions() { return true; }

INLINE Floats widen_bfloat16(const uint8_t *numbers) {
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(numbers)), 16);
}

INLINE Floats widen_float16(const uint8_t *numbers) { return _mm256_cvtph_ps(load<__m128i>(numbers)); }

INLINE Floats widen_half(Shorts numbers, int half) {
    const __m256i whole = (__m256i)numbers;
    return _mm256_cvtph_ps(half ? _mm256_extracti128_si256(whole, 1) : _mm256_castsi256_si128(whole));
}

INLINE Floats widen_fp4(const uint8_t *pairs) {
    const Floats magnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const Ints shifts = {0, 4, 8, 12, 16, 20, 24, 28};
    const __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32(load<int32_t>(pairs)), (__m256i)shifts);
    const Ints signs = (Ints)_mm256_slli_epi32(codes, 28) & INT32_MIN;
    return (Floats)((Ints)_mm256_permutevar8x32_ps(magnitudes, codes) | signs);
}

INLINE void store_float16(uint8_t *to, Floats values) { store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

// A fast shuffle stays within each half of a register, so the shuffle order is 0 1 4 5 2 3 6 7.
INLINE Ints reorder(Ints lanes) { return (Ints)_mm256_permute4x64_epi64((__m256i)lanes, _MM_SHUFFLE(3, 1, 2, 0)); }

INLINE void load_pairs(const void *words, Ints &even, Ints &odd) {
    const __m256 a = load<__m256>(words);
    const __m256 b = load<__m256>((const int32_t *)words + LANES);
    even = (Ints)_mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0));
    odd = (Ints)_mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1));
}

INLINE Shorts load_bytes_times_128(const uint8_t *bytes) {
    const Shorts order = {0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15};
    const __m256i to_high_bytes = (__m256i)(order * 256 + 0x80);  // an index with its top bit set gives a zero
    return (Shorts)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(bytes)), to_high_bytes) >> 1;
}

INLINE Ints fp4_as_bytes(Ints codes) {
    const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    return (Ints)_mm256_shuffle_epi8(_mm256_set_m128i(table, table), (__m256i)(codes & 0x0F0F0F0F));
}

INLINE Ints sum_byte_products(const Ints (&weights)[4], const Ints (&inputs)[4]) {
    __m256i sums = _mm256_setzero_si256();  // at most 8 * 24 * 127, which fits 16 bits
    UNROLLED for (int i = 0; i < 4; i++) {
        sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16((__m256i)weights[i], (__m256i)inputs[i]));
    }
    return (Ints)_mm256_madd_epi16(sums, _mm256_set1_epi16(1));
}
