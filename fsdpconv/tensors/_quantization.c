/* Block FP8, int4 and MXFP4, to and from floats. quantization/numpy_kernels.py has the same in numpy, bit for bit.
 *
 * As in _kernels.c, each function checks that its sizes fit its buffers, and releases the interpreter's lock. Each
 * AVX2 routine does what it can, and leaves the rest to its portable twin.
 */
#include "_floats.h"

enum { EXPONENT_BYTE = 3 }; /* A further kind of scale, worth 2^(byte - 127). */
enum { E4M3, INT4 };
#define SCALE_SIZE(kind) ((kind) == EXPONENT_BYTE ? 1 : SIZE_OF(kind))
#define IS_FLOAT(kind) ((kind) >= FLOAT32 && (kind) <= BFLOAT16)
#define MAGNITUDE 0x7FFFFFFF
#define NAN_32 0x7FC00000u
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define BLOCKS_IN(length, block) (((length) - 1) / (block) + 1)
#define GROUP 32

#ifdef HAS_X86_PATH
#define ALL(value) _mm256_set1_epi32(value)
#define AS_FLOATS _mm256_castsi256_ps
#define AS_BITS _mm256_castps_si256
/* Gives each kind of float a copy of the routine, whose loops then test no kind. */
#define FOR_KIND(kind, routine, ...)                       \
    ((kind) == BFLOAT16  ? routine(BFLOAT16, __VA_ARGS__) \
     : (kind) == FLOAT32 ? routine(FLOAT32, __VA_ARGS__)  \
                         : routine(FLOAT16, __VA_ARGS__))
#define INLINED AVX2 static inline __attribute__((always_inline))
#define TRY_AVX2(is_on, call) ((is_on) ? (call) : 0)
#else
#define TRY_AVX2(is_on, call) 0
#endif

/* One value at a time. */

static inline uint32_t load_one(const char *source, int kind, Py_ssize_t index) {
    uint32_t bits;
    if (kind == EXPONENT_BYTE) {
        bits = (uint8_t)source[index];
        return bits == 255 ? NAN_32 : bits ? bits << 23 : 1u << 22;
    }
    cast_portably(source + index * SIZE_OF(kind), kind, (char *)&bits, FLOAT32, 1);
    return bits;
}

/* Gives whether a finite value became infinite. */
static inline int store_one(char *target, int kind, Py_ssize_t index, float value) {
    uint32_t bits = value != value ? NAN_32 : bits_of(value);
    return cast_portably((char *)&bits, FLOAT32, target + index * SIZE_OF(kind), kind, 1);
}

/* The code of a magnitude in a small float with `digits` binary digits after the point, whose least normal value has
 * the bits `normal`. Adding a large power of two has the processor round to the nearest, and ties to even. */
static inline uint32_t small_float(uint32_t size, int digits, uint32_t normal) {
    uint32_t power = (size & INFINITY_32) > normal ? size & INFINITY_32 : normal, large = power + ((23 - digits) << 23);
    volatile float sum = value_of(size) + value_of(large); /* Not to be fused with the product that made `size`. */
    return bits_of(sum) - large + ((power - normal) >> (23 - digits));
}

#define E4M3_NORMAL (121u << 23)
#define E4M3_LARGEST 0x43E00000u /* 448 */
#define E2M1_NORMAL (127u << 23)
static const float E2M1_VALUES[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};

static inline float from_e4m3(uint8_t code) {
    if ((code & 0x7F) == 0x7F) return value_of(NAN_32);
    return value_of(from_float16((code & 0x80) << 8 | (code & 0x7F) << 7)) * 256;
}

#ifdef HAS_X86_PATH
INLINED __m256i small_floats(__m256i sizes, int digits, uint32_t normal) {
    __m256i power = _mm256_max_epi32(_mm256_and_si256(sizes, ALL(INFINITY_32)), ALL(normal));
    __m256i large = _mm256_add_epi32(power, ALL((23 - digits) << 23));
    __m256i steps = _mm256_sub_epi32(AS_BITS(_mm256_add_ps(AS_FLOATS(sizes), AS_FLOATS(large))), large);
    return _mm256_add_epi32(steps, _mm256_srli_epi32(_mm256_sub_epi32(power, ALL(normal)), 23 - digits));
}

