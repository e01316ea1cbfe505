"""The items inside `.distcp` files."""

from __future__ import annotations

import math
import threading
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from fsdpconv.containers.safetensors_file import SafetensorsFile, open_safetensors
from fsdpconv.containers.torch_file import TorchFile, open_torch_file
from fsdpconv.containers.torch_stream import DESCRIPTOR, TrailedBlob, crc_in, open_from_start
from fsdpconv.containers.torch_tensors import is_tensor, plain_tensor
from fsdpconv.errors import DamagedError, UnsupportedError, parsing
from fsdpconv.storage.base import File, Window
from fsdpconv.storage.compressed import Decompressed, zstd
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import BLOCK, LARGE_BLOCK, WHOLE, LazyTensor, Shape
from fsdpconv.tensors.stored import Blob, Leaf, Stored

_END_OF_ZIP = b"PK\x05\x06"
_END_LENGTH = 22
_CHECKED = -1
_LONGEST_PREFIX = 16 << 10
_ZIP_OVERHEAD = 16 << 20


def _stale(file: File, name: str, detail: str) -> DamagedError:
    return DamagedError(
        f"{file} does not hold {name} where .metadata puts it ({detail}). The file is corrupt, or stale: left by "
        "another save into the same folder. Copy the whole checkpoint again; otherwise these weights are lost."
    )


def open_item(
    file: File, offset: int, length: int, transforms: tuple[str, ...], most: int, *, of_tensor: bool = False
) -> TorchFile:
    """One item, which is a whole torch.save file. `most` bounds what it may decompress to."""
    item: File = Window(file, offset, length)
    for transform in reversed(transforms):
        if transform != "stream.zstd/1":
            raise UnsupportedError(f"{file} was written through the extension {transform!r}; only zstd is supported.")
        item = Decompressed(item, zstd, most + _ZIP_OVERHEAD)
    with parsing(file):
        opened = open_from_start(item) if of_tensor and isinstance(item, Decompressed) else None
    return opened or open_torch_file(item)


def tensor_in(item: TorchFile, name: str) -> Stored:
    if not is_tensor(item.root):
        raise _stale(item.file, name, "the item is no tensor")
    with parsing(item.file):
        tensor = plain_tensor(item.root, item, name)
    tensor.spot_check()
    assert isinstance(tensor, Stored)  # An Unreadable has raised.
    return tensor


class _Template(NamedTuple):
    """The bytes before a chunk's data, and the view that they describe."""

    prefix: bytes
    view: Stored
    is_trailed: bool
    """Whether the CRC follows the data, as torch writes it. Otherwise it is in the prefix."""
    is_plain: bool
    """Whether the tensor is just all of the data, in order."""


class ChunkHeaders:
    """Headers that one checkpoint's chunks share.

    Chunks of one dtype, shape and length nearly always start with the same bytes, so one is parsed and the others
    are compared with it.
    """

    def __init__(self) -> None:
        self.templates: dict[tuple[DType, Shape, int], _Template] = {}
        self.lock = threading.Lock()
        self.safetensors: dict[tuple[File, int], SafetensorsFile] = {}


class _Item(Leaf):
    """A chunk as .metadata describes it. Its own header is read on first use."""

    __slots__ = ("file", "length", "name", "offset")

    def __init__(self, dtype: DType, shape: Shape, name: str, file: File, offset: int, length: int) -> None:
        super().__init__(dtype, shape)
        self.name, self.file, self.offset, self.length = name, file, offset, length

    def extent(self) -> tuple[File, int, int]:
        return self.file, self.offset, self.offset + self.length

    def fill(self, start: int, out: memoryview) -> None:
        self.stored().fill(start, out)

    def _as_described(self, found: LazyTensor | None) -> Stored:
        if not isinstance(found, Stored):
            raise _stale(self.file, self.name, "there is no such tensor")
        # Megatron describes a layer's matrix as one slice of a stack of layers.
        if found.dtype is not self.dtype or [n for n in found.shape if n != 1] != [n for n in self.shape if n != 1]:
            detail = f"found {found.dtype} {list(found.shape)}, expected {self.dtype} {list(self.shape)}"
            raise _stale(self.file, self.name, detail)
        return found

    def _parse(self, transforms: tuple[str, ...] = ()) -> Stored:
        try:
            item = open_item(self.file, self.offset, self.length, transforms, 2 * self.nbytes, of_tensor=True)
        except DamagedError as error:
            raise _stale(self.file, self.name, "no whole item lies there") from error
        return self._as_described(tensor_in(item, self.name))


