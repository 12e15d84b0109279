// The operations of a Mamba-2 layer between its projections. ops/mamba_torch.py defines them, and names the axes.
// In a step of decoding, each replaces about ten of torch's calls. All sizes of vectors are multiples of LANES.
#pragma once

#include <math.h>

#include "numbers.h"
#include "threads.h"

INLINE Floats silu(Floats x) {
    // exp(-x) = 2^n exp(r), where |r| <= ln(2) / 2. A NaN fails both comparisons.
    constexpr float LIMIT = 87;
    Floats power = select(x < -LIMIT, Floats{} + LIMIT, -x);
    power = select(x > LIMIT, Floats{} - LIMIT, power);
    const Floats shifted = power * 1.44269504f + ROUNDER;
    const Floats n = shifted - ROUNDER;
    const Floats r = power - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2), in two parts
    Floats series = Floats{} + 1;
    UNROLLED for (int term = 7; term > 0; term--) series = series * r * (1.0f / term) + 1;
    const Floats two_to_the_n = (Floats)((((Ints)shifted + 127) & 0xFF) << 23);
    return x / (1 + series * two_to_the_n);
}

constexpr int TAPS = 4;
constexpr int64_t CHANNELS_A_TASK = 1024;

struct Convolution {
    Type type;
    const uint8_t *x;       // (b, l, c)
    const uint8_t *weight;  // (c, TAPS)
    const uint8_t *bias;    // (c), or none
    uint8_t *history;       // (b, TAPS - 1, c)
    uint8_t *y;             // (b, l, c)
    int64_t length;
    int64_t channels;
    bool is_step;  // which shifts its one position into the history
};

inline void convolve_channels(const Convolution job, int64_t sample, int64_t first) {
    const int64_t count = smaller(CHANNELS_A_TASK, job.channels - first);
    const int64_t size = size_of(job.type);
    Floats taps[CHANNELS_A_TASK / LANES][TAPS];
    for (int64_t i = 0; i < count; i += LANES) {
        Floats *own = taps[i / LANES];
        for (int part = 0; part < TAPS; part++) {
            own[part] = read_vector(job.type, job.weight, (first + i) * TAPS + part * LANES);
        }
        transpose<TAPS>(own);
    }

    // Negative positions are in the history.
    auto past = [&](int64_t position) {
        return job.history + ((sample * (TAPS - 1) + TAPS - 1 + position) * job.channels + first) * size;
    };
    auto offset = [&](int64_t position) { return ((sample * job.length + position) * job.channels + first) * size; };
    auto input = [&](int64_t position) { return position < 0 ? past(position) : job.x + offset(position); };

    for (int64_t position = 0; position < job.length; position++) {
        const uint8_t *window[TAPS];
        for (int tap = 0; tap < TAPS; tap++) window[tap] = input(position - (TAPS - 1) + tap);
        for (int64_t i = 0; i < count; i += LANES) {
            Floats sum = job.bias ? read_vector(job.type, job.bias, first + i) : Floats{};
            UNROLLED for (int tap = 0; tap < TAPS; tap++) {
                sum += read_vector(job.type, window[tap], i) * taps[i / LANES][tap];
            }
            write_vector(job.type, job.y + offset(position), i, silu(sum));
        }
    }
    if (!job.is_step) return;
    for (int position = 1 - TAPS; position < 0; position++) memcpy(past(position), input(position + 1), count * size);
}

// The scan goes one position after another. A few rows of a head's state stay in the first cache over many positions,
// so the state is read from memory once.
constexpr int64_t SCAN_POSITIONS = 16;  // whose B and C stay in the first cache
constexpr int SCAN_ROWS = 4;            // of the state, which share each load of B and C
constexpr int64_t MAX_STATE_SIZE = 256;

struct Scan {
    Type type;
    const uint8_t *x;  // (b, l, h, p)
    const float *dt;   // (b, l, h)
    const float *A;    // (h)
    const uint8_t *B;  // (b, l, g, n)
    const uint8_t *C;  // (b, l, g, n)
    const float *D;    // (h)
    float *state;      // (b, h, p, n), updated in place
    uint8_t *y;        // (b, l, h, p)
    int64_t length;
    int64_t heads;
    int64_t head_size;
    int64_t groups;
    int64_t state_size;
    // With a bias (h), dt is the projection's raw output.
    const float *dt_bias;
    float min_dt;
    float max_dt;
};