INLINED int is_unsafe(__m256i largest, int kind) {
    return _mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, ALL(LARGEST_SAFE(kind))));
}
#endif

/* A matrix with a scale for each block. Its first row may be the `skipped`th of its block. */
typedef struct {
    Py_ssize_t rows, columns, block_rows, block_columns, skipped;
    int kind, scale_kind, code_kind, uses_avx2;
} Blocks;

static Py_ssize_t code_bytes_in_row(Blocks b) { return b.code_kind == INT4 ? 4 * BLOCKS_IN(b.columns, 8) : b.columns; }

/* Counts the rows, by the length of the floats. It divides, so that nothing can overflow. */
static int blocks_fit(Blocks *b, Py_ssize_t floats, Py_ssize_t codes, Py_ssize_t scales) {
    if (!IS_FLOAT(b->kind) || !(IS_FLOAT(b->scale_kind) || b->scale_kind == EXPONENT_BYTE)) return 0;
    if (b->columns < 1 || b->block_rows < 1 || b->block_columns < 1 || b->skipped < 0 || b->skipped >= b->block_rows ||
        b->skipped > PY_SSIZE_T_MAX / 2 || (b->code_kind != E4M3 && b->code_kind != INT4))
        return 0;
    b->rows = floats / SIZE_OF(b->kind) / b->columns;
    if (b->rows < 1 || b->rows * b->columns * SIZE_OF(b->kind) != floats) return 0;
    Py_ssize_t bands = BLOCKS_IN(b->skipped + b->rows, b->block_rows);
    return (codes < 0 || codes == b->rows * code_bytes_in_row(*b)) &&
           scales == bands * BLOCKS_IN(b->columns, b->block_columns) * SCALE_SIZE(b->scale_kind);
}

/* From blocks to floats. These work on the columns from `first` to `stop` of one row. */

#ifdef HAS_X86_PATH
/* Gives how many values it has done: none, if one is not finite or is near the largest. */
INLINED Py_ssize_t decode_as(int kind, int code_kind, const char *codes, Py_ssize_t first, Py_ssize_t stop, float scale,
                             char *target) {
    if (code_kind == INT4 && first % 2) return 0;
    const __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
    const __m256 scales = _mm256_set1_ps(scale);
    __m256i largest = _mm256_setzero_si256();
    __m128i largest_code = _mm_setzero_si128();
    Py_ssize_t index = first;
    for (; index + 8 <= stop; index += 8) {
        __m256 values;
        if (code_kind == INT4) {
            int32_t word;
            memcpy(&word, codes + index / 2, 4);
            __m256i nibbles = _mm256_and_si256(_mm256_srlv_epi32(ALL(word), shifts), ALL(15));
            values = _mm256_cvtepi32_ps(_mm256_sub_epi32(nibbles, ALL(8)));
        } else { /* Moved into a float16, a code is worth 1/256 of its value. */
            __m128i wide = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)(codes + index))), 7);
            largest_code = _mm_max_epi16(largest_code, _mm_and_si128(wide, _mm_set1_epi16(0x3F80)));
            values = _mm256_cvtph_ps(_mm_and_si128(wide, _mm_set1_epi16((short)0xBF80)));
            values = _mm256_mul_ps(values, _mm256_set1_ps(256));
        }
        __m256i bits = AS_BITS(_mm256_mul_ps(values, scales));
        largest = _mm256_max_epi32(largest, _mm256_and_si256(bits, ALL(MAGNITUDE)));
        store_eight(target + index * SIZE_OF(kind), kind, bits);
    }
    int has_nan = _mm_movemask_epi8(_mm_cmpeq_epi16(largest_code, _mm_set1_epi16(0x3F80)));
    return has_nan || is_unsafe(largest, kind) ? 0 : index - first;
}

/* The usual case. Each e4m3 code is one of the first 16 times a power of two, so only those 16 products are rounded.
 * The others are looked up, and their exponents raised. */
