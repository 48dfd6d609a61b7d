/* The instructions that are three nested loops over their operands: maps, reductions, indexing and Adam. */
#include "kernels.h"

#include "functions.h"

enum { CHUNK = 256, PIECE = 8192, WORTH_CUTTING = 4 * PIECE }; /* in elements */

typedef void Map(count n, float *out, const float *as, const float *bs, const float *cs);
#define AS_FUNCTION(name, formula)                                                                                     \
    static void map_##name(count n, float *out, const float *as, const float *bs, const float *cs) {                   \
        _Pragma("GCC ivdep") for (count i = 0; i < n; i++) {                                                           \
            __attribute__((unused)) float a = as[i], b = bs[i], c = cs[i];                                             \
            out[i] = formula;                                                                                          \
        }                                                                                                              \
    }
#define AS_POINTER(name, formula) map_##name,
MAPS(AS_FUNCTION)
static Map *const maps[] = {MAPS(AS_POINTER)};

INLINE int is_dense(const Operand *it) { return it->type == FLOAT32 && it->step[2] == 4; }
INLINE char *row_of(const Operand *it, count i, count j) { return it->data + i * it->step[0] + j * it->step[1]; }

static void load(const Operand *it, const char *from, count n, float *restrict buffer) {
    const count step = it->step[2];
    if (it->type == INT64)
        for (count i = 0; i < n; i++) buffer[i] = (float)*(const int64_t *)(from + i * step);
    else if (it->type == FLOAT32 && step == 0)
        for (count i = 0; i < n; i += LANES) VECTOR(buffer + i) = *(const float *)from - (vector){0};
    else if (it->type == FLOAT32)
        for (count i = 0; i < n; i++) buffer[i] = *(const float *)(from + i * step);
    else if (step == 1)
        for (count i = 0; i < n; i++) buffer[i] = (uint8_t)from[i];
    else
        for (count i = 0; i < n; i++) buffer[i] = (uint8_t)from[i * step];
}

static void store(const Operand *it, char *restrict to, count n, const float *values) {
    const count step = it->step[2];
    if (it->type == BOOL && step == 1)
        for (count i = 0; i < n; i++) to[i] = values[i] != 0;
    else if (it->type == BOOL)
        for (count i = 0; i < n; i++) to[i * step] = values[i] != 0;
    else if (it->type == INT64)
        for (count i = 0; i < n; i++) *(int64_t *)(to + i * step) = (int64_t)values[i];
    else
        for (count i = 0; i < n; i++) *(float *)(to + i * step) = values[i];
}

static float total(const float *values, count n) {
    float sum = 0, lanes[LANES] ALIGNED;
    vector sums = {0};
    count i = 0;
    for (; i + LANES <= n; i += LANES) sums += VECTOR(values + i);
    for (; i < n; i++) sum += values[i];
    if (n < LANES) return sum;
    VECTOR(lanes) = sums;
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        for (int k = 0; k < half; k++) lanes[k] += lanes[half + k];
    return sum + lanes[0];
}

/* An operand that is not dense float32 passes through a buffer, a chunk of the last loop at a time.
 * `total` and `greatest` fold that loop into one element. */
static void each_row(const Instruction *op) {
    float buffers[4][CHUNK] ALIGNED;
    const Operand *at = op->at;
    const char *buffered[4] = {0};
    int dense[4], all_dense = 1;
    for (count k = 0; k < op->operands; k++) all_dense &= dense[k] = is_dense(&at[k]);
    const count length = op->shape[2], chunk = all_dense ? length : MIN(length, CHUNK);
    for (count i = 0; i < op->shape[0]; i++)
        for (count j = 0; j < op->shape[1]; j++)
            for (count done = 0; done < length; done += chunk) {
                const count n = MIN(chunk, length - done);
                const float *in[4] = {0};
                UNROLLED for (count k = 1; k < 4; k++) {
                    if (k >= op->operands) {
                        in[k] = in[1];
                        continue;
                    }
                    const char *from = row_of(&at[k], i, j) + done * at[k].step[2];
                    if (!dense[k] && (at[k].step[2] || buffered[k] != from))
                        load(&at[k], buffered[k] = from, at[k].step[2] ? n : chunk, buffers[k]);
                    in[k] = dense[k] ? (const float *)from : buffers[k];
                }
                char *to = row_of(&at[0], i, j) + done * at[0].step[2];
                if (op->code == OP_total) {
                    *(float *)to += total(in[1], n);
                } else if (op->code == OP_greatest) {
                    for (count e = 0; e < n; e++) *(float *)to = larger(*(float *)to, in[1][e]);
                } else {
                    maps[op->code](n, dense[0] ? (float *)to : buffers[0], in[1], in[2], in[3]);
                    if (!dense[0]) store(&at[0], to, n, buffers[0]);
                }
            }
}

