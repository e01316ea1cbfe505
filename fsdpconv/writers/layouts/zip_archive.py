"""An uncompressed zip64 archive whose size and offsets are known before its members are read, unlike zipfile's.

Each member's CRC follows its data, as in torch's own files, so the segments must be read in order.
"""

import struct
from collections.abc import Callable, Mapping
from functools import partial

from zlib_ng.zlib_ng import crc32

from fsdpconv.tensors.computed import Constant
from fsdpconv.tensors.dtypes import U8
from fsdpconv.tensors.lazy import Elementwise, LazyTensor

_DESCRIPTOR = struct.Struct("<4sIQQ")
ALIGNMENT = 64  # As torch aligns storages, so that mmap=True works.
_VERSION = 45
_CRC_FOLLOWS_DATA = 8
_FIRST_OF_1980 = 0x21
_IN_ZIP64_FIELD = 0xFFFFFFFF


class _Member(Elementwise):
    """A member's data, which sums itself up as it is read."""

    __slots__ = ("crc", "header_offset", "name")

    def __init__(self, name: str, source: LazyTensor, header_offset: int) -> None:
        super().__init__(source)
        self.name, self.header_offset = name.encode(), header_offset
        self.crc = 0

    def fill(self, start: int, out: memoryview) -> None:
        self.source.fill(start, out)
        self.crc = crc32(out, self.crc if start else 0)

    def local_header(self) -> bytes:
        zip64 = struct.pack("<HHQQ", 1, 16, 0, 0)
        padding = -(self.header_offset + 30 + len(self.name) + len(zip64) + 4) % ALIGNMENT
        extra = zip64 + struct.pack("<2sH", b"FB", padding) + bytes(padding)
        return b"PK\x03\x04" + self._common_fields(0, len(extra)) + self.name + extra

    def descriptor(self) -> bytes:
        return _DESCRIPTOR.pack(b"PK\x07\x08", self.crc, self.nbytes, self.nbytes)

    def directory_entry(self) -> bytes:
        extra = struct.pack("<HHQQQ", 1, 24, self.nbytes, self.nbytes, self.header_offset)
        start = struct.pack("<4sH", b"PK\x01\x02", _VERSION)
        comment_disk_attributes_and_offset = struct.pack("<HHHII", 0, 0, 0, 0, _IN_ZIP64_FIELD)
        fields = self._common_fields(self.crc, len(extra))
        return start + fields + comment_disk_attributes_and_offset + self.name + extra

    def _common_fields(self, crc: int, extra_length: int) -> bytes:
        version_flags_method_and_date = struct.pack("<HHHHH", _VERSION, _CRC_FOLLOWS_DATA, 0, 0, _FIRST_OF_1980)
        sizes = struct.pack("<IIHH", _IN_ZIP64_FIELD, _IN_ZIP64_FIELD, len(self.name), extra_length)
        return version_flags_method_and_date + struct.pack("<I", crc) + sizes


class _Afterwards(LazyTensor):
    """Bytes of a known length, which are made only when they are read."""

    __slots__ = ("_make",)

    def __init__(self, make: Callable[[], bytes]) -> None:
        super().__init__(U8, (len(make()),))
        self._make = make

    def fill(self, start: int, out: memoryview) -> None:
        out[:] = self._make()[start : start + len(out)]


def zip_segments(contents: Mapping[str, bytes | LazyTensor]) -> list[bytes | LazyTensor]:
    segments: list[bytes | LazyTensor] = []
    members, position = [], 0
    for name, data in contents.items():
        member = _Member(name, Constant(data) if isinstance(data, bytes) else data, position)
        header = member.local_header()
        if isinstance(data, bytes):
            member.crc = crc32(data)
            segments.append(header + data + member.descriptor())
        else:
            segments += [header, member, _Afterwards(member.descriptor)]
        members.append(member)
        position += len(header) + member.nbytes + _DESCRIPTOR.size
    return [*segments, _Afterwards(partial(_directory, members, position))]


def _directory(members: list[_Member], start: int) -> bytes:
    entries, count = b"".join(member.directory_entry() for member in members), len(members)
    end64 = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, len(entries), start)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, start + len(entries), 1)
    short_count, short_start = min(count, 0xFFFF), min(start, _IN_ZIP64_FIELD)
    end = struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, short_count, short_count, len(entries), short_start, 0)
    return entries + end64 + locator + end
