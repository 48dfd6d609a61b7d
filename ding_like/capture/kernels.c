/* The kernels that a tape runs without returning to Python. program.py writes their instructions.
 *
 * They know no network and no loss: only strided float32 arithmetic, a matrix product and Adam. On batches of a few
 * hundred rows a torch call costs several times its arithmetic, and that cost is what they remove.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, TILE_VECTORS = 4 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE_VECTORS = 2 };
#else
enum { LANES = 4, TILE_VECTORS = 2 };
#endif
enum { TILE_ROWS = 6, TILE_COLUMNS = LANES * TILE_VECTORS, DEPTH = 128, CHUNK = 256 };

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED _Pragma("GCC unroll 8")
#define VECTOR(address) (*(vector *)(address))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int64_t count;

/* Element by element, of up to three inputs. Truth is 1 or 0, and a NaN spreads as it does in torch. */
#define MAPS(X)                                                                                                        \
    X(copy, a) X(add, a + b) X(sub, a - b) X(mul, a * b) X(div, a / b) X(add_product, a + b * c)                       \
    X(abs, fabsf(a)) X(sqrt, sqrtf(a)) X(log, logf(a)) X(exp, exponential(a)) X(tanh, hyperbolic_tangent(a))           \
    X(sigmoid, 1 / (1 + exponential(-a))) X(relu, a < 0 ? 0 : a) X(max, larger(a, b)) X(min, -larger(-a, -b))          \
    X(eq, a == b) X(ne, a != b) X(lt, a < b) X(le, a <= b) X(where, a != 0 ? b : c)                                    \
    X(tanh_backward, a * (1 - b * b)) X(sigmoid_backward, a * b * (1 - b)) X(threshold_backward, b <= c ? 0 : a)
#define OTHERS(X) X(total, ) X(greatest, ) X(gather, ) X(scatter_add, ) X(product, ) X(adam, )

#define AS_CODE(name, formula) OP_##name,
#define AS_NAME(name, formula) #name " "
enum { MAPS(AS_CODE) OTHERS(AS_CODE) };
enum { FLOAT32, BOOL, INT64 };

typedef struct {
    char *data;
    count type, step[3]; /* in bytes */
} Operand;

typedef struct {
    count code, operands, shape[3];
    double number[3];
    Operand at[7]; /* the output first */
} Instruction;

INLINE float larger(float a, float b) { return (a > b) | (a != a) ? a : b; }

/* x = n ln 2 + r. Gives e^r - 1, by Taylor's series. */
INLINE float reduced(float x, int32_t *n) {
    const float rounder = 12582912; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    float shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
    uint32_t bits;
    memcpy(&bits, &shifted, 4);
    *n = (int32_t)(bits - 0x4b400000u);
    float r = x - whole * 0.693359375f + whole * 2.12194440e-4f; /* ln 2 in two parts, the first exact */
    return r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
}

INLINE float power_of_two(int32_t n) {
    uint32_t bits = ((uint32_t)n + 127) << 23;
    float power;
    memcpy(&power, &bits, 4);
    return power;
}

INLINE float exponential(float x) {
    int32_t n;
    float rest = 1 + reduced(x < -105 ? -105 : x > 89 ? 89 : x, &n);
    return rest * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); /* in halves, to reach 0 and infinity */
}

INLINE float hyperbolic_tangent(float x) {
    int32_t n;
    float size = fabsf(x), rest = reduced(2 * (size > 10 ? 10 : size), &n), power = power_of_two(n);
    float grown = power * rest + (power - 1); /* e^2x - 1, exact near 0 too */
    return copysignf(grown / (grown + 2), x);
}

INLINE int is_dense(const Operand *it) { return it->type == FLOAT32 && it->step[2] == 4; }

static const float *load(const Operand *it, const char *from, count n, float *buffer) {
    count step = it->step[2];
    if (is_dense(it)) return (const float *)from;
    if (it->type == BOOL)
        for (count i = 0; i < n; i++) buffer[i] = from[i * step] != 0;
    else if (it->type == INT64)
        for (count i = 0; i < n; i++) buffer[i] = (float)*(const int64_t *)(from + i * step);
    else if (step == 0)
        for (count i = 0; i < n; i++) buffer[i] = *(const float *)from;
    else
        for (count i = 0; i < n; i++) buffer[i] = *(const float *)(from + i * step);
    return buffer;
}

static void store(const Operand *it, char *to, count n, const float *values) {
    count step = it->step[2];
    if (it->type == BOOL)
        for (count i = 0; i < n; i++) to[i * step] = values[i] != 0;
    else if (it->type == INT64)
        for (count i = 0; i < n; i++) *(int64_t *)(to + i * step) = (int64_t)values[i];
    else
        for (count i = 0; i < n; i++) *(float *)(to + i * step) = values[i];
}