INLINED Py_ssize_t look_up_bfloat16(const char *codes, Py_ssize_t count, float scale, char *target) {
    const __m256 eighths = _mm256_setr_ps(0, 1, 2, 3, 4, 5, 6, 7), scales = _mm256_set1_ps(scale / 512);
    char products[32];
    store_eight(products, BFLOAT16, AS_BITS(_mm256_mul_ps(eighths, scales)));
    store_eight(products + 16, BFLOAT16, AS_BITS(_mm256_mul_ps(_mm256_add_ps(eighths, _mm256_set1_ps(8)), scales)));
    const __m256i first = _mm256_broadcastsi128_si256(_mm_loadu_si128((__m128i *)products));
    const __m256i second = _mm256_broadcastsi128_si256(_mm_loadu_si128((__m128i *)(products + 16)));
    const __m256i byte = _mm256_set1_epi16(0xFF), zero = _mm256_setzero_si256();
    const __m256i lows = _mm256_packus_epi16(_mm256_and_si256(first, byte), _mm256_and_si256(second, byte));
    const __m256i highs = _mm256_packus_epi16(_mm256_srli_epi16(first, 8), _mm256_srli_epi16(second, 8));
    __m256i largest = zero;
    Py_ssize_t done = 0;
    for (; done + 32 <= count; done += 32) {
        __m256i own = _mm256_permute4x64_epi64(_mm256_loadu_si256((const __m256i *)(codes + done)), 0xD8);
        __m256i sizes = _mm256_and_si256(own, _mm256_set1_epi8(0x7F));
        __m256i entries = _mm256_or_si256(_mm256_and_si256(own, _mm256_set1_epi8(7)), _mm256_set1_epi8(8));
        entries = _mm256_min_epu8(sizes, entries);
        __m256i raise = _mm256_sub_epi8(sizes, entries), low = _mm256_shuffle_epi8(lows, entries);
        __m256i high = _mm256_or_si256(_mm256_shuffle_epi8(highs, entries), _mm256_xor_si256(own, sizes));
        __m256i *out = (__m256i *)(target + 2 * done);
        _mm256_storeu_si256(out, _mm256_add_epi16(_mm256_unpacklo_epi8(low, high),
                                                  _mm256_slli_epi16(_mm256_unpacklo_epi8(raise, zero), 4)));
        _mm256_storeu_si256(out + 1, _mm256_add_epi16(_mm256_unpackhi_epi8(low, high),
                                                      _mm256_slli_epi16(_mm256_unpackhi_epi8(raise, zero), 4)));
        largest = _mm256_max_epu8(largest, sizes);
    }
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest, _mm256_set1_epi8(0x7F))) ? 0 : done;
}

AVX2 static Py_ssize_t decode_with_avx2(const Blocks *b, const char *codes, Py_ssize_t first, Py_ssize_t stop,
                                        float scale, char *target) {
    if (b->code_kind == E4M3 && b->kind == BFLOAT16 && scale > 1e-30f && scale < 1e30f && (stop - first) % 32 == 0)
        return look_up_bfloat16(codes + first, stop - first, scale, target + 2 * first);
    if (b->code_kind == INT4) return FOR_KIND(b->kind, decode_as, INT4, codes, first, stop, scale, target);
    return FOR_KIND(b->kind, decode_as, E4M3, codes, first, stop, scale, target);
}
#endif

static int decode_blocks(Blocks b, const char *codes, const char *scales, char *target) {
    int overflowed = 0;
    for (Py_ssize_t row = 0; row < b.rows; row++, codes += code_bytes_in_row(b), target += b.columns * SIZE_OF(b.kind)) {
        Py_ssize_t block = (b.skipped + row) / b.block_rows * BLOCKS_IN(b.columns, b.block_columns);
        for (Py_ssize_t index = 0; index < b.columns; block++) {
            Py_ssize_t stop = index + LEAST(b.block_columns, b.columns - index);
            float scale = value_of(load_one(scales, b.scale_kind, block));
            index += TRY_AVX2(b.uses_avx2, decode_with_avx2(&b, codes, index, stop, scale, target));
            for (; index < stop; index++) {
                float value = b.code_kind == INT4 ? (float)(((uint8_t)codes[index / 2] >> index % 2 * 4 & 15) - 8)
                                                  : from_e4m3(codes[index]);
                overflowed |= store_one(target, b.kind, index, value * scale);
            }
        }
    }
    return overflowed;
}