/* The last operand is the index. It moves the source of `gather`, and the target of `scatter_add`. */
static int by_index(const Instruction *op) {
    const count limit = (count)op->number[0], jump = (count)op->number[1];
    const Operand *at = op->at;
    for (count i = 0; i < op->shape[0]; i++)
        for (count j = 0; j < op->shape[1]; j++) {
            char *to = row_of(&at[0], i, j), *from = row_of(&at[1], i, j), *place = row_of(&at[2], i, j);
            for (count e = op->shape[2]; e; e--, to += at[0].step[2], from += at[1].step[2], place += at[2].step[2]) {
                int64_t index = *(int64_t *)place;
                if (index < 0 || index >= limit) return 1;
                if (op->code == OP_gather)
                    *(float *)to = *(float *)(from + index * jump);
                else
                    *(float *)(to + index * jump) += *(float *)from;
            }
        }
    return 0;
}

static void adam(const Instruction *op) {
    float *restrict weight = (float *)op->at[0].data, *restrict grad = (float *)op->at[1].data;
    float *restrict mean = (float *)op->at[2].data, *restrict square = (float *)op->at[3].data;
    double steps = *(float *)op->at[4].data, rate = *(float *)op->at[5].data;
    float shrink = 1 / *(float *)op->at[6].data, eps = (float)op->number[2];
    float mean_share = (float)(1 - op->number[0]), square_share = (float)(1 - op->number[1]);
    float stride = (float)(rate / (1 - pow(op->number[0], steps)));
    float unbias = (float)(1 / sqrt(1 - pow(op->number[1], steps)));
    for (count i = 0; i < op->shape[2]; i++) {
        float g = grad[i] *= shrink;
        float m = mean[i] + mean_share * (g - mean[i]), v = square[i] + square_share * (g * g - square[i]);
        /* A dead unit's moments would decay into denormal numbers, which are slow, and stay there. */
        mean[i] = fabsf(m) < 1e-30f ? 0 : m;
        square[i] = v < 1e-34f ? 0 : v;
        weight[i] -= stride * m / (sqrtf(v) * unbias + eps);
    }
}

/* The outermost loop whose turns write to different places, or -1. */
static int loop_to_cut(const Instruction *op) {
    for (int loop = 0; loop < 3; loop++)
        if (op->at[0].step[loop]) return loop;
    return -1;
}

/* The last loop is cut between vectors. */
static count turns_a_piece(const Instruction *op, int loop) {
    count turns = PARTS(PIECE, op->shape[0] * op->shape[1] * op->shape[2] / op->shape[loop]);
    return loop == 2 ? PARTS(turns, 8 * LANES) * 8 * LANES : turns;
}

/* One thread runs the same pieces as many, since a loop's remainder might round otherwise than its vectors. */
count pieces_of_elementwise(const Instruction *op) {
    if (op->shape[0] * op->shape[1] * op->shape[2] < WORTH_CUTTING) return 1;
    int loop = loop_to_cut(op);
    return loop < 0 ? 1 : PARTS(op->shape[loop], turns_a_piece(op, loop));
}

int elementwise(const Instruction *op, count piece, count pieces) {
    Instruction part;
    if (pieces > 1) {
        int loop = loop_to_cut(op);
        count turns = turns_a_piece(op, loop);
        part = *op, op = &part;
        part.shape[loop] = MIN(turns, part.shape[loop] - piece * turns);
        for (count k = 0; k < part.operands; k++) part.at[k].data += piece * turns * part.at[k].step[loop];
    }
    if (op->code == OP_gather || op->code == OP_scatter_add) return by_index(op);
    (op->code == OP_adam ? adam : each_row)(op);
    return 0;
}
