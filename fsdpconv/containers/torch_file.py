"""The two containers that torch.save writes: a zip archive, and the older run of pickles."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fsdpconv import limits
from fsdpconv.containers import unpickler
from fsdpconv.containers.pickle_guard import Incomplete, end_of
from fsdpconv.errors import DamagedError, UnsupportedError, corrupt, parsing, truncated
from fsdpconv.storage.base import File, Window
from fsdpconv.storage.compressed import Decompressed, deflate
from fsdpconv.tensors.dtypes import BY_STORAGE
from fsdpconv.tensors.lazy import WHOLE
from fsdpconv.tensors.stored import Blob

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
# Before protocol 2, a pickle has the number as text.
_LEGACY_MAGICS = (_LEGACY_NUMBER.to_bytes(10, "little"), b"L%d" % _LEGACY_NUMBER)
_SMALL = 1 << 18
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@dataclass
class TorchFile:
    file: File
    root: Any
    """The unpickled object, as records."""
    pickle_size: int
    blob: Callable[[str], Blob]
    """The storage that a persistent id's key names."""
    expanded_bytes: int = 0
    """So far, of the views that are larger than their storages."""


def has_torch_magic(file: File) -> bool:
    head = file.read(0, 32)
    return head.startswith(_ZIP_MAGIC) or any(magic in head for magic in _LEGACY_MAGICS)


def open_torch_file(file: File) -> TorchFile:
    head = file.read(0, 32)
    with parsing(file):
        if head.startswith(_ZIP_MAGIC):
            return _open_zip(file)
        if any(magic in head for magic in _LEGACY_MAGICS):
            return _open_legacy(file)
    file.refuse_lfs_pointer()
    if len(head) < 32:
        raise truncated(file, f"it has only {len(head)} bytes")
    raise DamagedError(f"{file} was not written by torch.save, or its start is corrupt.")


class _ZipEntry(Blob):
    """Its data starts after a local header, which is read only when the data is wanted."""

    __slots__ = ("_data", "_first", "_has_descriptor", "_is_deflated", "_packed_size", "_stop")

    def __init__(self, file: File, info: zipfile.ZipInfo, stop: int) -> None:
        if not 0 <= info.header_offset <= stop - info.compress_size:
            raise corrupt(file, f"{info.filename} does not fit where the zip directory puts it")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & 1:
            raise UnsupportedError(f"{file} is encrypted, or compressed in a way that torch cannot read either.")
        if info.file_size > info.compress_size * (1100 if info.compress_type else 1):  # Deflate's best ratio is 1032.
            raise corrupt(file, f"{info.filename} claims more bytes than the file holds")
        # torch writes 0 when CRCs are switched off.
        super().__init__(file, info.header_offset, info.file_size, info.CRC or None)
        # Not the ZipInfo itself, which is several times as large, since a job may hold millions of these.
        self._packed_size = info.compress_size
        self._is_deflated, self._has_descriptor, self._stop = bool(info.compress_type), bool(info.flag_bits & 8), stop
        self._data: File | None = None
        self._first = 0

    def extent(self) -> tuple[int, int]:
        return self.start, self._stop

    def block_hint(self) -> int:
        return WHOLE if self._is_deflated else super().block_hint()

    def locate(self) -> tuple[File, int]:
        if self._data is None:
            header = self.file.read(self.start, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
            magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
            first = self.start + _LOCAL_HEADER.size + name_length + extra_length
            # Only a data descriptor may follow the data, so a wrong length in the header shows here.
            slack = self._stop - first - self._packed_size
            if magic != _ZIP_MAGIC or slack not in ((12, 16, 20, 24) if self._has_descriptor else (0,)):
                raise corrupt(self.file, f"the header of {self.name or 'its pickle'} disagrees with the zip directory")
            if self._is_deflated:
                self._data = Decompressed(Window(self.file, first, self._packed_size), deflate, self.size, self.size)
            else:
                self._first, self._data = first, self.file
        return self._data, self._first

    def read(self) -> bytes:
        limits.enforce(
            self.size,
            min(limits.METADATA_BYTES, _SMALL + limits.PICKLE_COMPRESSION * self._packed_size),
            "metadata size",
            self.file,
        )
        file, first = self.locate()
        data = file.read(first, self.size)
        if self.crc is not None and zlib.crc32(data) != self.crc:
            raise corrupt(self.file, "its pickle does not match its CRC")
        return data


def _open_zip(file: File) -> TorchFile:
    try:
        with zipfile.ZipFile(file.stream()) as archive:
            infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
            offsets = [*(info.header_offset for info in infos), min(archive.start_dir, file.size)]
    except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error) as error:
        raise truncated(file, "its zip directory, which torch writes last, is missing or corrupt") from error
    if offsets[0]:  # zipfile takes the last of several, so a DCP chunk with too great a length would give the next.
        raise corrupt(file, "its zip directory is not that of the archive with which it starts")
    # Names are matched without the top folder, which is the stem of the file as it was first named.
    spans = {
        info.filename.partition("/")[2]: (info, stop) for info, (_, stop) in zip(infos, pairwise(offsets), strict=True)
    }
    if "data.pkl" not in spans:
        raise DamagedError(f"{file} is a zip archive, but not one that torch.save wrote.")
    if "constants.pkl" in spans:
        raise UnsupportedError(f"{file} is a TorchScript archive. Save torch.jit.load(path).state_dict() instead.")
    if "byteorder" in spans and _ZipEntry(file, *spans["byteorder"]).read() != b"little":
        raise _big_endian(file)
    blobs: dict[str, Blob] = {}

    def blob(key: str) -> Blob:
        if key not in blobs:
            blobs[key] = _ZipEntry(file, *spans[f"data/{key}"])
        return blobs[key]

    data = _ZipEntry(file, *spans["data.pkl"]).read()
    return TorchFile(file, unpickler.load(data, file), len(data), blob)


