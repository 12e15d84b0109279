// A router and its chosen experts, for one token. All that lies between the products stays in float32.
#pragma once

#include <math.h>
#include <stdlib.h>

#include "numbers.h"

// As in ops/experts_native.py.
struct StoredMatrix {
    Type format;
    const uint8_t *codes;
    const uint8_t *scales;
    double factor;
};

struct Expert {
    StoredMatrix up;
    StoredMatrix down;
    double weight;
};

// Floats that start as zeros, and are freed with their scope. `numbers` is null if there was no memory.
struct Scratch {
    float *numbers;
    explicit Scratch(int64_t count) : numbers((float *)calloc(count, sizeof(float))) {}
    ~Scratch() { free(numbers); }
};

inline void convert(Type from_type, const void *from, Type to_type, void *to, int64_t count) {
    for (int64_t first = 0; first < count; first += LANES) {
        write_before(count, to_type, (uint8_t *)to, first, read_before(count, from_type, (const uint8_t *)from, first));
    }
}

// The `count` experts with the largest score plus bias, and their scores. A NaN gives no expert twice.
inline void choose_experts(
    const float *logits, const float *bias, int64_t experts, int64_t count, float *keys, int64_t *chosen, float *scores
) {
    auto score_of = [=](int64_t expert) { return 1 / (1 + expf(-logits[expert])); };
    for (int64_t expert = 0; expert < experts; expert++) {
        keys[expert] = fmaxf(score_of(expert) + bias[expert], -__FLT_MAX__);
    }
    for (int64_t place = 0; place < count; place++) {
        int64_t best = 0;
        for (int64_t expert = 1; expert < experts; expert++) {
            if (keys[expert] > keys[best]) best = expert;
        }
        chosen[place] = best;
        scores[place] = score_of(best);
        keys[best] = -INFINITY;
    }
}

inline void square_relu(float *numbers, int64_t count) {
    for (int64_t i = 0; i < count; i++) numbers[i] = numbers[i] < 0 ? 0 : numbers[i] * numbers[i];
}