static PyObject *from_blocks(PyObject *module, PyObject *arguments) {
    Py_buffer codes, scales, target;
    Blocks b;
    int portably = 0, overflowed = 0;
    if (!PyArg_ParseTuple(arguments, "y*iy*iw*in(nn)n|p", &codes, &b.code_kind, &scales, &b.scale_kind, &target, &b.kind,
                          &b.columns, &b.block_rows, &b.block_columns, &b.skipped, &portably))
        return NULL;
    b.uses_avx2 = may_use_avx2 && !portably;
    int fits = blocks_fit(&b, target.len, codes.len, scales.len);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        overflowed = decode_blocks(b, codes.buf, scales.buf, target.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&codes);
    PyBuffer_Release(&scales);
    PyBuffer_Release(&target);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the blocks do not fit their buffers");
    return PyBool_FromLong(overflowed);
}

/* From floats to block FP8. These work on `count` values of one row. */

#ifdef HAS_X86_PATH
/* The bits of a float's magnitude are in the order of its values, with NaN last. So 16 halves go at a time. */
AVX2 static Py_ssize_t largest_with_avx2(int kind, const char *source, Py_ssize_t count, uint32_t *largest) {
    Py_ssize_t done = 0, length = count * SIZE_OF(kind);
    __m256i found = _mm256_setzero_si256();
    for (; done + 32 <= length; done += 32) {
        __m256i bits = _mm256_loadu_si256((const __m256i *)(source + done));
        found = kind == FLOAT32 ? _mm256_max_epi32(found, _mm256_and_si256(bits, ALL(MAGNITUDE)))
                                : _mm256_max_epi16(found, _mm256_and_si256(bits, ALL(0x7FFF7FFF)));
    }
    __m128i low = _mm256_castsi256_si128(found), high = _mm256_extracti128_si256(found, 1);
    uint32_t size;
    if (kind == FLOAT32) {
        low = _mm_max_epi32(low, high);
        low = _mm_max_epi32(low, _mm_srli_si128(low, 8));
        size = _mm_cvtsi128_si32(_mm_max_epi32(low, _mm_srli_si128(low, 4)));
    } else { /* There is only an instruction for the least. */
        uint16_t half = ~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(_mm_max_epi16(low, high), _mm_set1_epi16(-1))));
        size = load_one((char *)&half, kind, 0);
    }
    if (size > *largest) *largest = size;
    return done / SIZE_OF(kind);
}

/* As small_float, but the result is 16 times the code, plus an offset. One multiply-add joins the sum's two halves,
 * which hold the exponent and the steps. */
INLINED __m256i sixteenfold_e4m3(__m256i sizes, __m256 scales) {
    __m256 scaled = _mm256_div_ps(AS_FLOATS(sizes), scales);
    __m256i power = _mm256_max_epi32(_mm256_and_si256(AS_BITS(scaled), ALL(INFINITY_32)), ALL(E4M3_NORMAL));
    __m256 sums = _mm256_add_ps(scaled, AS_FLOATS(_mm256_add_epi32(power, ALL(20 << 23))));
    return _mm256_madd_epi16(AS_BITS(sums), ALL(1 << 16 | 16));
}

/* The codes of 16 values, without their signs, in 16 bits each. `signs` gets numbers that are negative as those are. */
INLINED __m256i sixteen_e4m3(int kind, const char *source, __m256 scales, __m256i *signs) {
    __m256i low, high;
    if (kind == BFLOAT16) {
        *signs = _mm256_loadu_si256((const __m256i *)source);
        __m256i sizes = _mm256_and_si256(*signs, ALL(0x7FFF7FFF));
        low = _mm256_unpacklo_epi16(_mm256_setzero_si256(), sizes);
        high = _mm256_unpackhi_epi16(_mm256_setzero_si256(), sizes);
    } else { /* Packing goes by halves of a register. */
        __m256i first = load_eight(source, kind), second = load_eight(source + 8 * SIZE_OF(kind), kind);
        low = _mm256_permute2x128_si256(first, second, 0x20), high = _mm256_permute2x128_si256(first, second, 0x31);
        *signs = _mm256_packs_epi32(low, high);
        low = _mm256_and_si256(low, ALL(MAGNITUDE)), high = _mm256_and_si256(high, ALL(MAGNITUDE));
    }
    __m256i codes = _mm256_packus_epi32(sixteenfold_e4m3(low, scales), sixteenfold_e4m3(high, scales));
    return _mm256_sub_epi16(_mm256_srli_epi16(codes, 4), _mm256_set1_epi16((E4M3_NORMAL + (20 << 23)) >> 20));
}

