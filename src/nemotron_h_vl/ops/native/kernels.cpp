// The functions that ops/native_library.py calls. setup.py compiles this file once for each instruction set.

#include "attention.h"
#include "experts.h"
#include "fp8_on_amd.h"
#include "interface.h"
#include "mamba.h"
#include "product.h"

EXPORTED check_cpu() { return has_extensions() ? 0 : ENOTSUP; }

EXPORTED product(
    ParallelFor parallel_for, Type format, const uint8_t *codes, const uint8_t *scales, int64_t rows, int64_t columns,
    double factor, Type type, const uint8_t *x, const uint8_t *bias, uint8_t *y, int64_t tokens
) {
    const Matrix matrix = {codes, scales, rows, columns, (float)factor};
    const Operands operands = {type, x, bias, y, tokens};
    constexpr decltype(&multiply<Float32>) BY_FORMAT[] = {
        multiply<Float32>, multiply<BFloat16>, multiply<Float16>,
        multiply<Fp8>, multiply<Nvfp4>, multiply<Nvfp4ByInt8>, multiply<Fp8OnAmd>,
    };
    return BY_FORMAT[format](matrix, operands, parallel_for) ? 0 : ENOMEM;
}

EXPORTED route(
    ParallelFor parallel_for, Type gate_type, const uint8_t *gate, const float *bias, int64_t experts, int64_t width,
    int64_t count, int64_t normalizes, double factor, Type type, const uint8_t *x, int64_t *chosen, float *weights
) {
    const Scratch scratch(width + 2 * experts);
    if (!scratch.numbers) return ENOMEM;
    float *input = scratch.numbers;
    float *logits = input + width;
    convert(type, x, FLOAT32, input, width);
    const int error = product(
        parallel_for, gate_type, gate, nullptr, experts, width, 1, FLOAT32, (uint8_t *)input, nullptr,
        (uint8_t *)logits, 1
    );
    if (error) return error;
    choose_experts(logits, bias, experts, count, logits + experts, chosen, weights);

    float sum = 1e-20f;
    for (int64_t place = 0; place < count; place++) sum += weights[place];
    for (int64_t place = 0; place < count; place++) weights[place] *= normalizes ? factor / sum : factor;
    return 0;
}

EXPORTED mix_experts(
    ParallelFor parallel_for, const Expert *experts, int64_t count, int64_t width, int64_t inner_width, Type type,
    const uint8_t *x, uint8_t *y
) {
    auto apply = [=](const StoredMatrix &matrix, int64_t rows, int64_t columns, const float *from, float *to) {
        return product(
            parallel_for, matrix.format, matrix.codes, matrix.scales, rows, columns, matrix.factor, FLOAT32,
            (const uint8_t *)from, nullptr, (uint8_t *)to, 1
        );
    };
    const Scratch scratch(3 * width + inner_width);
    if (!scratch.numbers) return ENOMEM;
    float *input = scratch.numbers;
    float *output = input + width;
    float *total = output + width;
    float *inner = total + width;

    convert(type, x, FLOAT32, input, width);
    for (const Expert *expert = experts; expert < experts + count; expert++) {
        if (const int error = apply(expert->up, inner_width, width, input, inner)) return error;
        square_relu(inner, inner_width);
        if (const int error = apply(expert->down, width, inner_width, inner, output)) return error;
        for (int64_t i = 0; i < width; i++) total[i] += (float)expert->weight * output[i];
    }
    convert(FLOAT32, total, type, y, width);
    return 0;
}

EXPORTED unpack_matrix(
    ParallelFor parallel_for, Type format, const uint8_t *codes, const uint8_t *scales, int64_t rows, int64_t columns,
    double factor, Type type, uint8_t *to
) {
    const Matrix matrix = {codes, scales, rows, columns, (float)factor};
    if (format == FP8) {
        unpack<Fp8>(matrix, type, to, parallel_for);
    } else {
        unpack<Nvfp4>(matrix, type, to, parallel_for);
    }
    return 0;
}