def _big_endian(file: File) -> UnsupportedError:
    return UnsupportedError(f"{file} was saved on a big-endian machine. Load and save it again with torch on this one.")


def _leading_pickles(file: File, count: int) -> list[bytes]:
    """Nothing states their lengths, so read more and more of the file until they all end."""
    length = 1 << 18
    while True:
        data, ends = file.read(0, length), [0]
        try:
            for _ in range(count):
                ends.append(end_of(data, ends[-1]))
            return [data[start:stop] for start, stop in pairwise(ends)]
        except Incomplete as error:
            if length >= file.size:
                raise truncated(file, "it ends before its tensors begin") from error
        length *= 2
        limits.enforce(length, limits.DIRECTORY_BYTES, "metadata size in a non-zip file", file)


class _LegacyStorage(Blob):
    """Its data follows its element count, which shows whether the storages before it were sized rightly."""

    __slots__ = ("_count",)

    def __init__(self, file: File, start: int, count: int, size: int) -> None:
        super().__init__(file, start, count * size)
        self._count: int | None = count

    def extent(self) -> tuple[int, int]:
        return self.start - 8, self.start + self.size

    def locate(self) -> tuple[File, int]:
        if self._count is not None and int.from_bytes(self.file.read(self.start - 8, 8), "little") != self._count:
            raise corrupt(self.file, "a storage has another length than its pickle says")
        self._count = None
        return self.file, self.start


def _open_legacy(file: File) -> TorchFile:
    pickles = _leading_pickles(file, 5)
    if not unpickler.load(pickles[2], file)["little_endian"]:
        raise _big_endian(file)
    identifiers: list[Any] = []
    root = unpickler.load(pickles[3], file, identifiers)
    storages = {
        str.__str__(key): (count, BY_STORAGE[unpickler.kind_of(kind)].size)
        for _, kind, key, _, count, *_ in identifiers
    }
    blobs: dict[str, Blob] = {}
    position = sum(map(len, pickles))
    for key in unpickler.load(pickles[4], file):
        count, size = storages[str.__str__(key)]
        if type(count) is not int or count < 0:
            raise corrupt(file, "a storage has no valid length")
        blobs[key] = _LegacyStorage(file, position + 8, count, size)
        position += 8 + count * size
    if position > file.size:
        raise truncated(file, f"it has {file.size:,} bytes of {position:,}")
    return TorchFile(file, root, len(pickles[3]), blobs.__getitem__)