class ZipChunk(_Item):
    """The usual chunk. There can be millions, so one that is read in one go keeps little and does little."""

    __slots__ = ("_crc", "_stored", "_template", "headers")

    def __init__(
        self, dtype: DType, shape: Shape, name: str, file: File, offset: int, length: int, headers: ChunkHeaders
    ) -> None:
        self.dtype, self.shape, self.numel = dtype, shape, math.prod(shape)
        self.name, self.file, self.offset, self.length, self.headers = name, file, offset, length, headers
        self._template: _Template | None = None
        self._stored: Stored | None = None
        self._crc: int | None = None
        """Of a small chunk, until it has been checked; then _CHECKED."""

    def _resolve(self) -> None:
        """Sets the template, or else the stored view."""
        key = (self.dtype, self.shape, self.length)
        template = self.headers.templates.get(key)
        if template and self._matches(template):
            self._template = template
            return
        view = self._parse()
        holder, first = view.blob.locate()
        if not isinstance(holder, Window):
            self._stored = view
            return
        blob = Blob(self.file, self.offset + first, view.blob.size, view.blob.crc, self.name)
        with self.headers.lock:
            self._stored = self._stored or _moved(view, blob)
        if first <= _LONGEST_PREFIX:
            prefix = holder.read(0, first)
            flags = prefix[prefix.rfind(b"PK\x03\x04") + 6]
            is_plain = view.contiguous and view.nbytes == view.blob.size
            self.headers.templates[key] = _Template(prefix, view, bool(flags & 8), is_plain)

    def _matches(self, template: _Template) -> bool:
        prefix, is_small = template.prefix, self.length <= _LONGEST_PREFIX
        head = bytearray(self.length if is_small else len(prefix))
        self.file.read_into(self.offset, memoryview(head))
        if not head.startswith(prefix):
            return False
        # An interrupted copy can leave a file of full length that ends in zeros.
        if not is_small:
            return self.file.remote or self.file.read(self.offset + self.length - _END_LENGTH, 4) == _END_OF_ZIP
        if not head.startswith(_END_OF_ZIP, self.length - _END_LENGTH):
            return False
        if template.is_plain and template.is_trailed:
            end = len(prefix) + template.view.blob.size
            self._crc = crc_in(head[end : end + 8], self.name, self.file)
        return True

    def spot_check(self) -> None:
        if not (self._template or self._stored or self.file.remote):
            self._resolve()

    def block_hint(self) -> int:
        view = self._template.view if self._template else self._stored
        own = BLOCK if view is None or view.contiguous else view.block_hint()
        return max(own, LARGE_BLOCK) if self.file.remote else own

    def position(self, start: int, count: int) -> tuple[int, int, int]:
        """A guess, until the header has been read."""
        return start * self.dtype.size, (start + count) * self.dtype.size, self.nbytes

    def _fill_at_first_sight(self, out: memoryview) -> bool:
        """The whole of a small chunk, with one read. False if it is not just like others before it."""
        template = self.headers.templates.get((self.dtype, self.shape, self.length))
        if template is None or not (template.is_plain and template.is_trailed) or len(out) != template.view.blob.size:
            return False
        item, first = bytearray(self.length), len(template.prefix)
        self.file.read_into(self.offset, memoryview(item))
        data = item[first : first + len(out)]
        trailer = DESCRIPTOR + crc32(data).to_bytes(4, "little")
        is_whole = item.startswith(template.prefix) and item.startswith(_END_OF_ZIP, self.length - _END_LENGTH)
        if not (is_whole and item.startswith(trailer, first + len(out))):
            return False
        out[:], self._template, self._crc = data, template, _CHECKED
        return True

    def fill(self, start: int, out: memoryview) -> None:
        if not (self._template or self._stored):
            if self.length <= _LONGEST_PREFIX and self._fill_at_first_sight(out):
                return
            self._resolve()
        template, crcs = self._template, self.file.crcs
        if template is None or self._crc is None or len(out) != template.view.blob.size:
            self.stored().fill(start, out)
            return
        self.file.read_into(self.offset + len(template.prefix), out)
        if crcs.is_on and self._crc != _CHECKED:
            if crc32(out) != self._crc:
                crcs.report(self.name, self.file)
            self._crc = _CHECKED

    def is_checked(self) -> bool:
        return self._crc == _CHECKED or super().is_checked()

    def stored(self) -> Stored:
        if not (self._template or self._stored):
            self._resolve()
        with self.headers.lock:  # Two threads must not each get a blob of their own, and each see half of it.
            if self._stored is None:
                assert self._template is not None
                prefix, view, is_trailed, _ = self._template
                place = (self.file, self.offset + len(prefix), view.blob.size)
                blob = TrailedBlob(*place, self.name) if is_trailed else Blob(*place, view.blob.crc, self.name)
                self._stored = _moved(view, blob)
        return self._stored


def _moved(view: Stored, blob: Blob) -> Stored:
    return Stored(view.dtype, view.shape, blob, view.offset, None if view.contiguous else view.strides)


class CompressedChunk(_Item):
    __slots__ = ("_view", "transforms")
    transforms: tuple[str, ...]
    _view: Stored

    def block_hint(self) -> int:
        return WHOLE

    def stored(self) -> Stored:
        if not hasattr(self, "_view"):
            self._view = self._parse(self.transforms)
        return self._view


class SafetensorsChunk(_Item):
    """A tensor in the safetensors file that starts at `offset`."""

    __slots__ = ("corner", "headers")
    corner: Shape
    headers: ChunkHeaders

    def spot_check(self) -> None:
        self.stored()

    def extent(self) -> tuple[File, int, int]:
        return self.stored().extent()

    def position(self, start: int, count: int) -> tuple[int, int, int] | None:
        return self.stored().position(start, count)

    def block_hint(self) -> int:
        return LARGE_BLOCK if self.file.remote else BLOCK

    def stored(self) -> Stored:
        key = (self.file, self.offset)
        if key not in self.headers.safetensors:
            self.headers.safetensors[key] = open_safetensors(self.file, self.offset)
        opened = self.headers.safetensors[key]
        if opened.shard_offsets.get(self.name, self.corner) != self.corner:
            raise _stale(self.file, self.name, "it holds another shard of that tensor")
        return self._as_described(opened.tensors.get(self.name))
