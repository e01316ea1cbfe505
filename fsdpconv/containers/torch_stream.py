"""A torch.save file of one tensor, opened from its start: in a compressed one, the directory at the end is far off."""

import re
import struct
from typing import Any

from zlib_ng.zlib_ng import crc32

from fsdpconv.containers import unpickler
from fsdpconv.containers.torch_file import TorchFile
from fsdpconv.errors import corrupt
from fsdpconv.regexes import regex
from fsdpconv.storage.base import File
from fsdpconv.storage.compressed import Decompressed
from fsdpconv.tensors.dtypes import BY_STORAGE
from fsdpconv.tensors.stored import Blob

# Flags, method, and the lengths of the name and of the padding.
_LOCAL_HEADER = struct.Struct("<4s2xHH16xHH")
DESCRIPTOR = b"PK\x07\x08"
_END_OF_ENTRY = regex(rb"PK\x07\x08(.{4})(?:.{8}|.{16})(?=PK\x03\x04)", re.DOTALL)


class TrailedBlob(Blob):
    """torch puts an entry's CRC after its data, where it is read once the data has been."""

    __slots__ = ("_is_known",)

    def __init__(self, file: File, start: int, size: int, name: str = "") -> None:
        super().__init__(file, start, size, name=name)
        self._is_known = False

    def may_have_crc(self) -> bool:
        return self.crc is not None or not self._is_known

    def stored_crc(self) -> int | None:
        if not self._is_known:
            trailer = bytearray(8)
            self.file.read_into(self.start + self.size, memoryview(trailer))
            self.crc, self._is_known = crc_in(trailer, self.name, self.file), True
            if isinstance(self.file, Decompressed):
                self.file.release()
        return self.crc


def crc_in(trailer: bytes | bytearray, name: str, file: File) -> int | None:
    """torch writes 0 when CRCs are switched off."""
    if not trailer.startswith(DESCRIPTOR):
        raise corrupt(file, f"the data of {name} does not end where it should")
    return int.from_bytes(trailer[4:8], "little") or None


def open_from_start(file: Decompressed) -> TorchFile | None:
    """None unless the file begins as torch's own writer makes them begin."""
    head, position = file.peek(), 0
    entries: dict[bytes, bytes] = {}
    while len(head) >= position + _LOCAL_HEADER.size:
        magic, flags, method, name_length, padding = _LOCAL_HEADER.unpack_from(head, position)
        if magic != b"PK\x03\x04" or method or flags & 9 != 8:
            return None
        name = head[position + _LOCAL_HEADER.size :][:name_length].partition(b"/")[2]
        start = position + _LOCAL_HEADER.size + name_length + padding
        if name == b"data/0":
            is_usual = b"data.pkl" in entries and entries.get(b"byteorder", b"little") == b"little"
            return _with_one_storage(file, entries[b"data.pkl"], start) if is_usual else None
        end = _END_OF_ENTRY.search(head, start)
        if end is None or int.from_bytes(end[1], "little") not in (0, crc32(head[start : end.start()])):
            return None
        entries[name], position = head[start : end.start()], end.end()
    return None


def _with_one_storage(file: Decompressed, pickle: bytes, start: int) -> TorchFile | None:
    storages: list[Any] = []
    root = unpickler.load(pickle, file, storages)
    if len(storages) != 1 or storages[0][2] != "0" or type(count := storages[0][4]) is not int or count < 0:
        return None
    blob = TrailedBlob(file, start, count * BY_STORAGE[unpickler.kind_of(storages[0][1])].size)
    return TorchFile(file, root, len(pickle), lambda key: blob)