// What all of a head's rows share at one position.
struct Position {
    float dt;
    float decay;
    Floats B[MAX_STATE_SIZE / LANES];
    Floats C[MAX_STATE_SIZE / LANES];
};

// `token` counts the positions of the whole batch.
inline void read_position(const Scan &scan, int64_t token, int64_t head, Position &position) {
    float dt = scan.dt[token * scan.heads + head];
    if (scan.dt_bias) {
        dt += scan.dt_bias[head];
        if (dt < 20) dt = log1pf(expf(dt));  // softplus
        if (dt < scan.min_dt) dt = scan.min_dt;
        if (dt > scan.max_dt) dt = scan.max_dt;
    }
    position.dt = dt;
    position.decay = expf(dt * scan.A[head]);
    const int64_t group = token * scan.groups + head / (scan.heads / scan.groups);
    for (int64_t i = 0; i < scan.state_size; i += LANES) {
        position.B[i / LANES] = read_vector(scan.type, scan.B, group * scan.state_size + i);
        position.C[i / LANES] = read_vector(scan.type, scan.C, group * scan.state_size + i);
    }
}

// S = decay S + dt x B^T for LANES rows of a state. Returns S C.
INLINE Floats advance_rows(float *state, int64_t size, const Position &position, Floats x) {
    const Floats written = x * position.dt;
    const float decay = position.decay;
    Floats reads[LANES];
    for (int first = 0; first < LANES; first += SCAN_ROWS) {
        Floats sums[SCAN_ROWS] = {};
        for (int64_t i = 0; i < size / LANES; i++) {
            const Floats B = position.B[i];
            const Floats C = position.C[i];
            UNROLLED for (int row = 0; row < SCAN_ROWS; row++) {
                float *place = state + (first + row) * size + i * LANES;
                const Floats updated = load<Floats>(place) * decay + B * written[first + row];
                store(place, updated);
                sums[row] += updated * C;
            }
        }
        UNROLLED for (int row = 0; row < SCAN_ROWS; row++) reads[first + row] = sums[row];
    }
    return sum_each(reads);
}

inline void scan_head(const Scan scan, int64_t sample, int64_t head) {
    Position positions[SCAN_POSITIONS];
    for (int64_t start = 0; start < scan.length; start += SCAN_POSITIONS) {
        const int64_t first_token = sample * scan.length + start;
        const int64_t count = smaller(SCAN_POSITIONS, scan.length - start);
        for (int64_t i = 0; i < count; i++) read_position(scan, first_token + i, head, positions[i]);
        for (int64_t row = 0; row < scan.head_size; row += LANES) {
            float *state = scan.state + ((sample * scan.heads + head) * scan.head_size + row) * scan.state_size;
            for (int64_t i = 0; i < count; i++) {
                const int64_t index = ((first_token + i) * scan.heads + head) * scan.head_size + row;
                const Floats x = read_vector(scan.type, scan.x, index);
                const Floats read = advance_rows(state, scan.state_size, positions[i], x);
                write_vector(scan.type, scan.y, index, read + x * scan.D[head]);
            }
        }
    }
}

constexpr int64_t MAX_NORM_GROUP = 8192;
constexpr int64_t NORM_VALUES_A_TASK = 16384;  // so that a step of decoding waits for no other thread

struct Norm {
    Type type;
    const uint8_t *x;       // (tokens, c)
    const uint8_t *gate;    // (tokens, c), or none
    const uint8_t *weight;  // (c)
    uint8_t *y;             // (tokens, c)
    int64_t channels;
    int64_t group_size;
    float eps;
};

// `group` counts those of all tokens.
inline void normalise_group(const Norm norm, int64_t group) {
    const int64_t first = group * norm.group_size;
    Floats values[MAX_NORM_GROUP / LANES];
    Floats squares = {};
    for (int64_t i = 0; i < norm.group_size; i += LANES) {
        Floats value = read_vector(norm.type, norm.x, first + i);
        if (norm.gate) value *= silu(read_vector(norm.type, norm.gate, first + i));
        values[i / LANES] = value;
        squares += value * value;
    }
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += squares[lane];
    const float factor = 1 / sqrtf(total / norm.group_size + norm.eps);
    const int64_t first_channel = first % norm.channels;
    for (int64_t i = 0; i < norm.group_size; i += LANES) {
        const Floats weight = read_vector(norm.type, norm.weight, first_channel + i);
        write_vector(norm.type, norm.y, first + i, values[i / LANES] * factor * weight);
    }
}