INLINE void map(count code, count n, float *out, const float *as, const float *bs, const float *cs) {
#define AS_CASE(name, formula)                                                                                         \
    case OP_##name:                                                                                                    \
        for (count i = 0; i < n; i++) {                                                                                \
            __attribute__((unused)) float a = as[i], b = bs[i], c = cs[i];                                             \
            out[i] = formula;                                                                                          \
        }                                                                                                              \
        break;
    switch (code) { MAPS(AS_CASE) }
}

static float total(const float *values, count n) {
    vector lanes = {0};
    float sum = 0;
    count i = 0;
    for (; i + LANES <= n; i += LANES) lanes += VECTOR(values + i);
    for (; i < n; i++) sum += values[i];
    for (i = 0; i < LANES; i++) sum += lanes[i];
    return sum;
}

/* Along the last of the three loops, a chunk at a time. `total` and `greatest` fold it into one element. */
static void along(const Instruction *op, char *const *row) {
    float buffers[4][CHUNK] ALIGNED;
    const Operand *at = op->at;
    int all_dense = 1;
    for (count k = 0; k < op->operands; k++) all_dense &= is_dense(&at[k]);
    count chunk = all_dense ? op->shape[2] : CHUNK;
    for (count done = 0; done < op->shape[2]; done += chunk) {
        count n = MIN(chunk, op->shape[2] - done);
        const float *in[4];
        for (count k = 1; k < 4; k++) {
            if (k >= op->operands)
                in[k] = in[1];
            else if (!done || at[k].step[2]) /* else the buffer is filled already */
                in[k] = load(&at[k], row[k] + done * at[k].step[2], n, buffers[k]);
        }
        char *to = row[0] + done * at[0].step[2];
        if (op->code == OP_total) {
            *(float *)to += total(in[1], n);
        } else if (op->code == OP_greatest) {
            for (count i = 0; i < n; i++) *(float *)to = larger(*(float *)to, in[1][i]);
        } else {
            map(op->code, n, is_dense(&at[0]) ? (float *)to : buffers[0], in[1], in[2], in[3]);
            if (!is_dense(&at[0])) store(&at[0], to, n, buffers[0]);
        }
    }
}

/* The last operand is the index. It moves the source of `gather`, and the target of `scatter_add`. */
static int by_index(const Instruction *op, char *const *row) {
    count limit = (count)op->number[0], jump = (count)op->number[1];
    for (count i = 0; i < op->shape[2]; i++) {
        char *to = row[0] + i * op->at[0].step[2], *from = row[1] + i * op->at[1].step[2];
        int64_t index = *(int64_t *)(row[2] + i * op->at[2].step[2]);
        if (index < 0 || index >= limit) return 1;
        if (op->code == OP_gather)
            *(float *)to = *(float *)(from + index * jump);
        else
            *(float *)(to + index * jump) += *(float *)from;
    }
    return 0;
}

static int each_row(const Instruction *op) {
    char *row[4];
    for (count i = 0; i < op->shape[0]; i++)
        for (count j = 0; j < op->shape[1]; j++) {
            for (count k = 0; k < op->operands; k++)
                row[k] = op->at[k].data + i * op->at[k].step[0] + j * op->at[k].step[1];
            if (op->code != OP_gather && op->code != OP_scatter_add)
                along(op, row);
            else if (by_index(op, row))
                return 1;
        }
    return 0;
}

/* Shuffling a square's two halves together log2(LANES) times transposes it, and compilers vectorise that. */
INLINE void transpose(const char *from, count step, float *to) {
    enum { HALF = LANES * LANES / 2 };
    float square[2][2 * HALF] ALIGNED;
    int side = 0;
    for (int i = 0; i < LANES; i++) VECTOR(square[0] + i * LANES) = VECTOR(from + i * step);
    UNROLLED for (int span = 1; span < LANES; span *= 2, side ^= 1)
        for (int i = 0; i < HALF; i++)
            square[!side][2 * i] = square[side][i], square[!side][2 * i + 1] = square[side][HALF + i];
    for (int i = 0; i < LANES; i++) VECTOR(to + i * TILE_COLUMNS) = VECTOR(square[side] + i * LANES);
}

/* A block of the right factor, as rows of TILE_COLUMNS that are padded with zeros. */
static void pack(const char *from, const count *step, count depth, count width, count padded, float *panel) {
    const count down = step[0], across = step[1];
    for (count j = 0; j < padded; j += LANES) {
        count k = 0, lanes = MIN(LANES, width - j);
        const char *top = from + j * across;
        if (lanes == LANES && across == 4)
            for (; k < depth; k++) VECTOR(panel + k * TILE_COLUMNS + j) = VECTOR(top + k * down);
        if (lanes == LANES && down == 4)
            for (; k + LANES <= depth; k += LANES) transpose(top + k * 4, across, panel + k * TILE_COLUMNS + j);
        for (count rest = k; rest < depth; rest++) VECTOR(panel + rest * TILE_COLUMNS + j) = (vector){0};
        for (count lane = 0; lane < lanes; lane++)
            for (count rest = k; rest < depth; rest++)
                panel[rest * TILE_COLUMNS + j + lane] = *(const float *)(top + rest * down + lane * across);
    }
}

