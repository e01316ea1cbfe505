/* Casts between float32, float16 and bfloat16, weighted means, strided copies, and scans for values that show
 * damage. kernels.py has the same in numpy.
 *
 * Nothing here parses anything: each function takes buffers and sizes, checks that the sizes fit the buffers, and
 * releases the interpreter's lock. Buffers need not be aligned.
 */
#include "_floats.h"

int may_use_avx2;

#ifdef HAS_X86_PATH
/* A stretch that holds NaN, infinity or a value near the largest is done again by the portable code. */
AVX2 static int cast_with_avx2(const char *source, int from, char *target, int to, Py_ssize_t count) {
    enum { STRETCH = 1024 };
    const __m256i size_mask = _mm256_set1_epi32(0x7FFFFFFF);
    const __m256i largest_safe = _mm256_set1_epi32(LARGEST_SAFE(to));
    const Py_ssize_t from_size = SIZE_OF(from), to_size = SIZE_OF(to);
    int overflowed = 0;
    for (; count >= STRETCH; count -= STRETCH, source += STRETCH * from_size, target += STRETCH * to_size) {
        __m256i largest = _mm256_setzero_si256();
        for (int index = 0; index < STRETCH; index += 8) {
            __m256i bits = load_eight(source + index * from_size, from);
            largest = _mm256_max_epi32(largest, _mm256_and_si256(bits, size_mask));
            store_eight(target + index * to_size, to, bits);
        }
        if (_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, largest_safe)))
            overflowed |= cast_portably(source, from, target, to, STRETCH);
    }
    return overflowed | cast_portably(source, from, target, to, count);
}
#endif

static PyObject *cast(PyObject *module, PyObject *arguments) {
    Py_buffer source, target;
    int from, to, portably = 0, overflowed = 0;
    if (!PyArg_ParseTuple(arguments, "y*iw*i|p", &source, &from, &target, &to, &portably)) return NULL;
    Py_ssize_t count = source.len / SIZE_OF(from);
    int fits = from >= FLOAT32 && from <= BFLOAT16 && to >= FLOAT32 && to <= BFLOAT16 &&
               source.len % SIZE_OF(from) == 0 && target.len % SIZE_OF(to) == 0 && target.len / SIZE_OF(to) == count;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
#ifdef HAS_X86_PATH
        if (may_use_avx2 && !portably)
            overflowed = cast_with_avx2(source.buf, from, target.buf, to, count);
        else
#endif
            overflowed = cast_portably(source.buf, from, target.buf, to, count);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the buffers do not hold equally many floats");
    return PyBool_FromLong(overflowed);
}

/* The terms lie one after the other, each `count` values long. Sums are kept as doubles. */
typedef struct {
    const char *terms;
    const double *weights;
    Py_ssize_t term_count, count;
    int kind;
    double divisor;
} Terms;

static void mean_portably(Terms t, char *target, Py_ssize_t index) {
    for (; index < t.count; index++) {
        double sum = -0.0;
        for (Py_ssize_t term = 0; term < t.term_count; term++) {
            float value;
            cast_portably(t.terms + (term * t.count + index) * SIZE_OF(t.kind), t.kind, (char *)&value, FLOAT32, 1);
            sum += t.weights[term] * value;
        }
        float mean = (float)(sum / t.divisor);
        memcpy(target + 4 * index, &mean, 4);
    }
}

#ifdef HAS_X86_PATH
/* Gives how many values it has done. */
AVX2 static Py_ssize_t mean_with_avx2(Terms t, char *target) {
    const __m256d divisor = _mm256_set1_pd(t.divisor);
    const Py_ssize_t size = SIZE_OF(t.kind);
    Py_ssize_t index = 0;
    for (; index + 8 <= t.count; index += 8) {
        __m256d low = _mm256_set1_pd(-0.0), high = low;
        for (Py_ssize_t term = 0; term < t.term_count; term++) {
            __m256 values = _mm256_castsi256_ps(load_eight(t.terms + (term * t.count + index) * size, t.kind));
            __m256d weight = _mm256_set1_pd(t.weights[term]);
            low = _mm256_add_pd(low, _mm256_mul_pd(weight, _mm256_cvtps_pd(_mm256_castps256_ps128(values))));
            high = _mm256_add_pd(high, _mm256_mul_pd(weight, _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1))));
        }
        _mm_storeu_ps((float *)(target + 4 * index), _mm256_cvtpd_ps(_mm256_div_pd(low, divisor)));
        _mm_storeu_ps((float *)(target + 4 * index + 16), _mm256_cvtpd_ps(_mm256_div_pd(high, divisor)));
    }
    return index;
}
#endif

