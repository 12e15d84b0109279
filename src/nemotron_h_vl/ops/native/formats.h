// The forms in which a matrix is stored, and how each is multiplied.
//
// A format reads a row in blocks of COLUMNS, which take CODE_BYTES and SCALE_BYTES. `decode` turns one of a block's
// PARTS into Weights, `prepare` turns a block of the input into one Input for each part, and `add_product` multiplies
// the two. The true weights are UNIT times the decoded ones. Each lane sums some of the columns.
// A thread holds a Scope while it multiplies. `in_order` sorts a part's weights by column, for unpacking.
#pragma once

#include "numbers.h"

constexpr int GROUP = 16;  // columns that share a scale

// Weights of so many bits, multiplied in float32.
template <int BITS>
struct Exact {
    static constexpr int COLUMNS = 32;
    static constexpr int PARTS = COLUMNS / LANES;
    static constexpr int CODE_BYTES = COLUMNS * BITS / 8;
    static constexpr int PART_BYTES = CODE_BYTES / PARTS;
    static constexpr int SCALE_BYTES = 0;
    static constexpr float UNIT = 1;

    // A tile's sums stay in registers.
    static constexpr int TILE_TOKENS = 6;
    static constexpr int tile_rows(int tokens) {
        if (tokens == 1 && BITS >= 16 && LANES == 16) return 8;  // a Xeon reads memory fastest in eight streams
        return tokens <= 2 || REGISTERS > 16 ? 4 : 2;
    }

    typedef Floats Weights;
    typedef Floats Input;
    struct Scope {};

    static INLINE Floats in_order(Floats lanes) { return lanes; }

    static INLINE void prepare(Floats *x, Input *inputs) { memcpy(inputs, x, COLUMNS * sizeof(float)); }

    static INLINE Floats add_product(Weights weights, Input input, Floats sum) { return weights * input + sum; }
};

struct Float32 : Exact<32> {
    static INLINE Weights decode(const uint8_t *codes, const uint8_t *, int part) {
        return load<Floats>(codes + part * PART_BYTES);
    }
};

struct BFloat16 : Exact<16> {
    static INLINE Weights decode(const uint8_t *codes, const uint8_t *, int part) {
        return widen_bfloat16(codes + part * PART_BYTES);
    }
};

struct Float16 : Exact<16> {
    static INLINE Weights decode(const uint8_t *codes, const uint8_t *, int part) {
        return widen_float16(codes + part * PART_BYTES);
    }
};

// E4M3 is float16 with fewer bits: seeeemmm -> s0eeeemm m0000000 keeps the value, subnormals included, over 256.
// Gives one half of 2 * LANES codes, in the shuffle order. The compiler shares the work of the two halves.
INLINE Floats fp8_over_256(const uint8_t *codes, int half) {
    return widen_half(load_bytes_times_128(codes) & ~0x4000, half);  // the sign has filled the two top bits
}

struct Fp8 : Exact<8> {
    static constexpr float UNIT = 256;

    static INLINE Weights decode(const uint8_t *codes, const uint8_t *, int part) {
        return fp8_over_256(codes + part / 2 * 2 * PART_BYTES, part % 2);
    }

    static INLINE Floats in_order(Floats lanes) { return (Floats)reorder((Ints)lanes); }

    static INLINE void prepare(Floats *x, Input *inputs) {
        for (int part = 0; part < PARTS; part++) inputs[part] = in_order(x[part]);
    }
};

struct Fp8Values {
    float of[256] = {};

    constexpr Fp8Values() {
        for (int code = 0; code < 128; code++) {
            const int exponent = code / 8;
            const int mantissa = code % 8;
            of[code] = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512.0f;
            of[code + 128] = -of[code];
        }
    }
};
constexpr Fp8Values FP8_VALUES;

struct Nvfp4 : Exact<4> {
    static constexpr int SCALE_BYTES = COLUMNS / GROUP;

    static INLINE Weights decode(const uint8_t *codes, const uint8_t *scales, int part) {
        return widen_fp4(codes + part * PART_BYTES) * FP8_VALUES.of[scales[part * LANES / GROUP]];
    }
};

// NVFP4 times an input that is rounded to 8 bits, with a step for each group. Each lane holds one group, in four
// vectors of four bytes: the low and the high nibbles of its first word, and then those of its second.
struct Nvfp4ByInt8 {
    static constexpr int PARTS = 2;
    static constexpr int COLUMNS = PARTS * LANES * GROUP;
    static constexpr int CODE_BYTES = COLUMNS / 2;
    static constexpr int SCALE_BYTES = COLUMNS / GROUP;
    static constexpr float UNIT = 256 / 2;

    static constexpr int TILE_TOKENS = 8;
    static constexpr int tile_rows(int tokens) { return (tokens == 1 ? 2 : 1) * REGISTERS / 16; }

    struct Scope {};

    struct Weights {
        Ints bytes[4];
        Floats scales;
    };

    struct Input {
        Ints bytes[4];
        Floats steps;
        Floats excess;  // what FP4_OFFSET adds to a group's sum
    };

    static INLINE Weights decode(const uint8_t *codes, const uint8_t *scales, int part) {
        Ints first, second;
        load_pairs(codes + part * CODE_BYTES / PARTS, first, second);
        return {
            {fp4_as_bytes(first), fp4_as_bytes(first >> 4), fp4_as_bytes(second), fp4_as_bytes(second >> 4)},
            fp8_over_256(scales, part),
        };
    }

    static INLINE Floats add_product(const Weights &weights, const Input &input, Floats sum) {
        Floats groups = __builtin_convertvector(sum_byte_products(weights.bytes, input.bytes), Floats) * input.steps;
        if (FP4_OFFSET) groups -= input.excess;
        return groups * weights.scales + sum;
    }

    static INLINE void prepare(Floats *x, Input *inputs) {
        for (int part = 0; part < PARTS; part++) round_groups(x + part * GROUP, inputs[part]);
    }

    // Overwrites x (LANES, GROUP).
    static void round_groups(Floats *x, Input &input) {
        transpose<GROUP>(x);
        for (int column = 0; column < GROUP; column++) x[column] = (Floats)reorder((Ints)x[column]);

        // As integers, magnitudes keep their order, and a NaN is the largest. It makes the step NaN.
        Floats largest = Floats{} + 1e-30f;  // the step's inverse must stay finite
        for (int column = 0; column < GROUP; column++) {
            const Ints magnitudes = (Ints)x[column] & INT32_MAX;
            largest = select(magnitudes > (Ints)largest, (Floats)magnitudes, largest);
        }
        const Floats inverse_steps = 127.0f / largest;

        for (Ints &bytes : input.bytes) bytes = Ints{};
        Floats total = {};
        UNROLLED for (int column = 0; column < GROUP; column++) {
            const Floats shifted = x[column] * inverse_steps + ROUNDER;
            input.bytes[column / 8 * 2 + column % 2] |= ((Ints)shifted & 0xFF) << (column % 8 / 2 * 8);
            total += shifted - ROUNDER;
        }
        input.steps = largest / 127.0f;
        input.excess = total * (float)FP4_OFFSET * input.steps;
    }
};
