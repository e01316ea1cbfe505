/* Loading, rounding and storing floats, and what else the C files share. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <cpuid.h>
#include <immintrin.h>
#define HAS_X86_PATH 1
#endif

enum { FLOAT32, FLOAT16, BFLOAT16 };
#define SIZE_OF(kind) ((kind) == FLOAT32 ? 4 : 2)
#define INFINITY_32 0x7F800000u

extern int may_use_avx2;
extern PyMethodDef quantization_methods[], chunk_methods[];

/* One value at a time. Every cast goes by way of float32's bits, and every NaN that is rounded becomes the same one. */

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

static inline float value_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline uint32_t from_float16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, size = half & 0x7FFF;
    if (size > 0x7C00) return 0x7FC00000;
    if (size == 0x7C00) return sign | INFINITY_32;
    if (size < 0x0400) return sign | bits_of((float)size / (1 << 24));
    return sign | ((size << 13) + (112u << 23));
}

static inline uint16_t to_float16(uint32_t bits) {
    uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
    if (size > INFINITY_32) return 0x7E00;
    if (size >= 0x477FF000) return sign | 0x7C00; /* 65520, which rounds up to infinity. */
    /* Below 2^-14, adding a half has the processor round to units of 2^-24. */
    if (size < 0x38800000) return sign | (bits_of(value_of(size) + 0.5f) - bits_of(0.5f));
    return sign | (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
}

static inline uint16_t to_bfloat16(uint32_t bits) {
    if ((bits & 0x7FFFFFFF) > INFINITY_32) return 0x7FC0;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* Gives whether a finite value became infinite. */
static inline int cast_portably(const char *source, int from, char *target, int to, Py_ssize_t count) {
    int overflowed = 0;
    for (Py_ssize_t index = 0; index < count; index++) {
        uint32_t bits;
        uint16_t half;
        if (from == FLOAT32) {
            memcpy(&bits, source + 4 * index, 4);
        } else {
            memcpy(&half, source + 2 * index, 2);
            bits = from == FLOAT16 ? from_float16(half) : (uint32_t)half << 16;
        }
        if (to == FLOAT32) {
            memcpy(target + 4 * index, &bits, 4);
            continue;
        }
        half = to == FLOAT16 ? to_float16(bits) : to_bfloat16(bits);
        overflowed |= (half & 0x7FFF) == (to == FLOAT16 ? 0x7C00 : 0x7F80) && (bits & 0x7FFFFFFF) < INFINITY_32;
        memcpy(target + 2 * index, &half, 2);
    }
    return overflowed;
}

#ifdef HAS_X86_PATH
#define AVX2 __attribute__((target("avx2,f16c")))

AVX2 static inline __m256i load_eight(const char *source, int from) {
    if (from == FLOAT32) return _mm256_loadu_si256((const __m256i *)source);
    __m128i halves = _mm_loadu_si128((const __m128i *)source);
    if (from == FLOAT16) return _mm256_castps_si256(_mm256_cvtph_ps(halves));
    return _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

AVX2 static inline void store_eight(char *target, int to, __m256i bits) {
    if (to == FLOAT32) {
        _mm256_storeu_si256((__m256i *)target, bits);
    } else if (to == FLOAT16) {
        _mm_storeu_si128((__m128i *)target, _mm256_cvtps_ph(_mm256_castsi256_ps(bits), _MM_FROUND_TO_NEAREST_INT));
    } else {
        __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
        __m256i upper = _mm256_srli_epi32(_mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF))), 16);
        __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(upper), _mm256_extracti128_si256(upper, 1));
        _mm_storeu_si128((__m128i *)target, packed);
    }
}

/* store_eight is right for magnitudes up to this one, given as float32's bits. */
#define LARGEST_SAFE(to) ((to) == FLOAT16 ? 0x477FE000 : 0x7F7F0000)
#endif