static PyObject *mean(PyObject *module, PyObject *arguments) {
    Py_buffer terms, weights, target;
    Terms t;
    if (!PyArg_ParseTuple(arguments, "y*iy*dw*", &terms, &t.kind, &weights, &t.divisor, &target)) return NULL;
    t.terms = terms.buf, t.weights = weights.buf, t.term_count = weights.len / sizeof(double), t.count = target.len / 4;
    int fits = t.kind >= FLOAT32 && t.kind <= BFLOAT16 && t.term_count > 0 && (uintptr_t)t.weights % sizeof(double) == 0 &&
               terms.len / SIZE_OF(t.kind) / t.term_count == t.count;
    if (fits) {
        Py_ssize_t done = 0;
        Py_BEGIN_ALLOW_THREADS
#ifdef HAS_X86_PATH
        if (may_use_avx2) done = mean_with_avx2(t, target.buf);
#endif
        mean_portably(t, target.buf, done);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&terms);
    PyBuffer_Release(&weights);
    PyBuffer_Release(&target);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the terms do not fit the weights and the target");
    Py_RETURN_NONE;
}

/* All steps count bytes. */
typedef struct {
    Py_ssize_t rows, columns, size, source_row, source_column, target_row;
} Matrix;

/* In tiles, so that each cache line of a transposed source is used up while it is there. */
static inline void copy_elements(const char *source, char *target, Matrix m, Py_ssize_t size) {
    enum { TILE = 64 };
    for (Py_ssize_t top = 0; top < m.rows; top += TILE) {
        Py_ssize_t bottom = top + TILE < m.rows ? top + TILE : m.rows;
        for (Py_ssize_t left = 0; left < m.columns; left += TILE) {
            Py_ssize_t right = left + TILE < m.columns ? left + TILE : m.columns;
            for (Py_ssize_t row = top; row < bottom; row++) {
                const char *from = source + row * m.source_row;
                char *to = target + row * m.target_row;
                for (Py_ssize_t column = left; column < right; column++)
                    memcpy(to + column * size, from + column * m.source_column, size);
            }
        }
    }
}

static void copy_matrix(const char *source, char *target, Matrix m) {
    if (m.source_column == m.size) {
        for (Py_ssize_t row = 0; row < m.rows; row++)
            memcpy(target + row * m.target_row, source + row * m.source_row, m.columns * m.size);
    } else if (m.size == 2) { /* With a constant size, each memcpy becomes one move. */
        copy_elements(source, target, m, 2);
    } else if (m.size == 4) {
        copy_elements(source, target, m, 4);
    } else {
        copy_elements(source, target, m, m.size);
    }
}

/* Whether the last element ends within `length` bytes. It divides, so that nothing can overflow. */
static int ends_within(Py_ssize_t length, Matrix m, Py_ssize_t row_step, Py_ssize_t column_step) {
    if (m.rows < 1 || m.columns < 1 || m.size < 1 || row_step < 0 || column_step < 0 || length < m.size) return 0;
    length -= m.size;
    if (row_step && m.rows - 1 > length / row_step) return 0;
    length -= (m.rows - 1) * row_step;
    return !column_step || m.columns - 1 <= length / column_step;
}

static PyObject *copy(PyObject *module, PyObject *arguments) {
    Py_buffer source, target;
    Matrix m;
    if (!PyArg_ParseTuple(arguments, "y*(nn)w*n(nn)n", &source, &m.source_row, &m.source_column, &target,
                          &m.target_row, &m.rows, &m.columns, &m.size))
        return NULL;
    int fits = ends_within(source.len, m, m.source_row, m.source_column) &&
               ends_within(target.len, m, m.target_row, m.size);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        copy_matrix(source.buf, target.buf, m);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the matrix does not fit its buffers");
    Py_RETURN_NONE;
}

/* A float is not finite if all of its exponent's bits are set. `exponents` has those bits for each float in a word of 8
 * bytes. Adding each exponent's lowest bit then carries into the sign bit of just those floats. */
typedef struct {
    uint64_t exponents, lowest, signs;
} Masks;

