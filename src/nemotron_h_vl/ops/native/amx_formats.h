// The packed forms as bfloat16, for amx.cpp. That holds every FP8 number, and every NVFP4 code times its scale, exactly.
//
// `decode` turns a block of a row into two steps of 32 columns. It may leave a step's columns in another order, and
// then `reorder` puts those of the input in the same.
#pragma once

#include "formats.h"

template <int BITS>
struct AmxFormat {
    static constexpr int COLUMNS = 64;
    static constexpr int CODE_BYTES = COLUMNS * BITS / 8;
    static constexpr int SCALE_BYTES = 0;

    static INLINE __m512i reorder(__m512i step) { return step; }
};

constexpr uint16_t bfloat16_bits(float exact) { return __builtin_bit_cast(uint32_t, exact) >> 16; }

// The two bytes of each positive code's value.
struct alignas(64) Fp8Bytes {
    uint8_t low[128] = {};
    uint8_t high[128] = {};

    constexpr Fp8Bytes() {
        for (int code = 0; code < 128; code++) {
            low[code] = bfloat16_bits(FP8_VALUES.of[code]) & 0xFF;
            high[code] = bfloat16_bits(FP8_VALUES.of[code]) >> 8;
        }
    }
};
constexpr Fp8Bytes FP8_BYTES;

struct Fp8OnAmx : AmxFormat<8> {
    // It ignores an index's top bit, which is the sign.
    static INLINE __m512i look_up(const uint8_t (&table)[128], __m512i indices) {
        return _mm512_permutex2var_epi8(load<__m512i>(table), indices, load<__m512i>(table + 64));
    }

    static INLINE void decode(const uint8_t *codes, const uint8_t *, __m512i &first, __m512i &second) {
        const __m512i ahead_of_unpacking = {0, 4, 1, 5, 2, 6, 3, 7};
        const __m512i bytes = _mm512_permutexvar_epi64(ahead_of_unpacking, load<__m512i>(codes));
        const __m512i low = look_up(FP8_BYTES.low, bytes);
        const __m512i high = look_up(FP8_BYTES.high, bytes) | (bytes & _mm512_set1_epi8(INT8_MIN));
        first = _mm512_unpacklo_epi8(low, high);
        second = _mm512_unpackhi_epi8(low, high);
    }
};

// Each scale times each code.
struct alignas(64) ScaledFp4Values {
    uint16_t of[256][16] = {};

    constexpr ScaledFp4Values() {
        constexpr float MAGNITUDES[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
        for (int scale = 0; scale < 256; scale++) {
            for (int code = 0; code < 8; code++) {
                of[scale][code] = bfloat16_bits(FP8_VALUES.of[scale] * MAGNITUDES[code]);
                of[scale][code + 8] = of[scale][code] ^ 0x8000;
            }
        }
    }
};
constexpr ScaledFp4Values SCALED_FP4_VALUES;

// A step's codes are eight words of four nibbles. Quarter q of the decoded step holds nibble q of each word.
struct Nvfp4OnAmx : AmxFormat<4> {
    static constexpr int SCALE_BYTES = COLUMNS / GROUP;
    static constexpr Shorts NIBBLE = {
        0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3,
    };
    static constexpr Shorts WORD = {
        0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7,
    };

    static INLINE __m512i reorder(__m512i step) { return _mm512_permutexvar_epi16((__m512i)(WORD * 4 + NIBBLE), step); }

    static INLINE __m512i decode_step(const uint8_t *codes, const uint8_t *scales) {
        const __m512i first_group = _mm512_castsi256_si512(load<__m256i>(SCALED_FP4_VALUES.of[scales[0]]));
        const __m512i both_groups = _mm512_inserti64x4(first_group, load<__m256i>(SCALED_FP4_VALUES.of[scales[1]]), 1);
        const __m512i words = _mm512_broadcast_i32x4(load<__m128i>(codes));
        const Shorts shifted = (Shorts)_mm512_srlv_epi16(words, (__m512i)(NIBBLE * 4));
        return _mm512_permutexvar_epi16((__m512i)((shifted & 15) | WORD / 4 * 16), both_groups);
    }

    static INLINE void decode(const uint8_t *codes, const uint8_t *scales, __m512i &first, __m512i &second) {
        first = decode_step(codes, scales);
        second = decode_step(codes + CODE_BYTES / 2, scales + SCALE_BYTES / 2);
    }
};
