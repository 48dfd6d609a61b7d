/* Elementary functions without branches or calls, so that compilers vectorise the loops over them. */
#include <math.h>
#include <string.h>

#define LN2_HIGH 0.693359375f /* ln 2 in two parts. A small integer times the first is exact. */
#define LN2_LOW -2.12194440e-4f

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

INLINE float larger(float a, float b) { return (a > b) | (a != a) ? a : b; }
INLINE float power_of_two(int32_t n) { return from_bits(((uint32_t)n + 127) << 23); }

/* x = n ln 2 + r. Gives e^r - 1, by Taylor's series. */
INLINE float reduced(float x, int32_t *n) {
    const float rounder = 12582912; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    float shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
    *n = (int32_t)(bits_of(shifted) - 0x4b400000u);
    float r = x - whole * LN2_HIGH - whole * LN2_LOW;
    return r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
}

INLINE float exponential(float x) {
    int32_t n;
    float rest = 1 + reduced(x < -105 ? -105 : x > 89 ? 89 : x, &n);
    return rest * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); /* in halves, to reach 0 and infinity */
}

/* e^x - 1 for x from -20 to 20, exact near 0 too. */
INLINE float growth(float x) {
    int32_t n;
    float rest = reduced(x, &n), power = power_of_two(n);
    return power * rest + (power - 1);
}

INLINE float exponential_less_one(float x) { return x > 20 ? exponential(x) : growth(x < -20 ? -20 : x); }

INLINE float hyperbolic_tangent(float x) {
    float size = fabsf(x), grown = growth(2 * (size > 10 ? 10 : size));
    return copysignf(grown / (grown + 2), x);
}

/* x = 2^n m, with m near 1. ln m = 2 artanh s, by Taylor's series. */
INLINE float logarithm(float x) {
    const uint32_t root_of_half = 0x3f3504f3u;
    int is_denormal = x < 0x1p-126f;
    uint32_t bits = bits_of(is_denormal ? x * 0x1p23f : x) - root_of_half;
    float n = (float)((int32_t)bits >> 23) - (is_denormal ? 23 : 0), m = from_bits((bits & 0x7fffffu) + root_of_half);
    float s = (m - 1) / (m + 1), t = s * s;
    float near = 2 * s + s * t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9))));
    float result = n * LN2_HIGH + (n * LN2_LOW + near);
    return (x > 0) & (x < INFINITY) ? result : x == 0 ? -INFINITY : x < 0 ? NAN : x;
}

/* ln(1 + x). The quotient takes back the rounding of the sum. */
INLINE float logarithm_of_successor(float x) {
    float sum = 1 + x, result = logarithm(sum) * (x / (sum - 1));
    return (sum == 1) | (sum == INFINITY) ? x : result;
}

/* Abramowitz and Stegun's formula 26.2.17, which is right to 1e-7. */
INLINE float normal_distribution(float x) {
    float t = 1 / (1 + 0.2316419f * fabsf(x));
    float series = t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    float tail = 0.39894228f * exponential(-x * x / 2) * series;
    return x < 0 ? tail : 1 - tail;
}