EXPORTED mamba_convolve(
    ParallelFor parallel_for, Type type, const uint8_t *x, const uint8_t *weight, const uint8_t *bias, uint8_t *history,
    uint8_t *y, int64_t batch, int64_t length, int64_t channels, int64_t is_step
) {
    const Convolution job = {type, x, weight, bias, history, y, length, channels, is_step != 0};
    const int64_t parts = divide_up(channels, CHANNELS_A_TASK);
    for_each_task(parallel_for, batch * parts, [&](int64_t index) {
        convolve_channels(job, index / parts, index % parts * CHANNELS_A_TASK);
    });
    return 0;
}

EXPORTED mamba_scan(
    ParallelFor parallel_for, Type type, const uint8_t *x, const float *dt, const float *A, const uint8_t *B,
    const uint8_t *C, const float *D, float *state, uint8_t *y, int64_t batch, int64_t length, int64_t heads,
    int64_t head_size, int64_t groups, int64_t state_size, const float *dt_bias, double min_dt, double max_dt
) {
    if (state_size > MAX_STATE_SIZE) return EINVAL;
    const Scan scan = {
        type, x, dt, A, B, C, D, state, y, length, heads, head_size, groups, state_size,
        dt_bias, (float)min_dt, (float)max_dt,
    };
    for_each_task(parallel_for, batch * heads, [&](int64_t index) { scan_head(scan, index / heads, index % heads); });
    return 0;
}

EXPORTED rms_norm(
    ParallelFor parallel_for, Type type, const uint8_t *x, const uint8_t *gate, const uint8_t *weight, uint8_t *y,
    int64_t size, int64_t channels, int64_t group_size, double eps
) {
    if (group_size > MAX_NORM_GROUP) return EINVAL;
    const Norm norm = {type, x, gate, weight, y, channels, group_size, (float)eps};
    const int64_t groups = size / group_size;
    const int64_t groups_a_task = NORM_VALUES_A_TASK / group_size;
    for_each_task(parallel_for, divide_up(groups, groups_a_task), [&](int64_t task) {
        const int64_t first = task * groups_a_task;
        for (int64_t group = first; group < smaller(first + groups_a_task, groups); group++) {
            normalise_group(norm, group);
        }
    });
    return 0;
}

EXPORTED self_attention(
    ParallelFor parallel_for, const float *qkv, float *y, int64_t batch, int64_t length, int64_t heads, int64_t size
) {
    if (size % TILE_ROWS || size > MAX_HEAD_SIZE) return EINVAL;
    return attend({qkv, y, length, heads, size}, batch, parallel_for) ? 0 : ENOMEM;
}

// The limit of arithmetic, for the benchmarks: each task makes `count` multiply-adds of floats that stay in registers.
EXPORTED multiply_in_registers(ParallelFor parallel_for, float *numbers, int64_t tasks, int64_t count) {
    constexpr int SUMS = 12;  // enough to hide the latency
    for_each_task(parallel_for, tasks, [=](int64_t task) {
        const Floats factor = Floats{} + numbers[task];
        Floats sums[SUMS];
        UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = factor + (float)i;
        for (int64_t done = 0; done < count; done += SUMS * LANES) {
            UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
        }
        UNROLLED for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
        numbers[task] = sums[0][0];
    });
    return 0;
}

// The limit of decoding, for the benchmarks: reads `words` (rows, columns) and does next to nothing with them. Each
// row is read as `streams` parts side by side, and gives the exclusive or of its words.
EXPORTED read_memory(
    ParallelFor parallel_for, const int32_t *words, int64_t rows, int64_t columns, int64_t streams, int32_t *results
) {
    constexpr int LINE = CACHE_LINE / sizeof *words;
    if (columns % (streams * LINE)) return EINVAL;
    for_each_task(parallel_for, rows, [=](int64_t row) {
        const int64_t length = columns / streams;
        Ints bits = {};
        for (int64_t column = 0; column < length; column += LINE) {
            for (int64_t stream = 0; stream < streams; stream++) {
                const int32_t *line = words + row * columns + stream * length + column;
                __builtin_prefetch(line + PREFETCH_BYTES / sizeof *words);
                UNROLLED for (int first = 0; first < LINE; first += LANES) bits ^= load<Ints>(line + first);
            }
        }
        results[row] = 0;
        for (int lane = 0; lane < LANES; lane++) results[row] ^= bits[lane];
    });
    return 0;
}
