// Arm's NEON, with the dot product extension under USE_DOT. vectors.h describes the functions.
#pragma once

#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

constexpr int LANES = 4;
constexpr int REGISTERS = 32;
constexpr int FP4_OFFSET = 0;

typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef int16_t Shorts __attribute__((vector_size(16)));

INLINE bool has_extensions() {
#if !defined(USE_DOT) || defined(__APPLE__)
    return true;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

INLINE Floats widen_bfloat16(const uint8_t *numbers) { return (Floats)vshll_n_u16(load<uint16x4_t>(numbers), 16); }

INLINE Floats widen_float16(const uint8_t *numbers) { return (Floats)vcvt_f32_f16(load<float16x4_t>(numbers)); }

INLINE Floats widen_half(Shorts numbers, int half) {
    const float16x8_t whole = (float16x8_t)numbers;
    return (Floats)(half ? vcvt_high_f32_f16(whole) : vcvt_f32_f16(vget_low_f16(whole)));
}

INLINE Ints fp4_as_bytes(Ints codes) {
    const int8x16_t table = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return (Ints)vqtbl1q_s8(table, (uint8x16_t)(codes & 0x0F0F0F0F));
}

INLINE Floats widen_fp4(const uint8_t *pairs) {
    // Each code moves to its lane's top byte, where twice its value counts 2^24 times.
    const int32x4_t shifts = {24, 20, 16, 12};
    const Ints codes = (Ints)vshlq_s32(vdupq_n_s32(load<uint16_t>(pairs)), shifts) & 0x0F000000;
    return (Floats)vcvtq_n_f32_s32((int32x4_t)fp4_as_bytes(codes), 25);
}

INLINE void store_float16(uint8_t *to, Floats values) { store(to, vcvt_f16_f32((float32x4_t)values)); }

INLINE Ints reorder(Ints lanes) { return lanes; }

INLINE void load_pairs(const void *words, Ints &even, Ints &odd) {
    const int32x4_t a = load<int32x4_t>(words);
    const int32x4_t b = load<int32x4_t>((const int32_t *)words + LANES);
    even = (Ints)vuzp1q_s32(a, b);
    odd = (Ints)vuzp2q_s32(a, b);
}

INLINE Shorts load_bytes_times_128(const uint8_t *bytes) { return (Shorts)vshll_n_s8(load<int8x8_t>(bytes), 7); }

INLINE Ints sum_byte_products(const Ints (&weights)[4], const Ints (&inputs)[4]) {
#ifdef USE_DOT
    int32x4_t sums = vdupq_n_s32(0);
    UNROLLED for (int i = 0; i < 4; i++) {
        sums = vdotq_s32(sums, (int8x16_t)weights[i], (int8x16_t)inputs[i]);
    }
    return (Ints)sums;
#else
    int16x8_t low = vdupq_n_s16(0);
    int16x8_t high = vdupq_n_s16(0);
    UNROLLED for (int i = 0; i < 4; i++) {
        low = vmlal_s8(low, vget_low_s8((int8x16_t)weights[i]), vget_low_s8((int8x16_t)inputs[i]));
        high = vmlal_high_s8(high, (int8x16_t)weights[i], (int8x16_t)inputs[i]);
    }
    return (Ints)vpaddlq_s16(vpaddq_s16(low, high));
#endif
}
