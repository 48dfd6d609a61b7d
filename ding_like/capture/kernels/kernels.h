/* The kernels that a tape runs without returning to Python. program.py writes their instructions.
 *
 * They know no network and no loss: only strided float32 arithmetic, a matrix product and Adam. On batches of a few
 * hundred rows a torch call costs several times its arithmetic, and that cost is what they remove.
 *
 * A large instruction is cut into pieces, which threads share. No sum is ever cut, so the bits are the same at any count.
 */
#include <stdint.h>

#if defined(__AVX512F__)
enum { LANES = 16, TILE_VECTORS = 4 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE_VECTORS = 2 };
#else
enum { LANES = 4, TILE_VECTORS = 2 };
#endif

#define INLINE static inline __attribute__((always_inline))
#define EXPORTED __attribute__((visibility("default")))
#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED _Pragma("GCC unroll 8")
#define VECTOR(address) (*(vector *)(address))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(whole, size) (((whole) + (size) - 1) / (size))
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int64_t count;

/* Element by element, of up to three inputs. Truth is 1 or 0, and a NaN spreads as it does in torch. */
#define MAPS(X)                                                                                                        \
    X(copy, a) X(add, a + b) X(sub, a - b) X(mul, a * b) X(div, a / b) X(add_product, a + b * c)                       \
    X(abs, fabsf(a)) X(floor, floorf(a)) X(sqrt, sqrtf(a)) X(pow, powf(a, b))                                          \
    X(log, logarithm(a)) X(log1p, logarithm_of_successor(a)) X(exp, exponential(a)) X(expm1, exponential_less_one(a))  \
    X(tanh, hyperbolic_tangent(a)) X(sigmoid, 1 / (1 + exponential(-a))) X(normal_cdf, normal_distribution(a))         \
    X(relu, a < 0 ? 0 : a) X(max, larger(a, b)) X(min, -larger(-a, -b))                                                \
    X(eq, a == b) X(ne, a != b) X(lt, a < b) X(le, a <= b) X(where, a != 0 ? b : c)                                    \
    X(tanh_backward, a * (1 - b * b)) X(sigmoid_backward, a * b * (1 - b)) X(threshold_backward, b <= c ? 0 : a)
#define OTHERS(X) X(total, ) X(greatest, ) X(gather, ) X(scatter_add, ) X(adam, ) X(product, )

#define AS_CODE(name, formula) OP_##name,
enum { MAPS(AS_CODE) OTHERS(AS_CODE) };
enum { FLOAT32, BOOL, INT64, UINT8 };

typedef struct {
    char *data;
    count type, step[3]; /* in bytes */
} Operand;

typedef struct {
    count code, operands, shape[3];
    double number[3];
    Operand at[7]; /* the output first */
} Instruction;

/* Runs one of an instruction's `pieces`. It returns 1 if an index was out of range. */
typedef int Piece(const Instruction *op, count piece, count pieces);

Piece elementwise, product;
count pieces_of_elementwise(const Instruction *op);
count pieces_of_product(const Instruction *op, count threads);
int run_pieces(Piece *run, const Instruction *op, count pieces, count threads);