INLINED Py_ssize_t encode_as(int kind, const char *source, Py_ssize_t count, float scale, char *codes) {
    const __m256 scales = _mm256_set1_ps(scale);
    Py_ssize_t done = 0;
    for (; done + 32 <= count; done += 32, source += 32 * SIZE_OF(kind)) {
        __m256i signs[2], first = sixteen_e4m3(kind, source, scales, signs);
        __m256i sizes = _mm256_packus_epi16(first, sixteen_e4m3(kind, source + 16 * SIZE_OF(kind), scales, signs + 1));
        __m256i made = _mm256_or_si256(_mm256_min_epu8(sizes, _mm256_set1_epi8(0x7E)),
                                       _mm256_and_si256(_mm256_packs_epi16(signs[0], signs[1]), _mm256_set1_epi8(-128)));
        _mm256_storeu_si256((__m256i *)(codes + done), _mm256_permute4x64_epi64(made, 0xD8));
    }
    return done;
}

AVX2 static Py_ssize_t encode_with_avx2(int kind, const char *source, Py_ssize_t count, float scale, char *codes) {
    return FOR_KIND(kind, encode_as, source, count, scale, codes);
}
#endif

/* Stores the scale for a block with this largest magnitude, and gives it as it was stored. */
static uint32_t store_scale(char *scales, int kind, Py_ssize_t index, uint32_t largest, int is_power_of_two) {
    uint32_t least = (kind == FLOAT16 ? 103u : 1u) << 23, bits = largest ? bits_of(value_of(largest) / 448) : 127u << 23;
    bits = bits < least ? least : bits;
    if (is_power_of_two || kind == EXPONENT_BYTE) bits = (bits + 0x7FFFFF) & INFINITY_32;
    if (largest >= INFINITY_32) bits = NAN_32;
    if (kind == EXPONENT_BYTE)
        scales[index] = (char)(bits >> 23);
    else
        store_one(scales, kind, index, value_of(bits));
    return load_one(scales, kind, index);
}

/* It goes over a band of blocks twice, row by row. `found` has room for each block's largest value, then its scale. */
static void encode_blocks(Blocks b, const char *source, char *codes, char *scales, int is_power_of_two, uint32_t *found) {
    const Py_ssize_t across = BLOCKS_IN(b.columns, b.block_columns), size = SIZE_OF(b.kind);
    for (Py_ssize_t top = 0, bottom; top < b.rows; top = bottom, scales += across * SCALE_SIZE(b.scale_kind)) {
        bottom = top + LEAST(b.block_rows, b.rows - top);
        memset(found, 0, across * sizeof *found);
        for (Py_ssize_t index = top * b.columns, row = top; row < bottom; row++) {
            for (Py_ssize_t block = 0; block < across; block++) {
                Py_ssize_t count = LEAST(b.block_columns, (row + 1) * b.columns - index), stop = index + count;
                index += TRY_AVX2(b.uses_avx2, largest_with_avx2(b.kind, source + index * size, count, found + block));
                for (; index < stop; index++) {
                    uint32_t magnitude = load_one(source, b.kind, index) & MAGNITUDE;
                    if (magnitude > found[block]) found[block] = magnitude;
                }
            }
        }
        for (Py_ssize_t block = 0; block < across; block++)
            found[block] = store_scale(scales, b.scale_kind, block, found[block], is_power_of_two);
        for (Py_ssize_t index = top * b.columns, row = top; codes && row < bottom; row++) {
            for (Py_ssize_t block = 0; block < across; block++) {
                Py_ssize_t count = LEAST(b.block_columns, (row + 1) * b.columns - index), stop = index + count;
                float scale = value_of(found[block]);
                if (found[block] >= INFINITY_32) {
                    memset(codes + index, 0x7F, count);
                    index = stop;
                    continue;
                }
                index += TRY_AVX2(b.uses_avx2, encode_with_avx2(b.kind, source + index * size, count, scale, codes + index));
                for (; index < stop; index++) {
                    uint32_t bits = bits_of(value_of(load_one(source, b.kind, index)) / scale);
                    uint32_t code = small_float(LEAST(bits & MAGNITUDE, E4M3_LARGEST), 3, E4M3_NORMAL);
                    codes[index] = (char)(code | (bits >> 24 & 0x80));
                }
            }
        }
    }
}