/* TILE_ROWS rows of the left factor times a panel. The sums stay in registers. */
#define TILE(name, vectors)                                                                                            \
    static void name(const char *const *left, count step, const vector *panel, count depth, vector *out) {             \
        vector sums[TILE_ROWS][vectors] = {0};                                                                         \
        for (count at = 0; depth; depth--, at += step, panel += TILE_VECTORS)                                          \
            UNROLLED for (int i = 0; i < TILE_ROWS; i++)                                                               \
                UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += *(const float *)(left[i] + at) * panel[j];    \
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)                                                                   \
            UNROLLED for (int j = 0; j < vectors; j++) out[i * TILE_VECTORS + j] = sums[i][j];                         \
    }
TILE(narrow_tile, 1)
TILE(half_tile, TILE_VECTORS / 2)
TILE(whole_tile, TILE_VECTORS)

/* out [M, N] = start + left [M, K] @ right [K, N]. The rows of `out` and `start` are dense. */
static void product(const Instruction *op) {
    float panel[DEPTH * TILE_COLUMNS] ALIGNED, sums[TILE_ROWS][TILE_COLUMNS] ALIGNED;
    const Operand out = op->at[0], left = op->at[2], right = op->at[3];
    const count rows = op->shape[0];
    for (count column = 0; column < op->shape[1]; column += TILE_COLUMNS)
        for (count k = 0; k < op->shape[2]; k += DEPTH) {
            const Operand start = k ? out : op->at[1];
            count width = MIN(TILE_COLUMNS, op->shape[1] - column), depth = MIN(DEPTH, op->shape[2] - k);
            count padded = width <= LANES ? LANES : width <= TILE_COLUMNS / 2 ? TILE_COLUMNS / 2 : TILE_COLUMNS;
            __typeof__(whole_tile) *tile = padded == LANES ? narrow_tile : padded < TILE_COLUMNS ? half_tile : whole_tile;
            pack(right.data + k * right.step[0] + column * right.step[1], right.step, depth, width, padded, panel);
            for (count top = 0; top < rows; top += TILE_ROWS) {
                const char *from[TILE_ROWS];
                for (int i = 0; i < TILE_ROWS; i++) /* past the end, the last row stands in */
                    from[i] = left.data + MIN(top + i, rows - 1) * left.step[0] + k * left.step[1];
                tile(from, left.step[1], (vector *)panel, depth, (vector *)sums);
                for (count i = 0; i < MIN(TILE_ROWS, rows - top); i++) {
                    float *to = (float *)(out.data + (top + i) * out.step[0]) + column;
                    const float *first = (const float *)(start.data + (top + i) * start.step[0]) + column;
                    count j = 0;
                    for (; j + LANES <= width; j += LANES) VECTOR(to + j) = VECTOR(first + j) + VECTOR(sums[i] + j);
                    for (; j < width; j++) to[j] = first[j] + sums[i][j];
                }
            }
        }
}

static void adam(const Instruction *op) {
    float *restrict weight = (float *)op->at[0].data, *restrict grad = (float *)op->at[1].data;
    float *restrict mean = (float *)op->at[2].data, *restrict square = (float *)op->at[3].data;
    double steps = *(float *)op->at[4].data, rate = *(float *)op->at[5].data;
    float shrink = 1 / *(float *)op->at[6].data, eps = (float)op->number[2];
    float mean_share = (float)(1 - op->number[0]), square_share = (float)(1 - op->number[1]);
    float stride = (float)(rate / (1 - pow(op->number[0], steps)));
    float unbias = (float)(1 / sqrt(1 - pow(op->number[1], steps)));
    for (count i = 0; i < op->shape[0]; i++) {
        float g = grad[i] *= shrink;
        float m = mean[i] + mean_share * (g - mean[i]), v = square[i] + square_share * (g * g - square[i]);
        /* A dead unit's moments would decay into denormal numbers, which are slow, and stay there. */
        mean[i] = fabsf(m) < 1e-30f ? 0 : m;
        square[i] = v < 1e-34f ? 0 : v;
        weight[i] -= stride * m / (sqrtf(v) * unbias + eps);
    }
}

/* Returns 1 if an index was out of range. */
int run(const Instruction *program, count length) {
    for (const Instruction *op = program; op < program + length; op++) {
        if (op->code == OP_product) product(op);
        else if (op->code == OP_adam) adam(op);
        else if (each_row(op)) return 1;
    }
    return 0;
}

const char *names(void) { return MAPS(AS_NAME) OTHERS(AS_NAME); }

/* setup.py passes this file's checksum, by which an outdated build is known. */
uint32_t source_checksum(void) { return SOURCE_CHECKSUM; }
