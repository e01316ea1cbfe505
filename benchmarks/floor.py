"""The least that a conversion can cost: read, check and write the same bytes on all cores, with no parsing.

    python floor.py SRC OUT [--cast] [--flush]

It takes every file of SRC for bf16 values, or with --cast for fp32 values that it rounds to bf16.
It uses fsdpconv's kernels.
"""

import ctypes
import os
import struct
import sys
import threading
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from fsdpconv.tensors import _kernels

PIECE, BLOCK, TASK, FP32, BF16 = 1 << 20, 2 << 20, 32 << 20, 0, 2
source, out, casts, flushes = *sys.argv[1:3], "--cast" in sys.argv, "--flush" in sys.argv
start_write_back = ctypes.CDLL(None).sync_file_range
start_write_back.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]

tasks, total = [], 0
for path in sorted(path for path in Path(source).rglob("*") if path.is_file()):
    descriptor, size = os.open(path, os.O_RDONLY), path.stat().st_size // 4 * 4
    tasks += [(descriptor, first, min(first + TASK, size), total) for first in range(0, size, TASK)]
    total += -(-size // (2 * BLOCK)) * 2 * BLOCK
target = os.open(out, os.O_WRONLY | os.O_CREAT)
os.posix_fallocate(target, 0, total >> casts)
pending = iter(tasks)


def work():
    raw, written = memoryview(bytearray(PIECE)), memoryview(bytearray(BLOCK))
    # Unparsed floats are out of step and look like NaN, which the cast is slow on. So ones are cast in their place.
    ones = memoryview(struct.pack("f", 1) * (PIECE // 4))
    for descriptor, first, stop, origin in pending:
        for offset in range(first, stop, BLOCK << casts):
            block = written[: (stop - offset) >> casts]
            for done in range(0, len(block), PIECE // 2) if casts else ():
                os.preadv(descriptor, [piece := raw[: 2 * (len(block) - done)]], offset + 2 * done)
                crc32(piece)
                _kernels.cast(ones[: len(piece)], FP32, block[done : done + PIECE // 2], BF16)
            if not casts:
                os.preadv(descriptor, [block], offset)
                crc32(block)
            _kernels.has_non_finite(block, 0x7F807F807F807F80)
            os.pwrite(target, block, (origin + offset) >> casts)
        if flushes:
            start_write_back(target, (origin + first) >> casts, (stop - first) >> casts, 2)


threads = [threading.Thread(target=work) for _ in os.sched_getaffinity(0)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
if flushes:
    os.fsync(target)