/* With no room for codes, it gives only the scales. */
static PyObject *to_fp8(PyObject *module, PyObject *arguments) {
    Py_buffer source, codes, scales;
    Blocks b = {.code_kind = E4M3};
    int is_power_of_two, portably = 0;
    if (!PyArg_ParseTuple(arguments, "y*iw*w*in(nn)p|p", &source, &b.kind, &codes, &scales, &b.scale_kind, &b.columns,
                          &b.block_rows, &b.block_columns, &is_power_of_two, &portably))
        return NULL;
    b.uses_avx2 = may_use_avx2 && !portably;
    int fits = blocks_fit(&b, source.len, codes.len ? codes.len : -1, scales.len);
    uint32_t *found = fits ? PyMem_Calloc(BLOCKS_IN(b.columns, b.block_columns), sizeof *found) : NULL;
    int has_room = found != NULL;
    if (has_room) {
        Py_BEGIN_ALLOW_THREADS
        encode_blocks(b, source.buf, codes.len ? codes.buf : NULL, scales.buf, is_power_of_two, found);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(found);
    PyBuffer_Release(&source);
    PyBuffer_Release(&codes);
    PyBuffer_Release(&scales);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the blocks do not fit their buffers");
    return has_room ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

/* MXFP4 is stored transposed: each column of the floats is a row of `stride` groups, with 16 bytes and a scale each.
 * The floats at hand are `groups` times 32 rows, from the group `first` on. */
typedef struct {
    Py_ssize_t columns, groups, first, stride;
    int kind, uses_avx2;
} Groups;

/* The codes of so many columns stay in the cache while their groups are worked through. */
#define COLUMNS_AT_A_TIME 256

static int groups_fit(Groups *g, Py_ssize_t floats, Py_ssize_t codes, Py_ssize_t scales) {
    if (!IS_FLOAT(g->kind) || g->columns < 1 || g->first < 0 || scales % g->columns) return 0;
    g->groups = floats / SIZE_OF(g->kind) / GROUP / g->columns, g->stride = scales / g->columns;
    return g->groups * g->columns * GROUP * SIZE_OF(g->kind) == floats && g->first <= g->stride - g->groups &&
           (codes < 0 || (codes % 16 == 0 && codes / 16 == scales));
}

#ifdef HAS_X86_PATH
/* In each half of the registers, four rows of four words become the columns. */
INLINED void transpose(__m256i words[4]) {
    __m256i a = _mm256_unpacklo_epi32(words[0], words[1]), b = _mm256_unpackhi_epi32(words[0], words[1]);
    __m256i c = _mm256_unpacklo_epi32(words[2], words[3]), d = _mm256_unpackhi_epi32(words[2], words[3]);
    words[0] = _mm256_unpacklo_epi64(a, c), words[1] = _mm256_unpackhi_epi64(a, c);
    words[2] = _mm256_unpacklo_epi64(b, d), words[3] = _mm256_unpackhi_epi64(b, d);
}

/* One group of eight columns. Gives whether it could: not with a scale whose products may need rounding. */
INLINED int unpack_as(int kind, const Groups *g, const char *codes, const uint8_t *scales, char *target) {
    const Py_ssize_t s = g->stride, row_bytes = g->columns * SIZE_OF(kind);
    __m256i bytes = _mm256_setr_epi32(scales[0], scales[s], scales[2 * s], scales[3 * s], scales[4 * s], scales[5 * s],
                                      scales[6 * s], scales[7 * s]);
    if (_mm256_movemask_epi8(_mm256_cmpgt_epi32(bytes, ALL(kind == FLOAT16 ? 140 : 252)))) return 0;
    /* The byte 0 is 2^-127, a subnormal. Its products, too, have so few digits that bfloat16 holds them. */
    __m256 factors = AS_FLOATS(_mm256_max_epi32(_mm256_slli_epi32(bytes, 23), ALL(1 << 22)));
    const __m256 sizes = _mm256_loadu_ps(E2M1_VALUES);
    __m256i words[4];
    for (int i = 0; i < 4; i++)
        words[i] = _mm256_loadu2_m128i((const __m128i *)(codes + (i + 4) * s * 16), (const __m128i *)(codes + i * s * 16));
    transpose(words);
    for (int i = 0; i < 4; i++) {
        __m256i word = words[i];
        for (int row = 0; row < 8; row++, word = _mm256_srli_epi32(word, 4), target += row_bytes) {
            __m256i bits = AS_BITS(_mm256_mul_ps(_mm256_permutevar8x32_ps(sizes, word), factors));
            bits = _mm256_or_si256(bits, _mm256_and_si256(_mm256_slli_epi32(word, 28), ALL(~MAGNITUDE)));
            if (kind == BFLOAT16) {
                bits = _mm256_srli_epi32(bits, 16);
                _mm_storeu_si128((__m128i *)target,
                                 _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
            } else {
                store_eight(target, kind, bits);
            }
        }
    }
    return 1;
}

AVX2 static int unpack_with_avx2(const Groups *g, const char *codes, const char *scales, char *target) {
    return FOR_KIND(g->kind, unpack_as, g, codes, (const uint8_t *)scales, target);
}

/* One group of eight columns. Gives whether it could: not if a value is not finite. */
INLINED int pack_as(int kind, const Groups *g, const char *source, char *codes, char *scales) {
    const Py_ssize_t s = g->stride, row_bytes = g->columns * SIZE_OF(kind);
    __m256i rows[GROUP], largest = _mm256_setzero_si256(), words[4];
    for (int row = 0; row < GROUP; row++) {
        rows[row] = load_eight(source + row * row_bytes, kind);
        largest = _mm256_max_epi32(largest, _mm256_and_si256(rows[row], ALL(MAGNITUDE)));
    }
    if (_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, ALL(INFINITY_32 - 1)))) return 0;
    __m256i bytes = _mm256_srli_epi32(_mm256_add_epi32(largest, ALL(0x3FFFFF)), 23);
    bytes = _mm256_sub_epi32(_mm256_max_epi32(bytes, ALL(2)), ALL(2));
    int32_t each[8];
    _mm256_storeu_si256((__m256i *)each, bytes);
    for (int column = 0; column < 8; column++) scales[column * s] = (char)each[column];
    if (!codes) return 1;
    __m256 inverses = AS_FLOATS(_mm256_slli_epi32(_mm256_sub_epi32(ALL(254), bytes), 23));
    for (int i = 0; i < 4; i++) {
        __m256i word = _mm256_setzero_si256(); /* Each code enters at the top, where the sign is already. */
        for (int row = 8 * i; row < 8 * i + 8; row++) {
            __m256i sizes = _mm256_and_si256(rows[row], ALL(MAGNITUDE));
            __m256i code = small_floats(AS_BITS(_mm256_mul_ps(AS_FLOATS(sizes), inverses)), 1, E2M1_NORMAL);
            code = _mm256_or_si256(_mm256_slli_epi32(code, 28), _mm256_xor_si256(rows[row], sizes));
            word = _mm256_or_si256(_mm256_srli_epi32(word, 4), code);
        }
        words[i] = word;
    }
    transpose(words);
    for (int i = 0; i < 4; i++)
        _mm256_storeu2_m128i((__m128i *)(codes + (i + 4) * s * 16), (__m128i *)(codes + i * s * 16), words[i]);
    return 1;
}

AVX2 static int pack_with_avx2(const Groups *g, const char *source, char *codes, char *scales) {
    return FOR_KIND(g->kind, pack_as, g, source, codes, scales);
}
#endif

/* One group of one column. Gives whether a finite value became infinite. */
static int unpack_portably(const Groups *g, const char *codes, const char *scale, char *target) {
    int overflowed = 0;
    for (int row = 0; row < GROUP; row++) {
        int code = (uint8_t)codes[row / 2] >> row % 2 * 4;
        float size = E2M1_VALUES[code & 7] * value_of(load_one(scale, EXPONENT_BYTE, 0));
        overflowed |= store_one(target, g->kind, row * g->columns, code & 8 ? -size : size);
    }
    return overflowed;
}

/* The scale is the least power of two that brings the largest magnitude to 6 or below. 6 is 1.5 times 2^2. */
static void pack_portably(const Groups *g, const char *source, char *codes, char *scale) {
    uint32_t rows[GROUP], largest = 0;
    for (int row = 0; row < GROUP; row++) {
        rows[row] = load_one(source, g->kind, row * g->columns);
        if ((rows[row] & MAGNITUDE) > largest) largest = rows[row] & MAGNITUDE;
    }
    uint32_t byte = (largest + 0x3FFFFF) >> 23;
    byte = largest >= INFINITY_32 ? 255 : byte < 2 ? 0 : byte - 2;
    *scale = (char)byte;
    if (codes) memset(codes, 0, 16);
    for (int row = 0; codes && byte < 255 && row < GROUP; row++) {
        uint32_t size = bits_of(value_of(rows[row] & MAGNITUDE) * value_of((254 - byte) << 23));
        codes[row / 2] |= (small_float(size, 1, E2M1_NORMAL) | (rows[row] >> 28 & 8)) << row % 2 * 4;
    }
}

/* Gives whether a finite value became infinite. */
static int convert_groups(Groups g, char *floats, char *codes, char *scales, int packs) {
    int overflowed = 0;
    for (Py_ssize_t left = 0; left < g.columns; left += COLUMNS_AT_A_TIME) {
        const Py_ssize_t right = LEAST(left + COLUMNS_AT_A_TIME, g.columns);
        for (Py_ssize_t group = 0; group < g.groups; group++) {
            for (Py_ssize_t column = left; column < right; column++) {
                const Py_ssize_t place = column * g.stride + g.first + group;
                char *values = floats + (group * GROUP * g.columns + column) * SIZE_OF(g.kind);
                char *own = codes ? codes + 16 * place : NULL, *scale = scales + place;
                if (TRY_AVX2(g.uses_avx2 && column + 8 <= right, packs ? pack_with_avx2(&g, values, own, scale)
                                                                       : unpack_with_avx2(&g, own, scale, values)))
                    column += 7;
                else if (packs)
                    pack_portably(&g, values, own, scale);
                else
                    overflowed |= unpack_portably(&g, own, scale, values);
            }
        }
    }
    return overflowed;
}

/* When it packs and has no room for codes, it gives only the scales. */
static PyObject *convert_mxfp4(PyObject *arguments, int packs) {
    Py_buffer floats, codes, scales;
    Groups g;
    int portably = 0, overflowed = 0;
    if (!PyArg_ParseTuple(arguments, packs ? "y*iw*w*nn|p" : "w*iy*y*nn|p", &floats, &g.kind, &codes, &scales, &g.columns,
                          &g.first, &portably))
        return NULL;
    g.uses_avx2 = may_use_avx2 && !portably;
    int fits = groups_fit(&g, floats.len, packs && !codes.len ? -1 : codes.len, scales.len);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        overflowed = convert_groups(g, floats.buf, codes.len ? codes.buf : NULL, scales.buf, packs);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&floats);
    PyBuffer_Release(&codes);
    PyBuffer_Release(&scales);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the groups do not fit their buffers");
    return PyBool_FromLong(overflowed);
}

static PyObject *to_mxfp4(PyObject *module, PyObject *arguments) { return convert_mxfp4(arguments, 1); }
static PyObject *from_mxfp4(PyObject *module, PyObject *arguments) { return convert_mxfp4(arguments, 0); }

PyMethodDef quantization_methods[] = {{"from_blocks", from_blocks, METH_VARARGS, NULL},
                                      {"to_fp8", to_fp8, METH_VARARGS, NULL},
                                      {"from_mxfp4", from_mxfp4, METH_VARARGS, NULL},
                                      {"to_mxfp4", to_mxfp4, METH_VARARGS, NULL},
                                      {NULL}};