static int has_non_finite_portably(const char *data, Py_ssize_t length, Masks m) {
    uint64_t sums = 0, word;
    for (; length >= 8; data += 8, length -= 8) {
        memcpy(&word, data, 8);
        sums |= (word & m.exponents) + m.lowest;
    }
    word = 0;
    memcpy(&word, data, length);
    return ((sums | ((word & m.exponents) + m.lowest)) & m.signs) != 0;
}

#ifdef HAS_X86_PATH
AVX2 static int has_non_finite_with_avx2(const char *data, Py_ssize_t length, Masks m) {
    const __m256i exponents = _mm256_set1_epi64x(m.exponents), lowest = _mm256_set1_epi64x(m.lowest);
    __m256i sums = _mm256_setzero_si256();
    for (; length >= 32; data += 32, length -= 32) {
        __m256i words = _mm256_loadu_si256((const __m256i *)data);
        sums = _mm256_or_si256(sums, _mm256_add_epi64(_mm256_and_si256(words, exponents), lowest));
    }
    return !_mm256_testz_si256(sums, _mm256_set1_epi64x(m.signs)) || has_non_finite_portably(data, length, m);
}
#endif

static PyObject *has_non_finite(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    unsigned long long exponents;
    int portably = 0, found;
    if (!PyArg_ParseTuple(arguments, "y*K|p", &data, &exponents, &portably)) return NULL;
    Masks m = {exponents, exponents & ~(exponents << 1), (exponents << 1) & ~exponents};
    /* To hand the lock over costs more than a small scan. */
    PyThreadState *state = data.len > 1 << 18 ? PyEval_SaveThread() : NULL;
#ifdef HAS_X86_PATH
    if (may_use_avx2 && !portably)
        found = has_non_finite_with_avx2(data.buf, data.len, m);
    else
#endif
        found = has_non_finite_portably(data.buf, data.len, m);
    if (state) PyEval_RestoreThread(state);
    PyBuffer_Release(&data);
    return PyBool_FromLong(found);
}

/* Of either sign. Floats are stored little-endian. */
static inline int is_zero(const unsigned char *data, Py_ssize_t index, Py_ssize_t size) {
    const unsigned char *value = data + index * size;
    unsigned char bits = value[size - 1] & 0x7F;
    for (Py_ssize_t byte = 0; byte < size - 1; byte++) bits |= value[byte];
    return !bits;
}

/* The runs of zeros that have `least` values or more, or touch an end of the buffer. Each of those holds the first
 * value, the last, or one of every `least`, so no others need be looked at. */
static PyObject *zero_runs(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    Py_ssize_t size, least;
    if (!PyArg_ParseTuple(arguments, "y*nn", &data, &size, &least)) return NULL;
    PyObject *runs = size > 0 && least > 0 ? PyList_New(0) : PyErr_Format(PyExc_ValueError, "a size is not positive");
    Py_ssize_t count = runs ? data.len / size : 0;
    for (Py_ssize_t index = 0; runs && index < count;) {
        Py_ssize_t first = index, stop = index;
        while (stop < count && is_zero(data.buf, stop, size)) stop++;
        while (stop > index && first > 0 && is_zero(data.buf, first - 1, size)) first--;
        if (stop > first && (stop - first >= least || first == 0 || stop == count)) {
            PyObject *run = Py_BuildValue("nn", first, stop);
            if (!run || PyList_Append(runs, run) < 0) Py_CLEAR(runs);
            Py_XDECREF(run);
        }
        /* The value at `stop` is no zero. */
        index = stop >= count - 1 ? count : least < count - stop ? stop + least : count - 1;
    }
    PyBuffer_Release(&data);
    return runs;
}

static PyMethodDef methods[] = {{"cast", cast, METH_VARARGS, NULL},
                                {"mean", mean, METH_VARARGS, NULL},
                                {"copy", copy, METH_VARARGS, NULL},
                                {"has_non_finite", has_non_finite, METH_VARARGS, NULL},
                                {"zero_runs", zero_runs, METH_VARARGS, NULL},
                                {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernels(void) {
#ifdef HAS_X86_PATH
    unsigned a, b, c = 0, d;
    may_use_avx2 = __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "INSTRUCTIONS", may_use_avx2 ? "AVX2" : "portable C") < 0)
        Py_CLEAR(module);
    if (module && PyModule_AddFunctions(module, quantization_methods) < 0) Py_CLEAR(module);
    if (module && PyModule_AddFunctions(module, chunk_methods) < 0) Py_CLEAR(module);
    return module;
}
