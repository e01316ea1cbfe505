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

/* Where the chunks lie. `descriptors` are by file, and negative for one that is not open. */
typedef struct {
    Py_buffer files, offsets, lengths, descriptors;
} Columns;

/* Chunks of one `length`, each with `size` bytes of data after the same header. `rows` picks them from the columns. */
typedef struct {
    Py_buffer rows, header;
    Py_ssize_t length, size;
    uint32_t shift;
} Group;

static int64_t cell(const Py_buffer *column, int64_t row) {
    int64_t value = -1;
    if (row >= 0 && row < column->len / 8) memcpy(&value, (const char *)column->buf + 8 * row, 8);
    return value;
}

/* Gives the CRC that all the data must have, end to end, going by those stored after each chunk's; or -1. */
static int64_t read_groups(const Group *groups, Py_ssize_t count, const Columns *c, char *out, Py_ssize_t room) {
    unsigned char header[LONGEST_WRAPPING], trailer[LONGEST_WRAPPING];
    uint32_t crc = 0;
    for (const Group *g = groups; g < groups + count; g++) {
        if (g->size < 0 || g->length < g->size || g->header.len > LONGEST_WRAPPING) return -1;
        const Py_ssize_t rest = g->length - g->size - g->header.len;
        if (rest > LONGEST_WRAPPING || rest < 8 + END_OF_ZIP) return -1;
        for (Py_ssize_t index = 0; index < g->rows.len / 8; index++, out += g->size, room -= g->size) {
            const int64_t row = cell(&g->rows, index), descriptor = cell(&c->descriptors, cell(&c->files, row));
            struct iovec parts[] = {{header, g->header.len}, {out, g->size}, {trailer, rest}};
            if (g->size > room || descriptor < 0 || cell(&c->lengths, row) != g->length ||
                preadv((int)descriptor, parts, 3, cell(&c->offsets, row)) != g->length ||
                memcmp(header, g->header.buf, g->header.len) || memcmp(trailer, "PK\7\10", 4) ||
                memcmp(trailer + rest - END_OF_ZIP, "PK\5\6", 4))
                return -1;
            crc = times(crc, g->shift) ^ (trailer[4] | trailer[5] << 8 | trailer[6] << 16 | (uint32_t)trailer[7] << 24);
        }
    }
    return room ? -1 : (int64_t)crc;
}

static PyObject *read_chunks(PyObject *module, PyObject *arguments) {
    PyObject *list, *result = NULL;
    Columns c;
    Py_buffer out;
    if (!PyArg_ParseTuple(arguments, "O!(y*y*y*y*)w*", &PyList_Type, &list, &c.files, &c.offsets, &c.lengths,
                          &c.descriptors, &out))
        return NULL;
    Py_ssize_t count = PyList_Size(list), taken = 0;
    Group *groups = PyMem_Malloc(count * sizeof *groups);
    for (Group *g = groups; groups && taken < count; g++, taken++) {
        PyObject *item = PyList_GetItem(list, taken);
        if (!item || !PyArg_ParseTuple(item, "y*y*nnI", &g->rows, &g->header, &g->length, &g->size, &g->shift)) break;
    }
    if (!groups) {
        PyErr_NoMemory();
    } else if (taken == count) {
        int64_t crc;
        Py_BEGIN_ALLOW_THREADS
        crc = read_groups(groups, count, &c, out.buf, out.len);
        Py_END_ALLOW_THREADS
        result = PyLong_FromLongLong(crc);
    }
    while (taken--) PyBuffer_Release(&groups[taken].rows), PyBuffer_Release(&groups[taken].header);
    PyMem_Free(groups);
    Py_buffer *all[] = {&c.files, &c.offsets, &c.lengths, &c.descriptors, &out};
    for (size_t index = 0; index < sizeof all / sizeof *all; index++) PyBuffer_Release(all[index]);
    return result;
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
