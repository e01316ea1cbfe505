/* Many small reads in one call, without the interpreter's lock.
 *
 * Nothing here parses anything. Python has parsed one chunk of a DCP checkpoint, and others are taken only if the bytes
 * around their data are the same. On anything else these give up, and Python reads again, and explains.
 */
#include "_floats.h"

#ifndef _WIN32
#include <sys/uio.h>
#include <unistd.h>

enum { LONGEST_WRAPPING = 16 << 10, END_OF_ZIP = 22 };

/* The product of two polynomials modulo CRC-32's, with the lowest power in the highest bit. */
static uint32_t times(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (int bit = 31; bit >= 0; bit--) {
        product ^= b & -(a >> bit & 1);
        b = b >> 1 ^ (0xEDB88320u & -(b & 1));
    }
    return product;
}

/* `rows` picks the chunks from the columns. `descriptors` are by file, and negative for one that is not open. */
typedef struct {
    Py_buffer rows, files, offsets, lengths, descriptors, header, out;
    Py_ssize_t length;
    uint32_t shift;
} Batch;

static int64_t cell(const Py_buffer *column, int64_t row) {
    int64_t value = -1;
    if (row >= 0 && row < column->len / 8) memcpy(&value, (const char *)column->buf + 8 * row, 8);
    return value;
}

/* Gives the CRC that all the data must have, end to end, going by those stored after each chunk's; or -1. */
static int64_t read_batch(const Batch *b) {
    unsigned char header[LONGEST_WRAPPING], trailer[LONGEST_WRAPPING];
    const Py_ssize_t count = b->rows.len / 8, size = count ? b->out.len / count : 0;
    const Py_ssize_t rest = b->length - b->header.len - size;
    if (size * count != b->out.len || b->header.len > LONGEST_WRAPPING || rest > LONGEST_WRAPPING || rest < 8 + END_OF_ZIP)
        return -1;
    uint32_t crc = 0;
    for (Py_ssize_t index = 0; index < count; index++) {
        const int64_t row = cell(&b->rows, index), descriptor = cell(&b->descriptors, cell(&b->files, row));
        struct iovec parts[] = {{header, b->header.len}, {(char *)b->out.buf + index * size, size}, {trailer, rest}};
        if (descriptor < 0 || cell(&b->lengths, row) != b->length ||
            preadv((int)descriptor, parts, 3, cell(&b->offsets, row)) != b->length ||
            memcmp(header, b->header.buf, b->header.len) || memcmp(trailer, "PK\7\10", 4) ||
            memcmp(trailer + rest - END_OF_ZIP, "PK\5\6", 4))
            return -1;
        crc = times(crc, b->shift) ^ (trailer[4] | trailer[5] << 8 | trailer[6] << 16 | (uint32_t)trailer[7] << 24);
    }
    return crc;
}

static PyObject *read_chunks(PyObject *module, PyObject *arguments) {
    Batch b;
    int64_t crc;
    if (!PyArg_ParseTuple(arguments, "y*(y*y*y*y*)y*nIw*", &b.rows, &b.files, &b.offsets, &b.lengths, &b.descriptors,
                          &b.header, &b.length, &b.shift, &b.out))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    crc = b.length < 0 ? -1 : read_batch(&b);
    Py_END_ALLOW_THREADS
    Py_buffer *all[] = {&b.rows, &b.files, &b.offsets, &b.lengths, &b.descriptors, &b.header, &b.out};
    for (size_t index = 0; index < sizeof all / sizeof *all; index++) PyBuffer_Release(all[index]);
    return PyLong_FromLongLong(crc);
}

/* Fills a buffer with runs of `length` bytes that lie `stride` apart in a file, as a transposed matrix's columns do. */
static PyObject *read_runs(PyObject *module, PyObject *arguments) {
    Py_buffer out;
    Py_ssize_t length, done = 0;
    unsigned long long offset, stride;
    int descriptor;
    if (!PyArg_ParseTuple(arguments, "iKKnw*", &descriptor, &offset, &stride, &length, &out)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (; length > 0 && length <= out.len - done; done += length, offset += stride)
        if (pread(descriptor, (char *)out.buf + done, length, (off_t)offset) != length) break;
    Py_END_ALLOW_THREADS
    const int is_whole = done == out.len;
    PyBuffer_Release(&out);
    return PyBool_FromLong(is_whole);
}

PyMethodDef chunk_methods[] = {
    {"read_chunks", read_chunks, METH_VARARGS, NULL}, {"read_runs", read_runs, METH_VARARGS, NULL}, {NULL}};
#else
PyMethodDef chunk_methods[] = {{NULL}};
#endif
